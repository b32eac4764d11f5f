"""One rank's pages, seen as all of them.

The other ranks' pages all stand for one *scrap* page, which nothing attends to. So writing needs no kernel of its own.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from octavo.arrays import like
from octavo.cpu.kv.pages import StoreShape
from octavo.devices import DeviceArray
from octavo.distributed.ranks import Ranks
from octavo.snapshots import Side


class ShardedStore:
    """It has the methods of the `HostStore` or `DeviceStore` inside it. Every rank must read it together."""

    def __init__(self, shape: StoreShape, ranks: Ranks, allocate: Callable[[StoreShape], Any]) -> None:
        self.ranks, self._scrap = ranks, -(-shape.pages // ranks.size)
        self.shape = shape._replace(pages=self._scrap * ranks.size)
        self._own = allocate(shape._replace(pages=self._scrap + 1))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def own_numbers(self, pages: np.ndarray) -> np.ndarray:
        numbers, holders = np.divmod(pages, self.ranks.size)
        numbers[holders != self.ranks.rank] = self._scrap
        return numbers

    def page(self, number: int) -> list:
        return self._own.page(int(self.own_numbers(np.array([number]))[0]))

    def new_step(self, tokens: int, sequences: int, pages: int) -> Any:
        return self._own.new_step(tokens, sequences, pages, sharded=True)

    def reopen(self, layer: int, table: np.ndarray, position: int, tail: Any) -> None:
        self._own.reopen(layer, self._own_table(table, position), position, tail)

    def read(self, layer: int, table: np.ndarray, length: int, tail: Any) -> list:
        parts, holders = (
            self._own.read(layer, self._own_table(table, length), length, tail),
            self._holders(table, length),
        )
        self.ranks.agree("read", layer, length, self._used(table, length))
        for part in parts:
            self._complete(part, holders)
        return parts

    def snapshot(self, layer: int, table: np.ndarray, length: int, tail: Any) -> list[Side]:
        sides = self._own.snapshot(layer, self._own_table(table, length), length, tail)
        self.ranks.agree("save", layer, length, self._used(table, length))
        holders = self._holders(table, length)
        for body, opened, ranges in sides:
            self._complete(body, holders[: len(body)])
            if opened is not None:
                self._complete(opened, holders[len(body) :])
            if ranges is not None:
                self._complete(ranges, holders[: len(body) : self.tokens_per_group])
        return sides

    def restore(self, layer: int, table: np.ndarray, sides: list[Side], tail: Any) -> None:
        self._own.restore(layer, self._own_table(table, len(sides[0].body)), sides, tail)

    def _own_table(self, table: np.ndarray, position: int) -> np.ndarray:
        """Up to the page of this position."""
        return self.own_numbers(table[: position // self.shape.page_size + 1])

    def _used(self, table: np.ndarray, tokens: int) -> bytes:
        return table[: -(-tokens // self.shape.page_size)].tobytes()

    def _holders(self, table: np.ndarray, tokens: int) -> np.ndarray:
        """The rank of each token."""
        return table[np.arange(tokens) // self.shape.page_size] % self.ranks.size

    def _complete(self, array: Any, holders: np.ndarray) -> None:
        """Fill in the rows that other ranks hold."""
        if not len(holders):
            return
        torch = sys.modules["torch"]
        rows = array.tensor if isinstance(array, DeviceArray) else like(torch.empty(0), array)
        places = [torch.from_numpy(np.flatnonzero(holders == rank)) for rank in range(self.ranks.size)]
        own = rows.new_zeros((max(map(len, places)), *rows.shape[1:]))
        own[: len(places[self.ranks.rank])] = rows[places[self.ranks.rank]]
        for held, theirs in zip(places, self.ranks.gathered(own), strict=True):
            rows[held] = theirs[: len(held)]
