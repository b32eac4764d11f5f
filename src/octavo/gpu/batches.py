"""Batches whose lengths and page tables are on the GPU, and the plan that makes them safe to follow.

A *row* is one query head of one token. The rows of a sequence that share a KV head are cut into *query tiles*, and
each tile's keys into *KV splits*. An *item* is one KV split of one tile, for every KV head. If a tile has several
splits, each of them leaves a *partial* result, and a later kernel merges those.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octavo.gpu.launch import Memo, start

_MOST_SLOTS = 1 << 30  # the most that one sequence may have, so that positions fit in 32 bits
_AT_ONCE = tl.constexpr(256)  # how many sequences a kernel looks at together
_LEAST_SPLIT = tl.constexpr(256)  # the fewest keys in a KV split
_WAVES = tl.constexpr(4)  # how many times over KV splits fill the GPU, when their sizes differ


class Vectors(NamedTuple):
    """A batch's tensors [sequences]. All but `lengths` may be None."""

    lengths: torch.Tensor
    counts: torch.Tensor | None = None  # each sequence's new tokens; if None, the sequences have equal shares
    starts: torch.Tensor | None = None  # each sequence's left padding
    active: torch.Tensor | None = None  # 0 for a sequence that is to be skipped


class Table(NamedTuple):
    """A batch's page tables: a caller's [sequences, pages], or a cache's, which are joined end to end."""

    pages: torch.Tensor | None  # if None, sequence `n` has page `n` alone
    rows: torch.Tensor | None = None  # where each sequence's pages start, if the tables are joined
    tails: torch.Tensor | None = None  # the address of each sequence's open page, in an int8 cache
    shards: torch.Tensor | None = None  # a `Shard` for each sequence, if `pages` are only one rank's


class DeviceBatch(NamedTuple):
    vectors: Vectors
    table: Table
    columns: int  # the most pages that a sequence can have

    def contiguous_table(self) -> tuple[Table, int]:
        """Return the table with each row contiguous, and the stride of its rows."""
        pages = self.table.pages
        if pages is None or pages.ndim == 1:
            return self.table, 1
        pages = pages if pages.stride(1) == 1 else pages.contiguous()
        return Table(pages), pages.stride(0)


class Plan(NamedTuple):
    """How a batch is cut into items. Each field is int32 [sequences + 2].

    After the real sequences comes an extra one with no keys, which has any spare tokens that they do not claim. The
    first three fields are exclusive prefix sums, so their last elements are totals.
    """

    first_item: torch.Tensor
    first_partial: torch.Tensor  # counts only the items of tiles that have several KV splits
    first_token: torch.Tensor
    kv_splits: torch.Tensor  # how many each of the sequence's tiles has
    start: torch.Tensor
    length: torch.Tensor  # or -1 if the sequence is inactive, or its numbers are out of range


@triton.jit
def open_plan(memory: tl.tensor, sequences: tl.tensor) -> Plan:
    """Return pointers to the fields of the plan in `memory`."""
    size = sequences + 2
    return Plan(memory, memory + size, memory + 2 * size, memory + 3 * size, memory + 4 * size, memory + 5 * size)


@triton.jit
def _read_vector(vector: tl.tensor, numbers: tl.tensor, sequences: tl.tensor, default: tl.tensor) -> tl.tensor:
    """Read these sequences' elements of an optional vector. Numbers past the last sequence give 0."""
    real = numbers < sequences
    return (tl.where(real, default, 0) if vector is None else tl.load(vector + numbers, real, 0)).to(tl.int64)


@triton.jit
def _read_sequences(
    vectors: Vectors, numbers: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, slots: tl.tensor
) -> tuple:
    """Return these sequences' counts of new tokens, starts and lengths.

    A count that is out of range becomes more than all the tokens. A sequence that is inactive, or whose start or
    length is out of range, gets the length -1.
    """
    counts = _read_vector(vectors.counts, numbers, sequences, tokens // sequences)
    starts = _read_vector(vectors.starts, numbers, sequences, 0)
    lengths = _read_vector(vectors.lengths, numbers, sequences, 0)
    valid = (starts >= 0) & (starts <= lengths) & (lengths <= slots)
    if vectors.active is not None:
        valid &= _read_vector(vectors.active, numbers, sequences, 0) != 0
    counts = tl.where((counts >= 0) & (counts <= tokens), counts, tokens + 1)
    return counts, tl.where(valid, starts, 0), tl.where(valid, lengths, -1)


@triton.jit
def _keys_seen(counts: tl.tensor, starts: tl.tensor, lengths: tl.tensor, reach: tl.tensor) -> tl.tensor:
    """Return how many keys each sequence's new tokens see between them, with a window of `reach` other keys."""
    return tl.where(counts > 0, tl.maximum(tl.minimum(lengths - starts, reach + counts), 0), 0)


@triton.jit
def _split_size(
    work: tl.tensor, tiles: tl.tensor, longest: tl.tensor, room: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Choose how many keys a KV split has. `work` is the keys of all the tiles, and `room` items can run at once.

    Equal splits that all run at once are quickest. Failing that, small ones leave little to wait for at the end.
    """
    share = work // tl.maximum(room, 1)
    even = (tiles <= room) & (8 * longest * tiles <= 9 * work)
    worth_merging = tl.minimum(share, 32 * ROWS)
    size = tl.where(even, share, tl.maximum(share // _WAVES, worth_merging))
    return tl.minimum(tl.maximum(tl.where(room > 0, size, longest), _LEAST_SPLIT), 1 << 30).to(tl.int32)


def most_partials(room: int) -> int:
    """Return the most partial results that a plan can have, which also bounds its items less its tiles.

    Rounding the size of a KV split down adds less than 1 in 128.
    """
    return -(-room * _WAVES.value * 129 // 128)


@triton.jit
def _store_prefix_sums(destination: tl.tensor, amounts: tl.tensor, before: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Store the exclusive prefix sums of `amounts`, starting from `before`, and return the new total."""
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
    """Check the batch's vectors and write its `Plan` to `memory`. A single program does all of it.

    A first pass adds up the work, which decides the size of a KV split. A second pass numbers the items.
    """
    plan = open_plan(memory, sequences)
    zero = tl.zeros((), tl.int64)
    claimed = zero  # new tokens, as the sequences count them
    tiles = zero
    work = zero
    longest = zero
    for first in range(0, sequences, _AT_ONCE):
        counts, starts, lengths = _read_sequences(vectors, first + tl.arange(0, _AT_ONCE), sequences, tokens, slots)
        own_tiles = tl.cdiv(counts * GROUP, ROWS)
        keys = _keys_seen(counts, starts, lengths, reach)
        claimed += tl.sum(counts, 0)
        tiles += tl.sum(own_tiles, 0)
        work += tl.sum(own_tiles * keys, 0)
        longest = tl.maximum(longest, tl.max(keys, 0))
    valid = claimed <= tokens  # otherwise no token's sequence is known, and all the tokens are spare
    split_size = _split_size(work, tiles, longest, room, ROWS)

    items, partials, taken = 0, 0, 0
    for first in range(0, sequences + 2, _AT_ONCE):
        numbers = first + tl.arange(0, _AT_ONCE)
        counts, starts, lengths = _read_sequences(vectors, numbers, sequences, tokens, slots)
        counts = tl.where(numbers == sequences, tl.where(valid, tokens - claimed, tokens), tl.where(valid, counts, 0))
        kv_splits = tl.maximum(_keys_seen(counts, starts, lengths, reach).to(tl.int32) // split_size, 1)
        own_items = tl.cdiv(counts * GROUP, ROWS).to(tl.int32) * kv_splits
        listed = numbers < sequences + 2
        items = _store_prefix_sums(plan.first_item + numbers, own_items, items, listed)
        own_partials = tl.where(kv_splits > 1, own_items, 0)
        partials = _store_prefix_sums(plan.first_partial + numbers, own_partials, partials, listed)
        taken = _store_prefix_sums(plan.first_token + numbers, counts.to(tl.int32), taken, listed)
        tl.store(plan.kv_splits + numbers, kv_splits, listed)
        tl.store(plan.start + numbers, starts, listed)
        tl.store(plan.length + numbers, tl.where(valid, lengths, -1), listed)


def make_plan(
    memo: Memo, vectors: Vectors, tokens: int, slots: int, reach: int = 0, room: int = 0, group: int = 1, rows: int = 1
) -> torch.Tensor:
    """Return the memory of the batch's `Plan`, and start the kernel that writes it unless `memo` has it already.

    A sequence may have `slots` tokens, and a query sees `reach` keys besides its own. A tile has `rows` rows, and a
    token has `group` rows for each KV head. `room` is how many items can run at once, or 0 to split no tile's keys.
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
    """Return the sequence that has this item, partial or token. `firsts` is the matching prefix sum of the plan.

    A number past the total gives `sequences + 1`. Each step of the search probes `_AT_ONCE` sequences.
    """
    low = 0
    span = sequences + 2
    while span > 1:
        step = tl.cdiv(span, _AT_ONCE)
        probes = tl.arange(0, _AT_ONCE) * step
        reached = tl.load(firsts + low + probes, probes < span, number + 1) <= number
        passed = (tl.sum(reached.to(tl.int32), 0) - 1) * step
        low += passed
        span = tl.minimum(step, span - passed)
    return low


@triton.jit
def pages_of(table: Table, sequence: tl.tensor, row_stride: tl.tensor) -> tl.tensor:
    """Return a pointer to the start of this sequence's page table."""
    if table.rows is not None:
        sequence = tl.load(table.rows + sequence)
    return table.pages + sequence.to(tl.int64) * row_stride
