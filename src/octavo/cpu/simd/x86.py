"""The x86-64 targets."""

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from octavo.cpu.simd.bytewise import add_all, byte_vector, seen_as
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


@dataclass(frozen=True)
class X86(Target):
    register_class: str = "v"
    converts_f16: bool = True

    def dot(self, stored: Format) -> Dot:
        if stored is BF16 and "avx512bf16" in self.features:
            return PairDot(instruction=_dot_pairs, narrow=_narrow_to_bf16)
        return super().dot(stored)

    def dot_bytes(self, codes: Sequence[ir.Value], lefts: Sequence[ir.Value], largest: int | None) -> ir.Value:
        words, halves = codes[0].type, ir.VectorType(INT16, 2 * self.lanes)
        pairs = [(seen_as(INT8, code), seen_as(INT8, left)) for code, left in zip(codes, lefts, strict=True)]
        if "avx512vnni" in self.features:
            sums = ir.Constant(words, None)
            for pair in pairs:
                sums = intrinsic("llvm.x86.avx512.vpdpbusd.512", words, sums, *pair)
            return sums
        if largest is None:
            pairs, largest = [self._move_signs(*pair) for pair in pairs], 128
        # Two products never saturate their 16 bits, and small codes leave room to add more before widening.
        products = [intrinsic(_BYTE_PRODUCTS[self.lanes], halves, *pair) for pair in pairs]
        together, ones = 0x7FFF // (2 * 127 * largest), coerce(1, halves)
        runs = [add_all(products[first : first + together]) for first in range(0, len(products), together)]
        return add_all([intrinsic(_HALF_PRODUCTS[self.lanes], words, run, ones) for run in runs])

    def _move_signs(self, codes: ir.Value, lefts: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The same products, with unsigned codes."""
        negative = builder().icmp_signed("<", codes, coerce(0, codes.type))
        magnitudes = builder().select(negative, builder().neg(codes), codes)
        if self.lanes == 8:
            return magnitudes, intrinsic("llvm.x86.avx2.psign.b", lefts.type, lefts, codes)
        return magnitudes, builder().select(negative, builder().neg(lefts), lefts)

    def look_up(self, table: Sequence[int], codes: ir.Value) -> ir.Value:
        entries = byte_vector(list(table) * (self.lanes // 4))
        return seen_as(INT32, intrinsic(_SHUFFLES[self.lanes], entries.type, entries, seen_as(INT8, codes)))

    def pause(self) -> None:
        intrinsic("llvm.x86.sse2.pause", VOID)


_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


def _avx512(name: str, *dots: str) -> X86:
    return X86(
        name, "x86_64", "x86-64-v4", (*_AVX512, *dots), lanes=16, registers=32, unsigned_codes="avx512vnni" in dots
    )


AVX512_BF16 = _avx512("avx512-bf16", "avx512vnni", "avx512bf16")
AVX512_VNNI = _avx512("avx512-vnni", "avx512vnni")
AVX512_BASE = _avx512("avx512-base")
# Two streams read a tenth faster than one on Zen 3. Several were slower on Zen 5, which has AVX-512.
AVX2 = X86("avx2", "x86_64", "x86-64-v3", _AVX2, lanes=8, registers=16, read_streams=2)
