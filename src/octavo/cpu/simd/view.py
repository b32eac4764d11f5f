"""Views: typed pointers to memory. They check no bounds."""

from typing import Annotated, Any, Self

from llvmlite import ir

from octavo.cpu.simd.codecs import CODECS
from octavo.cpu.simd.emit import (
    INT8,
    INT32,
    INT64,
    POINTER,
    VOID,
    Value,
    aggregate,
    builder,
    intrinsic,
    target,
    unrolled,
)
from octavo.cpu.simd.tile import Tile, coerce, index
from octavo.formats import F32, I32, I64, U8, Format


class View(Value):
    """Elements of one format, in contiguous rows that start `stride` elements apart.

    `view[column]`, `view[row, column]` and `load` decode elements to numbers; assignment and `store` encode them.
    Every float format decodes to fp32. The stride is 0 until `with_stride` sets it.
    """

    def __init__(self, element: Format, pointer: ir.Value, stride: Any = 0) -> None:
        self.format = element
        self.pointer = pointer
        self.stride: Any = Tile([index(stride)])

    @property
    def traits(self) -> Format:
        return self.format

    def to_ir(self) -> ir.Value:
        return aggregate(ir.LiteralStructType([POINTER, INT64]), [self.pointer, self.stride.to_ir()])

    @classmethod
    def from_ir(cls, value: ir.Value, traits: Format) -> Self:
        return cls(traits, builder().extract_value(value, 0), Tile([builder().extract_value(value, 1)]))

    def after(self, elements: Any) -> "View":
        """The view that starts this many elements later."""
        return View(self.format, builder().gep(self.pointer, [index(elements * self.format.bytes)]), self.stride)

    def row(self, row: Any) -> "View":
        """The view that starts this many rows later."""
        return self.after(self.stride * row)

    def at(self, row: Any, column: Any) -> "View":
        return self.row(row).after(column)

    def with_stride(self, stride: Any) -> "View":
        return View(self.format, self.pointer, stride)

    def cast(self, element: Format) -> "View":
        """The same address as elements of another format. The stride is reset to 0."""
        return View(element, self.pointer)

    @property
    def is_null(self) -> Any:
        return Tile([builder().icmp_unsigned("==", self.pointer, POINTER(None))])

    @property
    def address(self) -> Any:
        """The pointer as an int64."""
        return Tile([builder().ptrtoint(self.pointer, INT64)])

    def read(self, kind: ir.Type) -> ir.Value:
        """Load the bytes here as the LLVM type `kind`, undecoded. Callers' arrays need not be aligned."""
        return builder().load(builder().bitcast(self.pointer, kind.as_pointer()), align=1)

    def write(self, value: ir.Value) -> None:
        """Store an LLVM value here, as it is."""
        builder().store(value, builder().bitcast(self.pointer, value.type.as_pointer()), align=1)

    def _cell(self, position: Any) -> "View":
        if isinstance(position, tuple):
            row, column = position
            return self.at(row, column)
        return self.after(position)

    def __getitem__(self, position: Any) -> Any:
        codec = CODECS[self.format]
        return codec.decode(Tile([self._cell(position).read(codec.stored)]))

    def __setitem__(self, position: Any, number: Any) -> None:
        codec = CODECS[self.format]
        self._cell(position).write(codec.encode(Tile([coerce(number, codec.number)])).to_ir())

    def load(self, columns: int) -> Tile:
        """Load one row of `columns` elements, which must be a compile-time multiple of the target's lanes."""
        codec = CODECS[self.format]
        lanes = target().lanes
        kind = ir.VectorType(codec.stored, lanes)
        return codec.decode(Tile([self.after(column).read(kind) for column in range(0, columns, lanes)]))

    def load_short(self, columns: int) -> Tile:
        """Load `columns` elements as one vector, which may be narrower than the target's."""
        codec = CODECS[self.format]
        return codec.decode(Tile([self.read(ir.VectorType(codec.stored, columns))]))

    def load_rows(self, rows: int, columns: int) -> Tile:
        return Tile([part for row in range(rows) for part in self.row(row).load(columns).parts], rows)

    def store(self, tile: Tile) -> None:
        """Encode a tile in this format and store it, with its rows `stride` apart."""
        self.store_encoded(CODECS[self.format].encode(tile))

    def store_encoded(self, tile: Tile) -> None:
        """Store a tile whose elements already have this format's bits."""
        for row in range(tile.rows):
            for number, part in enumerate(tile.row(row).parts):
                self.at(row, number * part.type.count).write(part)

    def copy_element(self, source: "View") -> None:
        """Copy the first element of `source`, which has this format, without decoding it."""
        self.write(source.read(CODECS[self.format].stored))

    def copy_block(self, source: "View", size: int) -> None:
        """Copy `size` bytes, through registers."""
        self.write(source.read(ir.VectorType(INT8, size)))

    def prefetch(self) -> None:
        """Start to fetch this cache line. Any address is safe."""
        for_reading = INT32(0)
        into_level_two = INT32(2)
        as_data = INT32(1)
        intrinsic("llvm.prefetch.p0", VOID, self.pointer, for_reading, into_level_two, as_data)


@unrolled
def view_at(address: Any) -> View:
    """The bytes at an int64 address."""
    return View(U8, builder().inttoptr(index(address), POINTER))


# Annotations for a record's fields.
Bytes = Annotated[View, U8]
Floats = Annotated[View, F32]
Int32s = Annotated[View, I32]
Int64s = Annotated[View, I64]
