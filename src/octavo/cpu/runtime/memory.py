"""Aligned memory on huge pages, which the system commits only as it is touched."""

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
_SMALLEST_ARENA_BLOCK = HUGE_PAGE // 32
_LARGEST_ARENA_BLOCK = _ARENA_BYTES // 4
# Without this flag Linux refuses a reservation larger than its memory. Python names the flag from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

_DATA_OFFSET = object.__basicsize__  # an ndarray's data pointer follows the header that every object has
_word_at = ctypes.c_int64.from_address


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data`, but several times quicker, as it reads the field that NumPy's C interface fixes."""
    return _word_at(id(array) + _DATA_OFFSET).value


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def reserve(size: int, huge_pages: bool = True) -> np.ndarray:
    """Return `size` zero bytes, which start on a huge page's boundary and take no memory until they are written."""
    try:
        mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot reserve {size:,} bytes of address space") from error
    memory = np.frombuffer(mapping, np.uint8)
    start = -address_of(memory) % HUGE_PAGE
    if size >= HUGE_PAGE and sys.platform == "linux":
        with suppress(OSError):  # Linux may have been built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE, start, size - size % HUGE_PAGE)
    return memory[start : start + size]


def reserve_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an array of zeros, on memory from `reserve`."""
    return reserve(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """Return a contiguous copy of `array`, on memory from `reserve`."""
    copy = reserve_array(array.shape, array.dtype)
    copy[...] = array
    return copy


_arena = np.empty(0, np.uint8)  # the part of the latest arena that has not been handed out


def allocate(size: int) -> np.ndarray:
    """Return `size` zero bytes, aligned to a cache line, for a caller that will use them all.

    Blocks of middling size are cut from a shared arena, so that together they fill huge pages.
    """
    global _arena
    if not _SMALLEST_ARENA_BLOCK <= size <= _LARGEST_ARENA_BLOCK:
        return reserve(size)
    with LOCK:
        if len(_arena) < size:
            _arena = reserve(_ARENA_BYTES)
        block = _arena[:size]
        _arena = _arena[round_up(size, CACHE_LINE) :]
    return block


class Workspace:
    """Memory for what one op's launches hand to each other. Ops never run at once, so they all share it."""

    def __init__(self, size: int) -> None:
        self.memory = reserve(size)
        self.size = size
        self.address = address_of(self.memory)


_workspaces: dict[str, Workspace] = {}


def workspace(size: int, purpose: str = "") -> Workspace:
    """Return at least `size` bytes with arbitrary contents. A launch that uses them must keep the result alive.

    An op that needs two workspaces at once gives them different purposes.
    """
    current = _workspaces.get(purpose)
    if current is None or current.size < size:
        if current is not None:
            size = max(size, 2 * current.size)  # doubling keeps the number of reservations small
        current = _workspaces[purpose] = Workspace(round_up(size, HUGE_PAGE))
    return current
