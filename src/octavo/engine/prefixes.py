"""The pages of earlier prompts, kept for later ones that start the same way."""

import itertools
import threading
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from octavo.cache.kv_cache import KVCache
from octavo.cpu.runtime.lock import LOCK
from octavo.formats import I32


@dataclass(eq=False)
class _Kept:
    tokens: bytes  # whole pages of them
    sequence: int
    used: int


def _key(tokens: Sequence[int]) -> bytes:
    return np.array(tokens, I32.dtype).tobytes()


class PrefixCache:
    """It finds prefixes by their tokens alone: in sorted order, the longest match is a neighbour.

    Beyond `most_tokens`, or when their pages are wanted, the least recently used are cut back from their ends.
    """

    def __init__(self, cache: KVCache, most_tokens: int) -> None:
        self.cache, self.enabled = cache, most_tokens > 0
        self.abandoned: list[int] = []  # sequences to free; the garbage collector may add one at any moment
        self._kept, self._clock, self._changer = list[_Kept](), itertools.count(), 0
        self._page_bytes, self._most_pages, self._pages = cache.page_size * I32.bytes, most_tokens // cache.page_size, 0

    def start(self, tokens: Sequence[int]) -> int:
        """A new sequence, with as many whole pages of these tokens as are known."""
        with self._changing():
            pages, found = self._longest_match(_key(tokens))
            if not found:
                return self.cache.new_sequence()
            found.used, sequence = next(self._clock), self.cache.fork(found.sequence)
            self.cache.truncate(sequence, pages * self.cache.page_size)
            return sequence

    def keep(self, sequence: int, tokens: Sequence[int]) -> None:
        """Take over a sequence that starts with these tokens."""
        if (
            self._changer == threading.get_ident()
        ):  # the garbage collector is closing a stream, in the midst of a change
            self.abandoned.append(sequence)
            return
        with self._changing():
            key = _key(tokens[: len(tokens) - len(tokens) % self.cache.page_size] if self.enabled else [])
            pages, found = self._longest_match(key)
            if found and pages * self._page_bytes == len(found.tokens) < len(key):
                self._remove(found)
                self.cache.free(found.sequence)
            elif found and pages * self._page_bytes == len(key):
                found.used = next(self._clock)
            self._insert(_Kept(key, sequence, next(self._clock)))
            self._evict(self._pages - self._most_pages, spare_latest=True)

    def make_room(self, pages: int) -> bool:
        """Whether this many pages are free, once enough have been given up."""
        with self._changing():
            self._free_abandoned()
            self._evict(pages - self.cache.free_pages, spare_latest=False)
            return pages <= self.cache.free_pages

    def clear(self) -> None:
        with self._changing():
            self._free_abandoned()
            while self._kept:
                self.cache.free(self._kept.pop().sequence)
            self._pages = 0

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with LOCK:
            self._changer = threading.get_ident()
            try:
                yield
            finally:
                self._changer = 0

    def _free_abandoned(self) -> None:
        while self.abandoned:
            self.cache.free(self.abandoned.pop())

    def _place(self, key: bytes) -> int:
        return bisect_left(self._kept, key, key=lambda kept: kept.tokens)

    def _longest_match(self, key: bytes) -> tuple[int, _Kept | None]:
        place, most, best = self._place(key), 0, None
        for kept in self._kept[max(place - 1, 0) : place + 1]:
            size = min(len(key), len(kept.tokens))
            differs = np.frombuffer(key, np.uint8, size) != np.frombuffer(kept.tokens, np.uint8, size)
            if (pages := (int(differs.argmax()) if differs.any() else size) // self._page_bytes) > most:
                most, best = pages, kept
        return most, best

    def _new_pages(self, key: bytes) -> int:
        return len(key) // self._page_bytes - self._longest_match(key)[0]

    def _insert(self, kept: _Kept) -> None:
        if new := self._new_pages(kept.tokens):
            self.cache.truncate(kept.sequence, len(kept.tokens) // I32.bytes)
            self._kept.insert(self._place(kept.tokens), kept)
            self._pages += new
        else:
            self.cache.free(kept.sequence)

    def _remove(self, kept: _Kept) -> None:
        del self._kept[self._place(kept.tokens)]
        self._pages -= self._new_pages(kept.tokens)

    def _evict(self, pages: int, spare_latest: bool) -> None:
        """Pages that another sequence has too are left alone, as giving them up would free nothing."""
        by_age = sorted(self._kept, key=lambda kept: kept.used) if pages > 0 else []
        for kept in by_age[:-1] if spare_latest else by_age:
            if pages <= 0:
                break
            cut = min(pages, self.cache.unshared_pages(kept.sequence))
            self._remove(kept)
            kept.tokens, pages = kept.tokens[: len(kept.tokens) - cut * self._page_bytes], pages - cut
            self._insert(kept)
