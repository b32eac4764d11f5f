"""The int8 format of a KV cache.

A number is `code * scale + minimum`. A *range* is one int32, with that f16 scale in its low half and that f16 minimum
in its high half.
"""

import triton
import triton.language as tl

from octavo.gpu.numbers import INFINITY, INTERPRETED

_LARGEST_F16 = tl.constexpr(65504.0)
NAN_RANGE = tl.constexpr(0x7E007E00)


@triton.jit
def encode(x: tl.tensor, usable: tl.tensor, AXIS: tl.constexpr) -> tuple:
    """Quantise an f16 tile, and return its codes and its ranges. Neighbours along `AXIS` share a range.

    Only `usable` numbers affect a range.
    """
    x = x.to(tl.float32)
    lowest = tl.min(tl.where(usable, x, INFINITY), AXIS)
    highest = tl.max(tl.where(usable, x, -INFINITY), AXIS)
    any_usable = lowest <= highest
    lowest = tl.where(any_usable, lowest, 0.0)
    highest = tl.where(any_usable, highest, 0.0)
    exact_scale = (highest - lowest) / 255
    scale = exact_scale.to(tl.float16)
    # The scale is rounded up, so that the codes reach the highest number.
    bits = scale.to(tl.int16, bitcast=True).to(tl.int32) + (scale < exact_scale).to(tl.int32)
    scale = tl.expand_dims(bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32), AXIS)
    minimum = tl.expand_dims(lowest, AXIS)
    codes = tl.where(usable & (scale > 0), tl.floor((x - minimum) * (1 / scale) + 0.5), 0.0)
    codes -= (codes * scale + minimum > _LARGEST_F16).to(tl.float32)  # so that every code decodes to a finite f16
    return codes.to(tl.uint8), bits | lowest.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) << 16


@triton.jit
def decode(codes: tl.tensor, ranges: tl.tensor) -> tl.tensor:
    """Dequantise codes to f16. `ranges` broadcasts against them."""
    scale = ranges.to(tl.int16).to(tl.float16, bitcast=True)
    minimum = (ranges >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    if INTERPRETED:
        numbers = (codes.to(tl.float32) * scale + minimum).to(tl.float16)
    else:
        # The instruction that converts integers cannot keep up with memory. Instead each code gets 0x64 as its high
        # byte, which makes the f16 number 1024 + code.
        shifted = tl.inline_asm_elementwise(
            "prmt.b32 $0, $2, 0x64, 0x4140; prmt.b32 $1, $2, 0x64, 0x4342;", "=r,=r,r", [codes], tl.float16, True, 4
        )
        numbers = tl.fma(shifted - 1024, scale, minimum)
    return numbers
