"""Pages that Octavo lays out, for an interface whose callers keep the page tables. It takes NumPy arrays."""

from typing import Any

import numpy as np

from octavo.arrays import whole_number
from octavo.cpu import transfer
from octavo.cpu.pages import MAX_HEAD_DIM, PageFormat, StoreShape
from octavo.cpu.runtime.pool import run
from octavo.cpu.store import HostStore
from octavo.cpu.tables import TableBatch
from octavo.execution.dispatch import submit
from octavo.formats import Format
from octavo.ops.attending import Options, attend
from octavo.ops.layouts import Indices, table_batch

_NO_TOKENS = np.empty((0, 1, 1))


class PagePool:
    """Slots that have never been written hold zeros. Lengths count the new tokens."""

    def __init__(self, layers: int, pages: int, heads: int, dim: int, page_size: int, stored: Format) -> None:
        dim = whole_number(dim, "head_dim", 1, MAX_HEAD_DIM)
        shape, formats = StoreShape(layers, pages, heads, dim, dim, page_size), PageFormat(stored, stored)
        self._layers = layers
        self._pages = HostStore(shape, formats).pages

    def check_layer(self, layer: int) -> int:
        return whole_number(layer, "layer", 0, self._layers - 1)

    def check(self, table: np.ndarray, lengths: Indices) -> None:
        """Raise, now, if a length or a page is out of range."""
        run(table_batch(_NO_TOKENS, "", self._pages, table, lengths).launches)

    def attend(self, layer: int, q: np.ndarray, table: np.ndarray, lengths: Indices, options: Options) -> Any:
        return attend(q, q, self._pages, layer, table_batch(q, "q", self._pages, table, lengths), options)

    def append(self, layer: int, k: np.ndarray, v: np.ndarray, table: np.ndarray, lengths: Indices) -> None:
        submit("append", transfer.launches(self._pages, self._ends(k, table, lengths), layer, (k, v), writing=True))

    def read(self, layer: int, k: np.ndarray, v: np.ndarray, table: np.ndarray, lengths: Indices) -> None:
        """Fill `k` and `v` with each sequence's last tokens."""
        submit("read", transfer.launches(self._pages, self._ends(k, table, lengths), layer, (k, v), writing=False))

    def clear(self, table: np.ndarray, lengths: np.ndarray) -> None:
        """Zero these sequences' pages in every layer, now."""
        self.check(table, lengths)
        for page in np.unique(table[np.arange(table.shape[1]) * self._pages.page_size < lengths[:, None]]):
            for part in self._pages.page(page):
                part[:] = 0

    def _ends(self, tokens: np.ndarray, table: np.ndarray, lengths: Indices) -> TableBatch:
        return table_batch(tokens, "k", self._pages, table, lengths, writing=True)
