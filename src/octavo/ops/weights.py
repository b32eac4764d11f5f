"""Checking a layer's weights, and packing them for their device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from octavo.arrays import FLOAT_DTYPES, REAL_DTYPES, Array, as_operand, check_shape
from octavo.cpu.linear.panels import Panels
from octavo.cpu.linear.projection import ACTIVATIONS
from octavo.devices import CPU
from octavo.formats import U8, WEIGHTS, Format, Quantised, named_format
from octavo.ggml import QUANTISABLE, holds_blocks, inputs_of


class Weight(NamedTuple):
    name: str
    matrix: Any
    bias: Any
    stored: Format

    @property
    def shape(self) -> tuple[int, ...]:
        """In numbers, whether or not the matrix is of blocks."""
        return *self.matrix.shape[:-1], inputs_of(self.matrix, self.stored)


def _check_quantised(name: str, matrix: Any, stored: Quantised) -> None:
    if matrix.device != CPU:
        raise ValueError(f"{name} is on {matrix.device}, but dtype {stored.name!r} runs only on the CPU")
    width, are_blocks = matrix.shape[-1], holds_blocks(matrix)
    if are_blocks and width % stored.ggml_bytes:
        raise ValueError(f"{name} has rows of {width:,} bytes, but a {stored.name} block has {stored.ggml_bytes}")
    if not are_blocks and stored.name not in QUANTISABLE:
        raise ValueError(f"{name} holds floats, which can be quantised to {', '.join(QUANTISABLE)}, not {stored.name}")
    if not are_blocks and width % stored.block:
        raise ValueError(f"{name} has {width:,} inputs, which {stored.name}'s blocks of {stored.block} do not divide")


def checked(
    name: str, weight: Array, bias: Array | None, dtype: Any, axes: str = "out, in", device: str = ""
) -> Weight:
    stored = None if dtype is None else named_format(dtype, "dtype", WEIGHTS)
    accepted = [*REAL_DTYPES, U8.dtype] if isinstance(stored, Quantised) else REAL_DTYPES if stored else FLOAT_DTYPES
    matrix = as_operand(weight, name, device, accepted)
    if matrix.ndim != len(axes.split()) or not matrix.size:
        raise ValueError(f"{name} has shape {matrix.shape}, but must be [{axes}], with no axis empty")
    if isinstance(stored, Quantised):
        _check_quantised(name, matrix, stored)
    if bias is not None:
        bias_name = "bias" if name == "weight" else f"{name}_bias"
        check_shape(bias := as_operand(bias, bias_name, matrix.device, REAL_DTYPES), bias_name, matrix.shape[:1])
    return Weight(name, matrix, bias, stored or named_format(matrix.dtype, "dtype"))


def pack(*weights: Weight) -> Any:
    """`Panels` on the CPU, and `DeviceWeights` on a GPU."""
    _, matrices, biases, (stored, *_) = zip(*weights, strict=True)
    try:
        if matrices[0].device == CPU:
            with np.errstate(over="raise"):
                return Panels(matrices, biases, stored)
        from octavo.gpu.layers import DeviceWeights

        return DeviceWeights(matrices, biases, stored)
    except FloatingPointError:
        raise ValueError(f"a weight is too large for dtype {stored.name!r}") from None


def pack_gated(
    matrices: Sequence[Array], biases: Sequence[Array | None], activation: str, dtype: Any, axes: str
) -> list[Any]:
    """The gate, up and down weights, as the layers of a `Chain`."""
    if activation not in list(ACTIVATIONS):
        raise ValueError(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}, not {activation!r}")
    dtypes = dtype if isinstance(dtype, tuple | list) and len(dtype) == 3 else [dtype] * 3
    gate = checked("gate", matrices[0], biases[0], dtypes[0], axes)
    up = checked("up", matrices[1], biases[1], dtypes[1], axes, gate.matrix.device)
    down = checked("down", matrices[2], biases[2], dtypes[2], axes, gate.matrix.device)
    for weight, shape in (up, gate.shape), (down, (*gate.shape[:-2], down.shape[-2], gate.shape[-2])):
        if weight.shape != shape:
            raise ValueError(f"{weight.name} has shape {weight.shape}, but must have shape {shape} to suit gate")
    if not gate.stored is up.stored is down.stored and (dtype is None or gate.matrix.device != CPU):
        names = f"{gate.stored.name}, {up.stored.name} and {down.stored.name}"
        raise TypeError(f"gate, up and down are {names}; choose one with dtype=")
    return [pack(gate, up), pack(down)] if gate.stored is up.stored else [pack(up), pack(gate), pack(down)]
