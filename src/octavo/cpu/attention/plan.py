"""Attention's first launch: check the batch's values, and cut the work into query tiles, KV splits and work items."""

from octavo.cpu.attention.arguments import (
    BLOCK,
    MOST_QUERY_TILE_ROWS,
    SPAN,
    AttentionJob,
    KvSplit,
    Plan,
    QueryTile,
    position_of,
    spans_of,
    visible_keys,
)
from octavo.cpu.attention.state import VALUES, clear, finish
from octavo.cpu.kv.batches import Batch, entry_of, keys_fault
from octavo.cpu.kv.pages import Spacing
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import WORK_PER_THREAD, Extent
from octavo.cpu.simd import View, native
from octavo.formats import F32

_READING_COST = 2  # reading a key from memory takes as long as multiplying it by this many rows
_ROW_COST = 32  # loading a row and writing its output take as long as multiplying it by this many keys
_ITEM_WORK = 4 << 20  # small splits are joined into one item up to this many multiply-adds
_MOST_BYTES_AHEAD = 512 << 10  # of one block of keys over a tile's heads, which is prefetched whole


@native
def _work(call: AttentionJob, tile: QueryTile) -> int:
    """An estimate of a tile's cost, in multiply-adds."""
    geometry = call.pages.geometry
    keys = (tile.stop_key - tile.first_key + _ROW_COST) * tile.heads
    return keys * (tile.rows + _READING_COST) * (geometry.key_dim + geometry.value_dim)


@native
def _has_short_runs(spacing: Spacing, dim: int, page_size: int) -> bool:
    """Whether one head's contiguous memory is only a token or a small page, with the next head's right after it."""
    row_bytes = dim * spacing.element_bytes
    small_pages = page_size < BLOCK and BLOCK % page_size == 0
    return spacing.head_stride == row_bytes or (small_pages and spacing.head_stride == page_size * row_bytes)


@native
def _heads_together(call: AttentionJob) -> int:
    """The most KV heads in a tile: several if that makes for longer reads, while it still leaves every thread work."""
    pages = call.pages
    geometry = pages.geometry
    if call.tables_by_head or pages.keys.data.is_null:  # only strided pages have `keys.data`
        return 1
    if not _has_short_runs(pages.keys.spacing, geometry.key_dim, geometry.page_size):
        return 1
    if not _has_short_runs(pages.values.spacing, geometry.value_dim, geometry.page_size):
        return 1
    most = min(geometry.heads, _MOST_BYTES_AHEAD // (BLOCK * geometry.key_dim * pages.keys.spacing.element_bytes))
    reach = call.options.left + call.options.right
    spans = 0
    for sequence in range(Batch.at(call.batch).sequences):
        spans += (min(entry_of(call.batch, sequence).length, reach) + SPAN - 1) // SPAN
    return max(1, min(most, geometry.heads * spans // (2 * call.plan.threads)))


@native
def _list_tiles(call: AttentionJob) -> int:
    """Fill `plan.tiles`, and return their count. None has over `MOST_QUERY_TILE_ROWS` rows, which bounds scratch."""
    tile_rows = call.plan.tile_rows
    together = _heads_together(call)
    heads = call.heads
    count = 0
    for sequence in range(Batch.at(call.batch).sequences):
        entry = entry_of(call.batch, sequence)
        rows = entry.tokens * call.group
        tile_heads = max(1, min(together, MOST_QUERY_TILE_ROWS // max(rows, 1)))
        for head in range(0, heads, tile_heads):
            # The last rows come first: under a causal mask that leaves the cheap tiles to even out the finish.
            for first_row in range((rows - 1) // tile_rows * tile_rows, -1, -tile_rows):
                stop_row = min(first_row + tile_rows, rows)
                first_key, _ = visible_keys(call, entry, position_of(call, entry, first_row // call.group))
                _, stop_key = visible_keys(call, entry, position_of(call, entry, (stop_row - 1) // call.group))
                tile = QueryTile.at(call.plan.tiles)[count]
                tile.sequence = sequence
                tile.first_head = head
                tile.heads = min(tile_heads, heads - head)
                tile.first_row = first_row
                tile.rows = stop_row - first_row
                tile.first_key = first_key
                tile.stop_key = stop_key
                count += 1
    return count


@native
def _list_splits(call: AttentionJob, tiles: int, remaining: int, threads: int) -> int:
    """Fill `plan.splits`, and return their count. `remaining` starts as the work of all the tiles.

    Each split takes at most a share of the work that remains, so the threads finish together. A tile stays whole if
    the workspace has no room for its partial states, or for more splits.
    """
    plan = call.plan
    count = 0
    floats_used = 0
    for number in range(tiles):
        tile = QueryTile.at(plan.tiles)[number]
        span, stop_span = spans_of(tile)
        spans = stop_span - span
        work = _work(call, tile)
        floats = spans * tile.heads * tile.rows * (VALUES + call.pages.geometry.value_width)
        may_split = threads > 1 and spans > 1 and floats_used + floats <= plan.partial_floats
        first_split = count
        while count == first_split or span < stop_span:  # a tile that sees no keys needs a split too, to write zeros
            taken = stop_span - span
            if may_split and count - number < plan.spare_splits:
                span_work = work // spans + 1
                still_to_do = remaining - work + taken * span_work
                taken = min(taken, 1 + still_to_do // (2 * threads * span_work))
            split = KvSplit.at(plan.splits)[count]
            split.tile = tile.memory
            split.first_span = span
            split.stop_span = span + taken
            split.work = work * taken // spans if spans > 1 else work
            span += taken
            count += 1
        tile.splits = count - first_split
        tile.finished_splits = 0
        tile.partials = plan.partials.after(floats_used)
        if tile.splits > 1:
            floats_used += floats
        remaining -= work
    return count


@native
def _list_items(plan: Plan, splits: int, remaining: int, threads: int) -> int:
    """Join runs of small splits into work items, and return their count. Like splits, items shrink towards the end."""
    items = 0
    room = 0  # how much more work the current item may take
    for number in range(splits):
        work = KvSplit.at(plan.splits)[number].work
        if work > room or number == 0:
            plan.first_splits[items] = number
            items += 1
            room = min(_ITEM_WORK, remaining // (4 * threads))
        room -= work
        remaining -= work
    plan.first_splits[items] = splits
    return items


@native
def _fill_padding(call: AttentionJob, scratch: View) -> None:
    """Give the rows beyond the batch's tokens an output of zeros and an LSE of -inf."""
    geometry = call.pages.geometry
    query_heads = call.heads * call.group
    empty = scratch.cast(F32).with_stride(VALUES + geometry.value_width)
    clear(empty)
    for index in range(Batch.at(call.batch).tokens * query_heads, call.tokens * query_heads):
        finish(empty, call.out, call.lse, index, geometry.value_dim)


@Kernel
def plan_attention(call: AttentionJob, item: int, scratch: View) -> int:
    """Check the batch and fill the workspace of `call.plan`, in one work item. Returns a fault's status, or 0.

    Its scratch is one softmax state, which is less than the launch that follows has asked for.
    """
    fault = keys_fault(call.batch, call.tokens, call.layer, call.options.mask_keys)
    if fault:
        return fault
    _fill_padding(call, scratch)
    tiles = _list_tiles(call)
    work = 0
    for number in range(tiles):
        work += _work(call, QueryTile.at(call.plan.tiles)[number])
    extent = Extent.at(call.plan.extent)
    extent.threads = min(call.plan.threads, 1 + work // WORK_PER_THREAD)
    splits = _list_splits(call, tiles, work, extent.threads)
    extent.items = _list_items(call.plan, splits, work, extent.threads)
    return 0
