"""The layout of quantised panels. It is the same for every type, whose record gives the sizes.

A panel is 64 columns, block after block. A block is a row of f16 scales, perhaps a row of offsets, and its *stripes*.
A stripe is 32 steps of the summed axis: rows of its groups' factors, a byte for each column, and then its planes.
A plane of `n` bits is `n` rows with a 32-bit word for each column. A word holds four neighbours in its four bytes,
and the following fours in the higher bits of the same bytes.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from octavo.formats import Quantised
from octavo.ggml import take_apart

PANEL_COLUMNS = 64
STRIPE = 32
QUAD = 4  # neighbours that one lane of a dot takes
_LOW_BITS = 0x01010101


class Striping(NamedTuple):
    """Bytes for each column."""

    header: int
    factors: int  # of a stripe
    stripe: int
    block: int


@cache
def striping(element: Quantised) -> Striping:
    numbers = 1 + element.has_minimum
    factors = STRIPE // element.group * numbers * element.factor_bits // 8
    stripe = factors + QUAD * sum(element.planes)
    return Striping(2 * numbers, factors, stripe, 2 * numbers + element.block // STRIPE * stripe)


class Field(NamedTuple):
    """Where some of the bits of four codes lie."""

    row: int  # among a stripe's rows of words
    shift: int  # within each byte
    mask: int  # of the word, once that is shifted down
    place: int  # of the bits in the code


@cache
def fields_of(element: Quantised, quad: int) -> tuple[Field, ...]:
    fields, below = [], 0
    for bits in element.planes:
        row, slot = divmod(quad, 8 // bits)
        fields.append(Field(below + row, slot * bits, ((1 << bits) - 1) * _LOW_BITS, below))
        below += bits
    return tuple(fields)


@cache
def _field_table(element: Quantised) -> np.ndarray:
    """[part of a Field, quad, plane]."""
    return np.moveaxis(np.array([fields_of(element, quad) for quad in range(STRIPE // QUAD)], np.uint32), -1, 0)


def sections_of(panels: np.ndarray, element: Quantised) -> tuple[np.ndarray, ...]:
    """Views of panels [count, bytes], each with the panel first and the column last.

    They are the f16s [block, 1 or 2], the factors [block, stripe, row] and the words [block, stripe, row].
    """
    sizes, count = striping(element), len(panels)
    blocks = panels.reshape(count, -1, sizes.block * PANEL_COLUMNS)
    header, stripes = np.split(blocks, [sizes.header * PANEL_COLUMNS], axis=-1)
    stripes = stripes.reshape(*blocks.shape[:2], -1, sizes.stripe * PANEL_COLUMNS)
    factors, words = np.split(stripes, [sizes.factors * PANEL_COLUMNS], axis=-1)
    typed = header.view(np.float16), factors, words.view(np.uint32)
    return tuple(part.reshape(*part.shape[:-1], part.shape[-1] // PANEL_COLUMNS, PANEL_COLUMNS) for part in typed)


def pack(panels: np.ndarray, rows: np.ndarray, element: Quantised) -> None:
    """Fill zeroed panels [count, bytes] from ggml's rows [count * 64, bytes]."""
    parts, (halves, factors, words) = take_apart(rows, element), sections_of(panels, element)

    def by_column(part: np.ndarray, *inner: int) -> np.ndarray:
        return np.moveaxis(part.reshape(len(panels), PANEL_COLUMNS, halves.shape[1], *inner), 1, -1)

    halves[:] = by_column(parts.halves.view(np.float16), -1)
    if parts.factors is not None:
        both = parts.factors
        if parts.offset_factors is not None:
            nibbles = element.factor_bits == 4
            both = both | parts.offset_factors << 4 if nibbles else np.stack([both, parts.offset_factors], axis=-1)
        factors[:] = by_column(both, *factors.shape[2:4])
    quads = by_column(parts.codes.view(np.uint32), -1, STRIPE // QUAD)
    if element.planes == (8,):
        words[:] = quads
        return
    for quad in range(STRIPE // QUAD):
        own = np.ascontiguousarray(quads[..., quad, :])
        for field in fields_of(element, quad):
            words[..., field.row, :] |= (own >> field.place & field.mask) << field.shift


def decode_rows(sections: tuple[np.ndarray, ...], indices: np.ndarray, element: Quantised) -> np.ndarray:
    """Rows of the matrix, in fp32."""
    where = indices // PANEL_COLUMNS, ..., indices % PANEL_COLUMNS
    halves, factors, words = (section[where] for section in sections)
    quads: Any = words
    if element.planes != (8,):
        rows, shifts, masks, places = _field_table(element)
        quads = np.bitwise_or.reduce((words[..., rows] >> shifts & masks) << places, axis=-1)
    codes = np.ascontiguousarray(quads).view(np.int8).reshape(*halves.shape[:2], -1, element.group)
    numbers = np.array(element.table, np.int8)[codes] if element.table else codes - element.zero
    steps, minima = (halves[..., which, None].astype(np.float32) for which in (0, -1))
    if element.factor_bits:
        factors = factors.reshape(*codes.shape[:3], -1)
        if element.factor_bits == 4:
            factors = np.concatenate([factors & 15, factors >> 4], axis=-1)
        steps, minima = steps * factors[..., 0].view(np.int8), -minima * factors[..., -1]
    weights = steps[..., None] * numbers
    return (weights + minima[..., None] if element.has_minimum else weights).reshape(len(indices), -1)
