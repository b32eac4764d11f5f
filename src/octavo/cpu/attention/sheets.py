"""The reader for Octavo's own pages, whose sheets are already the panels that the microkernel wants.

A block is one sheet, or several if pages are smaller than a block. In a quantised cache a sheet's `kind` says whether
it holds codes (`BODY`) or is the sequence's tail, which is still in floats.
"""

from typing import Any

from octavo.cpu.attention.arguments import BLOCK, AttentionJob
from octavo.cpu.attention.reader import Reader, without_hidden_tokens
from octavo.cpu.attention.scratch import BAND_ROWS, Band, KeyRange, Scratch, align_up, one_block_later
from octavo.cpu.gemm.kv_lhs import round_lhs, round_lhs_bytes
from octavo.cpu.gemm.microkernel import DEPTH_STEP, multiply
from octavo.cpu.kv.pages import BODY, PageFormat, find_sheet, key_bytes, key_panel, value_bytes, value_panel
from octavo.cpu.simd import GRANULE, View, native, switch, unrolled
from octavo.formats import QuantisedKV


def reader_bytes(key_depth: int) -> int:
    """The most that this reader uses at `scratch.reader`: a band's queries or weights, rounded to integers."""
    return round_lhs_bytes(BAND_ROWS, max(key_depth, BLOCK))


@native
def _begin(call: AttentionJob, scratch: Scratch) -> None:
    """Sheets need no preparation."""


@native
def _open_block(call: AttentionJob, scratch: Scratch, start: int) -> None:
    """Sheets need no preparation."""


@native
def _sheet(call: AttentionJob, keys: KeyRange, position: int) -> tuple[int, View]:
    """The kind of sheet that holds a key, and its bytes."""
    return find_sheet(call.pages, keys.entry, call.layer, keys.stored_head, position)


@unrolled
def _has_quantised_values(formats: PageFormat) -> bool:
    return isinstance(formats.values, QuantisedKV)


@native
def _panel_to_prefetch(formats: PageFormat, call: AttentionJob, keys: KeyRange, position: int, of_values: bool) -> View:
    """The keys or the values of the sheet that holds a position, as one row of bytes."""
    kind, sheet = _sheet(call, keys, position)
    if not of_values:
        return key_bytes(call.pages, kind, sheet)
    values = value_bytes(call.pages, kind, sheet)
    sheet_tokens = call.pages.geometry.sheet_tokens
    tokens = align_up(keys.stop_key - (position & -sheet_tokens), DEPTH_STEP)
    if tokens >= sheet_tokens or (kind == BODY and _has_quantised_values(formats)):
        return values
    # Float values lie token after token, so only the start of a partly filled sheet is needed.
    return values.with_stride(values.stride * tokens // sheet_tokens)


@unrolled
def _score_sheet(
    formats: PageFormat,
    call: AttentionJob,
    scratch: Scratch,
    sheet: View,
    queries: View,
    scores: View,
    width: Any,
    upcoming: View,
) -> None:
    """QK for the first `width` keys of one sheet, whose format is `formats`."""
    rows = scratch.band.rows
    depth = call.pages.geometry.key_depth
    keys = key_panel(call.pages, formats, sheet)
    if isinstance(formats.keys, QuantisedKV):
        queries, keys, upcoming = round_lhs(queries, keys, rows, depth, False, upcoming, scratch.reader)
    multiply(scores, queries, keys, rows, depth, width, False, upcoming)


@native
def _multiply_keys(
    call: AttentionJob, scratch: Scratch, formats: PageFormat, band: Band, queries: View, scores: View
) -> None:
    geometry = call.pages.geometry
    for position in range(band.start, band.stop, geometry.sheet_tokens):
        kind, sheet = _sheet(call, scratch.current, position)
        keys, later = scratch.current, position
        if scratch.prefetches_own_kind:
            keys, later = one_block_later(scratch, position)
        upcoming = _panel_to_prefetch(formats, call, keys, later, not scratch.prefetches_own_kind)
        width = align_up(min(geometry.sheet_tokens, band.stop - position), GRANULE)
        sheet_scores = scores.after(position - band.start)
        switch(kind, formats.kinds, _score_sheet, call, scratch, sheet, queries, sheet_scores, width, upcoming)


@native
def _upcoming(call: AttentionJob, scratch: Scratch, formats: PageFormat, position: int) -> View:
    keys, later = one_block_later(scratch, position)
    return _panel_to_prefetch(formats, call, keys, later, scratch.prefetches_own_kind != 0)


@native
def _add_floats(
    call: AttentionJob, scratch: Scratch, values: View, weights: View, accumulators: View, tokens: int, upcoming: View
) -> None:
    depth = align_up(tokens, DEPTH_STEP)
    width = call.pages.geometry.value_width
    if scratch.band.nan_safe:
        values = without_hidden_tokens(values, weights, depth, width, scratch.spare)
    multiply(accumulators, weights, values, scratch.band.rows, depth, width, True, upcoming)


@native
def _add_codes(
    call: AttentionJob, scratch: Scratch, values: View, weights: View, accumulators: View, upcoming: View
) -> None:
    """A panel of codes is always multiplied whole. Keys past the band's last have weights of zero."""
    rows = scratch.band.rows
    depth = call.pages.geometry.sheet_tokens
    nan_safe = scratch.band.nan_safe != 0
    rounded, codes, upcoming = round_lhs(weights, values, rows, depth, nan_safe, upcoming, scratch.reader)
    multiply(accumulators, rounded, codes, rows, depth, call.pages.geometry.value_width, True, upcoming)


@unrolled
def _add_sheet(
    formats: PageFormat,
    call: AttentionJob,
    scratch: Scratch,
    kind: Any,
    sheet: View,
    weights: View,
    accumulators: View,
    tokens: Any,
    upcoming: View,
) -> None:
    """PV for the first `tokens` values of one sheet, whose format is `formats`."""
    values = value_panel(call.pages, formats, kind, sheet)
    if _has_quantised_values(formats):
        _add_codes(call, scratch, values, weights, accumulators, upcoming)
    else:
        _add_floats(call, scratch, values, weights, accumulators, tokens, upcoming)


@native
def _multiply_values(
    call: AttentionJob,
    scratch: Scratch,
    formats: PageFormat,
    band: Band,
    weights: View,
    accumulators: View,
    upcoming: View,
) -> None:
    sheet_tokens = call.pages.geometry.sheet_tokens
    for position in range(band.start, band.stop, sheet_tokens):
        kind, sheet = _sheet(call, scratch.current, position)
        if position > band.start:
            upcoming = _upcoming(call, scratch, formats, position)
        own_weights = weights.after(position - band.start)
        tokens = min(sheet_tokens, band.stop - position)
        switch(kind, formats.kinds, _add_sheet, call, scratch, kind, sheet, own_weights, accumulators, tokens, upcoming)


READER = Reader(
    begin=_begin,
    open_block=_open_block,
    multiply_keys=_multiply_keys,
    upcoming=_upcoming,
    multiply_values=_multiply_values,
)
