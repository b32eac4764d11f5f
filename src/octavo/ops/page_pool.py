"""Pages that Octavo lays out, for an interface whose callers keep the page tables. It takes NumPy arrays."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from octavo.arguments import whole_number
from octavo.cache import saved
from octavo.cpu.kv import transfer
from octavo.cpu.kv.batches import AnyBatch, Member, PackedBatch
from octavo.cpu.kv.pages import MAX_HEAD_DIM, PageFormat, StoreShape
from octavo.cpu.kv.store import HostStore
from octavo.cpu.runtime.pool import run
from octavo.cpu.sparse.choices import Choices
from octavo.errors import CacheFull
from octavo.execution.dispatch import submit
from octavo.formats import Format
from octavo.ops.attending import Options, attend
from octavo.ops.layouts import Indices, table_batch

_NO_TOKENS = np.empty((0, 1, 1))
_SPARE_TAILS = 64


class PagePool:
    """Slots that have never been written hold zeros. Lengths count the new tokens.

    Nothing says which quantised sheets are still open, so their codes are always kept current. The latest also have
    tails, so that tokens which arrive one by one are not quantised again and again.
    """

    def __init__(self, layers: int, pages: int, heads: int, dim: int, page_size: int, stored: Format) -> None:
        dim = whole_number(dim, "head_dim", 1, MAX_HEAD_DIM)
        self.store = HostStore(StoreShape(layers, pages, heads, dim, dim, page_size), PageFormat(stored, stored))
        self.pages = self.store.pages
        # By page and sheet, oldest first: a tail, and the layers in which it holds that sheet.
        self._tails: dict[tuple[int, int], tuple[np.ndarray, set[int]]] = {}

    def check_layer(self, layer: int) -> int:
        return whole_number(layer, "layer", 0, self.store.shape.layers - 1)

    def check(self, table: np.ndarray, lengths: Indices) -> None:
        """Raise, now, if a length or a page is out of range."""
        run(table_batch(_NO_TOKENS, "", self.pages, table, lengths).launches)

    def attend(
        self,
        layer: int,
        q: np.ndarray,
        table: np.ndarray,
        lengths: Indices,
        options: Options,
        choices: Sequence[Choices] = (),
    ) -> Any:
        """`choices` are each sequence's, if `options` narrow the batch."""
        return attend(q, q, self.pages, layer, self._batch(layer, q, table, lengths, choices=choices), options)

    def append(self, layer: int, k: np.ndarray, v: np.ndarray, table: np.ndarray, lengths: Indices) -> None:
        batch = self._batch(layer, k, table, lengths, ends=True, opening=True)
        submit("append", transfer.launches(self.pages, batch, layer, (k, v), writing=True, seals_open=True))
        size = self.store.tokens_per_group
        for member in batch.members if isinstance(batch, PackedBatch) else ():
            for position in range((member.length - member.tokens) // size * size, member.length // size * size, size):
                if known := self._tails.get(self._sheet(member.table, position)):
                    known[1].discard(layer)
        for sheet in list(self._tails)[: -2 * batch.most_sequences - _SPARE_TAILS]:
            del self._tails[sheet]

    def read(self, layer: int, k: np.ndarray, v: np.ndarray, table: np.ndarray, lengths: Indices) -> None:
        """Fill `k` and `v` with each sequence's last tokens."""
        batch = self._batch(layer, k, table, lengths, ends=True)
        submit("read", transfer.launches(self.pages, batch, layer, (k, v), writing=False))

    def clear(self, pages: np.ndarray) -> None:
        """Zero these pages in every layer, now."""
        for page in pages:
            for part in self.store.page(page):
                part[:] = 0
        self.pages.versions[pages] += 1
        self._tails = {sheet: tail for sheet, tail in self._tails.items() if sheet[0] not in pages}

    def save(self, path: str | os.PathLike, row: np.ndarray, length: int, extras: Mapping[str, np.ndarray]) -> None:
        """`row` must have been checked."""
        saved.save(path, self._tokens(row, length), "", extras, {})

    def restore(self, file: saved.SavedFile) -> None:
        """Into the first pages. A bad file changes nothing."""
        if (pages := -(-file.length // self.pages.page_size)) > self.pages.page_count:
            raise CacheFull(f"{file.length:,} tokens need {pages:,} pages, but there are {self.pages.page_count:,}")
        file.verify()
        self.clear(row := np.arange(pages, dtype=np.int32))
        file.restore(self._tokens(row, file.length))

    def _tokens(self, row: np.ndarray, length: int) -> saved.Tokens:
        return saved.Tokens(self.store, [row] * self.store.shape.layers, length, partial(self._tail, row, length, True))

    def _batch(
        self,
        layer: int,
        tokens: np.ndarray,
        table: np.ndarray,
        lengths: Indices,
        ends: bool = False,
        opening: bool = False,
        choices: Sequence[Choices] = (),
    ) -> AnyBatch:
        """With `ends`, the tokens must be among each sequence's."""
        if not self.store.tokens_per_group and not choices:
            return table_batch(tokens, "the tokens", self.pages, table, lengths, writing=ends)
        table, lengths, members = table.copy(), np.array(lengths, np.int64), []  # which cannot change once checked
        run(table_batch(tokens, "the tokens", self.pages, table, lengths, writing=ends).launches)
        count = math.prod(tokens.shape[:-2]) // max(len(lengths), 1)
        for number, (row, length) in enumerate(zip(table, lengths.tolist(), strict=True)):
            earlier = self._tail(row, length - count, True, layer) if opening and count else None
            last = self._tail(row, length, opening and count > 0, layer)
            members.append(
                Member(number, length, count, row, None, last, earlier, choices[number] if choices else None)
            )
        return PackedBatch(members)

    def _sheet(self, row: np.ndarray, position: int) -> tuple[int, int]:
        column, place = divmod(position, self.pages.page_size)
        return int(row[column]), place // self.store.tokens_per_group

    def _tail(self, row: np.ndarray, length: int, opening: bool, layer: int) -> np.ndarray | None:
        """That of a sequence of this length, if it has one or, with `opening`, if it could."""
        if not self.store.tokens_per_group or not length % self.store.tokens_per_group:
            return None
        known = self._tails.get(sheet := self._sheet(row, length))
        if opening:
            self._tails.pop(sheet, None)  # to make it the newest
            known = self._tails[sheet] = known or (self.store.new_tail(), set())
            if layer not in known[1]:
                self.store.reopen(layer, row, length, known[0])
                known[1].add(layer)
        return known[0] if known and layer in known[1] else None
