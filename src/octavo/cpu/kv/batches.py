"""Batches, which say which tokens of which sequences a call is about, and which pages hold them.

Kernels read a batch from memory when they run, so a replayed graph follows a batch that has been refilled.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Launch, check_launch
from octavo.cpu.runtime.memory import address_of
from octavo.cpu.simd import Bytes, Int32s, Int64s, Record, View, native
from octavo.errors import StaleStep, UnwrittenTokens
from octavo.scoring import Shard

MAX_TOKENS = 1 << 30  # the most tokens in a cache, or in one sequence of a caller's pages

# Why a batch cannot be used. A failed check's status is `FAULTS * sequence + fault`.
STALE = 1  # the cache has changed since the batch was filled
FORKED = 2  # one of the sequences has been forked since then, which forbids only writing
TOO_FEW_ROWS = 3  # the call's arrays have fewer tokens than the batch
UNWRITTEN = 4  # some of a sequence's tokens have no keys and values in this layer yet
SHORT_MASK = 5  # the attention mask is shorter than a sequence's keys
FAULTS = 6


class Entry(Record):
    """One sequence of a batch, as kernels see it."""

    length: int  # how many tokens the pages in `table` hold, including the new ones
    first_token: int  # the index of the sequence's first new token among the batch's new tokens
    tokens: int  # how many new tokens the sequence has
    table: Int32s  # the page table
    written: Int64s  # for each layer, how many leading tokens have keys and values; or null
    start: int  # how many slots of left padding come before the first token

    # A quantised cache keeps a sheet in floats while it fills. These two are null if there is no such tail.
    tail: Bytes  # the unfilled sheet at the sequence's end
    earlier_tail: Bytes  # the partly filled sheet in which the new tokens start

    # Sparse attention gives each head a table of the pages that were selected for it.
    choices: Bytes  # what sparse attention remembers of the sequence; or null
    head_pages: int  # the distance between two heads' tables; or 0 if all heads share one table
    columns: Int32s  # the place of each selected page in the whole table; or null

    # In a sharded cache `table` has only this rank's pages. These three fields are those of a `Shard`.
    whole_length: int  # the sequence's length, counting the pages that `table` leaves out
    ranks: int  # 0 counts as 1
    phase: int


class Batch(Record):
    entries: Bytes  # an `Entry` for each sequence
    sequences: int
    tokens: int  # the new tokens of all the sequences together
    fault: int  # STALE, FORKED, or 0


[_FAULT_WORD] = Batch.words("fault")


@native
def entry_of(batch: View, sequence: int) -> Entry:
    return Entry.at(Batch.at(batch).entries)[sequence]


@native
def batch_fault(batch: Batch, rows: int, writing: bool) -> int:
    """Return why the batch cannot be used with arrays of `rows` tokens, or 0 if it can."""
    if batch.fault == STALE or (writing and batch.fault == FORKED):
        return batch.fault
    return TOO_FEW_ROWS if rows < batch.tokens else 0


@native
def keys_fault(address: View, rows: int, layer: int, mask_keys: int) -> int:
    """Return why attention cannot read this layer's keys for the batch at `address`, or 0 if it can."""
    batch = Batch.at(address)
    fault = batch_fault(batch, rows, False)
    if fault:
        return fault
    for sequence in range(batch.sequences):
        entry = entry_of(address, sequence)
        if entry.tokens and not entry.written.is_null and entry.written[layer] < entry.whole_length:
            return FAULTS * sequence + UNWRITTEN
        if entry.tokens and mask_keys < entry.start + entry.whole_length:
            return FAULTS * sequence + SHORT_MASK
    return 0


class KeyCheck(Record):
    batch: Bytes
    rows: int
    layer: int
    mask_keys: int


@Kernel
def check_keys(job: KeyCheck, item: int, scratch: View) -> int:
    """Run `keys_fault` on the whole batch, as a single work item."""
    return keys_fault(job.batch, job.rows, job.layer, job.mask_keys)


class AnyBatch:
    """What ops need of a batch, whoever fills it in."""

    address: int  # where its `Batch` record lies
    most_sequences: int
    launches: Sequence[Launch] = ()  # these fill the batch in, and must run before anything reads it
    head_groups: int = 0  # how many tables of selected pages each sequence has; or 0 if attention is dense

    def explain(self, layer: int, status: int) -> Exception:
        """Return the error that a failed check's status stands for."""
        return ValueError(f"mask's last axis is shorter than the keys of the batch's sequence {status // FAULTS}")


def check_keys_launch(batch: AnyBatch, rows: int, layer: int, mask_keys: int) -> Launch:
    """Make a launch of attention's checks alone, for when another device computes the attention."""
    job = KeyCheck.pack(batch=batch.address, rows=rows, layer=layer, mask_keys=mask_keys)
    return check_launch(check_keys.address(), job, batch, partial(batch.explain, layer))


class Member(NamedTuple):
    """One sequence of a batch, as Python sees it. It owns the arrays that its `Entry` points to."""

    number: int  # names the sequence in error messages
    length: int
    tokens: int
    table: np.ndarray
    written: np.ndarray | None = None
    tail: np.ndarray | None = None
    earlier_tail: np.ndarray | None = None
    choices: Any = None  # the sequence's `Choices`, if attention is sparse
    shard: Shard | None = None  # given if `length` and `table` cover only one rank's pages

    def unwritten(self, layer: int) -> UnwrittenTokens:
        assert self.written is not None
        length = self.shard.whole_length if self.shard else self.length
        return UnwrittenTokens(
            f"sequence {self.number} has {length:,} tokens, "
            f"but only its first {self.written[layer]:,} have been written in layer {layer}"
        )


def _pack_entry(member: Member, first_token: int) -> bytes:
    # This runs for each sequence in each decode step, so it tests for None in line and calls no helper.
    shard = member.shard
    holder = member.choices.holder if member.choices else None
    return Entry.pack(
        length=member.length,
        first_token=first_token,
        tokens=member.tokens,
        table=address_of(member.table),
        written=0 if member.written is None else address_of(member.written),
        start=0,
        tail=0 if member.tail is None else address_of(member.tail),
        earlier_tail=0 if member.earlier_tail is None else address_of(member.earlier_tail),
        choices=0 if holder is None else address_of(holder),
        head_pages=0,
        columns=0,
        whole_length=shard.whole_length if shard else member.length,
        ranks=shard.ranks if shard else 1,
        phase=shard.phase if shard else 0,
    )


class PackedBatch(AnyBatch):
    """A batch that Python fills in. Its address stays the same when it is filled in again."""

    def __init__(self, members: list[Member], most_sequences: int | None = None) -> None:
        self.most_sequences = len(members) if most_sequences is None else most_sequences
        self._own_header(np.zeros(Batch.size // 8, np.int64))
        self.fill(members)

    def fill(self, members: list[Member]) -> None:
        tokens = 0
        entries = []
        for member in members:
            entries.append(_pack_entry(member, tokens))
            tokens += member.tokens
        packed = np.frombuffer(b"".join(entries), np.uint8)
        header = Batch.pack(entries=address_of(packed), sequences=len(members), tokens=tokens, fault=0)
        self._header[:] = np.frombuffer(header, np.int64)
        self._entries = packed
        self.members = members
        self.tokens = tokens
        self.fault = 0
        self._cause = ""

    def invalidate(self, fault: int, cause: str) -> None:
        """Mark the batch as STALE or FORKED until it is filled again. `cause` goes into the error message."""
        if self.fault != STALE:
            self._header[_FAULT_WORD] = fault
            self.fault = fault
            self._cause = cause

    def frozen(self) -> Self:
        """Return a copy that later calls of `fill` and `invalidate` leave alone."""
        frozen = copy.copy(self)
        frozen._own_header(self._header.copy())
        return frozen

    def explain(self, layer: int, status: int) -> Exception:
        sequence, fault = divmod(status, FAULTS)
        if fault in (STALE, FORKED):
            return StaleStep(f"step is stale: {self._cause} since it was made")
        if fault == TOO_FEW_ROWS:
            return ValueError(f"step has {self.tokens:,} tokens, but the call's arrays have fewer")
        if fault == UNWRITTEN:
            return self.members[sequence].unwritten(layer)
        return super().explain(layer, status)

    def _own_header(self, header: np.ndarray) -> None:
        self._header = header
        self.address = address_of(header)
