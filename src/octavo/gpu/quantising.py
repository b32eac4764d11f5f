"""Writing and reading an int8 cache. A page is kept in f16 while it is open, and is quantised once, when it fills.

Keys have a range, which is a scale and a minimum, for each dimension of a page, so that an outlying channel harms no
other. Values have a range for each token.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octavo.gpu.codes import NAN_RANGE, encode
from octavo.gpu.launch import start
from octavo.gpu.numbers import Constants, is_finite, round_to, tile_width
from octavo.gpu.pages import Memory, Paged, Spacing, read_tile, slots_at
from octavo.gpu.rows import Rows, cells, rows_of

_TILE = 8192  # how many elements a program quantises at once


class PageRun(NamedTuple):
    """Consecutive new tokens of one sequence that share a page. A step lists its runs as int64 [runs, 5]."""

    first: int  # the first token's place in the page
    stop: int  # the place after the last token's; 0 marks an unused entry of the list
    row: int  # the first token's index among the step's tokens
    page: int
    tail: int  # the address of the open page, f16 [layer, head, token, key and value]; or 0 if the run is a whole page


@triton.jit
def _gather_tokens(
    run: PageRun,
    new: Rows,
    tail: tl.tensor,
    head: tl.tensor,
    places: tl.tensor,
    dims: tl.tensor,
    DIM: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tuple:
    """Return a tile [places, dims] of the page's tokens in f16, and a mask of those that exist.

    If the page has a tail, the new tokens are stored there. The older ones are read from it only if the page is full.
    """
    in_tail = tail + places[:, None] * (SHAPE.key_dim + SHAPE.value_dim) + dims[None, :]
    columns = (dims < DIM)[None, :]
    is_old = (places < run.first)[:, None] & columns
    is_new = ((places >= run.first) & (places < run.stop))[:, None] & columns
    rows = (run.row - run.first + places) * SHAPE.heads + head
    tile = round_to(tl.load(cells(new, tl.maximum(rows, 0), dims), is_new, 0.0), tl.float16)
    if run.tail != 0:
        tl.store(in_tail, tile, is_new)
    if run.stop == SHAPE.page_size:
        tile = tl.where(is_old, tl.load(in_tail, is_old, 0.0), tile)
    return tile, is_old | is_new


@triton.jit(do_not_specialize=["tail_offset"])
def _write_page_runs(
    runs: tl.tensor, k: Rows, v: Rows, keys: Memory, values: Memory, tail_offset: tl.int64, SHAPE: tl.constexpr
) -> None:
    """Write new keys and values [tokens, heads, dim] to their open pages, and quantise each page that they fill.

    A program is one run, for one KV head.
    """
    fields = runs + tl.program_id(0) // SHAPE.heads * 5  # the five fields of a `PageRun`
    head = tl.program_id(0) % SHAPE.heads
    run = PageRun(tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3), tl.load(fields + 4))
    if run.stop == 0:
        return
    tail = tl.multiple_of((run.tail + tail_offset).to(tl.pointer_type(tl.float16)), 16)
    tail += head * (SHAPE.page_size * (SHAPE.key_dim + SHAPE.value_dim))
    page_head = run.page * SHAPE.heads + head
    fills_page = run.stop == SHAPE.page_size

    places = tl.arange(0, SHAPE.page_width)
    bad_keys = tl.zeros(places.shape, tl.int32)  # 1 for a token whose key is not finite
    for first in range(0, SHAPE.key_dim, SHAPE.dims_together):
        dims = first + tl.arange(0, SHAPE.dims_together)
        tile, exists = _gather_tokens(run, k, tail, head, places, dims, SHAPE.key_dim, SHAPE)
        if fills_page:
            codes, ranges = encode(tile, exists & is_finite(tile), 0)
            tl.store(slots_at(keys, SHAPE.keys, run.page, head, places, dims), codes, exists)
            tl.store(keys.ranges + page_head * SHAPE.key_dim + dims, ranges, dims < SHAPE.key_dim)
            bad_keys |= tl.max((~is_finite(tile)).to(tl.int32), 1)

    for first in range(0, SHAPE.page_size, SHAPE.tokens_together):
        some_places = first + tl.arange(0, SHAPE.tokens_together)
        all_dims = tl.arange(0, SHAPE.value_width)
        rows, present = _gather_tokens(
            run, v, tail + SHAPE.key_dim, head, some_places, all_dims, SHAPE.value_dim, SHAPE
        )
        if fills_page:
            row_codes, row_ranges = encode(rows, present & is_finite(rows), 1)
            row_ranges = tl.where(tl.min(is_finite(rows).to(tl.int32), 1) == 0, NAN_RANGE, row_ranges)
            tl.store(slots_at(values, SHAPE.values, run.page, head, some_places, all_dims), row_codes, present)
            tl.store(
                values.ranges + page_head * SHAPE.page_size + some_places, row_ranges, some_places < SHAPE.page_size
            )
    # No code can stand for a NaN or an infinity in a key. The value carries it instead, to just the queries that see
    # the token. The barrier puts this store after those of the loop.
    tl.debug_barrier()
    tl.store(values.ranges + page_head * SHAPE.page_size + places, NAN_RANGE, bad_keys != 0)


@triton.jit
def _dequantise_pages(
    pages: tl.tensor,
    out: tl.tensor,
    memory: Memory,
    SPACING: tl.constexpr,
    SHAPE: tl.constexpr,
    TOKEN_RANGES: tl.constexpr,
) -> None:
    """Dequantise the keys or the values of `pages` into `out` [tokens, heads, dim].

    A program is 16 tokens of one head. `TOKEN_RANGES` is as in `read_tile`.
    """
    head = tl.program_id(0) % SHAPE.heads
    first = tl.program_id(0) // SHAPE.heads * 16
    page = tl.load(pages + first // SHAPE.page_size)
    places = first % SHAPE.page_size + tl.arange(0, 16)
    WIDTH: tl.constexpr = SHAPE.value_width if TOKEN_RANGES else SHAPE.key_width
    tile = read_tile(memory, SPACING, page, head, places, 16, 0, WIDTH, SHAPE.heads, TOKEN_RANGES)
    rows = (first + tl.arange(0, 16)).to(tl.int64) * SHAPE.heads + head
    dims = tl.arange(0, WIDTH)
    tl.store(out + rows[:, None] * SPACING.dim + dims[None, :], tile, (dims < SPACING.dim)[None, :])


@dataclass(frozen=True, eq=False)
class _Shape(Constants):
    heads: int
    page_size: int
    key_dim: int
    value_dim: int
    keys: Spacing
    values: Spacing
    page_width: int  # the three widths are the sizes above, rounded up to the side of a tile
    key_width: int
    value_width: int
    dims_together: int  # how many of the keys' dimensions are quantised at once
    tokens_together: int  # how many tokens' values are quantised at once


@cache
def _shape(heads: int, page_size: int, key_dim: int, value_dim: int, keys: Spacing, values: Spacing) -> _Shape:
    page_width = tile_width(page_size)
    key_width = tile_width(key_dim)
    value_width = tile_width(value_dim)
    return _Shape(
        heads=heads,
        page_size=page_size,
        key_dim=key_dim,
        value_dim=value_dim,
        keys=keys,
        values=values,
        page_width=page_width,
        key_width=key_width,
        value_width=value_width,
        dims_together=min(_TILE // page_width, key_width),
        tokens_together=min(_TILE // value_width, page_width),
    )


def _shape_of(keys: Paged, values: Paged) -> _Shape:
    return _shape(keys.heads, keys.page_size, keys.dim, values.dim, keys.spacing, values.spacing)


def write(keys: Paged, values: Paged, tail_offset: int, runs: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """Write a step's new tokens, which `runs` lists as `PageRun`s. `tail_offset` is the layer's, in an open page."""
    shape = _shape_of(keys, values)
    grid = (len(runs) * keys.heads,)
    start(_write_page_runs, grid, runs, rows_of(k), rows_of(v), keys.memory, values.memory, tail_offset, shape)


def read(keys: Paged, values: Paged, pages: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """Dequantise full pages into the first rows of contiguous tensors [tokens, heads, dim]."""
    shape = _shape_of(keys, values)
    grid = (len(pages) * keys.page_size // 16 * keys.heads,)
    start(_dequantise_pages, grid, pages, k, keys.memory, keys.spacing, shape, 0)
    start(_dequantise_pages, grid, pages, v, values.memory, values.spacing, shape, keys.page_size)
