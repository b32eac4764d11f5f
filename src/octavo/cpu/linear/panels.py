"""A layer's weights, packed once into the panels that the GEMM's microkernels read."""

from collections.abc import Sequence
from functools import cached_property
from typing import NoReturn, Self

import numpy as np

from octavo.cpu.gemm import stripes
from octavo.cpu.gemm.microkernel import DEPTH_STEP
from octavo.cpu.gemm.stripes import PANEL_COLUMNS
from octavo.cpu.runtime.memory import address_of, allocate, round_up
from octavo.cpu.simd import Bytes, Record
from octavo.devices import CPU
from octavo.formats import Format, Quantised
from octavo.ggml import holds_blocks, inputs_of, quantise

# This many weights are packed at a time: enough to hide NumPy's overheads, and few enough for the L2 cache.
_STAGED_WEIGHTS = 1 << 19


class PanelWeights(Record):
    """`Panels`, as a kernel sees them."""

    panels: Bytes  # [expert, panel, panel_bytes]
    count: int  # of one expert's panels
    panel_bytes: int
    depth: int  # the inputs, rounded up to DEPTH_STEP


class Panels:
    """One or more [out, in] matrices of one shape, as panels that each hold 64 outputs' weights contiguously.

    A panel of floats is [in / interleave][64 columns][interleave]; `gemm/stripes.py` describes a quantised one. The
    padding is zeros. Several matrices share each panel's columns equally, so that a gate lies beside its up projection.
    Matrices [experts, out, in] give each expert's panels in turn.
    """

    device = CPU

    def __init__(self, matrices: Sequence[np.ndarray], biases: Sequence[np.ndarray | None], element: Format) -> None:
        stacks = [matrix if matrix.ndim == 3 else matrix[None] for matrix in matrices]
        self.format = element
        self.experts, self.outputs, _ = stacks[0].shape
        self.inputs = inputs_of(stacks[0], element)
        self.depth = round_up(self.inputs, DEPTH_STEP)
        self._share = PANEL_COLUMNS // len(matrices)  # each matrix's columns in a panel
        self.count = -(-self.outputs // self._share)  # of one expert's panels

        if isinstance(element, Quantised):
            panel_bytes = self.depth // element.block * stripes.striping(element).block * PANEL_COLUMNS
        else:
            panel_bytes = self.depth * element.bytes * PANEL_COLUMNS
        self.memory = allocate(self.experts * self.count * panel_bytes).reshape(-1, panel_bytes)
        panels_at_once = max(1, _STAGED_WEIGHTS // (self.depth * PANEL_COLUMNS))
        for expert, panels in enumerate(np.split(self.memory, self.experts)):
            for first in range(0, self.count, panels_at_once):
                remaining_rows = [stack[expert, first * self._share :] for stack in stacks]
                self._pack(panels[first : first + panels_at_once], remaining_rows)

        self.bias = self._pack_biases(biases)
        self.bias_address = address_of(self.bias)
        self.record = PanelWeights.pack(
            panels=address_of(self.memory), count=self.count, panel_bytes=panel_bytes, depth=self.depth
        )

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # packed weights never change

    def __reduce__(self) -> NoReturn:
        raise TypeError("a layer cannot be pickled, as its kernels hold its addresses; make it again from its weights")

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """Look up rows in panels of a single matrix, so that tied embeddings need no second copy.

        Floats keep their format, and quantised weights are decoded to fp32.
        """
        if isinstance(self.format, Quantised):
            return stripes.decode_rows(self._sections, indices, self.format)
        words = self._words(self.memory)[indices // PANEL_COLUMNS, :, indices % PANEL_COLUMNS]
        return np.ascontiguousarray(words).view(self.format.dtype)[:, : self.inputs]

    def unpacked(self, number: int) -> np.ndarray:
        """A copy of the matrix with this number, as [experts, out, in]. The format must be a float."""
        words = self._words(self.memory)[..., number * self._share : (number + 1) * self._share]
        rows = words.swapaxes(1, 2).copy().view(self.format.dtype).reshape(self.experts, -1, self.depth)
        return np.ascontiguousarray(rows[:, : self.outputs, : self.inputs])

    @cached_property
    def _sections(self) -> stripes.Sections:
        assert isinstance(self.format, Quantised)
        return stripes.sections_of(self.memory, self.format)

    def _words(self, panels: np.ndarray) -> np.ndarray:
        """Float panels as [panel, in / interleave, column], where interleaved neighbours move together as one word."""
        return panels.view(f"u{self.format.bytes * self.format.interleave}").reshape(len(panels), -1, PANEL_COLUMNS)

    def _pack_biases(self, biases: Sequence[np.ndarray | None]) -> np.ndarray:
        """The fp32 bias of every column of every panel. It is zero where a matrix has none."""
        padded = np.zeros((len(biases), self.count * self._share), np.float32)
        for row, bias in zip(padded, biases, strict=True):
            if bias is not None:
                row[: self.outputs] = bias
        return np.ascontiguousarray(padded.reshape(len(biases), self.count, self._share).swapaxes(0, 1))

    def _pack(self, panels: np.ndarray, matrices: Sequence[np.ndarray]) -> None:
        """Fill `panels` from the first rows of each matrix, which are converted or quantised on the way."""
        element = self.format
        share = self._share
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
