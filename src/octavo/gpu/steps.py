"""A KVCache's steps, on its GPU."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from octavo.devices import DeviceArray
from octavo.gpu import quantising
from octavo.gpu.batches import DeviceBatch, Table, Vectors
from octavo.gpu.launch import Memo, allocate, upload
from octavo.scoring import Shard


def slots_of(table: np.ndarray, positions: np.ndarray, page_size: int) -> np.ndarray:
    return table[positions // page_size] * page_size + positions % page_size


class DeviceStep:
    """A step's numbers in one tensor, so that one copy refills them.

    The table comes last, and only its used part moves. Users get the first three parts, so no kernel relies on those.
    """

    def __init__(
        self, device: str, page_size: int, quantised: bool, tokens: int, sequences: int, pages: int, sharded: bool
    ) -> None:
        """It has room for this many new tokens, sequences, and pages in all their tables."""
        self._device, self._page_size, self._quantised, self._pages = device, page_size, quantised, pages
        runs = min(tokens, tokens // page_size + 2 * sequences) * quantised
        sizes = {"positions": tokens, "lengths": sequences, "query_starts": sequences + 1, "counts": sequences}
        sizes |= {
            "rows": sequences,
            "ends": sequences,
            "slots": tokens,
            "tails": 2 * sequences,
            "shards": len(Shard._fields) * sequences * sharded,
            "runs": 2 * len(quantising.Run._fields) * runs,
        }
        self._parts, self._header = dict[str, slice](), 0
        for name, size in sizes.items():
            self._parts[name] = slice(self._header, self._header + size)
            self._header += -(-size // 4) * 4  # Triton compiles afresh for a pointer that is not aligned
        self._adopt(allocate((self._header + pages,), torch.int32, device))

    def fill(
        self,
        described: Sequence[np.ndarray],
        written: list,
        attended: list,
        tails: Sequence[dict[int, Any]],
    ) -> None:
        """`described` is a `Step`'s three arrays, unpadded. Then come the members of its batches, which differ if the
        cache is sharded, and each sequence's open pages, by column.
        """
        (positions, lengths, starts), size = described, self._page_size
        counts, (used, rows, table) = np.diff(starts), self._tables(written)
        places = slots_of(table, positions + np.repeat(rows * size, counts), size)
        fields: dict[str, Any] = {"positions": positions, "lengths": lengths, "query_starts": starts, "counts": counts}
        if attended is not written:
            _, rows, table = self._tables(attended)
            fields["shards"] = [number for member in attended for number in member.shard or ()]
        fields |= {"rows": rows, "ends": [member.length for member in attended], "slots": places}
        host = np.concatenate([np.zeros(self._header, np.int32), table])
        if self._quantised:
            fields |= self._open_pages(lengths.tolist(), starts.tolist(), used, tails)
        host[self._parts["query_starts"]], host[self._parts["slots"]] = starts[-1], -1
        for name, numbers in fields.items():
            host[self._parts[name]][: len(numbers)] = numbers
        upload(host, self._memory[: len(host)])
        self.memos.clear()
        self._used, self._tails = len(host), [tail for own in tails for tail in own.values()]

    def frozen(self) -> Self:
        """A copy that later changes do not reach."""
        frozen = copy.copy(self)
        frozen._adopt(self._memory[: self._used].clone())
        return frozen

    def _tables(self, members: list) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """The used part of each, where each starts once they are joined, and all of them joined."""
        widths = np.array([-(-member.length // self._page_size) for member in members], np.int32)
        used = [member.table[:width] for member, width in zip(members, widths.tolist(), strict=True)]
        return used, np.cumsum(widths) - widths, np.concatenate([widths[:0], *used])

    def _open_pages(self, lengths: list, starts: list, tables: list, tails: Sequence[dict]) -> dict[str, np.ndarray]:
        size, runs, last = self._page_size, [], []
        for length, row, stop_row, table, own in zip(lengths, starts, starts[1:], tables, tails, strict=False):
            addresses, position = {column: tail.data_ptr() for column, tail in own.items()}, length - stop_row + row
            last.append(addresses.get(length // size, 0))
            while position < length:
                column, first = divmod(position, size)
                count = min(size - first, length - position)
                runs.append(quantising.Run(first, first + count, row, table[column], addresses.get(column, 0)))
                position, row = position + count, row + count
        return {
            "tails": np.array(last, np.int64).view(np.int32),
            "runs": np.array(runs, np.int64).ravel().view(np.int32),
        }

    def _adopt(self, memory: torch.Tensor) -> None:
        parts = {name: memory[part] for name, part in self._parts.items()}
        tails = parts["tails"].view(torch.int64) if self._quantised else None
        table = Table(memory[self._header :], parts["rows"], tails, parts["shards"] if len(parts["shards"]) else None)
        self._memory, self.slots, self.memos = memory, parts["slots"], dict[int, Memo]()
        self.runs = parts["runs"].view(torch.int64).view(-1, len(quantising.Run._fields))
        self.batch = DeviceBatch(Vectors(parts["ends"], parts["counts"]), table, max(self._pages, 2))
        self.described = tuple(DeviceArray(parts[name], self._device) for name in list(parts)[:3])
