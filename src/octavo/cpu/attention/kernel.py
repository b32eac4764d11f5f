"""Attention's second launch: each item attends its pieces, and the last piece of a unit writes its rows."""

from octavo.cpu.attention import sheets, strides
from octavo.cpu.attention.arguments import BLOCK, SPAN, Attention, Piece, Unit, original_key, skips_pages, spans_of
from octavo.cpu.attention.scratch import (
    BAND_ROWS,
    TOKENS_AHEAD,
    Desk,
    Place,
    Reader,
    find_place,
    lay_out,
    overlay,
    states_at,
)
from octavo.cpu.attention.softmax import PREFETCHED_BYTES, Row, bias, hide_outside, weigh
from octavo.cpu.attention.state import LOWEST, REFERENCE, VALUES, clear, finish, merge, set_logit
from octavo.cpu.gemm.microkernel import dot_for
from octavo.cpu.kv.pages import PageFormat
from octavo.cpu.rowwise.rows import prefetch_row, read_number
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.simd import GRANULE, View, native, outlined, unrolled
from octavo.cpu.simd.system import atomic_add


@unrolled
def reader_of(formats: PageFormat) -> Reader:
    if formats.along:
        return strides.READER_ALONG
    return strides.READER if formats.strided else sheets.READER


@native
def finish_scores(call: Attention, desk: Desk, row: Row, scores: View) -> None:
    """Bias and mask a row's scores for the block in hand."""
    start = desk.band.start
    if call.options.biased:
        entry, stop = desk.here.entry, min(start + BLOCK, row.stop_key)
        run = min(BLOCK, call.pages.geometry.page_size) if skips_pages(entry) else BLOCK
        for key in range(start, stop, run):
            original, count = original_key(call, entry, key), min(run, stop - key)
            bias(call.options, row, original, count, entry.start, scores.after(key - start), desk.spare)
    if row.first_key > start or row.stop_key < start + BLOCK:
        hide_outside(scores, row.first_key - start, row.stop_key - start)


@native
def _add_values(formats: PageFormat, call: Attention, desk: Desk, rows: Row, scores: View, states: View) -> None:
    """From the scores of the head in hand to its states."""
    start, count, reader = desk.band.start, desk.band.rows, reader_of(formats)
    weights, ahead = overlay(scores, BLOCK, formats.values), reader.upcoming(call, desk, formats, start)
    fetched = min(count * PREFETCHED_BYTES, ahead.stride // 2)
    for number in range(count):
        finish_scores(call, desk, rows[number], scores.row(number))
        dot, upcoming = dot_for(formats.values), ahead.after(min(number * PREFETCHED_BYTES, fetched))
        weigh(dot, scores.row(number), weights.row(number), states.row(number), desk.scale, upcoming)

    upcoming = ahead.after(fetched).with_stride(ahead.stride - fetched)
    reader.multiply_values(call, desk, formats, desk.band, weights, states.after(VALUES), upcoming)


@native
def _attend_band(formats: PageFormat, call: Attention, desk: Desk, first: int, states: View) -> None:
    """Add a block of keys to the states of the desk's band, which starts at row `first`.

    Memory never stands idle: both products prefetch, and so does the softmax between them. Every head's keys come
    before any values, so that what has been fetched ahead fits in the L2 cache.
    """
    band, head_rows, scores = desk.band, Unit.at(desk.unit).rows, desk.scores.with_stride(BLOCK)
    first_head, queries = band.head, overlay(desk.queries, desk.query_stride, formats.keys)
    for number in range(band.heads):
        band.head, row = first_head + number, first + number * head_rows
        reader_of(formats).multiply_keys(call, desk, formats, band, queries.row(row), scores.row(number * band.rows))
    for number in range(band.heads):
        band.head, row = first_head + number, first + number * head_rows
        _add_values(formats, call, desk, Row.at(desk.rows)[row], scores.row(number * band.rows), states.row(row))


@outlined
def _attend_span(
    call: Attention,
    desk: Desk,
    formats: PageFormat,
    span: int,
    first_row: int,
    stop_row: int,
    states: View,
    nan_safe: bool,
) -> None:
    """Fill some rows' states from one span of keys. `nan_safe` takes one row, and keeps hidden values out of it."""
    rows, head_rows = Row.at(desk.rows), Unit.at(desk.unit).rows
    for number in range(first_row, stop_row):
        clear(states.row(number))
    head, band, last_row = first_row // head_rows, desk.band, min(stop_row, first_row + head_rows)
    band.heads, band.nan_safe = 1 if nan_safe else Unit.at(desk.unit).heads, 1 if nan_safe else 0
    low, high = first_row, first_row  # the first head's rows that see the block
    for start in range(span * SPAN, min((span + 1) * SPAN, desk.here.stop_key), BLOCK):
        while low < last_row and rows[low].stop_key <= start:
            low += 1
        while high < last_row and rows[high].first_key < start + BLOCK:
            high += 1
        for first in range(low, high, BAND_ROWS):
            band.head, band.rows, band.start = head, min(BAND_ROWS, high - first), start
            band.stop = min(start + BLOCK, rows[first + band.rows - 1].stop_key)
            reader_of(formats).open_block(call, desk, start)
            _attend_band(formats, call, desk, first, states)
    for number in range(first_row, stop_row):
        states[number, REFERENCE] = max(states[number, REFERENCE] * desk.scale, LOWEST)


@native
def _has_spoilt_values(state: View) -> bool:
    """Whether the values hold a NaN that the weights do not: perhaps a weight of zero met a NaN or an infinity."""
    total = state.after(VALUES).load(GRANULE)
    for column in range(VALUES + GRANULE, state.stride, GRANULE):
        total += state.after(column).load(GRANULE)
    return total.is_nan().any() and not state.load(GRANULE).is_nan().any()


@native
def _merge_rows(totals: View, states: View, rows: int) -> None:
    for number in range(rows):
        merge(totals.row(number), states.row(number))


@native
def _finish_rows(call: Attention, desk: Desk, rows: int) -> None:
    geometry, sinks, sink = call.pages.geometry, call.options.sinks, states_at(call, desk.states)
    for number in range(rows):
        index, total = Row.at(desk.rows)[number].index, states_at(call, desk.totals).row(number)
        prefetch_row(call.out, index + TOKENS_AHEAD * call.heads * call.group, geometry.value_dim)
        if not sinks.data.is_null:
            clear(sink)
            set_logit(sink, read_number(sinks, index % (call.heads * call.group), desk.spare))
            merge(total, sink)
        finish(total, call.out, call.lse, index, geometry.value_dim)


@native
def _attend_piece(call: Attention, desk: Desk, formats: PageFormat, piece: Piece) -> None:
    unit = Unit.at(piece.unit)
    lay_out(call, unit, desk, formats)
    reader_of(formats).begin(call, desk)
    totals, partials, rows = states_at(call, desk.totals), states_at(call, unit.partials), unit.heads * unit.rows
    first_span, stop_span = spans_of(unit)
    for span in range(piece.first_span, piece.stop_span):
        if unit.pieces > 1:
            states = partials.row((span - first_span) * rows)
        else:
            states = states_at(call, desk.states) if span > first_span else totals
        _attend_span(call, desk, formats, span, 0, rows, states, False)
        for number in range(rows):
            if _has_spoilt_values(states.row(number)):
                _attend_span(call, desk, formats, span, number, number + 1, states, True)
        if unit.pieces == 1 and span > first_span:
            _merge_rows(totals, states, rows)
    if unit.pieces > 1 and atomic_add(unit.field("finished_pieces"), 1) < unit.pieces - 1:
        return
    for number in range(rows if unit.pieces > 1 or stop_span <= first_span else 0):
        clear(totals.row(number))
    for span in range(stop_span - first_span if unit.pieces > 1 else 0):
        _merge_rows(totals, partials.row(span * rows), rows)
    _finish_rows(call, desk, rows)


@native
def _find_piece(call: Attention, place: Place, piece: Piece) -> None:
    find_place(call, place, Unit.at(piece.unit), piece.first_span * SPAN, piece.stop_span * SPAN)


@Kernel
def attend(call: Attention, item: int, scratch: View, formats: PageFormat) -> None:
    desk, pieces, stop = Desk.at(scratch), Piece.at(call.plan.pieces), call.plan.first_pieces[item + 1]
    for number in range(call.plan.first_pieces[item], stop):
        desk.is_fetched, desk.following.stop_key, desk.following.start = number - call.plan.first_pieces[item], 0, 0
        _find_piece(call, desk.here, pieces[number])
        if number + 1 < stop:
            _find_piece(call, desk.following, pieces[number + 1])
        _attend_piece(call, desk, formats, pieces[number])
