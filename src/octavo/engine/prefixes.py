"""The pages of earlier prompts, kept for later ones that start the same way."""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from octavo.cache.kv_cache import KVCache
from octavo.cpu.runtime.lock import LOCK
from octavo.engine.held import Abandoned
from octavo.formats import I32
from octavo.interrupts import deferred


@dataclass(eq=False)
class _Kept:
    tokens: bytes  # whole pages of them
    sequence: int
    used: int


def _key(tokens: Sequence[int]) -> bytes:
    return np.array(tokens, I32.dtype).tobytes()


class PrefixCache:
    """It finds prefixes by their tokens alone: in sorted order, the longest matches are the nearest.

    Beyond `most_tokens`, or when their pages are wanted, the least recently used are cut back from their ends.
    """

    def __init__(self, cache: KVCache, most_tokens: int) -> None:
        self.cache, self.enabled = cache, most_tokens > 0
        self.abandoned = Abandoned(cache)
        self._kept, self._clock = list[_Kept](), itertools.count()
        self._page_bytes, self._most_pages = cache.page_size * I32.bytes, most_tokens // cache.page_size
        self._pages = Counter[int]()  # how many of the kept have each

    def start(self, tokens: Sequence[int]) -> int:
        """A new sequence, with as many whole pages of these tokens as are known."""
        with LOCK, deferred:
            pages, found = self._longest_match(_key(tokens))
            if not found:
                return self.cache.new_sequence()
            found.used, sequence = next(self._clock), self.cache.fork(found.sequence)
            self.cache.truncate(sequence, pages * self.cache.page_size)
            return sequence

    def keep(self, sequence: int, tokens: Sequence[int]) -> None:
        """Take over a sequence that starts with these tokens."""
        with LOCK, deferred:
            key = _key(tokens[: len(tokens) - len(tokens) % self.cache.page_size] if self.enabled else [])
            pages, found = self._longest_match(key)
            replaces = found and pages * self._page_bytes == len(found.tokens) < len(key)
            # One whose windows have moved on serves only the prompts that reach its end, so it replaces no other.
            if found and replaces and not self.cache.shortest(sequence):
                self._remove(found)
                self.cache.free(found.sequence)
            elif found and pages * self._page_bytes == len(key):
                found.used = next(self._clock)
            self._insert(_Kept(key, sequence, next(self._clock)), pages)
            self._evict(len(self._pages) - self._most_pages, spare_latest=True)

    def make_room(self, needed: Callable[[], int]) -> bool:
        """Whether that many pages are free, once enough have been given up. Giving them up may change the need."""
        self.abandoned.free()
        while (lacking := needed() - (free := self.cache.free_pages)) > 0:
            with LOCK, deferred:
                self._evict(lacking, spare_latest=False)
            if self.cache.free_pages == free:
                return needed() <= free
        return True

    def clear(self) -> bool:
        """Whether it had kept anything."""
        with LOCK, deferred:
            self.abandoned.free()
            kept, self._kept, self._pages = self._kept, [], Counter()
            for each in kept:
                self.cache.free(each.sequence)
            return bool(kept)

    def _place(self, key: bytes) -> int:
        return bisect_left(self._kept, key, key=lambda kept: kept.tokens)

    def _common_pages(self, key: bytes, kept: _Kept) -> int:
        size = min(len(key), len(kept.tokens))
        differs = np.frombuffer(key, np.uint8, size) != np.frombuffer(kept.tokens, np.uint8, size)
        return (int(differs.argmax()) if differs.any() else size) // self._page_bytes

    def _longest_match(self, key: bytes) -> tuple[int, _Kept | None]:
        """The longest that a sequence can be truncated to."""
        place, most, best = self._place(key), 0, None
        for outwards in range(place - 1, -1, -1), range(place, len(self._kept)):
            for kept in map(self._kept.__getitem__, outwards):
                if (pages := self._common_pages(key, kept)) <= most:
                    break
                if pages * self.cache.page_size >= self.cache.shortest(kept.sequence):
                    most, best = pages, kept
        return most, best

    def _insert(self, kept: _Kept, known_pages: int) -> None:
        length = len(kept.tokens) // I32.bytes
        if known_pages * self.cache.page_size < length >= self.cache.shortest(kept.sequence):
            self.cache.truncate(kept.sequence, length)
            self._kept.insert(self._place(kept.tokens), kept)
            self._pages.update(self.cache.page_numbers(kept.sequence))
        else:
            self.cache.free(kept.sequence)

    def _remove(self, kept: _Kept) -> None:
        del self._kept[self._place(kept.tokens)]
        for page in self.cache.page_numbers(kept.sequence):
            self._pages[page] -= 1
            if not self._pages[page]:
                del self._pages[page]

    def _evict(self, pages: int, spare_latest: bool) -> None:
        """Pages that another sequence has too are left alone, as giving them up would free nothing."""
        by_age = sorted(self._kept, key=lambda kept: kept.used) if pages > 0 else []
        for kept in by_age[:-1] if spare_latest else by_age:
            if pages <= 0:
                break
            cut, free = min(pages, self.cache.unshared_pages(kept.sequence)), self.cache.free_pages
            self._remove(kept)
            kept.tokens = kept.tokens[: len(kept.tokens) - cut * self._page_bytes]
            self._insert(kept, self._longest_match(kept.tokens)[0])
            pages -= self.cache.free_pages - free
