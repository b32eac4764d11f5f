"""Checks for arguments that are plain numbers. Each error names the argument."""

import operator
import sys
from typing import Any

_FP32_LIMIT = 3e38  # a little under the largest fp32


def whole_number(value: Any, name: str, least: int, most: int = sys.maxsize) -> int:
    """Return `value` as an int, or raise unless it is an integer from `least` to `most`, inclusive."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if not least <= number <= most:
        if most == sys.maxsize and number < least:
            raise ValueError(f"{name} must be at least {least:,}, not {number:,}")
        raise ValueError(f"{name} must be from {least:,} to {most:,}, not {number:,}")
    return number


def finite_number(value: Any, name: str, least: float = -_FP32_LIMIT) -> float:
    """Return `value` as a float, or raise unless it is at least `least` and finite in fp32."""
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not least <= float(value) <= _FP32_LIMIT:
        bound = "" if least < 0 else f" and at least {least:g}"
        raise ValueError(f"{name} must be finite{bound}, not {value!r}")
    return float(value)
