"""Quantising an open sheet of floats into a sheet of codes, and dequantising it again.

A cache may quantise only its keys or only its values. The other panel is then copied as it is.
"""

from typing import Any

from octavo.cpu.gemm.kv_codes import decode, encode
from octavo.cpu.gemm.microkernel import cell
from octavo.cpu.kv.pages import BODY, TAIL, PageFormat, Pages, key_bytes, key_panel, value_bytes, value_panel
from octavo.cpu.rowwise.rows import copy_bytes
from octavo.cpu.simd import GRANULE, View, native, unrolled, zeros
from octavo.formats import QuantisedKV


@native
def _invalidate_values(keys: View, values: View, pages: Pages, spare: View) -> None:
    """Fill with NaN the value of each token whose key has a NaN or an infinity.

    No code can stand for such a number in a key. The value carries it instead, to just the queries that see the token.
    """
    geometry = pages.geometry
    for first in range(0, geometry.sheet_tokens, GRANULE):
        marks = zeros(1, GRANULE)  # a token's lane stays 0 if its key is finite, and becomes NaN if not
        for k in range(geometry.key_dim):
            marks += keys.at(k, first).load(GRANULE) * 0.0
        spare.store(marks)
        for token in range(GRANULE):
            if spare[token] != 0:
                for column in range(geometry.value_dim):
                    cell(values, first + token, column)[0] = spare[token]


@unrolled
def quantise_sheet(formats: PageFormat, pages: Pages, sheet: View, open_sheet: View, raw: Any, spare: View) -> None:
    """Quantise `open_sheet` into `sheet`, which lies in a page.

    With `raw`, the floats in `open_sheet` are codes already, and the sheet's scales and minima are left alone.
    `spare` is room for three floats for each key dimension or each token, whichever are more.
    """
    geometry = pages.geometry
    open_keys = key_panel(pages, formats.open, open_sheet)
    open_values = value_panel(pages, formats.open, TAIL, open_sheet)
    keys = key_bytes(pages, BODY, sheet)
    values = value_bytes(pages, BODY, sheet)
    if isinstance(formats.keys, QuantisedKV):
        encode(formats.keys, keys, open_keys, geometry.key_depth, geometry.sheet_tokens, False, raw, spare)
        _invalidate_values(open_keys, open_values, pages, spare)
    else:
        copy_bytes(keys, open_sheet, keys.stride)
    if isinstance(formats.values, QuantisedKV):
        encode(formats.values, values, open_values, geometry.sheet_tokens, geometry.value_dim, True, raw, spare)
    else:
        copy_bytes(values, value_bytes(pages, TAIL, open_sheet), values.stride)


@unrolled
def dequantise_sheet(formats: PageFormat, pages: Pages, open_sheet: View, sheet: View, raw: Any) -> None:
    """Dequantise `sheet` into `open_sheet`. With `raw`, that gets the codes themselves, as floats."""
    geometry = pages.geometry
    open_keys = key_panel(pages, formats.open, open_sheet)
    open_values = value_panel(pages, formats.open, TAIL, open_sheet)
    keys = key_bytes(pages, BODY, sheet)
    values = value_bytes(pages, BODY, sheet)
    if isinstance(formats.keys, QuantisedKV):
        decode(formats.keys, open_keys, keys, geometry.key_depth, geometry.sheet_tokens, raw)
    else:
        copy_bytes(open_sheet, keys, keys.stride)
    if isinstance(formats.values, QuantisedKV):
        decode(formats.values, open_values, values, geometry.sheet_tokens, geometry.value_dim, raw)
    else:
        copy_bytes(value_bytes(pages, TAIL, open_sheet), values, values.stride)
