"""Tasks, and the queue that runs them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from octavo.arguments import whole_number
from octavo.devices import INTERPRETER, host_device
from octavo.execution.stream import Stream
from octavo.gpu.host_calls import call_in_stream
from octavo.interrupts import deferred
from octavo.tracing import methods_untraced


@dataclass(frozen=True)
class Task:
    """Work for `CPUInfer`. Its arguments have been checked, and it reads their memory afresh each time that it runs."""

    run: Callable[[], object]


class _TaskStream(Stream):
    """A stream whose caller can run the last task itself. KTransformers usually submits one task and then waits."""

    def help_out(self) -> None:
        """If one task is left and has not begun, run it on this thread.

        That saves waking the stream's thread to run it, and then this thread once it has run.
        """
        with deferred:
            with self._lock:
                if len(self._tasks) != 1 or not self._next_may_start():
                    return
                tasks = [self._tasks.pop()]
            self._perform(tasks)


def _checked(task: Task) -> Task:
    if not isinstance(task, Task):
        raise TypeError(f"task must come from a method such as KVCache.attn, not be a {type(task).__name__}")
    return task


def _in_cuda_stream(stream: Any, function: Callable[[], None]) -> None:
    handle = whole_number(getattr(stream, "cuda_stream", stream), "stream", 0)
    if host_device() == INTERPRETER:  # the interpreter has no streams: its earlier work has always finished
        function()
    else:
        call_in_stream(handle, function)


@methods_untraced
class CPUInfer:
    """Runs tasks one at a time, in order. Octavo sizes its own thread pool, so `threads` is only checked."""

    def __init__(self, threads: int) -> None:
        whole_number(threads, "threads", 1)
        self._stream = _TaskStream()
        self.backend_ = self  # kt-kernel's callers pass this attribute on as a MOEConfig's `pool`

    def submit(self, task: Task) -> None:
        self._stream.call(_checked(task).run)

    def sync(self, allow_n_pending: int = 0) -> None:
        """Wait until at most `allow_n_pending` tasks are left, then raise the first error of any task."""
        if allow_n_pending == 0:
            self._stream.help_out()
        self._stream.synchronize(allow_n_pending)

    def submit_with_cuda_stream(self, stream: Any, task: Task) -> None:
        """Queue the task once a CUDA stream has finished its work so far. `stream` is torch's, or a handle."""
        _in_cuda_stream(stream, partial(self.submit, _checked(task)))

    def sync_with_cuda_stream(self, stream: Any, allow_n_pending: int = 0) -> None:
        """Make the CUDA stream wait for the tasks, without blocking the caller. Raises any error that has occurred."""
        _in_cuda_stream(stream, partial(self._stream.wait, whole_number(allow_n_pending, "allow_n_pending", 0)))
        self._stream.synchronize(sys.maxsize)  # waits for nothing, and only raises
