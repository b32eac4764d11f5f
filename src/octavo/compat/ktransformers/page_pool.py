"""KTransformers' blocks: pages that Octavo lays out on the CPU, but whose page tables the caller keeps."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from octavo.arguments import whole_number
from octavo.backends.cpu import CPU_BACKEND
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
from octavo.ops.attention_options import AttentionOptions, checked_call
from octavo.ops.layouts import Indices, checked_tables
from octavo.scoring import Scoring

_NO_TOKENS = np.empty((0, 1, 1))
_SPARE_TAILS = 64  # are kept besides two for each sequence of the latest batch
_CAUSAL = AttentionOptions()


class _Sheet(NamedTuple):
    """A group of tokens that are quantised together."""

    page: int
    index_in_page: int


class _Tail(NamedTuple):
    """A sheet's tokens as floats."""

    memory: np.ndarray
    current_layers: set[int]  # the layers in which `memory` is up to date


class PagePool:
    """Slots that have never been written hold zeros. Every `lengths` includes the call's new tokens.

    The caller never says which sheets of a quantised pool are still filling, so every write brings a sheet's codes up
    to date. The most recently written sheets also have tails, so that tokens which arrive one at a time are quantised
    from their original values rather than again and again from their codes.
    """

    def __init__(self, layers: int, pages: int, heads: int, dim: int, page_size: int, stored: Format) -> None:
        dim = whole_number(dim, "head_dim", 1, MAX_HEAD_DIM)
        self.store = HostStore(StoreShape(layers, pages, heads, dim, dim, page_size), PageFormat(stored, stored))
        self.pages = self.store.pages
        self._tails: dict[_Sheet, _Tail] = {}  # the least recently written comes first

    def check_layer(self, layer: int) -> int:
        return whole_number(layer, "layer", 0, self.store.shape.layers - 1)

    def check(self, table: np.ndarray, lengths: Indices) -> None:
        """Raise at once if a length or a page number is out of range."""
        run(self._table_batch(_NO_TOKENS, table, lengths, must_fit=False).launches)

    def attention(
        self,
        layer: int,
        q: np.ndarray,
        table: np.ndarray,
        lengths: Indices,
        out: np.ndarray,
        select_pages: Callable[[AnyBatch, Scoring], AnyBatch] | None = None,
        choices: Sequence[Choices] = (),
    ) -> np.ndarray:
        """Write causal attention to `out`, and return its LSE.

        For a sparse call, `select_pages` turns the whole batch into one of selected pages, and `choices` has each
        sequence's record of its selections.
        """
        batch = self._batch(layer, q, table, lengths, choices=choices)
        call, (_, lse) = checked_call(q, q, self.pages, batch, _CAUSAL, out, return_lse=True)
        if select_pages:
            batch = select_pages(batch, call.scoring)
        CPU_BACKEND.submit_attention(call, self.pages, layer, batch)
        return lse

    def append(self, layer: int, k: np.ndarray, v: np.ndarray, table: np.ndarray, lengths: Indices) -> None:
        """Store `k` and `v` as each sequence's last tokens."""
        batch = self._batch(layer, k, table, lengths, must_fit=True, open_tails=True)
        submit("append", transfer.launches(self.pages, batch, layer, (k, v), writing=True, quantises_open=True))
        if isinstance(batch, PackedBatch):
            for member in batch.members:
                self._retire_filled_tails(layer, member)
        kept = 2 * batch.most_sequences + _SPARE_TAILS
        for sheet in list(self._tails)[:-kept]:
            del self._tails[sheet]

    def read(self, layer: int, k: np.ndarray, v: np.ndarray, table: np.ndarray, lengths: Indices) -> None:
        """Fill `k` and `v` with each sequence's last tokens."""
        batch = self._batch(layer, k, table, lengths, must_fit=True)
        submit("read", transfer.launches(self.pages, batch, layer, (k, v), writing=False))

    def clear(self, pages: np.ndarray) -> None:
        """Zero these pages in every layer, at once."""
        for page in pages:
            for part in self.store.page(page):
                part[:] = 0
        self.pages.versions[pages] += 1  # so that sparse decode summarises them afresh
        self._tails = {sheet: tail for sheet, tail in self._tails.items() if sheet.page not in pages}

    def save(self, path: str | os.PathLike, row: np.ndarray, length: int, extras: Mapping[str, np.ndarray]) -> None:
        """Save one sequence. `row` is its row of the page table, which must have been checked."""
        saved.save(path, self._stored_tokens(row, length), "", extras, {})

    def restore(self, file: saved.SavedFile) -> None:
        """Read a saved sequence into pages 0 onward. The file is verified first, so a bad one changes nothing."""
        pages = -(-file.length // self.pages.page_size)
        if pages > self.pages.page_count:
            raise CacheFull(f"{file.length:,} tokens need {pages:,} pages, but there are {self.pages.page_count:,}")
        file.verify()
        row = np.arange(pages, dtype=np.int32)
        self.clear(row)
        file.restore(self._stored_tokens(row, file.length))

    def _stored_tokens(self, row: np.ndarray, length: int) -> saved.Tokens:
        tables = [row] * self.store.shape.layers
        return saved.Tokens(self.store, tables, length, lambda layer: self._tail(layer, row, length, create=True))

    def _table_batch(self, tokens: np.ndarray, table: np.ndarray, lengths: Indices, must_fit: bool) -> AnyBatch:
        tables = checked_tables(tokens, "the tokens", self.pages, table, lengths, writing=must_fit)
        return CPU_BACKEND.table_batch(tables)

    def _batch(
        self,
        layer: int,
        tokens: np.ndarray,
        table: np.ndarray,
        lengths: Indices,
        must_fit: bool = False,
        open_tails: bool = False,
        choices: Sequence[Choices] = (),
    ) -> AnyBatch:
        """A batch in which the sequences have equal shares of `tokens`.

        With `must_fit`, no sequence may be shorter than its share. With `open_tails`, the part-filled sheets in which
        a share starts and ends are given tails.
        """
        if not self.store.tokens_per_group and not choices:
            return self._table_batch(tokens, table, lengths, must_fit)
        # Tails and choices need a batch that Python packs. It uses copies, which cannot change once they are checked.
        table = table.copy()
        lengths = np.array(lengths, np.int64)
        run(self._table_batch(tokens, table, lengths, must_fit).launches)
        new_tokens = math.prod(tokens.shape[:-2]) // max(len(lengths), 1)
        create = open_tails and new_tokens > 0
        members = []
        for number, (row, length) in enumerate(zip(table, lengths.tolist(), strict=True)):
            earlier_tail = self._tail(layer, row, length - new_tokens, create=True) if create else None
            tail = self._tail(layer, row, length, create=create)
            own_choices = choices[number] if choices else None
            members.append(
                Member(number, length, new_tokens, row, tail=tail, earlier_tail=earlier_tail, choices=own_choices)
            )
        return PackedBatch(members)

    def _sheet_at(self, row: np.ndarray, position: int) -> _Sheet:
        column, offset = divmod(position, self.pages.page_size)
        return _Sheet(int(row[column]), offset // self.store.tokens_per_group)

    def _retire_filled_tails(self, layer: int, member: Member) -> None:
        """Stop using, in this layer, the tails of the sheets that the member's new tokens have filled."""
        size = self.store.tokens_per_group
        for index in range((member.length - member.tokens) // size, member.length // size):
            tail = self._tails.get(self._sheet_at(member.table, index * size))
            if tail:
                tail.current_layers.discard(layer)

    def _tail(self, layer: int, row: np.ndarray, length: int, create: bool) -> np.ndarray | None:
        """The tail of the part-filled sheet that ends a sequence of this length, if it is up to date in this layer.

        With `create`, a tail that is missing or out of date is dequantised from the sheet's codes.
        """
        if not self.store.tokens_per_group or length % self.store.tokens_per_group == 0:
            return None
        sheet = self._sheet_at(row, length)
        tail = self._tails.get(sheet)
        if create:
            tail = tail or _Tail(self.store.new_tail(), set())
            self._tails.pop(sheet, None)  # so that inserting it makes it the most recent
            self._tails[sheet] = tail
            if layer not in tail.current_layers:
                self.store.reopen(layer, row, length, tail.memory)
                tail.current_layers.add(layer)
        return tail.memory if tail and layer in tail.current_layers else None
