"""Whatever the arguments, a call returns or raises a clear error. It never crashes, hangs or takes all the memory."""

import numpy as np
import pytest
from support.fuzzing import fuzzed
from support.pools import scatter

import octavo
from octavo.bench.cases import random_matrices
from octavo.compat import ascend, flash_attn, ktransformers, tvm
from octavo.formats import WEIGHTS

_WEIGHTS = [each for each in WEIGHTS if each.name in ("f32", "bf16", "q8_0", "q4_k")]


def some(spoil, **options):
    return {name: value for name, value in options.items() if spoil.random.random() < 0.3}


def shaping(spoil, tokens, heads, keys):
    arrays = {"alibi_slopes": spoil.floats(heads), "sinks": spoil.floats(heads), "mask": spoil.floats(tokens, 1, keys)}
    return some(spoil, scale=0.3, causal=False, window=spoil.pick(7, (3, 70)), softcap=5.0, query_offset=-2, **arrays)


def paged(spoil, layout="NHD", page_size=None):
    """Queries [sequences, heads, dim], and the pools, table and lengths."""
    heads, dim = spoil.size(3), 8 * spoil.size(4)
    tokens = [spoil.floats(spoil.size(100), heads, dim, dtype="f16") for _ in range(spoil.size(3))]
    q = spoil.floats(len(tokens), heads * spoil.pick(2, 3), dim, dtype="f16")
    return q, *scatter(tokens, tokens, page_size or spoil.pick(1, 5, 16), layout)


@fuzzed(500)
def test_a_cache(spoil):
    heads, dim, dtype = spoil.size(3), spoil.size(40), spoil.pick("f32", "f16", "int8")
    layout = some(spoil, page_size=spoil.pick(16, 128), value_dim=dim, window=[None, 90], rewind=3, model_id="m")
    cache = spoil.call(octavo.KVCache, 2, heads, dim, 2048, dtype, **layout)
    sequences, reused = [cache.new_sequence(), cache.new_sequence()], spoil.call(cache.new_step, 600, 2)
    for counts in [spoil.size(400), spoil.size(70)], [1, spoil.pick(0, 1)]:
        step = spoil.call(cache.extend, sequences, counts, **some(spoil, out=reused))
        q, k = (spoil.floats(sum(counts), n, dim) for n in (2 * heads, heads))
        for layer in range(2):
            spoil.call(cache.write, layer, k, k, step)
        sparse = spoil.call(octavo.Sparse, **some(spoil, tokens=128, first=1, local=0, scope="q_head", token_step=2))
        options = shaping(spoil, len(q), 2 * heads, 512) | some(spoil, sparse=sparse, return_lse=True, out=q)
        spoil.call(octavo.attention, q, cache, 0, step, **options)
    spoil.call(octavo.attention_scores, q, cache, 0, step, by=spoil.pick("page", "token"))
    spoil.call(cache.set_importance, 0, sequences[0], spoil.floats(heads, 1), octavo.Sparse(anchor="dynamic"))
    spoil.call(cache.chosen_pages, 0, child := spoil.call(cache.fork, sequences[0]))
    spoil.call(cache.truncate, child, cache.length(child) - 1)
    spoil.call(cache.read, 1, child)
    spoil.call(cache.free, child)


@fuzzed(800)
def test_callers_pages(spoil):
    q, k_pages, v_pages, table, lengths = paged(spoil, layout := spoil.pick("NHD", "HND", "vllm"))
    ones, slots = np.ones_like(lengths), np.arange(min(len(k_pages), 2))
    rows = some(spoil, query_lengths=ones, starts=0 * ones)
    options = shaping(spoil, len(q), q.shape[1], 128) | rows | some(spoil, return_lse=True, out=q)
    spoil.call(octavo.paged_attention, q, k_pages, v_pages, table, lengths, layout, **options)
    k, v = spoil.call(octavo.read_slots, k_pages, v_pages, slots, layout)
    k, v = np.asarray(k), np.asarray(v)
    spoil.call(octavo.write_slots, k, v, k_pages, v_pages, slots, layout)
    new = k[:1].repeat(len(q), 0)
    spoil.call(octavo.append_tokens, new, new, k_pages, v_pages, table, lengths, layout, active=ones, **rows)
    spoil.call(octavo.copy_pages, [k_pages, v_pages], slots, slots[::-1])


@fuzzed(500)
def test_layers(spoil):
    stored, generator, tokens = spoil.pick(*_WEIGHTS), np.random.default_rng(0), spoil.size(15)
    hidden, inner = (getattr(stored, "block", 0) or spoil.size(70) for _ in range(2))
    up, down = (random_matrices(generator, stored, 3, *shape) for shape in [(inner, hidden), (hidden, inner)])
    x, out = spoil.floats(tokens, hidden), some(spoil, out=spoil.floats(tokens, hidden))
    spoil.call(spoil.call(octavo.Linear, up[0], spoil.floats(inner), dtype=stored.name), x)
    biases = some(spoil, up_bias=spoil.floats(inner), down_bias=spoil.floats(hidden))
    spoil.call(spoil.call(octavo.MLP, up[0], up[1], down[0], "gelu", stored.name, **biases), x, **out)
    ids, weights = spoil.call(octavo.route, spoil.floats(tokens, 3), 2, normalise=False)
    experts = spoil.call(octavo.MoE, up, up, down, "silu", stored.name)
    spoil.call(experts, x, np.asarray(ids), np.asarray(weights), **out, **some(spoil, add=x))


@fuzzed(800)
def test_rowwise_ops_in_graphs_and_streams(spoil):
    tokens, dim = spoil.size(20), spoil.pick(2, 18, 32, 64)
    x, angles = spoil.floats(tokens, spoil.size(20), dim, dtype=spoil.pick("f32", "bf16")), spoil.floats(30, dim // 2)
    with spoil.pick(octavo.Graph, octavo.Stream)() as block:
        spoil.call(octavo.add, x, spoil.pick(x, x[0, 0]), scale=0.5, out=x)
        spoil.call(octavo.rms_norm, x, x[0, 0], 1e-5, out=x)
        spoil.call(octavo.rope, x, angles, angles, np.arange(tokens), interleaved=spoil.pick(True, False), out=x)
        spoil.call(octavo.merge_states, [x, x], [x[..., 0], x[..., 1]], out=x)
    block.replay() if isinstance(block, octavo.Graph) else block.synchronize()


@fuzzed(500)
def test_flash_attn(spoil):
    q, k_pages, v_pages, table, lengths = paged(spoil)
    options = some(spoil, causal=True, window_size=(9, 0), softcap=3.0, alibi_slopes=spoil.floats(q.shape[1]))
    new, angles = spoil.floats(len(q), 1, *k_pages.shape[2:], dtype="f16"), spoil.floats(101, 4)
    rest = {"cache_seqlens": lengths - 1, "block_table": table, **some(spoil, cache_leftpad=0 * lengths), **options}
    spoil.call(flash_attn.flash_attn_with_kvcache, q[:, None], k_pages, v_pages, new, new, angles, angles, **rest)
    spoil.call(flash_attn.flash_attn_func, q[:, None], new, new, **options)
    ends = np.arange(len(q) + 1, dtype=np.int32)
    spoil.call(flash_attn.flash_attn_varlen_func, q, new[:, 0], new[:, 0], ends, ends, 1, 1, **options)


@fuzzed(500)
def test_tvm_and_ascend(spoil):
    q, *pools, table, lengths = paged(spoil, "vllm", 8)
    spoil.call(tvm.single_query_cached_kv_attention_v1, q, *pools, table, lengths, 8, np.int32([100]), q)
    k, v = map(np.asarray, spoil.call(tvm.reconstruct_from_cache, *pools, slots := np.int32([0, 3])))
    spoil.call(tvm.reshape_and_cache, k, v, *pools, slots)
    spoil.call(tvm.copy_blocks, pools, np.int64([0, 1]))
    spoil.call(tvm.allocate_kv_cache, 16, 2, 2, 8, 3)
    q, keys, values, table, lengths = paged(spoil)
    options = some(spoil, num_heads=0, scale_value=0.2) | {"mask": spoil.floats(1, 100), "mask_type": 1}
    spoil.call(ascend.atb._npu_paged_attention_v2, q, keys, table, lengths, value_cache=values, out=q, **options)
    rows, dense = spoil.floats(3, 8), spoil.floats(2, 2, 9, 8)
    spoil.call(ascend.kv_cache_operation, rows, 1, dense, np.int32([5, 9]), np.int32([1, 2]), np.int32([1, 1]))


class ArraysAlone:
    """An integer in an array's place would be a false address, which nothing can check."""

    def __init__(self, spoil):
        self._spoil, self._queue = spoil, ktransformers.CPUInfer(1)

    def call(self, function, *arguments):
        spoilt = [(self._spoil(value), isinstance(value, np.ndarray)) for value in arguments]
        result = function(*(0 if is_array and isinstance(value, int) else value for value, is_array in spoilt))
        if isinstance(result, ktransformers.tasks.Task):
            self._queue.submit(result)
            self._queue.sync()
        return result


@fuzzed(500)
def test_ktransformers(spoil):
    call, kvcache, size = ArraysAlone(spoil).call, ktransformers.kvcache, spoil.pick(16, 64)
    kinds = spoil.size(5) - 1, spoil.pick(1, 8), spoil.size(3) - 1
    cache = kvcache.KVCache(call(kvcache.KVCacheConfig, 1, 2, 4, 16, size, 2, *kinds, 1, 1, 0, 8, 1, 1))
    table, length = np.arange(8, dtype=np.int32), np.int32([spoil.size(7 * size)])
    k, (q, out) = spoil.floats(8 * size, 2, 16, dtype="f16"), spoil.floats(2, 4, 16, dtype="f16")
    call(cache.update_kvcache_fp16, k, k, 0, table, 1, 8, 0 * length, int(length[0]))
    call(cache.update_importance, spoil.floats(8 * size, 4, dtype="f16"), 0, table, 1, 8, length, 1)
    call(cache.calc_anchor_all_layers, table, length, 1, 8)
    call(cache.attn, q, out, spoil.floats(4), 0, 0, 1, 1, 8, table, length, spoil.pick(-1, 2), 1, 1)
    call(cache.attn_with_kvcache, q, k, k, out, spoil.floats(4), 0, 1, 1, 1, 8, table, length, 1, 1)
    call(cache.get_kvcache_fp16, k, k, 0, table, 1, 8, length)
    call(cache.clear_kvcache_all_layers, table, length, 1, 8)
    weights, x, moe = spoil.floats(3, 8, 8), spoil.floats(2, 8), ktransformers.moe
    experts = moe.MOE(call(moe.MOEConfig, 3, 2, 8, 8, 1, 1, 1, True, weights, weights, weights, 0, 0, 0, 0))
    call(experts.forward, 2, 2, np.int64([[0, 1], [2, -1]]), spoil.floats(2, 2), x, x)


@pytest.fixture(scope="module")
def llm(tiny_model):
    return octavo.LLM(tiny_model, capacity=256)


@fuzzed(200)
def test_the_engine(spoil, llm):
    settings = some(spoil, top_k=3, top_p=0.9, min_p=0.1, repetition_penalty=1.1, seed=1, stop=["a"], logprobs=2)
    spoil.call(llm.generate, spoil.pick("Hi", ["a", "b"], [3, 4], np.int64([[5, 6]])), 2, 0.7, n=2, **settings)
    spoil.call(llm.chat, [{"role": spoil("user"), "content": spoil("Hi")}], 2)
    list(spoil.call(llm.stream, "there", 2, prefix=spoil.call(llm.prefill, "Hi"), on_step=None))
    spoil.call(llm.logits, np.int32([3, 4, 5]), 2)
