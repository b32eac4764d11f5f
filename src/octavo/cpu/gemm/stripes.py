"""The layout of panels of quantised weights. One layout serves all of ggml's types, whose records give the sizes.

A panel holds 64 columns (outputs), one ggml block after another along the summed axis. Everything in it is a row with
one entry for each column, so that a vector load takes the same item of several columns. A block is:

- a row of f16 scales and, if the type has a minimum, a row of f16 offsets;
- its *stripes*, each 32 positions of the summed axis. A stripe is:
  - if the type has integer factors, rows of bytes with those of the stripe's groups;
  - its bit planes. A plane of `n` bits is `n` rows of 32-bit words.

A *quad* is four neighbours along the summed axis, which one lane of a byte dot takes. The lowest `n` bits of a word's
four bytes belong to one quad, and the higher bits of the same bytes to the quads that follow.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from octavo.formats import F16, Quantised
from octavo.ggml import take_apart

PANEL_COLUMNS = 64
STRIPE = 32
QUAD = 4
_LOW_BITS = 0x01010101  # the lowest bit of each byte of a word


class Striping(NamedTuple):
    """The bytes that one column takes in each part of a block."""

    header: int  # the f16 scale and any offset
    factors: int  # one stripe's factors
    stripe: int  # one stripe, with its factors
    block: int  # the header and all the stripes


@cache
def striping(element: Quantised) -> Striping:
    terms = 2 if element.has_minimum else 1  # the scale, and any minimum
    header = terms * F16.bytes
    factors = STRIPE // element.group * terms * element.factor_bits // 8
    stripe = factors + QUAD * sum(element.planes)
    return Striping(header=header, factors=factors, stripe=stripe, block=header + element.block // STRIPE * stripe)


class Field(NamedTuple):
    """Where one plane keeps its bits of a quad's four codes."""

    row: int  # among a stripe's rows of words
    shift: int  # of the bits within each byte
    mask: int  # selects the bits of all four codes, once the word has been shifted down
    place: int  # of the bits within a code


@cache
def fields_of(element: Quantised, quad: int) -> tuple[Field, ...]:
    """The field in each plane of the quad with this number in its stripe."""
    fields = []
    lower_bits = 0  # in the planes so far, which have also taken this many rows
    for bits in element.planes:
        row, slot = divmod(quad, 8 // bits)
        mask = ((1 << bits) - 1) * _LOW_BITS
        fields.append(Field(row=lower_bits + row, shift=slot * bits, mask=mask, place=lower_bits))
        lower_bits += bits
    return tuple(fields)


@cache
def _field_table(element: Quantised) -> np.ndarray:
    """Every field of a stripe, as an array [member of `Field`, quad, plane]."""
    return np.moveaxis(np.array([fields_of(element, quad) for quad in range(STRIPE // QUAD)], np.uint32), -1, 0)


class Sections(NamedTuple):
    """NumPy views of the parts of some panels."""

    headers: np.ndarray  # f16 [panel, block, scale or offset, column]
    factors: np.ndarray  # uint8 [panel, block, stripe, row, column]
    words: np.ndarray  # uint32 [panel, block, stripe, row, column]


def sections_of(panels: np.ndarray, element: Quantised) -> Sections:
    """Split panels [count, bytes] into views of their parts."""

    def in_rows(part: np.ndarray) -> np.ndarray:
        return part.reshape(*part.shape[:-1], part.shape[-1] // PANEL_COLUMNS, PANEL_COLUMNS)

    sizes = striping(element)
    blocks = panels.reshape(len(panels), -1, sizes.block * PANEL_COLUMNS)
    headers, stripes = np.split(blocks, [sizes.header * PANEL_COLUMNS], axis=-1)
    stripes = stripes.reshape(*blocks.shape[:2], -1, sizes.stripe * PANEL_COLUMNS)
    factors, words = np.split(stripes, [sizes.factors * PANEL_COLUMNS], axis=-1)
    return Sections(in_rows(headers.view(np.float16)), in_rows(factors), in_rows(words.view(np.uint32)))


def pack(panels: np.ndarray, rows: np.ndarray, element: Quantised) -> None:
    """Fill zeroed panels [count, bytes] from rows of ggml's blocks [count * 64, bytes]."""
    parts = take_apart(rows, element)
    sections = sections_of(panels, element)
    blocks = sections.headers.shape[1]

    def by_column(part: np.ndarray, *inner: int) -> np.ndarray:
        """Turn a part with a row for each of ggml's blocks into [panel, block, *inner, column]."""
        return np.moveaxis(part.reshape(len(panels), PANEL_COLUMNS, blocks, *inner), 1, -1)

    sections.headers[:] = by_column(parts.header.view(np.float16), -1)
    if parts.factors is not None:
        if parts.offset_factors is None:
            factors = parts.factors
        elif element.factor_bits == 4:
            factors = parts.factors | parts.offset_factors << 4
        else:
            factors = np.stack([parts.factors, parts.offset_factors], axis=-1)
        sections.factors[:] = by_column(factors, *sections.factors.shape[2:4])

    quads = by_column(parts.codes.view(np.uint32), -1, STRIPE // QUAD)
    if element.planes == (8,):
        sections.words[:] = quads
        return
    for quad in range(STRIPE // QUAD):
        codes = np.ascontiguousarray(quads[..., quad, :])
        for field in fields_of(element, quad):
            sections.words[..., field.row, :] |= (codes >> field.place & field.mask) << field.shift


def decode_rows(sections: Sections, indices: np.ndarray, element: Quantised) -> np.ndarray:
    """Dequantise some rows of the original [out, in] matrix to fp32. Each of them is one column of a panel."""
    columns = indices // PANEL_COLUMNS, ..., indices % PANEL_COLUMNS
    headers = sections.headers[columns]
    words = sections.words[columns]

    quads: Any = words
    if element.planes != (8,):
        rows, shifts, masks, places = _field_table(element)
        quads = np.bitwise_or.reduce((words[..., rows] >> shifts & masks) << places, axis=-1)
    # The codes are [row, block, group, position].
    codes = np.ascontiguousarray(quads).view(np.int8).reshape(*headers.shape[:2], -1, element.group)
    numbers = np.array(element.table, np.int8)[codes] if element.table else codes - element.zero

    scales = headers[..., 0, None].astype(np.float32)
    minima = headers[..., -1, None].astype(np.float32)  # used only if the type has a minimum
    if element.factor_bits:
        factors = sections.factors[columns].reshape(*codes.shape[:3], -1)
        if element.factor_bits == 4:
            factors = np.concatenate([factors & 15, factors >> 4], axis=-1)
        scales = scales * factors[..., 0].view(np.int8)
        minima = -minima * factors[..., -1]
    weights = scales[..., None] * numbers
    if element.has_minimum:
        weights = weights + minima[..., None]
    return weights.reshape(len(indices), -1)
