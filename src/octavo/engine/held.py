"""Sequences that last for as long as something refers to them."""

import weakref

from octavo.cache.kv_cache import KVCache
from octavo.cpu.runtime.lock import LOCK
from octavo.interrupts import deferred


class Abandoned:
    """Sequences to free. The garbage collector may add one at any moment, even in the midst of a cache's call."""

    def __init__(self, cache: KVCache) -> None:
        self._cache, self._sequences = cache, list[int]()
        self.add = self._sequences.append  # which, unlike a method, does not keep the cache alive

    def free(self) -> None:
        while self._sequences:
            with LOCK, deferred:
                if self._sequences:  # unless another thread has taken it
                    self._cache.free(self._sequences.pop())


class Held:
    def __init__(self, sequence: int, abandoned: Abandoned) -> None:
        self.sequence = sequence
        weakref.finalize(self, abandoned.add, sequence)
