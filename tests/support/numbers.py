"""Making arrays, and comparing them."""

import ctypes
import mmap

import numpy as np
import torch

from octavo.arrays import as_numpy, like
from octavo.formats import FLOATS

DTYPES = {element.name: element.dtype for element in FLOATS}
# Of a row's largest element: a few roundings in each format.
TOLERANCES = {"f32": 2e-5, "f16": 1e-3, "bf16": 2e-2}


def normal(*shape, dtype="f32", seed=0, scale=1):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(DTYPES[dtype])


def tensor(array):
    return like(torch.empty(0), np.ascontiguousarray(array))


def wide(array):
    return as_numpy(array, "array", (*DTYPES.values(), np.dtype(float))).astype(float)


def guarded(array, flush_with="end", fill=True):
    """A copy between two unreadable pages, so that a step past it crashes."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for offset in 0, mmap.PAGESIZE + size:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes if flush_with == "end" else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    if fill:
        copy[...] = array
    return copy


def assert_close(actual, expected, dtype="f32"):
    expected = wide(expected)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
    np.testing.assert_allclose(wide(actual), expected, rtol=0, atol=TOLERANCES[dtype] * largest, strict=True)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(*(np.ascontiguousarray(x).view(np.uint8) for x in (actual, expected)), strict=True)


def error(actual, exact):
    """The root of the mean square."""
    return np.sqrt(np.mean((wide(actual) - wide(exact)) ** 2))
