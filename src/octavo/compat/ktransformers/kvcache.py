"""KTransformers' `kvcache` namespace. The cache owns the blocks, and the caller the table."""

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
from octavo.compat.ktransformers.retrieval import AnchorType, RetrievalType, Retriever
from octavo.compat.ktransformers.tasks import Task
from octavo.compat.ktransformers.weights import format_of
from octavo.cpu.kv.pages import fits_sheets
from octavo.formats import F32, FLOATS, INT4, INT8, QUANTISED, QuantisedKV
from octavo.ops.attending import Options
from octavo.ops.page_pool import PagePool
from octavo.tracing import methods_untraced

Memory = int | Array

_CODES = {"q4_0": INT4, "q8_0": INT8}
_KV_TYPES = (*FLOATS, *(element for element in QUANTISED if element.name in _CODES))
_MOST_BLOCKS = 1 << 31


class ggml_type(IntEnum):
    FP32, FP16, Q4_0, Q8_0 = 0, 1, 2, 8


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
    table: np.ndarray
    lengths: np.ndarray

    def grown(self, tokens: int) -> "_Tables":
        """With a copy of the lengths as they are now, plus `tokens`."""
        return _Tables(self.table, self.lengths.astype(np.int64) + tokens)


def _tables(block_table: Memory, cache_seqlens: Memory, batch_size: int, max_block_num: int) -> _Tables:
    rows, columns = whole_number(batch_size, "batch_size", 0), whole_number(max_block_num, "max_block_num", 0)
    return _Tables(
        array_at(block_table, "block_table", np.int32, rows, columns),
        array_at(cache_seqlens, "cache_seqlens", np.int32, rows),
    )


def _counts(picked: int, first: int, local: int) -> tuple[int, ...]:
    """Of blocks; or nothing, for a dense call."""
    if whole_number(picked, "the number of blocks to pick", -1) == -1:
        return ()
    return tuple(min(max(whole_number(n, "a number of blocks", -1), 0), _MOST_BLOCKS) for n in (picked, first, local))


@methods_untraced
class KVCache:
    def __init__(self, config: KVCacheConfig) -> None:
        names = "layer_num", "max_block_num", "kv_head_num", "head_dim", "block_len", "q_head_num"
        sizes = [whole_number(getattr(config, name), name, 1) for name in names]
        layers, blocks, self._kv_heads, self._dim, self._block_len, self._q_heads = sizes
        if self._q_heads % self._kv_heads:
            raise ValueError(f"q_head_num must be a multiple of kv_head_num, not {self._q_heads} to {self._kv_heads}")
        named = format_of(config.kv_type, "kv_type", _KV_TYPES)
        if isinstance(stored := _CODES.get(named.name, named), QuantisedKV) and not fits_sheets(self._block_len):
            raise ValueError(
                f"a quantised kv_type needs a block_len of 16, 32 or a multiple of 64, not {self._block_len}"
            )
        self._pool = PagePool(layers, blocks, self._kv_heads, self._dim, self._block_len, stored)
        self._retriever, self._total_length = Retriever(copy(config), self._pool), 0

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
        tables, layer = _tables(block_table, cache_seqlens, batch_size, max_block_num), self._pool.check_layer(layer_id)
        k, v = self._tokens(k_in, v_in, batch_size, whole_number(q_len, "q_len", 0))
        return Task(lambda: self._pool.append(layer, k, v, *tables.grown(q_len)))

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
        tables, layer = _tables(block_table, cache_seqlens, batch_size, max_block_num), self._pool.check_layer(layer_id)
        k, v = self._tokens(k_in, v_in, batch_size, max_block_num * self._block_len)
        new = whole_number(q_len, "q_len", 0)
        check_target(k, "k_in", tables)
        check_target(v, "v_in", (k, *tables))

        def run() -> None:
            table, lengths = tables.grown(0)
            for grown in lengths, lengths + new:
                self._pool.check(table, grown)
            for row, old in enumerate(lengths):
                self._pool.read(layer, k[row, :old], v[row, :old], table[row : row + 1], [old])
                self._pool.append(
                    layer, k[row, old : old + new], v[row, old : old + new], table[row : row + 1], [old + new]
                )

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
        tables, layer = _tables(block_table, offset, batch_size, max_block_num), self._pool.check_layer(layer_id)
        shape, width = (
            (batch_size, max_block_num, self._block_len, self._q_heads),
            whole_number(width, "width", 0, 1 << 40),
        )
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
        length, path = whole_number(cache_total_len, "cache_total_len", 0), os.fspath(tensor_file_path)
        table = array_at(block_table, "block_table", np.int32, 1, -(-length // self._block_len))

        def run() -> None:
            self._pool.check(own := table.copy(), [length])
            extras = {"importance": self._retriever.importance[:, own[0]]} if self._retriever.has_importance else {}
            self._pool.save(path, own[0], length, extras)

        return Task(run)

    def load_kvcache(self, tensor_file_path: str | os.PathLike) -> Task:
        """Into blocks 0 onward. It sets the total length too."""
        path = os.fspath(tensor_file_path)

        def run() -> None:
            with saved.opened(path, self._pool.store, "") as file:
                blocks, layers = np.arange(-(-file.length // self._block_len)), self._pool.store.shape.layers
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
        rows = whole_number(batch_size, "batch_size", 0) * whole_number(q_len, "q_len", 0)
        tables, layer = _tables(block_table, cache_seqlens, rows, max_block_num), self._pool.check_layer(layer_idx)
        operands = self._queries(q_in, output, attn_lse, tables)
        counts = _counts(pick_block_num, init_block_num, local_block_num)
        token = whole_number(generate_token_idx, "generate_token_idx", -_MOST_BLOCKS)
        return Task(lambda: self._attend(layer, token, counts, tables, *operands))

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
        """Appends one token, adds 1 to the caller's lengths, and attends."""
        tables = _tables(block_table, cache_seqlens, batch_size, max_block_num)
        layer = self._pool.check_layer(layer_idx)
        k, v = self._tokens(k_in, v_in, batch_size, whole_number(q_len, "q_len", 1, 1))
        operands, initial = self._queries(q_in, output, attn_lse, tables), max(1, 64 // self._block_len)
        check_target(tables.lengths, "cache_seqlens", [tables.table])
        token = whole_number(generate_token_idx, "generate_token_idx", -_MOST_BLOCKS)
        counts = _counts(topk, initial, local)

        def run() -> None:
            grown = tables.grown(1)
            self._retrieves(grown, counts)
            self._pool.append(layer, k, v, *grown)
            tables.lengths[:] = grown.lengths
            self._attend(layer, token, counts, grown, *operands)

        return Task(run)

    def _tokens(self, k_in: Memory, v_in: Memory, batch_size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        shape = batch_size, count, self._kv_heads, self._dim
        return array_at(k_in, "k_in", np.float16, *shape), array_at(v_in, "v_in", np.float16, *shape)

    def _queries(self, q_in: Memory, output: Memory, attn_lse: Memory, tables: _Tables) -> tuple[np.ndarray, ...]:
        shape = len(tables.lengths), self._q_heads, self._dim
        q = array_at(q_in, "q_in", np.float16, *shape)
        out = array_at(output, "output", np.float16, *shape)
        check_target(out, "output", tables if same_elements(q, out) else (q, *tables))
        lse = array_at(attn_lse, "attn_lse", np.float32, *shape[:2])
        check_target(lse, "attn_lse", (q, out, *tables))
        return q, out, lse

    def _reached(self, tables: _Tables, more: int) -> tuple[np.ndarray, np.ndarray]:
        """A checked copy of the table, and a mask of its blocks up to the one that `more` further tokens reach."""
        table, lengths = tables.table.copy(), tables.lengths.astype(np.int64)
        self._pool.check(table, lengths)
        counts = np.minimum((lengths + more) // self._block_len + 1, table.shape[1])
        self._pool.check(table, counts * self._block_len)
        return table, np.arange(table.shape[1]) < counts[:, None]

    def _blocks(self, tables: _Tables) -> np.ndarray:
        table, reached = self._reached(tables, 0)
        return np.unique(table[reached])

    def _set_importance(self, blocks: np.ndarray, importance: np.ndarray | None) -> None:
        if importance is not None or self._retriever.has_importance:
            self._retriever.importance[:, blocks] = 0 if importance is None else importance

    def _retrieves(self, tables: _Tables, counts: tuple[int, ...]) -> bool:
        """Whether any block would be left out. If so, it raises unless the config allows that."""
        return bool(counts and tables.lengths.max(initial=0) // self._block_len > sum(counts) and self._retriever.index)

    def _attend(self, layer: int, token: int, counts: tuple[int, ...], tables: _Tables, *arrays: np.ndarray) -> None:
        q, out, lse = arrays
        options = Options(return_lse=True, out=out)
        if self._retrieves(tables, counts):
            self._pool.check(*(tables := _Tables(tables.table.copy(), tables.lengths.copy())))
            lse[:] = self._retriever.attend(layer, token, counts, q, tables, options)[1]
        else:
            lse[:] = self._pool.attend(layer, q, *tables, options)[1]
            self._retriever.forget(layer, len(q))
