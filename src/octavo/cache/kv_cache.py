"""KVCache: sequences of tokens over shared pages."""

import itertools
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import numpy as np

from octavo.arguments import whole_number
from octavo.arrays import Array, as_operand, check_shape, like, same_elements
from octavo.cache import saved, tails
from octavo.cache.layer_groups import Tier, checked_windows, tiers_for
from octavo.cache.retrieval import Retrieval, checked_importance, prior_from
from octavo.cache.sparse import Sparse, checked_sparse
from octavo.cache.step import ReusableStep, Sequence, Step, batch_of
from octavo.cpu.kv import transfer
from octavo.cpu.kv.batches import MAX_TOKENS, Member, PackedBatch
from octavo.cpu.kv.pages import MAX_HEAD_DIM, SHEET_TOKENS, PageFormat, StoreShape, fits_sheets
from octavo.cpu.kv.store import HostStore
from octavo.cpu.runtime.lock import LOCK
from octavo.devices import CPU, INTERPRETER, named_device
from octavo.errors import UnknownSequence
from octavo.execution.dispatch import Backlog, submit, submit_to_device
from octavo.formats import CACHED, named_format
from octavo.interrupts import deferred
from octavo.tracing import handle_for, methods_untraced, traced_as_op

_sequence_numbers = itertools.count()  # shared by all caches and never reused, so a wrong one is always noticed


def page_format(dtype: Any, name: str = "dtype") -> PageFormat:
    keys, values = dtype if isinstance(dtype, tuple | list) and len(dtype) == 2 else (dtype, dtype)
    return PageFormat(named_format(keys, name, CACHED), named_format(values, name, CACHED))


@methods_untraced
class KVCache:
    """Keys and values for many sequences, in pages. On the CPU those are committed as they are used.

    `capacity` is in tokens, shared by all sequences and rounded up to whole pages. `dtype` is "f32", "f16",
    "bf16", "int8" or "int4", or a (keys, values) pair of them. `page_size` is 16, 32 or a multiple of 64.
    With `values_in_keys`, as in MLA, a token's value is the first `value_dim` numbers of its key, stored once.
    `model_id` goes into saved sequences, and `load` refuses those of another.
    `window` is a number of tokens, or a list of them and None for each layer: such a layer gives up its older pages.
    It keeps enough for a sequence to be truncated to `rewind` tokens before its last step.
    """

    _tier_type = Tier
    exchanges: Any = None  # if it is sharded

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
        self.values_in_keys, formats = bool(values_in_keys), page_format(dtype)
        if values_in_keys and (
            self.value_dim > self.head_dim or formats.keys is not formats.values or formats.quantised
        ):
            raise ValueError("values_in_keys needs one float dtype, and a value_dim that is at most head_dim")
        self.formats, self.place = formats, named_device(device)  # whose kernels serve it
        self.windows = checked_windows(window, self.layers)
        if self.windows:
            self.require_cpu("a cache with a window")
        self.store = self._allocate(shape)
        self.capacity = self.store.shape.pages * self.page_size
        self.backlog, self.retrieval = Backlog(), Retrieval(self.store)
        self.rewind = whole_number(rewind, "rewind", 0)
        self._tiers = tiers_for(self.windows, self.rewind, self.store, self._tier_type)
        self._widest, self._tier_numbers = self._tiers[0], {tier.window: tier.number for tier in self._tiers}
        self._sequences: dict[int, Sequence] = {}
        self.handle = handle_for(self)
        self.identity = object()  # for steps to name their cache by, without keeping its memory alive

    def __reduce__(self) -> NoReturn:
        raise TypeError("a KVCache cannot be copied or pickled, as its kernels hold its addresses; use fork or read")

    @property
    def device(self) -> str:
        return CPU if self.place == INTERPRETER else self.place

    @property
    def free_pages(self) -> int:
        """How many no sequence holds."""
        return self._widest.allocator.free

    @property
    def page_nbytes(self) -> int:
        return sum(tier.page_nbytes for tier in self._tiers)

    @property
    def nbytes(self) -> int:
        """The bytes of the pages in use, over all layers."""
        in_tails = sum(tail.nbytes for each in list(self._sequences.values()) for tail in each.tails.values())
        return sum(tier.pages_in_use * tier.page_nbytes for tier in self._tiers) + in_tails

    @property
    def index_nbytes(self) -> int:
        """The bytes that sparse decode takes for its summaries of the pages in use, once it has met them all."""
        return self._widest.pages_in_use * self.retrieval.page_bytes

    def new_sequence(self) -> int:
        """The number of a new, empty sequence."""
        with LOCK:
            sequence = self._blank()
            self._sequences[sequence.number] = sequence
            return sequence.number

    def length(self, sequence: int) -> int:
        """Its tokens, counting those that are only reserved."""
        return self._find(sequence).length

    def can_extend(self, sequences: Iterable[int], counts: Iterable[int]) -> bool:
        """Whether `extend` would find room."""
        return self.pages_needed(sequences, counts) <= self.free_pages

    def pages_needed(self, sequences: Iterable[int], counts: Iterable[int]) -> int:
        """How many pages must be free for `extend`."""
        with LOCK:
            return self._widest.pages_needed(*self._growth(sequences, counts))

    def unshared_pages(self, sequence: int) -> int:
        """How many of its last pages no other sequence has."""
        with LOCK:
            owners = map(self._widest.allocator.owners, reversed(self.page_numbers(sequence)))
            return len(list(itertools.takewhile(lambda count: count == 1, owners)))

    def page_numbers(self, sequence: int) -> list[int]:
        """Of the pages that it holds, in the layers that hold the most."""
        return self._widest.held(self._find(sequence))

    def shortest(self, sequence: int) -> int:
        """The least length, other than 0, that it can be truncated to. Windows raise it as they give up pages."""
        source = self._find(sequence)
        return max(tier.shortest(source) for tier in self._tiers)

    def new_step(self, max_tokens: int, max_sequences: int) -> Step:
        """An empty step for `extend` to refill in place, so that a graph can follow it."""
        limits = {"max_tokens": max_tokens, "max_sequences": max_sequences}
        tokens, sequences = (whole_number(n, name, 1, MAX_TOKENS) for name, n in limits.items())
        mirror = self._mirror(tokens, sequences, sequences * self.store.shape.pages)  # forks may all share every page
        step = ReusableStep(self.identity, len(self._describe([], [])), tokens, sequences, mirror)
        step.reflect([])
        return step

    def extend(self, sequences: Iterable[int], counts: Iterable[int], *, out: Step | None = None) -> Step:
        """Reserve room for `counts` more tokens in each sequence, or raise `CacheFull` and change nothing."""
        if out is not None and not (isinstance(out, ReusableStep) and out.owner is self.identity):
            raise ValueError("out must be a step from this cache's new_step")
        if self.backlog.follows_steps or self.windows:
            self.backlog.wait()
        with LOCK, deferred:
            members, growth = self._growth(sequences, counts)
            if out:
                out.check_room(growth)
            self._widest.check_room(members, growth)
            # Whatever a GPU may have no memory for comes first, so that a failure changes nothing.
            lengths = [member.length + count for member, count in zip(members, growth, strict=True)]
            pages = sum(map(self._widest.pages_for, lengths))
            mirror = None if out else self._mirror(sum(growth), len(members), pages)
            self.retrieval.prepare(member.choices for member in members)
            if self.formats.quantised:
                tails.extend(self.store, members, lengths)
            for tier in self._tiers:
                tier.grow(members, growth)
            for sequence, length in zip(members, lengths, strict=True):
                sequence.expire_step("extended")
                sequence.new_tokens, sequence.length = length - sequence.length, length
            described = self._describe(members, growth)
            if out:
                out.refill(members, described)
            step = out or Step(self.identity, list(map(PackedBatch, described)), mirror)
            step.reflect(members)
            for sequence in members:
                sequence.batches = step.batches
            return step

    @traced_as_op(writes=("self",))
    def write(self, layer: int, k: Array, v: Array | None, step: Step) -> None:
        """Store the step's keys [tokens, kv_heads, head_dim] and values [tokens, kv_heads, value_dim].

        With `values_in_keys`, `v` is None or that slice of `k`.
        """
        keys, layer = as_operand(k, "k", self.place), self.check_layer(layer)
        in_keys = self.values_in_keys and v is None and keys.ndim
        values = keys[..., : self.value_dim] if in_keys else as_operand(v, "v", self.place)
        self.backlog.wait_if_eager()
        with LOCK:
            batch, rows = batch_of(step, self.identity, self.tier_of(layer), writing=True), step.rows_for(keys)
            check_shape(keys, "k", (rows, self.kv_heads, self.head_dim), "[tokens, kv_heads, head_dim]")
            check_shape(values, "v", (rows, self.kv_heads, self.value_dim), "[tokens, kv_heads, value_dim]")
            if self.values_in_keys and not same_elements(values, keys[..., : self.value_dim]):
                raise ValueError("v must be None or k[..., :value_dim], as this cache has values_in_keys")
            if self.place == CPU:
                launches = transfer.launches(self.store.pages, batch, layer, (keys, values), writing=True)
                submit("write", launches, (self.backlog,))
            else:
                launch = self.store.write(layer, keys, values, step.on_device())
                submit_to_device("write", launch, transfer.admission(batch, layer, rows, True), (self.backlog,))

    def read(self, layer: int, sequence: int) -> tuple[Array, Array]:
        """Copies of a sequence's keys and values, [length, kv_heads, dim]: NumPy arrays, or tensors on its GPU.

        A layer with a window gives only that many of the last tokens.
        """
        self.backlog.wait()
        with LOCK:
            layer, source = self.check_layer(layer), self._find(sequence)
            if source.written[layer] < source.length:
                raise source.member(0).unwritten(layer)
            table, window = source.tables[self.tier_of(layer)], self.window_of(layer) or source.length
            held = source.length - table.first * self.page_size
            k, v = self.store.read(layer, table.pages[table.first :], held, source.tail_at(source.length))
            return like(None, k[-window:] if window < held else k), like(None, v[-window:] if window < held else v)

    def fork(self, sequence: int) -> int:
        """A new sequence with the same tokens. They share pages until one of them adds to a shared page."""
        self.backlog.wait()
        with LOCK, deferred:
            parent = self._find_written(sequence)
            own = tails.forked(self.store, parent), parent.choices.forked()
            child = self._sequences[self.new_sequence()]
            child.tails, child.choices = own
            child.length, child.written[:], child.home = parent.length, parent.length, parent.home
            child.tables = [tier.forked(parent) for tier in self._tiers]
            parent.note_fork()
            return child.number

    def truncate(self, sequence: int, length: int) -> None:
        """Keep only the first `length` tokens."""
        self.backlog.wait()
        with LOCK, deferred:
            target = self._find(sequence)
            if 0 < whole_number(length, "length", 0, target.length) < (least := self.shortest(sequence)):
                raise ValueError(f"length must be 0 or at least {least:,}, as a window has given up the earlier pages")
            self._shrink(target, int(length), "truncated")

    def free(self, sequence: int) -> None:
        """Drop a sequence, and give up the pages that no other has."""
        self.backlog.wait()
        with LOCK, deferred:
            target = self._find(sequence)
            self._shrink(target, 0, "freed")
            del self._sequences[target.number]

    def save(self, sequence: int, path: str | os.PathLike) -> None:
        """Write a sequence to a safetensors file. If that fails, or the process is killed, an old file stays whole."""
        self.save_with(sequence, path, {}, {})

    def load(self, path: str | os.PathLike) -> int:
        """A new sequence from a file that a cache of the same model, shape and dtype saved."""
        with self.opened(path) as file:
            return self.restore(file)

    def save_with(self, sequence: int, path: str | os.PathLike, extras: saved.Extras, notes: saved.Notes) -> None:
        """`save`, for a caller that adds tensors and texts to the file."""
        self.backlog.wait()
        with LOCK:
            saved.save(path, self._tokens_of(self._find_written(sequence)), self.model_id, extras, notes)

    def opened(self, path: str | os.PathLike) -> AbstractContextManager[saved.SavedFile]:
        return saved.opened(path, self.store, self.model_id, self.windows)

    def restore(self, file: saved.SavedFile) -> int:
        """`load`, for a caller that reads more from the file."""
        self.backlog.wait()
        with LOCK, deferred:
            sequence = self._before_first_saved(file)
            self._widest.check_room([sequence], [file.length - sequence.length])
            if self.formats.quantised:
                tails.extend(self.store, [sequence], [file.length])
            for tier, table in zip(self._tiers, sequence.tables, strict=True):
                tier.add_pages(sequence, table.first, tier.pages_for(file.length))
            sequence.length, self._sequences[sequence.number] = file.length, sequence
            try:
                file.restore(self._tokens_of(sequence))
            except BaseException:
                self.free(sequence.number)
                raise
            sequence.written[:] = file.length
            return sequence.number

    def pages_to_restore(self, file: saved.SavedFile) -> int:
        sequence = self._before_first_saved(file)
        return self._widest.pages_needed([sequence], [file.length - sequence.length])

    def chosen_pages(self, layer: int, sequence: int) -> np.ndarray:
        """The pages, counted from the sequence's start, that its last sparse call in this layer attended to.

        Int32 [1, kv_heads or q_heads, pages], by that call's scope. Without such a call, one row of all its pages.
        """
        self.backlog.wait()
        with LOCK:
            layer, source = self.check_layer(layer), self._find(sequence)
            chosen = source.choices.attended(layer, self.page_size)
            every = np.arange(self._widest.pages_for(source.length), dtype=np.int32)
            return every[None] if chosen is None else chosen

    def set_importance(self, layer: int, sequence: int, importance: Array, sparse: Sparse) -> None:
        """Give the dynamic anchors and the shortlist of `sparse` each leading token's importance, [q_heads, tokens]."""
        self.check_sparse(sparse)
        self.require_whole("set_importance")
        if self.window_of(self.check_layer(layer)):
            raise ValueError(f"layer {layer} has a window, so it is never sparse and takes no importance")
        weights = checked_importance(importance, self.kv_heads, self.length(sequence))
        prior = prior_from(weights, lambda: self.read(layer, sequence)[0], self.store.shape, sparse)
        self.backlog.wait()
        with LOCK:
            self._find(sequence).choices.set_prior(int(layer), prior)

    def check_sparse(self, sparse: Sparse) -> Sparse:
        self.require_cpu("sparse decode")
        if checked_sparse(sparse).needs_importance:
            self.require_whole("sparse decode with dynamic anchors or a shortlist")
        return sparse

    def require_cpu(self, feature: str) -> None:
        if self.place != CPU:
            raise ValueError(f"{feature} runs only on the CPU, but the cache is on {self.place}")

    def require_whole(self, feature: str) -> None:
        if self.exchanges:
            raise ValueError(f"{feature} needs all of a sequence's pages, so it does not run on a sharded cache")

    def check_layer(self, layer: int) -> int:
        return whole_number(layer, "layer", 0, self.layers - 1)

    def window_of(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def tier_of(self, layer: int) -> int:
        return self._tier_numbers[self.windows[layer]] if self.windows else 0

    def attended_batch(self, step: Step, layer: int) -> PackedBatch:
        return batch_of(step, self.identity, self.tier_of(layer) - len(self._tiers))  # the last of the step's

    def _allocate(self, shape: StoreShape) -> Any:
        """A `HostStore` on the CPU, and a `DeviceStore` on a GPU."""
        if self.place == CPU:
            return HostStore(shape, self.formats, self.values_in_keys)
        from octavo.gpu.store import DeviceStore

        return DeviceStore(shape, self.formats[:2], self.values_in_keys, self.place)

    def _blank(self) -> Sequence:
        return Sequence(next(_sequence_numbers), self.layers, len(self._tiers), self.store.tokens_per_group)

    def _before_first_saved(self, file: saved.SavedFile) -> Sequence:
        """A sequence without pages, whose length is that of the tokens that windows have left out of the file."""
        sequence = self._blank()
        for tier, table in zip(self._tiers, sequence.tables, strict=True):
            table.first = tier.first_column(file.length)
        sequence.length = sequence.tables[0].first * self.page_size
        return sequence

    def _describe(self, members: list[Sequence], growth: list[int]) -> list[list[Member]]:
        """The members of each of a step's batches."""
        pairs = list(zip(members, growth, strict=True))
        return [[each.member(count, tier.number) for each, count in pairs] for tier in self._tiers]

    def _mirror(self, tokens: int, sequences: int, pages: int) -> Any:
        return None if self.place == CPU else self.store.new_step(tokens, sequences, pages)

    def _find(self, sequence: int) -> Sequence:
        found = self._sequences.get(whole_number(sequence, "sequence", -1))
        if found is None:
            raise UnknownSequence(f"sequence {sequence} is not in this cache: it was freed, or belongs to another")
        return found

    def _find_written(self, sequence: int) -> Sequence:
        found = self._find(sequence)
        if found.written.min() < found.length:
            raise found.member(0).unwritten(int(found.written.argmin()))
        return found

    def _tokens_of(self, sequence: Sequence) -> saved.Tokens:
        tables = [sequence.tables[self.tier_of(layer)].pages for layer in range(self.layers)]
        return saved.Tokens(
            self.store, tables, sequence.length, lambda _: sequence.tail_at(sequence.length), self.windows
        )

    def _growth(self, sequences: Iterable[int], counts: Iterable[int]) -> tuple[list[Sequence], list[int]]:
        if not isinstance(sequences, Iterable) or not isinstance(counts, Iterable):
            raise TypeError("sequences and counts must be lists, as in extend([a, b], [512, 1])")
        members, growth = list(map(self._find, sequences)), [whole_number(count, "counts", 0) for count in counts]
        if len(members) != len(growth):
            raise ValueError(f"there are {len(members)} sequences but {len(growth)} counts")
        if len(set(members)) < len(members):
            raise ValueError("sequences names the same sequence twice")
        return members, growth

    def _shrink(self, sequence: Sequence, length: int, change: str) -> None:
        if self.formats.quantised:
            tails.truncate(self.store, sequence, length, self.tier_of)
        sequence.expire_step(change)
        if length < sequence.length:
            sequence.choices.truncate(length // self.page_size)
        for tier in self._tiers:
            tier.shrink(sequence, length)
        sequence.length = length
        np.minimum(sequence.written, length, out=sequence.written)
