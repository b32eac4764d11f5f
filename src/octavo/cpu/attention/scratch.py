"""What a thread lays out in its scratch before it attends a piece."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from octavo.cpu.attention.arguments import BLOCK, Attention, Unit, position_of, visible_keys
from octavo.cpu.attention.softmax import Row
from octavo.cpu.attention.state import VALUES
from octavo.cpu.gemm.microkernel import TILE_ROWS, cell, dot_for
from octavo.cpu.kv.batches import Entry, entry_of
from octavo.cpu.kv.pages import PageFormat
from octavo.cpu.rowwise.rows import copy_bytes, prefetch_row, read_number, read_row
from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import GRANULE, Bytes, Floats, Record, View, native, unrolled
from octavo.formats import F32, U8, Format

BAND_ROWS = 8 * TILE_ROWS  # whose scores stay in the L1 cache between the two products
TOKENS_AHEAD = 4  # a head's queries and outputs lie too far apart for the hardware to prefetch them


@dataclass(frozen=True)
class Reader:
    """How to reach one layout of pages. Each function takes the call and the desk first."""

    begin: Callable[..., None]  # a piece
    open_block: Callable[..., None]  # (start)
    multiply_keys: Callable[..., None]  # (formats, band, queries, scores)
    upcoming: Callable[..., Any]  # (formats, start): the bytes for the softmax and PV to prefetch
    multiply_values: Callable[..., None]  # (formats, band, weights, sums, upcoming)


class Band(Record):
    """The same rows of each of some heads, and the keys of one block that they see."""

    heads: int
    head: int  # in hand, among the unit's
    rows: int
    start: int
    stop: int
    nan_safe: int  # there is one row, and values that it gives no weight must not touch it


class Place(Record):
    """Where a piece's keys are."""

    entry: Entry  # with one head's table, if heads have their own
    stored_head: int  # the unit's first
    start: int  # of its first block
    stop_key: int


class Desk(Record):
    band: Band
    unit: Bytes
    here: Place
    following: Place  # that the thread will attend next; or one with no keys
    is_fetched: int  # whether the last piece has prefetched this one's first block
    # QK prefetches the block's values, and PV the next keys. But a product can fetch no more than its own panel,
    # so if their sizes differ each fetches the next block of its own kind.
    fetches_alike: int
    scale: float  # that is still to be applied to scores when they are weighed
    query_stride: int  # in floats
    rows: Bytes  # a Row each, head after head
    queries: Floats  # packed for the keys' dot
    scores: Floats
    states: Floats  # of the span in hand
    totals: Floats
    spare: Floats  # room for a panel of values
    rest: Bytes  # for the reader


@native
def round_up(count: int, power_of_two: int) -> int:
    return (count + power_of_two - 1) & -power_of_two


@native
def states_at(call: Attention, memory: View) -> View:
    return memory.with_stride(VALUES + call.pages.geometry.value_width)


@unrolled
def overlay(floats: View, stride: int, stored: Format) -> View:
    """Rows of floats, seen as the left operand of a product with a panel in the format `stored`."""
    left = dot_for(stored).left
    return floats.cast(left).with_stride(stride * (F32.bytes // left.bytes))


@native
def without_hidden_tokens(values: View, weights: View, tokens: int, width: int, spare: View) -> View:
    """A copy of a panel of values, with zeros for the tokens that one row gives no weight."""
    copy = spare.cast(values.format).with_stride(values.stride)
    for token in range(tokens):
        for column in range(width):
            cell(copy, token, column)[0] = cell(values, token, column)[0] if weights[token] != 0 else 0.0
    return copy


@native
def _pack_query(formats: PageFormat, query: View, count: int) -> None:
    for column in range(0, count, GRANULE):
        packed = overlay(query, 0, formats.keys).after(column)
        dot_for(formats.keys).store_left(packed, query.after(column).load(GRANULE))


@native
def find_place(call: Attention, place: Place, unit: Unit, start: int, stop: int) -> None:
    """Of the unit's keys from `start`, which starts a block, to `stop`."""
    entry = place.entry
    copy_bytes(entry.memory, entry_of(call.batch, unit.sequence).memory, Entry.size)
    skipped = unit.first_head * entry.head_pages
    entry.table, entry.columns = entry.table.after(skipped), entry.columns.after(skipped)
    place.stored_head = unit.first_head * call.pages.geometry.heads // call.heads
    place.start, place.stop_key = max(start, unit.first_key & -BLOCK), min(stop, unit.stop_key)


@native
def place_after(desk: Desk, position: int) -> tuple[Place, int]:
    """Where the thread will be a block after this position. At the very end, it is the last key."""
    following = desk.following
    if position + BLOCK < desk.here.stop_key or following.stop_key <= following.start:
        return desk.here, min(position + BLOCK, desk.here.stop_key - 1)
    return following, min(following.start + position % BLOCK, following.stop_key - 1)


@native
def _lay_out_head(call: Attention, unit: Unit, desk: Desk, formats: PageFormat, kv_head: int) -> None:
    entry, heads, dim = desk.here.entry, call.heads * call.group, call.pages.geometry.key_dim
    (token, member), number = divmod(unit.first_row, call.group), kv_head * unit.rows
    stop, first_head = number + unit.rows, (unit.first_head + kv_head) * call.group
    while number < stop:
        position = position_of(call, entry, token)
        first_key, stop_key = visible_keys(call, entry, position)
        for head in range(first_head + member, first_head + min(call.group, member + stop - number)):
            row, query = Row.at(desk.rows)[number], desk.queries.after(number * desk.query_stride)
            row.index, row.position = (entry.first_token + token) * heads + head, position
            row.first_key, row.stop_key, row.slope = first_key, stop_key, 0.0
            if not call.options.slopes.data.is_null:
                row.slope = read_number(call.options.slopes, unit.sequence * heads + head, desk.spare)
            prefetch_row(call.queries, row.index + TOKENS_AHEAD * heads, dim)
            read_row(call.queries, row.index, 0, dim, query)
            _pack_query(formats, query, desk.query_stride)
            number += 1
        token, member = token + 1, 0


@native
def lay_out(call: Attention, unit: Unit, desk: Desk, formats: PageFormat) -> None:
    """`desk.here` must be the unit's place."""
    geometry, options, rows, scratch = call.pages.geometry, call.options, unit.heads * unit.rows, desk.memory
    desk.unit, desk.query_stride = unit.memory, round_up(geometry.key_dim, GRANULE)
    desk.scale = 1.0 if options.biased else options.scale
    desk.fetches_alike = 1 if 2 * call.pages.body.key_bytes != call.pages.body.sheet_bytes else 0
    desk.rows = desk[1].memory
    desk.queries = scratch.after(round_up(Desk.size + rows * Row.size, CACHE_LINE)).cast(F32)
    desk.scores = desk.queries.after(rows * desk.query_stride)
    desk.states = desk.scores.after(unit.heads * min(unit.rows, BAND_ROWS) * BLOCK)
    desk.totals = states_at(call, desk.states).row(rows)
    desk.spare = states_at(call, desk.totals).row(rows)
    desk.rest = desk.spare.after(BLOCK * geometry.value_width).cast(U8)
    for head in range(unit.heads):
        _lay_out_head(call, unit, desk, formats, head)
