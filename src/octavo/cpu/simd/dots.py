"""Dots: the multiply-and-add step of the floating-point GEMM microkernel, for each kind of instruction.

The microkernel computes `lhs @ panel`. The *lhs* is a few rows of activations, queries or softmax weights. The *panel*
is the stored operand: weights, keys or values. A packed panel's row `k // interleave` holds, column after column,
`interleave` neighbours along the summed axis, so that one 32-bit lane feeds a dot instruction.

There are two forms. In the *broadcast form* each lane accumulates one output column. In the form *along the lanes*,
several lanes accumulate parts of one column's sum, which suits a panel whose summed axis is contiguous.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from llvmlite import ir

from octavo.cpu.simd.codecs import CODECS
from octavo.cpu.simd.emit import FLOAT, INT32, builder, hold, target
from octavo.cpu.simd.scattered import RowPanel
from octavo.cpu.simd.shuffles import PIECE_BYTES, concatenate, load_interleaved
from octavo.cpu.simd.tile import Tile, fma
from octavo.cpu.simd.view import View
from octavo.formats import BF16, F32, I32, Format

Loader = Callable[[int], Tile]  # emits the load of one vector of an operand, given its number


@dataclass(frozen=True)
class Dot:
    """Fused multiply-add in fp32. It serves every format on every target, and rounds neither operand."""

    lhs: Format = F32  # the format in which the lhs must be stored
    depth: int = 1  # how many products one instruction adds into each lane

    def store_lhs(self, destination: View, tile: Tile) -> None:
        """Store fp32 numbers as part of an lhs."""
        destination.store(tile)

    def load_lhs(self, lhs: View) -> Tile:
        """Load `depth` elements of the lhs as one scalar, to be broadcast."""
        return lhs[0]

    def decode(self, stored: ir.Value, element: Format) -> Tile:
        """Turn one vector's worth of a panel's stored elements into the instruction's operand."""
        return CODECS[element].decode(Tile([stored]))

    def rhs_loader(self, panel: View | RowPanel, k: int) -> Loader:
        """Return a function that loads the nth vector of the panel's columns, at position `k` of the summed axis."""
        lanes = target().lanes
        element = panel.format
        if isinstance(panel, RowPanel):
            rows = [panel.row(k + number) for number in range(self.depth)]
            return lambda n: self.decode(load_interleaved([row.after(n * lanes) for row in rows], lanes), element)
        row = panel.row(k // element.interleave)
        if self.depth > 1:  # the instruction takes the interleaved elements as they are
            return lambda n: row.cast(I32).after(n * lanes).load(lanes)
        if decode_nth := CODECS[element].decode_nth:
            return lambda n: decode_nth(row.cast(I32).after(n * lanes).load(lanes), k % element.interleave)
        return lambda n: row.after(n * lanes).load(lanes)

    def multiply_add(self, lhs: Tile, rhs: Tile, sums: Tile) -> Tile:
        """Emit the instruction, for one vector of accumulators."""
        return fma(lhs, rhs, sums)

    def add_outer(self, sums: Tile, lhs: View, panel: View | RowPanel, k: int) -> Tile:
        """One step of the broadcast form: `sums[r, c] + lhs[r, k] * panel[k, c]`, over `depth` values of `k`."""
        return self._add_products(sums, lambda row: self.load_lhs(lhs.at(row, k)), self.rhs_loader(panel, k))

    def column_lanes(self, element: Format) -> int:
        """How many lanes one column takes in the form along the lanes."""
        return min(PIECE_BYTES // element.bytes // self.depth, target().lanes)

    def add_along(self, sums: Tile, lhs: View, pieces: Sequence[View]) -> Tile:
        """One step of the form along the lanes.

        `pieces` has, for each column, a short contiguous piece of the summed axis. Each is multiplied by the same
        piece of every row of `lhs`.
        """
        element = pieces[0].format
        lanes = self.column_lanes(element)
        columns_per_vector = target().lanes // lanes
        panel_piece = ir.VectorType(CODECS[element].stored, lanes * self.depth)
        lhs_piece = ir.VectorType(FLOAT if self.lhs is F32 else INT32, lanes)

        def load_lhs(row: int) -> Tile:
            return Tile([concatenate([lhs.row(row).read(lhs_piece)] * columns_per_vector)])

        def load_rhs(vector: int) -> Tile:
            columns = pieces[vector * columns_per_vector : (vector + 1) * columns_per_vector]
            return self.decode(concatenate([piece.read(panel_piece) for piece in columns]), element)

        return self._add_products(sums, load_lhs, load_rhs)

    def _add_products(self, sums: Tile, load_lhs: Loader, load_rhs: Loader) -> Tile:
        """Add `load_lhs(row) * load_rhs(vector)` to each accumulator, loading each operand once."""
        rows = sums.rows
        row_vectors = len(sums.parts) // rows
        # The operand with fewer vectors stays in registers while the other streams past it.
        if rows < row_vectors:
            order = [(row, vector) for vector in range(row_vectors) for row in range(rows)]
        else:
            order = [(row, vector) for row in range(rows) for vector in range(row_vectors)]
        lhs_of = cache(load_lhs)
        rhs_of = cache(load_rhs)
        accumulators = sums.vectors()
        for row, vector in order:
            at = row * row_vectors + vector
            rhs = rhs_of(vector)
            accumulators[at] = self.multiply_add(lhs_of(row), rhs, accumulators[at])
            hold(*accumulators[at].parts, *rhs.parts)
        return Tile([part for accumulator in accumulators for part in accumulator.parts], rows)


@dataclass(frozen=True, kw_only=True)
class PairDot(Dot):
    """Two bf16 products in each lane, summed in fp32, as by AVX-512's `vdpbf16ps`. The lhs is rounded to bf16."""

    instruction: Callable[[Tile, Tile, Tile], Tile]  # takes the arguments of `multiply_add`
    to_bf16: Callable[[ir.Value], ir.Value]  # rounds a vector of floats
    lhs: Format = BF16
    depth: int = 2

    def store_lhs(self, destination: View, tile: Tile) -> None:
        destination.store_encoded(tile.map(self.to_bf16))

    def load_lhs(self, lhs: View) -> Tile:
        return lhs.cast(I32)[0]

    def decode(self, stored: ir.Value, element: Format) -> Tile:
        return Tile([builder().bitcast(stored, ir.VectorType(INT32, stored.type.count // 2))])

    def multiply_add(self, lhs: Tile, rhs: Tile, sums: Tile) -> Tile:
        return self.instruction(lhs, rhs, sums)
