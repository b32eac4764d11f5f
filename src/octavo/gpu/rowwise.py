"""RMS norm, rotary position embedding and addition."""

import torch
import triton
import triton.language as tl

from octavo.devices import DeviceArray, Operand
from octavo.gpu.launch import DeviceLaunch, Memo, start
from octavo.gpu.numbers import invalidate, put
from octavo.gpu.rows import Rows, cells, locate, row_cells, rows_of

_MOST_COLUMNS = 4096  # that are handled together


@triton.jit
def _normalise(x: Rows, weight: Rows, out: Rows, eps: tl.float32, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    row, squares = tl.program_id(0), tl.zeros((WIDTH,), tl.float32)
    for first in range(0, DIM, WIDTH):
        columns = first + tl.arange(0, WIDTH)
        numbers = tl.load(row_cells(x, row, columns), columns < DIM, 0.0).to(tl.float32)
        squares += numbers * numbers
    factor = 1 / tl.sqrt(tl.sum(squares, 0) / DIM + eps)
    for first in range(0, DIM, WIDTH):
        columns = first + tl.arange(0, WIDTH)
        numbers = tl.load(row_cells(x, row, columns), columns < DIM, 0.0).to(tl.float32)
        gains = tl.load(row_cells(weight, row, columns), columns < DIM, 0.0).to(tl.float32)
        put(row_cells(out, row, columns), numbers * factor * gains, columns < DIM)


def norm_launch(x: DeviceArray, weight: DeviceArray, eps: float, out: DeviceArray) -> DeviceLaunch:
    dim = x.shape[-1]
    rows = rows_of(x.tensor), rows_of(weight.tensor), rows_of(out.tensor)
    width = min(triton.next_power_of_2(dim), _MOST_COLUMNS)
    return DeviceLaunch(x.device).doing(lambda _: start(_normalise, (x.size // dim,), *rows, eps, dim, width))


def add_launch(x: DeviceArray, y: DeviceArray, scale: float, out: DeviceArray) -> DeviceLaunch:
    @torch.inference_mode()
    def work(_: Memo) -> None:
        # Expanded, as a `y` with no axes would be rounded first.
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
    TOGETHER: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, heads = tl.program_id(0), tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)
    position = token if positions is None else tl.load(locate(positions, token))
    rows, real = token.to(tl.int64) * HEADS + heads, (heads < HEADS)[:, None]
    known = (position >= 0) & (position < table_rows)
    for first in range(0, PAIRS, WIDTH):
        pairs = first + tl.arange(0, WIDTH)
        cosine = tl.load(row_cells(cos, position, pairs), pairs < known * PAIRS, 0.0).to(tl.float32)[None, :]
        sine = tl.load(row_cells(sin, position, pairs), pairs < known * PAIRS, 0.0).to(tl.float32)[None, :]
        cosine, mask = invalidate(cosine, ~known), real & (pairs < PAIRS)[None, :]
        left, right = (2 * pairs, 2 * pairs + 1) if INTERLEAVED else (pairs, pairs + PAIRS)
        a, b = tl.load(cells(x, rows, left), mask).to(tl.float32), tl.load(cells(x, rows, right), mask).to(tl.float32)
        tl.debug_barrier()  # `out` may be `x`
        put(cells(out, rows, left), a * cosine - b * sine, mask)
        put(cells(out, rows, right), b * cosine + a * sine, mask)
    for first in range(2 * PAIRS, DIM, WIDTH):
        rest = first + tl.arange(0, WIDTH)
        unturned = real & (rest < DIM)[None, :]
        tl.store(cells(out, rows, rest), tl.load(cells(x, rows, rest), unturned), unturned)


def rope_launch(
    x: DeviceArray, cos: DeviceArray, sin: DeviceArray, positions: Operand | None, interleaved: bool, out: DeviceArray
) -> DeviceLaunch:
    """A position that is not in the tables gives NaN."""
    launch, (heads, dim), pairs = DeviceLaunch(x.device), x.shape[-2:], cos.shape[1]
    places = None if positions is None else rows_of(launch.indices(positions)[..., None])
    width = min(triton.next_power_of_2(max(pairs, 16)), 1024)
    together = min(triton.next_power_of_2(heads), 1024 // width)
    arguments = *(rows_of(each.tensor) for each in (x, out, cos, sin)), places, len(cos), heads, dim, pairs, interleaved
    grid = x.size // (heads * dim), triton.cdiv(heads, together)
    return launch.doing(lambda _: start(_rotate, grid, *arguments, together, width))
