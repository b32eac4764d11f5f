"""Holding signals back.

Python runs a signal's handler between any two bytecodes of the main thread. One that raises, as Ctrl-C's does and as
a timeout's may, would leave counts of pages half changed or a module half imported.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these calls in enums, which takes 20 times as long
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from types import FrameType
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())

Handler = Callable[[int, FrameType | None], Any]


class _Deferral:
    """Inside `with deferred:`, handlers wait for the block's end or for `check`. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_firm = False
        self._handlers: dict[int, _HeldHandler] = {}  # that stand in for the program's own
        self._pending: dict[int, Handler] = {}

    def __enter__(self) -> None:
        if not _is_main_thread():
            return
        if not self._depth:
            self._replace_handlers()
        self._depth += 1  # last, since a handler may raise until now

    def __exit__(self, *_: object) -> None:
        if _is_main_thread() and self._depth:
            self._depth -= 1
            if not self._depth:
                try:
                    self._restore_handlers()
                finally:
                    self.check()

    @contextmanager
    def firmly(self) -> Iterator[None]:
        """Hold back a second Ctrl-C too. It is for an import, which cannot be done again once it has been cut short."""
        if not _is_main_thread():
            yield
            return
        with self:
            was_firm, self._is_firm = self._is_firm, True
            try:
                yield
            finally:
                self._is_firm = was_firm

    def check(self) -> None:
        """Run the handlers that are waiting. It is for a place in long work where an exception is safe."""
        if self._pending and _is_main_thread():
            number = next(iter(self._pending))
            try:
                self._pending.pop(number)(number, sys._getframe(1))
            finally:
                self.check()

    def receive(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        is_insistent = number == _signal.SIGINT and number in self._pending and not self._is_firm
        if self._depth and not is_insistent:
            self._pending[number] = handler
        else:
            self._pending.pop(number, None)
            handler(number, frame)

    def forget_the_parent(self) -> None:
        self._depth, self._is_firm = 0, False
        self._pending.clear()
        self._restore_handlers()

    def _replace_handlers(self) -> None:
        for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
            handler = _signal.getsignal(number)
            held = handler if isinstance(handler, _HeldHandler) else _HeldHandler(handler)
            self._handlers[number] = held
            _signal.signal(number, held)

    def _restore_handlers(self) -> None:
        while self._handlers:
            number, held = self._handlers.popitem()
            if _signal.getsignal(number) is held:  # unless the program has set another meanwhile
                _signal.signal(number, held.original)


class _HeldHandler:
    """Outside a block it calls the original at once, so it does no harm if an exception leaves it in place."""

    def __init__(self, original: Handler) -> None:
        self.original = original

    def __call__(self, number: int, frame: FrameType | None) -> None:
        deferred.receive(self.original, number, frame)


def import_whole(name: str) -> Any:
    """Import a module that is too slow to import at the start, with signals held back until it is done."""
    with deferred.firmly():
        return importlib.import_module(name)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


deferred = _Deferral()
os.register_at_fork(after_in_child=deferred.forget_the_parent)
