"""Check and view callers' arrays without copying them, and return results of the caller's kind.

An `Array` is whatever the caller passed. An `Operand` is the view of it that ops work on: a NumPy array on the CPU, or
a `DeviceArray` for Triton. Every call to an op passes through here, so a plain NumPy array takes the shortest path. In
each function, `name` is the argument's name for error messages.
"""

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

# The dtypes that each kind of argument may have. Dicts serve as ordered sets: a look-up is fast, and an error message
# lists the dtypes in a fixed order.
FLOAT_DTYPES = dict.fromkeys(element.dtype for element in FLOATS)
REAL_DTYPES = dict.fromkeys([*FLOAT_DTYPES, F64.dtype])
MASK_DTYPES = dict.fromkeys(element.dtype for element in MASKS)
MOVED_DTYPES = dict.fromkeys([*FLOAT_DTYPES, np.dtype(np.int8), np.dtype(np.uint8)])  # for ops that only copy bytes
INDEX_DTYPES = dict.fromkeys([I32.dtype, I64.dtype])


def _is_tensor(array: Array) -> bool:
    """Whether `array` is a torch tensor. This never imports torch: a caller who has a tensor has done so."""
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _numpy_view(array: Array, name: str) -> np.ndarray:
    """View a CPU tensor, a subclass of `np.ndarray` or a DLPack array as a plain NumPy array."""
    try:
        if _is_tensor(array):
            if borrowed := noting.get():
                borrowed.note(array, name)
            torch = sys.modules["torch"]
            tensor = array.detach() if array.requires_grad else array
            if tensor.dtype is torch.bfloat16:  # torch does not hand bf16 to NumPy, so it crosses as int16
                return tensor.view(torch.int16).numpy().view(BF16.dtype)
            return tensor.numpy()
        if isinstance(array, np.ndarray):
            return np.asarray(array)
        if hasattr(array, "__dlpack__"):
            return np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} cannot be read as a dense array on the CPU: {error}") from error
    raise TypeError(f"{name} must be an array or a tensor, not {type(array).__name__}")


def as_numpy(array: Array, name: str, dtypes: Collection[np.dtype] = FLOAT_DTYPES) -> np.ndarray:
    """Return a NumPy array on the same memory as `array`, whose dtype must be one of `dtypes`."""
    if type(array) is not np.ndarray:
        array = _numpy_view(array, name)
    if array.dtype not in dtypes:
        raise _wrong_dtype(array, name, dtypes)
    return array


def _wrong_dtype(array: Operand, name: str, dtypes: Collection[np.dtype]) -> TypeError:
    return TypeError(f"{name} has dtype {array.dtype}, but must be one of {', '.join(map(str, dtypes))}")


def _as_tensor(array: np.ndarray) -> Any:
    """Return a torch tensor on the same memory as `array`."""
    torch = sys.modules["torch"]
    if array.dtype == BF16.dtype:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def off_host(array: Array) -> str | None:
    """Return the device of an array on a GPU or of a `DeviceArray`, and None for any other array."""
    if type(array) is np.ndarray:
        return None
    if _is_tensor(array):
        return str(array.device) if array.is_cuda else None
    if isinstance(array, DeviceArray):
        return array.device
    if not hasattr(array, "__dlpack_device__"):
        return None
    device_type, index = array.__dlpack_device__()
    return f"cuda:{index}" if device_type == _DLPACK_CUDA else None


def _as_device_array(array: Array, name: str, dtypes: Collection[np.dtype], device: str) -> DeviceArray:
    """Wrap `array` for Triton's kernels on `device`, without copying it."""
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
    """Return an `Operand` on the same memory as `array`, whose dtype must be one of `dtypes`.

    An op's first array decides the call's device, and is passed without `device`. Later ones must be on that `device`.
    """
    gpu = None if type(array) is np.ndarray else off_host(array)  # testing the type here saves a call
    device = device or gpu or host_device()
    if gpu is None and device == CPU:
        return as_numpy(array, name, dtypes)
    if (gpu or INTERPRETER) == device:  # an array in the CPU's memory reaches Triton only through its interpreter
        return _as_device_array(array, name, dtypes, device)
    actual = gpu or as_numpy(array, name, dtypes).device
    raise ValueError(f"{name} is on {actual}, but the call's other arguments are on {device}")


def as_operands(arrays: Iterable[Array], name: str, dtypes: Collection[np.dtype] = FLOAT_DTYPES) -> list[Any]:
    """Return an `Operand` for each array. All must be on the same device as the first."""
    operands: list[Any] = []
    for array in arrays:
        operands.append(as_operand(array, name, operands[0].device if operands else "", dtypes))
    return operands


def empty(shape: tuple[int, ...], dtype: np.dtype, device: str) -> Any:
    """Allocate an uninitialised `Operand` on `device`."""
    if device == CPU:
        return np.empty(shape, dtype)
    return DeviceArray(sys.modules["torch"].empty(shape, dtype=torch_dtype(dtype), device=torch_device(device)), device)


def integers_from(values: Sequence, name: str) -> np.ndarray:
    """Convert a list of whole numbers, which may be nested, to an int64 array."""
    try:
        array = np.array(values)
        # NumPy makes an empty list float64, which only an unsafe cast converts.
        return array.astype(np.int64, casting="safe" if array.size else "unsafe", copy=False)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must hold whole numbers, in lists of equal length") from None


def like(template: Array, result: Operand) -> Array:
    """Return `result` as the kind of array that the caller passed as `template`.

    That is a torch tensor if `template` is one or if `result` is on a GPU, and otherwise a NumPy array. An adapter that
    passes a `DeviceArray` gets one back.
    """
    if not isinstance(result, DeviceArray):
        return _as_tensor(result) if _is_tensor(template) else result
    if isinstance(template, DeviceArray):
        return result
    if result.tensor.is_cuda or _is_tensor(template):
        return result.tensor
    return _numpy_view(result.tensor, "the result")  # Triton's interpreter was given NumPy arrays


def check_shape(array: Operand, name: str, shape: tuple[int, ...], meaning: str = "") -> None:
    """Raise unless `array` has this shape. `meaning` explains the shape in the message."""
    if array.shape != shape:
        explanation = f": {meaning}" if meaning else ""
        raise ValueError(f"{name} has shape {tuple(array.shape)}, but must have shape {shape}{explanation}")


@lru_cache(maxsize=256)
def _broadcasts(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    if len(given) > len(shape):
        return False
    return all(size in (1, wanted) for size, wanted in zip(given[::-1], shape[::-1], strict=False))


def check_broadcast(array: Operand, name: str, shape: tuple[int, ...]) -> None:
    if not _broadcasts(array.shape, shape):
        raise ValueError(f"{name} has shape {array.shape}, which does not broadcast to {shape}")


def row_axes(own: tuple[int, ...], strides: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, list[list[int]]]:
    """Describe how a kernel finds the rows of an array of shape `own` that is broadcast to `shape`.

    Returns the stride of the last axis, and a [count, stride] pair for each other axis, innermost first. Broadcast axes
    have a stride of 0, and neighbouring axes that form one even run are merged. The outermost axis has a count of 0,
    which means unbounded: it takes whatever is left of the row's number.
    """
    missing_axes = (0,) * (len(shape) - len(own))
    strides = missing_axes + tuple(stride if size > 1 else 0 for size, stride in zip(own, strides, strict=True))
    axes: list[list[int]] = []
    for count, stride in reversed(list(zip(shape[:-1], strides, strict=False))):
        if axes:
            inner_count, inner_stride = axes[-1]
            if stride == inner_count * inner_stride:
                axes[-1] = [inner_count * count, inner_stride]
                continue
        if count > 1:
            axes.append([count, stride])
    if axes:
        _, outermost_stride = axes[-1]
        axes[-1] = [0, outermost_stride]
    return strides[-1], axes


def _overlaps_itself(array: np.ndarray) -> bool:
    """Whether two elements may share memory, as in a broadcast view. Interleaved axes count as overlapping."""
    reach = array.itemsize  # the bytes that the axes with smaller strides span
    for stride, count in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if count > 1 and stride < reach:
            return True
        reach += stride * (count - 1)
    return False


def overlap(one: Operand, other: Operand) -> bool:
    """Whether two operands have any byte in common."""
    return np.shares_memory(outline(one), outline(other))


def check_writable(array: Operand, name: str) -> None:
    """Raise if `array` is read-only, or if writing one of its elements could change another."""
    flags = outline(array).flags
    if not flags.writeable:
        raise ValueError(f"{name} is read-only")
    if not flags.c_contiguous and _overlaps_itself(outline(array)):
        raise ValueError(f"{name} has elements that share memory")


def check_target(array: Operand, name: str, others: Iterable[Operand], advice: str = "") -> None:
    """Check an array that a call writes in place: it must be writable, and overlap none of `others`."""
    check_writable(array, name)
    if any(overlap(array, other) for other in others):
        suffix = f"; {advice}" if advice else ""
        raise ValueError(f"{name} overlaps another argument{suffix}")


def any_overlap(arrays: Collection[Operand]) -> bool:
    """Whether any two of `arrays` share memory. The exact test runs only on pairs whose address ranges meet."""
    reaching: list[tuple[int, np.ndarray]] = []  # (end address, array) for earlier arrays that reach past `start`
    for array in sorted(map(outline, arrays), key=byte_bounds):
        start, stop = byte_bounds(array)
        reaching = [(end, earlier) for end, earlier in reaching if end > start]
        if any(np.shares_memory(array, earlier) for _, earlier in reaching):
            return True
        reaching.append((stop, array))
    return False


def same_elements(one: Operand, other: Operand) -> bool:
    """Whether two operands are the same view: the same address, shape, strides and dtype."""
    return one is other or outline(one).__array_interface__ == outline(other).__array_interface__


def output(
    out: Array | None,
    template: Array,
    shape: tuple[int, ...],
    source: Operand,
    inputs: Collection[Operand],
    tables: Collection[Operand | None] = (),
) -> tuple[Any, Array]:
    """Check or allocate an op's output. Returns the operand to write, and the array to hand back to the caller.

    The output has the dtype and the device of `source`. If `out` is None, a new array of `template`'s kind is made.
    Otherwise `out` may be exactly one of `inputs`, since a kernel reads each row before it writes that row. It may not
    overlap `inputs` in any other way, nor `tables`, which are the arguments that every row reads.
    """
    if out is None:
        result = empty(shape, source.dtype, source.device)
        return result, like(template, result)
    result = as_operand(out, "out", source.device, (source.dtype,))
    if result.shape != shape:  # comparing here saves a call
        check_shape(result, "out", shape)
    check_writable(result, "out")
    for array in inputs:
        if overlap(result, array) and not same_elements(result, array):
            raise ValueError("out overlaps an input without being the same elements")
    for table in tables:
        if table is not None and overlap(result, table):
            raise ValueError("out overlaps an argument that every row reads")
    return result, out
