"""Weights, packed for the tile product."""

from collections.abc import Sequence
from typing import NoReturn, Self

import numpy as np

from octavo.cpu.product import DEPTH_STEP
from octavo.cpu.runtime.memory import address_of, allocate, round_up
from octavo.cpu.simd import Bytes, Floats, Record
from octavo.devices import CPU
from octavo.formats import Format

PANEL_COLUMNS = 64


class Weights(Record):
    panels: Bytes
    bias: Floats
    count: int
    depth: int
    outputs: int


class Panels:
    """One or more [out, in] matrices of one shape, as panels of 64 outputs that are each contiguous.

    Several matrices share each panel's columns equally, so that a gate lies beside its up projection.
    """

    device = CPU

    def __init__(self, matrices: Sequence[np.ndarray], biases: Sequence[np.ndarray | None], element: Format) -> None:
        self.format = element
        self.outputs, self.inputs = matrices[0].shape
        self.depth = round_up(self.inputs, DEPTH_STEP)
        share = PANEL_COLUMNS // len(matrices)
        self.count = -(-self.outputs // share)
        # Neighbours that are interleaved move as one word, which makes packing a plain transpose.
        word = np.dtype(f"u{element.bytes * element.interleave}")
        memory = allocate(self.count * self.depth * PANEL_COLUMNS * element.bytes)
        self.words = memory.view(word).reshape(self.count, -1, PANEL_COLUMNS)
        for number, panel in enumerate(self.words):
            staged = np.zeros((len(matrices), share, self.depth), element.dtype)
            for part, matrix in zip(staged, matrices, strict=True):
                rows = matrix[number * share : (number + 1) * share]
                part[: len(rows), : self.inputs] = rows
            panel[:] = staged.reshape(PANEL_COLUMNS, -1).view(word).T
        padded = np.zeros((len(matrices), self.count * share), np.float32)
        for row, bias in zip(padded, biases, strict=True):
            row[: self.outputs] = 0 if bias is None else bias
        self.bias = np.ascontiguousarray(padded.reshape(len(matrices), self.count, share).swapaxes(0, 1))
        self.record = Weights.pack(address_of(memory), address_of(self.bias), self.count, self.depth, self.outputs)

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # it never changes

    def __reduce__(self) -> NoReturn:
        raise TypeError("a layer cannot be pickled, as its kernels hold its addresses; make it again from its weights")

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """Rows of a lone matrix, so that tied embeddings need no second copy."""
        words = self.words[indices // PANEL_COLUMNS, :, indices % PANEL_COLUMNS]
        return np.ascontiguousarray(words).view(self.format.dtype)[:, : self.inputs]
