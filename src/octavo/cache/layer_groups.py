"""Which pages each sequence holds: page tables, copy-on-write and sliding windows.

The layers that have the same window form a `LayerGroup`, which has its own free pages and its own page table for each
sequence. A layer's memory is committed as it is used, so a layer whose old pages are reused stays small.
"""

import math
from collections import Counter
from typing import Any

import numpy as np

from octavo.arguments import whole_number
from octavo.backends.interface import StoreLike
from octavo.cache.allocator import PageAllocator
from octavo.cache.sequence import PageTable, Sequence
from octavo.cpu.kv.pages import SHEET_TOKENS
from octavo.errors import CacheFull

Windows = tuple[int | None, ...]  # each layer's sliding window; empty if no layer has one
Layers = slice | list[int]  # an index into the layer axis of a page


def checked_windows(window: Any, layers: int) -> Windows:
    """`KVCache`'s argument `window` as one entry for each layer."""
    if window is None:
        return ()
    listed = window if isinstance(window, list | tuple) else [window] * layers
    if len(listed) != layers:
        raise ValueError(f"window must be one number, or one for each of the {layers:,} layers, not {len(listed):,}")
    windows = tuple(None if each is None else whole_number(each, "window", 1) for each in listed)
    return windows if any(windows) else ()


def layers_by_window(windows: Windows) -> dict[int | None, Layers]:
    """The layers that have each window, with the widest window first."""
    widths = sorted(set(windows), key=lambda window: window or math.inf, reverse=True)
    if len(widths) <= 1:
        return {windows[0] if windows else None: slice(None)}
    return {width: [layer for layer, window in enumerate(windows) if window == width] for width in widths}


def _release_unit(page_size: int) -> int:
    """How many tokens a window releases at a time: whole pages, and whole blocks of keys as attention reads them."""
    return max(page_size, SHEET_TOKENS)


def first_kept(length: int, window: int | None, page_size: int) -> int:
    """The first token that a sequence of this length must keep, to continue from any position in its last page."""
    if window is None:
        return 0
    unit = _release_unit(page_size)
    return max(length - length % unit - window, 0) // unit * unit


class LayerGroup:
    """The pages of the layers that share one window. `number` is its index in each sequence's `tables`.

    Methods that take `sequences` and `counts` are about adding `counts[n]` tokens to `sequences[n]`.
    """

    def __init__(self, number: int, window: int | None, layers: Layers, rewind: int, store: StoreLike) -> None:
        self.number = number
        self.window = window
        self.allocator = PageAllocator(store.shape.pages)
        self.page_nbytes = sum(part[layers].nbytes for part in store.page(0))
        self._layers = layers
        self._rewind = rewind
        self._store = store
        self._page_size = store.shape.page_size

    @property
    def pages_in_use(self) -> int:
        """How many of this process's pages some sequence holds."""
        return self.allocator.pages - self.allocator.free

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def first_column(self, length: int) -> int:
        """The first column of its page table that a sequence of this length must keep."""
        return first_kept(length, self.window, self._page_size) // self._page_size

    def held_pages(self, sequence: Sequence) -> list[int]:
        table = sequence.tables[self.number]
        return table.pages[table.first : self.pages_for(sequence.length)].tolist()

    def shortest(self, sequence: Sequence) -> int:
        """The least length, other than 0, for which the sequence still has every page that it needs."""
        first_token = sequence.tables[self.number].first * self._page_size
        if first_token == 0:
            return 0
        unit = _release_unit(self._page_size)
        return -(-(first_token + (self.window or 0)) // unit) * unit

    def pages_needed(self, sequences: list[Sequence], counts: list[int]) -> int:
        """How many pages must be free for `grow`."""
        copied, freed = self._copied_and_freed(sequences, counts)
        added = sum(
            self.pages_for(sequence.length + count) - self.pages_for(sequence.length)
            for sequence, count in zip(sequences, counts, strict=True)
        )
        return max(added + len(copied) - len(freed), 0)

    def check_room(self, sequences: list[Sequence], counts: list[int]) -> None:
        needed = self.pages_needed(sequences, counts)
        if needed > self.allocator.free:
            raise CacheFull(
                f"{sum(counts):,} more tokens need {needed:,} pages of {self._page_size}, "
                f"but {self.allocator.free:,} of {self.allocator.pages:,} are free"
            )

    def grow(self, sequences: list[Sequence], counts: list[int]) -> None:
        """Release the pages that have left the window, then give the new tokens pages that no fork shares.

        The caller has checked that there is room, and updates the sequences' lengths afterwards.
        """
        if self.window:
            for sequence in sequences:
                for page in self._pages_outside_window(sequence):
                    self.allocator.release(page)
                    sequence.tables[self.number].first += 1
        for sequence, count in zip(sequences, counts, strict=True):
            columns = self.pages_for(sequence.length)
            last_page = self._page_written_next(sequence, count)
            if last_page is not None and self.allocator.owners(last_page) > 1:
                self._copy_on_write(sequence, columns - 1, last_page)
            self.add_pages(sequence, columns, self.pages_for(sequence.length + count))

    def add_pages(self, sequence: Sequence, start: int, stop: int) -> None:
        """Allocate a page for each column from `start` up to `stop`."""
        table = sequence.tables[self.number]
        if stop > len(table.pages):
            table.pages = np.resize(table.pages, 2 * stop)
        if stop > start:
            table.pages[start:stop] = [self._allocate(sequence, column) for column in range(start, stop)]

    def forked(self, parent: Sequence) -> PageTable:
        """A page table that shares all the parent's pages."""
        for page in self.held_pages(parent):
            self.allocator.share(page)
        table = parent.tables[self.number]
        return PageTable(table.pages[: self.pages_for(parent.length)].copy(), table.first)

    def shrink(self, sequence: Sequence, length: int) -> None:
        """Release the pages that lie wholly past `length`."""
        table = sequence.tables[self.number]
        start = max(self.pages_for(length), table.first)
        for page in table.pages[start : self.pages_for(sequence.length)].tolist():
            self.allocator.release(page)
        if length == 0:
            table.first = 0

    def _allocate(self, sequence: Sequence, column: int) -> int:
        """Take a page for this column. A sharded cache overrides this to choose the page's rank."""
        return self.allocator.take()

    def _copy_on_write(self, sequence: Sequence, column: int, shared: int) -> None:
        own = self._allocate(sequence, column)
        for copy, original in zip(self._store.page(own), self._store.page(shared), strict=True):
            copy[self._layers] = original[self._layers]
        # The table changes only after the copy is complete, because a stream may be reading through it.
        sequence.tables[self.number].pages[column] = own
        self.allocator.release(shared)

    def _copied_and_freed(self, sequences: list[Sequence], counts: list[int]) -> tuple[list[int], list[int]]:
        """The shared pages that `grow` would copy, once for each copy, and the pages that the window would free."""
        owners = self.allocator.owners
        written_next = map(self._page_written_next, sequences, counts)
        shared = [page for page in written_next if page is not None and owners(page) > 1]
        copied = []
        if shared:
            for page, writers in Counter(shared).items():
                copied += [page] * min(writers, owners(page) - 1)  # a page's last remaining owner writes in place
        freed = []
        if self.window:
            releases = Counter(page for sequence in sequences for page in self._pages_outside_window(sequence))
            freed = [page for page, count in releases.items() if count == owners(page)]
        return copied, freed

    def _page_written_next(self, sequence: Sequence, count: int) -> int | None:
        """The part-filled page that `count` more tokens would write to, if there is one."""
        full_pages, remainder = divmod(sequence.length, self._page_size)
        return int(sequence.tables[self.number].pages[full_pages]) if count and remainder else None

    def _pages_outside_window(self, sequence: Sequence) -> list[int]:
        """The pages that the sequence holds but would not need even after being rewound."""
        table = sequence.tables[self.number]
        rewound_length = max(sequence.length - self._rewind, 0)
        return table.pages[table.first : self.first_column(rewound_length)].tolist()
