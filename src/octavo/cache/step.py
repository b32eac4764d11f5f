"""Steps: the new tokens of one forward pass, described once for all its layers."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from octavo.arrays import Array, like
from octavo.cache.sequence import Sequence
from octavo.cpu.kv.batches import STALE, Member, PackedBatch
from octavo.devices import Operand
from octavo.execution.dispatch import capturing, queuing
from octavo.tracing import handle_for

if TYPE_CHECKING:
    from octavo.gpu.steps import DeviceStep


class _StepArrays(NamedTuple):
    """The int32 arrays that a step shows to its user."""

    positions: Array
    lengths: Array
    query_starts: Array


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _arrays_of(members: list[Member]) -> _StepArrays:
    lengths = np.array([member.length for member in members], np.int32)
    counts = np.array([member.tokens for member in members], np.int32)
    if all(member.tokens == 1 for member in members):
        # Decode gets a short cut, as it runs this after the model's weights have flushed the CPU's caches.
        return _StepArrays(lengths - counts, lengths, np.arange(len(members) + 1, dtype=np.int32))
    ends = counts.cumsum(dtype=np.int32)
    positions = np.arange(counts.sum(), dtype=np.int32) + np.repeat(lengths - ends, counts)
    return _StepArrays(positions, lengths, np.concatenate([np.zeros(1, np.int32), ends]))


class Step:
    """The new tokens of some sequences, packed in order: one plan for every layer. `KVCache.extend` makes it."""

    def __init__(self, owner: object, batches: list[PackedBatch], mirror: "DeviceStep | None" = None) -> None:
        """`owner` is the cache's `identity`. `mirror` is the step's copy in a GPU's memory, if the cache is there.

        There is a batch for each layer group, and they differ only in their page tables. A sharded cache writes
        through those, and appends a second batch for each group, for attention, with this rank's pages alone.
        """
        self.owner = owner
        self.batches = batches
        self.batch = batches[0]
        self.handle = handle_for(self)
        self._mirror = mirror
        if mirror:  # on the CPU, `reflect` makes the arrays
            self._arrays = _StepArrays(*(like(None, array) for array in mirror.described))

    @property
    def tokens(self) -> int:
        """How many tokens are new, over all the step's sequences."""
        return self.batch.tokens

    @property
    def positions(self) -> Array:
        """[tokens]: each new token's position in its sequence."""
        return self._arrays.positions

    @property
    def lengths(self) -> Array:
        """[sequences]: each sequence's length, including its new tokens."""
        return self._arrays.lengths

    @property
    def query_starts(self) -> Array:
        """[sequences + 1]: where each sequence's new tokens start, then `tokens`."""
        return self._arrays.query_starts

    def reflect(self, sequences: list[Sequence]) -> None:
        """Bring the public arrays, and the mirror if there is one, up to date with the batches."""
        arrays = _arrays_of(self.batch.members)
        if self._mirror:
            tails = [sequence.tails for sequence in sequences]
            self._mirror.fill(arrays, self.batch.members, self.batches[-1].members, tails)
        else:
            self._publish(arrays)

    def on_device(self) -> "DeviceStep | None":
        """The mirror, if there is one. An op that a stream queues gets a copy, which a later refill cannot change."""
        if self._mirror and queuing():
            return self._mirror.frozen()
        return self._mirror

    def rows_for(self, array: Operand) -> int:
        """How many rows an array of the step's queries, keys or values must have."""
        return self.batch.tokens

    def _publish(self, arrays: _StepArrays) -> None:
        self._arrays = _StepArrays._make(map(_read_only, arrays))


class ReusableStep(Step):
    """A step that is refilled in place, so that a graph can follow it. Its arrays are padded to their largest size."""

    def __init__(
        self, owner: object, batch_count: int, max_tokens: int, max_sequences: int, mirror: "DeviceStep | None"
    ) -> None:
        super().__init__(owner, [PackedBatch([], max_sequences) for _ in range(batch_count)], mirror)
        self.max_tokens = max_tokens
        self.max_sequences = max_sequences
        self._sequences: list[Sequence] = []
        if not mirror:
            self._padded = _StepArrays(
                positions=np.zeros(max_tokens, np.int32),
                lengths=np.zeros(max_sequences, np.int32),
                query_starts=np.zeros(max_sequences + 1, np.int32),
            )
            self._arrays = _StepArrays._make(map(_read_only, self._padded))

    def _publish(self, arrays: _StepArrays) -> None:
        paddings = _StepArrays(positions=0, lengths=0, query_starts=self.tokens)
        for padded, values, padding in zip(self._padded, arrays, paddings, strict=True):
            padded[: len(values)] = values
            padded[len(values) :] = padding

    def rows_for(self, array: Operand) -> int:
        """Any number of rows will do here. The op checks that there are enough when it runs; the rest are padding."""
        return len(array) if array.ndim else self.max_tokens

    def check_room(self, counts: list[int]) -> None:
        if len(counts) > self.max_sequences or sum(counts) > self.max_tokens:
            raise ValueError(
                f"out has room for {self.max_tokens:,} tokens in {self.max_sequences:,} sequences, "
                f"not {sum(counts):,} in {len(counts):,}"
            )

    def refill(self, sequences: list[Sequence], members_by_batch: list[list[Member]]) -> None:
        for sequence in self._sequences:
            if sequence.batches is self.batches:
                sequence.batches = []  # so that changing a former member does not make the refilled step stale
        self._sequences = sequences
        for batch, members in zip(self.batches, members_by_batch, strict=True):
            batch.fill(members)


def batch_of(step: Step, owner: object, index: int, writing: bool = False) -> PackedBatch:
    """`step.batches[index]`, after checking that the step belongs to `owner` and can still be used.

    A stream gets a copy of the batch as it is now. A graph reads the batch as it is at each replay, so a reusable
    step may be stale while it is captured.
    """
    if not isinstance(step, Step):
        raise TypeError(f"step must be the result of KVCache.extend, not {type(step).__name__}")
    if step.owner is not owner:
        raise ValueError("step belongs to another cache")
    batch = step.batches[index]
    unusable = batch.fault and (writing or batch.fault == STALE)
    if unusable and not (capturing() and isinstance(step, ReusableStep)):
        raise batch.explain(0, batch.fault)
    return batch.frozen() if queuing() else batch
