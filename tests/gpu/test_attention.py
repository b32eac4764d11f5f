"""Triton's attention against the float64 reference. Tests marked `every_device` cover its conventions."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.batches import Batch
from support.gpu import DEVICE, HAS_GPU, needs_gpu, on_device, unseen
from support.numbers import DTYPES, assert_close, assert_same_state, error, guarded, normal
from support.plain_torch import assert_near, attend
from support.pools import LAYOUTS, scatter
from support.strategies import batch_shapes, options_for

import octavo
from octavo import reference

pytestmark = pytest.mark.gpu
each_half = pytest.mark.parametrize("dtype", ["f16", "bf16"])
EDGES = [0, 1, 15, 17, 64, 65, 600]


def assert_right(batch, q, dtype, layout="cache", page_size=16, starts=None, **options):
    if layout == "cache":
        actual = batch.attend(guarded(q), **options)
    else:
        *pools, table, lengths = scatter(batch.keys, batch.values, page_size, layout, starts)
        vectors = {"query_lengths": unseen(batch.counts), "starts": starts and unseen(starts)}
        actual = octavo.paged_attention(
            guarded(q), *pools, unseen(table), unseen(lengths), layout, return_lse=True, **vectors, **options
        )
    assert_same_state(actual, batch.expected(q, **options), dtype)


@pytest.mark.parametrize(
    ("layout", "dtype", "page_size"),
    [("cache", "bf16", 64), ("NHD", "f16", 16), ("HND", "f32", 100), ("vllm", "f16", 16), ("vllm", "bf16", 128)],
)
def test_decode_and_prefill_round_every_edge(layout, dtype, page_size):
    for counts in [min(n, 1) for n in EDGES], [n // 8 for n in EDGES]:
        batch = Batch.random(EDGES, counts, dtype)
        assert_right(batch, batch.queries(6, dtype, scale=3), dtype, layout, page_size)


@pytest.mark.parametrize("layout", ["cache", *LAYOUTS])
@pytest.mark.parametrize("dtype", DTYPES if HAS_GPU else ["f16"])
# Each example needs a compilation, or the interpreter.
@settings(max_examples=settings.default.max_examples // (6 if HAS_GPU else 10))
@given(data=st.data(), page_size=st.sampled_from([1, 3, 8, 16, 24, 64, 200]))
def test_any_batch_with_any_options(layout, dtype, data, page_size):
    lengths, counts, kv_heads, group, dim, value_dim = data.draw(batch_shapes())
    batch = Batch.random(lengths, counts, dtype, kv_heads, dim, value_dim)
    options = data.draw(options_for(sum(counts), kv_heads * group, lengths))
    assert_right(batch, batch.queries(kv_heads * group, dtype), dtype, layout, page_size, **options)


@pytest.mark.parametrize("count", [1, 9])
@pytest.mark.parametrize(
    "options",
    [
        {"window": 300, "softcap": 9, "sinks": normal(6), "alibi_slopes": np.arange(12).reshape(2, 6) / 99},
        {"causal": False, "window": (70, 3), "query_offset": -20, "scale": -0.2},
        {"mask": normal(6, 640) > -0.5},
        {"mask": normal(1, 1, 640, dtype="f16"), "sinks": normal(6)},
    ],
    ids=["biased", "two-sided", "boolean mask", "additive mask"],
)
def test_each_option_on_a_split_and_an_unsplit_sequence(count, options):
    batch = Batch.random([640, 30], [count, 2], "f16", dim=80, value_dim=24)
    assert_right(batch, batch.queries(6, "f16"), "f16", **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_left_padding_is_skipped(layout):
    batch = Batch.random([3, 9, 300, 0], [3, 9, 2, 0], "f16")
    assert_right(batch, batch.queries(4, "f16"), "f16", layout, starts=[6, 0, 100, 5], alibi_slopes=np.ones(4))


def test_a_sink_counts_once_however_the_keys_are_split():
    batch = Batch([np.zeros((1023, 1, 1), np.float32)], [np.ones((1023, 1, 1), np.float32)], [1])
    assert batch.attend(normal(1, 1, 1), sinks=np.zeros(1))[0].item() == pytest.approx(1023 / 1024, abs=1e-6)


@each_half
def test_huge_logits_in_half_precision(dtype):
    keys = np.linspace(-1, 1, 200).reshape(-1, 1, 1).astype(DTYPES[dtype]) * 30000
    batch = Batch([keys], [normal(200, 1, 8, dtype=dtype)], [1], dtype)
    assert_right(batch, np.array([3, 30000, -29000, 12345], DTYPES[dtype]).reshape(1, 4, 1), dtype, scale=0.9)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_queries_outside_the_range_of_an_f16_cache(size):
    batch = Batch.random([90], [2], "f16")
    assert_right(batch, batch.queries(4, "bf16", scale=size), "bf16", scale=0.3 / size)


def test_more_sequences_than_the_plan_takes_at_once():
    counts = [int(number % 37 == 5) for number in range(70000 if HAS_GPU else 600)]
    lengths, (k, v) = np.arange(len(counts)) % 16, normal(2, 1, 16, 1, 16, dtype="f16")
    q, table = normal(sum(counts), 2, 16, dtype="f16"), unseen(np.zeros((len(counts), 1)))
    out = octavo.paged_attention(q, k, v, table, unseen(lengths), query_lengths=unseen(counts))
    expected = [reference.attention(row[None], k[0, :n], v[0, :n])[0] for row, n in zip(q, lengths[5::37], strict=True)]
    assert_close(out, np.concatenate(expected), "f16")


@each_half
@pytest.mark.parametrize("count", [1, 3])
def test_values_in_the_keys(dtype, count):
    latent, q = normal(150, 1, 576, dtype=dtype), normal(count, 16, 576, dtype=dtype)
    cache = octavo.KVCache(1, 1, 576, 256, dtype, value_dim=512, values_in_keys=True)
    cache.write(0, latent[:-count], None, cache.extend([sequence := cache.new_sequence()], [150 - count]))
    cache.write(0, latent[-count:], None, step := cache.extend([sequence], [count]))
    assert_close(octavo.attention(q, cache, 0, step), reference.attention(q, latent, latent[..., :512])[0], dtype)
    assert cache.nbytes == 3 * 64 * latent[0].nbytes


def test_a_dense_cache_with_any_strides_and_the_output_in_place_of_the_queries():
    both, fused = on_device(normal(3, 90, 2, 2, 48, dtype="f16")), on_device(normal(2, 3, 9, 49, dtype="f16"))
    k, v, q = both[:, :, 0, :, ::2], both[:, :, 1, :, 1:25], fused.swapaxes(0, 1)[:, :, 1:5, 3:27]
    expected, frame = (
        [attend(q[b], k[b, :n], v[b, :n], causal=True)[0] for b, n in enumerate([90, 2, 33])],
        fused.clone(),
    )
    assert octavo.paged_attention(q, k, v, None, [90, 2, 33], out=q) is q
    assert_near(q, torch.stack(expected), 2e-3)
    frame.swapaxes(0, 1)[:, :, 1:5, 3:27] = q
    assert torch.equal(fused, frame)


@needs_gpu
@each_half
@pytest.mark.parametrize(("length", "count", "sharpness"), [(30000, 1, 1), (3000, 4, 6), (900, 900, 1), (900, 900, 6)])
def test_error_is_at_most_twice_that_of_naive_torch(dtype, length, count, sharpness):
    batch = Batch.random([length], [count], dtype, 8, 128)
    q = on_device(batch.queries(32, dtype, scale=sharpness))
    k, v = (on_device(x[0]).repeat_interleave(4, 1) for x in (batch.keys, batch.values))
    future = torch.ones(count, length, dtype=torch.bool).triu(length - count + 1)
    logits = (q.transpose(0, 1) @ k.permute(1, 2, 0) * 128**-0.5).masked_fill(future, -torch.inf)
    naive, exact = (logits.softmax(-1) @ v.transpose(0, 1)).transpose(0, 1), attend(q, k, v, causal=True)[0].cpu()
    assert error(batch.attend(q)[0].cpu(), exact) <= 2 * error(naive.cpu(), exact)


@needs_gpu
@pytest.mark.parametrize("layout", ["cache", "vllm"])
@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(35, 11), (96, 32), (48, 16), (64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256)],
)
def test_wide_tiles_in_the_quick_and_the_careful_sweep(layout, dim, value_dim):
    batch = Batch.random([300, 200], [70, 40], "f16", 2, dim, value_dim)
    q = batch.queries(4, "f16", scale=2)
    expected, batch.values[0][-1] = batch.expected(q)[0], np.nan  # the last tile of one sequence is swept again
    pages = scatter(batch.keys, batch.values, 16, "vllm")
    if layout == "cache":
        actual = Batch(batch.keys, batch.values, batch.counts, "f16").attend(q)[0]
    else:
        actual = octavo.paged_attention(q, *pages, layout, query_lengths=batch.counts)
    assert np.isnan(actual[69]).all()
    assert_close(np.delete(actual, 69, 0), np.delete(expected, 69, 0), "f16")


@needs_gpu
@pytest.mark.parametrize("dtype", ["f16", "int8"])
def test_a_large_mixed_batch(dtype):
    lengths, counts = [40000, 3000, *range(1, 6000, 97)], [1, 700, *[1] * 62]
    cache, generator = octavo.KVCache(1, 8, 128, sum(lengths) + 64 * 64, dtype), torch.Generator(DEVICE).manual_seed(0)
    sequences = [cache.new_sequence() for _ in lengths]
    for growth in np.subtract(lengths, counts), counts:
        step = cache.extend(sequences, growth)
        cache.write(0, *torch.randn(2, step.tokens, 8, 128, generator=generator), step)
    q = 3 * torch.randn(step.tokens, 32, 128, generator=generator).half()
    outs = octavo.attention(q, cache, 0, step).split(counts)
    for sequence, queries, out in zip(sequences, q.split(counts), outs, strict=True):
        assert_near(out, attend(queries, *map(on_device, cache.read(0, sequence)), causal=True)[0], 4e-3)


@needs_gpu
def test_offsets_pass_four_gigabytes():
    pools, (q, k, v) = torch.empty(2, 70000, 64, 8, 128, dtype=torch.float16), torch.randn(3, 70, 8, 128).half()
    where = [[69999, 33000]], [70]
    octavo.append_tokens(k, v, *pools, *where)
    assert torch.equal(pools[1, 33000, :6], v[64:])
    assert_near(octavo.paged_attention(q, *pools, *where), attend(q, k, v, causal=True)[0], 3e-3)
