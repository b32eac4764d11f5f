"""Which pages each sequence holds.

The layers that have the same window are a *tier*, with its own free pages and its own table for each sequence.
A layer's memory is committed as it is used, so one whose old pages are taken again stays small.
"""

from collections import Counter
from typing import Any

import numpy as np

from octavo.arrays import whole_number
from octavo.cache.allocator import PageAllocator
from octavo.cache.step import Sequence, Table
from octavo.cpu.pages import SHEET_TOKENS


def checked_windows(window: Any, layers: int) -> tuple[int | None, ...]:
    """One for each layer, or none at all if no layer has one."""
    listed = window if isinstance(window, list | tuple) else [window] * layers if window is not None else None
    if listed is not None and len(listed) != layers:
        raise ValueError(f"window must be one number, or one for each of the {layers:,} layers, not {len(listed):,}")
    windows = tuple(None if each is None else whole_number(each, "window", 1) for each in listed or ())
    return windows if any(windows) else ()


def first_kept(length: int, window: int | None, page_size: int) -> int:
    """The first token that a sequence of this length needs, to go on from anywhere in its last page."""
    unit = max(page_size, SHEET_TOKENS)  # attention reads whole blocks
    return 0 if window is None else max(length - length % unit - window, 0) // unit * unit


class Tier:
    def __init__(self, number: int, window: int | None, layers: slice | list[int], rewind: int, store: Any) -> None:
        self.number, self.window, self._layers, self._rewind, self._store = number, window, layers, rewind, store
        self.allocator, self._page_size = PageAllocator(store.shape.pages), store.shape.page_size
        self.page_nbytes = sum(part[layers].nbytes for part in store.page(0))

    @property
    def nbytes(self) -> int:
        return (self.allocator.pages - self.allocator.free) * self.page_nbytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def first_column(self, length: int) -> int:
        return first_kept(length, self.window, self._page_size) // self._page_size

    def held(self, sequence: Sequence) -> list[int]:
        table = sequence.tables[self.number]
        return table.pages[table.first : self.pages_for(sequence.length)].tolist()

    def shortest(self, sequence: Sequence) -> int:
        """The least length, other than 0, for which the sequence still has every page that it needs."""
        first, unit = sequence.tables[self.number].first * self._page_size, max(self._page_size, SHEET_TOKENS)
        return first and -(-(first + (self.window or 0)) // unit) * unit

    def pages_needed(self, members: list[Sequence], growth: list[int]) -> int:
        pairs, owners = list(zip(members, growth, strict=True)), self.allocator.owners
        added = sum(self.pages_for(member.length + count) - self.pages_for(member.length) for member, count in pairs)
        shared = [page for pair in pairs if (page := self._open_page(*pair)) is not None and owners(page) > 1]
        # A page's last remaining owner writes in place.
        copied = sum(min(count, owners(page) - 1) for page, count in Counter(shared).items()) if shared else 0
        leavers = Counter(page for member in members for page in self._outgrown(member)) if self.window else {}
        return max(added + copied - sum(count == owners(page) for page, count in leavers.items()), 0)

    def grow(self, members: list[Sequence], growth: list[int]) -> None:
        for sequence in members if self.window else ():
            for page in self._outgrown(sequence):
                self.allocator.release(page)
                sequence.tables[self.number].first += 1
        for sequence, count in zip(members, growth, strict=True):
            table, held = sequence.tables[self.number], self.pages_for(sequence.length)
            shared = self._open_page(sequence, count)
            if shared is not None and self.allocator.owners(shared) > 1:
                own = self.allocator.take()
                for copy, original in zip(self._store.page(own), self._store.page(shared), strict=True):
                    copy[self._layers] = original[self._layers]
                table.pages[held - 1] = own  # last, as a stream may be reading the table
                self.allocator.release(shared)
            self.add_pages(table, held, self.pages_for(sequence.length + count))

    def add_pages(self, table: Table, start: int, stop: int) -> None:
        if stop > len(table.pages):
            table.pages = np.resize(table.pages, 2 * stop)
        if stop > start:
            table.pages[start:stop] = [self.allocator.take() for _ in range(stop - start)]

    def forked(self, parent: Sequence) -> Table:
        for page in self.held(parent):
            self.allocator.share(page)
        table = parent.tables[self.number]
        return Table(table.pages[: self.pages_for(parent.length)].copy(), table.first)

    def shrink(self, sequence: Sequence, length: int) -> None:
        table = sequence.tables[self.number]
        for page in table.pages[max(self.pages_for(length), table.first) : self.pages_for(sequence.length)].tolist():
            self.allocator.release(page)
        table.first = table.first if length else 0

    def _open_page(self, sequence: Sequence, count: int) -> int | None:
        """The part-filled page that `count` more tokens would write to, if any."""
        full_pages, tokens_over = divmod(sequence.length, self._page_size)
        return int(sequence.tables[self.number].pages[full_pages]) if count and tokens_over else None

    def _outgrown(self, sequence: Sequence) -> list[int]:
        table = sequence.tables[self.number]
        return table.pages[table.first : self.first_column(max(sequence.length - self._rewind, 0))].tolist()


def tiers_for(windows: tuple[int | None, ...], rewind: int, store: Any) -> list[Tier]:
    """The widest comes first. It holds every token that the others do, so it is the one that runs out of pages."""
    widths = sorted(set(windows), key=lambda window: -(window or np.inf))
    if len(widths) <= 1:
        return [Tier(0, windows[0] if windows else None, slice(None), rewind, store)]
    members = [[layer for layer, window in enumerate(windows) if window == width] for width in widths]
    return [Tier(number, *each, rewind, store) for number, each in enumerate(zip(widths, members, strict=True))]
