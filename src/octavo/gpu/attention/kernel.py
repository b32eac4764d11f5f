"""The attention kernel. A program finds its query tile and KV split, sweeps those keys, and stores the result."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octavo.gpu.attention.sweep import KvSource, QueryTile, SoftmaxState, sweep
from octavo.gpu.batches import Plan, Table, open_plan, owner_of, pages_of
from octavo.gpu.numbers import INFINITY, LOG2_E, LOWEST, invalidate, is_finite, put, to_terms
from octavo.gpu.pages import Memory
from octavo.gpu.rows import Rows, cells, locate

_LARGEST_PRECISE_LOGIT = tl.constexpr(65536.0)  # beyond it, the quick sweep's fused multiply-add is too coarse
_PAGES_AT_ONCE = tl.constexpr(512)


class Results(NamedTuple):
    """Where results other than the output go."""

    lse: torch.Tensor | None  # each row's log-sum-exp, if the caller wants it
    partials: torch.Tensor  # the outputs of KV splits, [partial, head, row, value_dim]
    partial_lses: torch.Tensor  # [partial, head, row]


@triton.jit
def locate_item(plan: Plan, sequence: tl.tensor, number: tl.tensor, VARIANT: tl.constexpr) -> tuple:
    """Say which KV split of which query tile a sequence's item with this number is.

    Return the split's index, the tile's count of splits, the tile's first row, and the sequence's count of rows.
    """
    kv_splits = tl.load(plan.kv_splits + sequence)
    rows = (tl.load(plan.first_token + sequence + 1) - tl.load(plan.first_token + sequence)) * VARIANT.group
    kv_split = number % kv_splits
    # The last tile comes first. Under a causal mask, that leaves the tiles with few keys to even out the finish.
    first_row = (tl.cdiv(rows, VARIANT.rows) - 1 - number // kv_splits) * VARIANT.rows
    return kv_split, kv_splits, first_row, rows


@triton.jit
def row_index(plan: Plan, sequence: tl.tensor, head: tl.tensor, row: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    """Return where a sequence's row for this KV head lies among all the call's rows, [tokens, query heads].

    A sequence's rows go through the query heads that share the KV head, and then on to the next token.
    """
    token = tl.load(plan.first_token + sequence) + row // VARIANT.group
    return (token * VARIANT.heads + head) * VARIANT.group + row % VARIANT.group


@triton.jit
def _load_query_part(
    queries: Rows, index: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    dims = FIRST + tl.arange(0, WIDTH)
    return tl.load(cells(queries, index, dims), (dims < DIM)[None, :], 0.0)


@triton.jit
def _read_queries(queries: Rows, index: tl.tensor, keys: Memory, VARIANT: tl.constexpr) -> tuple:
    """Return the left operands of QK for the two parts of the head's dimension, and each row's divisor.

    Queries that meet f16 keys are divided by a power of two, which brings them into f16's range and loses nothing.
    """
    dtype: tl.constexpr = keys.data.dtype.element_ty if keys.ranges is None else tl.float16
    main = _load_query_part(queries, index, 0, VARIANT.main_width, VARIANT.key_dim)
    rest = main
    if VARIANT.rest_width:
        rest = _load_query_part(queries, index, VARIANT.main_width, VARIANT.rest_width, VARIANT.key_dim)
    divisor = tl.full(index.shape, 1.0, tl.float32)
    if dtype == tl.float16 and main.dtype != dtype:
        main, rest = main.to(tl.float32), rest.to(tl.float32)
        # The floor keeps a row of zeros from dividing by zero, and its scale from underflowing.
        largest = tl.maximum(tl.maximum(tl.max(tl.abs(main), 1), tl.max(tl.abs(rest), 1)), 1e-24)
        divisor = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)  # the exponent alone
        main, rest = main / divisor[:, None], rest / divisor[:, None]
    main_terms = to_terms(main, dtype, VARIANT.exact_keys)
    rest_terms = to_terms(rest, dtype, VARIANT.exact_keys)
    return (main_terms, rest_terms), divisor


@triton.jit
def _keys_before(
    position: tl.tensor, start: tl.tensor, length: tl.tensor, ranks: tl.tensor, phase: tl.tensor, VARIANT: tl.constexpr
) -> tl.tensor:
    """Return how many of this rank's slots lie before a position in the whole sequence, from `start` to `length`."""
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
    """Return a `KvSource`'s `pages`, and whether any key from `first` to `stop` is in a page that does not exist."""
    out_of_range = 0
    if table.pages is None:
        pages = sequence
    elif PAGE == 0:
        pages = tl.load(pages_of(table, sequence, row_stride))
        out_of_range = ((pages < 0) | (pages >= page_count)).to(tl.int32)
    else:
        pages = pages_of(table, sequence, row_stride)
        if table.rows is None:  # a cache's own table needs no check
            for column in range(first // PAGE, tl.cdiv(stop, PAGE), _PAGES_AT_ONCE):
                columns = column + tl.arange(0, _PAGES_AT_ONCE)
                named = tl.load(pages + columns, columns < tl.cdiv(stop, PAGE), 0)
                out_of_range |= tl.max(((named < 0) | (named >= page_count)).to(tl.int32), 0)
    return pages, (first < stop) & (out_of_range != 0)


@triton.jit
def _sweep_tail(
    state: SoftmaxState,
    tile: QueryTile,
    address: tl.tensor,
    head: tl.tensor,
    page_start: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    VARIANT: tl.constexpr,
) -> SoftmaxState:
    """Sweep an int8 cache's open page, which is f16 [head, token, key and value] at `address`.

    The pointers are moved back by `page_start` tokens, so that it reads as the end of one page with all the keys.
    """
    WIDTH: tl.constexpr = VARIANT.key_dim + VARIANT.value_dim
    HEAD_STRIDE: tl.constexpr = VARIANT.body.page_size * WIDTH
    k = tl.multiple_of(address.to(tl.pointer_type(tl.float16)), 16) - page_start.to(tl.int64) * WIDTH
    page = tl.zeros((), tl.int32)
    source = KvSource(
        Memory(k, 0, HEAD_STRIDE, None), Memory(k + VARIANT.key_dim, 0, HEAD_STRIDE, None), head, page, page
    )
    return sweep(state, tile, source, tl.maximum(first, page_start), stop, VARIANT, VARIANT.tail, True)


@triton.jit
def _needs_exact_pass(state: SoftmaxState, VARIANT: tl.constexpr) -> tl.tensor:
    """Whether a quick sweep has met a number that is not finite or a huge logit, and so must be done again safely."""
    needs_exact_pass = ~is_finite(tl.sum(state.accumulator, 1))
    if not VARIANT.biased:
        needs_exact_pass |= (tl.abs(state.row_max) > _LARGEST_PRECISE_LOGIT) & (state.row_max != LOWEST)
    return tl.max(needs_exact_pass.to(tl.int32), 0) != 0


@triton.jit
def _epilogue(
    state: SoftmaxState,
    out: Rows,
    results: Results,
    index: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    kv_splits: tl.tensor,
    VARIANT: tl.constexpr,
) -> None:
    """Normalise the accumulator and store it with its LSE: as the result, or as a partial if the tile was split."""
    tile_rows = tl.arange(0, VARIANT.rows)
    dims = tl.arange(0, VARIANT.value_width)
    lse = state.row_max * (VARIANT.unit / LOG2_E) + tl.log(state.row_sum)
    outputs = state.accumulator * tl.where(state.row_sum == 0, 0.0, 1 / state.row_sum)[:, None]
    mask = (tile_rows < rows)[:, None] & (dims < VARIANT.value_dim)[None, :]
    if kv_splits == 1:
        put(cells(out, index, dims), outputs, mask)
        if results.lse is not None:
            tl.store(results.lse + index, lse, tile_rows < rows)
    else:
        places = partial.to(tl.int64) * VARIANT.rows + tile_rows
        tl.store(results.partials + places[:, None] * VARIANT.value_dim + dims[None, :], outputs, mask)
        tl.store(results.partial_lses + places, lse, tile_rows < rows)


@triton.jit(do_not_specialize=["sequences", "row_stride", "page_count", "left", "right", "query_offset", "tail_offset"])
def attend_kv_split(
    queries: Rows,
    out: Rows,
    results: Results,
    mask: Rows,  # [tokens, query heads, keys]; or None
    slopes: Rows,  # [sequences, query heads, 1]; or None
    sinks: Rows,  # [query heads, 1]; or None
    keys: Memory,
    values: Memory,
    table: Table,
    plan_memory: tl.tensor,
    sequences: tl.int32,
    row_stride: tl.int64,
    page_count: tl.int32,
    tail_offset: tl.int64,
    left: tl.int64,  # a query sees this many keys before its own position, and `right` after it
    right: tl.int64,
    query_offset: tl.int64,
    scale: tl.float32,
    softcap: tl.float32,
    VARIANT: tl.constexpr,
) -> None:
    """Compute `softmax(scale * queries @ keys.T + biases) @ values` over paged keys and values.

    `queries` is [tokens, query heads, key_dim], and `out` is [tokens, query heads, value_dim]. A program is one KV
    split of one query tile, for one KV head, as the plan says. The host cannot check indices that are on the GPU, so
    rows that depend on a length or a page that is out of range get NaN.
    """
    KEYS: tl.constexpr = VARIANT.keys
    PAGE: tl.constexpr = VARIANT.body.page_size
    plan = open_plan(plan_memory, sequences)
    item = tl.program_id(0) // VARIANT.heads
    head = tl.program_id(0) % VARIANT.heads
    sequence = owner_of(item, plan.first_item, sequences)
    if sequence > sequences:  # the grid follows from shapes, and so may be larger than the plan
        return
    number = item - tl.load(plan.first_item + sequence)
    kv_split, kv_splits, first_row, rows = locate_item(plan, sequence, number, VARIANT)
    start = tl.load(plan.start + sequence)
    claimed_length = tl.load(plan.length + sequence)
    length = tl.maximum(claimed_length, 0)
    own = tl.minimum(sequence, sequences - 1)  # the spare tokens have nothing of their own to look up

    # Rows past the end repeat the last one, so that nothing up to the store needs a mask.
    row = tl.minimum(first_row + tl.arange(0, VARIANT.rows), rows - 1)
    index = row_index(plan, sequence, head, row, VARIANT)
    query_head = head * VARIANT.group + row % VARIANT.group
    parts, divisor = _read_queries(queries, index, keys, VARIANT)

    # Find the keys that each row sees, and its biases.
    whole_length = length
    ranks = 1
    phase = 0
    if VARIANT.sharded:
        shard = table.shards + 3 * own  # the three fields of a `Shard`
        whole_length = tl.load(shard)
        ranks = tl.maximum(tl.load(shard + 1), 1)
        phase = tl.load(shard + 2)
    position = whole_length - rows // VARIANT.group + row // VARIANT.group + query_offset.to(tl.int64)
    first_key = _keys_before(position - left, start, length, ranks, phase, VARIANT)
    stop_key = _keys_before(position + right + 1, start, length, ranks, phase, VARIANT)
    slope, mask_rows, mask_stride = 0.0, 0, 0
    if VARIANT.sloped:
        slope = tl.load(locate(slopes, own * VARIANT.heads * VARIANT.group + query_head)).to(tl.float32)
    if VARIANT.masked:
        mask_rows = locate(mask, index)
        mask_stride = mask[1]  # the stride of its columns
    row_scale = divisor * (scale * (LOG2_E / VARIANT.unit))
    tile = QueryTile(
        parts, row_scale, first_key, stop_key, position, softcap, slope, mask_rows, mask_stride, ranks, phase
    )

    # The tile's splits share equally the blocks of keys that any of its rows sees.
    lowest = tl.min(first_key, 0)
    highest = tl.max(stop_key, 0)
    split_keys = tl.cdiv(tl.cdiv(highest, KEYS) - lowest // KEYS, kv_splits) * KEYS
    first = lowest // KEYS * KEYS + kv_split * split_keys
    stop = tl.where(lowest < highest, tl.minimum(highest, first + split_keys), first)
    # In an int8 cache, the keys after the last full page are in the sequence's open page.
    body_stop = stop if keys.ranges is None else tl.minimum(stop, length // PAGE * PAGE)
    pages, out_of_range = _find_pages(table, own, row_stride, page_count, tl.maximum(first, lowest), body_stop, PAGE)
    source = KvSource(keys, values, head, pages, page_count - 1)

    row_max = tl.full(row.shape, LOWEST, tl.float32)
    row_sum = tl.zeros(row.shape, tl.float32)
    if sinks is not None:  # a sink is one more logit with no value, and only the first split counts it
        sink = tl.load(locate(sinks, query_head)).to(tl.float32) * (LOG2_E / VARIANT.unit)
        sink = tl.where((kv_split == 0) & (sequence < sequences), sink, -INFINITY)
        row_max = tl.where(sink != -INFINITY, sink, row_max)
        row_sum = tl.where(sink != -INFINITY, 1.0, row_sum)
    initial = SoftmaxState(row_max, row_sum, tl.zeros((VARIANT.rows, VARIANT.value_width), tl.float32))
    state = sweep(initial, tile, source, first, body_stop, VARIANT, VARIANT.body, False)
    if _needs_exact_pass(state, VARIANT):
        state = sweep(initial, tile, source, first, body_stop, VARIANT, VARIANT.body, True)
    if keys.ranges is not None:
        address = tl.load(table.tails + own) + tail_offset
        state = _sweep_tail(state, tile, address, head, length // PAGE * PAGE, first, stop, VARIANT)

    state = SoftmaxState(
        state.row_max, invalidate(state.row_sum, out_of_range | (claimed_length < 0)), state.accumulator
    )
    partial = (tl.load(plan.first_partial + sequence) + number) * VARIANT.heads + head
    _epilogue(state, out, results, index, partial, rows - first_row, kv_splits, VARIANT)
