"""Which rank holds each page.

A sequence's pages are placed on the ranks round-robin, starting at its `first_rank`, so every rank has an even share
of any window. Global page `n` is local page `n // ranks` of rank `n % ranks`. Every rank keeps the reference counts of
all the pages, and so knows without asking whether another rank has room.
"""

import numpy as np

from octavo.backends.interface import StoreLike
from octavo.cache.allocator import PageAllocator
from octavo.cache.layer_groups import LayerGroup, Layers
from octavo.cache.sequence import Sequence
from octavo.distributed.ranks import Ranks
from octavo.errors import CacheFull

_MOST_COUNTED_PAGES = 1 << 48  # an absurd request is clipped to this, so that the int64 sums cannot overflow


class ShardedAllocator(PageAllocator):
    """Allocates global page numbers, by delegating to an allocator of local pages for each rank."""

    def __init__(self, pages: int, ranks: int) -> None:
        super().__init__(pages)
        self.by_rank = [PageAllocator(pages // ranks) for _ in range(ranks)]
        self._ranks = ranks

    @property
    def free(self) -> int:
        return sum(each.free for each in self.by_rank)

    def take(self, rank: int = 0) -> int:
        return self.by_rank[rank].take() * self._ranks + rank

    def share(self, page: int) -> None:
        self.by_rank[page % self._ranks].share(page // self._ranks)

    def owners(self, page: int) -> int:
        return self.by_rank[page % self._ranks].owners(page // self._ranks)

    def release(self, page: int) -> None:
        self.by_rank[page % self._ranks].release(page // self._ranks)


class ShardedLayerGroup(LayerGroup):
    """A layer group whose pages are placed on the ranks round-robin. It is full as soon as one rank is."""

    allocator: ShardedAllocator

    def __init__(
        self, number: int, window: int | None, layers: Layers, rewind: int, store: StoreLike, ranks: Ranks
    ) -> None:
        super().__init__(number, window, layers, rewind, store)
        self._rank = ranks.rank
        self._ranks = ranks.size
        self.allocator = ShardedAllocator(store.shape.pages, ranks.size)

    @property
    def pages_in_use(self) -> int:
        own = self.allocator.by_rank[self._rank]
        return own.pages - own.free

    def pages_needed(self, sequences: list[Sequence], counts: list[int]) -> int:
        """If some ranks have too few pages, the result exceeds the total of free pages by as many as they lack."""
        free, needed = self._plan_placement(sequences, counts)
        lacking = np.maximum(needed - free, 0).sum()
        return int(free.sum() + lacking if lacking else max(needed.sum(), 0))

    def check_room(self, sequences: list[Sequence], counts: list[int]) -> None:
        free, needed = self._plan_placement(sequences, counts)
        rank = int((needed - free).argmax())
        if needed[rank] > free[rank]:
            raise CacheFull(
                f"{sum(counts):,} more tokens need {needed[rank]:,} pages of {self._page_size} on rank {rank}, "
                f"but {free[rank]:,} of its {self.allocator.by_rank[rank].pages:,} are free"
            )

    def _allocate(self, sequence: Sequence, column: int) -> int:
        return self.allocator.take((sequence.first_rank + column) % self._ranks)

    def _plan_placement(self, sequences: list[Sequence], counts: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """How many pages are free on each rank, and how many the growth needs there.

        This also sets the `first_rank` of each sequence that holds no pages, so that its first page goes to the rank
        with the most room. Those sequences are placed after the others, which have no choice.
        """
        free = np.array([each.free for each in self.allocator.by_rank])
        needed = np.zeros(self._ranks, np.int64)
        copied, freed = self._copied_and_freed(sequences, counts)
        for page in copied:
            needed[page % self._ranks] += 1
        for page in freed:
            needed[page % self._ranks] -= 1
        ranks = np.arange(self._ranks)
        unplaced = {each for each in sequences if each.tables[self.number].first == self.pages_for(each.length)}
        for sequence, count in sorted(zip(sequences, counts, strict=True), key=lambda pair: pair[0] in unplaced):
            start = self.pages_for(sequence.length)
            stop = self.pages_for(sequence.length + count)
            if sequence in unplaced:
                roomiest_rank = int((free - needed).argmax())
                sequence.first_rank = (roomiest_rank - start) % self._ranks
            if stop > start:
                full_rounds, remainder = divmod(min(stop - start, _MOST_COUNTED_PAGES), self._ranks)
                needed += full_rounds
                needed[(ranks - sequence.first_rank - start) % self._ranks < remainder] += 1
        return free, needed
