"""Vectors whose 32-bit lanes are four bytes each, and their dots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from llvmlite import ir

from octavo.cpu.simd.emit import INT8, INT16, INT32, builder, hold, target, unrolled
from octavo.cpu.simd.tile import Tile, coerce, shuffle
from octavo.cpu.simd.view import View

Factor = Callable[[], ir.Value] | None  # loaded at each use, as no register is free to keep it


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

    rows: int = 6  # of a tile
    quads: int = 1  # that `add` takes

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

    def multiply(
        self,
        codes: Callable[[int], Tile],
        left: Callable[[int, int], Tile],
        rows: int,
        quads: range,
        factors: Callable[[], Tile] | None = None,
    ) -> Tile:
        """[rows, columns]: the sum over these quads of their codes times each row's four bytes, times the factors."""

        def factor(vector: int) -> Factor:
            return factors and (lambda: factors().parts[vector])

        words, sums = ir.VectorType(INT32, target().lanes), dict[tuple[int, int], ir.Value]()
        for first in quads[:: self.quads]:
            step = range(first, first + self.quads)
            rights = list(zip(*([seen_as(INT8, part) for part in codes(quad).parts] for quad in step), strict=True))
            for row in range(rows):
                lefts = [seen_as(INT8, left(row, quad).parts[0]) for quad in step]
                for vector, own in enumerate(rights):
                    so_far = sums.get((row, vector), ir.Constant(words, None))
                    sums[row, vector] = self.add(so_far, own, lefts, factor(vector))
                    if rows > 1:
                        hold(sums[row, vector], *own)
        return Tile([self.finish(total, factor(vector)) for (_, vector), total in sums.items()], rows)


def repeated_word(memory: View) -> Tile:
    """The four bytes here, in every lane."""
    return Tile([coerce(Tile([memory.read(INT32)]), ir.VectorType(INT32, target().lanes))])


@unrolled
def widen_bytes(memory: View, columns: int, signed: bool, shift: int = 0, mask: int = 0xFF) -> Tile:
    stored = memory.load(columns)
    return stored.astype(INT32) if signed else stored.zero_extended(INT32) >> shift & mask


@unrolled
def store_rounded(memory: View, numbers: Tile) -> Tile:
    """Store floats from -127 to 127 as the nearest signed bytes, and return those as floats."""
    shifted = numbers + 1.5 * 2**23  # which leaves the whole number in the low bits
    memory.store(shifted.reinterpret(INT32).astype(INT8))
    return shifted - 1.5 * 2**23
