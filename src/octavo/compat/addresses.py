"""NumPy views of memory that another system passes as a raw address."""

import ctypes
import math
import operator
from typing import Any

import numpy as np

from octavo.arrays import Array, as_numpy

_ADDRESS_LIMIT = 1 << 63
_NULL_PAGE = 4096  # nothing is ever mapped below this


def view_of(address: int, name: str, dtype: np.dtype, shape: tuple[int, ...], owner: object = None) -> np.ndarray:
    """Return a contiguous array on the memory at `address`, which keeps `owner` alive.

    Only null and impossible addresses are refused: nothing can check that the memory is really there.
    """
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return np.empty(shape, dtype)
    if not _NULL_PAGE <= address < _ADDRESS_LIMIT - size:
        problem = f"{address:#x}, which is no address" if address else "a null address"
        raise ValueError(f"{name} is {problem}")
    memory: Any = (ctypes.c_uint8 * size).from_address(address)
    memory.owner = owner
    return np.frombuffer(memory, dtype).reshape(shape)


def array_at(source: int | Array, name: str, dtype: Any, *shape: int) -> np.ndarray:
    """Return a view with this shape of `source`, which is an address or a contiguous array at least that large."""
    dtype = np.dtype(dtype)
    if isinstance(source, int | np.integer):
        return view_of(operator.index(source), name, dtype, shape)
    array = as_numpy(source, name, (dtype,))
    count = math.prod(shape)
    if not array.flags.c_contiguous or array.size < count:
        raise ValueError(f"{name} has shape {array.shape}, but must be contiguous and hold at least {shape}")
    return array.reshape(-1)[:count].reshape(shape)
