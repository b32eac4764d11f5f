"""The layout of pages.

A store is [layer][shelf][KV head][page][sheet]. A sheet holds up to 64 tokens as two panels: the keys, summed
over their dimension with a column for each token, and then the values, summed over tokens. In a quantised store,
a sequence's last sheet is in a *tail* until it fills: [layer][KV head][sheet], in floats.

A shelf is as many pages as fit in a huge page, which is committed whole in any case. Within it, one head's
part of consecutive pages is contiguous, and so reads faster.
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
BODY, TAIL = range(2)  # the kinds of sheet


class PageFormat(NamedTuple):
    keys: Format
    values: Format
    strided: bool = False  # kept in some other layout than sheets
    along: bool = False  # QK takes the form along the lanes

    @property
    def quantised(self) -> bool:
        return isinstance(self.keys, QuantisedKV) or isinstance(self.values, QuantisedKV)

    @property
    def open(self) -> "PageFormat":
        """That of a tail."""
        keys, values = (F16 if isinstance(element, QuantisedKV) else element for element in self[:2])
        return self._replace(keys=keys, values=values)

    @property
    def kinds(self) -> tuple["PageFormat", ...]:
        """For `BODY` and, if there are tails, `TAIL`."""
        return (self, self.open) if self.quantised else (self,)


class Geometry(Record):
    heads: int
    key_dim: int
    value_dim: int
    key_depth: int  # the two sizes as they are stored, padded with zeros
    value_width: int
    page_size: int
    sheet_tokens: int


class Store(Record):
    data: Bytes
    layer_bytes: int
    shelf_shift: int  # the logarithm of the pages on a shelf
    head_bytes: int  # of one page
    sheet_bytes: int
    key_bytes: int


class Spacing(Record):
    """Strides are in bytes. Dimension `d` is at `d // chunk * chunk_stride + d % chunk * dim_stride`."""

    format: int  # as in a `Rows`
    element_bytes: int
    runs: int  # for `pack`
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


class Pages(Record):
    """Kernels take its `PageFormat` as a constant."""

    geometry: Geometry
    body: Store
    tails: Store  # without data, which each sequence has for itself
    keys: Strided  # where the tokens are instead, if the format is `strided`
    values: Strided


class StoreShape(NamedTuple):
    layers: int
    pages: int
    heads: int
    key_dim: int
    value_dim: int
    page_size: int


def fits_sheets(page_size: int) -> bool:
    return page_size in (16, 32) or not page_size % SHEET_TOKENS


def tokens_per_sheet(page_size: int) -> int:
    return min(page_size, SHEET_TOKENS)


def stored_dims(key_dim: int, value_dim: int, formats: PageFormat) -> tuple[int, int]:
    key_step = GRANULE if isinstance(formats.keys, QuantisedKV) else U8.interleave
    return round_up(key_dim, key_step), round_up(value_dim, GRANULE)


def sheet_sizes(key_depth: int, value_width: int, tokens: int, formats: PageFormat) -> tuple[int, int]:
    """The bytes of a sheet, and of its keys."""
    key_bytes = panel_bytes(formats.keys, key_depth, tokens)
    return key_bytes + panel_bytes(formats.values, tokens, value_width), key_bytes


class AnyPages:
    """What ops need of pages."""

    record: bytes  # a packed `Pages`
    formats: PageFormat
    page_count: int
    heads: int
    key_dim: int
    value_dim: int
    page_size: int
    # If Octavo owns them, [page, layer]: a count of writes, by which an index knows that its summaries are stale.
    versions: np.ndarray | None = None

    def formats_for(self, group: int) -> PageFormat:
        """For attention with this many query heads to a KV head."""
        return self.formats


class SheetPages(AnyPages):
    """Memory for sheets, committed as it is written."""

    def __init__(self, shape: StoreShape, formats: PageFormat) -> None:
        layers, self.page_count, self.heads, self.key_dim, self.value_dim, self.page_size = shape
        self.formats, self.sheet_tokens, heads = formats, tokens_per_sheet(shape.page_size), shape.heads
        self.key_depth, value_width = stored_dims(shape.key_dim, shape.value_dim, formats)
        sizes = self.key_depth, value_width, self.sheet_tokens
        sheet_bytes, self.key_bytes = sheet_sizes(*sizes, formats)
        head_bytes = shape.page_size // self.sheet_tokens * sheet_bytes
        shelf_shift = max(1, min(shape.pages, HUGE_PAGE // (heads * head_bytes))).bit_length() - 1
        self.shelf_pages = 1 << shelf_shift
        memory = reserve(round_up(shape.pages, self.shelf_pages) * layers * heads * head_bytes)
        self.memory = memory.reshape(layers, -1, heads, self.shelf_pages, head_bytes)
        self.versions = reserve_array((shape.pages, layers), np.dtype(np.int64))
        open_bytes, open_key_bytes = sheet_sizes(*sizes, formats.open)
        self.tail_shape = layers, heads, open_bytes
        self.record = Pages.pack(
            Geometry.pack(*shape[2:5], self.key_depth, value_width, shape.page_size, self.sheet_tokens),
            Store.pack(address_of(memory), memory.size // layers, shelf_shift, head_bytes, sheet_bytes, self.key_bytes),
            Store.pack(0, heads * open_bytes, 0, open_bytes, open_bytes, open_key_bytes),
            *(b"", b""),
        )

    def page(self, number: int) -> list[np.ndarray]:
        """The bytes of one page in every layer."""
        shelf, place = divmod(number, self.shelf_pages)
        return [self.memory[:, shelf, :, place]]


@native
def body_sheet(pages: Pages, entry: Entry, layer: int, head: int, position: int) -> View:
    geometry, store = pages.geometry, pages.body
    page = entry.table[position // geometry.page_size]
    shelf = page >> store.shelf_shift
    place = page + ((shelf * (geometry.heads - 1) + head) << store.shelf_shift)
    offset = layer * store.layer_bytes + place * store.head_bytes
    return store.data.after(offset + position % geometry.page_size // SHEET_TOKENS * store.sheet_bytes)


@native
def tail_sheet(pages: Pages, tail: View, layer: int, head: int) -> View:
    return tail.after(layer * pages.tails.layer_bytes + head * pages.tails.head_bytes)


@native
def find_sheet(pages: Pages, entry: Entry, layer: int, head: int, position: int) -> tuple[int, View]:
    """The kind of sheet that holds a token, and its bytes."""
    if not entry.tail.is_null and position >= entry.length & -pages.geometry.sheet_tokens:
        return TAIL, tail_sheet(pages, entry.tail, layer, head)
    return BODY, body_sheet(pages, entry, layer, head, position)


@unrolled
def key_bytes(pages: Pages, kind: Any, sheet: View) -> View:
    """A sheet's keys, as one row of bytes."""
    return sheet.with_stride(pages.body[kind].key_bytes)


@unrolled
def value_bytes(pages: Pages, kind: Any, sheet: View) -> View:
    store = pages.body[kind]
    return sheet.after(store.key_bytes).with_stride(store.sheet_bytes - store.key_bytes)


@unrolled
def key_panel(pages: Pages, formats: PageFormat, sheet: View) -> View:
    return sheet.cast(formats.keys).with_stride(pages.geometry.sheet_tokens * formats.keys.interleave)


@unrolled
def value_panel(pages: Pages, formats: PageFormat, kind: Any, sheet: View) -> View:
    values = value_bytes(pages, kind, sheet).cast(formats.values)
    return values.with_stride(pages.geometry.value_width * formats.values.interleave)
