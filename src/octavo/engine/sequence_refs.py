"""Sequences of a cache that last for as long as something refers to them."""

import weakref

from octavo.cache.kv_cache import KVCache
from octavo.cpu.runtime.lock import LOCK
from octavo.interrupts import deferred


class SequenceRef:
    """When the last reference to this object goes, its sequence is queued to be freed."""

    def __init__(self, sequence: int) -> None:
        self.sequence = sequence


class _Watcher(weakref.ref):
    """A weak reference to a `SequenceRef`, which remembers the sequence after that has gone."""

    sequence: int


class DeferredFrees:
    """The queue of those sequences. The garbage collector may add one at any moment, even inside a cache's call."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._watchers: dict[int, _Watcher] = {}  # by sequence; a weak reference calls back only while it is alive
        self._unused: list[_Watcher] = []

    def ref(self, sequence: int) -> SequenceRef:
        """Take over a sequence. Defer signals from when it is made until this returns, or an exception may leak it."""
        ref = SequenceRef(sequence)
        # The callback takes no lock and runs no Python, so a signal's exception cannot cut it short.
        watcher = _Watcher(ref, self._unused.append)
        watcher.sequence = sequence
        self._watchers[sequence] = watcher
        return ref

    def ref_to_fork(self, sequence: int) -> SequenceRef:
        with deferred:
            return self.ref(self._cache.fork(sequence))

    def free(self) -> None:
        """Free the sequences that nothing refers to any more."""
        while self._unused:
            with LOCK, deferred:
                if self._unused:  # unless another thread has taken it
                    sequence = self._unused.pop().sequence
                    del self._watchers[sequence]
                    self._cache.free(sequence)
