"""Arithmetic that the kernels share: rounding, NaNs, and the matrix product of two tiles."""

import triton
import triton.language as tl

# Triton's interpreter holds bf16 as integers: it can neither round to it nor multiply it.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # the lowest finite fp32


class Constants:
    """The base of the frozen dataclasses that kernels are compiled for. Triton needs each field to be a constexpr.

    Triton hashes these objects at every launch. To keep that quick they compare by identity, so they must come from
    cached functions.
    """

    def __post_init__(self) -> None:
        if not INTERPRETED:
            vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})


def tile_width(count: int) -> int:
    """Return the least side that holds `count` elements, for a tile that `tl.dot` will accept."""
    return max(16, triton.next_power_of_2(count))


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round to the nearest number of this type. Bits change only if the type does."""
    if x.dtype == dtype:
        rounded = x
    elif INTERPRETED and dtype == tl.bfloat16:
        wide = x.to(tl.float32)
        bits = wide.to(tl.uint32, bitcast=True)
        bits = tl.where(wide == wide, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        rounded = bits.to(tl.uint16).to(dtype, bitcast=True)
    else:
        rounded = x.to(tl.float32).to(dtype)
    return rounded


@triton.jit
def put(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Store `x`, rounded to the type that the pointers point to."""
    tl.store(pointers, round_to(x, pointers.dtype.element_ty), mask)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < INFINITY


@triton.jit
def invalidate(x: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """Return `x` with NaN wherever the condition holds."""
    return tl.where(condition, float("nan"), x)


@triton.jit
def to_terms(x: tl.tensor, dtype: tl.constexpr, EXACT: tl.constexpr) -> tuple:
    """Make the left operand of `multiply`: `x` in `dtype` and, if `EXACT`, a second term for the rounding error."""
    high = round_to(x, dtype)
    return (high, round_to(x - high.to(tl.float32), dtype)) if EXACT else (high,)


@triton.jit
def multiply(terms: tl.tuple, right: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """Add the product of a tile from `to_terms` and `right` to an fp32 accumulator."""
    for term in tl.static_range(len(terms)):
        if INTERPRETED:
            accumulator = tl.dot(terms[term].to(tl.float32), right.to(tl.float32), accumulator)
        else:
            accumulator = tl.dot(terms[term], right, accumulator, input_precision="ieee")
    return accumulator
