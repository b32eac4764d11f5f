"""Graphs: ops that are captured once and replayed with no Python between them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import NamedTuple, Self

from octavo.borrowed import BorrowedTensors
from octavo.cpu.runtime import pool
from octavo.cpu.runtime.lock import LOCK
from octavo.execution import dispatch
from octavo.execution.dispatch import REPLAY, Recording
from octavo.execution.op import Op, join
from octavo.tracing import methods_untraced


class _Captured(NamedTuple):
    names: list[str]
    whole: Op
    program: pool.Program
    tensors: BorrowedTensors


class _Capture(ExitStack):
    """Records ops from when it is made until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        dispatch.refuse_in_capture("another capture")
        self.recording = Recording()
        self.tensors = self.enter_context(BorrowedTensors())
        dispatch.enter(self.recording)
        self.callback(dispatch.leave)


def _join(capture: _Capture) -> _Captured:
    ops = capture.recording.ops
    whole = join(REPLAY, ops)
    if whole.on_device:
        from octavo.gpu.launch import DeviceGraph

        whole = whole._replace(graph=DeviceGraph(whole.on_device))
    return _Captured([op.name for op in ops], whole, pool.Program(whole.launches), capture.tensors)


@methods_untraced
class Graph:
    """Inside `with Graph() as graph:`, Octavo's ops are recorded and not run. They need `out=`."""

    def __init__(self) -> None:
        self._captured: _Captured | None = None

    def __enter__(self) -> Self:
        if self._captured:
            raise ValueError("this Graph has been captured; use `with graph.update():` or a new Graph")
        self._capture = _Capture()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._capture.close()
        if not error_type:
            self._captured = _join(self._capture)
        del self._capture

    @contextmanager
    def update(self) -> Iterator[None]:
        """Make the same calls again, with other arguments. If that fails, the graph stays as it was."""
        names = self._require_capture().names
        with _Capture() as capture:
            yield
        updated = _join(capture)
        for number, (old, new) in enumerate(zip_longest(names, updated.names, fillvalue="nothing"), 1):
            if old != new:
                raise ValueError(f"an update must repeat the captured calls, but call {number} was {old} and is {new}")
        self._captured = updated

    def replay(self) -> None:
        """Run the calls on their arrays as they are now. A failed check stops the replay before its op writes."""
        _, whole, program, tensors = self._require_capture()
        tensors.check()
        if current := dispatch.destination():
            current.accept(whole)
            return
        for backlog in whole.backlogs:
            backlog.wait()
        with LOCK:  # so that no other thread changes a step meanwhile
            whole.run(program)

    def _require_capture(self) -> _Captured:
        if not self._captured:
            raise ValueError("this Graph has not been captured; make its calls inside `with graph:` first")
        return self._captured
