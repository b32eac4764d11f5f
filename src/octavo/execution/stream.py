"""`Stream`, which runs ops in order on a background thread, and `Event`, which orders the work of several streams."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Self

from octavo.arguments import whole_number
from octavo.cpu.runtime import pool
from octavo.cpu.runtime.launch import Launch
from octavo.errors import OctavoError
from octavo.execution import dispatch
from octavo.execution.destinations import Destination
from octavo.execution.op import REPLAY, Op
from octavo.interrupts import deferred
from octavo.tracing import methods_untraced

Task = Callable[[], object] | Sequence[Launch]  # a function to call, or one op's launches

_IDLE_SECONDS = 1.0  # a stream's thread ends after idling this long, so a stream needs no closing
_MOST_OPS_AT_ONCE = 256


@methods_untraced
class Stream(Destination):
    """Inside `with stream:`, ops queue and return at once. They run in order, each on all threads.

    A failure stops only its own op. `synchronize` raises the first one.
    """

    def __init__(self) -> None:
        self._start_afresh()
        self._queued = 0  # tasks, since the stream was made
        self._finished = 0
        self._error: BaseException | None = None  # the first since the last `synchronize`
        _streams.add(self)

    def __enter__(self) -> Self:
        dispatch.refuse_in_capture("a Stream")
        dispatch.enter(self)
        return self

    def __exit__(self, *_: object) -> None:
        dispatch.leave()

    def call(self, function: Callable[[], object]) -> None:
        """Queue `function()`. It runs on the stream's thread, where ops run at once."""
        if not callable(function):
            raise TypeError(f"function must be callable, not {type(function).__name__}")
        dispatch.refuse_in_capture("a Stream")
        with deferred:
            self._queue(function)

    def query(self) -> bool:
        """Whether everything that was queued has finished."""
        return self._finished == self._queued

    def synchronize(self, pending: int = 0) -> None:
        """Wait until at most `pending` calls are left. Then raise the first error since last time, if any."""
        self.wait(pending)
        with self._lock:
            error, self._error = self._error, None
        if error:
            raise error

    def wait(self, pending: int = 0) -> None:
        """Like `synchronize`, but leave any error for that to raise."""
        self._wait_for(self._queued - whole_number(pending, "pending", 0))

    def accept(self, op: Op) -> None:
        """Queue an op, and tell the caches that it uses how to wait for it."""
        with deferred:
            count = self._queue(op.task())
            wait = partial(self._wait_for, count)
            for backlog in op.backlogs:
                backlog.add(self, wait, follows_steps=op.name == REPLAY)

    def _start_afresh(self) -> None:
        """Start with an empty queue, new locks and no thread."""
        self._tasks = deque[Task]()  # those that have not begun
        self._lock = threading.Lock()
        self._startable = threading.Condition(self._lock)  # only the stream's thread waits on this
        # Each caller waits on a bell: a queue of its own, which gets an item whenever tasks finish.
        # A shared condition would not do, as Ctrl-C during its `wait` can leave its lock in either state.
        self._bells = set[SimpleQueue]()
        self._worker: threading.Thread | None = None

    def _queue(self, task: Task) -> int:
        """Add a task, starting the stream's thread if there is none. Return the count to give `_wait_for`."""
        with self._lock:
            if not self._worker:
                worker = threading.Thread(target=self._serve, name="octavo stream", daemon=True)
                try:
                    worker.start()
                except RuntimeError as error:
                    raise OctavoError(f"a Stream needs a thread: {error}. Reuse streams, as each has one") from error
                self._worker = worker
            self._queued += 1
            self._tasks.append(task)
            self._startable.notify()
            return self._queued

    def _wait_for(self, count: int) -> None:
        """Wait until the stream's first `count` tasks have finished."""
        if self._finished >= count:
            return
        if threading.current_thread() is self._worker:
            return  # a task is calling, so every earlier task has finished, and it must not wait for itself
        bell = SimpleQueue[None]()
        self._bells.add(bell)
        try:
            while self._finished < count:
                bell.get()
        finally:
            self._bells.discard(bell)

    def _serve(self) -> None:
        """Run tasks until the stream has been idle for a while. This is the body of the stream's thread."""
        while tasks := self._take():
            self._perform(tasks)

    def _next_may_start(self) -> bool:
        """Whether a task is waiting and no other is running. The caller holds `_lock`."""
        return bool(self._tasks) and self._finished + len(self._tasks) == self._queued

    def _perform(self, tasks: list) -> None:
        """Run one function or a batch of ops, then count them as finished and wake the waiters."""
        count, error = len(tasks), None
        try:
            with dispatch.eagerly():
                tasks[0]() if callable(tasks[0]) else pool.run_each(tasks)
        except BaseException as raised:
            error = raised
        finally:
            tasks.clear()  # lets go of their arrays
            with self._lock:
                self._finished, self._error = self._finished + count, self._error or error
                for bell in self._bells.copy():
                    bell.put(None)
                if self._tasks:
                    self._startable.notify()

    def _take(self) -> list[Task]:
        """Wait for the next function or batch of ops. Return an empty list if the thread should end.

        Ops are batched because taking the GIL back after each one would cost 5 ms while the caller runs Python.
        """
        with self._lock:
            while not self._startable.wait_for(self._next_may_start, _IDLE_SECONDS):
                if not self._tasks:
                    self._worker = None
                    return []
            tasks = [self._tasks.popleft()]
            if not callable(tasks[0]):
                while self._tasks and not callable(self._tasks[0]) and len(tasks) < _MOST_OPS_AT_ONCE:
                    tasks.append(self._tasks.popleft())
            return tasks

    def _forget_the_parent(self) -> None:
        """Reset the stream in a forked child, which has none of the parent's threads."""
        if not self.query():
            self._error = OctavoError("the process forked with work on this stream, which ran only in the parent")
        self._finished = self._queued
        self._start_afresh()


@methods_untraced
class Event:
    """A point in a stream's work. Waiting is for its latest `record` or, if there has been none, for its next.

    `stream` defaults to the one whose `with` block is open. With no stream, a method acts at once.
    """

    def __init__(self) -> None:
        self._reached = threading.Event()
        self._recorded = False

    def reset(self) -> None:
        """Forget that it has been recorded."""
        if self._recorded:
            self._reached = threading.Event()  # a new one, so that streams that wait for the old record still get it
            self._recorded = False

    def record(self, stream: Stream | None = None) -> None:
        """Mark this point in the stream."""
        dispatch.refuse_in_capture("an Event")
        self.reset()
        self._recorded = True  # before the event can be reached, as a thread that then wakes may reset it at once
        _do_on(stream, self._reached.set)

    def wait(self, stream: Stream | None = None) -> None:
        """Hold back the stream's later work until the event is reached."""
        dispatch.refuse_in_capture("an Event")
        _do_on(stream, self._reached.wait)

    def query(self) -> bool:
        """Whether it has been reached."""
        return self._reached.is_set()

    def synchronize(self) -> None:
        """Wait until it has been reached."""
        self._reached.wait()


def _do_on(stream: Destination | None, function: Callable[[], object]) -> None:
    """Queue `function` on `stream`, or else on the open block's stream. With neither, call it at once."""
    chosen = dispatch.destination() if stream is None else stream
    if isinstance(chosen, Stream):
        chosen.call(function)
    elif chosen is None:
        function()
    else:
        raise TypeError(f"stream must be a Stream, not {type(stream).__name__}")


_streams: weakref.WeakSet[Stream] = weakref.WeakSet()


def _forget_parents() -> None:
    for stream in _streams:
        stream._forget_the_parent()


@atexit.register
def _drop_queued_work() -> None:
    """Stop the busy streams, as no kernel may still be running when the interpreter frees its arrays."""
    if busy := [stream for stream in _streams if not stream.query()]:
        pool.retire_threads({stream._worker for stream in busy})


os.register_at_fork(after_in_child=_forget_parents)
