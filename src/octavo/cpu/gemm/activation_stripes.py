"""The left-hand side of a GEMM with quantised weights: activations quantised to int8, a depth block at a time.

A row of a depth block is four *stripes*. A stripe is 32 signed bytes, followed by four words of metadata:

| Word | If the stripe has a scale of its own | If the block's stripes share one scale |
| --- | --- | --- |
| 0 | SCALE, in fp32 | SCALE, in fp32 |
| 1 | TOTAL: the sum of the 32 dequantised values | TOTAL |
| 2 | Unused | HALF_TOTALS: the sum of the first 16 |
| 3 | ZERO_CORRECTION: the int32 `-zero * sum(bytes)` | HALF_TOTALS + 1: the sum of the last 16 |

The totals are what the weights' minima are multiplied by. The correction cancels what the weights' zero point adds to
an integer dot, so that a weight of zero contributes exactly zero.
"""

from typing import Any

import numpy as np

from octavo.cpu.gemm.stripes import QUAD, STRIPE
from octavo.cpu.simd import Tile, View, fma, maximum, unrolled, where
from octavo.cpu.simd.bytewise import SMALLEST_SCALED, store_rounded
from octavo.cpu.simd.emit import FLOAT, INT32, target
from octavo.cpu.simd.math import ROUNDER
from octavo.cpu.simd.tile import shuffle
from octavo.formats import F32, I32

SCALE, TOTAL, HALF_TOTALS, ZERO_CORRECTION = range(4)
DEPTH_BLOCK = 128  # this much of a panel stays in the L1 cache while every row passes over it
LHS_STRIPE_BYTES = STRIPE + 4 * F32.bytes
LHS_ROW_BYTES = DEPTH_BLOCK // STRIPE * LHS_STRIPE_BYTES
_ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))
_PAIR_SHARE = 127 / 127.9999  # two numbers that add up to under 128 are rounded to at most 128


def metadata_of(stripe: View) -> View:
    return stripe.after(STRIPE).cast(F32)


def _swap_neighbours(vector: Any) -> Any:
    return shuffle(vector, vector, [lane ^ 1 for lane in range(vector.type.count)])


@unrolled
def quantise_stripes(destination: View, source: View, stripes: int, whole_bytes: Any, zero: Any) -> None:
    """Quantise `stripes` x 32 fp32 activations to int8 with one shared scale.

    `whole_bytes` is 1 if the weights' codes use all eight bits, or else 0. AVX2's dot could saturate on such codes,
    so there the scale also keeps the sum of each two neighbours within 128. `zero` is the weights' code for zero.
    """
    numbers = source.with_stride(STRIPE).load_rows(stripes, STRIPE)
    magnitudes = abs(numbers)
    if target().byte_dot(None, STRIPE // QUAD).bounds_pairs:
        pair_sums = numbers + numbers.map(_swap_neighbours)
        magnitudes = maximum(abs(pair_sums) * _PAIR_SHARE * whole_bytes, magnitudes)
    largest = magnitudes.reinterpret(INT32).max().reinterpret(FLOAT)  # compared as integers, so that a NaN wins
    scale = largest * (1 / 127) + largest * 0.0  # the second term makes it NaN if any number is not finite
    for stripe in range(stripes):
        codes = destination.after(stripe * LHS_STRIPE_BYTES)
        metadata = metadata_of(codes)
        reciprocal = where(largest > SMALLEST_SCALED, 127.0 / largest, 0.0)
        integers = store_rounded(codes, numbers.row(stripe), reciprocal) - ROUNDER  # as floats
        if stripes == 1:
            total = integers.sum()
            # Adding ROUNDER leaves an integer in a float's low bits.
            metadata.cast(I32)[ZERO_CORRECTION] = fma(total, zero * -1, ROUNDER).reinterpret(INT32) - _ROUNDER_BITS
        else:
            halves = [Tile(integers.parts, 2).row(half).sum() for half in range(2)]
            total = halves[0] + halves[1]
            for half, half_total in enumerate(halves):
                metadata[HALF_TOTALS + half] = scale * half_total
        metadata[SCALE] = scale
        metadata[TOTAL] = scale * total
