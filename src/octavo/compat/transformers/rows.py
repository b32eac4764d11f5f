"""transformers' cache, for a decoder that runs as one step: a batch's rows, as sequences of one KVCache."""

import copy
from typing import Any, NoReturn, Self

import numpy as np
import torch

import octavo
from octavo.arrays import like
from octavo.compat.transformers.cache import OctavoLayer
from octavo.engine.prefix import Held


class Rows:
    """A row's sequence leaves out its padding, which comes first. `abandoned` gets those that are dropped."""

    def __init__(self, cache: octavo.KVCache, abandoned: list[int], batch: int, dtype: torch.dtype) -> None:
        self.cache, self._abandoned, self._dtype = cache, abandoned, dtype
        self.held = [Held(cache.new_sequence(), abandoned) for _ in range(batch)]
        self.length, self.padding = 0, np.zeros(batch, np.int64)

    def fork(self, row: int) -> Held:
        return Held(self.cache.fork(self.held[row].sequence), self._abandoned)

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
        self.rows, self._number = rows, number

    @property
    def batch_size(self) -> int:
        return len(self.rows.held)

    def get_seq_length(self) -> int:
        return self.rows.length

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("this cache was filled by a patched model, so only a patched model can add to it")

    lazy_initialization = update

    def reset(self) -> None:
        self.rows.truncate(0)

    def _truncate(self, length: int) -> None:
        if not self._number:
            self.rows.truncate(length)

    def _select(self, rows: list[int]) -> None:
        if not self._number:
            self.rows.select(rows)

    def _stacked(self, part: int) -> torch.Tensor:
        return self.rows.stacked(self._number, part)
