"""The records that attention's planner and kernel share.

A *row* is one query head of one token. A *unit* is a run of rows that share a sequence and a KV head, or the same
run for several KV heads if their keys are neighbours in memory.
Keys are taken a *block* at a time and reduced in *spans*. Both are fixed by position, and spans merge left
to right, so a row's bits do not depend on how the work is shared out. A *piece* is some of a unit's spans.
A work item is one piece, or a run of small ones, each of which prefetches for the next.
"""

from octavo.cpu.kv.batches import Entry
from octavo.cpu.kv.pages import SHEET_TOKENS, Pages
from octavo.cpu.rowwise.rows import Rows
from octavo.cpu.simd import Bytes, Floats, Int64s, Record, native

BLOCK = SHEET_TOKENS
SPAN = 8 * BLOCK
MOST_UNIT_ROWS = 192  # more would push their queries and states out of the L2 cache


class Options(Record):
    scale: float
    softcap: float  # or 0
    biased: int  # whether scores need more than a positive scale
    left: int  # how many keys a query sees on each side of its position
    right: int
    query_offset: int
    mask_keys: int  # the length of the mask's last axis
    mask: Rows  # [tokens, heads, keys]; this and the next two may be null
    slopes: Rows  # [sequences, heads, 1]
    sinks: Rows  # [heads, 1]


class Plan(Record):
    """Where the planner may write, and what it may assume."""

    extent: Bytes
    units: Bytes
    pieces: Bytes
    first_pieces: Int64s  # of each item, and then the count of pieces
    spare_pieces: int  # beyond one for each unit
    partials: Floats
    partial_floats: int
    unit_rows: int
    threads: int


class Attention(Record):
    queries: Rows
    out: Rows
    lse: Floats
    tokens: int  # of the arrays; any beyond the batch's are padding
    heads: int  # the KV heads or, if each query head has chosen its own pages, the query heads
    group: int
    by_head: int  # heads may have tables of their own
    layer: int
    pages: Pages
    batch: Bytes
    options: Options
    plan: Plan


class Unit(Record):
    sequence: int
    first_head: int
    heads: int
    first_row: int  # rows go through the group's heads, then on to the next token
    rows: int  # of each head
    first_key: int
    stop_key: int
    pieces: int
    finished_pieces: int
    partials: Floats  # [span][row] states, if there are several pieces


class Piece(Record):
    unit: Bytes
    first_span: int
    stop_span: int
    work: int


@native
def skips_pages(entry: Entry) -> bool:
    """If so, keys are numbered as if the pages in its table were the only ones."""
    return entry.ranks > 1 or not entry.columns.is_null


@native
def original_key(call: Attention, entry: Entry, key: int) -> int:
    if not skips_pages(entry):
        return key
    size = call.pages.geometry.page_size
    column = key // size if entry.columns.is_null else entry.columns[key // size]
    return (column * max(entry.ranks, 1) + entry.phase) * size + key % size


@native
def position_of(call: Attention, entry: Entry, token: int) -> int:
    return entry.whole_length - entry.tokens + token + call.options.query_offset


@native
def _on_this_rank(call: Attention, entry: Entry, tokens: int) -> int:
    """Of a sequence's leading tokens."""
    if entry.ranks <= 1:
        return tokens
    size = call.pages.geometry.page_size
    rounds, rest = divmod(tokens, entry.ranks * size)
    return rounds * size + min(max(rest - entry.phase * size, 0), size)


@native
def _keys_before(call: Attention, entry: Entry, position: int) -> int:
    """Counted back from the end, as sparse decode leaves out only pages that come before its queries."""
    earlier = _on_this_rank(call, entry, min(max(position, 0), entry.whole_length))
    return max(entry.length - (_on_this_rank(call, entry, entry.whole_length) - earlier), 0)


@native
def visible_keys(call: Attention, entry: Entry, position: int) -> tuple[int, int]:
    """The first key that a query sees and the one after its last. Neither falls as the position rises."""
    first, stop = position - call.options.left, position + call.options.right + 1
    return _keys_before(call, entry, first), _keys_before(call, entry, stop)


@native
def spans_of(unit: Unit) -> tuple[int, int]:
    return unit.first_key // SPAN, (unit.stop_key + SPAN - 1) // SPAN
