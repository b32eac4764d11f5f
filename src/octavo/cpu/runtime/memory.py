"""Aligned memory on huge pages, committed as it is touched."""

import ctypes
import math
import mmap
import sys
from contextlib import suppress

import numpy as np

from octavo.cpu.runtime.lock import LOCK

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
_ARENA_BYTES = 8 * HUGE_PAGE
# Without it Linux refuses a reservation larger than its memory. Python names the flag from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

_DATA_OFFSET = object.__basicsize__
_word_at = ctypes.c_int64.from_address


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data`, read from the field that NumPy's C interface fixes: several times quicker."""
    return _word_at(id(array) + _DATA_OFFSET).value


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def reserve(size: int, huge_pages: bool = True) -> np.ndarray:
    """`size` zero bytes, which take no memory until they are written."""
    try:
        mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot reserve {size:,} bytes of address space") from error
    memory = np.frombuffer(mapping, np.uint8)
    start = -address_of(memory) % HUGE_PAGE
    if size >= HUGE_PAGE and sys.platform == "linux":
        with suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE, start, size - size % HUGE_PAGE)
    return memory[start : start + size]


def reserve_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros, on memory from `reserve`."""
    return reserve(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = reserve_array(array.shape, array.dtype)
    copy[...] = array
    return copy


_arena = np.empty(0, np.uint8)


def allocate(size: int) -> np.ndarray:
    """`size` zero bytes that will all be used. Middling blocks share huge pages, which alone they could not fill."""
    global _arena
    if not HUGE_PAGE // 32 <= size <= _ARENA_BYTES // 4:
        return reserve(size)
    with LOCK:
        if len(_arena) < size:
            _arena = reserve(_ARENA_BYTES)
        block, _arena = _arena[:size], _arena[round_up(size, CACHE_LINE) :]
    return block


class Workspace:
    """Memory for what an op's launches hand to each other. Ops never run at once, so they all share it."""

    def __init__(self, size: int) -> None:
        self.memory = reserve(size)
        self.size, self.address = size, address_of(self.memory)


_workspaces: dict[str, Workspace] = {}


def workspace(size: int, purpose: str = "") -> Workspace:
    """At least `size` bytes with arbitrary contents. A launch that uses them must keep the result alive.

    An op that needs two at once gives them different purposes.
    """
    current = _workspaces.get(purpose)
    if current is None or current.size < size:
        current = _workspaces[purpose] = Workspace(round_up(max(size, 2 * current.size if current else 0), HUGE_PAGE))
    return current
