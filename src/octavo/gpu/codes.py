"""The int8 format. A number is `code * step + minimum`, and a *scale* is that f16 step and minimum in one int32."""

import triton
import triton.language as tl

from octavo.gpu.numbers import INFINITY, INTERPRETED

_LARGEST_F16 = tl.constexpr(65504.0)
NAN_SCALE = tl.constexpr(0x7E007E00)


@triton.jit
def encode(x: tl.tensor, usable: tl.tensor, AXIS: tl.constexpr) -> tuple:
    """The codes of an f16 tile, and a scale for each run along `AXIS`. Only `usable` numbers set a run's range."""
    x = x.to(tl.float32)
    lowest, highest = tl.min(tl.where(usable, x, INFINITY), AXIS), tl.max(tl.where(usable, x, -INFINITY), AXIS)
    lowest, highest = tl.where(lowest <= highest, lowest, 0.0), tl.where(lowest <= highest, highest, 0.0)
    exact = (highest - lowest) / 255
    step = exact.to(tl.float16)
    bits = step.to(tl.int16, bitcast=True).to(tl.int32) + (step < exact).to(tl.int32)  # up, to reach the highest
    step = tl.expand_dims(bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32), AXIS)
    minimum = tl.expand_dims(lowest, AXIS)
    codes = tl.where(usable & (step > 0), tl.floor((x - minimum) * (1 / step) + 0.5), 0.0)
    codes -= (codes * step + minimum > _LARGEST_F16).to(tl.float32)
    return codes.to(tl.uint8), bits | lowest.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) << 16


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    step = scales.to(tl.int16).to(tl.float16, bitcast=True)
    minimum = (scales >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    if INTERPRETED:
        numbers = (codes.to(tl.float32) * step + minimum).to(tl.float16)
    else:
        # The conversion instruction cannot keep up with memory. Under the byte 0x64, a code is the f16 1024 + code.
        shifted = tl.inline_asm_elementwise(
            "prmt.b32 $0, $2, 0x64, 0x4140; prmt.b32 $1, $2, 0x64, 0x4342;", "=r,=r,r", [codes], tl.float16, True, 4
        )
        numbers = tl.fma(shifted - 1024, step, minimum)
    return numbers
