"""The formats of elements: plain types, a quantised KV cache's codes, and ggml's types of quantised weights."""

from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False)
class Format:
    """How numbers are stored. Each format exists once, so formats are compared by identity."""

    name: str
    dtype: np.dtype = field(repr=False)
    # How many neighbours along a GEMM's summed axis lie together in a panel, as dot instructions need them.
    interleave: int = field(default=1, repr=False)

    @property
    def bytes(self) -> int:
        return self.dtype.itemsize

    @property
    def bits(self) -> float:
        """The bits that one number takes."""
        return 8 * self.bytes


F32 = Format("f32", np.dtype(np.float32))
F16 = Format("f16", np.dtype(np.float16))
BF16 = Format("bf16", np.dtype(ml_dtypes.bfloat16), interleave=2)
F64 = Format("f64", np.dtype(np.float64))
BOOL = Format("bool", np.dtype(np.bool_))
U8 = Format("u8", np.dtype(np.uint8), interleave=4)
I32 = Format("i32", np.dtype(np.int32))
I64 = Format("i64", np.dtype(np.int64))

FLOATS = (F32, F16, BF16)  # the formats of activations, and of unquantised weights and caches
MASKS = (*FLOATS, F64, BOOL)  # the formats that an attention mask may have


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantisedKV(Format):
    """A quantised KV cache's unsigned codes. A number is `code * scale + minimum`, with an f16 scale and minimum.

    `cpu/gemm/kv_codes.py` says which numbers share those on the CPU.
    """

    dtype: np.dtype = field(default=np.dtype(np.uint8), repr=False)
    code_bits: int

    @property
    def bits(self) -> float:
        """The bits of a code alone, without its share of the scale and the minimum."""
        return self.code_bits

    @property
    def largest(self) -> int:
        """The highest code."""
        return (1 << self.code_bits) - 1


INT8 = QuantisedKV("int8", code_bits=8)
INT4 = QuantisedKV("int4", code_bits=4)
CACHED = (*FLOATS, INT8, INT4)


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantised(Format):
    """One of ggml's quantised types. A weight is `scale * (code - zero) + minimum`.

    A *group* of weights shares a scale and a minimum. A *block* stores one f16 scale and, if the type has a minimum,
    one f16 offset. Either the block is a single group, or (as in a k-quant's super-block) each of its groups multiplies
    the two by small integer *factors* of its own.
    """

    dtype: np.dtype = field(default=np.dtype(np.uint8), repr=False)
    ggml_id: int
    ggml_bytes: int  # of a block
    planes: tuple[int, ...]  # a code's bits, low to high, in fields that divide a byte
    block: int = 32  # weights in a block
    group: int = 32  # weights in a group
    zero: int = 0  # the code that stands for zero
    has_minimum: bool = False
    factor_bits: int = 0  # 0 if groups have no factors, 4 if a group's two share a byte, or 8
    table: tuple[int, ...] = ()  # the values that codes stand for, if not themselves

    @property
    def signed(self) -> bool:
        """Whether the codes, once looked up, are whole signed bytes."""
        return bool(self.table) or self.planes == (8,)

    @property
    def bits(self) -> float:
        """The bits for each weight, including its share of the block's scales."""
        return 8 * self.ggml_bytes / self.block


_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_K_QUANT: dict[str, Any] = {"block": 256, "factor_bits": 8}

QUANTISED = (
    Quantised("q4_0", ggml_id=2, ggml_bytes=18, planes=(4,), zero=8),
    Quantised("q4_1", ggml_id=3, ggml_bytes=20, planes=(4,), has_minimum=True),
    Quantised("q5_0", ggml_id=6, ggml_bytes=22, planes=(4, 1), zero=16),
    Quantised("q5_1", ggml_id=7, ggml_bytes=24, planes=(4, 1), has_minimum=True),
    Quantised("q8_0", ggml_id=8, ggml_bytes=34, planes=(8,)),
    Quantised("q2_k", ggml_id=10, ggml_bytes=84, planes=(2,), group=16, has_minimum=True, block=256, factor_bits=4),
    Quantised("q3_k", ggml_id=11, ggml_bytes=110, planes=(2, 1), group=16, zero=4, **_K_QUANT),
    Quantised("q4_k", ggml_id=12, ggml_bytes=144, planes=(4,), has_minimum=True, **_K_QUANT),
    Quantised("q5_k", ggml_id=13, ggml_bytes=176, planes=(4, 1), has_minimum=True, **_K_QUANT),
    Quantised("q6_k", ggml_id=14, ggml_bytes=210, planes=(4, 2), group=16, zero=32, **_K_QUANT),
    Quantised("iq4_nl", ggml_id=20, ggml_bytes=18, planes=(4,), table=_IQ4_VALUES),
    Quantised("iq4_xs", ggml_id=23, ggml_bytes=136, planes=(4,), table=_IQ4_VALUES, **_K_QUANT),
)
WEIGHTS = (*FLOATS, *QUANTISED)
GGML_TYPES: dict[int, Format] = {0: F32, 1: F16, 30: BF16} | {element.ggml_id: element for element in QUANTISED}


def named_format(dtype: Any, argument: str, choices: tuple[Format, ...] = FLOATS) -> Format:
    """The format among `choices` that a user means by "f16", `np.float16` or `torch.float16`.

    `argument` names the parameter, for the error if there is no such format.
    """
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.").lower()
    for candidate in choices:
        if name == candidate.name or (candidate in FLOATS and name == candidate.dtype.name):
            return candidate
    raise ValueError(f"{argument} must be one of {', '.join(repr(f.name) for f in choices)}, not {dtype!r}")
