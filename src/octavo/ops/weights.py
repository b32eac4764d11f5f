"""Checking a layer's weights, and packing them for their device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from octavo.arrays import FLOAT_DTYPES, REAL_DTYPES, Array, as_operand, check_shape
from octavo.backends import backend_for
from octavo.cpu.linear.chain import Chain, Gating
from octavo.cpu.linear.epilogue import ACTIVATION_FUNCTIONS
from octavo.devices import CPU
from octavo.formats import U8, WEIGHTS, Format, Quantised, named_format
from octavo.ggml import QUANTISABLE, holds_blocks, inputs_of


class Weight(NamedTuple):
    """A matrix and its bias, checked but not yet packed. Both are NumPy arrays, or else `DeviceArray`s."""

    name: str  # of the argument, for error messages
    matrix: Any
    bias: Any  # or None
    stored: Format  # the format to pack it in

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in weights, even if the matrix holds the bytes of ggml's blocks."""
        return *self.matrix.shape[:-1], inputs_of(self.matrix, self.stored)


def _check_quantised(name: str, matrix: Any, stored: Quantised) -> None:
    if matrix.device != CPU:
        raise ValueError(f"{name} is on {matrix.device}, but dtype {stored.name!r} runs only on the CPU")
    width = matrix.shape[-1]
    if holds_blocks(matrix):
        if width % stored.ggml_bytes:
            raise ValueError(f"{name} has rows of {width:,} bytes, but a {stored.name} block has {stored.ggml_bytes}")
    elif stored.name not in QUANTISABLE:
        raise ValueError(f"{name} holds floats, which can be quantised to {', '.join(QUANTISABLE)}, not {stored.name}")
    elif width % stored.block:
        raise ValueError(f"{name} has {width:,} inputs, which {stored.name}'s blocks of {stored.block} do not divide")


def _accepted_dtypes(stored: Format | None) -> Sequence[np.dtype]:
    """The dtypes of the matrices that can be packed as `stored` or, if that is None, as they are."""
    if stored is None:
        return list(FLOAT_DTYPES)
    if isinstance(stored, Quantised):
        return [*REAL_DTYPES, U8.dtype]
    return list(REAL_DTYPES)


def checked(
    name: str, weight: Array, bias: Array | None, dtype: Any, axes: str = "out, in", device: str = ""
) -> Weight:
    """Check a user's matrix, bias and dtype. `axes` names the matrix's axes, and an empty `device` allows any."""
    stored = None if dtype is None else named_format(dtype, "dtype", WEIGHTS)
    matrix = as_operand(weight, name, device, _accepted_dtypes(stored))
    if matrix.ndim != len(axes.split()) or not matrix.size:
        raise ValueError(f"{name} has shape {matrix.shape}, but must be [{axes}], with no axis empty")
    if isinstance(stored, Quantised):
        _check_quantised(name, matrix, stored)
    if bias is not None:
        bias_name = "bias" if name == "weight" else f"{name}_bias"
        bias = as_operand(bias, bias_name, matrix.device, REAL_DTYPES)
        check_shape(bias, bias_name, matrix.shape[:1])
    return Weight(name, matrix, bias, stored or named_format(matrix.dtype, "dtype"))


def pack(*weights: Weight) -> Any:
    """Pack matrices of one shape and format together, so that one GEMM serves them all."""
    stored = weights[0].stored
    backend = backend_for(weights[0].matrix.device)
    try:
        return backend.pack_weights([weight.matrix for weight in weights], [weight.bias for weight in weights], stored)
    except FloatingPointError:
        raise ValueError(f"a weight is too large for dtype {stored.name!r}") from None


def _check_suits_gate(weight: Weight, shape: tuple[int, ...]) -> None:
    if weight.shape != shape:
        raise ValueError(f"{weight.name} has shape {weight.shape}, but must have shape {shape} to suit gate")


def pack_gated(
    gate: Array,
    up: Array,
    down: Array,
    activation: str,
    dtype: Any,
    axes: str,
    *,
    gate_bias: Array | None = None,
    up_bias: Array | None = None,
    down_bias: Array | None = None,
) -> Chain:
    """Check and pack the arguments of an `MLP` or an `MoE`. `axes` names each matrix's axes."""
    names = list(ACTIVATION_FUNCTIONS)
    if activation not in names:
        raise ValueError(f"activation must be one of {', '.join(map(repr, names))}, not {activation!r}")
    if isinstance(dtype, tuple | list) and len(dtype) == 3:
        gate_dtype, up_dtype, down_dtype = dtype
    else:
        gate_dtype = up_dtype = down_dtype = dtype

    gate_weight = checked("gate", gate, gate_bias, gate_dtype, axes)
    device = gate_weight.matrix.device
    up_weight = checked("up", up, up_bias, up_dtype, axes, device)
    down_weight = checked("down", down, down_bias, down_dtype, axes, device)
    *experts, intermediate, _ = gate_weight.shape
    _check_suits_gate(up_weight, gate_weight.shape)
    _check_suits_gate(down_weight, (*experts, down_weight.shape[-2], intermediate))

    # Formats may differ only on the CPU, and only if the caller has asked for that.
    formats_agree = gate_weight.stored is up_weight.stored is down_weight.stored
    if not formats_agree and (dtype is None or device != CPU):
        formats = f"{gate_weight.stored.name}, {up_weight.stored.name} and {down_weight.stored.name}"
        raise TypeError(f"gate, up and down are {formats}; choose one with dtype=")

    if gate_weight.stored is up_weight.stored:
        gating = Gating(activation, gate=pack(gate_weight, up_weight), separate_up=None)
    else:
        gating = Gating(activation, separate_up=pack(up_weight), gate=pack(gate_weight))
    return Chain(pack(down_weight), gating)
