"""Launches: what an op hands to the runtime.

A launch is one kernel, its packed arguments and a count of work items. The thread pool calls the kernel once for each
item, in any order and on any thread, and finishes one launch before it starts the next.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from octavo.cpu.simd import Bytes, Record

SCRATCH_BYTES = 4 << 20  # each thread's private memory, whose contents are arbitrary at the start of a work item
# In multiply-adds, or their equivalent in time. Less work than this is finished before another thread could help.
WORK_PER_THREAD = 200_000

Explain = Callable[[int], Exception | None]  # turns a check's status into the error to raise, or into None to go on


class Extent(Record):
    """The size of a launch, as a planning kernel writes it for `planned_launch`."""

    items: int
    threads: int  # how many are worth waking


class Header(Record):
    """The start of a launch's native form. The kernel's arguments follow it."""

    function: Bytes
    argument_bytes: int
    items: int
    threads: int
    planned: Bytes  # an Extent that overrides `items` and `threads`; or null


class Launch(NamedTuple):
    """A launch that is ready to run. `launch`, `planned_launch` and `check_launch` make them."""

    code: bytes  # a packed Header, and then the kernel's packed arguments
    arrays: Any  # whatever owns the memory that the arguments point to, which the launch keeps alive
    explain: Explain | None  # None unless the launch is a check
    scratch: int = 0  # a work item touches none of its thread's scratch beyond this many bytes


def threads_for(work: int) -> int:
    """How many threads are worth waking for `work` multiply-adds. The pool may have fewer."""
    return 1 + work // WORK_PER_THREAD


def _too_much_scratch(size: int) -> AssertionError:
    """Ops limit their arguments' sizes so that the scratch suffices, so this error is always a bug in Octavo."""
    return AssertionError(f"a launch needs {size:,} bytes of scratch, but a thread has {SCRATCH_BYTES:,}")


def launch(function: int, arguments: bytes, arrays: Any, items: int, threads: int, *, scratch: int) -> Launch:
    """Make a launch whose count of work items follows from shapes.

    `function` is a `Kernel`'s address and `arguments` is its packed record. `threads` is how many are worth waking.
    `scratch` is the most bytes of a thread's scratch that a work item may touch.
    """
    if scratch > SCRATCH_BYTES:
        raise _too_much_scratch(scratch)
    header = Header.pack(function=function, argument_bytes=len(arguments), items=items, threads=threads, planned=0)
    return Launch(header + arguments, arrays, None, scratch)


def planned_launch(function: int, arguments: bytes, arrays: Any, extent: int, *, scratch: int) -> Launch:
    """Make a launch whose size depends on values. An earlier launch writes an `Extent` at the address `extent`."""
    if scratch > SCRATCH_BYTES:
        raise _too_much_scratch(scratch)
    header = Header.pack(function=function, argument_bytes=len(arguments), items=0, threads=0, planned=extent)
    return Launch(header + arguments, arrays, None, scratch)


def check_launch(function: int, arguments: bytes, arrays: Any, explain: Explain, *, scratch: int = 0) -> Launch:
    """Make a launch of one work item that checks values, such as a page table's, on the calling thread.

    If the kernel returns a status other than 0, the later launches are skipped and `explain(status)` is raised.
    """
    if scratch > SCRATCH_BYTES:
        raise _too_much_scratch(scratch)
    header = Header.pack(function=function, argument_bytes=len(arguments), items=1, threads=1, planned=0)
    return Launch(header + arguments, arrays, explain, scratch)
