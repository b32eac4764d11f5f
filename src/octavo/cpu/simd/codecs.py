"""Codecs: how each format's stored elements become numbers in registers, and back."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from octavo.cpu.simd.emit import FLOAT, INT8, INT16, INT32, INT64, target
from octavo.cpu.simd.tile import Tile, where
from octavo.formats import BF16, BOOL, F16, F32, F64, I32, I64, U8, Format


def _unchanged(values: Tile) -> Tile:
    return values


@dataclass(frozen=True)
class Codec:
    """The conversions that a `View` of one format applies when it loads and stores."""

    stored: ir.Type  # the type of an element in memory
    number: ir.Type  # its type in registers
    decode: Callable[[Tile], Tile] = _unchanged
    encode: Callable[[Tile], Tile] = _unchanged
    # Only for a format whose panels are interleaved. Each 32-bit word then holds several neighbours along the summed
    # axis, and this decodes the nth of them.
    decode_nth: Callable[[Tile, int], Tile] | None = None


def _decode_bf16(stored: Tile) -> Tile:
    return _decode_nth_bf16(stored.zero_extended(INT32), 0)


def _decode_nth_bf16(words: Tile, nth: int) -> Tile:
    in_upper_half = words & -0x10000 if nth else words << 16  # a bf16 is the upper half of an fp32
    return in_upper_half.reinterpret(FLOAT)


def _encode_bf16(values: Tile) -> Tile:
    """Round to the nearest even. A NaN needs a case of its own, as rounding could turn it into an infinity."""
    bits = values.reinterpret(INT32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return where(values.is_nan(), 0x7FC0, nearest_even).astype(INT16)


def _decode_f16(stored: Tile) -> Tile:
    if target().converts_f16:
        return stored.reinterpret(ir.HalfType()).astype(FLOAT)
    bits = stored.zero_extended(INT32)
    magnitude = bits & 0x7FFF
    # The exponent's bias grows by 112, except that the exponent of infinities and NaNs grows by 224, to stay all ones.
    # `magnitude & 0` only makes the constant a tile of integers.
    normal = (magnitude << 13) + where(magnitude >= 0x7C00, (magnitude & 0) + (224 << 23), 112 << 23)
    subnormal = (magnitude.astype(FLOAT) * 2.0**-24).reinterpret(INT32)
    unsigned = where(magnitude < 0x400, subnormal, normal)
    sign = (bits >> 15) << 31
    return (unsigned | sign).reinterpret(FLOAT)


def _encode_f16(values: Tile) -> Tile:
    if target().converts_f16:
        return values.astype(ir.HalfType()).reinterpret(INT16)
    magnitude = abs(values)
    bits = magnitude.reinterpret(INT32)
    # Lower the exponent's bias by 112, and round away 13 bits of the mantissa, to the nearest even.
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Floats near a half are spaced as f16's subnormals are, so the addition does the rounding.
    subnormal = (magnitude + 0.5).reinterpret(INT32) & 0xFFF
    finite = where(magnitude < 2.0**-14, subnormal, normal)
    code = where(values.is_nan(), 0x7E00, where(magnitude >= 65520.0, 0x7C00, finite))
    sign = (values.reinterpret(INT32) >> 31) << 15
    return (code | sign).astype(INT16)


CODECS: dict[Format, Codec] = {
    F32: Codec(FLOAT, FLOAT),
    F16: Codec(INT16, FLOAT, _decode_f16, _encode_f16),
    BF16: Codec(INT16, FLOAT, _decode_bf16, _encode_bf16, _decode_nth_bf16),
    F64: Codec(ir.DoubleType(), FLOAT, lambda stored: stored.astype(FLOAT)),
    # Booleans are only ever masks, so they load as the additive mask that has the same effect.
    BOOL: Codec(INT8, FLOAT, lambda stored: where(stored.equals(0), -math.inf, 0.0)),
    U8: Codec(INT8, INT8),
    I32: Codec(INT32, INT32),
    I64: Codec(INT64, INT64),
}
