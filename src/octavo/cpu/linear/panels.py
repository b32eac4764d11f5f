"""Weights, packed for the tile product."""

from collections.abc import Sequence
from functools import cached_property
from typing import NoReturn, Self

import numpy as np

from octavo.cpu.gemm import stripes
from octavo.cpu.gemm.microkernel import DEPTH_STEP
from octavo.cpu.gemm.stripes import PANEL_COLUMNS
from octavo.cpu.runtime.memory import address_of, allocate, round_up
from octavo.cpu.simd import Bytes, Floats, Record
from octavo.devices import CPU
from octavo.formats import Format, Quantised
from octavo.ggml import holds_blocks, inputs_of, quantise

_STAGED_WEIGHTS = 1 << 19  # are packed together: enough to hide NumPy's overheads, and few enough for the L2 cache


class Weights(Record):
    panels: Bytes
    bias: Floats
    count: int  # of one expert's panels
    panel_bytes: int
    depth: int
    outputs: int


class Panels:
    """One or more [out, in] matrices of one shape, as panels of 64 outputs that are each contiguous.

    Several matrices share each panel's columns equally, so that a gate lies beside its up projection.
    Matrices [experts, out, in] give each expert's panels in turn.
    """

    device = CPU

    def __init__(self, matrices: Sequence[np.ndarray], biases: Sequence[np.ndarray | None], element: Format) -> None:
        stacks = [matrix if matrix.ndim == 3 else matrix[None] for matrix in matrices]
        self.format, (self.experts, self.outputs, _) = element, stacks[0].shape
        self.inputs = inputs_of(stacks[0], element)
        self.depth, self._share = round_up(self.inputs, DEPTH_STEP), PANEL_COLUMNS // len(matrices)
        self.count = -(-self.outputs // self._share)
        if isinstance(element, Quantised):
            panel_bytes = self.depth // element.block * stripes.striping(element).block * PANEL_COLUMNS
        else:
            panel_bytes = self.depth * element.bytes * PANEL_COLUMNS
        self.memory = allocate(self.experts * self.count * panel_bytes).reshape(-1, panel_bytes)
        together = max(1, _STAGED_WEIGHTS // (self.depth * PANEL_COLUMNS))
        for expert, own in enumerate(np.split(self.memory, self.experts)):
            for first in range(0, self.count, together):
                self._pack(own[first : first + together], [stack[expert, first * self._share :] for stack in stacks])
        padded = np.zeros((len(matrices), self.count * self._share), np.float32)
        for row, bias in zip(padded, biases, strict=True):
            row[: self.outputs] = 0 if bias is None else bias
        self.bias = np.ascontiguousarray(padded.reshape(len(matrices), self.count, self._share).swapaxes(0, 1))
        addresses = address_of(self.memory), address_of(self.bias)
        self.record = Weights.pack(*addresses, self.count, panel_bytes, self.depth, self.outputs)

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # it never changes

    def __reduce__(self) -> NoReturn:
        raise TypeError("a layer cannot be pickled, as its kernels hold its addresses; make it again from its weights")

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """Rows of a lone matrix, so that tied embeddings need no second copy."""
        if isinstance(self.format, Quantised):
            return stripes.decode_rows(self._sections, indices, self.format)
        words = self._words(self.memory)[indices // PANEL_COLUMNS, :, indices % PANEL_COLUMNS]
        return np.ascontiguousarray(words).view(self.format.dtype)[:, : self.inputs]

    def unpacked(self, number: int) -> np.ndarray:
        """One of the float matrices again, as [experts, out, in]."""
        words = self._words(self.memory)[..., number * self._share : (number + 1) * self._share]
        rows = words.swapaxes(1, 2).copy().view(self.format.dtype).reshape(self.experts, -1, self.depth)
        return np.ascontiguousarray(rows[:, : self.outputs, : self.inputs])

    @cached_property
    def _sections(self) -> tuple[np.ndarray, ...]:
        assert isinstance(self.format, Quantised)
        return stripes.sections_of(self.memory, self.format)

    def _words(self, panels: np.ndarray) -> np.ndarray:
        """Neighbours that are interleaved move as one word, which makes packing a plain transpose."""
        return panels.view(f"u{self.format.bytes * self.format.interleave}").reshape(len(panels), -1, PANEL_COLUMNS)

    def _pack(self, panels: np.ndarray, matrices: Sequence[np.ndarray]) -> None:
        element, share = self.format, self._share
        width = self.depth // element.block * element.ggml_bytes if isinstance(element, Quantised) else self.depth
        staged = np.zeros((len(panels), len(matrices), share, width), element.dtype)
        for number, matrix in enumerate(matrices):
            rows = matrix[: len(panels) * share]
            if isinstance(element, Quantised) and not holds_blocks(rows):
                rows = quantise(rows, element)
            for panel, first in zip(staged, range(0, len(rows), share), strict=True):
                panel[number, : len(rows) - first, : rows.shape[1]] = rows[first : first + share]
        if isinstance(element, Quantised):
            stripes.pack(panels, staged.reshape(-1, width), element)
        else:
            words = self._words(panels)
            words[:] = staged.reshape(len(panels), PANEL_COLUMNS, -1).view(words.dtype).swapaxes(1, 2)
