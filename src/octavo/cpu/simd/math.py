"""Elementary functions on tiles and scalars, good to a few parts in ten million. NaNs pass through.

The polynomials are minimax fits over the ranges that their callers reduce to.
"""

import math
from collections.abc import Sequence
from typing import Any

from octavo.cpu.simd.emit import FLOAT, INT32, intrinsic, unrolled
from octavo.cpu.simd.tile import Tile, fma, maximum, where

_LN2_HIGH = 0.693145751953125  # the leading bits of log(2): few enough that their product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
ROUNDER = 1.5 * 2**23  # adding this to a float rounds it to a whole number, and leaves that number in the low bits
_BIASED_ROUNDER = ROUNDER + 127  # this also adds the bias of an fp32's exponent
_SMALLEST_EXPONENT = -87.0  # below this, exp would be subnormal
_NEGLIGIBLE_POWER = -80  # a softmax weight below this power of two is taken as zero

# Polynomials' coefficients, the constant term first.
_EXP = (1.0, 1.0, 0.499992305, 0.166671151, 0.0418903076, 0.00831252505)
_EXPM1_OVER_X = (1.0, 0.5, 0.166665428, 0.0416662815, 0.00836660633, 0.00139464852)
_NORMAL_TAIL = (
    0.0997974811,
    0.0985168432,
    0.103746715,
    0.0329277132,
    0.201758952,
    -0.205784581,
    0.296123428,
    -0.152810324,
    0.025723744,
)


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """Evaluate a polynomial by Horner's rule."""
    result: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _power_of_two(shifted: Tile) -> Tile:
    """Return 2 ** n, given `n + _BIASED_ROUNDER`, by moving its low bits into the exponent."""
    return (shifted.reinterpret(INT32) << 23).reinterpret(FLOAT)


def _split_exponent(x: Tile) -> tuple[Tile, Tile]:
    """Return a power of two and a small remainder, such that exp(x) = power * exp(remainder)."""
    shifted = fma(x, 1 / math.log(2), _BIASED_ROUNDER)
    whole = shifted - _BIASED_ROUNDER
    return _power_of_two(shifted), fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))


@unrolled
def exp(x: Any) -> Any:
    """exp(x), for x up to 88. A result that would be subnormal is zero."""
    power, remainder = _split_exponent(x)
    return where(x < _SMALLEST_EXPONENT, 0.0, power * _polynomial(remainder, _EXP))


@unrolled
def softmax_weight(x: Any, scale: Any) -> Any:
    """exp(x * scale), in fewer steps than `exp`, with an error like that of rounding `scale`.

    Negligible weights are exactly zero, since their products would be subnormal, which is ten times slower.
    """
    rate = scale * (1 / math.log(2))
    shifted = fma(x, rate, _BIASED_ROUNDER)
    fraction = fma(x, rate, _BIASED_ROUNDER - shifted)
    exp2 = [coefficient * math.log(2) ** n for n, coefficient in enumerate(_EXP)]  # the polynomial for 2 ** fraction
    weight = _power_of_two(shifted) * _polynomial(fraction, exp2)
    return where(shifted < _BIASED_ROUNDER + _NEGLIGIBLE_POWER, 0.0, weight)


@unrolled
def rough_exp(x: Any, top: Any) -> Any:
    """exp(x - top) to within 7%, for x up to `top`. It relies on a float's bits rising almost as its logarithm does."""
    shifted = fma(maximum(x - top, _SMALLEST_EXPONENT / 2), 256 / math.log(2), ROUNDER + 127 * 256)
    return (shifted.reinterpret(INT32) << 15).reinterpret(FLOAT)


@unrolled
def rough_log(x: Any) -> Any:
    """log(x), by the inverse of `rough_exp`'s approximation."""
    return fma(x.reinterpret(INT32).to_floats(), math.log(2) / 2**23, -127 * math.log(2))


@unrolled
def log(x: Any) -> Any:
    """The natural logarithm of a scalar. It does not take a tile of vectors."""
    return Tile([intrinsic("llvm.log.f32", FLOAT, x.to_ir())])


@unrolled
def tanh(x: Tile) -> Tile:
    """tanh(x), with a small relative error even near zero, as a soft cap multiplies any error there by the cap.

    It goes through exp(y) - 1, which is formed without cancellation.
    """
    doubled = abs(x) * -2.0
    power, remainder = _split_exponent(where(doubled < -40.0, -40.0, doubled))
    expm1 = fma(power, remainder * _polynomial(remainder, _EXPM1_OVER_X), power - 1.0)
    negative = expm1 / (expm1 + 2.0)
    return where(x < 0.0, negative, -negative)


def _times_sigmoid(x: Tile, logit: Tile) -> Tile:
    """x * sigmoid(logit)."""
    # The product can be a normal number where exp(logit) would be subnormal, so multiply twice by the root of that.
    root = exp(abs(logit) * -0.5)
    return where(logit < 0.0, x * root * root, x) / fma(root, root, 1.0)


def silu(x: Tile) -> Tile:
    return _times_sigmoid(x, x)


def gelu_tanh(x: Tile) -> Tile:
    """GELU in its tanh approximation, using 0.5 * (1 + tanh(y)) = sigmoid(2 * y)."""
    return _times_sigmoid(x, x * fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi))


def gelu(x: Tile) -> Tile:
    """GELU itself: x times the normal distribution's CDF, which is computed from the tail beyond abs(x)."""
    t = 1.0 / fma(abs(x), 0.25, 1.0)
    tail = t * _polynomial(t, _NORMAL_TAIL) * exp(x * x * -0.5)
    return x * where(x < 0.0, tail, 1.0 - tail)


def relu(x: Tile) -> Tile:
    return where(x < 0.0, 0.0, x)
