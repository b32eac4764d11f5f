"""The locks round Octavo's shared state. A thread that needs both takes `LOCK` first."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from octavo.interrupts import deferred

LOCK = threading.RLock()  # guards caches' bookkeeping and the compiler
RUNNING = threading.RLock()  # guards the pool and the workspace; each call uses every thread, so callers take turns
RETIRED: set[object] = set()  # threads that may compile and run nothing more, as the interpreter is exiting


@contextmanager
def lock_if_idle() -> Iterator[bool]:
    """Take `LOCK` only if that needs no wait and this thread holds neither lock already. Yield whether it was taken.

    This is for `close` methods, which the garbage collector or a signal's handler may call in the middle of any op.
    """
    # `_is_owned` is private, but `threading.Condition` relies on it too.
    is_inside = LOCK._is_owned() or RUNNING._is_owned()  # type: ignore[attr-defined]
    with deferred:
        is_locked = not is_inside and LOCK.acquire(blocking=False)
        try:
            yield is_locked
        finally:
            if is_locked:
                LOCK.release()


def stop_if_retired() -> None:
    """End the calling thread if it is among the `RETIRED`."""
    if RETIRED and threading.current_thread() in RETIRED:
        raise SystemExit


# Forking between calls means that a child never inherits half-changed state, or a lock that nobody will release.
for _lock in RUNNING, LOCK:  # `before` hooks run in reverse order, so `LOCK` is taken first
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
