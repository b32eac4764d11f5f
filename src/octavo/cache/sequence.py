"""A cache's record of one sequence."""

from dataclasses import dataclass

import numpy as np

from octavo.backends.interface import Tail
from octavo.cpu.kv.batches import FORKED, STALE, Member, PackedBatch
from octavo.cpu.sparse.choices import Choices


@dataclass
class PageTable:
    """A sequence's pages in one layer group. Column `n` holds the tokens from `n * page_size` on."""

    pages: np.ndarray  # int32 page numbers, with spare columns to grow into
    first: int = 0  # the pages of earlier columns have left the sliding window, and have been released


class Sequence:
    def __init__(self, number: int, layers: int, layer_groups: int, tokens_per_group: int) -> None:
        self.number = number
        self.length = 0  # includes tokens that are reserved but not written yet
        self.tables = [PageTable(np.empty(0, np.int32)) for _ in range(layer_groups)]
        self.written = np.zeros(layers, np.int64)  # in each layer, how many leading tokens have keys and values
        self.tails: dict[int, Tail] = {}  # only in a quantised cache; see tails.py
        self.choices = Choices()  # the pages that sparse decode last selected
        self.first_rank = 0  # in a sharded cache, the rank that holds column 0
        self.batches: list[PackedBatch] = []  # those of its latest step, the only one that may not be stale
        self.new_tokens = 0  # how many tokens that step added to it
        self._tokens_per_group = tokens_per_group

    def tail_at(self, length: int) -> Tail | None:
        """The tail that was being filled when the sequence had this length, if it still has that tail."""
        return self.tails.get(length // self._tokens_per_group) if self.tails else None

    def member(self, new_tokens: int, layer_group: int = 0) -> Member:
        """The sequence as a member of a batch in which its last `new_tokens` tokens are new."""
        tail = self._host_tail_at(self.length)
        earlier_tail = self._host_tail_at(self.length - new_tokens)
        table = self.tables[layer_group].pages
        return Member(self.number, self.length, new_tokens, table, self.written, tail, earlier_tail, self.choices)

    def expire_step(self, change: str) -> None:
        """Mark its latest step as stale. `change` is a word for the error, such as "truncated"."""
        for batch in self.batches:
            batch.invalidate(STALE, f"sequence {self.number} has been {change}")
        self.batches = []

    def note_fork(self) -> None:
        """Make its latest step read-only, because that step's new tokens are now in shared pages."""
        if self.new_tokens:
            for batch in self.batches:
                batch.invalidate(FORKED, f"sequence {self.number} has been forked")

    def _host_tail_at(self, length: int) -> np.ndarray | None:
        """A GPU's tails are left out of the host's batch. They reach the kernels through the step's mirror."""
        if not self.tails:
            return None
        tail = self.tail_at(length)
        return tail if isinstance(tail, np.ndarray) else None
