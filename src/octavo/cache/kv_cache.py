"""KVCache: sequences of tokens over shared pages.

Its methods check their arguments, wait for streams and take the lock. A `SequenceManager` does the bookkeeping, and
the device's backend moves the data.
"""

import itertools
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import numpy as np

from octavo.arguments import whole_number
from octavo.arrays import Array, as_operand, check_shape, like, same_elements
from octavo.backends import backend_for
from octavo.backends.interface import StoreLike
from octavo.cache import saved
from octavo.cache.layer_groups import LayerGroup, Layers, checked_windows, layers_by_window
from octavo.cache.manager import SequenceManager
from octavo.cache.page_selection import PageSelector, checked_importance, prior_from
from octavo.cache.sequence import Sequence
from octavo.cache.sparse import Sparse, checked_sparse
from octavo.cache.step import ReusableStep, Step, batch_of
from octavo.cpu.kv.batches import MAX_TOKENS, Member, PackedBatch
from octavo.cpu.kv.pages import MAX_HEAD_DIM, SHEET_TOKENS, AnyPages, PageFormat, StoreShape, fits_sheets
from octavo.cpu.kv.store import HostStore
from octavo.cpu.runtime.lock import LOCK
from octavo.devices import CPU, INTERPRETER, named_device
from octavo.execution.dispatch import Backlog
from octavo.formats import CACHED, named_format
from octavo.interrupts import deferred
from octavo.tracing import handle_for, methods_untraced, traced_as_op


def page_format(dtype: Any, name: str = "dtype") -> PageFormat:
    """The formats that one dtype names, or a (keys, values) pair of dtypes."""
    keys, values = dtype if isinstance(dtype, tuple | list) and len(dtype) == 2 else (dtype, dtype)
    return PageFormat(named_format(keys, name, CACHED), named_format(values, name, CACHED))


@methods_untraced
class KVCache:
    """Keys and values for many sequences, in pages. On the CPU, memory is committed as pages are used.

    `capacity` is in tokens, shared by all sequences and rounded up to whole pages. `dtype` is "f32", "f16",
    "bf16", "int8" or "int4", or a (keys, values) pair of them. `page_size` is 16, 32 or a multiple of 64.
    With `values_in_keys`, as in MLA, a token's value is the first `value_dim` numbers of its key, stored once.
    `model_id` is written into saved sequences, and `load` refuses a file with another id.
    `window` is a sliding window in tokens, or a list with a window or None for each layer. A layer with a window
    releases its older pages, but keeps enough for a sequence to be truncated to `rewind` tokens before its last step.
    """

    _is_sharded = False

    def __init__(
        self,
        layers: int,
        kv_heads: int,
        head_dim: int,
        capacity: int,
        dtype: Any = "f16",
        *,
        value_dim: int | None = None,
        page_size: int = SHEET_TOKENS,
        values_in_keys: bool = False,
        window: Any = None,
        rewind: int = 0,
        device: Any = None,
        model_id: str | None = None,
    ) -> None:
        if not isinstance(model_id, str | None):
            raise TypeError(f"model_id must be a text, not {type(model_id).__name__}")
        self.model_id = model_id or ""
        self.layers = whole_number(layers, "layers", 1)
        self.kv_heads = whole_number(kv_heads, "kv_heads", 1)
        self.head_dim = whole_number(head_dim, "head_dim", 1, MAX_HEAD_DIM)
        self.value_dim = self.head_dim if value_dim is None else whole_number(value_dim, "value_dim", 1, MAX_HEAD_DIM)
        self.page_size = whole_number(page_size, "page_size", 1, MAX_TOKENS)
        if not fits_sheets(self.page_size):
            raise ValueError(f"page_size must be 16, 32 or a multiple of {SHEET_TOKENS}, not {page_size}")
        pages = -(-whole_number(capacity, "capacity", 1, MAX_TOKENS) // self.page_size)
        shape = StoreShape(self.layers, pages, self.kv_heads, self.head_dim, self.value_dim, self.page_size)
        self.values_in_keys = bool(values_in_keys)
        self.formats = formats = page_format(dtype)
        if values_in_keys and (
            self.value_dim > self.head_dim or formats.keys is not formats.values or formats.quantised
        ):
            raise ValueError("values_in_keys needs one float dtype, and a value_dim that is at most head_dim")
        self.backend = backend_for(named_device(device))
        self.windows = checked_windows(window, self.layers)
        if self.windows:
            self.require_cpu("a cache with a window")
        # Page tables index `store`, and kernels use `local_store`. The two differ only in a sharded cache.
        self.store, self.local_store = self._new_stores(shape)
        self.capacity = self.store.shape.pages * self.page_size
        self.backlog = Backlog()
        self.page_selector = PageSelector(self.store.shape)
        self.rewind = whole_number(rewind, "rewind", 0)
        groups = [
            self._new_layer_group(number, group_window, group_layers)
            for number, (group_window, group_layers) in enumerate(layers_by_window(self.windows).items())
        ]
        self._manager = SequenceManager(self.store, self.windows, groups)
        self.handle = handle_for(self)
        self.identity = object()  # a step names its cache by this, so that it does not keep the pages alive

    def __reduce__(self) -> NoReturn:
        raise TypeError("a KVCache cannot be copied or pickled, as its kernels hold its addresses; use fork or read")

    @property
    def device(self) -> str:
        """The device as torch names it, so the interpreter's is "cpu"."""
        return CPU if self.backend.device == INTERPRETER else self.backend.device

    @property
    def free_pages(self) -> int:
        """How many pages no sequence holds."""
        return self._manager.widest.allocator.free

    @property
    def page_nbytes(self) -> int:
        """The bytes of one page, over all layers."""
        return sum(group.page_nbytes for group in self._manager.groups)

    @property
    def nbytes(self) -> int:
        """The bytes of the pages in use, over all layers."""
        return self._manager.nbytes

    @property
    def index_nbytes(self) -> int:
        """The bytes of sparse decode's page summaries, once it has summarised all the pages in use."""
        return self._manager.widest.pages_in_use * self.page_selector.page_bytes

    def new_sequence(self) -> int:
        """Create an empty sequence, and return its number."""
        with LOCK:
            return self._manager.create().number

    def length(self, sequence: int) -> int:
        """How many tokens the sequence has, including those that are reserved but not written yet."""
        return self._manager.find(sequence).length

    def can_extend(self, sequences: Iterable[int], counts: Iterable[int]) -> bool:
        """Whether `extend` would find room."""
        return self.pages_needed(sequences, counts) <= self.free_pages

    def pages_needed(self, sequences: Iterable[int], counts: Iterable[int]) -> int:
        """How many pages must be free for `extend`."""
        with LOCK:
            members, growth = self._manager.checked_growth(sequences, counts)
            return self._manager.widest.pages_needed(members, growth)

    def unshared_pages(self, sequence: int) -> int:
        """How many pages at the sequence's end no other sequence shares."""
        with LOCK:
            owners = map(self._manager.widest.allocator.owners, reversed(self.page_numbers(sequence)))
            return len(list(itertools.takewhile(lambda count: count == 1, owners)))

    def page_numbers(self, sequence: int) -> list[int]:
        """The pages that the sequence holds in the layers with the widest window."""
        return self._manager.widest.held_pages(self._manager.find(sequence))

    def shortest(self, sequence: int) -> int:
        """The least length, other than 0, that the sequence can be truncated to. It rises as windows release pages."""
        source = self._manager.find(sequence)
        return max(group.shortest(source) for group in self._manager.groups)

    def new_step(self, max_tokens: int, max_sequences: int) -> Step:
        """An empty step for `extend` to refill in place, so that a graph can follow it."""
        tokens = whole_number(max_tokens, "max_tokens", 1, MAX_TOKENS)
        sequences = whole_number(max_sequences, "max_sequences", 1, MAX_TOKENS)
        table_entries = sequences * self.store.shape.pages  # forks may all share every page
        mirror = self.backend.new_mirror(self.local_store, tokens, sequences, table_entries, self._is_sharded)
        batch_count = len(self._members_by_batch([], []))
        step = ReusableStep(self.identity, batch_count, tokens, sequences, mirror)
        step.reflect([])
        return step

    def extend(self, sequences: Iterable[int], counts: Iterable[int], *, out: Step | None = None) -> Step:
        """Reserve room for `counts` more tokens in each sequence, or raise `CacheFull` and change nothing."""
        if out is not None and not (isinstance(out, ReusableStep) and out.owner is self.identity):
            raise ValueError("out must be a step from this cache's new_step")
        if self.backlog.follows_steps or self.windows:
            self.backlog.wait()  # queued work may read the step that is refilled, or pages that a window releases
        manager = self._manager
        with LOCK, deferred:
            members, growth = manager.checked_growth(sequences, counts)
            if out:
                out.check_room(growth)
            manager.widest.check_room(members, growth)
            lengths = [member.length + count for member, count in zip(members, growth, strict=True)]
            # Whatever may run out of memory comes before the sequences grow, so that a failure changes nothing.
            mirror = None
            if not out:
                pages = sum(map(manager.widest.pages_for, lengths))
                mirror = self.backend.new_mirror(self.local_store, sum(growth), len(members), pages, self._is_sharded)
            self.page_selector.reserve_choices(member.choices for member in members)
            manager.grow(members, growth, lengths)
            members_by_batch = self._members_by_batch(members, growth)
            if out:
                out.refill(members, members_by_batch)
            step = out or Step(self.identity, list(map(PackedBatch, members_by_batch)), mirror)
            step.reflect(members)
            for sequence in members:
                sequence.batches = step.batches
            return step

    @traced_as_op(writes=("self",))
    def write(self, layer: int, k: Array, v: Array | None, step: Step) -> None:
        """Store the step's keys [tokens, kv_heads, head_dim] and values [tokens, kv_heads, value_dim].

        With `values_in_keys`, `v` is None or that slice of `k`.
        """
        keys = as_operand(k, "k", self.backend.device)
        layer = self.check_layer(layer)
        if self.values_in_keys and v is None and keys.ndim:
            values = keys[..., : self.value_dim]
        else:
            values = as_operand(v, "v", self.backend.device)
        self.backlog.wait_if_eager()
        with LOCK:
            batch = batch_of(step, self.identity, self._manager.group_of(layer), writing=True)
            rows = step.rows_for(keys)
            check_shape(keys, "k", (rows, self.kv_heads, self.head_dim), "[tokens, kv_heads, head_dim]")
            check_shape(values, "v", (rows, self.kv_heads, self.value_dim), "[tokens, kv_heads, value_dim]")
            if self.values_in_keys and not same_elements(values, keys[..., : self.value_dim]):
                raise ValueError("v must be None or k[..., :value_dim], as this cache has values_in_keys")
            self.backend.write_step(self.local_store, layer, keys, values, batch, step.on_device(), (self.backlog,))

    def read(self, layer: int, sequence: int) -> tuple[Array, Array]:
        """Copies of a sequence's keys and values, [length, kv_heads, dim]: NumPy arrays, or tensors on its GPU.

        A layer with a window gives only that many of the last tokens.
        """
        self.backlog.wait()
        with LOCK:
            layer = self.check_layer(layer)
            source = self._manager.find(sequence)
            if source.written[layer] < source.length:
                raise source.member(0).unwritten(layer)
            table = source.tables[self._manager.group_of(layer)]
            held_tokens = source.length - table.first * self.page_size
            k, v = self.store.read(layer, table.pages[table.first :], held_tokens, source.tail_at(source.length))
            window = self.window_of(layer)
            if window and window < held_tokens:
                k, v = k[-window:], v[-window:]
            return like(None, k), like(None, v)

    def fork(self, sequence: int) -> int:
        """A new sequence with the same tokens. The two share their pages, with copy-on-write."""
        self.backlog.wait()
        with LOCK, deferred:
            return self._manager.fork(self._manager.find_written(sequence)).number

    def truncate(self, sequence: int, length: int) -> None:
        """Keep only the first `length` tokens."""
        self.backlog.wait()
        with LOCK, deferred:
            target = self._manager.find(sequence)
            length = whole_number(length, "length", 0, target.length)
            least = self.shortest(sequence)
            if 0 < length < least:
                raise ValueError(f"length must be 0 or at least {least:,}, as a window has given up the earlier pages")
            self._manager.shrink(target, length, "truncated")

    def free(self, sequence: int) -> None:
        """Drop a sequence, and release the pages that no other sequence shares."""
        self.backlog.wait()
        with LOCK, deferred:
            self._manager.free(self._manager.find(sequence))

    def save(self, sequence: int, path: str | os.PathLike) -> None:
        """Write a sequence to a safetensors file. If that fails, or the process is killed, an old file stays whole."""
        self.save_with(sequence, path, {}, {})

    def load(self, path: str | os.PathLike) -> int:
        """A new sequence from a file that a cache of the same model, shape and dtype saved."""
        with self.opened(path) as file:
            return self.restore(file)

    def save_with(self, sequence: int, path: str | os.PathLike, extras: saved.Extras, notes: saved.Notes) -> None:
        """Like `save`, but add the caller's own tensors (`extras`) and metadata (`notes`) to the file."""
        self.backlog.wait()
        with LOCK:
            tokens = self._manager.stored_tokens(self._manager.find_written(sequence))
            saved.save(path, tokens, self.model_id, extras, notes)

    def opened(self, path: str | os.PathLike) -> AbstractContextManager[saved.SavedFile]:
        """The first half of `load`: open a file and check that it suits this cache."""
        return saved.opened(path, self.store, self.model_id, self.windows)

    def restore(self, file: saved.SavedFile) -> int:
        """The second half of `load`: read an open file into a new sequence."""
        self.backlog.wait()
        with LOCK, deferred:
            return self._manager.restore(file).number

    def pages_to_restore(self, file: saved.SavedFile) -> int:
        """How many pages must be free for `restore`."""
        return self._manager.pages_to_restore(file)

    def chosen_pages(self, layer: int, sequence: int) -> np.ndarray:
        """The pages, counted from the sequence's start, that its last sparse call in this layer attended to.

        The result is int32 [1, kv_heads or q_heads, pages], by that call's scope. Without such a call, it is one row
        of all the sequence's pages.
        """
        self.backlog.wait()
        with LOCK:
            layer = self.check_layer(layer)
            source = self._manager.find(sequence)
            chosen = source.choices.attended(layer, self.page_size)
            if chosen is None:
                return np.arange(self._manager.widest.pages_for(source.length), dtype=np.int32)[None]
            return chosen

    def set_importance(self, layer: int, sequence: int, importance: Array, sparse: Sparse) -> None:
        """Set the leading tokens' importance, [q_heads, tokens], for the dynamic anchors and shortlist of `sparse`."""
        self.check_sparse(sparse)
        self.require_whole("set_importance")
        if self.window_of(self.check_layer(layer)):
            raise ValueError(f"layer {layer} has a window, so it is never sparse and takes no importance")
        weights = checked_importance(importance, self.kv_heads, self.length(sequence))
        prior = prior_from(weights, lambda: self.read(layer, sequence)[0], self.store.shape, sparse)
        self.backlog.wait()
        with LOCK:
            self._manager.find(sequence).choices.set_prior(int(layer), prior)

    # For Octavo's own ops and engine.

    def check_sparse(self, sparse: Sparse) -> Sparse:
        self.require_cpu("sparse decode")
        if checked_sparse(sparse).needs_importance:
            self.require_whole("sparse decode with dynamic anchors or a shortlist")
        return sparse

    def require_cpu(self, feature: str) -> None:
        if self.backend.device != CPU:
            raise ValueError(f"{feature} runs only on the CPU, but the cache is on {self.backend.device}")

    def require_whole(self, feature: str) -> None:
        if self._is_sharded:
            raise ValueError(f"{feature} needs all of a sequence's pages, so it does not run on a sharded cache")

    def check_layer(self, layer: int) -> int:
        return whole_number(layer, "layer", 0, self.layers - 1)

    def window_of(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    @property
    def host_pages(self) -> AnyPages:
        """The pages as the CPU's kernels take them, for a feature that has passed `require_cpu`."""
        assert isinstance(self.local_store, HostStore)
        return self.local_store.pages

    def attended_batch(self, step: Step, layer: int) -> PackedBatch:
        """The batch that attention reads in this layer. Those batches end the step's list, so count from its end."""
        return batch_of(step, self.identity, self._manager.group_of(layer) - len(self._manager.groups))

    # `ShardedKVCache` overrides these three.

    def _new_stores(self, shape: StoreShape) -> tuple[StoreLike, StoreLike]:
        """Allocate the pages. Returns `store` and `local_store`."""
        store = self.backend.new_store(shape, self.formats, self.values_in_keys)
        return store, store

    def _new_layer_group(self, number: int, window: int | None, layers: Layers) -> LayerGroup:
        return LayerGroup(number, window, layers, self.rewind, self.store)

    def _members_by_batch(self, sequences: list[Sequence], counts: list[int]) -> list[list[Member]]:
        """The members of each batch of a step that has just added `counts` tokens to the sequences."""
        pairs = list(zip(sequences, counts, strict=True))
        return [[each.member(count, group.number) for each, count in pairs] for group in self._manager.groups]
