"""KTransformers' `kvcache` namespace.

The cache owns the blocks, and the caller owns the block table. A method checks its arguments and returns a `Task`.
The table and the lengths are read, and their values checked, each time that the task runs.
"""

import os
from copy import copy
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from octavo.arguments import whole_number
from octavo.arrays import Array, check_target, same_elements
from octavo.cache import saved
from octavo.compat.addresses import array_at
from octavo.compat.ktransformers.page_pool import PagePool
from octavo.compat.ktransformers.retrieval import AnchorType, BlockCounts, RetrievalType, Retriever
from octavo.compat.ktransformers.tasks import Task
from octavo.compat.ktransformers.weights import format_of
from octavo.cpu.kv.pages import fits_sheets
from octavo.formats import F32, FLOATS, INT4, INT8, QUANTISED, QuantisedKV
from octavo.tracing import methods_untraced

Memory = int | Array  # an address, or an array

_STORED_AS = {"q4_0": INT4, "q8_0": INT8}  # Octavo's own KV formats stand in for ggml's
_KV_TYPES = (*FLOATS, *(element for element in QUANTISED if element.name in _STORED_AS))
_MOST_BLOCKS = 1 << 31
_FIRST_TOKENS = 64  # `attn_with_kvcache` always attends to these


class ggml_type(IntEnum):
    FP32 = 0
    FP16 = 1
    Q4_0 = 2
    Q8_0 = 8


@dataclass
class KVCacheConfig:
    layer_num: int
    kv_head_num: int
    q_head_num: int
    head_dim: int
    block_len: int
    anchor_num: int
    anchor_type: AnchorType
    kv_type: ggml_type
    retrieval_type: RetrievalType
    layer_step: int
    token_step: int
    layer_offset: int
    max_block_num: int
    max_batch_size: int
    max_thread_num: int


class _Tables(NamedTuple):
    """Views of the caller's memory."""

    table: np.ndarray  # [rows, max_block_num]
    lengths: np.ndarray  # [rows]

    def grown(self, tokens: int) -> "_Tables":
        """The same table, with a copy of the lengths as they are now, plus `tokens`."""
        return _Tables(self.table, self.lengths.astype(np.int64) + tokens)


class _AttentionArrays(NamedTuple):
    q: np.ndarray  # [rows, q_heads, dim]
    out: np.ndarray
    lse: np.ndarray  # [rows, q_heads]


def _tables(block_table: Memory, cache_seqlens: Memory, batch_size: int, max_block_num: int) -> _Tables:
    rows = whole_number(batch_size, "batch_size", 0)
    columns = whole_number(max_block_num, "max_block_num", 0)
    return _Tables(
        array_at(block_table, "block_table", np.int32, rows, columns),
        array_at(cache_seqlens, "cache_seqlens", np.int32, rows),
    )


def _block_counts(picked: int, first: int, local: int) -> BlockCounts | None:
    """None if `picked` is -1, which asks for dense attention. Any other count of -1 means 0."""
    if whole_number(picked, "the number of blocks to pick", -1) == -1:
        return None

    def checked(count: int) -> int:
        return min(max(whole_number(count, "a number of blocks", -1), 0), _MOST_BLOCKS)

    return BlockCounts(checked(picked), checked(first), checked(local))


@methods_untraced
class KVCache:
    def __init__(self, config: KVCacheConfig) -> None:
        layers = whole_number(config.layer_num, "layer_num", 1)
        blocks = whole_number(config.max_block_num, "max_block_num", 1)
        self._kv_heads = whole_number(config.kv_head_num, "kv_head_num", 1)
        self._dim = whole_number(config.head_dim, "head_dim", 1)
        self._block_len = whole_number(config.block_len, "block_len", 1)
        self._q_heads = whole_number(config.q_head_num, "q_head_num", 1)
        if self._q_heads % self._kv_heads:
            raise ValueError(f"q_head_num must be a multiple of kv_head_num, not {self._q_heads} to {self._kv_heads}")
        named = format_of(config.kv_type, "kv_type", _KV_TYPES)
        stored = _STORED_AS.get(named.name, named)
        if isinstance(stored, QuantisedKV) and not fits_sheets(self._block_len):
            raise ValueError(
                f"a quantised kv_type needs a block_len of 16, 32 or a multiple of 64, not {self._block_len}"
            )
        self._pool = PagePool(layers, blocks, self._kv_heads, self._dim, self._block_len, stored)
        self._retriever = Retriever(copy(config), self._pool)
        self._total_length = 0

    def get_cache_total_len(self) -> int:
        return self._total_length

    def update_cache_total_len(self, cache_total_len: int) -> None:
        self._total_length = whole_number(cache_total_len, "cache_total_len", 0)

    def update_kvcache_fp16(
        self,
        k_in: Memory,
        v_in: Memory,
        layer_id: int,
        block_table: Memory,
        batch_size: int,
        max_block_num: int,
        cache_seqlens: Memory,
        q_len: int,
    ) -> Task:
        """Append `q_len` tokens to each row. `cache_seqlens` does not include them, and is left as it is."""
        tables = _tables(block_table, cache_seqlens, batch_size, max_block_num)
        layer = self._pool.check_layer(layer_id)
        k, v = self._tokens(k_in, v_in, batch_size, whole_number(q_len, "q_len", 0))
        return Task(lambda: self._pool.append(layer, k, v, tables.table, tables.grown(q_len).lengths))

    def get_kvcache_fp16(
        self,
        k_in: Memory,
        v_in: Memory,
        layer_id: int,
        block_table: Memory,
        batch_size: int,
        max_block_num: int,
        cache_seqlens: Memory,
    ) -> Task:
        """Copy each row's cached tokens to the start of its part of `k_in` and `v_in`."""
        return self.get_and_update_kvcache_fp16(
            k_in, v_in, layer_id, block_table, batch_size, max_block_num, cache_seqlens, 0
        )

    def get_and_update_kvcache_fp16(
        self,
        k_in: Memory,
        v_in: Memory,
        layer_id: int,
        block_table: Memory,
        batch_size: int,
        max_block_num: int,
        cache_seqlens: Memory,
        q_len: int,
    ) -> Task:
        """Like `get_kvcache_fp16`, and then append the `q_len` tokens that follow those in `k_in` and `v_in`."""
        tables = _tables(block_table, cache_seqlens, batch_size, max_block_num)
        layer = self._pool.check_layer(layer_id)
        k, v = self._tokens(k_in, v_in, batch_size, max_block_num * self._block_len)
        new = whole_number(q_len, "q_len", 0)
        check_target(k, "k_in", tables)
        check_target(v, "v_in", (k, *tables))

        def run() -> None:
            table, lengths = tables.grown(0)
            self._pool.check(table, lengths)
            self._pool.check(table, lengths + new)
            for row, old in enumerate(lengths):
                own_table = table[row : row + 1]
                self._pool.read(layer, k[row, :old], v[row, :old], own_table, [old])
                self._pool.append(layer, k[row, old : old + new], v[row, old : old + new], own_table, [old + new])

        return Task(run)

    def clear_kvcache_all_layers(
        self, block_table: Memory, cache_seqlens: Memory, batch_size: int, max_block_num: int
    ) -> Task:
        tables = _tables(block_table, cache_seqlens, batch_size, max_block_num)
        return Task(lambda: self._pool.clear(self._blocks(tables)))

    def update_importance(
        self,
        importance: Memory,
        layer_id: int,
        block_table: Memory,
        batch_size: int,
        max_block_num: int,
        offset: Memory,
        width: int,
    ) -> Task:
        """Add `importance` to that of the blocks that each row's first `offset + width` tokens reach."""
        tables = _tables(block_table, offset, batch_size, max_block_num)
        layer = self._pool.check_layer(layer_id)
        width = whole_number(width, "width", 0, 1 << 40)
        shape = batch_size, max_block_num, self._block_len, self._q_heads
        given = array_at(importance, "importance", np.float16, *shape)

        def run() -> None:
            table, reached = self._reached(tables, width)
            np.add.at(self._retriever.importance[layer], table[reached], np.float32(given[reached]))

        return Task(run)

    def clear_importance_all_layers(
        self, block_table: Memory, cache_seqlens: Memory, batch_size: int, max_block_num: int
    ) -> Task:
        tables = _tables(block_table, cache_seqlens, batch_size, max_block_num)
        return Task(lambda: self._set_importance(self._blocks(tables), None))

    def calc_anchor_all_layers(
        self, block_table: Memory, cache_seqlens: Memory, batch_size: int, max_block_num: int
    ) -> Task:
        tables = _tables(block_table, cache_seqlens, batch_size, max_block_num)
        return Task(lambda: self._retriever.make_anchors(self._blocks(tables)))

    def dump_kvcache(self, block_table: Memory, cache_total_len: int, tensor_file_path: str | os.PathLike) -> Task:
        """Save one sequence, and its importance if there is any, in Octavo's format."""
        length = whole_number(cache_total_len, "cache_total_len", 0)
        path = os.fspath(tensor_file_path)
        table = array_at(block_table, "block_table", np.int32, 1, -(-length // self._block_len))

        def run() -> None:
            snapshot = table.copy()  # which cannot change once it is checked
            self._pool.check(snapshot, [length])
            row = snapshot[0]
            extras = {"importance": self._retriever.importance[:, row]} if self._retriever.has_importance else {}
            self._pool.save(path, row, length, extras)

        return Task(run)

    def load_kvcache(self, tensor_file_path: str | os.PathLike) -> Task:
        """Load a saved sequence into blocks 0 onward, and set the cache's total length."""
        path = os.fspath(tensor_file_path)

        def run() -> None:
            with saved.opened(path, self._pool.store, "") as file:
                blocks = np.arange(-(-file.length // self._block_len))
                layers = self._pool.store.shape.layers
                importance = file.extra("importance", F32.dtype, (layers, len(blocks), self._block_len, self._q_heads))
                self._pool.restore(file)
            self._set_importance(blocks, importance)
            self._retriever.make_anchors(blocks)
            self._total_length = file.length

        return Task(run)

    def attn(
        self,
        q_in: Memory,
        output: Memory,
        attn_lse: Memory,
        layer_idx: int,
        generate_token_idx: int,
        q_len: int,
        batch_size: int,
        max_block_num: int,
        block_table: Memory,
        cache_seqlens: Memory,
        pick_block_num: int,
        init_block_num: int,
        local_block_num: int,
    ) -> Task:
        """Attend each query to its own row of the table. A `pick_block_num` of -1 makes the call dense."""
        rows = whole_number(batch_size, "batch_size", 0) * whole_number(q_len, "q_len", 0)
        tables = _tables(block_table, cache_seqlens, rows, max_block_num)
        layer = self._pool.check_layer(layer_idx)
        arrays = self._attention_arrays(q_in, output, attn_lse, tables)
        counts = _block_counts(pick_block_num, init_block_num, local_block_num)
        token = whole_number(generate_token_idx, "generate_token_idx", -_MOST_BLOCKS)
        return Task(lambda: self._run_attention(layer, token, counts, tables, arrays))

    def attn_with_kvcache(
        self,
        q_in: Memory,
        k_in: Memory,
        v_in: Memory,
        output: Memory,
        attn_lse: Memory,
        layer_idx: int,
        generate_token_idx: int,
        q_len: int,
        batch_size: int,
        max_block_num: int,
        block_table: Memory,
        cache_seqlens: Memory,
        topk: int,
        local: int,
    ) -> Task:
        """Append one token to each row, add 1 to the caller's lengths, and attend."""
        tables = _tables(block_table, cache_seqlens, batch_size, max_block_num)
        layer = self._pool.check_layer(layer_idx)
        k, v = self._tokens(k_in, v_in, batch_size, whole_number(q_len, "q_len", 1, 1))
        arrays = self._attention_arrays(q_in, output, attn_lse, tables)
        check_target(tables.lengths, "cache_seqlens", [tables.table])
        token = whole_number(generate_token_idx, "generate_token_idx", -_MOST_BLOCKS)
        counts = _block_counts(topk, max(1, _FIRST_TOKENS // self._block_len), local)

        def run() -> None:
            grown = tables.grown(1)
            self._retrieves(grown, counts)  # so that a bad config raises before anything is written
            self._pool.append(layer, k, v, grown.table, grown.lengths)
            tables.lengths[:] = grown.lengths
            self._run_attention(layer, token, counts, grown, arrays)

        return Task(run)

    def _tokens(self, k_in: Memory, v_in: Memory, batch_size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        shape = batch_size, count, self._kv_heads, self._dim
        return array_at(k_in, "k_in", np.float16, *shape), array_at(v_in, "v_in", np.float16, *shape)

    def _attention_arrays(self, q_in: Memory, output: Memory, attn_lse: Memory, tables: _Tables) -> _AttentionArrays:
        shape = len(tables.lengths), self._q_heads, self._dim
        q = array_at(q_in, "q_in", np.float16, *shape)
        out = array_at(output, "output", np.float16, *shape)
        check_target(out, "output", tables if same_elements(q, out) else (q, *tables))
        lse = array_at(attn_lse, "attn_lse", np.float32, *shape[:2])
        check_target(lse, "attn_lse", (q, out, *tables))
        return _AttentionArrays(q, out, lse)

    def _reached(self, tables: _Tables, more: int) -> tuple[np.ndarray, np.ndarray]:
        """A checked copy of the table, and a mask of its blocks up to the one that `more` further tokens reach."""
        table = tables.table.copy()
        lengths = tables.lengths.astype(np.int64)
        self._pool.check(table, lengths)
        counts = np.minimum((lengths + more) // self._block_len + 1, table.shape[1])
        self._pool.check(table, counts * self._block_len)
        return table, np.arange(table.shape[1]) < counts[:, None]

    def _blocks(self, tables: _Tables) -> np.ndarray:
        """The distinct blocks that the rows use, including the one that each row's next token would go in."""
        table, reached = self._reached(tables, 0)
        return np.unique(table[reached])

    def _set_importance(self, blocks: np.ndarray, importance: np.ndarray | None) -> None:
        """Overwrite the blocks' importance in every layer. None clears it."""
        if importance is not None or self._retriever.has_importance:
            self._retriever.importance[:, blocks] = 0 if importance is None else importance

    def _retrieves(self, tables: _Tables, counts: BlockCounts | None) -> bool:
        """Whether the call would leave any block out. If so, this raises unless the config allows retrieval."""
        if counts is None or tables.lengths.max(initial=0) // self._block_len <= sum(counts):
            return False
        return self._retriever.index is not None  # making the index checks the config

    def _run_attention(
        self, layer: int, token: int, counts: BlockCounts | None, tables: _Tables, arrays: _AttentionArrays
    ) -> None:
        if counts and self._retrieves(tables, counts):
            table, lengths = tables.table.copy(), tables.lengths.copy()  # which cannot change once they are checked
            self._pool.check(table, lengths)
            arrays.lse[:] = self._retriever.sparse_attention(layer, token, counts, arrays.q, table, lengths, arrays.out)
        else:
            arrays.lse[:] = self._pool.attention(layer, arrays.q, tables.table, tables.lengths, arrays.out)
            self._retriever.forget(layer, len(arrays.q))
