"""Integer dot products, on vectors whose 32-bit lanes hold four bytes each.

A *quad* is four consecutive positions of a GEMM's summed axis. One vector holds a quad of *codes*, the quantised
weights or cache entries, for one output column in each lane. The other operand, the *lhs*, is one row's quad of
int8 activations, repeated in every lane. A dot adds each lane's four products to that lane's accumulator.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, ClassVar

from llvmlite import ir

from octavo.cpu.simd.emit import INT8, INT16, INT32, builder, hold, target, unrolled
from octavo.cpu.simd.math import ROUNDER
from octavo.cpu.simd.shuffles import concatenate
from octavo.cpu.simd.tile import Tile, coerce, fma, shuffle, zeros
from octavo.cpu.simd.view import View

SMALLEST_SCALED = 1e-30  # do not divide by a smaller magnitude to get a quantisation scale, as that could overflow

# Operands are passed as functions that emit their loads. Each is then loaded where it is used, which matters
# because the accumulators leave no register free to keep it.
LoadCodes = Callable[[int], Tile]  # (quad) -> the codes of every column
LoadLhs = Callable[[int, int], Tile]  # (row, quad) -> those four activations, in every lane
LoadStart = Callable[[int], Tile] | None  # (row) -> the first value of its accumulators, in every lane
LoadFactors = Callable[[], Tile] | None  # () -> an integer factor for every column, as `spread` gives it
LoadFactor = Callable[[], ir.Value] | None  # () -> one vector of those


def seen_as(element: ir.IntType, vector: ir.Value) -> ir.Value:
    """Reinterpret a vector's bits as integers of another width."""
    count = vector.type.count * vector.type.element.width // element.width
    return builder().bitcast(vector, ir.VectorType(element, count))


def byte_vector(numbers: Sequence[int]) -> ir.Value:
    return ir.Constant(ir.VectorType(INT8, len(numbers)), list(numbers))


def add_all(vectors: Sequence[ir.Value]) -> ir.Value:
    return reduce(builder().add, vectors)


def _add_neighbours(vector: ir.Value) -> ir.Value:
    """Add each even element to the odd one after it, which gives half as many 32-bit sums."""
    count = vector.type.count
    kind = ir.VectorType(INT32, count // 2)
    even = builder().sext(shuffle(vector, vector, range(0, count, 2)), kind)
    odd = builder().sext(shuffle(vector, vector, range(1, count, 2)), kind)
    return builder().add(even, odd)


@dataclass(frozen=True)
class ByteDot:
    """Exact sums of products of bytes, for lhs bytes from -127 to 127.

    This class uses plain vector arithmetic. A target with a dot instruction overrides `add`, and perhaps `finish`.
    """

    quads: int = 1  # how many quads one `add` takes
    sums_in_int16: ClassVar[bool] = False  # whether the accumulators are 16 bits wide until `finish` widens them
    bounds_pairs: ClassVar[bool] = False  # whether each pair of lhs bytes must have magnitudes that total at most 128

    def spread(self, factors: Tile) -> Tile:
        """Put integer factors, from -128 to 127, in the form in which `multiply` takes them."""
        return factors

    def add(self, sums: ir.Value, codes: Sequence[ir.Value], lhs: Sequence[ir.Value], factor: LoadFactor) -> ir.Value:
        """Add products to one vector of accumulators. `codes` and `lhs` each have a vector for each of `quads`."""
        wide = ir.VectorType(INT16, codes[0].type.count)
        products = builder().mul(builder().sext(codes[0], wide), builder().sext(lhs[0], wide))
        return builder().add(sums, _add_neighbours(_add_neighbours(products)))

    def finish(self, sums: ir.Value, factor: LoadFactor) -> ir.Value:
        """Turn the accumulators that `add` keeps into a 32-bit sum in each lane.

        Both methods get the factor, and exactly one of them must apply it.
        """
        return builder().mul(sums, factor()) if factor else sums

    def accumulate(self, sums: Tile, codes: LoadCodes, lhs: LoadLhs, quads: range, factors: LoadFactors = None) -> Tile:
        """Add the products of these quads to unfinished accumulators [rows, columns]."""
        parts = list(sums.parts)
        row_vectors = len(parts) // sums.rows
        for first in quads[:: self.quads]:
            step = range(first, first + self.quads)
            codes_by_quad = [[seen_as(INT8, part) for part in codes(quad).parts] for quad in step]
            codes_by_vector = list(zip(*codes_by_quad, strict=True))
            for row in range(sums.rows):
                row_lhs = [seen_as(INT8, lhs(row, quad).parts[0]) for quad in step]
                for vector, vector_codes in enumerate(codes_by_vector):
                    at = row * row_vectors + vector
                    parts[at] = self.add(parts[at], vector_codes, row_lhs, _factor_of(factors, vector))
                    if sums.rows > 1:
                        hold(parts[at], *vector_codes)
        return Tile([seen_as(INT32, part) for part in parts], sums.rows)

    def multiply(
        self,
        codes: LoadCodes,
        lhs: LoadLhs,
        rows: int,
        columns: int,
        quads: range,
        factors: LoadFactors,
        start: LoadStart = None,
    ) -> Tile:
        """Return the finished int32 sums [rows, columns] over these quads.

        They are either multiplied by each column's factor or added to each row's `start`, but not both.
        """
        zero = zeros(rows, columns).reinterpret(INT32)
        row_vectors = len(zero.parts) // rows
        initial = zero
        if start:
            initial = Tile([part for row in range(rows) for part in start(row).parts * row_vectors], rows)
        # A 16-bit accumulator has no room for the initial value, which is then added last.
        sums = self.accumulate(zero if self.sums_in_int16 else initial, codes, lhs, quads, factors)
        finished = [self.finish(part, _factor_of(factors, at % row_vectors)) for at, part in enumerate(sums.parts)]
        if self.sums_in_int16:
            return Tile(finished, rows) + initial
        return Tile(finished, rows)


class WordDot(ByteDot):
    """The same product for lanes that hold two 16-bit numbers. Codes are not negative, and take no factor."""

    def add(self, sums: ir.Value, codes: Sequence[ir.Value], lhs: Sequence[ir.Value], factor: LoadFactor) -> ir.Value:
        code_pairs = Tile([seen_as(INT32, codes[0])])
        lhs_pairs = Tile([seen_as(INT32, lhs[0])])
        shifted = lhs_pairs >> 16
        low = lhs_pairs.astype(INT16).astype(INT32)  # narrowing and widening extends the sign
        high = shifted.astype(INT16).astype(INT32)
        return (Tile([sums]) + (code_pairs & 0xFFFF) * low + (code_pairs >> 16) * high).parts[0]


def _factor_of(factors: LoadFactors, vector: int) -> LoadFactor:
    if factors is None:
        return None
    return lambda: factors().parts[vector]


def unpack_codes(words: Tile, bits: int, upper: int) -> Tile:
    """Unpack codes of 4 or 8 `bits` that are stored in pairs: the first of each pair or, if `upper`, the second.

    Each code ends in the low half of the byte or 16-bit word that held its pair.
    """
    shift = bits if upper else 0
    mask = 0x0F0F if bits == 4 else 0xFF
    halves = words.map(partial(seen_as, INT16))
    return ((halves >> shift) & mask).map(partial(seen_as, INT32))


def repeated_word(memory: View) -> Tile:
    """Load the four bytes at `memory` into every lane of one vector."""
    return Tile([coerce(Tile([memory.read(INT32)]), ir.VectorType(INT32, target().lanes))])


@unrolled
def widen_bytes(memory: View, columns: int, signed: bool, shift: int = 0, mask: int = 0xFF) -> Tile:
    """Load `columns` bytes as int32. From unsigned bytes, `shift` and `mask` can select a bit field."""
    stored = memory.load(columns)
    if signed:
        return stored.astype(INT32)
    return (stored.zero_extended(INT32) >> shift) & mask


@unrolled
def store_rounded(memory: View, numbers: Tile, factor: Any, size: int = 1) -> Tile:
    """Store `numbers * factor` as the nearest signed integers of `size` bytes.

    Returns those integers plus `ROUNDER`, as floats, whose low bits are the integers.
    """
    shifted = fma(numbers, factor, ROUNDER)
    integers = Tile([concatenate(shifted.parts)]).reinterpret(INT32).astype(ir.IntType(8 * size))
    memory.write(integers.parts[0])
    return shifted
