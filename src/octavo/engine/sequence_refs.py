"""Sequences of a cache that last for as long as something refers to them."""

import weakref

from octavo.cache.kv_cache import KVCache
from octavo.cpu.runtime.lock import LOCK
from octavo.interrupts import deferred


class SequenceRef:
    """When the last reference to this object goes, its sequence is queued to be freed."""

    def __init__(self, sequence: int) -> None:
        self.sequence = sequence


class DeferredFrees:
    """The queue of those sequences. The garbage collector may add one at any moment, even inside a cache's call."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._sequences: list[int] = []

    def ref(self, sequence: int) -> SequenceRef:
        """Take over a sequence. Defer signals from when it is made until this returns, or an exception may leak it."""
        ref = SequenceRef(sequence)
        weakref.finalize(ref, self._sequences.append, sequence)  # which takes no lock, and keeps no cache alive
        return ref

    def ref_to_fork(self, sequence: int) -> SequenceRef:
        with deferred:
            return self.ref(self._cache.fork(sequence))

    def free(self) -> None:
        """Free the sequences that nothing refers to any more."""
        while self._sequences:
            with LOCK, deferred:
                if self._sequences:  # unless another thread has taken it
                    self._cache.free(self._sequences.pop())
