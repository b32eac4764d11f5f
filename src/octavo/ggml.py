"""Taking ggml's blocks apart, as GGUF files store them. Every type gives the same `Parts`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from octavo.formats import Format, Quantised
from octavo.interrupts import import_whole

QUANTISABLE = "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"  # from floats; the others need ggml's search for their scales


class Parts(NamedTuple):
    """Each is bytes, with a row for each block."""

    halves: np.ndarray  # the f16 scale and, if there is a minimum, the f16 offset
    codes: np.ndarray  # a byte each
    factors: np.ndarray | None = None  # of each group, for the scale; signed, unless there is a minimum
    offset_factors: np.ndarray | None = None  # likewise, for minus the offset


def _fields(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` of bytes holds several runs of numbers, the first in its lowest bits."""
    word = np.dtype(f"<u{min(run, 8)}")
    words = np.ascontiguousarray(packed).view(word).reshape(-1, run // word.itemsize)
    mask = np.full(word.itemsize, (1 << bits) - 1, np.uint8).view(word)[0]
    fields = np.stack([(words >> shift) & mask for shift in range(0, 8, bits)], axis=1)
    return fields.view(np.uint8).reshape(len(packed), -1)


def _four_bits(blocks: np.ndarray) -> Parts:
    return Parts(blocks[:, :-16], _fields(blocks[:, -16:], 4, 16))


def _five_bits(blocks: np.ndarray) -> Parts:
    high = np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little")
    return Parts(blocks[:, :-20], _fields(blocks[:, -16:], 4, 16) | high * np.uint8(16))


def _q2_k(blocks: np.ndarray) -> Parts:
    return Parts(blocks[:, 80:], _fields(blocks[:, 16:80], 2, 32), blocks[:, :16] & 15, blocks[:, :16] >> 4)


def _q3_k(blocks: np.ndarray) -> Parts:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) * np.uint8(4)
    factors = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return Parts(blocks[:, 108:], codes, factors - 32)


def _q4_k(blocks: np.ndarray) -> Parts:
    # Four groups' six bits lie whole in a byte each. The other four have a nibble, and those bytes' top two bits.
    first, last = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)
    factors = np.concatenate([(first & 63).reshape(-1, 2, 4), (last | first >> 6 << 4).reshape(-1, 2, 4)], axis=2)
    return Parts(blocks[:, :4], _fields(blocks[:, -128:], 4, 32), factors[:, 0], factors[:, 1])


def _q5_k(blocks: np.ndarray) -> Parts:
    low = _q4_k(blocks)
    return low._replace(codes=low.codes | _fields(blocks[:, 16:48], 1, 32) * np.uint8(16))


def _q6_k(blocks: np.ndarray) -> Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * np.uint8(16)
    return Parts(blocks[:, 208:], codes, blocks[:, 192:208])


def _iq4_xs(blocks: np.ndarray) -> Parts:
    factors = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return Parts(blocks[:, :2], _fields(blocks[:, 8:], 4, 16), factors - 32)


_READERS: dict[str, Callable[[np.ndarray], Parts]] = {
    **dict.fromkeys(["q4_0", "q4_1", "iq4_nl"], _four_bits),
    **dict.fromkeys(["q5_0", "q5_1"], _five_bits),
    "q8_0": lambda blocks: Parts(blocks[:, :2], blocks[:, 2:]),
    **{reader.__name__[1:]: reader for reader in (_q2_k, _q3_k, _q4_k, _q5_k, _q6_k, _iq4_xs)},
}


def holds_blocks(matrix: np.ndarray) -> bool:
    """Rather than numbers."""
    return matrix.dtype == np.uint8


def inputs_of(matrix: np.ndarray, element: Format) -> int:
    if isinstance(element, Quantised) and holds_blocks(matrix):
        return matrix.shape[-1] // element.ggml_bytes * element.block
    return matrix.shape[-1]


def take_apart(rows: np.ndarray, element: Quantised) -> Parts:
    return _READERS[element.name](rows.reshape(-1, element.ggml_bytes))


def dequantise(rows: np.ndarray, element: Quantised) -> np.ndarray:
    gguf = import_whole("gguf")
    return gguf.dequantize(rows, gguf.GGMLQuantizationType(element.ggml_id))


def quantise(rows: np.ndarray, element: Quantised) -> np.ndarray:
    """Floats [rows, inputs] to blocks [rows, bytes], exactly as ggml rounds them."""
    gguf = import_whole("gguf")
    numbers = rows.astype(np.float32)
    if not np.isfinite(numbers).all():
        raise ValueError(f"a weight is NaN or infinite, which dtype {element.name!r} cannot hold")
    return gguf.quantize(numbers, gguf.GGMLQuantizationType(element.ggml_id))
