"""Memory that is reached through tables of addresses, as callers' pages are.

These classes stand in for a `View` in the GEMM microkernel and its prefetching, so that those read pages in place.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

from llvmlite import ir

from octavo.cpu.simd.emit import INT64, Value, aggregate, builder, unrolled
from octavo.cpu.simd.tile import Tile, index
from octavo.cpu.simd.view import View, view_at
from octavo.formats import F32, I64, U8, Format

_FRACTION_BITS = 40  # of a fixed-point reciprocal


def _entry(table: Any, number: Any) -> Any:
    """Read one entry of the int64 table at the address `table`."""
    return view_at(table).cast(I64)[number]


@dataclass(eq=False)
class _Integers(Value):
    """A format, known at compile time. Each field that a subclass adds is an integer that is known at run time."""

    format: Format

    def __post_init__(self) -> None:
        for name in self._integer_names():
            setattr(self, name, Tile([index(getattr(self, name))]))

    def _integer_names(self) -> list[str]:
        return [field.name for field in fields(self) if field.name != "format"]

    @property
    def traits(self) -> Format:
        return self.format

    def to_ir(self) -> ir.Value:
        integers = [getattr(self, name).to_ir() for name in self._integer_names()]
        return aggregate(ir.ArrayType(INT64, len(integers)), integers)

    @classmethod
    def from_ir(cls, value: ir.Value, traits: Format) -> Self:
        integers = [Tile([builder().extract_value(value, number)]) for number in range(value.type.count)]
        return cls(traits, *integers)


@dataclass(eq=False)
class Runs(_Integers):
    """Scattered runs of bytes, of equal length, seen as one sequence. It has the part of `View` that prefetching uses.

    Byte `n` of the sequence is at the address `table[n // length] + n`.
    """

    table: Any
    reciprocal: Any  # of a run's length, so that finding a byte's run takes no division
    offset: Any  # the byte of the sequence that this view starts at
    stride: Any

    def after(self, count: Any) -> "Runs":
        return replace(self, offset=self.offset + count)

    def with_stride(self, stride: Any) -> "Runs":
        return replace(self, stride=stride)

    def prefetch(self) -> None:
        """Prefetch the first byte's cache line.

        Prefetching overshoots, so the table must be readable some way past its last run. Any values will do there.
        """
        run = (self.offset * self.reciprocal) >> _FRACTION_BITS
        view_at(_entry(self.table, run) + self.offset).prefetch()


@dataclass(eq=False)
class RowPanel(_Integers):
    """A GEMM's stored operand whose rows are contiguous. Row `k` of the summed axis is at `base + row_table[k]`."""

    base: Any
    row_table: Any

    def row(self, k: Any) -> View:
        return view_at(self.base + _entry(self.row_table, k)).cast(self.format)

    def moved(self, k: Any, column: Any) -> "RowPanel":
        """The part of the panel that starts at row `k` and this column."""
        return replace(self, base=self.base + column * self.format.bytes, row_table=self.row_table + k * I64.bytes)


@dataclass(eq=False)
class ColumnPanel(_Integers):
    """A GEMM's stored operand whose summed axis is contiguous, at least in short pieces.

    Element (k, c) is at the address `base + summed_table[k] + column_table[c]`.
    """

    base: Any
    summed_table: Any
    column_table: Any
    spare_address: Any

    def column(self, column: Any) -> View:
        """Where a column starts, as bytes."""
        return view_at(self.base + _entry(self.column_table, column))

    def offset(self, k: Any) -> Any:
        """How many bytes from the start of a column its element `k` is."""
        return _entry(self.summed_table, k)

    @property
    def spare(self) -> View:
        """Room for the GEMM's partial sums."""
        return view_at(self.spare_address).cast(F32)


@unrolled
def column_panel(element: Format, base: Any, summed: View, columns: View, spare: View) -> Any:
    """Make a `ColumnPanel`. `summed` and `columns` are int64 tables of byte offsets from the address `base`."""
    return ColumnPanel(
        element, base, summed_table=summed.address, column_table=columns.address, spare_address=spare.address
    )


@unrolled
def runs(table: View, length: Any) -> Any:
    """Make `Runs` of `length` bytes each. Entry `r` of the int64 `table` is run `r`'s address minus `r * length`."""
    table_address = table.address
    reciprocal = Tile([index(1 << _FRACTION_BITS)]) // length + 1
    return Runs(U8, table=table_address, reciprocal=reciprocal, offset=0, stride=0)


@unrolled
def row_panel(element: Format, base: Any, rows: View) -> Any:
    """Make a `RowPanel`. `rows` is an int64 table of byte offsets from the address `base`."""
    return RowPanel(element, base, row_table=rows.address)
