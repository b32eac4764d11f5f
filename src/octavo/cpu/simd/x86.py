"""The x86-64 targets."""

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from octavo.cpu.simd.bytewise import ByteDot, Factor, add_all, byte_vector, seen_as
from octavo.cpu.simd.dots import Dot, PairDot
from octavo.cpu.simd.emit import INT8, INT16, INT32, VOID, builder, intrinsic
from octavo.cpu.simd.target import Target
from octavo.cpu.simd.tile import Tile, coerce, lanewise
from octavo.formats import BF16, Format

# By the lanes of a vector.
_BYTE_PRODUCTS = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}
_HALF_PRODUCTS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_SHUFFLES = {8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}


class BFloat(ir.Type):
    """LLVM's bfloat, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


def _dot_pairs(left: Tile, right: Tile, sums: Tile) -> Tile:
    def emit(words: ir.Value, repeated: ir.Value, total: ir.Value) -> ir.Value:
        pairs = [builder().bitcast(vector, ir.VectorType(BFloat(), 32)) for vector in (words, repeated)]
        return intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)

    return lanewise(emit, right, left, sums)


def _narrow_to_bf16(floats: ir.Value) -> ir.Value:
    rounded = intrinsic("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFloat(), 16), floats)
    return builder().bitcast(rounded, ir.VectorType(INT16, 16))


def _pair_sums(unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """Each two products' sum, in 16 bits. It saturates, so the bytes on one side have to be bounded."""
    lanes = unsigned.type.count // 4
    return intrinsic(_BYTE_PRODUCTS[lanes], ir.VectorType(INT16, 2 * lanes), unsigned, signed)


def _widen(halves: ir.Value, factor: Factor) -> ir.Value:
    lanes, multipliers = halves.type.count // 2, seen_as(INT16, factor()) if factor else coerce(1, halves.type)
    return intrinsic(_HALF_PRODUCTS[lanes], ir.VectorType(INT32, lanes), halves, multipliers)


class Vnni(ByteDot):
    def add(self, sums: ir.Value, codes: Sequence[ir.Value], lefts: Sequence[ir.Value], factor: Factor) -> ir.Value:
        return intrinsic("llvm.x86.avx512.vpdpbusd.512", sums.type, sums, codes[0], lefts[0])


class _ThroughHalves(ByteDot):
    """The instruction that widens 16-bit sums also multiplies them, so a factor is free."""

    def spread(self, factors: Tile) -> Tile:
        return factors & 0xFFFF | factors << 16


class Narrow(_ThroughHalves):
    """For codes so small that a whole group's sum fits in 16 bits."""

    keeps_halves = True

    def add(self, sums: ir.Value, codes: Sequence[ir.Value], lefts: Sequence[ir.Value], factor: Factor) -> ir.Value:
        return builder().add(seen_as(INT16, sums), _pair_sums(codes[0], lefts[0]))

    def finish(self, sums: ir.Value, factor: Factor) -> ir.Value:
        return _widen(seen_as(INT16, sums), factor)


class Widening(_ThroughHalves):
    """For codes of up to six bits, two quads at a time."""

    def add(self, sums: ir.Value, codes: Sequence[ir.Value], lefts: Sequence[ir.Value], factor: Factor) -> ir.Value:
        return builder().add(sums, _widen(add_all(list(map(_pair_sums, codes, lefts))), factor))

    def finish(self, sums: ir.Value, factor: Factor) -> ir.Value:
        return sums


class Bounded(Widening):
    """For whole bytes, a quad at a time. Moving their signs to the left side instead would take a third longer."""

    bounds_pairs = True


class Words(ByteDot):
    """LLVM fuses the two instructions where there is VNNI."""

    def add(self, sums: ir.Value, codes: Sequence[ir.Value], lefts: Sequence[ir.Value], factor: Factor) -> ir.Value:
        return builder().add(sums, _widen(seen_as(INT16, codes[0]), lambda: lefts[0]))


@dataclass(frozen=True)
class X86(Target):
    register_class: str = "v"
    converts_f16: bool = True
    unsigned_codes: bool = True

    def dot(self, stored: Format) -> Dot:
        if stored is BF16 and "avx512bf16" in self.features:
            return PairDot(instruction=_dot_pairs, narrow=_narrow_to_bf16)
        return super().dot(stored)

    def byte_dot(self, largest: int | None, quads: int) -> ByteDot:
        if "avx512vnni" in self.features:
            return Vnni()
        if largest is None:
            return Bounded()
        return Narrow() if 2 * 127 * largest * quads <= 0x7FFF else Widening(quads=2)

    def word_dot(self) -> ByteDot:
        return Words()

    def look_up(self, table: Sequence[int], codes: ir.Value) -> ir.Value:
        entries = byte_vector(list(table) * (self.lanes // 4))
        return seen_as(INT32, intrinsic(_SHUFFLES[self.lanes], entries.type, entries, seen_as(INT8, codes)))

    def pause(self) -> None:
        intrinsic("llvm.x86.sse2.pause", VOID)


_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


def _avx512(name: str, *dots: str) -> X86:
    # Without the tuning LLVM splits the dot of words in two, to hide a latency that a tile already hides.
    return X86(name, "x86_64", "x86-64-v4", (*_AVX512, *dots), ("fast-dpwssd",), lanes=16, registers=32)


AVX512_BF16 = _avx512("avx512-bf16", "avx512vnni", "avx512bf16")
AVX512_VNNI = _avx512("avx512-vnni", "avx512vnni")
AVX512_BASE = _avx512("avx512-base")
# Two streams read a tenth faster than one on Zen 3. Several were slower on Zen 5, which has AVX-512.
AVX2 = X86("avx2", "x86_64", "x86-64-v3", _AVX2, lanes=8, registers=16, read_streams=2)
