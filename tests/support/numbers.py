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
# Against what a quantised cache's `read` gives, which is rounded to f16. The products with int4 codes also round the
# queries and the softmax weights to eight bits.
TOLERANCES |= {"int8": 2.5e-3, "int4": 6e-2}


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


def assert_close(actual, expected, dtype="f32", slack=0):
    """The bound scales with the largest number in each row, which is the last axis."""
    actual, expected = wide(actual), wide(expected)
    assert actual.shape == expected.shape
    # Errors follow the size of a sum's terms, which is about 1. A short row may have only sums that cancel.
    least = 0.1 if expected.shape[-1:] >= (16,) else 1
    largest = np.abs(np.where(np.isfinite(expected), expected, 0)).max(-1, initial=least, keepdims=True)
    np.testing.assert_allclose(actual / largest, expected / largest, rtol=0, atol=TOLERANCES[dtype] + slack)


def assert_same_lse(actual, expected, bound=2e-5):
    """It is a logarithm, so its bound is absolute, but for fp32's rounding. One key in 600 moves it by about 0.002."""
    np.testing.assert_allclose(wide(actual), wide(expected), rtol=3e-7, atol=bound, strict=True)


def assert_same_state(actual, expected, dtype="f32", lse_bound=2e-5):
    """Each is an output and its LSE. Scores are fp32 in every format, unless a product has to round the queries."""
    # ALiBi can give scores of several hundred, whose rounding to fp32 reaches the weights.
    lses = np.abs(wide(expected[1]))
    assert_close(actual[0], expected[0], dtype, slack=6e-8 * min(lses[np.isfinite(lses)].max(initial=0), 1000))
    assert_same_lse(actual[1], expected[1], lse_bound)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(*(np.ascontiguousarray(x).view(np.uint8) for x in (actual, expected)), strict=True)


def error(actual, exact):
    """The root of the mean square."""
    return np.sqrt(np.mean((wide(actual) - wide(exact)) ** 2))
