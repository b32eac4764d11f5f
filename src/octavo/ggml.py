"""ggml's quantised blocks, as GGUF files store them: unpacking every type into the same `Parts`, and converting floats.

Each reader takes blocks [count, bytes]. Its docstring lists the members of ggml's struct, with their sizes in bytes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from octavo.formats import Format, Quantised
from octavo.interrupts import import_whole

# The types that floats can be quantised to here. The others need ggml's search for their scales.
QUANTISABLE = "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"


class Parts(NamedTuple):
    """The contents of some blocks. Each member is uint8, with a row for each block."""

    header: np.ndarray  # the f16 scale and, if there is a minimum, the f16 offset
    codes: np.ndarray  # one byte for each weight
    factors: np.ndarray | None = None  # each group's factor of the scale; signed, unless there is a minimum
    offset_factors: np.ndarray | None = None  # each group's factor of minus the offset


def _unpack(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Unpack numbers of `bits` bits into a byte each, in ggml's order.

    In each `run` of bytes, the lowest bits of those bytes hold the first `run` numbers, the next bits hold the next
    `run` numbers, and so on.
    """
    word = np.dtype(f"<u{min(run, 8)}")
    words = np.ascontiguousarray(packed).view(word).reshape(-1, run // word.itemsize)
    mask = np.full(word.itemsize, (1 << bits) - 1, np.uint8).view(word)[0]
    fields = np.stack([(words >> shift) & mask for shift in range(0, 8, bits)], axis=1)
    return fields.view(np.uint8).reshape(len(packed), -1)


def _four_bits(blocks: np.ndarray) -> Parts:
    """The scale (2), any offset (2), and the codes (16)."""
    return Parts(blocks[:, :-16], _unpack(blocks[:, -16:], 4, 16))


def _five_bits(blocks: np.ndarray) -> Parts:
    """The scale (2), any offset (2), the codes' fifth bits (4), and their low nibbles (16)."""
    high = np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little")
    return Parts(blocks[:, :-20], _unpack(blocks[:, -16:], 4, 16) | high * np.uint8(16))


def _q8_0(blocks: np.ndarray) -> Parts:
    """The scale (2), and the signed codes (32)."""
    return Parts(blocks[:, :2], blocks[:, 2:])


def _q2_k(blocks: np.ndarray) -> Parts:
    """Each group's two factors as nibbles (16), the codes (64), the scale (2), and the offset (2)."""
    return Parts(blocks[:, 80:], _unpack(blocks[:, 16:80], 2, 32), blocks[:, :16] & 15, blocks[:, :16] >> 4)


def _q3_k(blocks: np.ndarray) -> Parts:
    """The codes' third bits (32), their low two bits (64), six-bit factors plus 32 (12), and the scale (2)."""
    codes = _unpack(blocks[:, 32:96], 2, 32) | _unpack(blocks[:, :32], 1, 32) * np.uint8(4)
    factors = _unpack(blocks[:, 96:104], 4, 8) | _unpack(blocks[:, 104:108], 2, 4) << 4
    return Parts(blocks[:, 108:], codes, factors - 32)


def _q4_k(blocks: np.ndarray) -> Parts:
    """The scale (2), the offset (2), each group's two six-bit factors (12), and the codes (128)."""
    # The first four groups' factors are the low six bits of a byte each. Those of the last four have their low nibbles
    # in the remaining bytes, and their top two bits in the top of the first bytes.
    first = blocks[:, 4:12]
    last = _unpack(blocks[:, 12:16], 4, 4)
    factors = np.concatenate([(first & 63).reshape(-1, 2, 4), (last | first >> 6 << 4).reshape(-1, 2, 4)], axis=2)
    return Parts(blocks[:, :4], _unpack(blocks[:, -128:], 4, 32), factors[:, 0], factors[:, 1])


def _q5_k(blocks: np.ndarray) -> Parts:
    """As q4_k, with the codes' fifth bits (32) before their low nibbles."""
    low = _q4_k(blocks)
    return low._replace(codes=low.codes | _unpack(blocks[:, 16:48], 1, 32) * np.uint8(16))


def _q6_k(blocks: np.ndarray) -> Parts:
    """The codes' low nibbles (128), their top two bits (64), signed factors (16), and the scale (2)."""
    codes = _unpack(blocks[:, :128], 4, 64) | _unpack(blocks[:, 128:192], 2, 32) * np.uint8(16)
    return Parts(blocks[:, 208:], codes, blocks[:, 192:208])


def _iq4_xs(blocks: np.ndarray) -> Parts:
    """The scale (2), the top two bits (2) and low nibbles (4) of the factors plus 32, and the codes (128)."""
    factors = _unpack(blocks[:, 4:8], 4, 1) | _unpack(blocks[:, 2:4], 2, 1) << 4
    return Parts(blocks[:, :2], _unpack(blocks[:, 8:], 4, 16), factors - 32)


_READERS: dict[str, Callable[[np.ndarray], Parts]] = {
    "q4_0": _four_bits,
    "q4_1": _four_bits,
    "q5_0": _five_bits,
    "q5_1": _five_bits,
    "q8_0": _q8_0,
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "iq4_nl": _four_bits,
    "iq4_xs": _iq4_xs,
}


def holds_blocks(matrix: np.ndarray) -> bool:
    """Whether the matrix is the bytes of quantised blocks, and not floats."""
    return matrix.dtype == np.uint8


def inputs_of(matrix: np.ndarray, element: Format) -> int:
    """How many weights a row of the matrix stands for, whether it holds blocks or floats."""
    if isinstance(element, Quantised) and holds_blocks(matrix):
        return matrix.shape[-1] // element.ggml_bytes * element.block
    return matrix.shape[-1]


def take_apart(rows: np.ndarray, element: Quantised) -> Parts:
    """Unpack rows of blocks [..., bytes]."""
    return _READERS[element.name](rows.reshape(-1, element.ggml_bytes))


def dequantise(rows: np.ndarray, element: Quantised) -> np.ndarray:
    """Convert blocks [rows, bytes] to fp32 [rows, inputs]."""
    gguf = import_whole("gguf")
    return gguf.dequantize(rows, gguf.GGMLQuantizationType(element.ggml_id))


def quantise(rows: np.ndarray, element: Quantised) -> np.ndarray:
    """Convert floats [rows, inputs] to blocks [rows, bytes], exactly as ggml rounds them."""
    gguf = import_whole("gguf")
    numbers = rows.astype(np.float32)
    if not np.isfinite(numbers).all():
        raise ValueError(f"a weight is NaN or infinite, which dtype {element.name!r} cannot hold")
    return gguf.quantize(numbers, gguf.GGMLQuantizationType(element.ggml_id))
