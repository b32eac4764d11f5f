"""Attention against the float64 reference, PyTorch and itself."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.batches import Batch, scrambled_cache
from support.numbers import DTYPES, assert_close, assert_same_bits, assert_same_state, error, guarded, normal, tensor
from support.strategies import EDGES, batch_shapes, options_for

import octavo
from octavo import reference
from octavo.cpu.runtime import memory

each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def assert_right(batch, q, dtype, lse_bound=2e-5, **options):
    out = guarded(np.zeros((*q.shape[:2], batch.cache.value_dim), q.dtype))
    _, lse = batch.attend(guarded(q), out=out, **options)
    assert_same_state((out, lse), batch.expected(q, **options), dtype, lse_bound)


@each_dtype
@pytest.mark.parametrize("page_size", [16, 64, 192])
def test_decode_and_prefill_round_every_edge(target, dtype, page_size):
    for counts in [min(n, 1) for n in EDGES], [n // 3 for n in EDGES], EDGES:
        batch = Batch.random(EDGES, counts, dtype, page_size=page_size)
        assert_right(batch, batch.queries(4, dtype, scale=3), dtype)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "value_dim"),
    [
        *[(28, 4, 56, 56), (40, 8, 80, 80), (20, 1, 96, 96), (9, 3, 64, 64), (2, 2, 192, 128)],
        *[(16, 1, 576, 512), (3, 1, 1, 1), (5, 5, 7, 19), (200, 1, 1024, 1024)],
    ],
)
@pytest.mark.every_device(interpreted=False)
def test_odd_groups_and_sizes(target, dtype, heads, kv_heads, dim, value_dim):
    batch = Batch.random([600, 70], [1, 13], dtype, kv_heads, dim, value_dim)
    assert_right(batch, batch.queries(heads, dtype), dtype)


@pytest.mark.every_device
def test_keys_values_and_queries_of_three_formats(target):
    batch = Batch.random([600, 70], [1, 13], ("bf16", "f32"))
    assert_right(batch, batch.queries(4, "f16"), "bf16", lse_bound=3e-3)  # a dot of bf16 rounds the queries


@each_dtype
@given(data=st.data())
def test_any_batch_with_any_options(target, dtype, data):
    lengths, counts, kv_heads, group, dim, value_dim = data.draw(batch_shapes())
    page_size = data.draw(st.sampled_from([16, 32, 64, 128]))
    batch = Batch.random(lengths, counts, dtype, kv_heads, dim, value_dim, page_size=page_size)
    options = data.draw(options_for(sum(counts), kv_heads * group, lengths))
    assert_right(batch, batch.queries(kv_heads * group, dtype), dtype, **options)


@each_dtype
@pytest.mark.parametrize(("length", "count", "sharpness"), [(3000, 1, 1), (3000, 4, 6), (300, 300, 1), (300, 300, 6)])
def test_error_is_at_most_twice_that_of_naive_torch(target, dtype, length, count, sharpness):
    batch = Batch.random([length], [count], dtype, 8, 128)
    q = batch.queries(32, dtype, scale=sharpness)
    k, v = (tensor(x[0]).repeat_interleave(4, 1).transpose(0, 1) for x in (batch.keys, batch.values))
    future = torch.ones(count, length, dtype=torch.bool).triu(length - count + 1)
    logits = (tensor(q).transpose(0, 1) @ k.mT * 128**-0.5).masked_fill(future, -torch.inf)
    naive, exact = (logits.softmax(-1) @ v).transpose(0, 1), batch.expected(q)[0]
    assert error(batch.attend(q)[0], exact) <= 2 * error(naive, exact)


@pytest.mark.every_device
def test_an_f16_cache_rounds_neither_queries_nor_weights(target):
    batch = Batch.random([700], [9], "f16")
    assert_right(batch, batch.queries(4, "f32", scale=3), "f32")


@pytest.mark.every_device
def test_logits_that_keep_rising_or_are_huge(target):
    keys = np.linspace(-1, 1, 1500, dtype=np.float32).reshape(-1, 1, 1)
    batch = Batch([keys], [normal(1500, 1, 8)], [1])
    assert_right(batch, np.float32([30, -30, 300, -300, 1e9, -1e9]).reshape(1, 6, 1), "f32")


@pytest.mark.every_device
def test_forks_attend_to_shared_pages_and_their_own(target):
    cache, (k, v) = scrambled_cache(1, 2, 32, 1024, "f32"), normal(2, 103, 2, 32)
    parent = cache.new_sequence()
    cache.write(0, k[:100], v[:100], cache.extend([parent], [100]))
    step = cache.extend([cache.fork(parent), parent, cache.fork(parent)], [1, 1, 1])
    cache.write(0, k[100:], v[100:], step)
    q = normal(3, 4, 32)
    for number, out in enumerate(octavo.attention(q, cache, 0, step)):
        own = [*range(100), 100 + number]
        assert_close(out, reference.attention(q[[number]], k[own], v[own])[0][0])


@each_dtype
@pytest.mark.parametrize("options", [{}, {"window": 700, "softcap": 9, "sinks": normal(6)}], ids=["plain", "biased"])
def test_bits_do_not_depend_on_chunks_batch_mates_or_threads(target, use_threads, dtype, options):
    use_threads(1)
    whole = Batch.random([1700], [1700], dtype)
    q, [k], [v] = whole.queries(6, scale=3), whole.keys, whole.values
    expected = whole.attend(q, **options)
    for threads, start, stop in (2, 1699, 1700), (7, 1699, 1700), (3, 1023, 1027), (2, 500, 571), (5, 0, 1700):
        use_threads(threads)
        batch = Batch([k[::-3], k[:stop]], [v[::-3], v[:stop]], [2, stop - start], dtype)
        for actual, alone in zip(
            batch.attend(np.concatenate([q[:2], q[start:stop]]), **options), expected, strict=True
        ):
            assert_same_bits(actual[2:], alone[start:stop])


def test_one_head_of_one_sequence_is_shared_between_threads(use_threads):
    use_threads(4)
    batch = Batch.random([8192], [1], kv_heads=1)
    assert_right(batch, batch.queries(1), "f32")
    items, threads = memory.workspace(0).memory[:16].view(np.int64)  # the planner's Extent
    assert items > threads == 4


def test_tensors_in_give_tensors_out():
    batch = Batch.random([90], [5], "bf16")
    q, mask = batch.queries(4, "bf16"), normal(5, 1, 90) > 0
    out, lse = batch.attend(tensor(q).requires_grad_(), mask=tensor(mask))
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(out, tensor(batch.attend(q, mask=mask)[0]))


@pytest.mark.every_device(interpreted=False)
def test_the_output_may_replace_the_queries():
    batch = Batch.random([3000, 200], [1, 200])
    q = batch.queries(4)
    expected = batch.attend(q)[0]
    assert batch.attend(q, out=q)[0] is q
    assert_same_bits(q, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": normal(4, 4, 32)}, "q has shape"),
        ({"q": normal(5, 3, 32)}, "multiple of 2 heads"),
        ({"q": normal(5, 4, 31)}, "head_dim of 32"),
        ({"q": normal(5, 128)}, "q has shape"),
        ({"q": np.zeros((5, 4, 32))}, "q has dtype float64"),
        ({"q": [[1.0]]}, "q must be an array"),
        ({"cache": None}, "cache must be"),
        ({"layer": 2}, "layer must be"),
        ({"layer": -1}, "layer must be"),
        ({"layer": 0}, "written in layer 0"),
        ({"step": None}, "step must be"),
        ({"scale": float("nan")}, "scale"),
        ({"softcap": -1}, "softcap"),
        ({"window": 0}, "window"),
        ({"window": (1, 2, 3)}, "window"),
        ({"window": (-2, 0)}, "window"),
        ({"query_offset": 0.5}, "query_offset"),
        ({"alibi_slopes": normal(3)}, "alibi_slopes"),
        ({"sinks": normal(1, 4)}, "sinks"),
        ({"mask": normal(89)}, "mask's last axis"),
        ({"mask": normal(4, 90, 90)}, "mask has shape"),
        ({"mask": np.ones(90, int)}, "mask has dtype"),
        ({"dropout": 0.1}, "dropout"),
    ],
)
@pytest.mark.every_device
def test_bad_arguments_are_named_before_anything_is_written(arguments, message):
    batch, out = Batch.random([90], [5]), np.full((5, 4, 32), 7, np.float32)
    with pytest.raises((ValueError, TypeError), match=message):
        octavo.attention(
            **{"q": batch.queries(4), "cache": batch.cache, "layer": 1, "step": batch.step} | arguments, out=out
        )
    assert (out == 7).all()


@each_dtype
def test_the_bounds_of_these_tests_would_notice_one_dropped_key(dtype):
    batch = Batch.random([600], [1], dtype)
    q = batch.queries(4, dtype)
    with pytest.raises(AssertionError):
        assert_same_state(batch.attend(q, mask=np.arange(600) < 599), batch.expected(q), dtype)
