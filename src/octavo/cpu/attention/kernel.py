"""Attention's second launch: the online softmax over KV splits.

From the outside in, the loops run over an item's splits, a split's spans, a span's blocks of keys, and the bands of
rows that see a block. Each band does QK, the softmax's step and PV.
"""

from octavo.cpu.attention import sheets, strides
from octavo.cpu.attention.arguments import (
    BLOCK,
    SPAN,
    AttentionJob,
    KvSplit,
    QueryTile,
    original_key,
    skips_pages,
    spans_of,
)
from octavo.cpu.attention.reader import Reader
from octavo.cpu.attention.scratch import (
    BAND_ROWS,
    TOKENS_AHEAD,
    KeyRange,
    Scratch,
    align_up,
    as_left_operand,
    clear_keys,
    find_keys,
    lay_out,
    scratch_offsets,
    states_at,
)
from octavo.cpu.attention.softmax import PREFETCHED_BYTES, Row, bias, hide_outside, weigh
from octavo.cpu.attention.state import LOWEST, ROW_MAX, VALUES, clear, finish, merge, set_logit
from octavo.cpu.gemm.microkernel import dot_for
from octavo.cpu.kv.pages import PageFormat
from octavo.cpu.rowwise.rows import prefetch_row, read_number
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.simd import GRANULE, View, native, outlined, unrolled
from octavo.cpu.simd.system import atomic_add


def scratch_bytes(rows: int, key_dim: int, value_dim: int) -> int:
    """The most scratch that a query tile of up to `rows` rows uses, on pages of any layout and format."""
    key_depth = align_up(key_dim, GRANULE)
    value_width = align_up(value_dim, GRANULE)
    reader_bytes = max(sheets.reader_bytes(key_depth), strides.reader_bytes(key_depth, value_width))
    return scratch_offsets(rows, rows, key_depth, value_width).reader + reader_bytes


@unrolled
def reader_of(formats: PageFormat) -> Reader:
    if formats.along:
        return strides.READER_ALONG
    return strides.READER if formats.strided else sheets.READER


@native
def finish_scores(call: AttentionJob, scratch: Scratch, row: Row, scores: View) -> None:
    """Bias one row's scores for the current block, and hide the keys that the row does not see."""
    start = scratch.band.start
    if call.options.biased:
        entry = scratch.current.entry
        stop = min(start + BLOCK, row.stop_key)
        # Biases go by position in the whole sequence. If the table skips pages, that jumps at each page's end.
        run = min(BLOCK, call.pages.geometry.page_size) if skips_pages(entry) else BLOCK
        for key in range(start, stop, run):
            position = original_key(call, entry, key)
            count = min(run, stop - key)
            bias(call.options, row, position, count, entry.start, scores.after(key - start), scratch.spare)
    if row.first_key > start or row.stop_key < start + BLOCK:
        hide_outside(scores, row.first_key - start, row.stop_key - start)


@native
def _add_values(
    formats: PageFormat, call: AttentionJob, scratch: Scratch, rows: Row, scores: View, states: View
) -> None:
    """Turn the scores of the band's current head into weights, and add the weighted values to its states."""
    reader = reader_of(formats)
    count = scratch.band.rows
    weights = as_left_operand(scores, BLOCK, formats.values)
    ahead = reader.upcoming(call, scratch, formats, scratch.band.start)
    fetched = min(count * PREFETCHED_BYTES, ahead.stride // 2)  # by the softmax, which leaves the rest to PV
    for number in range(count):
        finish_scores(call, scratch, rows[number], scores.row(number))
        dot = dot_for(formats.values)
        upcoming = ahead.after(min(number * PREFETCHED_BYTES, fetched))
        weigh(dot, scores.row(number), weights.row(number), states.row(number), scratch.scale, upcoming)

    upcoming = ahead.after(fetched).with_stride(ahead.stride - fetched)
    reader.multiply_values(call, scratch, formats, scratch.band, weights, states.after(VALUES), upcoming)


@native
def _attend_band(formats: PageFormat, call: AttentionJob, scratch: Scratch, first: int, states: View) -> None:
    """Add one block of keys to the states of `scratch.band`, which starts at the tile's row `first`.

    Memory never stands idle: both GEMMs prefetch, and so does the softmax between them. Every head's keys come
    before any values, so that what has been prefetched fits in the L2 cache.
    """
    band = scratch.band
    first_head = band.head
    head_rows = QueryTile.at(scratch.tile).rows
    queries = as_left_operand(scratch.queries, scratch.query_stride, formats.keys)
    scores = scratch.scores.with_stride(BLOCK)
    for number in range(band.heads):
        band.head = first_head + number
        row = first + number * head_rows
        reader_of(formats).multiply_keys(call, scratch, formats, band, queries.row(row), scores.row(number * band.rows))
    for number in range(band.heads):
        band.head = first_head + number
        row = first + number * head_rows
        _add_values(formats, call, scratch, Row.at(scratch.rows)[row], scores.row(number * band.rows), states.row(row))


@outlined
def _attend_span(
    call: AttentionJob,
    scratch: Scratch,
    formats: PageFormat,
    span: int,
    first_row: int,
    stop_row: int,
    states: View,
    nan_safe: bool,
) -> None:
    """Compute the states of the rows from `first_row` to `stop_row` over one span of keys.

    The rows are all of the tile's or, with `nan_safe`, just one. Values to which that row gives no weight are then
    kept out of its accumulator.
    """
    tile = QueryTile.at(scratch.tile)
    rows = Row.at(scratch.rows)
    head_rows = tile.rows
    for number in range(first_row, stop_row):
        clear(states.row(number))
    band = scratch.band
    band.heads = 1 if nan_safe else tile.heads
    band.nan_safe = 1 if nan_safe else 0
    head = first_row // head_rows
    head_stop_row = min(stop_row, first_row + head_rows)
    # The first head's rows from `low` to `high` see some of the block. The tile's other heads have the same positions.
    low = first_row
    high = first_row
    for start in range(span * SPAN, min((span + 1) * SPAN, scratch.current.stop_key), BLOCK):
        while low < head_stop_row and rows[low].stop_key <= start:
            low += 1
        while high < head_stop_row and rows[high].first_key < start + BLOCK:
            high += 1
        for first in range(low, high, BAND_ROWS):
            band.head = head
            band.rows = min(BAND_ROWS, high - first)
            band.start = start
            band.stop = min(start + BLOCK, rows[first + band.rows - 1].stop_key)
            reader_of(formats).open_block(call, scratch, start)
            _attend_band(formats, call, scratch, first, states)
    # Within a span `row_max` is a raw score. Merging and the LSE need it as a logit.
    for number in range(first_row, stop_row):
        states[number, ROW_MAX] = max(states[number, ROW_MAX] * scratch.scale, LOWEST)


@native
def _needs_nan_safe_pass(state: View) -> bool:
    """Whether the accumulator holds a NaN that the weights do not: perhaps a zero weight met a NaN or an infinity."""
    total = state.after(VALUES).load(GRANULE)
    for column in range(VALUES + GRANULE, state.stride, GRANULE):
        total += state.after(column).load(GRANULE)
    return total.is_nan().any() and not state.load(GRANULE).is_nan().any()


@native
def _merge_rows(totals: View, states: View, rows: int) -> None:
    for number in range(rows):
        merge(totals.row(number), states.row(number))


@native
def _write_rows(call: AttentionJob, scratch: Scratch, rows: int) -> None:
    """The epilogue: merge each row's sink into its total, and write its output and LSE."""
    value_dim = call.pages.geometry.value_dim
    query_heads = call.heads * call.group
    sinks = call.options.sinks
    sink_state = states_at(call, scratch.states)  # no span needs this memory any more
    for number in range(rows):
        index = Row.at(scratch.rows)[number].index
        total = states_at(call, scratch.totals).row(number)
        prefetch_row(call.out, index + TOKENS_AHEAD * query_heads, value_dim)
        if not sinks.data.is_null:
            clear(sink_state)
            set_logit(sink_state, read_number(sinks, index % query_heads, scratch.spare))
            merge(total, sink_state)
        finish(total, call.out, call.lse, index, value_dim)


@native
def _attend_split(call: AttentionJob, scratch: Scratch, formats: PageFormat, split: KvSplit) -> None:
    """Attend to one split's spans and, if no other split of its tile is unfinished, write the tile's rows.

    A tile with one split merges each span into its totals as it goes. A tile with several keeps every span's states
    in its partials, and the last thread merges them in the same order, which gives the same bits.
    """
    tile = QueryTile.at(split.tile)
    lay_out(call, tile, scratch, formats)
    reader_of(formats).begin(call, scratch)
    totals = states_at(call, scratch.totals)
    partials = states_at(call, tile.partials)
    rows = tile.heads * tile.rows
    is_shared = tile.splits > 1
    first_span, stop_span = spans_of(tile)
    for span in range(split.first_span, split.stop_span):
        if is_shared:
            states = partials.row((span - first_span) * rows)
        elif span > first_span:
            states = states_at(call, scratch.states)
        else:
            states = totals
        _attend_span(call, scratch, formats, span, 0, rows, states, False)
        for number in range(rows):
            if _needs_nan_safe_pass(states.row(number)):
                _attend_span(call, scratch, formats, span, number, number + 1, states, True)
        if not is_shared and span > first_span:
            _merge_rows(totals, states, rows)

    if is_shared and atomic_add(tile.field("finished_splits"), 1) < tile.splits - 1:
        return
    if is_shared or stop_span <= first_span:  # in either case nothing has written the totals yet
        for number in range(rows):
            clear(totals.row(number))
    if is_shared:
        for span in range(stop_span - first_span):
            _merge_rows(totals, partials.row(span * rows), rows)
    _write_rows(call, scratch, rows)


@native
def _find_split(call: AttentionJob, keys: KeyRange, split: KvSplit) -> None:
    find_keys(call, keys, QueryTile.at(split.tile), split.first_span * SPAN, split.stop_span * SPAN)


@Kernel
def attend_splits(call: AttentionJob, item: int, memory: View, formats: PageFormat) -> None:
    """Compute `softmax(bias(queries @ keys)) @ values`, and its LSE, over each sequence's pages.

    Queries are [tokens, query heads, key_dim] and the output is [tokens, query heads, value_dim], in any float format
    and with any strides. The pages are in the layout and formats that `formats` names. One work item is a run of the
    KV splits that `plan_attention` has listed.
    """
    scratch = Scratch.at(memory)
    splits = KvSplit.at(call.plan.splits)
    first = call.plan.first_splits[item]
    stop = call.plan.first_splits[item + 1]
    for number in range(first, stop):
        scratch.is_prefetched = 1 if number > first else 0
        _find_split(call, scratch.current, splits[number])
        if number + 1 < stop:
            _find_split(call, scratch.following, splits[number + 1])
        else:
            clear_keys(scratch.following)
        _attend_split(call, scratch, formats, splits[number])
