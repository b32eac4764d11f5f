"""Stands in for the graph calls of `torch.npu`.

An `NPUGraph` is a list of steps: Octavo graphs, and the event operations between them. Each task group is an Octavo
graph of its own, so that it can be updated alone.

Outside a capture, calls run at once whichever stream is current, since a torch program would not wait for them.
On a GPU, every stream stands for torch's current CUDA stream.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import octavo
from octavo.execution.dispatch import eagerly


class Stream:
    """Stands in for `torch.npu.Stream`. All streams run in one order, so none ever has to wait for another."""

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self._update: ExitStack | None = None  # holds `Graph.update()` open from an update's begin to its end

    def synchronize(self) -> None:
        synchronize()

    def wait_stream(self, stream: "Stream") -> None:
        pass


class NPUGraph:
    def __init__(self) -> None:
        self._steps: list[Callable[[], None]] | None = None

    def replay(self) -> None:
        """Run the captured steps in order. On the CPU, the outputs are ready when this returns."""
        if self._steps is None:
            raise ValueError("this NPUGraph has not been captured")
        with eagerly():
            for step in self._steps:
                step()


class _Capture:
    """The state of an open `with graph(...)` block."""

    def __init__(self) -> None:
        self.steps: list[Callable[[], None]] = []
        self.recording = ExitStack()  # holds the current Octavo graph's `with` block open
        self.in_group = False

    def start_graph(self) -> None:
        """Finish the Octavo graph that is being recorded, and record the following ops in a new one."""
        self.recording.close()
        self.graph = self.recording.enter_context(octavo.Graph())
        self.steps.append(self.graph.replay)

    def add(self, step: Callable[[], None]) -> None:
        """Append an event operation, which goes between two Octavo graphs."""
        if self.in_group:
            raise ValueError("an event cannot be captured inside a task group")
        self.steps.append(step)
        self.start_graph()


_DEFAULT_STREAM = Stream()
_current_stream = ContextVar("current_stream", default=_DEFAULT_STREAM)
_capture: ContextVar[_Capture | None] = ContextVar("capture", default=None)


def current_stream(device: Any = None) -> Stream:
    return _current_stream.get()


def synchronize(device: Any = None) -> None:
    """Wait for the GPU, if torch is using one. Calls on the CPU have already finished."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    token = _current_stream.set(stream or current_stream())
    try:
        yield
    finally:
        _current_stream.reset(token)


@contextmanager
def graph(npu_graph: NPUGraph, pool: Any = None, stream: Stream | None = None) -> Iterator[None]:
    """Capture the block's Octavo calls in `npu_graph`. Torch's own ops run at once, and are not replayed."""
    capture = _Capture()
    token = _capture.set(capture)
    try:
        with capture.recording:
            capture.start_graph()
            yield
    finally:
        _capture.reset(token)
    if capture.in_group:
        raise ValueError("graph_task_group_begin has no graph_task_group_end")
    npu_graph._steps = capture.steps


def _cross_group_boundary(name: str, *, entering: bool) -> octavo.Graph:
    """Enter or leave a task group, and return the Octavo graph that ends here. `name` is the calling function's."""
    capture = _capture.get()
    if not capture or capture.in_group == entering:
        raise ValueError(f"{name} must be inside `with graph(...)`, and task groups must begin and end in turn")
    finished = capture.graph
    capture.in_group = entering
    capture.start_graph()
    return finished


def graph_task_group_begin(stream: Stream) -> None:
    _cross_group_boundary("graph_task_group_begin", entering=True)


def graph_task_group_end(stream: Stream) -> octavo.Graph:
    """End the task group, and return its handle for `graph_task_update_begin`."""
    return _cross_group_boundary("graph_task_group_end", entering=False)


def graph_task_update_begin(stream: Stream, handle: octavo.Graph) -> None:
    """Begin an update: the calls made until `graph_task_update_end` replace those of the group `handle`."""
    if not isinstance(handle, octavo.Graph):
        raise TypeError(f"handle must be the result of graph_task_group_end, not {type(handle).__name__}")
    update = ExitStack()
    update.enter_context(handle.update())
    stream._update = update


def graph_task_update_end(stream: Stream) -> None:
    update = stream._update
    stream._update = None
    if not update:
        raise ValueError("graph_task_update_end has no graph_task_update_begin on this stream")
    update.close()


class ExternalEvent:
    """An event that is recorded from outside a graph. A replay blocks at a captured `wait` until then."""

    def __init__(self) -> None:
        self._event = octavo.Event()

    def wait(self, stream: Stream | None = None) -> None:
        _now_or_at_replay(self._wait)

    def reset(self, stream: Stream | None = None) -> None:
        _now_or_at_replay(self._event.reset)

    def record(self, stream: Stream | None = None) -> None:
        _now_or_at_replay(self._event.record)

    def _wait(self) -> None:
        # Octavo's own threads never record an event, so a program with one thread of its own would wait for ever.
        user_threads = [thread for thread in threading.enumerate() if thread.name != "octavo"]
        if len(user_threads) == 1 and not self._event.query():
            raise octavo.OctavoError("no other thread could record this event; update and record before replay()")
        self._event.synchronize()


def _now_or_at_replay(step: Callable[[], None]) -> None:
    """Add `step` to the open capture, or run it now if there is none."""
    if capture := _capture.get():
        capture.add(step)
    else:
        with eagerly():
            step()
