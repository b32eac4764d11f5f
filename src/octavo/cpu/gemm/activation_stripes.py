"""The left operand of a product with quantised weights: rows of bytes, a block of depth at a time.

A stripe is 32 signed bytes, their fp32 scale, and the sums of the numbers that they stand for, in all and in each half.
If its scale is its own, the last is instead the integer that takes away what the codes' zero adds, so that a weight
of zero gives exactly zero.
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

SCALE, TOTAL, HALVES, SURPLUS = range(4)
DEPTH_BLOCK = 128  # a block of a panel stays in the L1 cache while every row passes over it
LEFT_STRIPE_BYTES = STRIPE + 4 * F32.bytes
LEFT_ROW_BYTES = DEPTH_BLOCK // STRIPE * LEFT_STRIPE_BYTES
_ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))
_PAIR_SHARE = 127 / 127.9999  # two numbers that add up to under 128 are rounded to at most 128


def numbers_of(stripe: View) -> View:
    return stripe.after(STRIPE).cast(F32)


def _neighbours(vector: Any) -> Any:
    return shuffle(vector, vector, [lane ^ 1 for lane in range(vector.type.count)])


@unrolled
def store_left_stripes(destination: View, source: View, stripes: int, whole_bytes: Any, zero: Any) -> None:
    """They share one scale. The rest is of the codes that they will meet: `whole_bytes` is 1 or 0."""
    numbers = source.with_stride(STRIPE).load_rows(stripes, STRIPE)
    sizes = abs(numbers)
    if target().byte_dot(None, STRIPE // QUAD).bounds_pairs:
        sizes = maximum(abs(numbers + numbers.map(_neighbours)) * _PAIR_SHARE * whole_bytes, sizes)
    largest = sizes.reinterpret(INT32).max().reinterpret(FLOAT)  # as integers, among which a NaN is the largest
    scale = largest * (1 / 127) + largest * 0.0  # NaN, if any number is not finite
    for stripe in range(stripes):
        own = destination.after(stripe * LEFT_STRIPE_BYTES)
        rounded = store_rounded(own, numbers.row(stripe), where(largest > SMALLEST_SCALED, 127.0 / largest, 0.0))
        if stripes == 1:
            sums = [(rounded - ROUNDER).sum()]
            numbers_of(own).cast(I32)[SURPLUS] = fma(sums[0], zero * -1, ROUNDER).reinterpret(INT32) - _ROUNDER_BITS
        else:
            halves = [Tile((rounded - ROUNDER).parts, 2).row(half).sum() for half in range(2)]
            sums = [halves[0] + halves[1], *halves]
        for place, number in enumerate([1.0, *sums]):
            numbers_of(own)[place] = scale * number
