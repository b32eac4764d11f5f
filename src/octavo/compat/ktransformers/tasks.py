"""Tasks, and the queue that runs them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import octavo
from octavo.arguments import whole_number
from octavo.devices import INTERPRETER, host_device
from octavo.gpu.host_calls import call_in_stream
from octavo.tracing import methods_untraced


@dataclass(frozen=True)
class Task:
    """Its arguments have been checked. It reads their memory each time that it runs."""

    run: Callable[[], object]


def _checked(task: Task) -> Task:
    if not isinstance(task, Task):
        raise TypeError(f"task must come from a method such as KVCache.attn, not be a {type(task).__name__}")
    return task


def _in_cuda_stream(stream: Any, function: Callable[[], None]) -> None:
    handle = whole_number(getattr(stream, "cuda_stream", stream), "stream", 0)
    if host_device() == INTERPRETER:  # whose work has always finished
        function()
    else:
        call_in_stream(handle, function)


@methods_untraced
class CPUInfer:
    """Runs tasks one at a time, in order. Octavo sizes its own thread pool, so `threads` is only checked."""

    def __init__(self, threads: int) -> None:
        whole_number(threads, "threads", 1)
        self._stream = octavo.Stream()
        self.backend_ = self  # for a MOEConfig's `pool`

    def submit(self, task: Task) -> None:
        self._stream.call(_checked(task).run)

    def sync(self, allow_n_pending: int = 0) -> None:
        if allow_n_pending == 0:
            self._stream.help_out()
        self._stream.synchronize(allow_n_pending)

    def submit_with_cuda_stream(self, stream: Any, task: Task) -> None:
        """Queue the task when a CUDA stream, or the stream with this handle, gets here."""
        _in_cuda_stream(stream, partial(self.submit, _checked(task)))

    def sync_with_cuda_stream(self, stream: Any, allow_n_pending: int = 0) -> None:
        """Stall the CUDA stream here, and not the caller. Raises the error of a task that has failed already."""
        _in_cuda_stream(stream, partial(self._stream.wait, whole_number(allow_n_pending, "allow_n_pending", 0)))
        self._stream.synchronize(sys.maxsize)
