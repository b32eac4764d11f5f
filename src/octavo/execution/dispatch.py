"""Sends an op's launches to the thread pool at once, or to the stream or graph whose `with` block is open.

This module is the package's interface for ops and adapters, so it also exports what they need from the others.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from octavo.arrays import INDEX_DTYPES, Array, as_operand, integers_from, off_host
from octavo.cpu.runtime.launch import Launch
from octavo.cpu.runtime.pool import run
from octavo.devices import CPU
from octavo.execution.backlog import Backlog
from octavo.execution.destinations import (
    Recording,
    capturing,
    destination,
    eagerly,
    enter,
    leave,
    queuing,
    refuse_in_capture,
)
from octavo.execution.op import Op, join

if TYPE_CHECKING:  # `octavo.gpu.launch` imports torch and Triton
    from octavo.gpu.launch import DeviceLaunch

__all__ = [
    "Backlog",
    "Recording",
    "capturing",
    "destination",
    "eagerly",
    "enter",
    "indices",
    "leave",
    "queuing",
    "refuse_in_capture",
    "submit",
    "submit_to_device",
    "together",
]

# A range or a broadcast array takes no memory, so only this limit bounds how long it can keep a kernel busy.
_MOST_INDICES = 1 << 30


def submit(name: str, launches: Sequence[Launch], backlogs: Sequence[Backlog] = (), allocated: bool = False) -> None:
    """Run, queue or record an op for the CPU.

    `backlogs` are those of the caches that the op uses. `allocated` says that the op has made its own output. A capture
    refuses such an op, as each replay would overwrite an array that the caller takes for its own.
    """
    if destination() is None:
        run(launches)  # the commonest case builds no `Op`, as a small call is nearly all Python
    else:
        _send(Op(name, launches, backlogs), allocated)


def submit_to_device(
    name: str,
    launch: "DeviceLaunch | None",
    checks: Sequence[Launch] = (),
    backlogs: Sequence[Backlog] = (),
    allocated: bool = False,
) -> None:
    """Like `submit`, for a GPU. `launch` runs if `checks` pass on the CPU, and is None if there is nothing to do."""
    if launch is None:
        op = Op(name, checks, backlogs)
    else:
        op = Op(name, checks, backlogs, device_launches=[launch], checks_before=[len(checks)])
    _send(op, allocated)


def _send(op: Op, allocated: bool) -> None:
    current = destination()
    if current is None:
        op.run()
    elif allocated and current.records:
        raise ValueError(f"{op.name} needs out= while a Graph is being captured")
    else:
        current.accept(op)


@contextmanager
def together(name: str, allocated: bool = False) -> Iterator[None]:
    """Submit the block's ops as one, so that none runs until all their arguments have been checked.

    The ops are recorded as in a graph, so each needs `out=`.
    """
    recording = Recording()
    enter(recording)
    try:
        yield
    finally:
        leave()
    _send(join(name, recording.ops), allocated)


def _check_count(count: int, name: str) -> None:
    if count > _MOST_INDICES:
        raise ValueError(f"{name} has {count:,} numbers, but may have at most {_MOST_INDICES:,}")


def indices(values: Array | Sequence, name: str, *axes: str, device: str = CPU) -> Any:
    """Take in an argument of whole numbers, such as lengths, a page table, slots or positions.

    It may be on the CPU or on the call's `device`. `axes`, if given, names each axis that it must have.
    A stream gets a copy, so that the caller may change the numbers at once. A graph reads them in place on each replay.
    """
    if isinstance(values, list | tuple | range):
        _check_count(len(values), name)
        if capturing():
            raise TypeError(f"{name} must be an array while a Graph is being captured, as replay reads it in place")
        array = integers_from(values, name)
    else:
        array = as_operand(values, name, device if off_host(values) else CPU, INDEX_DTYPES)
        _check_count(array.size, name)
        if queuing():
            array = array.copy()
    if axes and array.ndim != len(axes):
        raise ValueError(f"{name} has shape {array.shape}, but must be [{', '.join(axes)}]")
    return array
