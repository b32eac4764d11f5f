"""A block's two products on strided pages.

Values that lie in rows are multiplied in place, and so are keys in the form along the lanes. Anything else is
transposed, one head's block at a time, into a panel that stays in the nearest cache.
"""

from dataclasses import replace
from typing import Any

from octavo.cpu.attention.arguments import BLOCK, Attention, Unit
from octavo.cpu.attention.scratch import Band, Desk, Place, Reader, place_after, round_up, without_hidden_tokens
from octavo.cpu.gemm.along_lanes import COLUMN_OVERRUN, PARTIAL_FLOATS
from octavo.cpu.gemm.microkernel import DEPTH_STEP, TILE_ROWS, multiply
from octavo.cpu.gemm.panel_copy import COLUMN_RUNS, NO_RUNS, pack, run_length
from octavo.cpu.kv.pages import PageFormat, Strided, key_panel, value_panel
from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import GRANULE, Bytes, Int64s, Record, View, iota, native, outlined, view_at, zeros
from octavo.cpu.simd.scattered import column_panel, row_panel, runs
from octavo.formats import F32, I64

_TOKEN_ENTRIES = BLOCK + COLUMN_OVERRUN + GRANULE  # they are written a granule at a time
_MOST_ROWS_IN_PLACE = 2 * TILE_ROWS  # more would read scattered values often enough to repay copying them
_PACKING_SHARE = 4  # one part in this many of the prefetches goes with packing, which takes about as much of the time


class Side(Record):
    """The keys or the values. The unit's first head has element (token, dim) at `tokens[token] + dims[dim]`."""

    tokens: Int64s
    dims: Int64s
    upcoming: Int64s  # a table for `runs`, of the next tokens that are needed
    upcoming_tokens: int
    row_bytes: int
    run_bytes: int  # of one token, over the unit's heads


class Stage(Record):
    located: int  # the block that the tables are for
    keys: Side
    values: Side
    partials: Bytes
    sheet: Bytes


@native
def _begin_side(side: Side, source: Strided, dim: int, heads: int, tables: View) -> View:
    spacing = source.spacing
    side.tokens, side.upcoming, side.dims = tables, tables.after(_TOKEN_ENTRIES), tables.after(2 * _TOKEN_ENTRIES)
    side.row_bytes, side.run_bytes = dim * spacing.element_bytes, heads * dim * spacing.element_bytes
    for first in range(0, dim, spacing.chunk):
        offset = first // spacing.chunk * spacing.chunk_stride
        for column in range(spacing.chunk):
            side.dims[first + column] = offset + column * spacing.dim_stride
    return side.dims.after(round_up(dim, GRANULE))


@native
def _begin(call: Attention, desk: Desk) -> None:
    geometry, sheet_bytes = call.pages.geometry, call.pages.body.sheet_bytes
    stage, heads = Stage.at(desk.rest), Unit.at(desk.unit).heads
    stage.located, stage.partials = -1, desk.rest.after(round_up(Stage.size, CACHE_LINE))
    stage.sheet = stage.partials.after(TILE_ROWS * PARTIAL_FLOATS * F32.bytes)
    tables = _begin_side(stage.keys, call.pages.keys, geometry.key_dim, heads, stage.sheet.after(sheet_bytes).cast(I64))
    _begin_side(stage.values, call.pages.values, geometry.value_dim, heads, tables)
    if geometry.key_dim < geometry.key_depth or geometry.value_dim < geometry.value_width:
        for offset in range(0, sheet_bytes, GRANULE * F32.bytes):  # packing leaves the padding alone
            stage.sheet.after(offset).cast(F32).store(zeros(1, GRANULE))


@outlined
def _list_tokens(
    call: Attention, where: Place, source: Strided, start: int, stride: int, drift: int, table: View
) -> int:
    """The addresses of a block's tokens, less `drift` for each token before. The piece's last token pads them.

    Returns their count.
    """
    entry, spacing, page_size = where.entry, source.spacing, call.pages.geometry.page_size
    origin = source.data.address + call.layer * spacing.layer_stride
    origin += where.stored_head * spacing.head_stride
    count, done, steps = min(BLOCK, where.stop_key - start), 0, iota(GRANULE).to_offsets() * (stride - drift)
    column, place = (entry.start + start) // page_size, (entry.start + start) % page_size
    while done < count:
        first = origin + entry.table[column] * spacing.page_stride + (place - done) * stride
        stop = min(count, done + page_size - place)
        for token in range(done, stop, GRANULE):
            table.after(token).store(steps + (first + token * (stride - drift)))
        if drift and origin % CACHE_LINE:  # the page then ends in one more line than the products fetch
            view_at(first + (stop - 1) * stride + drift - 1).prefetch()
        done, column, place = stop, column + 1, 0
    last = table[count - 1]
    for token in range(count, BLOCK + COLUMN_OVERRUN, GRANULE):
        table.after(token).store(steps * 0 + last)
    return count


@native
def _list_upcoming(call: Attention, side: Side, source: Strided, where: Place, start: int) -> None:
    """However a page arranges its tokens and heads, its bytes are fetched from first to last."""
    stride = max(source.spacing.token_stride, side.run_bytes)
    side.upcoming_tokens = _list_tokens(call, where, source, start, stride, side.run_bytes, side.upcoming)


@native
def _fetch_now(call: Attention, desk: Desk, side: Side, source: Strided, start: int) -> None:
    _list_upcoming(call, side, source, desk.here, start)
    for offset in range(0, side.upcoming_tokens * side.run_bytes, CACHE_LINE):
        runs(side.upcoming, side.run_bytes).after(offset).prefetch()


@native
def _open_block(call: Attention, desk: Desk, start: int) -> None:
    stage, keys, values = Stage.at(desk.rest), call.pages.keys, call.pages.values
    if stage.located < 0 and not desk.is_fetched:
        _fetch_now(call, desk, stage.keys, keys, start)
        if desk.fetches_alike:
            _fetch_now(call, desk, stage.values, values, start)
    if stage.located != start:
        stage.located, (where, ahead) = start, place_after(desk, start)
        _list_tokens(call, desk.here, keys, start, keys.spacing.token_stride, 0, stage.keys.tokens)
        _list_tokens(call, desk.here, values, start, values.spacing.token_stride, 0, stage.values.tokens)
        _list_upcoming(call, stage.keys, keys, where, ahead)
        where, ahead = (where, ahead) if desk.fetches_alike else (desk.here, start)
        _list_upcoming(call, stage.values, values, where, ahead)


@native
def _share(side: Side, head: int) -> Any:
    """Each of the unit's heads fetches a part of all their tokens, so that memory is read in order."""
    size = side.upcoming_tokens * side.row_bytes
    return runs(side.upcoming, side.run_bytes).after(head * size).with_stride(size)


@native
def _split(upcoming: Any, side: Side, tokens: int) -> tuple[Any, Any]:
    """What to fetch while packing, and what is left for the product."""
    early = min(upcoming.stride, tokens * side.row_bytes) // _PACKING_SHARE
    return upcoming.with_stride(early), upcoming.after(early).with_stride(upcoming.stride - early)


@native
def _multiply_keys(call: Attention, desk: Desk, formats: PageFormat, band: Band, queries: View, scores: View) -> None:
    stage, geometry, spacing = Stage.at(desk.rest), call.pages.geometry, call.pages.keys.spacing
    panel, width = key_panel(call.pages, formats, stage.sheet), round_up(band.stop - band.start, GRANULE)
    base = band.head * spacing.head_stride
    early, late = _split(_share(stage.keys if desk.fetches_alike else stage.values, band.head), stage.keys, width)
    pack(panel, base, stage.keys.dims, stage.keys.tokens, geometry.key_dim, width, spacing.runs, early)
    multiply(scores, queries, panel, band.rows, geometry.key_depth, width, False, late)


@native
def _multiply_keys_along(
    call: Attention, desk: Desk, formats: PageFormat, band: Band, queries: View, scores: View
) -> None:
    stage, base = Stage.at(desk.rest), band.head * call.pages.keys.spacing.head_stride
    keys = column_panel(formats.keys, base, stage.keys.dims, stage.keys.tokens, stage.partials)
    upcoming = _share(stage.keys if desk.fetches_alike else stage.values, band.head)
    width = round_up(band.stop - band.start, GRANULE)
    multiply(scores, queries, keys, band.rows, call.pages.geometry.key_dim, width, False, upcoming)


@native
def _upcoming(call: Attention, desk: Desk, formats: PageFormat, start: int) -> Any:
    stage = Stage.at(desk.rest)
    return _share(stage.values if desk.fetches_alike else stage.keys, desk.band.head)


@native
def _multiply_values(
    call: Attention, desk: Desk, formats: PageFormat, band: Band, weights: View, sums: View, upcoming: Any
) -> None:
    stage, geometry, spacing = Stage.at(desk.rest), call.pages.geometry, call.pages.values.spacing
    base, tokens, width = band.head * spacing.head_stride, stage.values.tokens, geometry.value_width
    depth, whole_rows = round_up(band.stop - band.start, DEPTH_STEP), geometry.value_dim == width
    if spacing.runs == COLUMN_RUNS and whole_rows and band.rows <= _MOST_ROWS_IN_PLACE and not band.nan_safe:
        multiply(sums, weights, row_panel(formats.values, base, tokens), band.rows, depth, width, True, upcoming)
        return
    panel, (early, late) = value_panel(call.pages, formats, 0, stage.sheet), _split(upcoming, stage.values, depth)
    kind_of_runs = NO_RUNS if desk.here.entry.start % run_length(panel, spacing.runs) else spacing.runs
    pack(panel, base, tokens, stage.values.dims, depth, geometry.value_dim, kind_of_runs, early)
    if band.nan_safe:
        panel = without_hidden_tokens(panel, weights, depth, width, desk.spare)
    multiply(sums, weights, panel, band.rows, depth, width, True, late)


READER = Reader(_begin, _open_block, _multiply_keys, _upcoming, _multiply_values)
READER_ALONG = replace(READER, multiply_keys=_multiply_keys_along)
