"""Between a sheet's open form, in floats, and its sealed form, in codes."""

from typing import Any

from octavo.cpu.gemm.kv_codes import decode, encode
from octavo.cpu.gemm.microkernel import cell
from octavo.cpu.kv.pages import BODY, TAIL, PageFormat, Pages, key_bytes, key_panel, value_bytes, value_panel
from octavo.cpu.rowwise.rows import copy_bytes
from octavo.cpu.simd import GRANULE, View, native, unrolled, zeros
from octavo.formats import QuantisedKV


@native
def _spoil_values(keys: View, values: View, pages: Pages, spare: View) -> None:
    """No code stands for a NaN or an infinity in a key, so its value carries it, to just the queries that see it."""
    geometry = pages.geometry
    for first in range(0, geometry.sheet_tokens, GRANULE):
        marks = zeros(1, GRANULE)
        for k in range(geometry.key_dim):
            marks += keys.at(k, first).load(GRANULE) * 0.0
        spare.store(marks)
        for token in range(GRANULE):
            for column in range(geometry.value_dim if spare[token] != 0 else 0):
                cell(values, first + token, column)[0] = spare[token]


@unrolled
def seal(formats: PageFormat, pages: Pages, sheet: View, opened: View, raw: Any, spare: View) -> None:
    """With `raw`, the open form holds codes."""
    geometry = pages.geometry
    keys, values = key_panel(pages, formats.open, opened), value_panel(pages, formats.open, TAIL, opened)
    own_keys, own_values = key_bytes(pages, BODY, sheet), value_bytes(pages, BODY, sheet)
    if isinstance(formats.keys, QuantisedKV):
        encode(formats.keys, own_keys, keys, geometry.key_depth, geometry.sheet_tokens, False, raw, spare)
        _spoil_values(keys, values, pages, spare)
    else:
        copy_bytes(own_keys, opened, own_keys.stride)
    if isinstance(formats.values, QuantisedKV):
        encode(formats.values, own_values, values, geometry.sheet_tokens, geometry.value_dim, True, raw, spare)
    else:
        copy_bytes(own_values, value_bytes(pages, TAIL, opened), own_values.stride)


@unrolled
def unseal(formats: PageFormat, pages: Pages, opened: View, sheet: View, raw: Any) -> None:
    geometry = pages.geometry
    keys, values = key_panel(pages, formats.open, opened), value_panel(pages, formats.open, TAIL, opened)
    own_keys, own_values = key_bytes(pages, BODY, sheet), value_bytes(pages, BODY, sheet)
    if isinstance(formats.keys, QuantisedKV):
        decode(formats.keys, keys, own_keys, geometry.key_depth, geometry.sheet_tokens, raw)
    else:
        copy_bytes(opened, own_keys, own_keys.stride)
    if isinstance(formats.values, QuantisedKV):
        decode(formats.values, values, own_values, geometry.sheet_tokens, geometry.value_dim, raw)
    else:
        copy_bytes(value_bytes(pages, TAIL, opened), own_values, own_values.stride)
