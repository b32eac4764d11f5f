"""Batches whose lengths and tables are on the GPU, and the plan that makes them safe to follow.

A sequence's rows are cut into *tiles*, and each tile's keys into *pieces*. An *item* is one piece, for every KV head.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octavo.gpu.launch import Memo, start

_MOST_SLOTS = 1 << 30  # of one sequence, so that positions fit in 32 bits
_WIDTH = tl.constexpr(256)  # sequences that are looked at together
_LEAST_PIECE = tl.constexpr(256)  # in keys
_WAVES = tl.constexpr(4)  # of pieces, when their sizes differ


class Vectors(NamedTuple):
    """Each is [sequences]. All but `lengths` may be None."""

    lengths: torch.Tensor
    counts: torch.Tensor | None = None  # of new tokens; or else the sequences have equal shares
    starts: torch.Tensor | None = None
    active: torch.Tensor | None = None


class Table(NamedTuple):
    pages: torch.Tensor | None  # or else sequence `n` has page `n` alone
    rows: torch.Tensor | None = None  # where each sequence's pages start, unless `pages` is [sequences, pages]
    tails: torch.Tensor | None = None  # the address of each sequence's open page, in an int8 cache
    shards: torch.Tensor | None = None  # a `Shard` for each sequence, if `pages` are only one rank's


class DeviceBatch(NamedTuple):
    vectors: Vectors
    table: Table
    columns: int  # the most pages that a sequence can have

    def contiguous_table(self) -> tuple[Table, int]:
        """The table with each row contiguous, and the stride of the rows."""
        pages = self.table.pages
        if pages is None or pages.ndim == 1:
            return self.table, 1
        pages = pages if pages.stride(1) == 1 else pages.contiguous()
        return Table(pages), pages.stride(0)


class Plan(NamedTuple):
    """Each is [sequences + 2]. One more sequence, with no keys, has the spare tokens. The totals come last."""

    first_item: torch.Tensor
    first_partial: torch.Tensor  # counts only the items of tiles with several pieces
    first_token: torch.Tensor
    pieces: torch.Tensor  # of each tile
    start: torch.Tensor
    length: torch.Tensor  # or -1 if the sequence is inactive, or its numbers are out of range


@triton.jit
def open_plan(memory: tl.tensor, sequences: tl.tensor) -> Plan:
    size = sequences + 2
    return Plan(memory, memory + size, memory + 2 * size, memory + 3 * size, memory + 4 * size, memory + 5 * size)


@triton.jit
def _read(vector: tl.tensor, numbers: tl.tensor, sequences: tl.tensor, default: tl.tensor) -> tl.tensor:
    real = numbers < sequences
    return (tl.where(real, default, 0) if vector is None else tl.load(vector + numbers, real, 0)).to(tl.int64)


@triton.jit
def _entries(vectors: Vectors, numbers: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, slots: tl.tensor) -> tuple:
    """Counts, starts and lengths. A count that is out of range becomes more than all the tokens."""
    counts = _read(vectors.counts, numbers, sequences, tokens // sequences)
    starts, lengths = _read(vectors.starts, numbers, sequences, 0), _read(vectors.lengths, numbers, sequences, 0)
    sound = (starts >= 0) & (starts <= lengths) & (lengths <= slots)
    if vectors.active is not None:
        sound &= _read(vectors.active, numbers, sequences, 0) != 0
    counts = tl.where((counts >= 0) & (counts <= tokens), counts, tokens + 1)
    return counts, tl.where(sound, starts, 0), tl.where(sound, lengths, -1)


@triton.jit
def _keys_seen(counts: tl.tensor, starts: tl.tensor, lengths: tl.tensor, reach: tl.tensor) -> tl.tensor:
    return tl.where(counts > 0, tl.maximum(tl.minimum(lengths - starts, reach + counts), 0), 0)


@triton.jit
def _piece_size(
    work: tl.tensor, tiles: tl.tensor, longest: tl.tensor, room: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Equal pieces that all run at once are quickest. Failing that, small ones leave little to wait for at the end."""
    share = work // tl.maximum(room, 1)
    even = (tiles <= room) & (8 * longest * tiles <= 9 * work)
    worth_merging = tl.minimum(share, 32 * ROWS)
    size = tl.where(even, share, tl.maximum(share // _WAVES, worth_merging))
    return tl.minimum(tl.maximum(tl.where(room > 0, size, longest), _LEAST_PIECE), 1 << 30).to(tl.int32)


def most_partials(room: int) -> int:
    """Also the most by which the items outnumber the tiles. Rounding the piece's size down adds under 1 in 128."""
    return -(-room * _WAVES.value * 129 // 128)


@triton.jit
def _number(destination: tl.tensor, amounts: tl.tensor, before: tl.tensor, mask: tl.tensor) -> tl.tensor:
    tl.store(destination, before + tl.cumsum(amounts, 0) - amounts, mask)
    return before + tl.sum(amounts, 0)


@triton.jit(do_not_specialize=["sequences", "tokens", "slots", "reach", "room"])
def _make_plan(
    vectors: Vectors,
    memory: tl.tensor,
    sequences: tl.int32,
    tokens: tl.int32,
    slots: tl.int32,
    reach: tl.int64,
    room: tl.int32,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    plan, zero = open_plan(memory, sequences), tl.zeros((), tl.int64)
    claimed, tiles, work, longest = zero, zero, zero, zero
    for first in range(0, sequences, _WIDTH):
        counts, starts, lengths = _entries(vectors, first + tl.arange(0, _WIDTH), sequences, tokens, slots)
        own, keys = tl.cdiv(counts * GROUP, ROWS), _keys_seen(counts, starts, lengths, reach)
        claimed, tiles = claimed + tl.sum(counts, 0), tiles + tl.sum(own, 0)
        work, longest = work + tl.sum(own * keys, 0), tl.maximum(longest, tl.max(keys, 0))
    sound = claimed <= tokens  # else nobody knows whose the tokens are, and all of them are spare
    piece_size = _piece_size(work, tiles, longest, room, ROWS)

    items, partials, taken = 0, 0, 0
    for first in range(0, sequences + 2, _WIDTH):
        numbers = first + tl.arange(0, _WIDTH)
        counts, starts, lengths = _entries(vectors, numbers, sequences, tokens, slots)
        counts = tl.where(numbers == sequences, tl.where(sound, tokens - claimed, tokens), tl.where(sound, counts, 0))
        pieces = tl.maximum(_keys_seen(counts, starts, lengths, reach).to(tl.int32) // piece_size, 1)
        own_items, listed = tl.cdiv(counts * GROUP, ROWS).to(tl.int32) * pieces, numbers < sequences + 2
        items = _number(plan.first_item + numbers, own_items, items, listed)
        partials = _number(plan.first_partial + numbers, tl.where(pieces > 1, own_items, 0), partials, listed)
        taken = _number(plan.first_token + numbers, counts.to(tl.int32), taken, listed)
        tl.store(plan.pieces + numbers, pieces, listed)
        tl.store(plan.start + numbers, starts, listed)
        tl.store(plan.length + numbers, tl.where(sound, lengths, -1), listed)


def make_plan(
    memo: Memo, vectors: Vectors, tokens: int, slots: int, reach: int = 0, room: int = 0, group: int = 1, rows: int = 1
) -> torch.Tensor:
    """The memory of a `Plan`, for sequences of at most `slots` whose queries see `reach` keys besides their own.

    `room` is how many items can run at once, or 0 to split no tile.
    """
    sequences = len(vectors.lengths)
    numbers = sequences, tokens, min(slots, _MOST_SLOTS), reach, room, group, rows
    key = numbers, *(None if each is None else (each.data_ptr(), each.stride(), each.dtype) for each in vectors)
    if key not in memo:
        memory = vectors.lengths.new_empty(len(Plan._fields) * (sequences + 2), dtype=torch.int32)
        contiguous = Vectors(*(None if each is None else each.contiguous() for each in vectors))
        start(_make_plan, (1,), contiguous, memory, *numbers)
        memo[key] = memory
    return memo[key]


@triton.jit
def owner_of(number: tl.tensor, firsts: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """The sequence with this item, partial or token, by a field of the plan. Past the total, it is `sequences` + 1."""
    low, span = 0, sequences + 2
    while span > 1:
        step = tl.cdiv(span, _WIDTH)
        probes = tl.arange(0, _WIDTH) * step
        reached = tl.load(firsts + low + probes, probes < span, number + 1) <= number
        passed = (tl.sum(reached.to(tl.int32), 0) - 1) * step
        low, span = low + passed, tl.minimum(step, span - passed)
    return low


@triton.jit
def pages_of(table: Table, sequence: tl.tensor, row_stride: tl.tensor) -> tl.tensor:
    if table.rows is not None:
        sequence = tl.load(table.rows + sequence)
    return table.pages + sequence.to(tl.int64) * row_stride
