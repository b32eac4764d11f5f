"""How a compiled torch graph, which can hold only strings, numbers and tensors, refers to Octavo's ops and objects.

`tracing` registers them here, and `custom_op` looks them up when the graph runs.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

OPS: dict[str, Callable] = {}  # the undecorated functions, by qualified name
OBJECTS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # caches, steps and layers, by handle
_numbers = itertools.count()


def handle_for(owner: object) -> np.ndarray:
    """Register `owner`, and return its number in an array.

    torch makes an array an input of the graph, where an `int` would be a constant, so one graph serves every owner.
    """
    number = next(_numbers)
    OBJECTS[number] = owner
    return np.array([number])
