"""What a thread lays out in its scratch before it attends a piece."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from octavo.cpu.attention.arguments import BLOCK, Attention, Unit, position_of, visible_keys
from octavo.cpu.attention.softmax import Row
from octavo.cpu.attention.state import VALUES, clear
from octavo.cpu.batches import Entry, entry_of
from octavo.cpu.pages import PageFormat
from octavo.cpu.product import TILE_ROWS, cell, dot_for
from octavo.cpu.rows import copy_bytes, prefetch_row, read_number, read_row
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
    upcoming: Callable[..., Any]  # (start): the bytes for the softmax and PV to prefetch
    multiply_values: Callable[..., None]  # (formats, band, weights, sums, upcoming)


class Band(Record):
    """The same rows of each of some heads, and the keys of one block that they see."""

    heads: int
    head: int  # in hand, among the unit's
    rows: int
    start: int
    stop: int
    careful: int  # there is one row, and values that it gives no weight must not touch it


class Desk(Record):
    band: Band
    unit: Bytes
    entry: Bytes
    own_entry: Entry  # with one head's table, if heads have their own
    stored_head: int  # the unit's first
    stop_key: int  # of the piece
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
def lay_out(call: Attention, unit: Unit, scratch: View, formats: PageFormat) -> Desk:
    desk, geometry, options, rows = Desk.at(scratch), call.pages.geometry, call.options, unit.heads * unit.rows
    entry, query_floats = entry_of(call.batch, unit.sequence), round_up(geometry.key_dim, GRANULE)
    if entry.head_pages:
        copy_bytes(desk.own_entry.memory, entry.memory, Entry.size)
        entry, skipped = desk.own_entry, unit.first_head * entry.head_pages
        entry.table, entry.columns = entry.table.after(skipped), entry.columns.after(skipped)
    desk.stored_head = unit.first_head * geometry.heads // call.heads
    desk.unit, desk.entry, desk.query_stride = unit.memory, entry.memory, query_floats
    desk.scale = 1.0 if options.biased else options.scale
    desk.fetches_alike = 1 if 2 * call.pages.body.key_bytes != call.pages.body.sheet_bytes else 0
    desk.rows = desk[1].memory
    desk.queries = scratch.after(round_up(Desk.size + rows * Row.size, CACHE_LINE)).cast(F32)
    desk.scores = desk.queries.after(rows * desk.query_stride)
    desk.states = desk.scores.after(unit.heads * min(unit.rows, BAND_ROWS) * BLOCK)
    desk.totals = states_at(call, desk.states).row(rows)
    desk.spare = states_at(call, desk.totals).row(rows)
    desk.rest = desk.spare.after(BLOCK * geometry.value_width).cast(U8)
    heads = call.heads * call.group
    for number in range(rows):
        row, in_sequence = Row.at(desk.rows)[number], unit.first_row + number % unit.rows
        head = (unit.first_head + number // unit.rows) * call.group + in_sequence % call.group
        row.index = (entry.first_token + in_sequence // call.group) * heads + head
        prefetch_row(call.queries, row.index + TOKENS_AHEAD * heads, geometry.key_dim)
        row.position = position_of(call, entry, in_sequence)
        row.first_key, row.stop_key = visible_keys(call, entry, row.position)
        sloped = not options.slopes.data.is_null
        row.slope = read_number(options.slopes, unit.sequence * heads + head, desk.spare) if sloped else 0.0
        query = desk.queries.after(number * query_floats)
        read_row(call.queries, row.index, 0, geometry.key_dim, query)
        _pack_query(formats, query, query_floats)
        clear(states_at(call, desk.totals).row(number))
    return desk
