"""Where an op's launches go: to the pool at once, or to the stream or graph whose `with` block is open."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from octavo.arrays import INDEX_DTYPES, Array, as_operand, integers_from, off_host
from octavo.cpu.runtime.launch import Launch
from octavo.cpu.runtime.pool import run
from octavo.devices import CPU
from octavo.execution.op import Op, join

if TYPE_CHECKING:
    from octavo.gpu.launch import DeviceLaunch


class Backlog:
    """The work that streams still have to do on one cache, which has to finish before its pages change hands."""

    def __init__(self) -> None:
        self._waits: dict[Destination, Callable[[], None]] = {}
        self.follows_steps = False  # whether any of it reads a step as it is then, rather than as it was

    def add(self, stream: "Destination", wait: Callable[[], None], follows_steps: bool) -> None:
        self._waits[stream] = wait
        self.follows_steps |= follows_steps

    def wait(self) -> None:
        """Never call this with the state lock held: a stream's task may need it."""
        for stream, wait in self._waits.copy().items():
            wait()
            if self._waits.get(stream) is wait:
                self._waits.pop(stream, None)
        self.follows_steps &= bool(self._waits)

    def wait_if_eager(self) -> None:
        if self._waits and destination() is None:
            self.wait()


_MOST_INDICES = 1 << 30
REPLAY = "replay"  # the name of a whole graph as an op


class Destination:
    """The base of Stream and Graph."""

    records = False

    def accept(self, op: Op) -> None:
        raise NotImplementedError


class Recording(Destination):
    records = True

    def __init__(self) -> None:
        self.ops: list[Op] = []

    def accept(self, op: Op) -> None:
        self.ops.append(op)


def _caller() -> object:
    """The asyncio task that is running, or else the thread."""
    asyncio: Any = sys.modules.get("asyncio")
    loop = asyncio._get_running_loop() if hasattr(asyncio, "current_task") else None  # None, where the other raises
    return (loop and asyncio.current_task(loop)) or threading.get_ident()


class _Block:
    """An open `with` block. New tasks and `to_thread` calls inherit context variables, so it knows whose it is."""

    def __init__(self, destination: Destination | None, outer: "_Block | None") -> None:
        self.destination, self.outer = destination, outer
        self.owner = destination and _caller()


_innermost: ContextVar[_Block | None] = ContextVar("innermost_block", default=None)


def destination() -> Destination | None:
    block = _innermost.get()
    if block is None or block.destination is None or block.owner != _caller():
        return None
    return block.destination


def capturing() -> bool:
    current = destination()
    return current is not None and current.records


def queuing() -> bool:
    current = destination()
    return current is not None and not current.records


def refuse_in_capture(what: str) -> None:
    if capturing():
        raise ValueError(f"{what} cannot be used while a Graph is being captured")


def enter(new: Destination | None) -> None:
    _innermost.set(_Block(new, _innermost.get()))


def leave() -> None:
    if block := _innermost.get():
        block.destination = block.owner = None  # for the copies of this context that outlive the block
        _innermost.set(block.outer)


@contextmanager
def eagerly() -> Iterator[None]:
    """Run ops at once, for code that reads their results."""
    enter(None)
    try:
        yield
    finally:
        leave()


def submit(name: str, launches: Sequence[Launch], backlogs: Sequence[Backlog] = (), allocated: bool = False) -> None:
    """`allocated` means that the op has made its own output, which a replay would overwrite unasked."""
    if destination() is None:
        run(launches)
    else:
        _send(Op(name, launches, backlogs), allocated)


def submit_to_device(
    name: str,
    launch: "DeviceLaunch | None",
    checks: Sequence[Launch] = (),
    backlogs: Sequence[Backlog] = (),
    allocated: bool = False,
) -> None:
    """`launch` runs if the checks pass on the CPU. It is None if there is nothing to compute."""
    _send(Op(name, checks, backlogs, [launch], [len(checks)]) if launch else Op(name, checks, backlogs), allocated)


def _send(op: Op, allocated: bool = False) -> None:
    current = destination()
    if current is None:
        op.run()
    elif allocated and current.records:
        raise ValueError(f"{op.name} needs out= while a Graph is being captured")
    else:
        current.accept(op)


@contextmanager
def together(name: str, allocated: bool = False) -> Iterator[None]:
    """Make the block's ops one, so that none runs until all their arguments have been checked. They need `out=`."""
    enter(recording := Recording())
    try:
        yield
    finally:
        leave()
    _send(join(name, recording.ops), allocated)


def _check_count(count: int, name: str) -> None:
    """A range or a broadcast array takes no memory, however long it would keep a kernel busy."""
    if count > _MOST_INDICES:
        raise ValueError(f"{name} has {count:,} numbers, but may have at most {_MOST_INDICES:,}")


def indices(values: Array | Sequence, name: str, *axes: str, device: str = CPU) -> Any:
    """Lengths, tables, slots or positions with these axes, on the CPU or on the call's `device`.

    A stream gets a copy; a graph reads them in place.
    """
    if isinstance(values, list | tuple | range):
        _check_count(len(values), name)
        if capturing():
            raise TypeError(f"{name} must be an array while a Graph is being captured, as replay reads it in place")
        array = integers_from(values, name)
    else:
        array = as_operand(values, name, device if off_host(values) else CPU, INDEX_DTYPES)
        _check_count(array.size, name)
        array = array.copy() if queuing() else array
    if axes and array.ndim != len(axes):
        raise ValueError(f"{name} has shape {array.shape}, but must be [{', '.join(axes)}]")
    return array
