"""A case's keys and values in pages that a caller owns, and the calls that each interface makes on them."""

from functools import partial

import numpy as np
import tvm_ffi
from peers import tensor

import octavo
from octavo.bench.cases import AttentionCase
from octavo.bench.timing import Call
from octavo.compat import ascend, flash_attn, ktransformers, tvm
from octavo.cpu.runtime.memory import aligned_copy

PAGE_SIZE = 16  # vLLM's classic block, and the hardest size in common use


def _shuffled_table(lengths: np.ndarray, page_size: int) -> np.ndarray:
    """Return a page table that scatters the sequences' pages over the pool at random."""
    counts = -(-lengths // page_size)
    table = np.zeros((len(counts), counts.max()), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(counts.sum())
    return table


def _empty_pools(case: AttentionCase, layout: str, pages: int, page_size: int) -> list[np.ndarray]:
    heads = case.kv_heads
    dims = case.dim, case.value_dim
    chunk = 16 // case.stored.bytes
    shapes = {
        "NHD": [(page_size, heads, dim) for dim in dims],
        "HND": [(heads, page_size, dim) for dim in dims],
        "vllm": [(heads, case.dim // chunk, page_size, chunk), (heads, case.value_dim, page_size)],
    }
    return [np.zeros((pages, *shape), case.stored.dtype) for shape in shapes[layout]]


class CallerPages:
    """A case in shuffled pages of `page_size` tokens, or in a dense cache if that is None.

    The pools are aligned like a `KVCache`'s. Each method returns one call for each copy of them.
    """

    def __init__(self, case: AttentionCase, layout: str, page_size: int | None = PAGE_SIZE) -> None:
        self.case = case
        self.layout = layout
        self.lengths = np.int32(case.lengths)
        self.q, k, v = case.data()
        self.out = np.empty((*self.q.shape[:2], case.value_dim), self.q.dtype)
        table = _shuffled_table(self.lengths, page_size or max(case.lengths))
        self.table = table if page_size else None
        k_pages, v_pages = _empty_pools(case, layout, table.max() + 1, page_size or max(case.lengths))
        octavo.append_tokens(k, v, k_pages, v_pages, self.table, self.lengths, layout, query_lengths=self.lengths)
        self.copies: list[tuple[np.ndarray, np.ndarray]] = []  # of the key pages and the value pages
        for _ in range(case.work.copies):
            keys = aligned_copy(k_pages)
            values = keys[..., : case.value_dim] if case.values_in_keys else aligned_copy(v_pages)
            self.copies.append((keys, values))

    def direct(self) -> list[Call]:
        options = self.case.options | {"out": self.out}
        return [
            partial(octavo.paged_attention, self.q, k, v, self.table, self.lengths, self.layout, **options)
            for k, v in self.copies
        ]

    def through_flash_attn(self) -> list[Call]:
        case = self.case
        q = tensor(self.q).unflatten(0, (len(self.lengths), -1))
        options = {"cache_seqlens": tensor(self.lengths), "block_table": tensor(self.table), "causal": True}
        options |= {"window_size": ((case.window or 0) - 1, -1), "alibi_slopes": case.slopes}
        return [partial(flash_attn.flash_attn_with_kvcache, q, *map(tensor, pools), **options) for pools in self.copies]

    def through_ascend(self) -> list[Call]:
        case = self.case
        options = {"scale_value": self.case.dim**-0.5, "out": tensor(self.out)}
        if case.alibi:
            bias = case.slopes[:, None, None] * np.arange(1 - max(case.lengths), 1)
            options |= {"mask": tensor(bias.astype(self.q.dtype)), "mask_type": 2}
        call = partial(ascend.atb._npu_paged_attention_v2, tensor(self.q), **options)
        return [
            partial(call, tensor(k), tensor(self.table), list(case.lengths), value_cache=tensor(v))
            for k, v in self.copies
        ]

    def through_tvm(self) -> list[Call]:
        tvm.register()
        function = tvm_ffi.get_global_func("tvm.contrib.vllm.single_query_cached_kv_attention_v1")
        q, table, lengths, longest, out = map(
            tvm_ffi.from_dlpack, (self.q, self.table, self.lengths, self.lengths.max(keepdims=True), self.out)
        )
        return [
            partial(
                function, q, tvm_ffi.from_dlpack(k), tvm_ffi.from_dlpack(v), table, lengths, k.shape[3], longest, out
            )
            for k, v in self.copies
        ]


def through_ktransformers(case: AttentionCase) -> list[Call]:
    """Return calls that each submit one attention task and wait for it. The blocks hold 128 tokens."""
    q, k, v = case.data()
    lengths = np.int32(case.lengths)
    layers = case.work.copies
    table = _shuffled_table(lengths, 128)
    sequences, blocks_per_sequence = table.shape
    queue = ktransformers.CPUInfer(2)
    kvcache = ktransformers.kvcache
    config = kvcache.KVCacheConfig(
        layer_num=layers,
        kv_head_num=case.kv_heads,
        q_head_num=case.heads,
        head_dim=case.dim,
        block_len=128,
        anchor_num=1,
        anchor_type=kvcache.AnchorType.FIXED,
        kv_type=kvcache.ggml_type.FP16,
        retrieval_type=kvcache.RetrievalType.LAYER,
        layer_step=1,
        token_step=1,
        layer_offset=0,
        max_block_num=table.max() + 1,
        max_batch_size=sequences,
        max_thread_num=2,
    )
    cache = kvcache.KVCache(config)
    boundaries = lengths.cumsum()[:-1]
    for blocks, keys, values in zip(table, np.split(k, boundaries), np.split(v, boundaries), strict=True):
        for layer in range(layers):
            task = cache.update_kvcache_fp16(keys, values, layer, blocks, 1, len(blocks), np.int32([0]), len(keys))
            queue.submit(task)
    queue.sync()
    arrays = [tensor(x) for x in (q, np.empty_like(q), np.empty(q.shape[:2], np.float32), table, lengths)]

    def call(layer: int) -> None:
        q_at, out_at, lse_at, table_at, lengths_at = [array.data_ptr() for array in arrays]
        # One query for each sequence. The three -1s ask for every block, which is dense attention.
        task = cache.attn(
            q_at, out_at, lse_at, layer, 0, 1, sequences, blocks_per_sequence, table_at, lengths_at, -1, -1, -1
        )
        queue.submit(task)
        queue.sync()

    return [partial(call, layer) for layer in range(layers)]
