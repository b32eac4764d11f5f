"""transformers' cache, for a decoder that runs as one step: a batch's rows, as sequences of one KVCache."""

import copy
import math
import os
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch

import octavo
from octavo.arrays import like
from octavo.cache.capacity import capacity_that_fits
from octavo.cache.kv_cache import page_format
from octavo.compat.transformers.cache import OctavoLayer
from octavo.cpu.runtime.lock import LOCK
from octavo.engine.held import Abandoned, Held
from octavo.engine.runner import Runner
from octavo.engine.scheduler import STEP_TOKENS
from octavo.execution.dispatch import eagerly
from octavo.interrupts import deferred
from octavo.models.decoder import Decoder

_MOST_TOKENS = 1 << 24
_REWIND = 512  # tokens that can always be cropped, as assisted decoding does


class Shared:
    """What every copy of the model uses."""

    def __init__(self, decoder: Decoder, dtype: Any, sparse: octavo.Sparse | None, capacity: int | None) -> None:
        config = decoder.config
        shape = config.layers, config.kv_heads, config.head_dim
        if capacity is None:
            # Capacity costs only address space, so it is more than the memory could hold.
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            wanted = min(2 * memory // math.prod(shape), _MOST_TOKENS)
            capacity = capacity_that_fits(wanted, math.prod(shape), page_format(dtype))
        cache = octavo.KVCache(*shape, capacity, dtype, window=config.windows, rewind=_REWIND)
        self.runner, self.abandoned = Runner(decoder, None, cache, sparse), Abandoned(cache)

    def __deepcopy__(self, memo: dict) -> Self:
        return self


class _Piece(NamedTuple):
    row: int
    start: int
    stop: int


def _steps(rows: dict[int, tuple[int, int]], tokens: int, last_chunk: int) -> Iterator[list[_Piece]]:
    """`rows` has each one's first real token and its length so far. Cuts fall at the ends of pages."""
    step, size = list[_Piece](), 0
    for row, (first, length) in rows.items():
        # One token alone would count as a decode.
        cuts = range(first + 2 + (-length - 2) % STEP_TOKENS, tokens - last_chunk + 1, STEP_TOKENS)
        for start, stop in pairwise([first, *cuts, tokens] if first < tokens else []):
            if step and (step[-1].row == row or size + stop - start > STEP_TOKENS):
                yield step
                step, size = [], 0
            step.append(_Piece(row, start, stop))
            size += stop - start
    if step:
        yield step


class Rows:
    """A row's sequence leaves out its padding, which comes first."""

    def __init__(self, shared: Shared, batch: int, dtype: torch.dtype) -> None:
        self.shared, self.cache, self._dtype = shared, shared.runner.cache, dtype
        with deferred:
            self.held = [shared.abandoned.hold(self.cache.new_sequence()) for _ in range(batch)]
        self.length, self.padding = 0, np.zeros(batch, np.int64)

    def extend(self, embedded: np.ndarray, positions: np.ndarray, starts: list[int]) -> np.ndarray:
        """Run [batch, tokens, hidden] through the decoder, less each row's tokens before its start."""
        tokens, lengths = embedded.shape[1], [self.cache.length(held.sequence) for held in self.held]
        if lengths != (self.length - self.padding).tolist():
            raise ValueError("an earlier call with this cache was interrupted, so it cannot be used")
        # Beams and samples start as copies of one row, which is read once.
        originals, sources, hidden = dict[Any, int](), [], np.zeros(embedded.shape, np.float32)
        for row, start in enumerate(starts):
            key = row if self.length else (start, embedded[row].tobytes(), positions[row].tobytes())
            sources.append(originals.setdefault(key, row))
        distinct = {row: (starts[row], lengths[row]) for row in originals.values()}
        for step in _steps(distinct, tokens, self.shared.runner.last_chunk):
            self._run(step, embedded, positions, hidden)
        for row, source in enumerate(sources):
            if source != row:
                self.held[row], hidden[row] = self.fork(source), hidden[source]
        self.length, self.padding = self.length + tokens, self.padding + np.minimum(starts, tokens)
        return hidden

    @eagerly()
    def _run(self, step: list[_Piece], embedded: np.ndarray, positions: np.ndarray, hidden: np.ndarray) -> None:
        runner, tokens = self.shared.runner, embedded.shape[1]
        sequences, counts = [self.held[row].sequence for row, _, _ in step], [stop - start for _, start, stop in step]
        ending = [place for place, piece in enumerate(step) if piece.stop == tokens > 1]
        where = np.divmod([row * tokens + token for row, start, stop in step for token in range(start, stop)], tokens)
        config, inputs = runner.decoder.config, embedded[where].astype(np.float32)
        inputs *= 1 if config.architecture.is_gemma else config.embedding_scale  # Gemma's have scaled themselves
        with LOCK:
            self.shared.abandoned.free()
            hidden[where] = runner.forward(sequences, counts, inputs, [*range(len(inputs))], positions[where], ending)

    def fork(self, row: int) -> Held:
        return self.shared.abandoned.hold_fork(self.held[row].sequence)

    def select(self, rows: list[int]) -> None:
        """Rows that are chosen twice share their pages."""
        first_places = {row: place for place, row in reversed(list(enumerate(rows)))}
        self.held = [self.held[row] if first_places[row] == place else self.fork(row) for place, row in enumerate(rows)]
        self.padding = self.padding[rows]

    def truncate(self, length: int) -> None:
        lengths = np.maximum(length - self.padding, 0).tolist()
        if any(0 < own < self.cache.shortest(held.sequence) for held, own in zip(self.held, lengths, strict=True)):
            raise ValueError(f"the cache cannot be cropped to {length:,} tokens, as its sliding windows have moved on")
        for held, own in zip(self.held, lengths, strict=True):
            self.cache.truncate(held.sequence, own)
        self.length, self.padding = length, np.minimum(self.padding, length)

    def stacked(self, layer: int, part: int) -> torch.Tensor:
        """[batch, heads, tokens, dim], with zeros for padding and for what has left a window."""
        result = torch.zeros(len(self.held), self.length, self.cache.kv_heads, self.cache.head_dim, dtype=self._dtype)
        for row, held in zip(result, self.held, strict=True):
            tokens = self.cache.read(layer, held.sequence)[part]
            row[self.length - len(tokens) :] = like(result, tokens)
        return result.transpose(1, 2)

    def __deepcopy__(self, memo: dict) -> Self:
        twin = copy.copy(self)
        twin.held = list(map(self.fork, range(len(self.held))))
        return twin


class RowsLayer(OctavoLayer):
    """One layer's view of `Rows`. transformers asks each layer to crop or reorder, and the first does it for all."""

    def __init__(self, rows: Rows, number: int) -> None:
        self.rows, self.number = rows, number
        self.edits = 0  # how often it has been cropped or reordered, on which all the layers must agree

    @property
    def batch_size(self) -> int:
        return len(self.rows.held)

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
    states = [(layer.rows, layer.number, layer.edits) if isinstance(layer, RowsLayer) else None for layer in layers]
    first = states[0]
    if not first or states != [(first[0], number, first[2]) for number in range(count)]:
        raise ValueError("some layers of this cache were changed and others not, but a patched model holds them as one")
