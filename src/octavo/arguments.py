"""Checking the arguments that are plain numbers."""

import operator
import sys
from typing import Any


def whole_number(value: Any, name: str, least: int, most: int = sys.maxsize) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if not least <= number <= most:
        bounds = f"at least {least:,}" if most == sys.maxsize and number < least else f"from {least:,} to {most:,}"
        raise ValueError(f"{name} must be {bounds}, not {number:,}")
    return number


def finite_number(value: Any, name: str, least: float = -3e38) -> float:
    """A real number that fits in fp32."""
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not least <= float(value) <= 3e38:
        raise ValueError(f"{name} must be finite{'' if least < 0 else f' and at least {least:g}'}, not {value!r}")
    return float(value)
