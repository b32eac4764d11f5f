"""The x86-64 targets."""

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from octavo.cpu.simd.bytewise import ByteDot, LoadFactor, add_all, byte_vector, seen_as
from octavo.cpu.simd.dots import Dot, PairDot
from octavo.cpu.simd.emit import INT8, INT16, INT32, VOID, builder, intrinsic
from octavo.cpu.simd.target import Target
from octavo.cpu.simd.tile import Tile, coerce, lanewise
from octavo.formats import BF16, Format

# The names of LLVM's intrinsics, by the number of 32-bit lanes in a vector.
_PMADDUBSW = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}
_PMADDWD = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_PSHUFB = {8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}


class BFloat(ir.Type):
    """LLVM's bfloat, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


def _dot_pairs(lhs: Tile, rhs: Tile, sums: Tile) -> Tile:
    """`vdpbf16ps`: add each lane's two bf16 products to its fp32 accumulator."""

    def emit(words: ir.Value, repeated: ir.Value, total: ir.Value) -> ir.Value:
        pairs = [builder().bitcast(vector, ir.VectorType(BFloat(), 32)) for vector in (words, repeated)]
        return intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)

    return lanewise(emit, rhs, lhs, sums)


def _round_to_bf16(floats: ir.Value) -> ir.Value:
    rounded = intrinsic("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFloat(), 16), floats)
    return builder().bitcast(rounded, ir.VectorType(INT16, 16))


def _pair_sums(unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """`vpmaddubsw`: multiply bytes, and add each two neighbouring products in 16 bits.

    The sum saturates, so the bytes on one side have to be bounded.
    """
    lanes = unsigned.type.count // 4
    return intrinsic(_PMADDUBSW[lanes], ir.VectorType(INT16, 2 * lanes), unsigned, signed)


def _widen(halves: ir.Value, factor: LoadFactor) -> ir.Value:
    """`vpmaddwd`: multiply 16-bit numbers by the factor, or by 1, and add each two neighbours in 32 bits."""
    lanes = halves.type.count // 2
    multipliers = seen_as(INT16, factor()) if factor else coerce(1, halves.type)
    return intrinsic(_PMADDWD[lanes], ir.VectorType(INT32, lanes), halves, multipliers)


class VnniDot(ByteDot):
    """AVX-512 VNNI's `vpdpbusd`, which takes unsigned codes and a signed lhs."""

    def add(self, sums: ir.Value, codes: Sequence[ir.Value], lhs: Sequence[ir.Value], factor: LoadFactor) -> ir.Value:
        return intrinsic("llvm.x86.avx512.vpdpbusd.512", sums.type, sums, codes[0], lhs[0])


class _MaddDot(ByteDot):
    """The base of the dots that use `vpmaddubsw` and then `vpmaddwd`, which applies a factor for free."""

    def spread(self, factors: Tile) -> Tile:
        return (factors & 0xFFFF) | (factors << 16)  # the same factor for both halves of a lane


class Int16SumDot(_MaddDot):
    """For codes so small that a whole group's sum fits in 16 bits. It widens only once, in `finish`."""

    sums_in_int16 = True

    def add(self, sums: ir.Value, codes: Sequence[ir.Value], lhs: Sequence[ir.Value], factor: LoadFactor) -> ir.Value:
        return builder().add(seen_as(INT16, sums), _pair_sums(codes[0], lhs[0]))

    def finish(self, sums: ir.Value, factor: LoadFactor) -> ir.Value:
        return _widen(seen_as(INT16, sums), factor)


class WideningDot(_MaddDot):
    """For codes of up to six bits. The products of two quads fit in 16 bits, and are widened together."""

    def add(self, sums: ir.Value, codes: Sequence[ir.Value], lhs: Sequence[ir.Value], factor: LoadFactor) -> ir.Value:
        halves = [_pair_sums(quad_codes, quad_lhs) for quad_codes, quad_lhs in zip(codes, lhs, strict=True)]
        return builder().add(sums, _widen(add_all(halves), factor))

    def finish(self, sums: ir.Value, factor: LoadFactor) -> ir.Value:
        return sums


class BoundedDot(WideningDot):
    """For codes of eight bits, one quad at a time. The lhs is scaled so that `vpmaddubsw` cannot saturate.

    Moving the codes' signs to the lhs instead would take a third longer.
    """

    bounds_pairs = True


class X86WordDot(ByteDot):
    """`vpmaddwd` and an addition, which LLVM fuses into `vpdpwssd` where there is VNNI."""

    def add(self, sums: ir.Value, codes: Sequence[ir.Value], lhs: Sequence[ir.Value], factor: LoadFactor) -> ir.Value:
        return builder().add(sums, _widen(seen_as(INT16, codes[0]), lambda: lhs[0]))


@dataclass(frozen=True)
class X86(Target):
    register_class: str = "v"
    converts_f16: bool = True
    unsigned_codes: bool = True

    def dot(self, stored: Format) -> Dot:
        if stored is BF16 and "avx512bf16" in self.features:
            return PairDot(instruction=_dot_pairs, to_bf16=_round_to_bf16)
        return super().dot(stored)

    def byte_dot(self, largest: int | None, quads: int) -> ByteDot:
        if "avx512vnni" in self.features:
            return VnniDot()
        if largest is None:
            return BoundedDot()
        largest_sum = 2 * 127 * largest * quads  # each quad adds two products to a 16-bit accumulator
        return Int16SumDot() if largest_sum <= 0x7FFF else WideningDot(quads=2)

    def word_dot(self) -> ByteDot:
        return X86WordDot()

    def look_up(self, table: Sequence[int], codes: ir.Value) -> ir.Value:
        entries = byte_vector(list(table) * (self.lanes // 4))  # `vpshufb` looks within each 16 bytes
        return seen_as(INT32, intrinsic(_PSHUFB[self.lanes], entries.type, entries, seen_as(INT8, codes)))

    def pause(self) -> None:
        intrinsic("llvm.x86.sse2.pause", VOID)


_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


def _avx512(name: str, *dots: str) -> X86:
    return X86(
        name,
        architecture="x86_64",
        cpu="x86-64-v4",
        features=(*_AVX512, *dots),
        # Without this, LLVM splits `vpdpwssd` in two, to hide a latency that a tile's many accumulators already hide.
        tuning=("fast-dpwssd",),
        lanes=16,
        registers=32,
    )


AVX512_BF16 = _avx512("avx512-bf16", "avx512vnni", "avx512bf16")
AVX512_VNNI = _avx512("avx512-vnni", "avx512vnni")
AVX512_BASE = _avx512("avx512-base")
# Two prefetch streams read a tenth faster than one on Zen 3. More than one is slower on Zen 5, which has AVX-512.
AVX2 = X86("avx2", architecture="x86_64", cpu="x86-64-v3", features=_AVX2, lanes=8, registers=16, read_streams=2)
