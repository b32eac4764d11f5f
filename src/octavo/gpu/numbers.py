"""Rounding, and the tile product."""

import triton
import triton.language as tl

# Triton's interpreter holds bf16 as integers: it can neither round to it nor multiply it.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)


class Constants:
    """The base of frozen dataclasses that kernels are compiled for. Triton needs each field to be a constexpr.

    It hashes them at every launch, so they compare by identity, and come from cached functions.
    """

    def __post_init__(self) -> None:
        if not INTERPRETED:
            vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})


def tile_width(count: int) -> int:
    """The least side of a product's tile that holds this many."""
    return max(16, triton.next_power_of_2(count))


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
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
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < INFINITY


@triton.jit
def invalidate(x: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """NaN where the condition holds."""
    return tl.where(condition, float("nan"), x)


@triton.jit
def split(x: tl.tensor, dtype: tl.constexpr, EXACT: tl.constexpr) -> tuple:
    """The left side of a product: `x` in `dtype` and, if `EXACT`, a second term for what that rounded away."""
    high = narrow(x, dtype)
    return (high, narrow(x - high.to(tl.float32), dtype)) if EXACT else (high,)


@triton.jit
def multiply(terms: tl.tuple, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Add the product of a `split` tile and `right` to fp32 sums."""
    for term in tl.static_range(len(terms)):
        if INTERPRETED:
            sums = tl.dot(terms[term].to(tl.float32), right.to(tl.float32), sums)
        else:
            sums = tl.dot(terms[term], right, sums, input_precision="ieee")
    return sums
