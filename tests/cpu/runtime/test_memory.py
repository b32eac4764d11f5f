"""Reserved memory is aligned, zeroed and committed only as it is written."""

import ctypes
import mmap

import numpy as np
import pytest

from octavo.cpu.runtime.memory import CACHE_LINE, HUGE_PAGE, address_of, allocate, reserve


def committed_bytes(memory):
    resident = np.zeros(memory.size // mmap.PAGESIZE, np.uint8)
    arguments = address_of(memory), memory.size, address_of(resident)
    assert ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, arguments)) == 0
    return int((resident & 1).sum()) * mmap.PAGESIZE


def test_memory_is_committed_as_it_is_written():
    memory = reserve(8 << 30)
    memory[5 << 30] = 1
    assert address_of(memory) % HUGE_PAGE == 0
    assert 0 < committed_bytes(memory) <= HUGE_PAGE


def test_an_impossible_reservation_is_an_error():
    with pytest.raises(MemoryError, match="address space"):
        reserve(1 << 62)


def test_blocks_are_aligned_zeroed_and_apart():
    blocks = [allocate(size) for size in [1, 70_001, 3_000_000, 5_000_000] * 7]
    for block in blocks:
        assert address_of(block) % CACHE_LINE == 0
        assert not block.any()
        block[:] = 1


def test_address_of_agrees_with_numpy():
    view = np.zeros((9, 9))[::-2, 3:]
    assert address_of(view) == view.ctypes.data
