"""Launches: what an op hands to the runtime."""

from collections.abc import Callable
from typing import Any, NamedTuple

from octavo.cpu.simd import Bytes, Record

SCRATCH_BYTES = 4 << 20  # of each thread
WORK_PER_THREAD = 200_000  # multiply-adds, or their like in time; less is done before another thread could help


class Extent(Record):
    items: int
    threads: int  # how many are worth waking


class Header(Record):
    """The start of a launch's native form. The kernel's arguments follow it."""

    function: Bytes
    argument_bytes: int
    items: int
    threads: int
    planned: Bytes  # an Extent, written by an earlier launch, that overrides the two above; or null


class Launch(NamedTuple):
    """A native function, its arguments and a count of work items."""

    code: bytes
    arrays: Any  # whatever owns the memory that the arguments point to
    explain: (
        Callable[[int], Exception | None] | None
    )  # for a check: the error that a status stands for; or None to go on


def threads_for(work: int) -> int:
    return 1 + work // WORK_PER_THREAD


def _check_scratch(size: int) -> None:
    if size > SCRATCH_BYTES:
        raise AssertionError(f"a launch needs {size:,} bytes of scratch, but a thread has {SCRATCH_BYTES:,}")


def launch(function: int, arguments: bytes, arrays: Any, items: int, threads: int, *, scratch: int = 0) -> Launch:
    """Work whose extent follows from shapes. `scratch` is the most bytes of a thread's scratch that an item uses."""
    _check_scratch(scratch)
    return Launch(Header.pack(function, len(arguments), items, threads, 0) + arguments, arrays, None)


def planned_launch(function: int, arguments: bytes, arrays: Any, extent: int, *, scratch: int = 0) -> Launch:
    """Work whose extent an earlier launch writes at the address `extent`."""
    _check_scratch(scratch)
    return Launch(Header.pack(function, len(arguments), 0, 0, extent) + arguments, arrays, None)


def check_launch(function: int, arguments: bytes, arrays: Any, explain: Callable[[int], Exception | None]) -> Launch:
    """One item that looks at values. A status other than 0 stops the list, and raises `explain(status)`."""
    return Launch(Header.pack(function, len(arguments), 1, 1, 0) + arguments, arrays, explain)
