"""The targets that kernel tests run on."""

from dataclasses import dataclass

from octavo.cpu.simd import Tile, fma, host
from octavo.cpu.simd.bytewise import ByteDot
from octavo.cpu.simd.codecs import CODECS
from octavo.cpu.simd.dots import PairDot
from octavo.cpu.simd.emit import builder
from octavo.cpu.simd.target import Target
from octavo.cpu.simd.tile import coerce
from octavo.cpu.simd.x86 import AVX512_BF16, AVX512_VNNI
from octavo.formats import BF16


def _dot_pairs(lhs, rhs, sums):
    """What vdpbf16ps does, short of flushing subnormals."""
    decode = CODECS[BF16].decode_nth
    for nth in 1, 0:
        sums = fma(decode(lhs, nth), decode(rhs, nth), sums)
    return sums


def _round_to_bf16(floats):
    return CODECS[BF16].encode(Tile([floats])).parts[0]


class EmulatedVnni(ByteDot):
    def add(self, sums, codes, lhs, factor):
        """As in vpdpbusd, the codes are unsigned: their top bit is worth 128, not -128."""
        halves = builder().lshr(codes[0], coerce(1, codes[0].type))
        for part in halves, halves, builder().and_(codes[0], coerce(1, codes[0].type)):
            sums = super().add(sums, [part], lhs, factor)
        return sums


@dataclass(frozen=True)
class EmulatedAvx512(Target):
    """AVX-512's tile shapes and dots in whatever instructions this CPU has, so that their logic is always run."""

    def dot(self, stored):
        return PairDot(instruction=_dot_pairs, to_bf16=_round_to_bf16) if stored is BF16 else super().dot(stored)

    def byte_dot(self, largest, quads):
        return EmulatedVnni()


def _tested_targets():
    runnable = host.runnable_targets()
    best = runnable[0]
    if best is AVX512_BF16:
        return tuple(each for each in runnable if each is not AVX512_VNNI)  # VNNI has no dot that the others lack
    emulated = EmulatedAvx512(
        "emulated", best.architecture, best.cpu, best.features, lanes=16, registers=32, unsigned_codes=True
    )
    return *runnable, emulated


TESTED_TARGETS = _tested_targets()
