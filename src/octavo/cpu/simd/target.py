"""What the kernels need to know of an instruction set. The base class is the generic target."""

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from octavo.cpu.simd.bytewise import ByteDot, WordDot, seen_as
from octavo.cpu.simd.dots import Dot
from octavo.cpu.simd.emit import INT8, INT32
from octavo.cpu.simd.tile import Tile, where
from octavo.formats import Format


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str = ""  # as in an LLVM triple; empty for any
    cpu: str = "generic"  # LLVM's name for the oldest CPU that runs it
    features: tuple[str, ...] = ()  # LLVM's names for the extensions that it needs
    tuning: tuple[str, ...] = ()  # and for what it should assume of their speed
    lanes: int = 4  # floats in a vector register
    registers: int = 16
    register_class: str = ""  # the letter that inline assembly knows them by
    converts_f16: bool = False
    unsigned_codes: bool = False  # its dot of bytes needs one side to be unsigned
    read_streams: int = 1  # how many places a thread should prefetch from at once

    @property
    def tile_floats(self) -> int:
        """How many sums a tile may hold. A quarter of the registers is left for the operands."""
        return self.registers * 3 // 4 * self.lanes

    def dot(self, stored: Format) -> Dot:
        """The fastest dot for panels of this format."""
        return Dot()

    def byte_dot(self, largest: int | None, quads: int) -> ByteDot:
        """For sums over this many quads of codes from 0 to `largest` or, if that is None, of any signed bytes."""
        return ByteDot()

    def word_dot(self) -> ByteDot:
        return WordDot()

    def look_up(self, table: Sequence[int], codes: ir.Value) -> ir.Value:
        """Replace each byte, from 0 to 15, with that entry of the table."""
        found = indices = Tile([seen_as(INT8, codes)])
        for code, entry in enumerate(table):
            found = where(indices.equals(code), (indices & 0) + entry, found)
        return seen_as(INT32, found.parts[0])

    def pause(self) -> None:
        """Tell the core that this thread is spinning."""


GENERIC = Target("generic")
