"""The layout of a thread's scratch while it attends to one KV split, and the code that fills it.

The memory starts with a `Scratch` record and a `Row` for each row of the query tile. `scratch_offsets` places the rest.
"""

from typing import Any, NamedTuple

from octavo.cpu.attention.arguments import BLOCK, AttentionJob, QueryTile, position_of, visible_keys
from octavo.cpu.attention.softmax import Row
from octavo.cpu.attention.state import VALUES
from octavo.cpu.gemm.microkernel import TILE_ROWS, dot_for
from octavo.cpu.kv.batches import Entry, entry_of
from octavo.cpu.kv.pages import PageFormat
from octavo.cpu.rowwise.rows import copy_bytes, prefetch_row, read_number, read_row
from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import GRANULE, Bytes, Floats, Record, View, native, unrolled
from octavo.formats import F32, Format

BAND_ROWS = 8 * TILE_ROWS  # this many rows' scores stay in the L1 cache between QK and PV
TOKENS_AHEAD = 4  # a head's queries and outputs lie too far apart for the hardware to prefetch them


class Band(Record):
    """What one pair of GEMMs works on: up to `BAND_ROWS` rows of each of some heads, and one block of keys."""

    heads: int
    head: int  # the current one, counted within the query tile
    rows: int  # for each head
    start: int  # the block's first key
    stop: int  # the key after the last that any of the rows sees in the block
    nan_safe: int  # if set, there is one row, and values to which it gives no weight must not touch its accumulator


class KeyRange(Record):
    """Where a KV split's keys are."""

    entry: Entry  # a copy of the sequence's, with this head's table if heads have their own
    stored_head: int  # the KV head of the query tile's first head
    start: int  # the first key of the first block
    stop_key: int


class Scratch(Record):
    """The header of a thread's scratch: the loop's current position, and pointers to the arrays that follow."""

    band: Band
    tile: Bytes  # the `QueryTile`
    current: KeyRange
    following: KeyRange  # of the split that the thread will attend to next; empty if there is none
    is_prefetched: int  # whether the previous split has prefetched this one's first block
    # Normally QK prefetches the block's values, and PV the next block's keys. But a GEMM can prefetch no more than the
    # size of its own panel. So if keys and values differ in size, this is set, and each prefetches its own next panel.
    prefetches_own_kind: int
    scale: float  # what the softmax has still to multiply scores by: 1 if `bias` has scaled them
    query_stride: int  # in floats
    rows: Bytes  # [head][row] of `Row`
    queries: Floats  # [head][row][query_stride], packed as QK's left operand
    scores: Floats  # [head][row of the band][BLOCK]; the softmax's weights overwrite them
    states: Floats  # [head][row] softmax states of the current span
    totals: Floats  # [head][row] softmax states of all the spans so far
    spare: Floats  # room for a block of values
    reader: Bytes  # the rest, which belongs to the reader


class Offsets(NamedTuple):
    """Where the arrays of a `Scratch` start, in bytes from its own start."""

    queries: int
    scores: int
    states: int
    totals: int
    spare: int
    reader: int


@unrolled
def align_up(count: Any, multiple: Any) -> Any:
    """Round up a count that is not negative, in a kernel or in plain Python."""
    return (count + multiple - 1) // multiple * multiple


@unrolled
def scratch_offsets(rows: Any, score_rows: Any, query_stride: Any, value_width: Any) -> Offsets:
    """The layout for a query tile with `rows` rows in all, of which `score_rows` have scores at one time.

    The kernel carves its scratch with this function, and the launch calls it from Python to state the size.
    """
    state_bytes = (VALUES + value_width) * F32.bytes
    queries = align_up(Scratch.size + rows * Row.size, CACHE_LINE)
    scores = queries + rows * query_stride * F32.bytes
    states = scores + score_rows * BLOCK * F32.bytes
    totals = states + rows * state_bytes
    spare = totals + rows * state_bytes
    reader = spare + BLOCK * value_width * F32.bytes
    return Offsets(queries=queries, scores=scores, states=states, totals=totals, spare=spare, reader=reader)


@native
def states_at(call: AttentionJob, memory: View) -> View:
    """Floats, seen as one softmax state in each row."""
    return memory.with_stride(VALUES + call.pages.geometry.value_width)


@unrolled
def as_left_operand(floats: View, stride: int, stored: Format) -> View:
    """Rows that start `stride` floats apart, seen as the left operand of a GEMM with a panel in the format `stored`."""
    left = dot_for(stored).lhs
    return floats.cast(left).with_stride(stride * (F32.bytes // left.bytes))


@native
def find_keys(call: AttentionJob, keys: KeyRange, tile: QueryTile, start: int, stop: int) -> None:
    """Fill in `keys` for those of a tile's keys that lie from `start`, which starts a block, to `stop`."""
    entry = keys.entry
    copy_bytes(entry.memory, entry_of(call.batch, tile.sequence).memory, Entry.size)
    skipped = tile.first_head * entry.head_pages
    entry.table = entry.table.after(skipped)
    entry.columns = entry.columns.after(skipped)
    keys.stored_head = tile.first_head * call.pages.geometry.heads // call.heads
    keys.start = max(start, tile.first_key & -BLOCK)
    keys.stop_key = min(stop, tile.stop_key)


@native
def clear_keys(keys: KeyRange) -> None:
    keys.start = 0
    keys.stop_key = 0


@native
def one_block_later(scratch: Scratch, position: int) -> tuple[KeyRange, int]:
    """The key that the thread will reach one block after `position`, and its split's range: what to prefetch.

    When no block is left, it is the last key.
    """
    following = scratch.following
    if position + BLOCK < scratch.current.stop_key or following.stop_key <= following.start:
        return scratch.current, min(position + BLOCK, scratch.current.stop_key - 1)
    return following, min(following.start + position % BLOCK, following.stop_key - 1)


@native
def _pack_query(formats: PageFormat, query: View, count: int) -> None:
    """Convert a query of floats, in place, to the format of QK's left operand."""
    for column in range(0, count, GRANULE):
        packed = as_left_operand(query, 0, formats.keys).after(column)
        dot_for(formats.keys).store_lhs(packed, query.after(column).load(GRANULE))


@native
def _load_head(call: AttentionJob, tile: QueryTile, scratch: Scratch, formats: PageFormat, tile_head: int) -> None:
    """Fill in the `Row` and the packed query of each row of one of a tile's heads."""
    entry = scratch.current.entry
    query_heads = call.heads * call.group
    key_dim = call.pages.geometry.key_dim
    first_head = (tile.first_head + tile_head) * call.group
    token, member = divmod(tile.first_row, call.group)  # a tile may start part of the way through a token's group
    number = tile_head * tile.rows
    stop = number + tile.rows
    while number < stop:
        position = position_of(call, entry, token)
        first_key, stop_key = visible_keys(call, entry, position)
        for head in range(first_head + member, first_head + min(call.group, member + stop - number)):
            row = Row.at(scratch.rows)[number]
            row.index = (entry.first_token + token) * query_heads + head
            row.position = position
            row.first_key = first_key
            row.stop_key = stop_key
            row.slope = 0.0
            if not call.options.slopes.data.is_null:
                row.slope = read_number(call.options.slopes, tile.sequence * query_heads + head, scratch.spare)
            query = scratch.queries.after(number * scratch.query_stride)
            prefetch_row(call.queries, row.index + TOKENS_AHEAD * query_heads, key_dim)
            read_row(call.queries, row.index, 0, key_dim, query)
            _pack_query(formats, query, scratch.query_stride)
            number += 1
        token += 1
        member = 0


@native
def lay_out(call: AttentionJob, tile: QueryTile, scratch: Scratch, formats: PageFormat) -> None:
    """Carve the scratch for a query tile, and load its rows. `find_keys` must have filled in `scratch.current`."""
    geometry = call.pages.geometry
    scratch.tile = tile.memory
    scratch.query_stride = align_up(geometry.key_dim, GRANULE)
    scratch.scale = 1.0 if call.options.biased else call.options.scale
    scratch.prefetches_own_kind = 1 if 2 * call.pages.body.key_bytes != call.pages.body.sheet_bytes else 0

    memory = scratch.memory
    score_rows = tile.heads * min(tile.rows, BAND_ROWS)
    offsets = scratch_offsets(tile.heads * tile.rows, score_rows, scratch.query_stride, geometry.value_width)
    scratch.rows = memory.after(Scratch.size)
    scratch.queries = memory.after(offsets.queries).cast(F32)
    scratch.scores = memory.after(offsets.scores).cast(F32)
    scratch.states = memory.after(offsets.states).cast(F32)
    scratch.totals = memory.after(offsets.totals).cast(F32)
    scratch.spare = memory.after(offsets.spare).cast(F32)
    scratch.reader = memory.after(offsets.reader)

    for head in range(tile.heads):
        _load_head(call, tile, scratch, formats, head)
