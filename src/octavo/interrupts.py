"""Holding Ctrl-C back. Python raises it between any two steps, which would leave counts of pages half changed."""

import os
import signal
import threading
from typing import Any


class _Deferral:
    """Inside `with deferred:`, Ctrl-C waits for the block's end or for `check`. A second one does not wait.

    A handler of the program's own is left alone.
    """

    def __init__(self) -> None:
        self._depth, self._is_handling, self._is_pending = 0, False, False

    def __enter__(self) -> None:
        if _is_main_thread():
            if not self._depth and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, self._note)
                self._is_handling = True
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        if _is_main_thread() and self._depth:
            self._depth -= 1
            if not self._depth:
                self._stop_handling()
                self.check()

    def check(self) -> None:
        """For a place in long work where an exception is safe."""
        if self._is_pending and _is_main_thread():
            self._is_pending = False
            raise KeyboardInterrupt

    def forget_the_parent(self) -> None:
        self._depth, self._is_pending = 0, False
        self._stop_handling()

    def _note(self, *_: Any) -> None:
        self.check()
        self._is_pending = True

    def _stop_handling(self) -> None:
        if self._is_handling:
            self._is_handling = False
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


deferred = _Deferral()
os.register_at_fork(after_in_child=deferred.forget_the_parent)
