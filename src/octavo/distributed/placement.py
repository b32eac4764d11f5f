"""Which rank holds each page.

A sequence's pages go round the ranks in turn, from its *home*, so every rank has an even share of any window.
Page `n` is rank `n % ranks`'s page `n // ranks`. Every rank keeps count of all of them, and so knows without asking
whether another has room.
"""

from typing import Any

import numpy as np

from octavo.cache.allocator import PageAllocator
from octavo.cache.layer_groups import Tier
from octavo.cache.step import Sequence
from octavo.errors import CacheFull


class DealtAllocator:
    def __init__(self, pages: int, ranks: int) -> None:
        self.of_ranks, self._ranks = [PageAllocator(pages // ranks) for _ in range(ranks)], ranks

    @property
    def free(self) -> int:
        return sum(each.free for each in self.of_ranks)

    def take(self, rank: int) -> int:
        return self.of_ranks[rank].take() * self._ranks + rank

    def share(self, page: int) -> None:
        self.of_ranks[page % self._ranks].share(page // self._ranks)

    def owners(self, page: int) -> int:
        return self.of_ranks[page % self._ranks].owners(page // self._ranks)

    def release(self, page: int) -> None:
        self.of_ranks[page % self._ranks].release(page // self._ranks)


class DealtTier(Tier):
    def __init__(self, number: int, window: int | None, layers: slice | list[int], rewind: int, store: Any) -> None:
        super().__init__(number, window, layers, rewind, store)
        self._rank, self._ranks = store.ranks.rank, store.ranks.size
        self.allocator = DealtAllocator(store.shape.pages, self._ranks)

    @property
    def pages_in_use(self) -> int:
        own = self.allocator.of_ranks[self._rank]
        return own.pages - own.free

    def pages_needed(self, members: list[Sequence], growth: list[int]) -> int:
        """If a rank has too few, it is more than are free by that many."""
        free, needed = self._free_and_needed(members, growth)
        lacking = np.maximum(needed - free, 0).sum()
        return int(free.sum() + lacking if lacking else max(needed.sum(), 0))

    def check_room(self, members: list[Sequence], growth: list[int]) -> None:
        free, needed = self._free_and_needed(members, growth)
        if needed[rank := int((needed - free).argmax())] > free[rank]:
            raise CacheFull(
                f"{sum(growth):,} more tokens need {needed[rank]:,} pages of {self._page_size} on rank {rank}, "
                f"but {free[rank]:,} of its {self.allocator.of_ranks[rank].pages:,} are free"
            )

    def _take(self, sequence: Sequence, column: int) -> int:
        return self.allocator.take((sequence.home + column) % self._ranks)

    def _free_and_needed(self, members: list[Sequence], growth: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """For each rank. A sequence without pages moves home, so as to start on the rank with the most room."""
        ranks, (copied, freed) = np.arange(self._ranks), self._copied_and_freed(members, growth)
        free, needed = np.array([each.free for each in self.allocator.of_ranks]), np.zeros(self._ranks, np.int64)
        for pages, change in (copied, 1), (freed, -1):
            for page in pages:
                needed[page % self._ranks] += change
        homeless = {each for each in members if each.tables[self.number].first == self.pages_for(each.length)}
        for member, count in sorted(zip(members, growth, strict=True), key=lambda pair: pair[0] in homeless):
            start, stop = self.pages_for(member.length), self.pages_for(member.length + count)
            if member in homeless:
                member.home = (int((free - needed).argmax()) - start) % self._ranks
            if stop > start:
                rounds, over = divmod(min(stop - start, 1 << 48), self._ranks)  # more could overflow
                needed += rounds + ((ranks - member.home - start) % self._ranks < over)
        return free, needed
