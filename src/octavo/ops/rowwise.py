"""RMS norm, rotary position embedding and addition. Each computes in fp32 and returns the dtype of `x`."""

import math

from octavo.arguments import finite_number, whole_number
from octavo.arrays import REAL_DTYPES, Array, as_operand, check_broadcast, check_shape, output
from octavo.backends import backend_for
from octavo.cpu.rowwise.bounds import bounds_checks
from octavo.cpu.rowwise.row_kernels import MAX_COLUMNS
from octavo.devices import Operand
from octavo.execution.dispatch import indices
from octavo.ops import results
from octavo.tracing import traced_as_op


def _last_axis(x: Operand) -> int:
    return whole_number(x.shape[-1] if x.ndim else 0, "the last axis of x", 1, MAX_COLUMNS)


@traced_as_op(results.like_x)
def rms_norm(x: Array, weight: Array, eps: float = 1e-6, *, out: Array | None = None) -> Array:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last axis."""
    rows = as_operand(x, "x")
    weights = as_operand(weight, "weight", rows.device, REAL_DTYPES)
    eps = finite_number(eps, "eps", 0)
    check_shape(weights, "weight", (_last_axis(rows),), "the last axis of x")
    result, returned = output(out, x, rows.shape, rows, (rows,), (weights,))
    backend_for(rows.device).rms_norm(rows, weights, eps, result, allocated=out is None)
    return returned


@traced_as_op(results.like_x)
def add(x: Array, y: Array, *, scale: float = 1.0, out: Array | None = None) -> Array:
    """`x + scale * y`, where `y` broadcasts to the shape of `x`."""
    rows = as_operand(x, "x")
    scale = finite_number(scale, "scale")
    if not rows.ndim:
        raise ValueError("x must have at least one axis")
    addend = as_operand(y, "y", rows.device)
    check_broadcast(addend, "y", rows.shape)
    result, returned = output(out, x, rows.shape, rows, (rows, addend))
    backend_for(rows.device).add(rows, addend, scale, result, allocated=out is None)
    return returned


@traced_as_op(results.like_x)
def rope(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: bool = False,
    out: Array | None = None,
) -> Array:
    """Rotate the first `2 * pairs` columns of `x` [tokens, heads, dim] by the tables [positions, pairs].

    Token `n` takes row `positions[n]` of the tables, or row `n`. Column `i` is paired with `i + pairs` or,
    if `interleaved`, column `2 * i` with `2 * i + 1`. With `positions`, the tokens may have several axes.
    """
    rows = as_operand(x, "x")
    cosines = as_operand(cos, "cos", rows.device, REAL_DTYPES)
    sines = as_operand(sin, "sin", rows.device, REAL_DTYPES)
    if rows.ndim < 3 or (rows.ndim > 3 and positions is None):
        raise ValueError(f"x has shape {rows.shape}, but must be [tokens, heads, dim]")
    if cosines.ndim != 2 or 2 * cosines.shape[1] > _last_axis(rows):
        raise ValueError(f"cos has shape {cosines.shape}, but must be [positions, pairs], with at most dim / 2 pairs")
    check_shape(sines, "sin", cosines.shape, "that of cos")

    def complaint(token: int, position: int) -> str:
        return f"positions: token {token} is at {position}, but cos and sin have {len(cosines)} rows"

    table_rows = None
    checks = []
    if positions is not None:
        table_rows = indices(positions, "positions", device=rows.device)
        check_shape(table_rows, "positions", rows.shape[:-2], "[tokens]")
        checks = bounds_checks(table_rows, 0, len(cosines), complaint)
    elif math.prod(rows.shape[:-2]) > len(cosines):
        raise ValueError(complaint(len(cosines), len(cosines)))
    result, returned = output(out, x, rows.shape, rows, (rows,), (cosines, sines, table_rows))
    backend = backend_for(rows.device)
    backend.rope(rows, cosines, sines, table_rows, bool(interleaved), result, checks, allocated=out is None)
    return returned
