"""Writing to an int8 cache. A page is kept in f16 while it is open, and quantised once, when it fills.

Keys have a scale for each dimension of a page, so an outlying channel harms no other. Values have one for each token.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octavo.gpu.codes import NAN_SCALE, encode
from octavo.gpu.launch import start
from octavo.gpu.numbers import Constants, is_finite, narrow, tile_width
from octavo.gpu.pages import Memory, Paged, Spacing, read_tile, slots_at
from octavo.gpu.rows import Rows, cells, rows_of

_TILE = 8192  # elements that are quantised together


class Run(NamedTuple):
    """A step's new tokens in one page. A step lists them as int64."""

    first: int  # places in the page
    stop: int
    row: int  # of the first, among the step's tokens
    page: int
    tail: int  # the address of the page's open form, [layer, head, token, key and value]; 0 if it comes whole


@triton.jit
def _gather(
    run: Run,
    new: Rows,
    tail: tl.tensor,
    head: tl.tensor,
    places: tl.tensor,
    dims: tl.tensor,
    DIM: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tuple:
    """The page's tokens in f16, and which of them exist. If it has a tail, the new ones join the others."""
    kept, columns = tail + places[:, None] * (SHAPE.key_dim + SHAPE.value_dim) + dims[None, :], (dims < DIM)[None, :]
    is_old = (places < run.first)[:, None] & columns
    is_new = ((places >= run.first) & (places < run.stop))[:, None] & columns
    rows = (run.row - run.first + places) * SHAPE.heads + head
    tile = narrow(tl.load(cells(new, tl.maximum(rows, 0), dims), is_new, 0.0), tl.float16)
    if run.tail != 0:
        tl.store(kept, tile, is_new)
    if run.stop == SHAPE.page_size:
        tile = tl.where(is_old, tl.load(kept, is_old, 0.0), tile)
    return tile, is_old | is_new


@triton.jit(do_not_specialize=["tail_offset"])
def _write(
    runs: tl.tensor, k: Rows, v: Rows, keys: Memory, values: Memory, tail_offset: tl.int64, SHAPE: tl.constexpr
) -> None:
    fields, head = runs + tl.program_id(0) // SHAPE.heads * 5, tl.program_id(0) % SHAPE.heads
    run = Run(tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3), tl.load(fields + 4))
    if run.stop == 0:
        return
    tail = tl.multiple_of((run.tail + tail_offset).to(tl.pointer_type(tl.float16)), 16)
    tail += head * (SHAPE.page_size * (SHAPE.key_dim + SHAPE.value_dim))
    sheet, sealing = run.page * SHAPE.heads + head, run.stop == SHAPE.page_size

    places = tl.arange(0, SHAPE.page_width)
    broken = tl.zeros(places.shape, tl.int32)
    for first in range(0, SHAPE.key_dim, SHAPE.dims_together):
        dims = first + tl.arange(0, SHAPE.dims_together)
        tile, exists = _gather(run, k, tail, head, places, dims, SHAPE.key_dim, SHAPE)
        if sealing:
            codes, scales = encode(tile, exists & is_finite(tile), 0)
            tl.store(slots_at(keys, SHAPE.keys, run.page, head, places, dims), codes, exists)
            tl.store(keys.scales + sheet * SHAPE.key_dim + dims, scales, dims < SHAPE.key_dim)
            broken |= tl.max((~is_finite(tile)).to(tl.int32), 1)

    for first in range(0, SHAPE.page_size, SHAPE.tokens_together):
        some, all_dims = first + tl.arange(0, SHAPE.tokens_together), tl.arange(0, SHAPE.value_width)
        rows, present = _gather(run, v, tail + SHAPE.key_dim, head, some, all_dims, SHAPE.value_dim, SHAPE)
        if sealing:
            row_codes, row_scales = encode(rows, present & is_finite(rows), 1)
            row_scales = tl.where(tl.min(is_finite(rows).to(tl.int32), 1) == 0, NAN_SCALE, row_scales)
            tl.store(slots_at(values, SHAPE.values, run.page, head, some, all_dims), row_codes, present)
            tl.store(values.scales + sheet * SHAPE.page_size + some, row_scales, some < SHAPE.page_size)
    # No code stands for a NaN or an infinity in a key, so its value carries it, to just the queries that see it.
    tl.debug_barrier()
    tl.store(values.scales + sheet * SHAPE.page_size + places, NAN_SCALE, broken != 0)


@triton.jit
def _read(
    pages: tl.tensor, out: tl.tensor, memory: Memory, SPACING: tl.constexpr, SHAPE: tl.constexpr, SCALED: tl.constexpr
) -> None:
    head, first = tl.program_id(0) % SHAPE.heads, tl.program_id(0) // SHAPE.heads * 16
    page, places = tl.load(pages + first // SHAPE.page_size), first % SHAPE.page_size + tl.arange(0, 16)
    WIDTH: tl.constexpr = SHAPE.value_width if SCALED else SHAPE.key_width
    tile = read_tile(memory, SPACING, page, head, places, 16, 0, WIDTH, SHAPE.heads, SCALED)
    rows, dims = (first + tl.arange(0, 16)).to(tl.int64) * SHAPE.heads + head, tl.arange(0, WIDTH)
    tl.store(out + rows[:, None] * SPACING.dim + dims[None, :], tile, (dims < SPACING.dim)[None, :])


@dataclass(frozen=True, eq=False)
class _Shape(Constants):
    heads: int
    page_size: int
    key_dim: int
    value_dim: int
    keys: Spacing
    values: Spacing
    page_width: int
    key_width: int
    value_width: int
    dims_together: int
    tokens_together: int


@cache
def _shape(heads: int, page_size: int, key_dim: int, value_dim: int, keys: Spacing, values: Spacing) -> _Shape:
    page_width, key_width, value_width = [tile_width(size) for size in (page_size, key_dim, value_dim)]
    together = min(_TILE // page_width, key_width), min(_TILE // value_width, page_width)
    return _Shape(heads, page_size, key_dim, value_dim, keys, values, page_width, key_width, value_width, *together)


def _shape_of(keys: Paged, values: Paged) -> _Shape:
    return _shape(keys.heads, keys.page_size, keys.dim, values.dim, keys.spacing, values.spacing)


def write(keys: Paged, values: Paged, tail_offset: int, runs: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    arguments = runs, rows_of(k), rows_of(v), keys.memory, values.memory, tail_offset, _shape_of(keys, values)
    start(_write, (len(runs) * keys.heads,), *arguments)


def read(keys: Paged, values: Paged, pages: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """Decode full pages into the first rows of contiguous tensors [tokens, heads, dim]."""
    for part, out, scaled in (keys, k, 0), (values, v, keys.page_size):
        grid = (len(pages) * keys.page_size // 16 * keys.heads,)
        start(_read, grid, pages, out, part.memory, part.spacing, _shape_of(keys, values), scaled)
