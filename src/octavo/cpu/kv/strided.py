"""Pages in any layout that strides can describe: callers' arrays, and caches that cannot be kept in sheets."""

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
    """An array of paged keys or of paged values, and what its axes mean."""

    array: np.ndarray
    page_count: int
    page_size: int
    heads: int
    dim: int
    spacing: bytes  # a packed `Spacing`
    in_pieces: bool  # these are keys, and each is a whole number of contiguous pieces of `PIECE_BYTES`

    @property
    def record(self) -> bytes:
        return Strided.pack(data=address_of(self.array), spacing=self.spacing)


def _kind_of_runs(count: dict[str, int], stride: dict[str, int], size: int, are_keys: bool) -> int:
    """Find which elements are neighbours in memory, and so how attention can copy a block of them into a panel.

    The summed axis is the dimension for keys, and the token for values. `size` is an element's, in bytes.
    """
    piece = PIECE_BYTES // size
    one_chunk = count["C"] == 1
    if are_keys:
        return SUMMED_RUNS if stride["D"] == size and (one_chunk or count["D"] % piece == 0) else NO_RUNS
    if stride["D"] == size and one_chunk:
        return COLUMN_RUNS
    if stride["N"] == size and count["N"] % piece == 0:
        return SUMMED_RUNS
    if stride["N"] == size and count["N"] in SHORT_LENGTHS and stride["D"] == count["N"] * size:
        return SHORT_RUNS + SHORT_LENGTHS.index(count["N"])
    return NO_RUNS


@lru_cache(maxsize=256)
def _describe(axes: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, are_keys: bool) -> tuple:
    """Return the fields of a `Paged` that follow its array. They are cached, as every call on such pages needs them."""
    count = {"C": 1, **dict(zip(axes, shape, strict=True))}
    stride = {"L": 0, "C": 0, **dict(zip(axes, strides, strict=True))}
    dim = count["C"] * count["D"]
    runs = _kind_of_runs(count, stride, dtype.itemsize, are_keys)
    spacing = Spacing.pack(
        format=format_number(dtype),
        element_bytes=dtype.itemsize,
        runs=runs,
        chunk=count["D"],
        layer_stride=stride["L"],
        page_stride=stride["P"],
        head_stride=stride["H"],
        token_stride=stride["N"],
        chunk_stride=stride["C"],
        dim_stride=stride["D"],
    )
    in_pieces = are_keys and runs == SUMMED_RUNS and dim * dtype.itemsize % PIECE_BYTES == 0
    return count["P"], count["N"], count["H"], dim, spacing, in_pieces


def paged(array: np.ndarray, axes: str, are_keys: bool) -> Paged:
    """Describe an array of pages.

    `axes` has a letter for each of its axes: L for the layer, P for the page, H for the head, N for the token, C for
    the chunk of the dimension, and D for the dimension within a chunk. L and C may be left out.
    """
    return Paged(array, *_describe(axes, array.shape, array.strides, array.dtype, are_keys))


@lru_cache(maxsize=256)
def _staging_sheet(
    heads: int, key_dim: int, value_dim: int, page_size: int, formats: PageFormat
) -> tuple[bytes, bytes]:
    """Return a `Geometry`, and a `Store` with only the sizes of the sheet into which attention copies a block."""
    key_depth, value_width = stored_dims(key_dim, value_dim, formats)
    sheet_bytes, key_bytes = sheet_sizes(key_depth, value_width, SHEET_TOKENS, formats)
    geometry = Geometry.pack(
        heads=heads,
        key_dim=key_dim,
        value_dim=value_dim,
        key_depth=key_depth,
        value_width=value_width,
        page_size=page_size,
        sheet_tokens=SHEET_TOKENS,
    )
    store = Store.pack(data=0, layer_bytes=0, shelf_shift=0, head_bytes=0, sheet_bytes=sheet_bytes, key_bytes=key_bytes)
    return geometry, store


class StridedPages(AnyPages):
    """Pages whose keys and values lie in two strided arrays of floats."""

    def __init__(self, keys: Paged, values: Paged) -> None:
        self.page_count = keys.page_count
        self.page_size = keys.page_size
        self.heads = keys.heads
        self.key_dim = keys.dim
        self.value_dim = values.dim
        self.parts: tuple[Paged, ...] = (keys, values)  # the arrays that a write has to fill
        self.formats = PageFormat(_FORMATS[keys.array.dtype], _FORMATS[values.array.dtype], strided=True)
        geometry, store = _staging_sheet(self.heads, self.key_dim, self.value_dim, self.page_size, self.formats)
        self.record = Pages.pack(geometry=geometry, body=store, tails=store, keys=keys.record, values=values.record)
        self._keys_in_pieces = keys.in_pieces

    def formats_for(self, group: int) -> PageFormat:
        """Multiply along the lanes if a key meets only one query head, as transposing it would cost more than QK.

        Prefill is slower along the lanes, but it has to take the same form as decode to give the same bits.
        """
        return self.formats._replace(along=True) if group == 1 and self._keys_in_pieces else self.formats


class RowPages(StridedPages):
    """Pages that Octavo owns, as [layer, page, head, token, dim]. They take any page size.

    Memory is committed as it is written. With `values_in_keys`, as in MLA, the values are the first `value_dim`
    columns of the keys.
    """

    def __init__(self, shape: StoreShape, formats: PageFormat, values_in_keys: bool = False) -> None:
        def reserve_rows(dim: int, element: Format) -> np.ndarray:
            return reserve_array((shape.layers, shape.pages, shape.heads, shape.page_size, dim), element.dtype)

        keys = reserve_rows(shape.key_dim, formats.keys)
        values = keys[..., : shape.value_dim] if values_in_keys else reserve_rows(shape.value_dim, formats.values)
        paged_keys = paged(keys, "LPHND", are_keys=True)
        super().__init__(paged_keys, paged(values, "LPHND", are_keys=False))
        if values_in_keys:
            self.parts = (paged_keys,)
        self.versions = reserve_array((shape.pages, shape.layers), np.dtype(np.int64))

    def page(self, number: int) -> list[np.ndarray]:
        """Return views of one page's bytes in every layer."""
        return [part.array[:, number].view(np.uint8) for part in self.parts]
