"""The readers for strided pages, such as a caller's NHD or HND arrays.

Each block's tokens are first listed in a table of addresses. Values that lie in rows are then multiplied in place, and
so are keys in the GEMM's form along the lanes. Anything else is packed, one head's block at a time, into a panel that
stays in the nearest cache.

For a group of four query heads, going along the lanes gains little in decode and makes prefill a tenth slower. Decode
here mostly waits for memory, as shuffled pieces of 4 KB read at 60 to 80% of the sequential speed.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from octavo.cpu.attention.arguments import BLOCK, AttentionJob, QueryTile
from octavo.cpu.attention.reader import Reader, without_hidden_tokens
from octavo.cpu.attention.scratch import Band, KeyRange, Scratch, align_up, one_block_later
from octavo.cpu.gemm.along_lanes import COLUMN_OVERRUN, PARTIAL_FLOATS
from octavo.cpu.gemm.microkernel import DEPTH_STEP, TILE_ROWS, multiply
from octavo.cpu.gemm.panel_copy import COLUMN_RUNS, NO_RUNS, pack, run_length
from octavo.cpu.kv.pages import BODY, PageFormat, Strided, key_panel, value_panel
from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import GRANULE, Bytes, Int64s, Record, View, iota, native, outlined, unrolled, view_at, zeros
from octavo.cpu.simd.scattered import column_panel, row_panel, runs
from octavo.formats import F32, I64

_TOKEN_ENTRIES = BLOCK + COLUMN_OVERRUN + GRANULE  # of a table of addresses, which is written a granule at a time
_MOST_ROWS_IN_PLACE = 2 * TILE_ROWS  # more would read scattered values often enough to repay packing them
_PACKING_SHARE = 4  # one part in this many of the prefetches goes with packing, which takes about as much of the time


class Addresses(Record):
    """Where a block's keys, or its values, lie.

    The query tile's first head has its element (token, dim) at the address `tokens[token] + dims[dim]`.
    """

    tokens: Int64s
    dims: Int64s
    upcoming: Int64s  # a table for `runs`, of the tokens to prefetch
    upcoming_tokens: int
    row_bytes: int  # of one token in one head
    run_bytes: int  # of one token in all the query tile's heads


class Staging(Record):
    """The header of this reader's part of the scratch."""

    listed_block: int  # the first key of the block that the tables describe; -1 before the split's first block
    keys: Addresses
    values: Addresses
    partials: Bytes  # partial sums, for the GEMM's form along the lanes
    sheet: Bytes  # one head's block, packed as a panel of keys and a panel of values


_PARTIALS_AT = align_up(Staging.size, CACHE_LINE)
_SHEET_AT = _PARTIALS_AT + TILE_ROWS * PARTIAL_FLOATS * F32.bytes


class _Offsets(NamedTuple):
    """What follows the packed sheet, in bytes from the start of the `Staging`."""

    key_tables: int
    value_tables: int
    end: int


@unrolled
def _offsets(sheet_bytes: Any, key_dim: Any, value_dim: Any) -> _Offsets:
    key_tables = _SHEET_AT + sheet_bytes
    value_tables = key_tables + (2 * _TOKEN_ENTRIES + align_up(key_dim, GRANULE)) * I64.bytes
    end = value_tables + (2 * _TOKEN_ENTRIES + align_up(value_dim, GRANULE)) * I64.bytes
    return _Offsets(key_tables=key_tables, value_tables=value_tables, end=end)


def reader_bytes(key_depth: int, value_width: int) -> int:
    """The most that this reader uses at `scratch.reader`, which is when keys and values are both f32."""
    return _offsets(BLOCK * (key_depth + value_width) * F32.bytes, key_depth, value_width).end


@native
def _begin_addresses(addresses: Addresses, source: Strided, dim: int, heads: int, tables: View) -> None:
    """Carve the three tables from `tables`, and fill in `dims`, which is the same for every block."""
    spacing = source.spacing
    addresses.tokens = tables
    addresses.upcoming = tables.after(_TOKEN_ENTRIES)
    addresses.dims = tables.after(2 * _TOKEN_ENTRIES)
    addresses.row_bytes = dim * spacing.element_bytes
    addresses.run_bytes = heads * dim * spacing.element_bytes
    for first in range(0, dim, spacing.chunk):
        offset = first // spacing.chunk * spacing.chunk_stride
        for column in range(spacing.chunk):
            addresses.dims[first + column] = offset + column * spacing.dim_stride


@native
def _begin(call: AttentionJob, scratch: Scratch) -> None:
    geometry = call.pages.geometry
    sheet_bytes = call.pages.body.sheet_bytes
    heads = QueryTile.at(scratch.tile).heads
    memory = scratch.reader
    offsets = _offsets(sheet_bytes, geometry.key_dim, geometry.value_dim)
    staging = Staging.at(memory)
    staging.listed_block = -1
    staging.partials = memory.after(_PARTIALS_AT)
    staging.sheet = memory.after(_SHEET_AT)
    key_tables = memory.after(offsets.key_tables).cast(I64)
    value_tables = memory.after(offsets.value_tables).cast(I64)
    _begin_addresses(staging.keys, call.pages.keys, geometry.key_dim, heads, key_tables)
    _begin_addresses(staging.values, call.pages.values, geometry.value_dim, heads, value_tables)
    if geometry.key_dim < geometry.key_depth or geometry.value_dim < geometry.value_width:
        # The panels' padding must be zeros, and packing never writes it.
        for offset in range(0, sheet_bytes, GRANULE * F32.bytes):
            staging.sheet.after(offset).cast(F32).store(zeros(1, GRANULE))


@outlined
def _list_tokens(
    call: AttentionJob, keys: KeyRange, source: Strided, start: int, stride: int, drift: int, table: View
) -> int:
    """Fill `table` with the addresses of the block of tokens from `start` on, and return how many tokens there are.

    Tokens lie `stride` bytes apart within a page. Entry `n` has `n * drift` subtracted, which is the form that `runs`
    takes. Copies of the last token's entry pad the table, since the GEMMs read past the last.
    """
    entry = keys.entry
    spacing = source.spacing
    page_size = call.pages.geometry.page_size
    origin = source.data.address + call.layer * spacing.layer_stride + keys.stored_head * spacing.head_stride
    count = min(BLOCK, keys.stop_key - start)
    steps = iota(GRANULE).to_offsets() * (stride - drift)
    column = (entry.start + start) // page_size
    slot = (entry.start + start) % page_size
    done = 0
    while done < count:  # once for each page
        first = origin + entry.table[column] * spacing.page_stride + (slot - done) * stride
        stop = min(count, done + page_size - slot)
        for token in range(done, stop, GRANULE):
            table.after(token).store(steps + (first + token * (stride - drift)))
        if drift and origin % CACHE_LINE:  # an unaligned page ends in one more line than the GEMMs prefetch
            view_at(first + (stop - 1) * stride + drift - 1).prefetch()
        done = stop
        column += 1
        slot = 0
    padding = steps * 0 + table[count - 1]
    for token in range(count, BLOCK + COLUMN_OVERRUN, GRANULE):
        table.after(token).store(padding)
    return count


@native
def _list_upcoming(call: AttentionJob, addresses: Addresses, source: Strided, keys: KeyRange, start: int) -> None:
    """List a block to prefetch. However a page arranges its tokens and heads, its bytes are fetched in order."""
    stride = max(source.spacing.token_stride, addresses.run_bytes)
    addresses.upcoming_tokens = _list_tokens(call, keys, source, start, stride, addresses.run_bytes, addresses.upcoming)


@native
def _prefetch_now(call: AttentionJob, scratch: Scratch, addresses: Addresses, source: Strided, start: int) -> None:
    """Prefetch a whole block at once, when no earlier GEMM has done so."""
    _list_upcoming(call, addresses, source, scratch.current, start)
    for offset in range(0, addresses.upcoming_tokens * addresses.run_bytes, CACHE_LINE):
        runs(addresses.upcoming, addresses.run_bytes).after(offset).prefetch()


@native
def _open_block(call: AttentionJob, scratch: Scratch, start: int) -> None:
    """List the addresses of this block's tokens, and of those that its GEMMs will prefetch."""
    staging = Staging.at(scratch.reader)
    keys = call.pages.keys
    values = call.pages.values
    if staging.listed_block < 0 and not scratch.is_prefetched:
        _prefetch_now(call, scratch, staging.keys, keys, start)
        if scratch.prefetches_own_kind:
            _prefetch_now(call, scratch, staging.values, values, start)
    if staging.listed_block != start:
        staging.listed_block = start
        upcoming_range, upcoming_start = one_block_later(scratch, start)
        _list_tokens(call, scratch.current, keys, start, keys.spacing.token_stride, 0, staging.keys.tokens)
        _list_tokens(call, scratch.current, values, start, values.spacing.token_stride, 0, staging.values.tokens)
        _list_upcoming(call, staging.keys, keys, upcoming_range, upcoming_start)
        if not scratch.prefetches_own_kind:  # QK then prefetches this same block's values
            upcoming_range, upcoming_start = scratch.current, start
        _list_upcoming(call, staging.values, values, upcoming_range, upcoming_start)


@native
def _prefetch_share(addresses: Addresses, head: int) -> Any:
    """What one head's GEMM prefetches: a contiguous part of all the heads' tokens, so that memory is read in order."""
    size = addresses.upcoming_tokens * addresses.row_bytes
    return runs(addresses.upcoming, addresses.run_bytes).after(head * size).with_stride(size)


@native
def _divide_prefetch(upcoming: Any, addresses: Addresses, tokens: int) -> tuple[Any, Any]:
    """The part of `upcoming` to prefetch while packing, and the part that is left for the GEMM."""
    early = min(upcoming.stride, tokens * addresses.row_bytes) // _PACKING_SHARE
    return upcoming.with_stride(early), upcoming.after(early).with_stride(upcoming.stride - early)


@native
def _multiply_keys(
    call: AttentionJob, scratch: Scratch, formats: PageFormat, band: Band, queries: View, scores: View
) -> None:
    """QK, after transposing the block's keys into a panel."""
    staging = Staging.at(scratch.reader)
    geometry = call.pages.geometry
    spacing = call.pages.keys.spacing
    panel = key_panel(call.pages, formats, staging.sheet)
    width = align_up(band.stop - band.start, GRANULE)
    head_offset = band.head * spacing.head_stride
    upcoming = _prefetch_share(staging.keys if scratch.prefetches_own_kind else staging.values, band.head)
    early, late = _divide_prefetch(upcoming, staging.keys, width)
    pack(panel, head_offset, staging.keys.dims, staging.keys.tokens, geometry.key_dim, width, spacing.runs, early)
    multiply(scores, queries, panel, band.rows, geometry.key_depth, width, False, late)


@native
def _multiply_keys_along(
    call: AttentionJob, scratch: Scratch, formats: PageFormat, band: Band, queries: View, scores: View
) -> None:
    """QK on the keys where they lie, in the form along the lanes."""
    staging = Staging.at(scratch.reader)
    head_offset = band.head * call.pages.keys.spacing.head_stride
    keys = column_panel(formats.keys, head_offset, staging.keys.dims, staging.keys.tokens, staging.partials)
    upcoming = _prefetch_share(staging.keys if scratch.prefetches_own_kind else staging.values, band.head)
    width = align_up(band.stop - band.start, GRANULE)
    multiply(scores, queries, keys, band.rows, call.pages.geometry.key_dim, width, False, upcoming)


@native
def _upcoming(call: AttentionJob, scratch: Scratch, formats: PageFormat, start: int) -> Any:
    staging = Staging.at(scratch.reader)
    return _prefetch_share(staging.values if scratch.prefetches_own_kind else staging.keys, scratch.band.head)


@native
def _multiply_values(
    call: AttentionJob,
    scratch: Scratch,
    formats: PageFormat,
    band: Band,
    weights: View,
    accumulators: View,
    upcoming: Any,
) -> None:
    """PV: on the values where they lie if they are unpadded rows and the band is short, or else on a packed copy."""
    staging = Staging.at(scratch.reader)
    geometry = call.pages.geometry
    spacing = call.pages.values.spacing
    head_offset = band.head * spacing.head_stride
    tokens = staging.values.tokens
    depth = align_up(band.stop - band.start, DEPTH_STEP)
    width = geometry.value_width
    whole_rows = spacing.runs == COLUMN_RUNS and geometry.value_dim == width
    if whole_rows and band.rows <= _MOST_ROWS_IN_PLACE and not band.nan_safe:
        in_place = row_panel(formats.values, head_offset, tokens)
        multiply(accumulators, weights, in_place, band.rows, depth, width, True, upcoming)
        return
    panel = value_panel(call.pages, formats, BODY, staging.sheet)
    early, late = _divide_prefetch(upcoming, staging.values, depth)
    # Left padding may start the block in the middle of a run of tokens, and then elements are copied one by one.
    kind_of_runs = NO_RUNS if scratch.current.entry.start % run_length(panel, spacing.runs) else spacing.runs
    pack(panel, head_offset, tokens, staging.values.dims, depth, geometry.value_dim, kind_of_runs, early)
    if band.nan_safe:
        panel = without_hidden_tokens(panel, weights, depth, width, scratch.spare)
    multiply(accumulators, weights, panel, band.rows, depth, width, True, late)


READER = Reader(
    begin=_begin,
    open_block=_open_block,
    multiply_keys=_multiply_keys,
    upcoming=_upcoming,
    multiply_values=_multiply_values,
)
READER_ALONG = replace(READER, multiply_keys=_multiply_keys_along)
