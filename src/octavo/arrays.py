"""Taking in callers' arrays, without copies, and handing back results of the same kind."""

import sys
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from octavo.borrowed import noting
from octavo.devices import (
    CPU,
    INTERPRETER,
    DeviceArray,
    Operand,
    host_device,
    outline,
    require_triton,
    torch_device,
    torch_dtype,
)
from octavo.formats import BF16, F64, FLOATS, I32, I64, MASKS

Array = Any  # a NumPy array, a torch tensor, or anything else that speaks DLPack

_DLPACK_CUDA = 2

FLOAT_DTYPES = dict.fromkeys(element.dtype for element in FLOATS)
REAL_DTYPES = dict.fromkeys([*FLOAT_DTYPES, F64.dtype])
MASK_DTYPES = dict.fromkeys(element.dtype for element in MASKS)
MOVED_DTYPES = dict.fromkeys([*FLOAT_DTYPES, np.dtype(np.int8), np.dtype(np.uint8)])  # copied, and never decoded
INDEX_DTYPES = dict.fromkeys([I32.dtype, I64.dtype])


def _is_tensor(array: Array) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _foreign(array: Array, name: str) -> np.ndarray:
    try:
        if _is_tensor(array):
            if borrowed := noting.get():
                borrowed.note(array, name)
            torch, tensor = sys.modules["torch"], array.detach() if array.requires_grad else array
            return (
                tensor.view(torch.int16).numpy().view(BF16.dtype) if tensor.dtype is torch.bfloat16 else tensor.numpy()
            )
        if isinstance(array, np.ndarray):
            return np.asarray(array)
        if hasattr(array, "__dlpack__"):
            return np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} cannot be read as a dense array on the CPU: {error}") from error
    raise TypeError(f"{name} must be an array or a tensor, not {type(array).__name__}")


def as_numpy(array: Array, name: str, dtypes: Collection[np.dtype] = FLOAT_DTYPES) -> np.ndarray:
    """A NumPy array on the same memory."""
    if type(array) is not np.ndarray:
        array = _foreign(array, name)
    if array.dtype not in dtypes:
        raise _wrong_dtype(array, name, dtypes)
    return array


def _wrong_dtype(array: Operand, name: str, dtypes: Collection[np.dtype]) -> TypeError:
    return TypeError(f"{name} has dtype {array.dtype}, but must be one of {', '.join(map(str, dtypes))}")


def _as_tensor(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == BF16.dtype:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def off_host(array: Array) -> str | None:
    """The array's device, unless it is an ordinary one in the CPU's memory."""
    if type(array) is np.ndarray:
        return None
    if _is_tensor(array):
        return str(array.device) if array.is_cuda else None
    if isinstance(array, DeviceArray):
        return array.device
    kind, number = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (None, 0)
    return f"cuda:{number}" if kind == _DLPACK_CUDA else None


def _for_triton(array: Array, name: str, dtypes: Collection[np.dtype], device: str) -> DeviceArray:
    require_triton(device)
    if not isinstance(array, DeviceArray):
        if device == INTERPRETER:
            array = _as_tensor(as_numpy(array, name, dtypes))
        elif not _is_tensor(array):
            array = sys.modules["torch"].from_dlpack(array)
        elif borrowed := noting.get():
            borrowed.note(array, name)
        array = DeviceArray(array.detach() if array.requires_grad else array, device)
    if array.dtype not in dtypes:
        raise _wrong_dtype(array, name, dtypes)
    return array


def as_operand(array: Array, name: str, device: str = "", dtypes: Collection[np.dtype] = FLOAT_DTYPES) -> Any:
    """An `Operand` on the same memory. `device` is that of the call, once another argument has settled it."""
    own = None if type(array) is np.ndarray else off_host(array)
    device = device or own or host_device()
    if own is None and device == CPU:
        return as_numpy(array, name, dtypes)
    if (own or INTERPRETER) == device:
        return _for_triton(array, name, dtypes, device)
    own = own or as_numpy(array, name, dtypes).device
    raise ValueError(f"{name} is on {own}, but the call's other arguments are on {device}")


def as_operands(arrays: Iterable[Array], name: str, dtypes: Collection[np.dtype] = FLOAT_DTYPES) -> list[Any]:
    """Operands on the device of the first."""
    operands: list[Any] = []
    for array in arrays:
        operands.append(as_operand(array, name, operands[0].device if operands else "", dtypes))
    return operands


def empty(shape: tuple[int, ...], dtype: np.dtype, device: str) -> Any:
    if device == CPU:
        return np.empty(shape, dtype)
    return DeviceArray(sys.modules["torch"].empty(shape, dtype=torch_dtype(dtype), device=torch_device(device)), device)


def integers_from(values: Sequence, name: str) -> np.ndarray:
    try:
        array = np.array(values)
        return array.astype(np.int64, casting="safe" if array.size else "unsafe", copy=False)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must hold whole numbers, in lists of equal length") from None


def like(template: Array, result: Operand) -> Array:
    """`result` as a tensor if `template` is one, or if it is on a GPU."""
    if not isinstance(result, DeviceArray):
        return _as_tensor(result) if _is_tensor(template) else result
    if isinstance(template, DeviceArray):
        return result
    return result.tensor if result.tensor.is_cuda or _is_tensor(template) else _foreign(result.tensor, "the result")


def check_shape(array: Operand, name: str, shape: tuple[int, ...], meaning: str = "") -> None:
    if array.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, but must have shape {shape}{meaning and ': ' + meaning}"
        )


@lru_cache(maxsize=256)
def _broadcasts(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(given) <= len(shape) and all(
        n in (1, wanted) for n, wanted in zip(given[::-1], shape[::-1], strict=False)
    )


def check_broadcast(array: Operand, name: str, shape: tuple[int, ...]) -> None:
    if not _broadcasts(array.shape, shape):
        raise ValueError(f"{name} has shape {array.shape}, which does not broadcast to {shape}")


def row_axes(own: tuple[int, ...], strides: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, list[list[int]]]:
    """How to reach the rows of an array of shape `own` that is broadcast to `shape`.

    Returns the last axis's stride, and [count, stride] for the others, innermost first. Evenly spaced neighbours
    are joined, and the outermost has a count of 0.
    """
    strides = (0,) * (len(shape) - len(own)) + tuple(stride * (n > 1) for n, stride in zip(own, strides, strict=True))
    axes: list[list[int]] = []
    for count, stride in reversed(list(zip(shape[:-1], strides, strict=False))):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1][0] *= count
        elif count > 1:
            axes.append([count, stride])
    if axes:
        axes[-1][0] = 0
    return strides[-1], axes


def _overlaps_itself(array: np.ndarray) -> bool:
    reach = array.itemsize
    for stride, count in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if count > 1 and stride < reach:
            return True
        reach += stride * (count - 1)
    return False


def overlap(one: Operand, other: Operand) -> bool:
    return np.shares_memory(outline(one), outline(other))


def check_writable(array: Operand, name: str) -> None:
    flags = outline(array).flags
    if not flags.writeable:
        raise ValueError(f"{name} is read-only")
    if not flags.c_contiguous and _overlaps_itself(outline(array)):
        raise ValueError(f"{name} has elements that share memory")


def check_target(array: Operand, name: str, others: Iterable[Operand], advice: str = "") -> None:
    """For an array that a call writes in place, and that may overlap none of `others`."""
    check_writable(array, name)
    if any(overlap(array, other) for other in others):
        raise ValueError(f"{name} overlaps another argument{advice and '; ' + advice}")


def any_overlap(arrays: Collection[Operand]) -> bool:
    """Whether two of them share memory. Only those whose bounds meet are compared."""
    reaching: list[tuple[int, np.ndarray]] = []
    for array in sorted(map(outline, arrays), key=byte_bounds):
        start, stop = byte_bounds(array)
        reaching = [(end, earlier) for end, earlier in reaching if end > start]
        if any(np.shares_memory(array, earlier) for _, earlier in reaching):
            return True
        reaching.append((stop, array))
    return False


def same_elements(one: Operand, other: Operand) -> bool:
    return one is other or outline(one).__array_interface__ == outline(other).__array_interface__


def output(
    out: Array | None,
    template: Array,
    shape: tuple[int, ...],
    source: Operand,
    inputs: Collection[Operand],
    tables: Collection[Operand | None] = (),
) -> tuple[Any, Array]:
    """Where to write a result, and what to return: `out`, checked, or a new array of the template's kind.

    It has the dtype and the device of `source`. `out` may be one of `inputs`, whose rows are each read before they
    are written, but may not otherwise overlap them or `tables`.
    """
    if out is None:
        result = empty(shape, source.dtype, source.device)
        return result, like(template, result)
    result = as_operand(out, "out", source.device, (source.dtype,))
    if result.shape != shape:
        check_shape(result, "out", shape)
    check_writable(result, "out")
    for array in inputs:
        if overlap(result, array) and not same_elements(result, array):
            raise ValueError("out overlaps an input without being the same elements")
    for table in tables:
        if table is not None and overlap(result, table):
            raise ValueError("out overlaps an argument that every row reads")
    return result, out
