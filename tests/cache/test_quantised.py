"""int8 and int4 caches: their accuracy, their size, and the float tails of part-filled pages."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.batches import Batch, scrambled_cache
from support.numbers import assert_close, assert_same_bits, assert_same_state, error, normal

import octavo
from octavo import reference

LEVELS = {"int8": 255, "int4": 15}


@pytest.fixture(params=["int8", "int4"])
def dtype(request):
    if request.node.get_closest_marker("gpu") and request.param != "int8":
        pytest.skip("a GPU has only int8")
    return request.param


def batch_of(dtype, k, v, counts, **options):
    return Batch(list(k), list(v), counts, dtype, **options)


def append(cache, sequence, k, v):
    step = cache.extend([sequence], [len(k)])
    for layer in range(cache.layers):
        cache.write(layer, k, v, step)
    return step


@pytest.mark.parametrize(
    ("dim", "value_dim", "page_size", "q_dtype"), [(128, 128, 64, "f16"), (80, 21, 16, "bf16"), (1, 200, 192, "f32")]
)
@pytest.mark.parametrize("counts", [[1, 1, 1, 0], [30, 40, 5, 0]], ids=["decode", "prefill"])
@pytest.mark.every_device
def test_attention_is_that_of_what_reading_gives(target, dtype, dim, value_dim, page_size, q_dtype, counts):
    given = [[normal(n, 2, size, dtype="f16") for n in (600, 192, 5, 0)] for size in (dim, value_dim)]
    batch = batch_of(dtype, *given, counts, page_size=page_size)
    q, options = batch.queries(4, q_dtype, scale=2), {"window": 530, "sinks": normal(4)}
    exact = batch.expected(q, **options)[0]
    batch.keys, batch.values = zip(*(batch.cache.read(1, sequence) for sequence in batch.sequences), strict=True)
    precision = "bf16" if (dtype, q_dtype) == ("int8", "bf16") else dtype
    # The queries are rounded to eight bits against int4 keys, and `read` rounds the expected keys to f16.
    lse_bound = 0.04 if dtype == "int4" else 0.006
    assert_same_state(batch.attend(q, **options), batch.expected(q, **options), precision, lse_bound)
    assert error(batch.attend(q, **options)[0], exact) < 4 / LEVELS[dtype] * exact.std()


@pytest.mark.every_device
def test_each_number_is_within_half_a_step_and_an_open_page_is_exact(target, dtype):
    k, v = normal(2, 70, 3, 40, dtype="f16") * np.geomspace(1e-3, 1e3, 40).astype(np.float16)
    k[:, 0, :3], k[::2, 0, 1], k[1, 0, 2] = [7, 65504, 0], -65504, 6e-8
    batch = batch_of(dtype, [k], [v], [70])
    for actual, exact, axis in zip(batch.cache.read(1, batch.sequences[0]), (k, v), (0, 2), strict=True):
        assert_same_bits(actual[64:], exact[64:])
        actual, exact = np.float64(actual[:64]), np.float64(exact[:64])
        step = np.ptp(exact, axis, keepdims=True) / LEVELS[dtype]
        assert (abs(actual - exact) <= np.where(exact == 65504, 1, 0.502) * step + abs(actual) / 2000 + 6e-8).all()


@pytest.mark.every_device
def test_outlier_channels_do_no_harm(dtype):
    (k, v), q, errors = normal(2, 256, 1, 64, dtype="f16"), normal(1, 8, 64, dtype="f16"), []
    for offset in 0, 300:
        keys = k + np.float16(offset) * (np.arange(64) % 16 == 0)
        errors.append(error(batch_of(dtype, [keys], [v], [1]).attend(q)[0], reference.attention(q, keys, v)[0]))
    assert errors[1] < 1.5 * errors[0]


@pytest.mark.every_device
def test_appending_in_any_chunks_is_the_same_as_one_write(dtype):
    (k, v), cache = normal(2, 50, 2, 16), scrambled_cache(1, 2, 16, 128, dtype, page_size=16)
    append(cache, whole := cache.new_sequence(), k, v)
    chunked, ends = cache.new_sequence(), [0, 1, 2, 15, 16, 17, 49, 50]
    for start, stop in pairwise(ends):
        step = append(cache, chunked, -k[start:stop], v[start:stop])
        cache.write(0, k[start:stop], v[start:stop], step)  # a step may be written again
    for actual, expected in zip(cache.read(0, chunked), cache.read(0, whole), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("part", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.every_device
def test_a_nan_in_a_full_page_reaches_only_the_queries_that_see_it(target, dtype, part, poison):
    tokens, q = normal(2, 16, 1, 8, dtype="f16"), normal(16, 1, 8, dtype="f16")
    expected = reference.attention(q, *tokens, window=2)[0]
    tokens[part, 5, 0, 3] = poison
    out = batch_of(dtype, tokens[:1], tokens[1:], [16], page_size=16).attend(q, window=2)[0]
    assert np.isnan(out[5:7]).all()
    np.testing.assert_allclose(np.delete(out, [5, 6], 0), np.delete(expected, [5, 6], 0), atol=6 / LEVELS[dtype])


@settings(max_examples=settings.default.max_examples // 5)
@given(data=st.data())
@pytest.mark.every_device
def test_any_history_of_forks_cuts_and_half_written_steps(dtype, data):
    cache, numbers = scrambled_cache(2, 1, 2, 1024, dtype, page_size=16), np.random.default_rng(0)
    tokens = {cache.new_sequence(): normal(0, 1, 2)}
    for _ in range(7):
        sequence = list(tokens)[data.draw(st.integers(0, len(tokens) - 1))]
        action, old = data.draw(st.sampled_from(["append", "abandon", "fork", "truncate"])), tokens[sequence]
        new = numbers.uniform(-1, 1, (data.draw(st.sampled_from([1, 9, 16, 40])), 1, 2)).astype(np.float32)
        if action == "abandon":
            cache.write(0, new, -new, cache.extend([sequence], [len(new)]))
            cache.extend([sequence], [20])
            cache.truncate(sequence, len(old))
        elif action == "truncate":
            tokens[sequence] = old = old[: data.draw(st.integers(0, len(old)))]
            cache.truncate(sequence, len(old))
        sequence = cache.fork(sequence) if action == "fork" else sequence
        append(cache, sequence, new, -new)
        tokens[sequence] = np.concatenate([old, new])
    for sequence, expected in tokens.items():
        for layer in 0, 1:
            np.testing.assert_allclose(cache.read(layer, sequence), (expected, -expected), atol=5 / LEVELS[dtype])
    for sequence in tokens:
        cache.free(sequence)
    assert cache.nbytes == 0


@pytest.mark.every_device
def test_cutting_and_refilling_a_page_again_and_again_does_not_wear_its_survivors(dtype):
    (k, v), cache = normal(2, 40, 2, 16), scrambled_cache(1, 2, 16, 128, dtype, page_size=16)
    append(cache, once := cache.new_sequence(), k, v)
    often = cache.fork(once)
    for sequence, scales in (once, [1]), (often, [9, 3, 7, 1]):
        for scale in scales:
            cache.truncate(sequence, 20)
            append(cache, sequence, scale * k[20:], scale * v[20:])
    for actual, expected in zip(cache.read(0, often), cache.read(0, once), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.every_device
def test_its_size(dtype):
    cache, bits = octavo.KVCache(2, 2, 128, 128, dtype), int(dtype[-1]) + 0.375
    step = cache.extend([sequence := cache.new_sequence()], [128])
    assert cache.nbytes * 8 / (2 * step.tokens * 2 * 256) == bits  # bits for each stored number
    cache.truncate(sequence, 1)
    assert cache.nbytes == 2 * 2 * 64 * 256 * (bits + 16) / 8


@pytest.mark.every_device
def test_values_in_keys_cannot_be_quantised(dtype):
    with pytest.raises(ValueError, match="float"):
        octavo.KVCache(1, 1, 8, 64, dtype, values_in_keys=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": ("int8", "f16")}, "both"), ({"dtype": "int4"}, "'int8'"), ({"page_size": 320}, "at most 256")],
)
def test_what_a_gpu_cannot_hold_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        octavo.KVCache(1, 1, 8, 64, **{"dtype": "int8"} | options)


@pytest.mark.parametrize("pair", [("int8", "int4"), ("bf16", "int4"), ("int8", "f32")], ids="/".join)
def test_keys_and_values_may_differ(pair):
    k, v = normal(2, 150, 2, 40, dtype="bf16")
    batch, q = batch_of(pair, [k], [v], [70]), normal(70, 6, 40)
    read = batch.cache.read(1, batch.sequences[0])
    for stored, actual, exact in zip(pair, read, (k, v), strict=True):
        assert error(actual, exact) <= 2 / LEVELS.get(stored, np.inf)
    assert_close(batch.attend(q)[0], reference.attention(q, *read)[0], "int4" if "int4" in pair else "bf16")


def test_the_largest_sums_do_not_overflow(target, dtype):
    k = np.ones((64, 1, 1024), np.float32)
    k[1:] = -1
    batch, q = batch_of(dtype, [k], [k], [1]), np.float32([[[1], [-1]]]).repeat(1024, 2)
    assert_same_state(batch.attend(q), batch.expected(q), "bf16", lse_bound=0.08)  # 32 times a rounded scale


def test_bits_do_not_depend_on_threads_or_batch_mates(dtype, use_threads):
    (k, v), q = normal(2, 3, 1500, 2, 32), normal(3, 10, 32)
    together = batch_of(dtype, k, v, [1, 1, 1]).attend(q)[0]
    use_threads(5)
    assert_same_bits(batch_of(dtype, k[1:2], v[1:2], [1]).attend(q[1:2])[0], together[1:2])


def test_a_graph_follows_the_open_page(dtype):
    cache, (k, v, q) = octavo.KVCache(1, 2, 16, 256, dtype, page_size=16), normal(3, 40, 2, 16)
    eager, replayed, step = cache.new_sequence(), cache.new_sequence(), cache.new_step(1, 1)
    now, out = np.empty((3, 1, 2, 16), np.float32), np.empty((1, 2, 16), np.float32)
    with octavo.Graph() as graph:
        cache.write(0, now[0], now[1], step)
        octavo.attention(now[2], cache, 0, step, out=out)
    for token in np.stack([k, v, q], 1)[:, :, None]:
        now[:] = token
        cache.extend([replayed], [1], out=step)
        graph.replay()
        assert_same_bits(out, octavo.attention(token[2], cache, 0, append(cache, eager, *token[:2])))
