"""`Target`: what the kernels need to know of an instruction set."""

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
    """An instruction set. This class is the generic one, and subclasses override what a CPU does faster."""

    name: str
    architecture: str = ""  # as in an LLVM triple; empty if it suits any
    cpu: str = "generic"  # LLVM's name for the oldest CPU that runs it
    features: tuple[str, ...] = ()  # LLVM's names for the extensions that it needs
    tuning: tuple[str, ...] = ()  # LLVM's names for what it should assume of the instructions' speed
    lanes: int = 4  # floats in a vector register
    registers: int = 16  # vector registers
    register_class: str = ""  # the constraint letter by which inline assembly knows those; see `emit.hold`
    converts_f16: bool = False  # whether it converts between f16 and fp32 in hardware
    unsigned_codes: bool = False  # whether its dot of bytes needs the codes to be unsigned
    read_streams: int = 1  # how many places a thread should prefetch from at once

    @property
    def tile_floats(self) -> int:
        """How many fp32 accumulators a tile may hold. A quarter of the registers is left for the operands."""
        return self.registers * 3 // 4 * self.lanes

    def dot(self, stored: Format) -> Dot:
        """The fastest dot for panels of this format."""
        return Dot()

    def byte_dot(self, largest: int | None, quads: int) -> ByteDot:
        """The fastest dot of bytes for a sum over this many quads.

        The codes run from 0 to `largest` or, if that is None, may be any bytes.
        """
        return ByteDot()

    def word_dot(self) -> ByteDot:
        """The fastest dot of 16-bit integers."""
        return WordDot()

    def look_up(self, table: Sequence[int], codes: ir.Value) -> ir.Value:
        """Replace each byte of `codes`, which is from 0 to 15, with that entry of the table."""
        indices = Tile([seen_as(INT8, codes)])
        found = indices
        for code, entry in enumerate(table):
            matches = indices.equals(code)
            entries = (indices & 0) + entry  # the entry in every byte
            found = where(matches, entries, found)
        return seen_as(INT32, found.parts[0])

    def pause(self) -> None:
        """Tell the core that this thread is spinning."""


GENERIC = Target("generic")
