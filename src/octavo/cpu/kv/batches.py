"""Batches: which tokens of which sequences a call is about. Kernels read them when they run, so graphs follow them."""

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

MAX_TOKENS = 1 << 30  # of a cache, or of a sequence in a caller's pages
# A failed check's status is `FAULTS * sequence + fault`.
STALE, FORKED, TOO_FEW_ROWS, UNWRITTEN, SHORT_MASK, FAULTS = range(1, 7)


class Entry(Record):
    """One sequence's part in a batch."""

    length: int  # of the tokens in `table`
    first_token: int  # of its new tokens, among the batch's
    tokens: int
    table: Int32s
    written: Int64s  # for each layer, how many leading tokens have keys and values; or null
    start: int  # the slots before its first token
    # The rest may be null. In a quantised cache: the open sheet at the end, and the one that the new tokens start in.
    tail: Bytes
    earlier_tail: Bytes
    choices: Bytes  # what sparse attention remembers of the sequence
    # If only some pages are attended to, each head has a table of them, and knows their places in the whole table.
    head_pages: int
    columns: Int32s
    whole_length: int  # counting the pages that `table` leaves out. The last three are a `Shard`.
    ranks: int  # 0 counts as 1
    phase: int


class Batch(Record):
    entries: Bytes
    sequences: int
    tokens: int
    fault: int  # STALE, or FORKED, which forbids only writing; or 0


@native
def entry_of(batch: View, sequence: int) -> Entry:
    return Entry.at(Batch.at(batch).entries)[sequence]


@native
def batch_fault(batch: Batch, rows: int, writing: bool) -> int:
    """Why the batch cannot be used with arrays of this many tokens, or 0."""
    if batch.fault == STALE or (writing and batch.fault == FORKED):
        return batch.fault
    return TOO_FEW_ROWS if rows < batch.tokens else 0


@native
def keys_fault(address: View, rows: int, layer: int, mask_keys: int) -> int:
    """Why the batch cannot be attended to, or 0."""
    batch = Batch.at(address)
    if batch_fault(batch, rows, False):
        return batch_fault(batch, rows, False)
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
    return keys_fault(job.batch, job.rows, job.layer, job.mask_keys)


class AnyBatch:
    """What ops need of a batch."""

    address: int  # of its `Batch`
    most_sequences: int
    launches: Sequence[Launch] = ()  # that fill it in, and must run first
    head_groups: int = 0  # if it has tables of chosen pages, how many for each sequence

    def explain(self, layer: int, status: int) -> Exception:
        return ValueError(f"mask's last axis is shorter than the keys of the batch's sequence {status // FAULTS}")


def check_keys_launch(batch: AnyBatch, rows: int, layer: int, mask_keys: int) -> Launch:
    """Attention's checks alone, for when another device does the rest."""
    job = KeyCheck.pack(batch.address, rows, layer, mask_keys)
    return check_launch(check_keys.address(), job, batch, partial(batch.explain, layer))


class Member(NamedTuple):
    number: int
    length: int
    tokens: int
    table: np.ndarray
    written: np.ndarray | None = None
    tail: np.ndarray | None = None
    earlier_tail: np.ndarray | None = None
    choices: Any = None  # its `Choices`
    shard: Shard | None = None  # if `length` and `table` are only one rank's

    def unwritten(self, layer: int) -> UnwrittenTokens:
        assert self.written is not None
        return UnwrittenTokens(
            f"sequence {self.number} has {self.shard.whole_length if self.shard else self.length:,} tokens, "
            f"but only its first {self.written[layer]:,} have been written in layer {layer}"
        )


class PackedBatch(AnyBatch):
    """A batch that Python fills in, and may fill in again at the same address."""

    def __init__(self, members: list[Member], most_sequences: int | None = None) -> None:
        self.most_sequences = len(members) if most_sequences is None else most_sequences
        self._own_header(np.zeros(Batch.size // 8, np.int64))
        self.fill(members)

    def fill(self, members: list[Member]) -> None:
        tokens, entries = 0, []
        for _, length, count, *arrays, choices, shard in members:
            arrays.append(choices and choices.holder)
            table, written, *others = (0 if array is None else address_of(array) for array in arrays)
            entries.append(
                Entry.pack(length, tokens, count, table, written, 0, *others, 0, 0, *shard or (length, 1, 0))
            )
            tokens += count
        packed = np.frombuffer(b"".join(entries), np.uint8)
        self._header[:] = address_of(packed), len(members), tokens, 0
        self.members, self.tokens, self._entries, self.fault, self._cause = members, tokens, packed, 0, ""

    def invalidate(self, fault: int, cause: str) -> None:
        if self.fault != STALE:
            self._header[-1] = self.fault = fault
            self._cause = cause

    def frozen(self) -> Self:
        """A copy that later changes do not reach."""
        frozen = copy.copy(self)
        frozen._own_header(self._header.copy())
        return frozen

    def explain(self, layer: int, status: int) -> Exception:
        sequence, fault = divmod(status, FAULTS)
        if fault in (STALE, FORKED):
            return StaleStep(f"step is stale: {self._cause} since it was made")
        if fault == TOO_FEW_ROWS:
            return ValueError(f"step has {self.tokens:,} tokens, but the call's arrays have fewer")
        return self.members[sequence].unwritten(layer) if fault == UNWRITTEN else super().explain(layer, status)

    def _own_header(self, header: np.ndarray) -> None:
        self._header, self.address = header, address_of(header)
