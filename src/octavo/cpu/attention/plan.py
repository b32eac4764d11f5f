"""Attention's first launch: check the step's values, and cut the work into pieces."""

from octavo.cpu.attention.arguments import (
    BLOCK,
    MOST_UNIT_ROWS,
    SPAN,
    Attention,
    Piece,
    Plan,
    Unit,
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

_READING_COST = 2  # of a key, in rows
_ROW_COST = 32  # of setting it out and finishing it, in keys
_ITEM_WORK = 4 << 20  # small pieces are joined up to this
_MOST_BYTES_AHEAD = 512 << 10  # one block of keys, which is prefetched whole


@native
def _work(call: Attention, unit: Unit) -> int:
    geometry = call.pages.geometry
    keys = (unit.stop_key - unit.first_key + _ROW_COST) * unit.heads
    return keys * (unit.rows + _READING_COST) * (geometry.key_dim + geometry.value_dim)


@native
def _has_short_runs(spacing: Spacing, dim: int, page_size: int) -> bool:
    """Whether each head has only a row or a small page in one place, with the next head's beside it."""
    row_bytes = dim * spacing.element_bytes
    small_pages = page_size < BLOCK and BLOCK % page_size == 0
    return spacing.head_stride == row_bytes or (small_pages and spacing.head_stride == page_size * row_bytes)


@native
def _heads_together(call: Attention) -> int:
    """Several where that makes for longer reads, while it leaves every thread work."""
    pages, geometry = call.pages, call.pages.geometry
    if call.by_head or pages.keys.data.is_null:
        return 1
    if not _has_short_runs(pages.keys.spacing, geometry.key_dim, geometry.page_size):
        return 1
    if not _has_short_runs(pages.values.spacing, geometry.value_dim, geometry.page_size):
        return 1
    most = min(geometry.heads, _MOST_BYTES_AHEAD // (BLOCK * geometry.key_dim * pages.keys.spacing.element_bytes))
    spans, reach = 0, call.options.left + call.options.right
    for sequence in range(Batch.at(call.batch).sequences):
        spans += (min(entry_of(call.batch, sequence).length, reach) + SPAN - 1) // SPAN
    return max(1, min(most, geometry.heads * spans // (2 * call.plan.threads)))


@native
def _list_units(call: Attention) -> int:
    count, unit_rows, together, heads = 0, call.plan.unit_rows, _heads_together(call), call.heads
    for sequence in range(Batch.at(call.batch).sequences):
        entry = entry_of(call.batch, sequence)
        rows = entry.tokens * call.group
        unit_heads = max(1, min(together, MOST_UNIT_ROWS // max(rows, 1)))
        for head in range(0, heads, unit_heads):
            # The last rows first: under a causal mask that leaves the short units to even out the finish.
            for first_row in range((rows - 1) // unit_rows * unit_rows, -1, -unit_rows):
                unit, stop_row = Unit.at(call.plan.units)[count], min(first_row + unit_rows, rows)
                unit.sequence, unit.first_head, unit.heads = sequence, head, min(unit_heads, heads - head)
                unit.first_row, unit.rows = first_row, stop_row - first_row
                unit.first_key = visible_keys(call, entry, position_of(call, entry, first_row // call.group))[0]
                unit.stop_key = visible_keys(call, entry, position_of(call, entry, (stop_row - 1) // call.group))[1]
                count += 1
    return count


@native
def _cut_pieces(call: Attention, units: int, remaining: int, threads: int) -> int:
    """Each piece takes at most a share of the work that remains, so the threads finish together."""
    plan, count, floats_used = call.plan, 0, 0
    for number in range(units):
        unit = Unit.at(plan.units)[number]
        span, stop_span = spans_of(unit)
        spans, work, first_piece = stop_span - span, _work(call, unit), count
        floats = spans * unit.heads * unit.rows * (VALUES + call.pages.geometry.value_width)
        may_split = threads > 1 and spans > 1 and floats_used + floats <= plan.partial_floats
        while count == first_piece or span < stop_span:
            taken = stop_span - span
            if may_split and count - number < plan.spare_pieces:
                span_work = work // spans + 1
                still_to_do = remaining - work + taken * span_work
                taken = min(taken, 1 + still_to_do // (2 * threads * span_work))
            piece = Piece.at(plan.pieces)[count]
            piece.unit, piece.first_span, piece.stop_span = unit.memory, span, span + taken
            piece.work = work * taken // spans if spans > 1 else work
            span, count = span + taken, count + 1
        unit.pieces, unit.finished_pieces, unit.partials = count - first_piece, 0, plan.partials.after(floats_used)
        floats_used += floats if unit.pieces > 1 else 0
        remaining -= work
    return count


@native
def _join_pieces(plan: Plan, pieces: int, remaining: int, threads: int) -> int:
    """Into items, which also shrink towards the end."""
    items, room = 0, 0
    for number in range(pieces):
        work = Piece.at(plan.pieces)[number].work
        if work > room or not number:
            plan.first_pieces[items] = number
            items, room = items + 1, min(_ITEM_WORK, remaining // (4 * threads))
        room, remaining = room - work, remaining - work
    plan.first_pieces[items] = pieces
    return items


@native
def _fill_padding(call: Attention, scratch: View) -> None:
    geometry = call.pages.geometry
    empty, heads = scratch.cast(F32).with_stride(VALUES + geometry.value_width), call.heads * call.group
    clear(empty)
    for index in range(Batch.at(call.batch).tokens * heads, call.tokens * heads):
        finish(empty, call.out, call.lse, index, geometry.value_dim)


@Kernel
def plan_attention(call: Attention, item: int, scratch: View) -> int:
    fault = keys_fault(call.batch, call.tokens, call.layer, call.options.mask_keys)
    if fault:
        return fault
    _fill_padding(call, scratch)
    units, work = _list_units(call), 0
    for number in range(units):
        work += _work(call, Unit.at(call.plan.units)[number])
    extent = Extent.at(call.plan.extent)
    extent.threads = min(call.plan.threads, 1 + work // WORK_PER_THREAD)
    extent.items = _join_pieces(call.plan, _cut_pieces(call, units, work, extent.threads), work, extent.threads)
    return 0
