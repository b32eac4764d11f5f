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


F32 = Format("f32", np.dtype(np.float32))
F16 = Format("f16", np.dtype(np.float16))
BF16 = Format("bf16", np.dtype(ml_dtypes.bfloat16), interleave=2)
F64 = Format("f64", np.dtype(np.float64))
BOOL = Format("bool", np.dtype(np.bool_))
U8 = Format("u8", np.dtype(np.uint8), interleave=4)
INT8 = Format("int8", np.dtype(np.uint8))  # a cache's codes
I32 = Format("i32", np.dtype(np.int32))
I64 = Format("i64", np.dtype(np.int64))

FLOATS = (F32, F16, BF16)  # of activations, weights and caches
MASKS = (*FLOATS, F64, BOOL)


def named_format(dtype: Any, argument: str, choices: tuple[Format, ...] = FLOATS) -> Format:
    """The format that a user means by "f16", `np.float16` or `torch.float16`."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    for candidate in choices:
        if name == candidate.name or (candidate in FLOATS and name == candidate.dtype.name):
            return candidate
    raise ValueError(f"{argument} must be one of {', '.join(repr(f.name) for f in choices)}, not {dtype!r}")
