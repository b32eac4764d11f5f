"""A store that takes global page numbers, but holds only one rank's pages.

Every page of another rank maps to one local *scrap* page, which nothing attends to. So the ordinary kernels can write
all of a step's tokens, and only those that belong to this rank are kept.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from octavo.arrays import like
from octavo.backends.interface import StoreLike, Tail
from octavo.cpu.kv.pages import StoreShape
from octavo.devices import DeviceArray, Operand
from octavo.distributed.ranks import Ranks
from octavo.snapshots import Side


class ShardedStore:
    """A store round this rank's `local` one. `read` and `snapshot` are collectives, which every rank must call."""

    def __init__(self, shape: StoreShape, ranks: Ranks, allocate: Callable[[StoreShape], StoreLike]) -> None:
        pages_per_rank = -(-shape.pages // ranks.size)
        self.shape = shape._replace(pages=pages_per_rank * ranks.size)
        self.local = allocate(shape._replace(pages=pages_per_rank + 1))
        self.formats = self.local.formats
        self.values_in_keys = self.local.values_in_keys
        self.tokens_per_group = self.local.tokens_per_group
        self._ranks = ranks
        self._scrap_page = pages_per_rank

    def local_numbers(self, pages: np.ndarray) -> np.ndarray:
        """Translate global page numbers into those of the local store."""
        numbers, holders = np.divmod(pages, self._ranks.size)
        numbers[holders != self._ranks.rank] = self._scrap_page
        return numbers

    def page(self, number: int) -> Sequence[Any]:
        return self.local.page(int(self.local_numbers(np.array([number]))[0]))

    def new_tail(self, original: Tail | None = None) -> Tail:
        return self.local.new_tail(original)

    def reopen(self, layer: int, table: np.ndarray, position: int, tail: Tail) -> None:
        self.local.reopen(layer, self._local_table(table, position), position, tail)

    def read(self, layer: int, table: np.ndarray, length: int, tail: Tail | None) -> Sequence[Operand]:
        keys_and_values = self.local.read(layer, self._local_table(table, length), length, tail)
        holders = self._rank_of_each_token(table, length)
        self._ranks.agree("read", layer, length, self._used_pages(table, length))
        for tokens in keys_and_values:
            self._gather_rows(tokens, holders)
        return keys_and_values

    def snapshot(self, layer: int, table: np.ndarray, length: int, tail: Tail | None) -> list[Side]:
        sides = self.local.snapshot(layer, self._local_table(table, length), length, tail)
        self._ranks.agree("save", layer, length, self._used_pages(table, length))
        holders = self._rank_of_each_token(table, length)
        for side in sides:
            body_tokens = len(side.body)
            self._gather_rows(side.body, holders[:body_tokens])
            if side.open is not None:
                self._gather_rows(side.open, holders[body_tokens:])
            if side.ranges is not None:
                self._gather_rows(side.ranges, holders[: body_tokens : self.tokens_per_group])
        return sides

    def restore(self, layer: int, table: np.ndarray, sides: list[Side], tail: Tail | None) -> None:
        self.local.restore(layer, self._local_table(table, len(sides[0].body)), sides, tail)

    def _local_table(self, table: np.ndarray, position: int) -> np.ndarray:
        """The page table in local numbers, up to and including the page that holds this position."""
        return self.local_numbers(table[: position // self.shape.page_size + 1])

    def _used_pages(self, table: np.ndarray, tokens: int) -> bytes:
        """The part of the page table that holds these tokens, for the ranks to compare."""
        return table[: -(-tokens // self.shape.page_size)].tobytes()

    def _rank_of_each_token(self, table: np.ndarray, tokens: int) -> np.ndarray:
        return table[np.arange(tokens) // self.shape.page_size] % self._ranks.size

    def _gather_rows(self, array: Operand, holders: np.ndarray) -> None:
        """Overwrite each row `n` of `array` with that row from rank `holders[n]`."""
        if not len(holders):
            return
        torch = sys.modules["torch"]
        rows = array.tensor if isinstance(array, DeviceArray) else like(torch.empty(0), array)
        rows_by_rank = [torch.from_numpy(np.flatnonzero(holders == rank)) for rank in range(self._ranks.size)]
        own_rows = rows_by_rank[self._ranks.rank]
        message = rows.new_zeros((max(map(len, rows_by_rank)), *rows.shape[1:]))  # padded to the same size on all ranks
        message[: len(own_rows)] = rows[own_rows]
        for their_rows, their_message in zip(rows_by_rank, self._ranks.gathered(message), strict=True):
            rows[their_rows] = their_message[: len(their_rows)]
