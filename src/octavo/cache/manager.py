"""The bookkeeping of a cache's sequences."""

import itertools
from collections.abc import Iterable

import numpy as np

from octavo.arguments import whole_number
from octavo.backends.interface import StoreLike
from octavo.cache import saved, tails
from octavo.cache.layer_groups import LayerGroup, Windows
from octavo.cache.sequence import Sequence
from octavo.errors import UnknownSequence

_sequence_numbers = itertools.count()  # shared by all caches and never reused, so a wrong number is always noticed


class SequenceManager:
    """Creates, grows, forks and shrinks sequences, keeping their page tables and tails consistent.

    It neither locks nor waits for streams: `KVCache` does both before it changes anything here.
    """

    def __init__(self, store: StoreLike, windows: Windows, groups: list[LayerGroup]) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.groups = groups
        # The group with the widest window holds every token that the others do, so it runs out of pages first.
        self.widest = groups[0]
        self._store = store
        self._windows = windows
        self._group_numbers = {group.window: group.number for group in groups}

    @property
    def nbytes(self) -> int:
        # The list is a snapshot, as this is read without the lock.
        in_tails = sum(tail.nbytes for each in list(self.sequences.values()) for tail in each.tails.values())
        return sum(group.pages_in_use * group.page_nbytes for group in self.groups) + in_tails

    def group_of(self, layer: int) -> int:
        """The number of the layer's group."""
        return self._group_numbers[self._windows[layer]] if self._windows else 0

    def find(self, number: int) -> Sequence:
        found = self.sequences.get(whole_number(number, "sequence", -1))
        if found is None:
            raise UnknownSequence(f"sequence {number} is not in this cache: it was freed, or belongs to another")
        return found

    def find_written(self, number: int) -> Sequence:
        """Like `find`, but raise unless all the sequence's tokens have been written in every layer."""
        found = self.find(number)
        if found.written.min() < found.length:
            raise found.member(0).unwritten(int(found.written.argmin()))
        return found

    def checked_growth(self, numbers: Iterable[int], counts: Iterable[int]) -> tuple[list[Sequence], list[int]]:
        """The arguments of `KVCache.extend`, as distinct sequences and a count of new tokens for each."""
        if not isinstance(numbers, Iterable) or not isinstance(counts, Iterable):
            raise TypeError("sequences and counts must be lists, as in extend([a, b], [512, 1])")
        sequences = list(map(self.find, numbers))
        growth = [whole_number(count, "counts", 0) for count in counts]
        if len(sequences) != len(growth):
            raise ValueError(f"there are {len(sequences)} sequences but {len(growth)} counts")
        if len(set(sequences)) < len(sequences):
            raise ValueError("sequences names the same sequence twice")
        return sequences, growth

    def create(self) -> Sequence:
        sequence = self._unregistered()
        self.sequences[sequence.number] = sequence
        return sequence

    def grow(self, sequences: list[Sequence], counts: list[int], new_lengths: list[int]) -> None:
        """Add `counts` tokens to the sequences, once the widest group has been checked for room."""
        if self._store.tokens_per_group:
            tails.extend(self._store, sequences, new_lengths)  # first, as it may run out of memory
        for group in self.groups:
            group.grow(sequences, counts)
        for sequence, length in zip(sequences, new_lengths, strict=True):
            sequence.expire_step("extended")
            sequence.new_tokens = length - sequence.length
            sequence.length = length

    def fork(self, parent: Sequence) -> Sequence:
        # The copies come first, so that running out of memory leaves no half-made sequence.
        own_tails = tails.forked(self._store, parent)
        own_choices = parent.choices.forked()
        child = self.create()
        child.tails = own_tails
        child.choices = own_choices
        child.length = parent.length
        child.written[:] = parent.length
        child.first_rank = parent.first_rank
        child.tables = [group.forked(parent) for group in self.groups]
        parent.note_fork()
        return child

    def shrink(self, sequence: Sequence, length: int, change: str) -> None:
        """Keep the first `length` tokens. `change` is the word with which the sequence's step reports being stale."""
        if self._store.tokens_per_group:
            tails.truncate(self._store, sequence, length, self.group_of)
        sequence.expire_step(change)
        if length < sequence.length:
            sequence.choices.truncate(length // self._store.shape.page_size)
        for group in self.groups:
            group.shrink(sequence, length)
        sequence.length = length
        np.minimum(sequence.written, length, out=sequence.written)

    def free(self, sequence: Sequence) -> None:
        self.shrink(sequence, 0, "freed")
        del self.sequences[sequence.number]

    def stored_tokens(self, sequence: Sequence) -> saved.Tokens:
        """Where the sequence's tokens are, for saving or restoring them."""
        tables = [sequence.tables[self.group_of(layer)].pages for layer in range(self._store.shape.layers)]
        return saved.Tokens(
            self._store, tables, sequence.length, lambda _layer: sequence.tail_at(sequence.length), self._windows
        )

    def pages_to_restore(self, file: saved.SavedFile) -> int:
        sequence = self._before_first_saved_token(file)
        return self.widest.pages_needed([sequence], [file.length - sequence.length])

    def restore(self, file: saved.SavedFile) -> Sequence:
        """A new sequence with the file's tokens. If the file proves corrupt, its pages are released again."""
        sequence = self._before_first_saved_token(file)
        self.widest.check_room([sequence], [file.length - sequence.length])
        if self._store.tokens_per_group:
            tails.extend(self._store, [sequence], [file.length])
        for group, table in zip(self.groups, sequence.tables, strict=True):
            group.add_pages(sequence, table.first, group.pages_for(file.length))
        sequence.length = file.length
        self.sequences[sequence.number] = sequence
        try:
            file.restore(self.stored_tokens(sequence))
        except BaseException:
            self.free(sequence)
            raise
        sequence.written[:] = file.length
        return sequence

    def _unregistered(self) -> Sequence:
        store = self._store
        return Sequence(next(_sequence_numbers), store.shape.layers, len(self.groups), store.tokens_per_group)

    def _before_first_saved_token(self, file: saved.SavedFile) -> Sequence:
        """A sequence with no pages, as long as the leading tokens that sliding windows have left out of the file."""
        sequence = self._unregistered()
        for group, table in zip(self.groups, sequence.tables, strict=True):
            table.first = group.first_column(file.length)
        sequence.length = sequence.tables[self.widest.number].first * self._store.shape.page_size
        return sequence
