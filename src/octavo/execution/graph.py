"""`Graph`: ops that are captured once, and replayed in one native call with no Python between them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import NamedTuple, Self

from octavo.borrowed import BorrowedTensors
from octavo.cpu.runtime import pool
from octavo.cpu.runtime.lock import LOCK
from octavo.execution.destinations import Recording, destination, enter, leave, refuse_in_capture
from octavo.execution.op import REPLAY, Op, join
from octavo.tracing import methods_untraced


class _Captured(NamedTuple):
    """Everything that a replay needs."""

    names: list[str]  # of the captured ops, which an update must repeat
    op: Op  # all of them, joined
    program: pool.Program  # that op's launches for the CPU
    tensors: BorrowedTensors  # the torch tensors whose addresses the launches hold


class _Capture(ExitStack):
    """Records the caller's ops, from when it is made until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        refuse_in_capture("another capture")
        self.recording = Recording()
        self.tensors = self.enter_context(BorrowedTensors())
        enter(self.recording)
        self.callback(leave)


def _finish(capture: _Capture) -> _Captured:
    """Join the recorded ops, and capture any work for a GPU in a CUDA graph."""
    ops = capture.recording.ops
    joined = join(REPLAY, ops)
    if joined.device_launches:
        from octavo.gpu.launch import DeviceGraph

        joined = joined._replace(device_graph=DeviceGraph(joined.device_launches))
    return _Captured([op.name for op in ops], joined, pool.Program(joined.launches), capture.tensors)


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
            self._captured = _finish(self._capture)
        del self._capture

    @contextmanager
    def update(self) -> Iterator[None]:
        """Make the same calls again, with other arguments. If that fails, the graph stays as it was."""
        names = self._require_capture().names
        with _Capture() as capture:
            yield
        updated = _finish(capture)
        for number, (old, new) in enumerate(zip_longest(names, updated.names, fillvalue="nothing"), 1):
            if old != new:
                raise ValueError(f"an update must repeat the captured calls, but call {number} was {old} and is {new}")
        self._captured = updated

    def replay(self) -> None:
        """Run the calls on their arrays as they are now. A failed check stops the replay before its op writes."""
        captured = self._require_capture()
        captured.tensors.check()
        if current := destination():
            current.accept(captured.op)
            return
        for backlog in captured.op.backlogs:
            backlog.wait()
        with LOCK:  # so that no other thread changes a step meanwhile
            captured.op.run(captured.program)

    def _require_capture(self) -> _Captured:
        if not self._captured:
            raise ValueError("this Graph has not been captured; make its calls inside `with graph:` first")
        return self._captured
