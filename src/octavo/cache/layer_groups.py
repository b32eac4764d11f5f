"""Which pages each sequence holds.

The layers that have the same window are a *tier*, with its own free pages and its own table for each sequence.
A layer's memory is committed as it is used, so one whose old pages are taken again stays small.
"""

from collections import Counter
from typing import Any

import numpy as np

from octavo.arguments import whole_number
from octavo.cache.allocator import PageAllocator
from octavo.cache.step import Sequence, Table
from octavo.cpu.kv.pages import SHEET_TOKENS
from octavo.errors import CacheFull


def checked_windows(window: Any, layers: int) -> tuple[int | None, ...]:
    """One for each layer, or none at all if no layer has one."""
    listed = window if isinstance(window, list | tuple) else [window] * layers if window is not None else None
    if listed is not None and len(listed) != layers:
        raise ValueError(f"window must be one number, or one for each of the {layers:,} layers, not {len(listed):,}")
    windows = tuple(None if each is None else whole_number(each, "window", 1) for each in listed or ())
    return windows if any(windows) else ()


def _unit(page_size: int) -> int:
    return max(page_size, SHEET_TOKENS)  # attention reads whole blocks


def first_kept(length: int, window: int | None, page_size: int) -> int:
    """The first token that a sequence of this length needs, to go on from anywhere in its last page."""
    unit = _unit(page_size)
    return 0 if window is None else max(length - length % unit - window, 0) // unit * unit


class Tier:
    def __init__(self, number: int, window: int | None, layers: slice | list[int], rewind: int, store: Any) -> None:
        self.number, self.window, self._layers, self._rewind, self._store = number, window, layers, rewind, store
        self.allocator: Any = PageAllocator(store.shape.pages)
        self._page_size = store.shape.page_size
        self.page_nbytes = sum(part[layers].nbytes for part in store.page(0))

    @property
    def pages_in_use(self) -> int:
        """In this process."""
        return self.allocator.pages - self.allocator.free

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def first_column(self, length: int) -> int:
        return first_kept(length, self.window, self._page_size) // self._page_size

    def held(self, sequence: Sequence) -> list[int]:
        table = sequence.tables[self.number]
        return table.pages[table.first : self.pages_for(sequence.length)].tolist()

    def shortest(self, sequence: Sequence) -> int:
        """The least length, other than 0, for which the sequence still has every page that it needs."""
        first, unit = sequence.tables[self.number].first * self._page_size, _unit(self._page_size)
        return first and -(-(first + (self.window or 0)) // unit) * unit

    def pages_needed(self, members: list[Sequence], growth: list[int]) -> int:
        pairs, (copied, freed) = zip(members, growth, strict=True), self._copied_and_freed(members, growth)
        added = sum(self.pages_for(member.length + count) - self.pages_for(member.length) for member, count in pairs)
        return max(added + len(copied) - len(freed), 0)

    def check_room(self, members: list[Sequence], growth: list[int]) -> None:
        if (needed := self.pages_needed(members, growth)) > self.allocator.free:
            raise CacheFull(
                f"{sum(growth):,} more tokens need {needed:,} pages of {self._page_size}, "
                f"but {self.allocator.free:,} of {self.allocator.pages:,} are free"
            )

    def grow(self, members: list[Sequence], growth: list[int]) -> None:
        for sequence in members if self.window else ():
            for page in self._outgrown(sequence):
                self.allocator.release(page)
                sequence.tables[self.number].first += 1
        for sequence, count in zip(members, growth, strict=True):
            table, held = sequence.tables[self.number], self.pages_for(sequence.length)
            shared = self._open_page(sequence, count)
            if shared is not None and self.allocator.owners(shared) > 1:
                own = self._take(sequence, held - 1)
                for copy, original in zip(self._store.page(own), self._store.page(shared), strict=True):
                    copy[self._layers] = original[self._layers]
                table.pages[held - 1] = own  # last, as a stream may be reading the table
                self.allocator.release(shared)
            self.add_pages(sequence, held, self.pages_for(sequence.length + count))

    def add_pages(self, sequence: Sequence, start: int, stop: int) -> None:
        table = sequence.tables[self.number]
        if stop > len(table.pages):
            table.pages = np.resize(table.pages, 2 * stop)
        if stop > start:
            table.pages[start:stop] = [self._take(sequence, column) for column in range(start, stop)]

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

    def _take(self, sequence: Sequence, column: int) -> int:
        return self.allocator.take()

    def _copied_and_freed(self, members: list[Sequence], growth: list[int]) -> tuple[list[int], list[int]]:
        """The shared pages that the growth would copy, once for each copy, and the pages that windows would free."""
        owners = self.allocator.owners
        shared = [page for page in map(self._open_page, members, growth) if page is not None and owners(page) > 1]
        writers = Counter(shared) if shared else {}
        leavers = Counter(page for member in members for page in self._outgrown(member)) if self.window else {}
        # A page's last remaining owner writes in place.
        copied = [page for page, count in writers.items() for _ in range(min(count, owners(page) - 1))]
        return copied, [page for page, count in leavers.items() if count == owners(page)]

    def _open_page(self, sequence: Sequence, count: int) -> int | None:
        """The part-filled page that `count` more tokens would write to, if any."""
        full_pages, tokens_over = divmod(sequence.length, self._page_size)
        return int(sequence.tables[self.number].pages[full_pages]) if count and tokens_over else None

    def _outgrown(self, sequence: Sequence) -> list[int]:
        table = sequence.tables[self.number]
        return table.pages[table.first : self.first_column(max(sequence.length - self._rewind, 0))].tolist()


def tiers_for(windows: tuple[int | None, ...], rewind: int, store: Any, kind: type[Tier]) -> list[Tier]:
    """The widest comes first. It holds every token that the others do, so it is the one that runs out of pages."""
    widths = sorted(set(windows), key=lambda window: -(window or np.inf))
    if len(widths) <= 1:
        return [kind(0, windows[0] if windows else None, slice(None), rewind, store)]
    members = [[layer for layer, window in enumerate(windows) if window == width] for width in widths]
    return [kind(number, *each, rewind, store) for number, each in enumerate(zip(widths, members, strict=True))]
