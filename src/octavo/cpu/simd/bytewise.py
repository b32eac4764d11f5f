"""Vectors whose 32-bit lanes are four bytes each, and their dots."""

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

SMALLEST_SCALED = 1e-30  # a smaller number's reciprocal could overflow

Codes = Callable[[int], Tile]  # a quad's, for every column
Left = Callable[[int, int], Tile]  # a row's quad, in every lane
Start = Callable[[int], Tile] | None  # a row's, in every lane
Factors = Callable[[], Tile] | None  # loaded at each use, as no register is free to keep them
Factor = Callable[[], ir.Value] | None


def seen_as(element: ir.IntType, vector: ir.Value) -> ir.Value:
    count = vector.type.count * vector.type.element.width // element.width
    return builder().bitcast(vector, ir.VectorType(element, count))


def byte_vector(numbers: Sequence[int]) -> ir.Value:
    return ir.Constant(ir.VectorType(INT8, len(numbers)), list(numbers))


def add_all(vectors: Sequence[ir.Value]) -> ir.Value:
    return reduce(builder().add, vectors)


def _add_neighbours(vector: ir.Value) -> ir.Value:
    kind = ir.VectorType(INT32, vector.type.count // 2)
    return add_all([builder().sext(shuffle(vector, vector, range(n, 2 * kind.count, 2)), kind) for n in (0, 1)])


@dataclass(frozen=True)
class ByteDot:
    """Exact sums of products of bytes, in plain arithmetic. The left ones are from -127 to 127."""

    quads: int = 1  # that `add` takes
    keeps_halves: ClassVar[bool] = False  # its sums are 16 bits wide until they are finished
    bounds_pairs: ClassVar[bool] = False  # each two left bytes must add up to at most 128, either way

    def spread(self, factors: Tile) -> Tile:
        """Integers from -128 to 127, in the form that `multiply` takes them."""
        return factors

    def add(self, sums: ir.Value, codes: Sequence[ir.Value], lefts: Sequence[ir.Value], factor: Factor) -> ir.Value:
        wide = ir.VectorType(INT16, codes[0].type.count)
        products = builder().mul(builder().sext(codes[0], wide), builder().sext(lefts[0], wide))
        return builder().add(sums, _add_neighbours(_add_neighbours(products)))

    def finish(self, sums: ir.Value, factor: Factor) -> ir.Value:
        """From whatever form `add` keeps them in, to a 32-bit sum in each lane. One of the two applies `factor`."""
        return builder().mul(sums, factor()) if factor else sums

    def accumulate(self, sums: Tile, codes: Codes, left: Left, quads: range, factors: Factors = None) -> Tile:
        """Add to unfinished sums [rows, columns] the codes of these quads times each row's four bytes."""
        parts, vectors = list(sums.parts), len(sums.parts) // sums.rows
        for first in quads[:: self.quads]:
            step = range(first, first + self.quads)
            rights = list(zip(*([seen_as(INT8, part) for part in codes(quad).parts] for quad in step), strict=True))
            for row in range(sums.rows):
                lefts = [seen_as(INT8, left(row, quad).parts[0]) for quad in step]
                for vector, own in enumerate(rights):
                    at = row * vectors + vector
                    parts[at] = self.add(parts[at], own, lefts, _factor(factors, vector))
                    if sums.rows > 1:
                        hold(parts[at], *own)
        return Tile([seen_as(INT32, part) for part in parts], sums.rows)

    def multiply(
        self, codes: Codes, left: Left, rows: int, columns: int, quads: range, factors: Factors, start: Start = None
    ) -> Tile:
        """The finished sums of these quads alone, either times each column's factor or plus each row's `start`."""
        none = zeros(rows, columns).reinterpret(INT32)
        vectors = len(none.parts) // rows
        first = Tile([part for row in range(rows) for part in start(row).parts * vectors], rows) if start else none
        sums = self.accumulate(none if self.keeps_halves else first, codes, left, quads, factors)
        sums = Tile([self.finish(part, _factor(factors, at % vectors)) for at, part in enumerate(sums.parts)], rows)
        return sums + first if self.keeps_halves else sums


class WordDot(ByteDot):
    """The same for lanes that hold two 16-bit numbers. Codes are not negative, and take no factor."""

    def add(self, sums: ir.Value, codes: Sequence[ir.Value], lefts: Sequence[ir.Value], factor: Factor) -> ir.Value:
        code, left = (Tile([seen_as(INT32, vectors[0])]) for vectors in (codes, lefts))
        low, high = (half.astype(INT16).astype(INT32) for half in (left, left >> 16))
        return (Tile([sums]) + (code & 0xFFFF) * low + (code >> 16) * high).parts[0]


def _factor(factors: Factors, vector: int) -> Factor:
    return factors and (lambda: factors().parts[vector])


def low_fields(words: Tile, bits: int, upper: int) -> Tile:
    """The lower `bits` of each lane of twice as many or, if `upper`, the others."""
    halves = words.map(partial(seen_as, INT16))
    return (halves >> bits * upper & (0x0F0F if bits == 4 else 0xFF)).map(partial(seen_as, INT32))


def repeated_word(memory: View) -> Tile:
    """The four bytes here, in every lane."""
    return Tile([coerce(Tile([memory.read(INT32)]), ir.VectorType(INT32, target().lanes))])


@unrolled
def widen_bytes(memory: View, columns: int, signed: bool, shift: int = 0, mask: int = 0xFF) -> Tile:
    stored = memory.load(columns)
    return stored.astype(INT32) if signed else stored.zero_extended(INT32) >> shift & mask


@unrolled
def store_rounded(memory: View, numbers: Tile, factor: Any, size: int = 1) -> Tile:
    """Store `numbers * factor` as the nearest signed integers of `size` bytes, and return those plus `ROUNDER`."""
    shifted = fma(numbers, factor, ROUNDER)
    memory.write(Tile([concatenate(shifted.parts)]).reinterpret(INT32).astype(ir.IntType(8 * size)).parts[0])
    return shifted
