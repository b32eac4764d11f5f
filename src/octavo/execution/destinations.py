"""Tracks which `with stream:` or `with graph:` block is open, for each thread and asyncio task."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from octavo.execution.op import Op


class Destination:
    """Something that takes ops in place of running them: a `Stream`, or the `Recording` behind a `Graph`."""

    records = False  # whether ops are kept for replay, and not queued to run once

    def accept(self, op: Op) -> None:
        raise NotImplementedError


class Recording(Destination):
    """Collects ops in a list, and runs none of them."""

    records = True

    def __init__(self) -> None:
        self.ops: list[Op] = []

    def accept(self, op: Op) -> None:
        self.ops.append(op)


def _caller() -> object:
    """Identify the asyncio task that is running or, outside a task, the thread."""
    asyncio: Any = sys.modules.get("asyncio")
    # Outside a loop `_get_running_loop` returns None, whereas the public `get_running_loop` raises.
    loop = asyncio._get_running_loop() if hasattr(asyncio, "current_task") else None
    task = asyncio.current_task(loop) if loop else None
    return task or threading.get_ident()


class _Block:
    """An open `with` block.

    New tasks and `to_thread` calls inherit context variables, but must not inherit the block, so it notes its owner.
    """

    def __init__(self, destination: Destination | None, outer: "_Block | None") -> None:
        self.destination = destination
        self.outer = outer
        self.owner = None if destination is None else _caller()


_innermost: ContextVar[_Block | None] = ContextVar("innermost_block", default=None)


def destination() -> Destination | None:
    """Where the caller's ops go, or None if they run at once."""
    block = _innermost.get()
    if block is None or block.destination is None or block.owner != _caller():
        return None
    return block.destination


def capturing() -> bool:
    """Whether the caller's ops are being recorded."""
    current = destination()
    return current is not None and current.records


def queuing() -> bool:
    """Whether the caller's ops are being queued on a stream."""
    current = destination()
    return current is not None and not current.records


def refuse_in_capture(what: str) -> None:
    """Raise if a graph is being captured. This guards calls that a replay could not repeat."""
    if capturing():
        raise ValueError(f"{what} cannot be used while a Graph is being captured")


def enter(new: Destination | None) -> None:
    """Open a block, whose ops go to `new`, or run at once if that is None."""
    _innermost.set(_Block(new, _innermost.get()))


def leave() -> None:
    """Close the innermost block."""
    if block := _innermost.get():
        # Copies of this context may outlive the block, and must see that it has closed.
        block.destination = None
        block.owner = None
        _innermost.set(block.outer)


@contextmanager
def eagerly() -> Iterator[None]:
    """Run the block's ops at once, even inside a stream or a capture. This is for code that reads their results."""
    enter(None)
    try:
        yield
    finally:
        leave()
