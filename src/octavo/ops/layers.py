"""Layers that own packed weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.arrays import FLOAT_DTYPES, REAL_DTYPES, Array, as_operand, check_shape, output
from octavo.cpu import matmul
from octavo.cpu.panels import Panels
from octavo.devices import CPU, Operand
from octavo.execution.dispatch import submit, submit_to_device
from octavo.formats import Format, named_format


def _matrix(weight: Array, name: str, dtype: Any, device: str = "") -> Operand:
    matrix = as_operand(weight, name, device, FLOAT_DTYPES if dtype is None else REAL_DTYPES)
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"{name} has shape {matrix.shape}, but must be [out, in], with neither empty")
    return matrix


def _bias(bias: Array | None, name: str, matrix: Operand) -> Operand | None:
    if bias is None:
        return None
    vector = as_operand(bias, name, matrix.device, REAL_DTYPES)
    check_shape(vector, name, matrix.shape[:1])
    return vector


def _pack(matrices: Sequence[Any], biases: Sequence[Any], stored: Format) -> Any:
    """`Panels` on the CPU, and `DeviceWeights` on a GPU."""
    try:
        if matrices[0].device == CPU:
            with np.errstate(over="raise"):
                return Panels(matrices, biases, stored)
        from octavo.gpu.layers import DeviceWeights

        return DeviceWeights(matrices, biases, stored)
    except FloatingPointError:
        raise ValueError(f"a weight is too large for dtype {stored.name!r}") from None


def _apply(x: Array, out: Array | None, last: Any, gated: Any = None, activation: str = "") -> Array:
    rows, inputs, name = as_operand(x, "x", last.device), (gated or last).inputs, "MLP" if gated else "Linear"
    if rows.shape[-1:] != (inputs,):
        raise ValueError(f"x has shape {rows.shape}, but its last axis must be the layer's {inputs} inputs")
    result, returned = output(out, x, (*rows.shape[:-1], last.outputs), rows, (rows,))
    if last.device == CPU:
        submit(name, matmul.launches(rows, result, last, gated, activation), allocated=out is None)
    else:
        from octavo.gpu.layers import launch

        submit_to_device(name, launch(rows, result, last, gated, activation), allocated=out is None)
    return returned


class Linear:
    """`x @ weight.T + bias`, for a weight [out, in]. It keeps a packed copy, in `dtype` if that is given."""

    def __init__(self, weight: Array, bias: Array | None = None, *, dtype: Any = None) -> None:
        matrix = _matrix(weight, "weight", dtype)
        stored = named_format(matrix.dtype if dtype is None else dtype, "dtype")
        self.weights = _pack([matrix], [_bias(bias, "bias", matrix)], stored)

    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        """[..., in] to [..., out], in the dtype of `x`."""
        return _apply(x, out, self.weights)


class MLP:
    """`down(activation(gate(x)) * up(x))`, for weights [out, in]. It keeps packed copies, in `dtype` if that is given.

    `activation` is "silu", "gelu", "gelu_tanh" or "relu".
    """

    def __init__(
        self,
        gate: Array,
        up: Array,
        down: Array,
        activation: str = "silu",
        dtype: Any = None,
        *,
        gate_bias: Array | None = None,
        up_bias: Array | None = None,
        down_bias: Array | None = None,
    ) -> None:
        if activation not in list(matmul.ACTIVATIONS):
            raise ValueError(
                f"activation must be one of {', '.join(map(repr, matmul.ACTIVATIONS))}, not {activation!r}"
            )
        gate = _matrix(gate, "gate", dtype)
        up, down = _matrix(up, "up", dtype, gate.device), _matrix(down, "down", dtype, gate.device)
        check_shape(up, "up", gate.shape, "that of gate")
        check_shape(down, "down", (len(down), len(gate)), "[out, intermediate]")
        if dtype is None and not gate.dtype == up.dtype == down.dtype:
            raise TypeError(f"gate, up and down are {gate.dtype}, {up.dtype} and {down.dtype}; choose one with dtype=")
        stored = named_format(gate.dtype if dtype is None else dtype, "dtype")
        self.activation = activation
        self._gated = _pack([gate, up], [_bias(gate_bias, "gate_bias", gate), _bias(up_bias, "up_bias", up)], stored)
        self._down = _pack([down], [_bias(down_bias, "down_bias", down)], stored)

    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        """[..., in] to [..., out], in the dtype of `x`."""
        return _apply(x, out, self._down, self._gated, self.activation)
