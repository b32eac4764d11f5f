"""Element formats, as records."""

from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    dtype: np.dtype = field(repr=False)
    # How many neighbours along a product's summed axis lie together in a panel, as dot instructions need them.
    interleave: int = field(default=1, repr=False)

    @property
    def bytes(self) -> int:
        return self.dtype.itemsize

    @property
    def bits(self) -> float:
        """For each number."""
        return 8 * self.bytes


F32 = Format("f32", np.dtype(np.float32))
F16 = Format("f16", np.dtype(np.float16))
BF16 = Format("bf16", np.dtype(ml_dtypes.bfloat16), interleave=2)
F64 = Format("f64", np.dtype(np.float64))
BOOL = Format("bool", np.dtype(np.bool_))
U8 = Format("u8", np.dtype(np.uint8), interleave=4)
I32 = Format("i32", np.dtype(np.int32))
I64 = Format("i64", np.dtype(np.int64))

FLOATS = (F32, F16, BF16)  # of activations, weights and caches
MASKS = (*FLOATS, F64, BOOL)


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantisedKV(Format):
    """A cache's codes. A number is `code * step + minimum`, and some neighbours share that f16 step and minimum."""

    dtype: np.dtype = field(default=np.dtype(np.uint8), repr=False)
    code_bits: int

    @property
    def bits(self) -> float:
        """Of the code alone."""
        return self.code_bits

    @property
    def largest(self) -> int:
        return (1 << self.code_bits) - 1


INT8, INT4 = QuantisedKV("int8", code_bits=8), QuantisedKV("int4", code_bits=4)
CACHED = (*FLOATS, INT8, INT4)


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantised(Format):
    """One of ggml's types. A weight is `step * (code - zero) + minimum`, and a *group* shares a step and a minimum.

    A *block* has an f16 scale, and an f16 offset if there is a minimum. Each of its groups multiplies them by
    small integers of its own.
    """

    dtype: np.dtype = field(default=np.dtype(np.uint8), repr=False)
    ggml_id: int
    ggml_bytes: int  # of a block
    planes: tuple[int, ...]  # a code's bits, low to high, in fields that divide a byte
    block: int = 32
    group: int = 32
    zero: int = 0
    has_minimum: bool = False
    factor_bits: int = 0  # of a group's integers: 0 if it has none, 4 if two share a byte, or 8
    table: tuple[int, ...] = ()  # the values that codes stand for, if not themselves

    @property
    def signed(self) -> bool:
        """Whether the codes, once looked up, are whole signed bytes."""
        return bool(self.table) or self.planes == (8,)

    @property
    def bits(self) -> float:
        return 8 * self.ggml_bytes / self.block


_CURVE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_K: dict[str, Any] = {"block": 256, "factor_bits": 8}

QUANTISED = (
    Quantised("q4_0", ggml_id=2, ggml_bytes=18, planes=(4,), zero=8),
    Quantised("q4_1", ggml_id=3, ggml_bytes=20, planes=(4,), has_minimum=True),
    Quantised("q5_0", ggml_id=6, ggml_bytes=22, planes=(4, 1), zero=16),
    Quantised("q5_1", ggml_id=7, ggml_bytes=24, planes=(4, 1), has_minimum=True),
    Quantised("q8_0", ggml_id=8, ggml_bytes=34, planes=(8,)),
    Quantised("q2_k", ggml_id=10, ggml_bytes=84, planes=(2,), group=16, has_minimum=True, block=256, factor_bits=4),
    Quantised("q3_k", ggml_id=11, ggml_bytes=110, planes=(2, 1), group=16, zero=4, **_K),
    Quantised("q4_k", ggml_id=12, ggml_bytes=144, planes=(4,), has_minimum=True, **_K),
    Quantised("q5_k", ggml_id=13, ggml_bytes=176, planes=(4, 1), has_minimum=True, **_K),
    Quantised("q6_k", ggml_id=14, ggml_bytes=210, planes=(4, 2), group=16, zero=32, **_K),
    Quantised("iq4_nl", ggml_id=20, ggml_bytes=18, planes=(4,), table=_CURVE),
    Quantised("iq4_xs", ggml_id=23, ggml_bytes=136, planes=(4,), table=_CURVE, **_K),
)
WEIGHTS = (*FLOATS, *QUANTISED)
GGML_TYPES: dict[int, Format] = {0: F32, 1: F16, 30: BF16} | {element.ggml_id: element for element in QUANTISED}


def named_format(dtype: Any, argument: str, choices: tuple[Format, ...] = FLOATS) -> Format:
    """The format that a user means by "f16", `np.float16` or `torch.float16`."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.").lower()
    for candidate in choices:
        if name == candidate.name or (candidate in FLOATS and name == candidate.dtype.name):
            return candidate
    raise ValueError(f"{argument} must be one of {', '.join(repr(f.name) for f in choices)}, not {dtype!r}")
