"""Tiles: rows of numbers held in vector registers. An operation on a tile emits one instruction for each vector."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Self

from llvmlite import ir

from octavo.cpu.simd.emit import BIT, FLOAT, INT32, INT64, Value, aggregate, builder, intrinsic, target, unrolled

GRANULE = 16  # a tile's columns are a multiple of this, which every target's lanes divide

Combine = Callable[["Tile", "Tile"], "Tile"]  # an elementwise operation, such as `maximum`


def element_of(kind: ir.Type) -> ir.Type:
    """The type of a vector's elements, or a scalar's own type."""
    return kind.element if isinstance(kind, ir.VectorType) else kind


def shaped_like(kind: ir.Type, element: ir.Type) -> ir.Type:
    """The type with as many lanes as `kind`, and these elements."""
    return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element


def shuffle(first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """Pick `lanes` from the concatenation of two vectors."""
    return builder().shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes)))


def coerce(number: Any, kind: ir.Type) -> ir.Value:
    """Convert a Python number or a scalar to `kind`, repeating it in each lane if that is a vector's type."""
    element = element_of(kind)
    if not isinstance(number, Tile):
        constant = ir.Constant(element, float(number) if element == FLOAT else number)
        return ir.Constant(kind, [constant] * kind.count) if isinstance(kind, ir.VectorType) else constant
    [value] = number.astype(element).parts
    if not isinstance(kind, ir.VectorType):
        return value
    vector = builder().insert_element(ir.Constant(kind, ir.Undefined), value, INT32(0))
    return shuffle(vector, vector, [0] * kind.count)


def _arithmetic(on_floats: str = "", on_integers: str = "", reflected: bool = False) -> Callable[[Any, Any], "Tile"]:
    """Make one of `Tile`'s operators from the names of the IR builder's methods."""

    def emit(x: ir.Value, y: ir.Value) -> ir.Value:
        return getattr(builder(), on_floats if element_of(x.type) == FLOAT else on_integers)(x, y)

    return (lambda x, y: lanewise(emit, y, x)) if reflected else (lambda x, y: lanewise(emit, x, y))


def _comparison(sign: str) -> Callable[[Any, Any], "Tile"]:
    """Make one of `Tile`'s comparisons. Integers are signed, and any comparison with a NaN is false."""

    def emit(x: ir.Value, y: ir.Value) -> ir.Value:
        if element_of(x.type) == FLOAT:
            return builder().fcmp_ordered(sign, x, y)
        return builder().icmp_signed(sign, x, y)

    return lambda x, y: lanewise(emit, x, y)


class Tile(Value):
    """Floats, integers or truth values in registers: either `rows` rows of vectors, or one scalar, which broadcasts.

    An `@unrolled` function gets a `@native` caller's run-time numbers as scalar tiles. A tile never changes; its
    operations return new ones.
    """

    def __init__(self, parts: Sequence[ir.Value], rows: int = 1) -> None:
        self.parts = list(parts)  # LLVM values of one type, row after row
        self.rows = rows

    @property
    def traits(self) -> int:
        return self.rows

    def to_ir(self) -> ir.Value:
        return self.parts[0] if self.is_scalar else aggregate(ir.ArrayType(self.kind, len(self.parts)), self.parts)

    @classmethod
    def from_ir(cls, value: ir.Value, traits: int) -> Self:
        return cls([builder().extract_value(value, index) for index in range(value.type.count)], traits)

    @property
    def kind(self) -> ir.Type:
        """The LLVM type of each part."""
        return self.parts[0].type

    @property
    def is_scalar(self) -> bool:
        return not isinstance(self.kind, ir.VectorType)

    @property
    def columns(self) -> int:
        return len(self.parts) // self.rows * self.kind.count

    def row(self, index: int) -> "Tile":
        count = len(self.parts) // self.rows
        return Tile(self.parts[index * count : (index + 1) * count])

    def vectors(self) -> list["Tile"]:
        """Each vector as a tile of its own, row after row."""
        return [Tile([part]) for part in self.parts]

    def map(self, emit: Callable[[ir.Value], ir.Value]) -> "Tile":
        """Apply a function of LLVM values to each part."""
        return Tile([emit(part) for part in self.parts], self.rows)

    def astype(self, element: ir.Type) -> "Tile":
        """Convert the values to another type. Integers are taken as signed, and floats cannot become integers."""
        source = element_of(self.kind)
        kind = shaped_like(self.kind, element)
        if source == element:
            return self
        if isinstance(element, ir.IntType):
            convert = builder().sext if element.width > source.width else builder().trunc
        elif isinstance(source, ir.IntType):
            convert = builder().sitofp
        else:
            convert = builder().fpext if source == ir.HalfType() else builder().fptrunc
        return self.map(lambda part: convert(part, kind))

    def zero_extended(self, element: ir.Type) -> "Tile":
        """Widen integers, taking them as unsigned."""
        return self.map(lambda part: builder().zext(part, shaped_like(self.kind, element)))

    def reinterpret(self, element: ir.Type) -> "Tile":
        """See the same bits as another type of the same width."""
        return self.map(lambda part: builder().bitcast(part, shaped_like(self.kind, element)))

    __add__ = _arithmetic(on_floats="fadd", on_integers="add")
    __radd__ = _arithmetic(on_floats="fadd", on_integers="add", reflected=True)
    __sub__ = _arithmetic(on_floats="fsub", on_integers="sub")
    __rsub__ = _arithmetic(on_floats="fsub", on_integers="sub", reflected=True)
    __mul__ = _arithmetic(on_floats="fmul", on_integers="mul")
    __rmul__ = _arithmetic(on_floats="fmul", on_integers="mul", reflected=True)
    __truediv__ = _arithmetic(on_floats="fdiv")
    __rtruediv__ = _arithmetic(on_floats="fdiv", reflected=True)
    __floordiv__ = _arithmetic(on_integers="udiv")  # unsigned, as these two are for indices, which are never negative
    __mod__ = _arithmetic(on_integers="urem")
    __and__ = _arithmetic(on_integers="and_")
    __or__ = _arithmetic(on_integers="or_")
    __xor__ = _arithmetic(on_integers="xor")
    __lshift__ = _arithmetic(on_integers="shl")
    __rshift__ = _arithmetic(on_integers="lshr")  # unlike Python's, it shifts in zeros
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")

    def equals(self, other: Any) -> "Tile":
        """Compare elementwise. `==` compares the Python objects, and emits nothing."""
        return _comparison("==")(self, other)

    def __neg__(self) -> "Tile":
        return self.map(builder().fneg)

    def __abs__(self) -> "Tile":
        return (self.reinterpret(INT32) & 0x7FFFFFFF).reinterpret(FLOAT)

    def to_floats(self) -> "Tile":
        return self.astype(FLOAT)

    def to_offsets(self) -> "Tile":
        """Widen integers to int64, so that they can be added to addresses."""
        return self.astype(INT64)

    def is_nan(self) -> "Tile":
        return self.map(lambda part: builder().fcmp_unordered("uno", part, part))

    def fold(self, combine: Combine) -> "Tile":
        """Combine neighbouring vectors, pair by pair, until one is left."""
        vectors = self.vectors()
        while len(vectors) > 1:
            vectors = [reduce(combine, vectors[at : at + 2]) for at in range(0, len(vectors), 2)]
        return vectors[0]

    def reduce(self, combine: Combine) -> Any:
        """Combine every element into one scalar, in a fixed order."""
        [vector] = self.fold(combine).parts
        while vector.type.count > 1:
            half = vector.type.count // 2
            low = Tile([shuffle(vector, vector, range(half))])
            high = Tile([shuffle(vector, vector, range(half, 2 * half))])
            [vector] = combine(low, high).parts
        return Tile([builder().extract_element(vector, INT32(0))])

    def sum(self) -> Any:
        return self.reduce(Tile.__add__)

    def max(self) -> Any:
        return self.reduce(maximum)

    def any(self) -> Any:
        """Whether any element of a tile of truth values is true."""
        [vector] = self.fold(operator.or_).parts
        bits = builder().bitcast(vector, ir.IntType(vector.type.count))
        return Tile([builder().icmp_unsigned("!=", bits, bits.type(0))])


def _broadcast(operands: Sequence[Any]) -> list[Tile]:
    """Bring tiles, scalars and Python numbers to one shape. Scalars take the type of the tile that they meet."""
    tiles = [operand for operand in operands if isinstance(operand, Tile)]
    # The shape comes from a tile of vectors if there is one, and the type from numbers before truth values.
    widest = max(tiles, key=lambda tile: (not tile.is_scalar, element_of(tile.kind) != BIT))
    element = element_of(widest.kind)
    kind = shaped_like(widest.kind, FLOAT if element in (BIT, ir.DoubleType()) else element)

    def spread(operand: Any) -> Tile:
        if isinstance(operand, Tile) and (not operand.is_scalar or operand.kind == BIT):
            return operand
        return Tile([coerce(operand, kind)] * len(widest.parts), widest.rows)

    return [spread(operand) for operand in operands]


def lanewise(emit: Callable[..., ir.Value], *operands: Any) -> Tile:
    """Broadcast the operands to one shape, and apply a function of LLVM values to their corresponding parts."""
    tiles = _broadcast(operands)
    return Tile([emit(*parts) for parts in zip(*(tile.parts for tile in tiles), strict=True)], tiles[0].rows)


def stack(rows: Sequence[Tile]) -> Tile:
    """Make one tile from tiles of one row each."""
    return Tile([part for row in rows for part in row.parts], len(rows))


def index(number: Any) -> ir.Value:
    """Convert a Python number or a scalar to an LLVM int64."""
    return coerce(number, INT64)


@unrolled
def where(condition: Tile, chosen: Any, otherwise: Any) -> Tile:
    """Take `chosen` in the lanes where `condition` is true, and `otherwise` in the rest."""
    return lanewise(builder().select, condition, chosen, otherwise)


@unrolled
def maximum(x: Any, y: Any) -> Tile:
    """The larger of each two elements. It is `y` if either is NaN, as with x86's instruction."""
    return where(x > y, x, y)


@unrolled
def fma(x: Any, y: Any, addend: Any) -> Tile:
    """`x * y + addend`, with one rounding on every target that has the instruction."""

    def emit(*args: ir.Value) -> ir.Value:
        kind = args[0].type
        suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
        return intrinsic(f"llvm.fmuladd.{suffix}", kind, *args)

    return lanewise(emit, x, y, addend)


@unrolled
def full(value: Any, columns: int) -> Tile:
    """One row of floats that all equal `value`."""
    lanes = target().lanes
    return Tile([coerce(value, ir.VectorType(FLOAT, lanes))] * (columns // lanes))


@unrolled
def zeros(rows: int, columns: int) -> Tile:
    return Tile(full(0.0, columns).parts * rows, rows)


@unrolled
def iota(columns: int) -> Tile:
    """One row of the int32 numbers from 0 to `columns` - 1."""
    lanes = target().lanes
    kind = ir.VectorType(INT32, lanes)
    return Tile([ir.Constant(kind, list(range(start, start + lanes))) for start in range(0, columns, lanes)])
