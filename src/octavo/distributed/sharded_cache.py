"""ShardedKVCache: a KVCache of which each rank holds a share."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from octavo.arguments import finite_number
from octavo.backends.interface import StoreLike
from octavo.cache import saved
from octavo.cache.kv_cache import KVCache
from octavo.cache.layer_groups import LayerGroup, Layers
from octavo.cache.page_selection import PageSelector
from octavo.cache.sequence import Sequence
from octavo.cache.step import Step
from octavo.cpu.kv.batches import Member
from octavo.cpu.kv.pages import StoreShape
from octavo.cpu.runtime.lock import LOCK
from octavo.devices import named_device
from octavo.distributed.exchange import Exchanges
from octavo.distributed.placement import ShardedLayerGroup
from octavo.distributed.ranks import Ranks
from octavo.distributed.store import ShardedStore
from octavo.scoring import Shard
from octavo.tracing import methods_untraced

_LONGEST_TIMEOUT = 1e7


@methods_untraced
class ShardedKVCache(KVCache):
    """A `KVCache` whose pages are spread over the ranks of a process group. It takes the same arguments.

    `capacity` is that of all the ranks together, and `nbytes` is this rank's.
    Every rank of `group`, by default all of them, must make the same calls with the same arguments.
    A call that waits `timeout` seconds for another rank raises `RankError`.
    """

    _is_sharded = True
    store: ShardedStore

    def __init__(self, *arguments: Any, group: Any = None, timeout: float = 60, **options: Any) -> None:
        seconds = min(finite_number(timeout, "timeout", 0.01), _LONGEST_TIMEOUT)
        self.ranks = Ranks(group, seconds, named_device(options.get("device")))
        with self.ranks.agreeing("ShardedKVCache") as facts:
            super().__init__(*arguments, **options)
            formats = [self.formats.keys.name, self.formats.values.name]
            facts += self.store.shape, formats, self.values_in_keys, self.windows, self.rewind, self.model_id
        self.page_selector = PageSelector(self.store.shape, self.ranks.size)
        self.exchanges = Exchanges(self.ranks, self.backend)

    def extend(self, sequences: Iterable[int], counts: Iterable[int], *, out: Step | None = None) -> Step:
        self.backlog.wait()  # a stream's collectives must finish first, so that all the ranks see one order
        with LOCK:
            with self.ranks.agreeing("extend") as facts:
                members, growth = self._manager.checked_growth(sequences, counts)
                facts += growth, self.free_pages, [(each.length, self._last_page(each)) for each in members]
            return super().extend([each.number for each in members], growth, out=out)

    def save_with(self, sequence: int, path: str | os.PathLike, extras: saved.Extras, notes: saved.Notes) -> None:
        """Rank 0 writes the file. The others take the same snapshots, and so send it their tokens."""
        self.backlog.wait()
        with LOCK, self.ranks.agreeing("save"):
            if self.ranks.rank == 0:
                super().save_with(sequence, path, extras, notes)
            else:
                for chunk in self._manager.stored_tokens(self._manager.find_written(sequence)).chunks():
                    self.store.snapshot(chunk.layer, chunk.table, chunk.stop - chunk.start, chunk.tail)

    @contextmanager
    def opened(self, path: str | os.PathLike) -> Iterator[saved.SavedFile]:
        self.backlog.wait()
        with ExitStack() as stack:
            with self.ranks.agreeing("load") as facts:
                file = stack.enter_context(super().opened(path))
                facts += file.checksums
            yield file

    def restore(self, file: saved.SavedFile) -> int:
        """If any rank fails to read the file, the others free what they have restored."""
        with LOCK, ExitStack() as undoing:
            with self.ranks.agreeing("load"):
                sequence = super().restore(file)
                undoing.callback(self.free, sequence)
            undoing.pop_all()
            return sequence

    def chosen_pages(self, layer: int, sequence: int) -> np.ndarray:
        """Like `KVCache.chosen_pages`, but only the pages that this rank holds."""
        local_columns = super().chosen_pages(layer, sequence)
        columns = local_columns * self.ranks.size + self._phase(self._manager.find(sequence))
        return columns[:, columns[0] * self.page_size < self.length(sequence)]

    def _new_stores(self, shape: StoreShape) -> tuple[StoreLike, StoreLike]:
        def allocate(local_shape: StoreShape) -> StoreLike:
            return self.backend.new_store(local_shape, self.formats, self.values_in_keys)

        store = ShardedStore(shape, self.ranks, allocate)
        return store, store.local

    def _new_layer_group(self, number: int, window: int | None, layers: Layers) -> LayerGroup:
        return ShardedLayerGroup(number, window, layers, self.rewind, self.store, self.ranks)

    def _members_by_batch(self, sequences: list[Sequence], counts: list[int]) -> list[list[Member]]:
        """First the batches for writing, with whole page tables. Then those for attention, with this rank's pages."""
        whole_batches = super()._members_by_batch(sequences, counts)
        for_writing = [list(map(self._with_local_pages, batch)) for batch in whole_batches]
        phases = list(map(self._phase, sequences))
        for_attention = [list(map(self._own_shard, batch, phases)) for batch in for_writing]
        return for_writing + for_attention

    def _with_local_pages(self, member: Member) -> Member:
        columns = -(-member.length // self.page_size)
        return member._replace(table=self.store.local_numbers(member.table[:columns]))

    def _own_shard(self, whole: Member, phase: int) -> Member:
        """The member as a shorter sequence, made of only the pages that this rank holds."""
        table = whole.table[phase :: self.ranks.size].copy()
        length = len(table) * self.page_size
        tail = None
        full_pages, remainder = divmod(whole.length, self.page_size)
        if remainder and full_pages % self.ranks.size == phase:  # this rank holds the part-filled last page
            length -= self.page_size - remainder
            tail = whole.tail
        return whole._replace(length=length, table=table, tail=tail, shard=Shard(whole.length, self.ranks.size, phase))

    def _phase(self, sequence: Sequence) -> int:
        """The first column of the sequence's page table whose page is on this rank."""
        return (self.ranks.rank - sequence.first_rank) % self.ranks.size

    def _last_page(self, sequence: Sequence) -> int:
        """The global number of the sequence's last page, or -1 if it is empty."""
        return int(sequence.tables[0].pages[(sequence.length - 1) // self.page_size]) if sequence.length else -1
