"""Calling Python functions in the order of a CUDA stream, through `cuLaunchHostFunc`."""

import atexit
import ctypes
import itertools
from collections.abc import Callable
from functools import cache
from typing import Any

from octavo.errors import OctavoError

# CUDA passes a number to the callback, which looks the function up in one of these tables.
_numbers = itertools.count(1)
_waiting: dict[int, Callable[[], None]] = {}
_captured: dict[int, Callable[[], None]] = {}  # kept for good, as nothing says when a CUDA graph has gone


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _call(number: int) -> None:
    function = _captured[number] if number in _captured else _waiting.pop(number)
    function()


@cache
def _driver() -> Any:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise OctavoError(f"a CUDA stream needs NVIDIA's driver: {error}") from error
    atexit.register(driver.cuCtxSynchronize)  # no call may arrive once the interpreter has begun to shut down
    return driver


def _check(status: int, stream: int) -> None:
    if status:
        raise OctavoError(f"CUDA refused a host function on stream {stream:#x}, with error {status}")


def call_in_stream(stream: int, function: Callable[[], None]) -> None:
    """Run `function` on CUDA's own thread when the stream gets here, and hold the stream until it returns.

    The function may not use CUDA. If the stream is being captured into a graph, the function runs at each replay.
    """
    number = next(_numbers)
    capturing = ctypes.c_int()
    handle = ctypes.c_void_p(stream)
    _check(_driver().cuStreamIsCapturing(handle, ctypes.byref(capturing)), stream)
    if capturing.value:
        _captured[number] = function
    else:
        _waiting[number] = function
    _check(_driver().cuLaunchHostFunc(handle, _call, ctypes.c_void_p(number)), stream)
