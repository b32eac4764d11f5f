"""RMS norm, rotary position embedding and addition. Each computes in fp32 and returns the dtype of `x`."""

import math

from octavo.arguments import finite_number, whole_number
from octavo.arrays import REAL_DTYPES, Array, as_operand, check_broadcast, check_shape, output
from octavo.cpu.rowwise import row_kernels
from octavo.cpu.rowwise.bounds import bounds_checks
from octavo.devices import CPU, Operand
from octavo.execution.dispatch import indices, submit, submit_to_device
from octavo.ops import results
from octavo.tracing import traced_as_op


def _last_axis(x: Operand) -> int:
    return whole_number(x.shape[-1] if x.ndim else 0, "the last axis of x", 1, row_kernels.MAX_COLUMNS)


@traced_as_op(results.like_x)
def rms_norm(x: Array, weight: Array, eps: float = 1e-6, *, out: Array | None = None) -> Array:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last axis."""
    rows = as_operand(x, "x")
    gains, eps = as_operand(weight, "weight", rows.device, REAL_DTYPES), finite_number(eps, "eps", 0)
    check_shape(gains, "weight", (_last_axis(rows),), "the last axis of x")
    result, returned = output(out, x, rows.shape, rows, (rows,), (gains,))
    if rows.device == CPU:
        submit("rms_norm", row_kernels.norm_launches(rows, gains, eps, result), allocated=out is None)
    else:
        from octavo.gpu.rowwise import norm_launch

        submit_to_device("rms_norm", norm_launch(rows, gains, eps, result), allocated=out is None)
    return returned


@traced_as_op(results.like_x)
def add(x: Array, y: Array, *, scale: float = 1.0, out: Array | None = None) -> Array:
    """`x + scale * y`, where `y` broadcasts to the shape of `x`."""
    left, scale = as_operand(x, "x"), finite_number(scale, "scale")
    if not left.ndim:
        raise ValueError("x must have at least one axis")
    check_broadcast(right := as_operand(y, "y", left.device), "y", left.shape)
    result, returned = output(out, x, left.shape, left, (left, right))
    if left.device == CPU:
        submit("add", row_kernels.add_launches(left, right, scale, result), allocated=out is None)
    else:
        from octavo.gpu.rowwise import add_launch

        submit_to_device("add", add_launch(left, right, scale, result), allocated=out is None)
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
    cosines, sines = as_operand(cos, "cos", rows.device, REAL_DTYPES), as_operand(sin, "sin", rows.device, REAL_DTYPES)
    if rows.ndim < 3 or (rows.ndim > 3 and positions is None):
        raise ValueError(f"x has shape {rows.shape}, but must be [tokens, heads, dim]")
    if cosines.ndim != 2 or 2 * cosines.shape[1] > _last_axis(rows):
        raise ValueError(f"cos has shape {cosines.shape}, but must be [positions, pairs], with at most dim / 2 pairs")
    check_shape(sines, "sin", cosines.shape, "that of cos")

    def complaint(token: int, position: int) -> str:
        return f"positions: token {token} is at {position}, but cos and sin have {len(cosines)} rows"

    places, checks = None, []
    if positions is not None:
        places = indices(positions, "positions", device=rows.device)
        check_shape(places, "positions", rows.shape[:-2], "[tokens]")
        checks = bounds_checks(places, 0, len(cosines), complaint)
    elif math.prod(rows.shape[:-2]) > len(cosines):
        raise ValueError(complaint(len(cosines), len(cosines)))
    result, returned = output(out, x, rows.shape, rows, (rows,), (cosines, sines, places))
    operands = rows, cosines, sines, places, bool(interleaved), result
    if rows.device == CPU:
        submit("rope", [*checks, row_kernels.rope_launch(*operands)], allocated=out is None)
    else:
        from octavo.gpu.rowwise import rope_launch

        submit_to_device("rope", rope_launch(*operands), checks, allocated=out is None)
    return returned
