"""Pages in any layout that strides can describe: callers' arrays, and caches whose values lie in their keys."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from octavo.cpu.gemm.panel_copy import COLUMN_RUNS, NO_RUNS, SHORT_LENGTHS, SHORT_RUNS, SUMMED_RUNS
from octavo.cpu.kv.pages import (
    SHEET_TOKENS,
    AnyPages,
    Geometry,
    PageFormat,
    Pages,
    Spacing,
    Store,
    StoreShape,
    Strided,
    sheet_sizes,
    stored_dims,
)
from octavo.cpu.rowwise.rows import format_number
from octavo.cpu.runtime.memory import address_of, reserve_array
from octavo.cpu.simd.shuffles import PIECE_BYTES
from octavo.formats import FLOATS, Format

_FORMATS = {element.dtype: element for element in FLOATS}


class Paged(NamedTuple):
    """An array of keys or of values, and what its axes mean."""

    array: np.ndarray
    page_count: int
    page_size: int
    heads: int
    dim: int
    spacing: bytes
    in_pieces: bool  # its dimensions lie in whole, contiguous pieces

    @property
    def record(self) -> bytes:
        return Strided.pack(address_of(self.array), self.spacing)


@lru_cache(maxsize=256)
def _describe(axes: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, are_keys: bool) -> tuple:
    count, stride = ({"L": 0, "C": 0, **dict(zip(axes, numbers, strict=True))} for numbers in (shape, strides))
    dim, size, piece = count["D"] * (count["C"] if "C" in axes else 1), dtype.itemsize, PIECE_BYTES // dtype.itemsize
    whole_rows = count["D"] == dim
    if are_keys:
        runs = SUMMED_RUNS if stride["D"] == size and (whole_rows or not count["D"] % piece) else NO_RUNS
    elif stride["D"] == size and whole_rows:
        runs = COLUMN_RUNS
    elif stride["N"] == size and not count["N"] % piece:
        runs = SUMMED_RUNS
    elif stride["N"] == size and count["N"] in SHORT_LENGTHS and stride["D"] == count["N"] * size:
        runs = SHORT_RUNS + SHORT_LENGTHS.index(count["N"])
    else:
        runs = NO_RUNS
    spacing = Spacing.pack(format_number(dtype), size, runs, count["D"], *(stride[axis] for axis in "LPHNCD"))
    return count["P"], count["N"], count["H"], dim, spacing, are_keys and runs == SUMMED_RUNS and not dim % piece


def paged(array: np.ndarray, axes: str, are_keys: bool) -> Paged:
    """`axes` has a letter for each axis: Layer, Page, Head, tokeN, Chunk of the dimension, and Dimension."""
    return Paged(array, *_describe(axes, array.shape, array.strides, array.dtype, are_keys))


@lru_cache(maxsize=256)
def _sheet(heads: int, key_dim: int, value_dim: int, page_size: int, formats: PageFormat) -> tuple[bytes, bytes, bytes]:
    dims = stored_dims(key_dim, value_dim, formats)
    store = Store.pack(0, 0, 0, 0, *sheet_sizes(*dims, SHEET_TOKENS, formats))
    return Geometry.pack(heads, key_dim, value_dim, *dims, page_size, SHEET_TOKENS), store, store


class StridedPages(AnyPages):
    def __init__(self, keys: Paged, values: Paged) -> None:
        self.page_count, self.page_size, self.heads, self.key_dim, self.value_dim = *keys[1:5], values.dim
        self.parts: tuple[Paged, ...] = (keys, values)  # what a write fills
        self.formats = PageFormat(_FORMATS[keys.array.dtype], _FORMATS[values.array.dtype], strided=True)
        sheet = _sheet(self.heads, self.key_dim, self.value_dim, self.page_size, self.formats)
        self.record = Pages.pack(*sheet, keys.record, values.record)
        self._keys_in_pieces = keys.in_pieces

    def formats_for(self, group: int) -> PageFormat:
        """With one query head a key, transposing keys would cost more than multiplying them.

        Prefill is slower along the lanes, but has to take the same form as decode to give the same bits.
        """
        return self.formats._replace(along=True) if group == 1 and self._keys_in_pieces else self.formats


class RowPages(StridedPages):
    """Memory of Octavo's own with a row for each token, committed as it is written. It takes any page size.

    With `values_in_keys`, the values are the first `value_dim` columns of the keys.
    """

    def __init__(self, shape: StoreShape, formats: PageFormat, values_in_keys: bool = False) -> None:
        def rows(dim: int, element: Format) -> np.ndarray:
            return reserve_array((shape.layers, shape.pages, shape.heads, shape.page_size, dim), element.dtype)

        keys = rows(shape.key_dim, formats.keys)
        values = keys[..., : shape.value_dim] if values_in_keys else rows(shape.value_dim, formats.values)
        super().__init__(paged(keys, "LPHND", are_keys=True), paged(values, "LPHND", are_keys=False))
        self.parts = self.parts[:1] if values_in_keys else self.parts
        self.versions = reserve_array((shape.pages, shape.layers), np.dtype(np.int64))

    def page(self, number: int) -> list[np.ndarray]:
        return [part.array[:, number].view(np.uint8) for part in self.parts]
