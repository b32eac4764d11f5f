"""The names of devices, and `DeviceArray`, which wraps a tensor that only Triton's kernels may read.

A device is named "cpu", "cuda:N", or "interpreter" for memory on the CPU that goes through Triton's interpreter.
"""

import importlib
import os
import re
import sys
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.formats import BF16

CPU = "cpu"
INTERPRETER = "interpreter"


@cache
def host_device() -> str:
    """The device of arrays in the CPU's memory: the interpreter under OCTAVO_BACKEND=triton, or else the CPU."""
    backend = os.environ.get("OCTAVO_BACKEND", "")
    if backend not in ("", "triton"):
        raise ValueError(f"OCTAVO_BACKEND must be 'triton' or not set, not {backend!r}")
    return INTERPRETER if backend else CPU


@cache
def require_triton(device: str) -> None:
    """Import torch and Triton, and check that Triton's interpreter is on exactly if `device` needs it."""
    user = "OCTAVO_BACKEND=triton" if device == INTERPRETER else "a GPU"
    try:
        importlib.import_module("torch")
        triton = importlib.import_module("triton")
    except ImportError as error:
        raise OctavoError(f"{user} needs {error.name}, which is not installed; install Octavo's extra 'gpu'") from error
    if triton.knobs.runtime.interpret != (device == INTERPRETER):
        raise OctavoError("OCTAVO_BACKEND=triton and TRITON_INTERPRET=1 go together, and are for tensors on the CPU")


def named_device(device: Any) -> str:
    """The device that a user means by None, "cpu", "cuda", "cuda:1" or a `torch.device`."""
    if device is None or str(device) == CPU:
        if host_device() != CPU:
            require_triton(host_device())
        return host_device()
    match = re.fullmatch(r"cuda(?::(\d+))?", str(device))
    if not match:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    require_triton(str(device))
    cuda = sys.modules["torch"].cuda
    if int(match[1] or 0) >= cuda.device_count():
        raise ValueError(f"device is {str(device)!r}, but torch finds {cuda.device_count()} CUDA GPUs")
    return f"cuda:{int(match[1] or cuda.current_device())}"


@cache
def torch_device(device: str) -> Any:
    return sys.modules["torch"].device(CPU if device == INTERPRETER else device)


@cache
def torch_dtype(dtype: np.dtype) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


@cache
def _numpy_dtype(dtype: Any) -> Any:
    """NumPy's dtype for one of torch's. If NumPy has none, this gives the name, for an error to show."""
    name = str(dtype).removeprefix("torch.")
    if name == BF16.dtype.name:
        return BF16.dtype
    return np.dtype(name) if name in np.sctypeDict else name


class DeviceArray:
    """A tensor with enough of a NumPy array's interface for ops to check it as an argument. It exposes no values."""

    def __init__(self, tensor: Any, device: str) -> None:
        self.tensor = tensor
        self.device = device
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.ndim = len(self.shape)
        self.dtype = _numpy_dtype(tensor.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "DeviceArray":
        return DeviceArray(self.tensor[key], self.device)

    @property
    def size(self) -> int:
        return self.tensor.numel()

    def copy(self) -> "DeviceArray":
        return DeviceArray(self.tensor.clone(), self.device)

    def swapaxes(self, one: int, other: int) -> "DeviceArray":
        return DeviceArray(self.tensor.swapaxes(one, other), self.device)

    @cached_property
    def _outline(self) -> np.ndarray:
        itemsize = self.dtype.itemsize
        address = self.tensor.data_ptr() or itemsize  # an empty tensor's is null, which NumPy would not accept
        interface = {
            "version": 3,
            "shape": self.shape,
            "strides": tuple(stride * itemsize for stride in self.tensor.stride()),
            "typestr": f"|V{itemsize}",
            "data": (address, False),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


Operand = np.ndarray | DeviceArray  # a caller's array once an op has taken it in


def outline(array: Operand) -> np.ndarray:
    """A NumPy array at the same addresses, for testing overlap. Never read its elements: on a GPU that would crash."""
    return array._outline if isinstance(array, DeviceArray) else array
