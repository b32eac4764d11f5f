"""The prefix cache: the pages of earlier prompts, kept for later prompts that start the same way."""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from octavo.cache.kv_cache import KVCache
from octavo.cpu.runtime.lock import LOCK
from octavo.engine.sequence_refs import DeferredFrees
from octavo.formats import I32
from octavo.interrupts import deferred


@dataclass(eq=False)
class _KeptPrompt:
    key: bytes  # its token ids, a whole number of pages of them
    sequence: int
    last_used: int


def _key_of(tokens: Sequence[int]) -> bytes:
    return np.array(tokens, I32.dtype).tobytes()


class PrefixCache:
    """Kept prompts are sorted by their tokens, so those with the longest common prefix lie next to a new prompt.

    Beyond `most_tokens`, or when their pages are needed, the least recently used are cut back from their ends.
    """

    def __init__(self, cache: KVCache, most_tokens: int) -> None:
        self.cache = cache
        self.enabled = most_tokens > 0
        self.deferred_frees = DeferredFrees(cache)
        self._kept: list[_KeptPrompt] = []
        self._clock = itertools.count()
        self._key_bytes_per_page = cache.page_size * I32.bytes
        self._most_pages = most_tokens // cache.page_size
        self._page_users = Counter[int]()  # for each page, how many of the kept prompts have it

    def start(self, tokens: Sequence[int]) -> int:
        """Make a new sequence that already has as many whole pages of these tokens as have been kept."""
        with LOCK, deferred:
            pages, match = self._longest_match(_key_of(tokens))
            if not match:
                return self.cache.new_sequence()
            match.last_used = next(self._clock)
            sequence = self.cache.fork(match.sequence)
            self.cache.truncate(sequence, pages * self.cache.page_size)
            return sequence

    def keep(self, sequence: int, tokens: Sequence[int]) -> None:
        """Take over a sequence that starts with these tokens, and keep their whole pages if they are new."""
        with LOCK, deferred:
            key = _key_of(tokens[: len(tokens) - len(tokens) % self.cache.page_size] if self.enabled else [])
            pages, match = self._longest_match(key)
            common_bytes = pages * self._key_bytes_per_page
            # A sequence whose windows have moved on serves only prompts that reach its end, so it replaces no other.
            if match and common_bytes == len(match.key) < len(key) and not self.cache.shortest(sequence):
                self._remove(match)
                self.cache.free(match.sequence)
            elif match and common_bytes == len(key):
                match.last_used = next(self._clock)
            self._insert_or_free(_KeptPrompt(key, sequence, next(self._clock)), pages)
            self._evict(len(self._page_users) - self._most_pages, spare_latest=True)

    def make_room(self, needed: Callable[[], int]) -> bool:
        """Evict until `needed()` pages are free, and say whether they are.

        It asks again after each eviction, because a page that is no longer shared needs no copy-on-write.
        """
        self.deferred_frees.free()
        while True:
            free = self.cache.free_pages
            lacking = needed() - free
            if lacking <= 0:
                return True
            with LOCK, deferred:
                self._evict(lacking, spare_latest=False)
            if self.cache.free_pages == free:
                return needed() <= free

    def clear(self) -> bool:
        """Give up every kept prompt, and say whether there were any."""
        with LOCK, deferred:
            self.deferred_frees.free()
            kept, self._kept = self._kept, []
            self._page_users.clear()
            for prompt in kept:
                self.cache.free(prompt.sequence)
            return bool(kept)

    def _index_for(self, key: bytes) -> int:
        return bisect_left(self._kept, key, key=lambda prompt: prompt.key)

    def _common_pages(self, key: bytes, prompt: _KeptPrompt) -> int:
        size = min(len(key), len(prompt.key))
        differs = np.frombuffer(key, np.uint8, size) != np.frombuffer(prompt.key, np.uint8, size)
        return (int(differs.argmax()) if differs.any() else size) // self._key_bytes_per_page

    def _longest_match(self, key: bytes) -> tuple[int, _KeptPrompt | None]:
        """The most pages that a kept prompt shares with the key and can be truncated to, and that prompt."""
        index = self._index_for(key)
        most, best = 0, None
        for outwards in range(index - 1, -1, -1), range(index, len(self._kept)):
            for other in outwards:
                prompt = self._kept[other]
                pages = self._common_pages(key, prompt)
                if pages <= most:
                    break
                if pages * self.cache.page_size >= self.cache.shortest(prompt.sequence):
                    most, best = pages, prompt
        return most, best

    def _insert_or_free(self, prompt: _KeptPrompt, known_pages: int) -> None:
        """Keep it if it has more than the `known_pages` that another kept prompt already serves."""
        length = len(prompt.key) // I32.bytes
        if length > known_pages * self.cache.page_size and length >= self.cache.shortest(prompt.sequence):
            self.cache.truncate(prompt.sequence, length)
            self._kept.insert(self._index_for(prompt.key), prompt)
            self._page_users.update(self.cache.page_numbers(prompt.sequence))
        else:
            self.cache.free(prompt.sequence)

    def _remove(self, prompt: _KeptPrompt) -> None:
        del self._kept[self._index_for(prompt.key)]
        for page in self.cache.page_numbers(prompt.sequence):
            self._page_users[page] -= 1
            if not self._page_users[page]:
                del self._page_users[page]

    def _evict(self, pages: int, spare_latest: bool) -> None:
        """Free up to this many pages. Those that another sequence shares are left alone, as that would free nothing."""
        if pages <= 0:
            return
        by_age = sorted(self._kept, key=lambda prompt: prompt.last_used)
        for prompt in by_age[:-1] if spare_latest else by_age:
            free_before = self.cache.free_pages
            cut = min(pages, self.cache.unshared_pages(prompt.sequence))
            self._remove(prompt)
            prompt.key = prompt.key[: len(prompt.key) - cut * self._key_bytes_per_page]
            known_pages, _ = self._longest_match(prompt.key)
            self._insert_or_free(prompt, known_pages)
            pages -= self.cache.free_pages - free_before
            if pages <= 0:
                return
