"""Sequences, and the steps that add tokens to them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from octavo.arrays import Array, like
from octavo.cpu.kv.batches import FORKED, STALE, Member, PackedBatch
from octavo.cpu.sparse.choices import Choices
from octavo.devices import Operand
from octavo.execution.dispatch import capturing, queuing
from octavo.tracing import handle_for

if TYPE_CHECKING:
    from octavo.gpu.steps import DeviceStep


@dataclass
class Table:
    """A sequence's pages in one tier."""

    pages: np.ndarray  # their numbers, with room to grow
    first: int = 0  # the columns before this one have left the window, and been given up


class Sequence:
    """A cache's record of one sequence."""

    def __init__(self, number: int, layers: int, tiers: int, tokens_per_group: int) -> None:
        self.number, self._tokens_per_group = number, tokens_per_group
        self.length = 0
        self.tables = [Table(np.empty(0, np.int32)) for _ in range(tiers)]
        self.written = np.zeros(layers, np.int64)  # in each layer, how many leading tokens have keys and values
        self.tails: dict[int, Any] = {}  # in a quantised cache; see tails.py
        self.choices = Choices()
        self.home = 0  # in a sharded cache, the rank with its first page
        self.batches: list[PackedBatch] = []  # of the only step that can still be fresh
        self.new_tokens = 0  # that it has in that step

    def tail_at(self, length: int) -> Any:
        """The tail that was open when the sequence had this length, if one was."""
        return self.tails.get(length // self._tokens_per_group) if self.tails else None

    def member(self, new_tokens: int, tier: int = 0) -> Member:
        tails = self.tail_at(self.length), self.tail_at(self.length - new_tokens)
        last, earlier = (tail if isinstance(tail, np.ndarray) else None for tail in tails)  # a GPU's step has its own
        table = self.tables[tier].pages
        return Member(self.number, self.length, new_tokens, table, self.written, last, earlier, self.choices)

    def expire_step(self, change: str) -> None:
        for batch in self.batches:
            batch.invalidate(STALE, f"sequence {self.number} has been {change}")
        self.batches = []

    def note_fork(self) -> None:
        """Its step's new tokens are in shared pages now, so they may be read but not written."""
        if self.new_tokens:
            for batch in self.batches:
                batch.invalidate(FORKED, f"sequence {self.number} has been forked")


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _describe(members: list[Member]) -> tuple[np.ndarray, ...]:
    """The positions, the lengths and the query starts."""
    lengths, counts = (np.array([member[field] for member in members], np.int32) for field in (1, 2))
    if all(member.tokens == 1 for member in members):  # for decode, whose Python runs from a cold cache
        return lengths - counts, lengths, np.arange(len(members) + 1, dtype=np.int32)
    ends = counts.cumsum(dtype=np.int32)
    positions = np.arange(counts.sum(), dtype=np.int32) + np.repeat(lengths - ends, counts)
    return positions, lengths, np.concatenate([np.zeros(1, np.int32), ends])


class Step:
    """The new tokens of some sequences, packed in order: one plan for every layer. `KVCache.extend` makes it."""

    def __init__(self, owner: object, batches: list[PackedBatch], mirror: "DeviceStep | None" = None) -> None:
        """It has a batch for each tier, and they differ only in their tables. `mirror` holds its numbers on a GPU.

        In a sharded cache, those are followed by as many again for attention, with this rank's pages alone.
        """
        self.owner, self.batches, self.batch, self._mirror = owner, batches, batches[0], mirror
        self.handle = handle_for(self)
        self._arrays = tuple(like(None, array) for array in mirror.described) if mirror else ()

    @property
    def tokens(self) -> int:
        """How many are new, over all its sequences."""
        return self.batch.tokens

    @property
    def positions(self) -> Array:
        """[tokens]: each new token's place in its sequence."""
        return self._arrays[0]

    @property
    def lengths(self) -> Array:
        """[sequences], counting the new tokens."""
        return self._arrays[1]

    @property
    def query_starts(self) -> Array:
        """[sequences + 1]: where each sequence's new tokens start, then `tokens`."""
        return self._arrays[2]

    def reflect(self, sequences: list[Sequence]) -> None:
        """Bring its arrays up to date with its batch."""
        described = _describe(self.batch.members)
        if self._mirror:
            self._mirror.fill(described, self.batch.members, self.batches[-1].members, [s.tails for s in sequences])
        else:
            self._show(described)

    def on_device(self) -> "DeviceStep":
        """The mirror. A stream gets it as it is now."""
        assert self._mirror
        return self._mirror.frozen() if queuing() else self._mirror

    def rows_for(self, array: Operand) -> int:
        """How many rows an array of its tokens must have."""
        return self.batch.tokens

    def _show(self, described: tuple[np.ndarray, ...]) -> None:
        self._arrays = tuple(map(_read_only, described))


class ReusableStep(Step):
    """A step that is refilled in place, so that a graph can follow it. Its arrays are padded to their largest size."""

    def __init__(
        self, owner: object, batches: int, max_tokens: int, max_sequences: int, mirror: "DeviceStep | None"
    ) -> None:
        super().__init__(owner, [PackedBatch([], max_sequences) for _ in range(batches)], mirror)
        self.max_tokens, self.max_sequences = max_tokens, max_sequences
        self._sequences: list[Sequence] = []
        if not mirror:
            self._padded = [np.zeros(size, np.int32) for size in (max_tokens, max_sequences, max_sequences + 1)]
            self._arrays = tuple(map(_read_only, self._padded))

    def _show(self, described: tuple[np.ndarray, ...]) -> None:
        for padded, values, padding in zip(self._padded, described, (0, 0, self.tokens), strict=True):
            padded[: len(values)], padded[len(values) :] = values, padding

    def rows_for(self, array: Operand) -> int:
        """Any number, which is checked against its tokens when the op runs. The rest are padding."""
        return len(array) if array.ndim else self.max_tokens

    def check_room(self, counts: list[int]) -> None:
        if len(counts) > self.max_sequences or sum(counts) > self.max_tokens:
            raise ValueError(
                f"out has room for {self.max_tokens:,} tokens in {self.max_sequences:,} sequences, "
                f"not {sum(counts):,} in {len(counts):,}"
            )

    def refill(self, sequences: list[Sequence], by_batch: list[list[Member]]) -> None:
        for sequence in self._sequences:
            if sequence.batches is self.batches:
                sequence.batches = []
        self._sequences = sequences
        for batch, members in zip(self.batches, by_batch, strict=True):
            batch.fill(members)


def batch_of(step: Step, owner: object, number: int, writing: bool = False) -> PackedBatch:
    """One of the step's batches, checked. A stream gets it as it is now, and a graph as it will be at each replay."""
    if not isinstance(step, Step):
        raise TypeError(f"step must be the result of KVCache.extend, not {type(step).__name__}")
    if step.owner is not owner:
        raise ValueError("step belongs to another cache")
    batch = step.batches[number]
    if batch.fault and (writing or batch.fault == STALE) and not (capturing() and isinstance(step, ReusableStep)):
        raise batch.explain(0, batch.fault)
    return batch.frozen() if queuing() else batch
