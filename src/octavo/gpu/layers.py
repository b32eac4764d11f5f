"""Linear layers and gated MLPs on a GPU: torch does the GEMMs, and one Triton kernel does the gating."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from octavo.arrays import like, overlap
from octavo.devices import DeviceArray, torch_dtype
from octavo.formats import Format
from octavo.gpu.launch import DeviceLaunch, Memo, start
from octavo.gpu.numbers import put

_GATE_COLUMNS = 1024


class DeviceWeights:
    """A copy of one or more [out, in] matrices of one shape, stacked so that one GEMM serves them all.

    Raises FloatingPointError if a finite weight overflows the format `element`.
    """

    def __init__(self, matrices: Sequence[DeviceArray], biases: Sequence[DeviceArray | None], element: Format) -> None:
        self.format = element
        self.device = matrices[0].device
        self.outputs, self.inputs = matrices[0].shape
        self.matrix = torch.cat([matrix.tensor.to(torch_dtype(element.dtype)) for matrix in matrices])
        converted = any(matrix.dtype != element.dtype for matrix in matrices)
        if converted and self.matrix.isinf().sum() > sum(matrix.tensor.isinf().sum() for matrix in matrices):
            raise FloatingPointError
        self._biases: dict[torch.dtype, torch.Tensor] = {}  # in each dtype that a result can have; or empty
        if any(bias is not None for bias in biases):
            zeros = self.matrix.new_zeros(self.outputs)
            wide = torch.cat([(zeros if bias is None else bias.tensor).float() for bias in biases])
            self._biases = {dtype: wide.to(dtype) for dtype in (torch.float32, self.matrix.dtype)}

    def rows(self, indices: np.ndarray) -> Any:
        """Look up rows of the matrix, so that tied embeddings need no second copy."""
        return like(None, DeviceArray(self.matrix[indices], self.device))

    def apply(self, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """Compute `x @ matrix.T + bias`, for `x` [tokens, in].

        If `x` has the weights' dtype, or the weights are fp32, the result has that dtype and is written to any `out`.
        Otherwise the result is a new fp32 tensor.
        """
        if x.dtype == self.matrix.dtype or self.matrix.dtype == torch.float32:
            x = x.to(self.matrix.dtype)
            bias = self._biases.get(self.matrix.dtype)
            if bias is None:
                return torch.mm(x, self.matrix.T, out=out)
            return torch.addmm(bias, x, self.matrix.T, out=out)
        if self.matrix.dtype == torch.bfloat16:
            result = self._wide_product(x.bfloat16())
        else:
            # With f16 weights the activations must not be rounded or overflow. So each row is divided by a power of
            # two, which brings it into f16's range, and split into an f16 and the f16 remainder.
            divisor = x.abs().amax(1, keepdim=True).float().clamp(min=1e-30).log2().ceil().clamp(max=127).exp2()
            scaled = x / divisor
            high = scaled.half()
            terms = self._wide_product(torch.cat([high, (scaled - high).half()]))
            result = (terms[: len(x)] + terms[len(x) :]) * divisor
        return result + self._biases[torch.float32] if self._biases else result

    def _wide_product(self, x: torch.Tensor) -> torch.Tensor:
        """A 16-bit GEMM with an fp32 result. Torch has that only on CUDA, not where Triton is being interpreted."""
        return torch.mm(x, self.matrix.T, torch.float32) if x.is_cuda else x.float() @ self.matrix.T.float()


@triton.jit
def _gate(both: tl.tensor, out: tl.tensor, INNER: tl.constexpr, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Write `activation(gate) * up` to `out` [tokens, INNER], from `both` [tokens, gate or up, INNER].

    One program does WIDTH columns of one token.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    x = tl.load(both + 2 * row * INNER + columns, columns < INNER).to(tl.float32)
    up = tl.load(both + (2 * row + 1) * INNER + columns, columns < INNER).to(tl.float32)
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        x = tl.where(x < 0, 0.0, x)
    put(out + row * INNER + columns, x * up, columns < INNER)


def launch(
    x: DeviceArray, out: DeviceArray, last: DeviceWeights, gated: DeviceWeights | None = None, activation: str = ""
) -> DeviceLaunch:
    """`out = last(x)`, or `last(activation(gate(x)) * up(x))` where `gated` holds the gate and up weights."""
    # The last GEMM can write straight to `out` if that needs no conversion, and is not also the GEMM's input.
    direct = out.dtype == last.format.dtype and out.tensor.is_contiguous() and (gated or not overlap(x, out))

    @torch.inference_mode()
    def work(_: Memo) -> None:
        rows = x.tensor.reshape(-1, x.shape[-1])
        if gated:
            both = gated.apply(rows)
            grid = len(rows), triton.cdiv(gated.outputs, _GATE_COLUMNS)
            rows = both.new_empty(len(rows), gated.outputs)
            start(_gate, grid, both, rows, gated.outputs, activation, _GATE_COLUMNS)
        if direct:
            last.apply(rows, out.tensor.view(-1, last.outputs))
        else:
            out.tensor.copy_(last.apply(rows).view(out.shape))

    return DeviceLaunch(x.device).doing(work)
