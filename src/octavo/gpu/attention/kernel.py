"""One work item, for one KV head: find its rows and keys, sweep them, and store the result."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octavo.gpu.attention.sweep import Source, State, Tile, sweep
from octavo.gpu.batches import Plan, Table, open_plan, owner_of, pages_of
from octavo.gpu.numbers import INFINITY, LOG2_E, LOWEST, invalidate, is_finite, put, split
from octavo.gpu.pages import Memory
from octavo.gpu.rows import Rows, cells, locate

_LARGEST_SHARP_LOGIT = tl.constexpr(65536.0)
_PAGES_AT_ONCE = tl.constexpr(512)


class Results(NamedTuple):
    lse: torch.Tensor | None
    partials: torch.Tensor  # outputs, [partial, head, row, value_dim]
    partial_lses: torch.Tensor


@triton.jit
def piece_of(plan: Plan, sequence: tl.tensor, number: tl.tensor, VARIANT: tl.constexpr) -> tuple:
    """For a sequence's item with this number: its piece, their count, its tile's first row, and the sequence's rows."""
    pieces = tl.load(plan.pieces + sequence)
    rows = (tl.load(plan.first_token + sequence + 1) - tl.load(plan.first_token + sequence)) * VARIANT.group
    # The last rows first: under a causal mask that leaves the short tiles to even out the finish.
    return number % pieces, pieces, (tl.cdiv(rows, VARIANT.rows) - 1 - number // pieces) * VARIANT.rows, rows


@triton.jit
def index_of(plan: Plan, sequence: tl.tensor, head: tl.tensor, row: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    """Among all the call's rows. A sequence's rows go through the group's heads, then on to the next token."""
    token = tl.load(plan.first_token + sequence) + row // VARIANT.group
    return (token * VARIANT.heads + head) * VARIANT.group + row % VARIANT.group


@triton.jit
def _query_part(
    queries: Rows, index: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    dims = FIRST + tl.arange(0, WIDTH)
    return tl.load(cells(queries, index, dims), (dims < DIM)[None, :], 0.0)


@triton.jit
def _read_queries(queries: Rows, index: tl.tensor, keys: Memory, VARIANT: tl.constexpr) -> tuple:
    """The left sides of the products with the keys, and what each row has been divided by."""
    dtype: tl.constexpr = keys.data.dtype.element_ty if keys.scales is None else tl.float16
    main = _query_part(queries, index, 0, VARIANT.main_width, VARIANT.key_dim)
    rest = main
    if VARIANT.rest_width:
        rest = _query_part(queries, index, VARIANT.main_width, VARIANT.rest_width, VARIANT.key_dim)
    divisor = tl.full(index.shape, 1.0, tl.float32)
    if dtype == tl.float16 and main.dtype != dtype:  # a power of two brings them into f16's range, and loses nothing
        main, rest = main.to(tl.float32), rest.to(tl.float32)
        # The floor keeps a row of zeros from dividing by zero, and its scale from underflowing.
        largest = tl.maximum(tl.maximum(tl.max(tl.abs(main), 1), tl.max(tl.abs(rest), 1)), 1e-24)
        divisor = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        main, rest = main / divisor[:, None], rest / divisor[:, None]
    return (split(main, dtype, VARIANT.exact_keys), split(rest, dtype, VARIANT.exact_keys)), divisor


@triton.jit
def _keys_before(
    position: tl.tensor, start: tl.tensor, length: tl.tensor, ranks: tl.tensor, phase: tl.tensor, VARIANT: tl.constexpr
) -> tl.tensor:
    keys = tl.maximum(position, start)
    if VARIANT.sharded:
        PAGE: tl.constexpr = VARIANT.body.page_size
        keys = keys // (ranks * PAGE) * PAGE + tl.minimum(tl.maximum(keys % (ranks * PAGE) - phase * PAGE, 0), PAGE)
    return tl.minimum(keys, length).to(tl.int32)


@triton.jit
def _find_pages(
    table: Table,
    sequence: tl.tensor,
    row_stride: tl.tensor,
    page_count: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    PAGE: tl.constexpr,
) -> tuple:
    """A `Source`'s pages, and whether any of the keys from `first` to `stop` is in one that does not exist."""
    wild = 0
    if table.pages is None:
        pages = sequence
    elif PAGE == 0:
        pages = tl.load(pages_of(table, sequence, row_stride))
        wild = ((pages < 0) | (pages >= page_count)).to(tl.int32)
    else:
        pages = pages_of(table, sequence, row_stride)
        if table.rows is None:  # a cache's own table needs no check
            for column in range(first // PAGE, tl.cdiv(stop, PAGE), _PAGES_AT_ONCE):
                columns = column + tl.arange(0, _PAGES_AT_ONCE)
                named = tl.load(pages + columns, columns < tl.cdiv(stop, PAGE), 0)
                wild |= tl.max(((named < 0) | (named >= page_count)).to(tl.int32), 0)
    return pages, (first < stop) & (wild != 0)


@triton.jit
def _sweep_tail(
    state: State,
    tile: Tile,
    address: tl.tensor,
    head: tl.tensor,
    page_start: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    VARIANT: tl.constexpr,
) -> State:
    """Read an open page, [head, token, key and value], as if it were the end of a sequence's only one."""
    WIDTH: tl.constexpr = VARIANT.key_dim + VARIANT.value_dim
    HEAD_STRIDE: tl.constexpr = VARIANT.body.page_size * WIDTH
    k = tl.multiple_of(address.to(tl.pointer_type(tl.float16)), 16) - page_start.to(tl.int64) * WIDTH
    page = tl.zeros((), tl.int32)
    source = Source(
        Memory(k, 0, HEAD_STRIDE, None), Memory(k + VARIANT.key_dim, 0, HEAD_STRIDE, None), head, page, page
    )
    return sweep(state, tile, source, tl.maximum(first, page_start), stop, VARIANT, VARIANT.tail, True)


@triton.jit
def _is_doubtful(state: State, VARIANT: tl.constexpr) -> tl.tensor:
    """Whether a quick sweep may have gone wrong."""
    doubtful = ~is_finite(tl.sum(state.sums, 1))
    if not VARIANT.biased:
        doubtful |= (tl.abs(state.reference) > _LARGEST_SHARP_LOGIT) & (state.reference != LOWEST)
    return tl.max(doubtful.to(tl.int32), 0) != 0


@triton.jit
def _deliver(
    state: State,
    out: Rows,
    results: Results,
    index: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    pieces: tl.tensor,
    VARIANT: tl.constexpr,
) -> None:
    steps, dims = tl.arange(0, VARIANT.rows), tl.arange(0, VARIANT.value_width)
    lse = state.reference * (VARIANT.unit / LOG2_E) + tl.log(state.total)
    outputs = state.sums * tl.where(state.total == 0, 0.0, 1 / state.total)[:, None]
    mask = (steps < rows)[:, None] & (dims < VARIANT.value_dim)[None, :]
    if pieces == 1:
        put(cells(out, index, dims), outputs, mask)
        if results.lse is not None:
            tl.store(results.lse + index, lse, steps < rows)
    else:
        places = partial.to(tl.int64) * VARIANT.rows + steps
        tl.store(results.partials + places[:, None] * VARIANT.value_dim + dims[None, :], outputs, mask)
        tl.store(results.partial_lses + places, lse, steps < rows)


@triton.jit(do_not_specialize=["sequences", "row_stride", "page_count", "left", "right", "query_offset", "tail_offset"])
def attend(
    queries: Rows,
    out: Rows,
    results: Results,
    mask: Rows,  # [tokens, heads, keys]; this and the next two may be None
    slopes: Rows,  # [sequences, heads, 1]
    sinks: Rows,  # [heads, 1]
    keys: Memory,
    values: Memory,
    table: Table,
    plan_memory: tl.tensor,
    sequences: tl.int32,
    row_stride: tl.int64,
    page_count: tl.int32,
    tail_offset: tl.int64,
    left: tl.int64,
    right: tl.int64,
    query_offset: tl.int64,
    scale: tl.float32,
    softcap: tl.float32,
    VARIANT: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = VARIANT.keys
    PAGE: tl.constexpr = VARIANT.body.page_size
    plan = open_plan(plan_memory, sequences)
    item, head = tl.program_id(0) // VARIANT.heads, tl.program_id(0) % VARIANT.heads
    sequence = owner_of(item, plan.first_item, sequences)
    if sequence > sequences:
        return
    number = item - tl.load(plan.first_item + sequence)
    piece, pieces, first_row, rows = piece_of(plan, sequence, number, VARIANT)
    start, claimed_length = tl.load(plan.start + sequence), tl.load(plan.length + sequence)
    length = tl.maximum(claimed_length, 0)
    own = tl.minimum(sequence, sequences - 1)  # the spare tokens have nothing of their own to look up

    # Rows past the end repeat the last one, so that nothing up to the store needs a mask.
    row = tl.minimum(first_row + tl.arange(0, VARIANT.rows), rows - 1)
    index, query_head = index_of(plan, sequence, head, row, VARIANT), head * VARIANT.group + row % VARIANT.group
    parts, divisor = _read_queries(queries, index, keys, VARIANT)
    whole_length, ranks, phase = length, 1, 0
    if VARIANT.sharded:
        shard = table.shards + 3 * own
        whole_length, ranks, phase = tl.load(shard), tl.maximum(tl.load(shard + 1), 1), tl.load(shard + 2)
    position = whole_length - rows // VARIANT.group + row // VARIANT.group + query_offset.to(tl.int64)
    first_key = _keys_before(position - left, start, length, ranks, phase, VARIANT)
    stop_key = _keys_before(position + right + 1, start, length, ranks, phase, VARIANT)
    slope, mask_rows, mask_stride = 0.0, 0, 0
    if VARIANT.sloped:
        slope = tl.load(locate(slopes, own * VARIANT.heads * VARIANT.group + query_head)).to(tl.float32)
    if VARIANT.masked:
        mask_rows, mask_stride = locate(mask, index), mask[1]
    row_scale = divisor * (scale * (LOG2_E / VARIANT.unit))
    tile = Tile(parts, row_scale, first_key, stop_key, position, softcap, slope, mask_rows, mask_stride, ranks, phase)

    lowest, highest = tl.min(first_key, 0), tl.max(stop_key, 0)
    share = tl.cdiv(tl.cdiv(highest, KEYS) - lowest // KEYS, pieces) * KEYS
    first = lowest // KEYS * KEYS + piece * share
    stop = tl.where(lowest < highest, tl.minimum(highest, first + share), first)
    body_stop = stop if keys.scales is None else tl.minimum(stop, length // PAGE * PAGE)
    pages, wild = _find_pages(table, own, row_stride, page_count, tl.maximum(first, lowest), body_stop, PAGE)
    source = Source(keys, values, head, pages, page_count - 1)

    reference, total = tl.full(row.shape, LOWEST, tl.float32), tl.zeros(row.shape, tl.float32)
    if sinks is not None:
        sink = tl.load(locate(sinks, query_head)).to(tl.float32) * (LOG2_E / VARIANT.unit)
        sink = tl.where((piece == 0) & (sequence < sequences), sink, -INFINITY)
        reference, total = tl.where(sink != -INFINITY, sink, reference), tl.where(sink != -INFINITY, 1.0, total)
    fresh = State(reference, total, tl.zeros((VARIANT.rows, VARIANT.value_width), tl.float32))
    state = sweep(fresh, tile, source, first, body_stop, VARIANT, VARIANT.body, False)
    if _is_doubtful(state, VARIANT):
        state = sweep(fresh, tile, source, first, body_stop, VARIANT, VARIANT.body, True)
    if keys.scales is not None:
        address = tl.load(table.tails + own) + tail_offset
        state = _sweep_tail(state, tile, address, head, length // PAGE * PAGE, first, stop, VARIANT)

    state = State(state.reference, invalidate(state.total, wild | (claimed_length < 0)), state.sums)
    partial = (tl.load(plan.first_partial + sequence) + number) * VARIANT.heads + head
    _deliver(state, out, results, index, partial, rows - first_row, pieces, VARIANT)
