"""Sequences that last for as long as something refers to them."""

import weakref

from octavo.cache.kv_cache import KVCache
from octavo.cpu.runtime.lock import LOCK
from octavo.interrupts import deferred


class Abandoned:
    """Sequences to free. The garbage collector may add one at any moment, even in the midst of a cache's call."""

    def __init__(self, cache: KVCache) -> None:
        self._cache, self._sequences = cache, list[int]()

    def hold(self, sequence: int) -> "Held":
        """Call this with signals deferred since the sequence was made, or an exception could leak it."""
        held = Held(sequence)
        weakref.finalize(held, self._sequences.append, sequence)  # which takes no lock, and keeps no cache alive
        return held

    def hold_fork(self, sequence: int) -> "Held":
        with deferred:
            return self.hold(self._cache.fork(sequence))

    def free(self) -> None:
        while self._sequences:
            with LOCK, deferred:
                if self._sequences:  # unless another thread has taken it
                    self._cache.free(self._sequences.pop())


class Held:
    def __init__(self, sequence: int) -> None:
        self.sequence = sequence
