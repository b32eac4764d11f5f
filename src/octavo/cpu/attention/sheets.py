"""A block's two products on Octavo's own sheets."""

from typing import Any

from octavo.cpu.attention.arguments import Attention
from octavo.cpu.attention.scratch import Band, Desk, Place, Reader, place_after, round_up, without_hidden_tokens
from octavo.cpu.gemm.kv_lhs import round_left
from octavo.cpu.gemm.microkernel import DEPTH_STEP, multiply
from octavo.cpu.kv.pages import BODY, PageFormat, find_sheet, key_bytes, key_panel, value_bytes, value_panel
from octavo.cpu.simd import GRANULE, View, native, switch, unrolled
from octavo.formats import QuantisedKV


@native
def _begin(call: Attention, desk: Desk) -> None:
    pass


@native
def _sheet(call: Attention, place: Place, position: int) -> tuple[int, View]:
    return find_sheet(call.pages, place.entry, call.layer, place.stored_head, position)


@native
def _panel_to_fetch(formats: PageFormat, call: Attention, place: Place, position: int, of_values: bool) -> View:
    kind, sheet = _sheet(call, place, position)
    if not of_values:
        return key_bytes(call.pages, kind, sheet)
    values, size = value_bytes(call.pages, kind, sheet), call.pages.geometry.sheet_tokens
    tokens = round_up(place.stop_key - (position & -size), DEPTH_STEP)
    if tokens >= size or (kind == BODY and _has_coded_values(formats)):
        return values
    return values.with_stride(values.stride * tokens // size)  # floats lie token after token


@unrolled
def _has_coded_values(formats: PageFormat) -> bool:
    return isinstance(formats.values, QuantisedKV)


@native
def _open_block(call: Attention, desk: Desk, start: int) -> None:
    pass


@unrolled
def _score_sheet(
    formats: PageFormat, call: Attention, desk: Desk, sheet: View, queries: View, scores: View, *rest: Any
) -> None:
    (width, upcoming), rows, depth = rest, desk.band.rows, call.pages.geometry.key_depth
    keys = key_panel(call.pages, formats, sheet)
    if isinstance(formats.keys, QuantisedKV):
        queries, keys, upcoming = round_left(queries, keys, rows, depth, False, upcoming, desk.rest)
    multiply(scores, queries, keys, rows, depth, width, False, upcoming)


@native
def _multiply_keys(call: Attention, desk: Desk, formats: PageFormat, band: Band, queries: View, scores: View) -> None:
    geometry = call.pages.geometry
    for position in range(band.start, band.stop, geometry.sheet_tokens):
        kind, sheet = _sheet(call, desk.here, position)
        place, later = place_after(desk, position) if desk.fetches_alike else (desk.here, position)
        upcoming = _panel_to_fetch(formats, call, place, later, not desk.fetches_alike)
        width = round_up(min(geometry.sheet_tokens, band.stop - position), GRANULE)
        own = scores.after(position - band.start)
        switch(kind, formats.kinds, _score_sheet, call, desk, sheet, queries, own, width, upcoming)


@native
def _upcoming(call: Attention, desk: Desk, formats: PageFormat, position: int) -> View:
    place, later = place_after(desk, position)
    return _panel_to_fetch(formats, call, place, later, desk.fetches_alike != 0)


@native
def _add_floats(
    call: Attention, desk: Desk, values: View, weights: View, sums: View, tokens: int, upcoming: View
) -> None:
    depth, width = round_up(tokens, DEPTH_STEP), call.pages.geometry.value_width
    if desk.band.nan_safe:
        values = without_hidden_tokens(values, weights, depth, width, desk.spare)
    multiply(sums, weights, values, desk.band.rows, depth, width, True, upcoming)


@native
def _add_codes(
    call: Attention, desk: Desk, values: View, weights: View, sums: View, tokens: int, upcoming: View
) -> None:
    geometry, rows = call.pages.geometry, desk.band.rows
    left, codes, upcoming = round_left(
        weights, values, rows, geometry.sheet_tokens, desk.band.nan_safe != 0, upcoming, desk.rest
    )
    multiply(sums, left, codes, rows, geometry.sheet_tokens, geometry.value_width, True, upcoming)


@unrolled
def _add_sheet(formats: PageFormat, call: Attention, desk: Desk, kind: Any, sheet: View, *rest: Any) -> None:
    add = _add_codes if _has_coded_values(formats) else _add_floats
    add(call, desk, value_panel(call.pages, formats, kind, sheet), *rest)


@native
def _multiply_values(
    call: Attention, desk: Desk, formats: PageFormat, band: Band, weights: View, sums: View, upcoming: View
) -> None:
    size = call.pages.geometry.sheet_tokens
    for position in range(band.start, band.stop, size):
        kind, sheet = _sheet(call, desk.here, position)
        if position > band.start:
            upcoming = _upcoming(call, desk, formats, position)
        left, tokens = weights.after(position - band.start), min(size, band.stop - position)
        switch(kind, formats.kinds, _add_sheet, call, desk, kind, sheet, left, sums, tokens, upcoming)


READER = Reader(_begin, _open_block, _multiply_keys, _upcoming, _multiply_values)
