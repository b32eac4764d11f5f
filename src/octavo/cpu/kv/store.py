"""A KV cache's memory on the CPU, and what the cache does to it outside a step: reading, saving and restoring."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.cpu.gemm.kv_codes import RANGE_BYTES
from octavo.cpu.kv import transfer
from octavo.cpu.kv.batches import Member, PackedBatch
from octavo.cpu.kv.pages import PageFormat, SheetPages, StoreShape, fits_sheets, tokens_per_sheet
from octavo.cpu.kv.strided import RowPages
from octavo.cpu.runtime.pool import run
from octavo.formats import F16, F32, U8, QuantisedKV
from octavo.snapshots import Side

_KEYS = 0  # the index of the keys in a pair of sides; the values follow


def _last_tokens(count: int, length: int, table: np.ndarray, tail: np.ndarray | None = None) -> PackedBatch:
    """Make a batch whose new tokens are the last `count` of one sequence of `length` tokens."""
    return PackedBatch([Member(number=-1, length=length, tokens=count, table=table, tail=tail)])


class HostStore:
    """The CPU's counterpart of `DeviceStore`. Its methods know a sequence by its page table, length and tail."""

    def __init__(self, shape: StoreShape, formats: PageFormat, values_in_keys: bool = False) -> None:
        self.shape = shape
        self.formats = formats
        self.values_in_keys = values_in_keys
        # QK and PV sum over different axes, so one panel of a sheet cannot serve as both the keys and the values.
        in_rows = values_in_keys or not fits_sheets(shape.page_size)
        self.pages: Any = RowPages(shape, formats, values_in_keys) if in_rows else SheetPages(shape, formats)
        # How many tokens are quantised together, or 0 in a cache of floats.
        self.tokens_per_group: int = tokens_per_sheet(shape.page_size) if formats.quantised else 0

    def page(self, number: int) -> list[np.ndarray]:
        """Return views of one page's bytes in every layer."""
        return self.pages.page(number)

    def new_tail(self, original: np.ndarray | None = None) -> np.ndarray:
        """Allocate a sequence's open sheet for every layer and head, as a copy of `original` if that is given."""
        return np.zeros(self.pages.tail_shape, np.uint8) if original is None else original.copy()

    def reopen(self, layer: int, table: np.ndarray, position: int, tail: np.ndarray) -> None:
        """Dequantise the sheet that holds this position into `tail`, so that it can be written again."""
        run([transfer.dequantise_launch(self.pages, _last_tokens(0, position, table, tail), layer)])

    def read(self, layer: int, table: np.ndarray, length: int, tail: np.ndarray | None) -> list[np.ndarray]:
        """Return the keys and the values as floats, each [length, heads, dim]."""
        return self._read(layer, _last_tokens(length, length, table, tail), self._open_dtypes(), raw=False)

    def snapshot(self, layer: int, table: np.ndarray, length: int, tail: np.ndarray | None) -> list[Side]:
        """Return the keys and the values as they are stored, without dequantising them."""
        if not self.tokens_per_group:
            return [Side(tokens) for tokens in self.read(layer, table, length, None)]
        open_tokens = length % self.tokens_per_group
        body_tokens = length - open_tokens
        elements = self.formats.keys, self.formats.values
        # The kernel moves only floats, so codes come out as fp32.
        body_dtypes = [F32.dtype if isinstance(element, QuantisedKV) else element.dtype for element in elements]
        body = self._read(layer, _last_tokens(body_tokens, body_tokens, table), body_dtypes, raw=True)
        rest = self._read(layer, _last_tokens(open_tokens, length, table, tail), self._open_dtypes(), raw=False)
        sides = []
        for side, element in enumerate(elements):
            if isinstance(element, QuantisedKV):
                all_ranges, index = self._ranges(layer, table, body_tokens, side)
                ranges = all_ranges[index]
                if side == _KEYS:
                    ranges = ranges[..., : self.shape.key_dim]  # without the padding
                sides.append(Side(body[side].astype(U8.dtype), rest[side], ranges))
            else:
                sides.append(Side(body[side], rest[side]))
        return sides

    def restore(self, layer: int, table: np.ndarray, sides: list[Side], tail: np.ndarray | None) -> None:
        """Write what `snapshot` returned to these pages and this tail."""
        body = [side.body.astype(F32.dtype) if side.quantised else side.body for side in sides]
        body_tokens = len(body[_KEYS])
        batch = _last_tokens(body_tokens, body_tokens, table)
        run(transfer.launches(self.pages, batch, layer, body, writing=True, raw=True))
        for number, side in enumerate(sides):
            if side.ranges is not None:
                all_ranges, index = self._ranges(layer, table, body_tokens, number)
                padding = all_ranges.shape[-1] - side.ranges.shape[-1]
                all_ranges[index] = np.pad(side.ranges, [(0, 0), (0, 0), (0, 0), (0, padding)])
        if tail is not None:
            rest: Any = [side.open for side in sides]
            open_tokens = len(rest[_KEYS])
            batch = _last_tokens(open_tokens, body_tokens + open_tokens, table, tail)
            run(transfer.launches(self.pages, batch, layer, rest, writing=True, quantises_open=True))

    def _open_dtypes(self) -> tuple[np.dtype, np.dtype]:
        formats = self.formats.open
        return formats.keys.dtype, formats.values.dtype

    def _read(self, layer: int, batch: PackedBatch, dtypes: Sequence[np.dtype], raw: bool) -> list[np.ndarray]:
        key_dtype, value_dtype = dtypes
        k = np.empty((batch.tokens, self.shape.heads, self.shape.key_dim), key_dtype)
        v = np.empty((batch.tokens, self.shape.heads, self.shape.value_dim), value_dtype)
        run(transfer.launches(self.pages, batch, layer, (k, v), writing=False, raw=raw))
        if self.values_in_keys:
            v[:] = k[..., : self.shape.value_dim]
        return [k, v]

    def _ranges(self, layer: int, table: np.ndarray, tokens: int, side: int) -> tuple[np.ndarray, tuple]:
        """Find the scales and minima of a sequence's first `tokens` keys or values.

        Return a view of the whole layer's, [shelf, head, page, sheet, scale or minimum, depth], and the index that
        takes the sequence's [sheet, head, scale or minimum, depth] from it.
        """
        pages = self.pages
        if side == _KEYS:
            panel_at, depth = 0, pages.key_depth
        else:
            panel_at, depth = pages.key_bytes, self.tokens_per_group
        page_sheets = self.shape.page_size // self.tokens_per_group
        memory = pages.memory[layer]
        sheets = memory.reshape(*memory.shape[:-1], page_sheets, -1)
        ranges = sheets[..., panel_at : panel_at + depth * RANGE_BYTES].view(F16.dtype)
        columns, sheet_in_page = np.divmod(np.arange(tokens // self.tokens_per_group), page_sheets)
        shelves, page_on_shelf = np.divmod(table[columns], pages.shelf_pages)
        every_head = slice(None)
        return ranges.reshape(*ranges.shape[:-1], 2, depth), (shelves, every_head, page_on_shelf, sheet_in_page)
