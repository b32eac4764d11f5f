"""The kernels that take each row alone: RMS norm, addition and rotary position embedding (RoPE)."""

import torch
import triton
import triton.language as tl

from octavo.devices import DeviceArray, Operand
from octavo.gpu.launch import DeviceLaunch, Memo, start
from octavo.gpu.numbers import invalidate, put
from octavo.gpu.rows import Rows, cells, locate, row_cells, rows_of

_MOST_COLUMNS = 4096  # the most that a norm holds in registers at once


@triton.jit
def _normalise(x: Rows, weight: Rows, out: Rows, eps: tl.float32, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Compute `out = x / sqrt(mean(x * x) + eps) * weight` along each row of `x` [rows, DIM]. A program is one row."""
    row = tl.program_id(0)
    squares = tl.zeros((WIDTH,), tl.float32)
    for first in range(0, DIM, WIDTH):
        columns = first + tl.arange(0, WIDTH)
        numbers = tl.load(row_cells(x, row, columns), columns < DIM, 0.0).to(tl.float32)
        squares += numbers * numbers
    factor = 1 / tl.sqrt(tl.sum(squares, 0) / DIM + eps)
    for first in range(0, DIM, WIDTH):
        columns = first + tl.arange(0, WIDTH)
        numbers = tl.load(row_cells(x, row, columns), columns < DIM, 0.0).to(tl.float32)
        weight_part = tl.load(row_cells(weight, row, columns), columns < DIM, 0.0).to(tl.float32)
        put(row_cells(out, row, columns), numbers * factor * weight_part, columns < DIM)


def norm_launch(x: DeviceArray, weight: DeviceArray, eps: float, out: DeviceArray) -> DeviceLaunch:
    dim = x.shape[-1]
    rows = rows_of(x.tensor), rows_of(weight.tensor), rows_of(out.tensor)
    width = min(triton.next_power_of_2(dim), _MOST_COLUMNS)
    return DeviceLaunch(x.device).doing(lambda _: start(_normalise, (x.size // dim,), *rows, eps, dim, width))


def add_launch(x: DeviceArray, y: DeviceArray, scale: float, out: DeviceArray) -> DeviceLaunch:
    @torch.inference_mode()
    def work(_: Memo) -> None:
        # `y` is expanded because torch would first round a tensor with no axes to the dtype of `x`.
        torch.add(x.tensor, y.tensor.expand(x.shape), alpha=scale, out=out.tensor)

    return DeviceLaunch(x.device).doing(work)


@triton.jit(do_not_specialize=["table_rows"])
def _rotate(
    x: Rows,
    out: Rows,
    cos: Rows,
    sin: Rows,
    positions: Rows,
    table_rows: tl.int64,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PROGRAM_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Apply RoPE to the first `2 * PAIRS` columns of `x` [tokens, HEADS, DIM], and copy the other columns.

    `cos` and `sin` are [table_rows, PAIRS]. `positions` is [tokens, 1], or None if token `n` is at position `n`.
    A program is `PROGRAM_HEADS` heads of one token.
    """
    token = tl.program_id(0)
    heads = tl.program_id(1) * PROGRAM_HEADS + tl.arange(0, PROGRAM_HEADS)
    position = token if positions is None else tl.load(locate(positions, token))
    rows = token.to(tl.int64) * HEADS + heads
    real = (heads < HEADS)[:, None]
    in_table = (position >= 0) & (position < table_rows)
    for first in range(0, PAIRS, WIDTH):
        pairs = first + tl.arange(0, WIDTH)
        cosine = tl.load(row_cells(cos, position, pairs), pairs < in_table * PAIRS, 0.0).to(tl.float32)[None, :]
        sine = tl.load(row_cells(sin, position, pairs), pairs < in_table * PAIRS, 0.0).to(tl.float32)[None, :]
        cosine = invalidate(cosine, ~in_table)
        mask = real & (pairs < PAIRS)[None, :]
        left, right = (2 * pairs, 2 * pairs + 1) if INTERLEAVED else (pairs, pairs + PAIRS)
        a = tl.load(cells(x, rows, left), mask).to(tl.float32)
        b = tl.load(cells(x, rows, right), mask).to(tl.float32)
        tl.debug_barrier()  # `out` may be `x`, so every load must come before any store
        put(cells(out, rows, left), a * cosine - b * sine, mask)
        put(cells(out, rows, right), b * cosine + a * sine, mask)
    for first in range(2 * PAIRS, DIM, WIDTH):
        rest = first + tl.arange(0, WIDTH)
        unrotated = real & (rest < DIM)[None, :]
        tl.store(cells(out, rows, rest), tl.load(cells(x, rows, rest), unrotated), unrotated)


def rope_launch(
    x: DeviceArray, cos: DeviceArray, sin: DeviceArray, positions: Operand | None, interleaved: bool, out: DeviceArray
) -> DeviceLaunch:
    """Make a launch of RoPE. A token whose position is not in the tables gets NaN."""
    launch = DeviceLaunch(x.device)
    heads, dim = x.shape[-2:]
    pairs = cos.shape[1]
    position_rows = None if positions is None else rows_of(launch.indices(positions)[..., None])
    width = min(triton.next_power_of_2(max(pairs, 16)), 1024)
    program_heads = min(triton.next_power_of_2(heads), 1024 // width)
    arrays = [rows_of(array.tensor) for array in (x, out, cos, sin)]
    table_rows = len(cos)
    grid = x.size // (heads * dim), triton.cdiv(heads, program_heads)

    def work(_: Memo) -> None:
        start(_rotate, grid, *arrays, position_rows, table_rows, heads, dim, pairs, interleaved, program_heads, width)

    return launch.doing(work)
