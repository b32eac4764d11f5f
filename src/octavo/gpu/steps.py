"""The copy of a `KVCache`'s step that lies on its GPU."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from octavo.devices import DeviceArray
from octavo.gpu.batches import DeviceBatch, Table, Vectors
from octavo.gpu.launch import Memo, allocate, upload
from octavo.gpu.quantising import PageRun
from octavo.scoring import Shard

_USERS_PARTS = "positions", "lengths", "query_starts"
_INT64_WORDS = 2  # an int64 takes two elements of the step's tensor
_RUN_FIELDS = len(PageRun._fields)


def slots_of(table: np.ndarray, positions: np.ndarray, page_size: int) -> np.ndarray:
    """Return the slots of the tokens at these positions, by this page table."""
    return table[positions // page_size] * page_size + positions % page_size


class _JoinedTables(NamedTuple):
    """The used parts of some sequences' page tables."""

    each: list[np.ndarray]
    joined: np.ndarray  # all of them, end to end
    starts: np.ndarray  # where each one starts in `joined`


class DeviceStep:
    """All of a step's numbers in one int32 tensor, so that one copy refills them.

    A header of named parts comes first. The joined page tables follow, and only their used part is uploaded. Users are
    given `positions`, `lengths` and `query_starts` and could change them, so no kernel relies on those three.
    """

    def __init__(
        self, device: str, page_size: int, quantised: bool, tokens: int, sequences: int, pages: int, sharded: bool
    ) -> None:
        """Allocate room for this many new tokens, this many sequences, and this many pages in all their tables."""
        self._device = device
        self._page_size = page_size
        self._quantised = quantised
        self._pages = pages
        runs = min(tokens, tokens // page_size + 2 * sequences) if quantised else 0
        sizes = {
            "positions": tokens,
            "lengths": sequences,
            "query_starts": sequences + 1,
            "counts": sequences,  # each sequence's new tokens
            "rows": sequences,  # where each sequence's page table starts
            "ends": sequences,  # the lengths that attention reads, which in a sharded cache are this rank's
            "slots": tokens,
            "tails": _INT64_WORDS * sequences,  # the address of each sequence's open page
            "shards": len(Shard._fields) * sequences if sharded else 0,
            "runs": _INT64_WORDS * _RUN_FIELDS * runs,
        }
        self._parts: dict[str, slice] = {}
        self._header_size = 0
        for name, size in sizes.items():
            self._parts[name] = slice(self._header_size, self._header_size + size)
            # Each part is aligned to 16 bytes, as Triton would compile afresh for a pointer that is not.
            self._header_size += -(-size // 4) * 4
        self._adopt(allocate((self._header_size + pages,), torch.int32, device))

    def fill(
        self,
        described: Sequence[np.ndarray],
        written: list,
        attended: list,
        tails: Sequence[dict[int, Any]],
    ) -> None:
        """Upload a step.

        `described` is the `Step`'s positions, lengths and query starts, without padding. `written` and `attended` are
        the `Member`s of the batches that a write and attention use, which differ only in a sharded cache. `tails` has
        each sequence's open pages, by their column in its table.
        """
        positions, lengths, query_starts = described
        counts = np.diff(query_starts)
        written_tables = self._join_tables(written)
        attended_tables = written_tables if attended is written else self._join_tables(attended)
        joined_positions = positions + np.repeat(written_tables.starts * self._page_size, counts)
        fields: dict[str, Any] = {
            "positions": positions,
            "lengths": lengths,
            "query_starts": query_starts,
            "counts": counts,
            "rows": attended_tables.starts,
            "ends": [member.length for member in attended],
            "slots": slots_of(written_tables.joined, joined_positions, self._page_size),
        }
        if attended is not written:
            fields["shards"] = [number for member in attended for number in member.shard or ()]
        if self._quantised:
            fields |= self._open_pages(lengths.tolist(), query_starts.tolist(), written_tables.each, tails)

        host = np.concatenate([np.zeros(self._header_size, np.int32), attended_tables.joined])
        # Room that this step does not use is padded with sequences that have no tokens, and tokens that have no slots.
        host[self._parts["query_starts"]] = query_starts[-1]
        host[self._parts["slots"]] = -1
        for name, numbers in fields.items():
            host[self._parts[name]][: len(numbers)] = numbers
        upload(host, self._memory[: len(host)])
        self.memos.clear()
        self._used = len(host)
        self._tails = [tail for own in tails for tail in own.values()]  # kept alive while the step has their addresses

    def frozen(self) -> Self:
        """Return a copy that later calls of `fill` leave alone."""
        frozen = copy.copy(self)
        frozen._adopt(self._memory[: self._used].clone())
        return frozen

    def _join_tables(self, members: list) -> _JoinedTables:
        widths = np.array([-(-member.length // self._page_size) for member in members], np.int32)
        used = [member.table[:width] for member, width in zip(members, widths.tolist(), strict=True)]
        joined = np.concatenate([np.empty(0, np.int32), *used])  # there may be no members
        return _JoinedTables(each=used, joined=joined, starts=np.cumsum(widths) - widths)

    def _open_pages(self, lengths: list, starts: list, tables: list, tails: Sequence[dict]) -> dict[str, np.ndarray]:
        """Return an int8 cache's parts "tails" and "runs". `starts` are the step's query starts."""
        page_size = self._page_size
        runs = []
        last_tails = []
        for length, row, stop_row, table, own in zip(lengths, starts, starts[1:], tables, tails, strict=False):
            addresses = {column: tail.data_ptr() for column, tail in own.items()}
            last_tails.append(addresses.get(length // page_size, 0))
            position = length - (stop_row - row)
            while position < length:
                column, first = divmod(position, page_size)
                count = min(page_size - first, length - position)
                tail = addresses.get(column, 0)
                runs.append(PageRun(first=first, stop=first + count, row=row, page=table[column], tail=tail))
                position += count
                row += count
        return {
            "tails": np.array(last_tails, np.int64).view(np.int32),
            "runs": np.array(runs, np.int64).ravel().view(np.int32),
        }

    def _adopt(self, memory: torch.Tensor) -> None:
        """Make `memory` this step's tensor, and take the views of it that kernels and users are given."""
        parts = {name: memory[part] for name, part in self._parts.items()}
        table = Table(
            pages=memory[self._header_size :],
            rows=parts["rows"],
            tails=parts["tails"].view(torch.int64) if self._quantised else None,
            shards=parts["shards"] if len(parts["shards"]) else None,
        )
        self._memory = memory
        self.memos: dict[int, Memo] = {}
        self.slots = parts["slots"]
        self.runs = parts["runs"].view(torch.int64).view(-1, _RUN_FIELDS)
        # With only one column, attention would be compiled for sequences that each have a single page.
        self.batch = DeviceBatch(Vectors(parts["ends"], parts["counts"]), table, columns=max(self._pages, 2))
        self.described = tuple(DeviceArray(parts[name], self._device) for name in _USERS_PARTS)
