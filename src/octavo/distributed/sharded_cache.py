"""ShardedKVCache: a KVCache of which each rank holds a share."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from octavo.arguments import finite_number
from octavo.cache import saved
from octavo.cache.kv_cache import KVCache
from octavo.cache.retrieval import Retrieval
from octavo.cache.step import Sequence, Step
from octavo.cpu.kv.batches import Member
from octavo.cpu.kv.pages import StoreShape
from octavo.cpu.runtime.lock import LOCK
from octavo.devices import named_device
from octavo.distributed.exchange import Exchanges
from octavo.distributed.placement import DealtTier
from octavo.distributed.ranks import Ranks
from octavo.distributed.store import ShardedStore
from octavo.scoring import Shard
from octavo.tracing import methods_untraced

_LONGEST_TIMEOUT = 1e7


@methods_untraced
class ShardedKVCache(KVCache):
    """It takes `KVCache`'s arguments. `capacity` is that of all the ranks together, and `nbytes` is this rank's.

    Every rank of `group`, by default all of them, must make the same calls with the same arguments.
    A call that waits `timeout` seconds for another rank raises `RankError`.
    """

    _tier_type = DealtTier

    def __init__(self, *arguments: Any, group: Any = None, timeout: float = 60, **options: Any) -> None:
        seconds = min(finite_number(timeout, "timeout", 0.01), _LONGEST_TIMEOUT)
        self.ranks = Ranks(group, seconds, named_device(options.get("device")))
        with self.ranks.agreeing("ShardedKVCache") as facts:
            super().__init__(*arguments, **options)
            formats = [each.name for each in self.formats[:2]]
            facts += self.store.shape, formats, self.values_in_keys, self.windows, self.rewind, self.model_id
        self.retrieval, self.exchanges = Retrieval(self.store, self.ranks.size), Exchanges(self.ranks, self.place)

    def extend(self, sequences: Iterable[int], counts: Iterable[int], *, out: Step | None = None) -> Step:
        self.backlog.wait()  # collectives must come in one order
        with LOCK:
            with self.ranks.agreeing("extend") as facts:
                members, growth = self._growth(sequences, counts)
                facts += growth, self.free_pages, [(each.length, self._last_page(each)) for each in members]
            return super().extend([each.number for each in members], growth, out=out)

    def save_with(self, sequence: int, path: str | os.PathLike, extras: saved.Extras, notes: saved.Notes) -> None:
        """The first rank writes the file."""
        self.backlog.wait()
        with LOCK, self.ranks.agreeing("save"):
            if not self.ranks.rank:
                super().save_with(sequence, path, extras, notes)
            else:
                for layer, start, stop, table, tail in self._tokens_of(self._find_written(sequence)).chunks():
                    self.store.snapshot(layer, table, stop - start, tail)

    @contextmanager
    def opened(self, path: str | os.PathLike) -> Iterator[saved.SavedFile]:
        self.backlog.wait()
        with ExitStack() as stack:
            with self.ranks.agreeing("load") as facts:
                file = stack.enter_context(super().opened(path))
                facts += file.checksums
            yield file

    def restore(self, file: saved.SavedFile) -> int:
        with LOCK, ExitStack() as undoing:
            with self.ranks.agreeing("load"):
                undoing.callback(self.free, sequence := super().restore(file))
            undoing.pop_all()
            return sequence

    def chosen_pages(self, layer: int, sequence: int) -> np.ndarray:
        """Those of this rank."""
        columns = super().chosen_pages(layer, sequence) * self.ranks.size + self._phase(self._find(sequence))
        return columns[:, columns[0] * self.page_size < self.length(sequence)]

    def _allocate(self, shape: StoreShape) -> ShardedStore:
        return ShardedStore(shape, self.ranks, super()._allocate)

    def _describe(self, members: list[Sequence], growth: list[int]) -> list[list[Member]]:
        written = [
            [
                each._replace(table=self.store.own_numbers(each.table[: -(-each.length // self.page_size)]))
                for each in batch
            ]
            for batch in super()._describe(members, growth)
        ]
        phases = list(map(self._phase, members))
        return written + [list(map(self._own_share, batch, phases)) for batch in written]

    def _own_share(self, whole: Member, phase: int) -> Member:
        table, (full_pages, over) = whole.table[phase :: self.ranks.size].copy(), divmod(whole.length, self.page_size)
        is_open = over and full_pages % self.ranks.size == phase
        length = len(table) * self.page_size - (self.page_size - over if is_open else 0)
        shard = Shard(whole.length, self.ranks.size, phase)
        return whole._replace(length=length, table=table, tail=whole.tail if is_open else None, shard=shard)

    def _phase(self, sequence: Sequence) -> int:
        """The column of its first page on this rank."""
        return (self.ranks.rank - sequence.home) % self.ranks.size

    def _last_page(self, sequence: Sequence) -> int:
        return int(sequence.tables[0].pages[(sequence.length - 1) // self.page_size]) if sequence.length else -1
