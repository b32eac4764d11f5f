"""A case's keys and values as callers would keep them, and the calls that each interface makes on them."""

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
    counts = -(-lengths // page_size)
    table = np.zeros((len(counts), counts.max()), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(counts.sum())
    return table


def _empty_pools(case: AttentionCase, layout: str, pages: int, page_size: int) -> list[np.ndarray]:
    heads, dims, chunk = case.kv_heads, (case.dim, case.value_dim), 16 // case.stored.bytes
    shapes = {
        "NHD": [(page_size, heads, dim) for dim in dims],
        "HND": [(heads, page_size, dim) for dim in dims],
        "vllm": [(heads, case.dim // chunk, page_size, chunk), (heads, case.value_dim, page_size)],
    }
    return [np.zeros((pages, *shape), case.stored.dtype) for shape in shapes[layout]]


class CallerPages:
    """Shuffled pages of `page_size`, or a dense cache if that is None. They are aligned like Octavo's own."""

    def __init__(self, case: AttentionCase, layout: str, page_size: int | None = PAGE_SIZE) -> None:
        (self.q, k, v), self.case, self.layout, self.lengths = case.data(), case, layout, np.int32(case.lengths)
        table = _shuffled_table(self.lengths, page_size or max(case.lengths))
        pools = _empty_pools(case, layout, table.max() + 1, page_size or max(case.lengths))
        self.table, self.out = table if page_size else None, np.empty((*self.q.shape[:2], case.value_dim), self.q.dtype)
        octavo.append_tokens(k, v, *pools, self.table, self.lengths, layout, query_lengths=self.lengths)
        self.copies = [list(map(aligned_copy, pools)) for _ in range(case.work.copies)]
        for copy in self.copies if case.values_in_keys else ():
            copy[1] = copy[0][..., : case.value_dim]

    def direct(self) -> list[Call]:
        rest = self.table, self.lengths, self.layout
        options = self.case.options | {"out": self.out}
        return [partial(octavo.paged_attention, self.q, *pools, *rest, **options) for pools in self.copies]

    def through_flash_attn(self) -> list[Call]:
        case, q = self.case, tensor(self.q).unflatten(0, (len(self.lengths), -1))
        options = {"cache_seqlens": tensor(self.lengths), "block_table": tensor(self.table), "causal": True}
        options |= {"window_size": ((case.window or 0) - 1, -1), "alibi_slopes": case.slopes}
        return [partial(flash_attn.flash_attn_with_kvcache, q, *map(tensor, pools), **options) for pools in self.copies]

    def through_ascend(self) -> list[Call]:
        case, options = self.case, {"scale_value": self.case.dim**-0.5, "out": tensor(self.out)}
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
        rest = table, lengths, self.copies[0][0].shape[3], longest, out
        return [partial(function, q, *map(tvm_ffi.from_dlpack, pools), *rest) for pools in self.copies]


def through_ktransformers(case: AttentionCase) -> list[Call]:
    """Each call submits one task and waits for it. The blocks hold 128 tokens."""
    (q, k, v), lengths, layers, kvcache = case.data(), np.int32(case.lengths), case.work.copies, ktransformers.kvcache
    table, queue = _shuffled_table(lengths, 128), ktransformers.CPUInfer(2)
    kinds = kvcache.AnchorType.FIXED, kvcache.ggml_type.FP16, kvcache.RetrievalType.LAYER
    sizes = layers, case.kv_heads, case.heads, case.dim, 128
    cache = kvcache.KVCache(kvcache.KVCacheConfig(*sizes, 1, *kinds, 1, 1, 0, table.max() + 1, len(lengths), 2))
    for row, *tokens in zip(table, *(np.split(x, lengths.cumsum()[:-1]) for x in (k, v)), strict=True):
        for layer in range(layers):
            queue.submit(cache.update_kvcache_fp16(*tokens, layer, row, 1, len(row), np.int32([0]), len(tokens[0])))
    queue.sync()
    arrays = [tensor(x) for x in (q, np.empty_like(q), np.empty(q.shape[:2], np.float32), table, lengths)]

    def call(layer: int) -> None:
        addresses = [array.data_ptr() for array in arrays]
        queue.submit(cache.attn(*addresses[:3], layer, 0, 1, *table.shape, *addresses[3:], -1, -1, -1))
        queue.sync()

    return [partial(call, layer) for layer in range(layers)]
