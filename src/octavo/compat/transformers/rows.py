"""transformers' cache, for a decoder that runs as one step: a batch's rows, as sequences of one KVCache."""

import copy
import math
import os
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch

import octavo
from octavo.arrays import like
from octavo.cache.capacity import capacity_that_fits
from octavo.cache.kv_cache import page_format
from octavo.compat.transformers.cache import OctavoLayer
from octavo.cpu.runtime.lock import LOCK
from octavo.engine.runner import Runner
from octavo.engine.scheduler import STEP_TOKENS
from octavo.engine.sequence_refs import DeferredFrees, SequenceRef
from octavo.execution.dispatch import eagerly
from octavo.interrupts import deferred
from octavo.models.decoder import Decoder

_MOST_TOKENS = 1 << 24
_REWIND = 512  # tokens that can always be cropped, as assisted decoding does


class Shared:
    """The decoder, its cache and its graphs, which every copy of a patched model uses."""

    def __init__(
        self, decoder: Decoder, input_scale: float, dtype: Any, sparse: octavo.Sparse | None, capacity: int | None
    ) -> None:
        config = decoder.config
        self.input_scale = input_scale  # multiplies what the model's embedding module gives
        shape = config.layers, config.kv_heads, config.head_dim
        if capacity is None:
            # Capacity costs only address space, so it is more than the memory could hold.
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            wanted = min(2 * memory // math.prod(shape), _MOST_TOKENS)
            capacity = capacity_that_fits(wanted, math.prod(shape), page_format(dtype))
        cache = octavo.KVCache(*shape, capacity, dtype, window=config.windows, rewind=_REWIND)
        self.runner, self.deferred_frees = Runner(decoder, None, cache, sparse), DeferredFrees(cache)

    def __deepcopy__(self, memo: dict) -> Self:
        return self


class _Chunk(NamedTuple):
    """Some of one row's new tokens."""

    row: int
    start: int
    stop: int


def _chunks(row: int, first: int, cached: int, tokens: int, last_chunk: int) -> list[_Chunk]:
    """Cut a row's new tokens from `first` on, so that each cut brings its length to a multiple of a step.

    No chunk but the row's only one has a single token, which would count as a decode.
    """
    if first >= tokens:
        return []
    first_cut = first + 2 + (-cached - 2) % STEP_TOKENS
    cuts = range(first_cut, tokens - last_chunk + 1, STEP_TOKENS)
    return [_Chunk(row, start, stop) for start, stop in pairwise([first, *cuts, tokens])]


def _steps(chunks: Iterable[_Chunk]) -> Iterator[list[_Chunk]]:
    """Gather chunks into steps, which have at most one of each row."""
    step: list[_Chunk] = []
    size = 0
    for chunk in chunks:
        if step and (step[-1].row == chunk.row or size + chunk.stop - chunk.start > STEP_TOKENS):
            yield step
            step, size = [], 0
        step.append(chunk)
        size += chunk.stop - chunk.start
    if step:
        yield step


class BatchRows:
    """The sequences of a batch's rows. A sequence leaves out its row's padding, which is on the left."""

    def __init__(self, shared: Shared, batch: int, dtype: torch.dtype) -> None:
        self.shared, self.cache, self._dtype = shared, shared.runner.cache, dtype
        with deferred:
            self.refs = [shared.deferred_frees.ref(self.cache.new_sequence()) for _ in range(batch)]
        self.length, self.padding = 0, np.zeros(batch, np.int64)

    def extend(self, embedded: np.ndarray, positions: np.ndarray, starts: list[int]) -> np.ndarray:
        """Run [batch, tokens, hidden] through the decoder. Each row's tokens before its start are padding."""
        tokens = embedded.shape[1]
        lengths = [self.cache.length(ref.sequence) for ref in self.refs]
        if lengths != (self.length - self.padding).tolist():
            raise ValueError("an earlier call with this cache was interrupted, so it cannot be used")
        # Beams and samples start as copies of one row, which is read once. `sources` has each row's original.
        originals: dict[Any, int] = {}
        sources = []
        for row, start in enumerate(starts):
            key = row if self.length else (start, embedded[row].tobytes(), positions[row].tobytes())
            sources.append(originals.setdefault(key, row))
        hidden = np.zeros(embedded.shape, np.float32)
        last_chunk = self.shared.runner.last_chunk
        by_row = (_chunks(row, starts[row], lengths[row], tokens, last_chunk) for row in originals.values())
        for step in _steps(chain.from_iterable(by_row)):
            self._run(step, embedded, positions, hidden)
        for row, source in enumerate(sources):
            if source != row:
                self.refs[row] = self.fork(source)
                hidden[row] = hidden[source]
        self.length += tokens
        self.padding = self.padding + np.minimum(starts, tokens)
        return hidden

    @eagerly()
    def _run(self, step: list[_Chunk], embedded: np.ndarray, positions: np.ndarray, hidden: np.ndarray) -> None:
        runner, tokens = self.shared.runner, embedded.shape[1]
        sequences = [self.refs[chunk.row].sequence for chunk in step]
        counts = [chunk.stop - chunk.start for chunk in step]
        is_prompt = tokens > 1
        ending = [index for index, chunk in enumerate(step) if is_prompt and chunk.stop == tokens]
        flat = [chunk.row * tokens + token for chunk in step for token in range(chunk.start, chunk.stop)]
        where = np.divmod(flat, tokens)  # the rows and the columns of the step's tokens
        inputs = embedded[where].astype(np.float32)
        inputs *= self.shared.input_scale
        with LOCK:
            self.shared.deferred_frees.free()
            hidden[where] = runner.forward(sequences, counts, inputs, [*range(len(inputs))], positions[where], ending)

    def fork(self, row: int) -> SequenceRef:
        return self.shared.deferred_frees.ref_to_fork(self.refs[row].sequence)

    def select(self, rows: list[int]) -> None:
        """Keep these rows, in this order. Rows that are chosen twice share their pages."""
        first_places = {row: place for place, row in reversed(list(enumerate(rows)))}
        self.refs = [self.refs[row] if first_places[row] == place else self.fork(row) for place, row in enumerate(rows)]
        self.padding = self.padding[rows]

    def truncate(self, length: int) -> None:
        lengths = np.maximum(length - self.padding, 0).tolist()
        if any(0 < own < self.cache.shortest(ref.sequence) for ref, own in zip(self.refs, lengths, strict=True)):
            raise ValueError(f"the cache cannot be cropped to {length:,} tokens, as its sliding windows have moved on")
        for ref, own in zip(self.refs, lengths, strict=True):
            self.cache.truncate(ref.sequence, own)
        self.length, self.padding = length, np.minimum(self.padding, length)

    def stacked(self, layer: int, part: int) -> torch.Tensor:
        """[batch, heads, tokens, dim], with zeros for padding and for what has left a window."""
        result = torch.zeros(len(self.refs), self.length, self.cache.kv_heads, self.cache.head_dim, dtype=self._dtype)
        for row, ref in zip(result, self.refs, strict=True):
            tokens = self.cache.read(layer, ref.sequence)[part]
            row[self.length - len(tokens) :] = like(result, tokens)
        return result.transpose(1, 2)

    def __deepcopy__(self, memo: dict) -> Self:
        twin = copy.copy(self)
        twin.refs = list(map(self.fork, range(len(self.refs))))
        return twin


class RowsLayer(OctavoLayer):
    """One layer's view of `BatchRows`. transformers asks each layer to crop or reorder; the first does it for all."""

    def __init__(self, rows: BatchRows, number: int) -> None:
        self.rows, self.number = rows, number
        self.edits = 0  # how often it has been cropped or reordered, on which all the layers must agree

    @property
    def batch_size(self) -> int:
        return len(self.rows.refs)

    def get_seq_length(self) -> int:
        return self.rows.length

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("this cache was filled by a patched model, so only a patched model can add to it")

    lazy_initialization = update

    def reset(self) -> None:
        self._truncate(0)

    def _truncate(self, length: int) -> None:
        self.edits += 1
        if not self.number:
            self.rows.truncate(length)

    def _select(self, rows: list[int]) -> None:
        self.edits += 1
        if not self.number:
            self.rows.select(rows)

    def _stacked(self, part: int) -> torch.Tensor:
        return self.rows.stacked(self.number, part)


def check_layers_agree(layers: list[Any], count: int) -> None:
    """One layer alone cannot be replaced, removed, cropped or reordered, as the first acts for all of them."""
    if not any(isinstance(layer, RowsLayer) for layer in layers):
        return
    first = layers[0]
    agree = len(layers) == count and all(
        isinstance(layer, RowsLayer) and (layer.rows, layer.edits, layer.number) == (first.rows, first.edits, number)
        for number, layer in enumerate(layers)
    )
    if not agree:
        raise ValueError("some layers of this cache were changed and others not, but a patched model holds them as one")
