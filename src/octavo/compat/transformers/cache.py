"""A layer of transformers' cache, held in a KVCache."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

import octavo
from octavo.arrays import like
from octavo.compat.transformers.stand_ins import CacheCopy
from octavo.tracing import untraced

_SPARE_TOKENS = 256  # of each sequence, beyond twice its length


class Written(NamedTuple):
    """What the attention function gets in place of the keys, and of the values."""

    cache: octavo.KVCache
    step: octavo.Step
    sparse: octavo.Sparse | None


@dataclass
class Paging:
    """A hook that puts pages under each empty `DynamicCache` that the model is given. Other caches keep tensors."""

    dtype: Any
    sparse: octavo.Sparse | None = None
    enabled: bool = True

    def __call__(self, model: Any, arguments: tuple, keywords: dict) -> None:
        for cache in *arguments, *keywords.values():
            if self.enabled and type(cache) is DynamicCache and not cache.offloading and not cache.get_seq_length():
                plain = DynamicLayer, DynamicSlidingWindowLayer
                cache.layers = [self.layer() if type(layer) in plain else layer for layer in cache.layers]
                cache.layer_class_to_replicate = cache.layer_class_to_replicate and self.layer

    def layer(self) -> "PagedLayer":
        return PagedLayer(self)


class OctavoLayer(CacheLayerMixin):
    """The methods that transformers calls on a cache's layer. Subclasses give the three private ones at the end."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    @property
    def is_initialized(self) -> bool:
        return self.batch_size > 0

    @property
    def keys(self) -> torch.Tensor | None:
        return CacheCopy.of(self._stacked(0)) if self.is_initialized else None

    @property
    def values(self) -> torch.Tensor | None:
        return CacheCopy.of(self._stacked(1)) if self.is_initialized else None

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {tokens_to_remove}")
        self._truncate(max(self.get_seq_length() + int(tokens_to_remove), 0))

    def batch_select_indices(self, indices: torch.Tensor | Sequence[int]) -> None:
        if self.is_initialized:
            self._select(torch.arange(self.batch_size, device="cpu")[torch.as_tensor(indices).cpu()].tolist())

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices([row for row in range(self.batch_size) for _ in range(repeats)])

    def _truncate(self, length: int) -> None:
        raise NotImplementedError

    def _select(self, rows: list[int]) -> None:
        raise NotImplementedError

    def _stacked(self, part: int) -> torch.Tensor:
        """The keys or the values: [batch, heads, tokens, dim]."""
        raise NotImplementedError


class PagedLayer(OctavoLayer):
    """Each row of the batch is a sequence, padding included, so that every row has the same length."""

    def __init__(self, paging: Paging) -> None:
        self._paging = paging
        self._rows: list[int] = []  # their sequences
        self._length = 0
        self._cache: Any = None

    @property
    def batch_size(self) -> int:
        return len(self._rows)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        batch, heads, tokens, dim = key_states.shape
        self._settings: dict[str, Any] = {"kv_heads": heads, "head_dim": dim, "value_dim": value_states.shape[-1]}
        self._settings |= {"dtype": self._paging.dtype or key_states.dtype, "device": key_states.device}
        self._cache, self._rows = self._new_cache(batch, tokens)

    @untraced
    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        """Append [batch, heads, tokens, dim]."""
        if not self._rows:
            self.lazy_initialization(key_states, value_states)
        counts = [key_states.shape[2]] * len(key_states)
        if not self._cache.can_extend(self._rows, counts):
            self._move(self._length + counts[0])
        step = self._cache.extend(self._rows, counts)
        self._cache.write(0, *(x.transpose(1, 2).flatten(0, 1) for x in (key_states, value_states)), step)
        self._length += counts[0]
        return (Written(self._cache, step, self._paging.sparse),) * 2

    def get_seq_length(self) -> int:
        return self._length

    def reset(self) -> None:
        self._cache, self._rows, self._length = None, [], 0

    def _truncate(self, length: int) -> None:
        self._length = length
        for row in self._rows:
            self._cache.truncate(row, length)

    def _select(self, rows: list[int]) -> None:
        """Rows that are chosen twice share their pages."""
        old = self._rows
        self._rows = [self._cache.fork(old[row]) for row in rows]
        for row in old:
            self._cache.free(row)

    def __deepcopy__(self, memo: dict) -> Self:
        twin = copy.copy(self)
        if self._rows:
            twin._move(self._length)
        return twin

    def _new_cache(self, batch: int, tokens: int) -> tuple[octavo.KVCache, list[int]]:
        cache = octavo.KVCache(1, capacity=batch * (2 * tokens + _SPARE_TOKENS), **self._settings)
        return cache, [cache.new_sequence() for _ in range(batch)]

    def _move(self, tokens: int) -> None:
        """Copy the rows to a cache with room to spare.

        It grows by doubling, as nothing says how long generation will last and a GPU commits all of a cache's memory.
        """
        cache, rows = self._new_cache(len(self._rows), tokens)
        for old, new in zip(self._rows, rows, strict=True):
            k, v = self._cache.read(0, old)
            cache.write(0, k, v, cache.extend([new], [self._length]))
        self._cache, self._rows = cache, rows

    def _stacked(self, part: int) -> torch.Tensor:
        rows = [self._cache.read(0, row)[part] for row in self._rows]
        tensors = [row if torch.is_tensor(row) else like(torch.empty(0), row) for row in rows]
        return torch.stack(tensors).transpose(1, 2)
