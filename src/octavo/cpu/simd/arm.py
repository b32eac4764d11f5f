"""The 64-bit Arm targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llvmlite import ir

from octavo.cpu.simd.bytewise import ByteDot, LoadFactor, byte_vector, seen_as
from octavo.cpu.simd.emit import INT8, INT32, VOID, intrinsic
from octavo.cpu.simd.target import Target

_YIELD = 1  # the number of the hint that is the `yield` instruction


class SignedDot(ByteDot):
    """NEON's `sdot`, which takes signed bytes on both sides."""

    def add(self, sums: ir.Value, codes: Sequence[ir.Value], lhs: Sequence[ir.Value], factor: LoadFactor) -> ir.Value:
        return intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, codes[0], lhs[0])


@dataclass(frozen=True)
class Arm(Target):
    def byte_dot(self, largest: int | None, quads: int) -> ByteDot:
        return SignedDot() if "dotprod" in self.features else ByteDot()

    def look_up(self, table: Sequence[int], codes: ir.Value) -> ir.Value:
        entries = byte_vector(table)
        return seen_as(INT32, intrinsic("llvm.aarch64.neon.tbl1.v16i8", entries.type, entries, seen_as(INT8, codes)))

    def pause(self) -> None:
        intrinsic("llvm.aarch64.hint", VOID, INT32(_YIELD))


# NEON is part of the base architecture, so there is no feature to look for.
NEON = Arm("neon", "aarch64", lanes=4, registers=32, register_class="w", converts_f16=True)
NEON_DOT = replace(NEON, name="neon-dot", features=("dotprod",))
