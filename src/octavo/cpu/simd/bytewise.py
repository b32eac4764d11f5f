"""Tiles of 32-bit lanes, seen as four bytes each."""

from collections.abc import Sequence
from functools import reduce

from llvmlite import ir

from octavo.cpu.simd.emit import INT8, INT32, builder, target, unrolled
from octavo.cpu.simd.tile import Tile, coerce, shuffle
from octavo.cpu.simd.view import View


def seen_as(element: ir.IntType, vector: ir.Value) -> ir.Value:
    count = vector.type.count * vector.type.element.width // element.width
    return builder().bitcast(vector, ir.VectorType(element, count))


def byte_vector(numbers: Sequence[int]) -> ir.Value:
    return ir.Constant(ir.VectorType(INT8, len(numbers)), list(numbers))


def add_all(vectors: Sequence[ir.Value]) -> ir.Value:
    return reduce(builder().add, vectors)


def add_neighbours(vector: ir.Value, wider: ir.IntType) -> ir.Value:
    """Each pair's sum, sign-extended."""
    kind = ir.VectorType(wider, vector.type.count // 2)
    return add_all([builder().sext(shuffle(vector, vector, range(n, 2 * kind.count, 2)), kind) for n in (0, 1)])


@unrolled
def repeated_word(memory: View) -> Tile:
    """The four bytes here, in every lane."""
    return Tile([coerce(Tile([memory.read(INT32)]), ir.VectorType(INT32, target().lanes))])


@unrolled
def bytes_to_floats(memory: View, columns: int, signed: bool, shift: int = 0, mask: int = 0xFF) -> Tile:
    stored = memory.load(columns)
    return (stored.astype(INT32) if signed else stored.zero_extended(INT32) >> shift & mask).to_floats()


@unrolled
def store_rounded(memory: View, numbers: Tile) -> Tile:
    """Store floats from -127 to 127 as the nearest signed bytes, and return those as floats."""
    shifted = numbers + 1.5 * 2**23  # which leaves the whole number in the low bits
    memory.store(shifted.reinterpret(INT32).astype(INT8))
    return shifted - 1.5 * 2**23
