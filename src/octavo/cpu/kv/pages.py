"""The layout of the KV cache's pages in the CPU's memory.

The memory is [layer][shelf][KV head][page][sheet].

A *sheet* holds up to 64 tokens of one KV head as two GEMM panels. The keys come first, summed over their dimension and
with a column for each token. The values follow, summed over tokens and with a column for each dimension.

A *shelf* is as many pages as fit in one of the system's huge pages, which is committed whole in any case. Within a
shelf, one head's part of consecutive pages is contiguous, and so reads faster.

A quantised cache quantises a sheet once it is full. Until then the sheet is *open*, and lies in floats in the
sequence's *tail*, which is [layer][KV head][sheet]. The pages themselves are called the *body*.
"""

from typing import Any, NamedTuple

import numpy as np

from octavo.cpu.gemm.kv_codes import panel_bytes
from octavo.cpu.kv.batches import Entry
from octavo.cpu.runtime.memory import HUGE_PAGE, address_of, reserve, reserve_array, round_up
from octavo.cpu.simd import GRANULE, Bytes, Record, View, native, unrolled
from octavo.formats import F16, U8, Format, QuantisedKV

SHEET_TOKENS = 64
MAX_HEAD_DIM = 1024  # bounded by a thread's scratch

# The two kinds of sheet. They are indices into `PageFormat.kinds`.
BODY = 0
TAIL = 1


def _open_format(element: Format) -> Format:
    return F16 if isinstance(element, QuantisedKV) else element


class PageFormat(NamedTuple):
    """What kernels that touch pages are compiled for."""

    keys: Format
    values: Format
    strided: bool = False  # the tokens lie in arrays that strides describe, and not in sheets
    along: bool = False  # QK multiplies along the vector lanes, and so needs no transposed keys

    @property
    def quantised(self) -> bool:
        return isinstance(self.keys, QuantisedKV) or isinstance(self.values, QuantisedKV)

    @property
    def open(self) -> "PageFormat":
        """The format of an open sheet, which has f16 where the pages have codes."""
        return self._replace(keys=_open_format(self.keys), values=_open_format(self.values))

    @property
    def kinds(self) -> tuple["PageFormat", ...]:
        """The format of a `BODY` sheet and, if the cache has tails, that of a `TAIL` sheet."""
        return (self, self.open) if self.quantised else (self,)


class Geometry(Record):
    heads: int  # KV heads
    key_dim: int
    value_dim: int
    key_depth: int  # `key_dim` as a sheet stores it, padded with zeros
    value_width: int  # `value_dim` as a sheet stores it, padded with zeros
    page_size: int
    sheet_tokens: int


class Store(Record):
    """Where sheets of one kind lie, and how large they are."""

    data: Bytes
    layer_bytes: int
    shelf_shift: int  # a shelf has `1 << shelf_shift` pages
    head_bytes: int  # the size of one head's part of one page
    sheet_bytes: int
    key_bytes: int  # the size of a sheet's key panel, which is also the offset of its value panel


class Spacing(Record):
    """The strides of an array of keys or of values, in bytes.

    The head's dimension may be cut into chunks, as in vLLM's layout. Dimension `d` is then at
    `d // chunk * chunk_stride + d % chunk * dim_stride`.
    """

    format: int  # the elements' `format_number`
    element_bytes: int
    runs: int  # which elements are neighbours in memory: one of the kinds of run that `panel_copy.pack` takes
    chunk: int
    layer_stride: int
    page_stride: int
    head_stride: int
    token_stride: int
    chunk_stride: int
    dim_stride: int


class Strided(Record):
    data: Bytes
    spacing: Spacing


_NOT_STRIDED = bytes(Strided.size)


class Pages(Record):
    """All that a kernel knows of some pages at run time. Their `PageFormat` is a compile-time constant."""

    geometry: Geometry
    body: Store
    tails: Store  # its `data` is null, as each sequence's `Entry` points to its own tail
    keys: Strided  # if the format is `strided`, the tokens lie in these two arrays and not in `body`
    values: Strided


class StoreShape(NamedTuple):
    layers: int
    pages: int
    heads: int
    key_dim: int
    value_dim: int
    page_size: int


def fits_sheets(page_size: int) -> bool:
    """Whether a page of this size is one short sheet or a whole number of full ones."""
    return page_size in (16, 32) or page_size % SHEET_TOKENS == 0


def tokens_per_sheet(page_size: int) -> int:
    return min(page_size, SHEET_TOKENS)


def stored_dims(key_dim: int, value_dim: int, formats: PageFormat) -> tuple[int, int]:
    """Return a sheet's `key_depth` and `value_width`: the two dimensions, padded as the microkernels need them."""
    key_multiple = GRANULE if isinstance(formats.keys, QuantisedKV) else U8.interleave
    return round_up(key_dim, key_multiple), round_up(value_dim, GRANULE)


def sheet_sizes(key_depth: int, value_width: int, tokens: int, formats: PageFormat) -> tuple[int, int]:
    """Return the bytes of a whole sheet, and the bytes of its key panel."""
    key_bytes = panel_bytes(formats.keys, key_depth, tokens)
    return key_bytes + panel_bytes(formats.values, tokens, value_width), key_bytes


class AnyPages:
    """What ops need of pages, whatever their layout."""

    record: bytes  # a packed `Pages`
    formats: PageFormat
    page_count: int
    heads: int
    key_dim: int
    value_dim: int
    page_size: int
    # Pages that Octavo owns count their writes, in an array [page, layer]. Sparse attention compares the count to learn
    # that its summary of a page is stale.
    versions: np.ndarray | None = None

    def formats_for(self, group: int) -> PageFormat:
        """Return the format to compile attention for, when `group` query heads share each KV head."""
        return self.formats


class SheetPages(AnyPages):
    """Pages of sheets. Their address space is reserved at once, and memory is committed as it is written."""

    def __init__(self, shape: StoreShape, formats: PageFormat) -> None:
        self.formats = formats
        self.page_count = shape.pages
        self.heads = shape.heads
        self.key_dim = shape.key_dim
        self.value_dim = shape.value_dim
        self.page_size = shape.page_size
        self.sheet_tokens = tokens_per_sheet(shape.page_size)
        self.key_depth, value_width = stored_dims(shape.key_dim, shape.value_dim, formats)

        sheet_bytes, self.key_bytes = sheet_sizes(self.key_depth, value_width, self.sheet_tokens, formats)
        head_bytes = shape.page_size // self.sheet_tokens * sheet_bytes
        page_bytes = shape.heads * head_bytes
        most_shelf_pages = max(1, min(shape.pages, HUGE_PAGE // page_bytes))
        shelf_shift = most_shelf_pages.bit_length() - 1
        self.shelf_pages = 1 << shelf_shift
        layer_bytes = round_up(shape.pages, self.shelf_pages) * page_bytes
        memory = reserve(shape.layers * layer_bytes)
        self.memory = memory.reshape(shape.layers, -1, shape.heads, self.shelf_pages, head_bytes)
        self.versions = reserve_array((shape.pages, shape.layers), np.dtype(np.int64))

        open_bytes, open_key_bytes = sheet_sizes(self.key_depth, value_width, self.sheet_tokens, formats.open)
        self.tail_shape = shape.layers, shape.heads, open_bytes

        geometry = Geometry.pack(
            heads=shape.heads,
            key_dim=shape.key_dim,
            value_dim=shape.value_dim,
            key_depth=self.key_depth,
            value_width=value_width,
            page_size=shape.page_size,
            sheet_tokens=self.sheet_tokens,
        )
        body = Store.pack(
            data=address_of(memory),
            layer_bytes=layer_bytes,
            shelf_shift=shelf_shift,
            head_bytes=head_bytes,
            sheet_bytes=sheet_bytes,
            key_bytes=self.key_bytes,
        )
        tails = Store.pack(
            data=0,
            layer_bytes=shape.heads * open_bytes,
            shelf_shift=0,
            head_bytes=open_bytes,
            sheet_bytes=open_bytes,
            key_bytes=open_key_bytes,
        )
        self.record = Pages.pack(geometry=geometry, body=body, tails=tails, keys=_NOT_STRIDED, values=_NOT_STRIDED)

    def page(self, number: int) -> list[np.ndarray]:
        """Return views of one page's bytes in every layer."""
        shelf, place = divmod(number, self.shelf_pages)
        return [self.memory[:, shelf, :, place]]


@native
def body_sheet(pages: Pages, entry: Entry, layer: int, head: int, position: int) -> View:
    """Return the sheet of the sequence's pages in which the token at `position` belongs."""
    geometry = pages.geometry
    store = pages.body
    page = entry.table[position // geometry.page_size]
    shelf = page >> store.shelf_shift
    # This is `(shelf * heads + head) * shelf_pages + page % shelf_pages`, with fewer operations.
    place = page + ((shelf * (geometry.heads - 1) + head) << store.shelf_shift)
    offset = layer * store.layer_bytes + place * store.head_bytes
    return store.data.after(offset + position % geometry.page_size // SHEET_TOKENS * store.sheet_bytes)


@native
def tail_sheet(pages: Pages, tail: View, layer: int, head: int) -> View:
    return tail.after(layer * pages.tails.layer_bytes + head * pages.tails.head_bytes)


@native
def find_sheet(pages: Pages, entry: Entry, layer: int, head: int, position: int) -> tuple[int, View]:
    """Return the kind of the sheet that now holds the token at `position`, and that sheet."""
    if not entry.tail.is_null and position >= entry.length & -pages.geometry.sheet_tokens:
        return TAIL, tail_sheet(pages, entry.tail, layer, head)
    return BODY, body_sheet(pages, entry, layer, head, position)


@native
def _store_of(pages: Pages, kind: int) -> Store:
    return pages.tails if kind == TAIL else pages.body


@unrolled
def key_bytes(pages: Pages, kind: Any, sheet: View) -> View:
    """Return a sheet's key panel as one row of bytes, whose stride is its size."""
    return sheet.with_stride(_store_of(pages, kind).key_bytes)


@unrolled
def value_bytes(pages: Pages, kind: Any, sheet: View) -> View:
    """Return a sheet's value panel as one row of bytes, whose stride is its size."""
    store = _store_of(pages, kind)
    return sheet.after(store.key_bytes).with_stride(store.sheet_bytes - store.key_bytes)


@unrolled
def key_panel(pages: Pages, formats: PageFormat, sheet: View) -> View:
    """Return a sheet's keys as the right operand of QK: [key_depth / interleave][token][interleave]."""
    return sheet.cast(formats.keys).with_stride(pages.geometry.sheet_tokens * formats.keys.interleave)


@unrolled
def value_panel(pages: Pages, formats: PageFormat, kind: Any, sheet: View) -> View:
    """Return a sheet's values as the right operand of PV: [token / interleave][value_width][interleave]."""
    values = value_bytes(pages, kind, sheet).cast(formats.values)
    return values.with_stride(pages.geometry.value_width * formats.values.interleave)
