from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.batches import Batch, scrambled_cache
from support.numbers import assert_close, assert_same_bits, error, normal

import octavo
from octavo import reference

pytestmark = pytest.mark.gpu


def int8_batch(k, v, counts, **options):
    return Batch(list(k), list(v), counts, "int8", **options)


def append(cache, sequence, k, v):
    step = cache.extend([sequence], [len(k)])
    for layer in range(cache.layers):
        cache.write(layer, k, v, step)
    return step


@pytest.mark.parametrize(
    ("dim", "value_dim", "page_size", "q_dtype"), [(128, 128, 64, "f16"), (80, 21, 16, "bf16"), (1, 200, 192, "f32")]
)
@pytest.mark.parametrize("counts", [[1, 1, 1, 0], [30, 40, 5, 0]], ids=["decode", "prefill"])
def test_attention_is_that_of_what_reading_gives(dim, value_dim, page_size, q_dtype, counts):
    given = [[normal(n, 2, size, dtype="f16") for n in (600, 192, 5, 0)] for size in (dim, value_dim)]
    batch = int8_batch(*given, counts, page_size=page_size)
    q, options = batch.queries(4, q_dtype, scale=2), {"window": 530, "sinks": normal(4)}
    exact = batch.expected(q, **options)[0]
    batch.keys, batch.values = zip(*(batch.cache.read(1, sequence) for sequence in batch.sequences), strict=True)
    for actual, expected in zip(batch.attend(q, **options), batch.expected(q, **options), strict=True):
        assert_close(actual, expected, "bf16" if q_dtype == "bf16" else "f16")
    assert error(batch.attend(q, **options)[0], exact) < 0.015 * exact.std()


def test_each_number_is_within_half_a_step_and_an_open_page_is_exact():
    k, v = normal(2, 70, 3, 40, dtype="f16") * np.geomspace(1e-3, 1e3, 40).astype(np.float16)
    k[:, 0, :3], k[::2, 0, 1], k[1, 0, 2] = [7, 65504, 0], -65504, 6e-8
    batch = int8_batch([k], [v], [70])
    for actual, exact, axis in zip(batch.cache.read(1, batch.sequences[0]), (k, v), (0, 2), strict=True):
        assert_same_bits(actual[64:], exact[64:])
        actual, exact = np.float64(actual[:64]), np.float64(exact[:64])
        step = np.ptp(exact, axis, keepdims=True) / 255
        assert (abs(actual - exact) <= np.where(exact == 65504, 1, 0.502) * step + abs(actual) / 2000 + 6e-8).all()


def test_outlier_channels_do_no_harm():
    (k, v), q, errors = normal(2, 256, 1, 64, dtype="f16"), normal(1, 8, 64, dtype="f16"), []
    for offset in 0, 300:
        keys = k + np.float16(offset) * (np.arange(64) % 16 == 0)
        errors.append(error(int8_batch([keys], [v], [1]).attend(q)[0], reference.attention(q, keys, v)[0]))
    assert errors[1] < 1.5 * errors[0]


def test_appending_in_any_chunks_is_the_same_as_one_write():
    (k, v), cache = normal(2, 50, 2, 16), scrambled_cache(1, 2, 16, 128, "int8", page_size=16)
    append(cache, whole := cache.new_sequence(), k, v)
    chunked, ends = cache.new_sequence(), [0, 1, 2, 15, 16, 17, 49, 50]
    for start, stop in pairwise(ends):
        step = append(cache, chunked, -k[start:stop], v[start:stop])
        cache.write(0, k[start:stop], v[start:stop], step)  # a step may be written again
    for actual, expected in zip(cache.read(0, chunked), cache.read(0, whole), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("part", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_nan_in_a_full_page_reaches_only_the_queries_that_see_it(part, poison):
    tokens, q = normal(2, 16, 1, 8, dtype="f16"), normal(16, 1, 8, dtype="f16")
    expected = reference.attention(q, *tokens, window=2)[0]
    tokens[part, 5, 0, 3] = poison
    out = int8_batch(tokens[:1], tokens[1:], [16], page_size=16).attend(q, window=2)[0]
    assert np.isnan(out[5:7]).all()
    assert_close(np.delete(out, [5, 6], 0), np.delete(expected, [5, 6], 0), "bf16")


@settings(max_examples=settings.default.max_examples // 5)
@given(data=st.data())
def test_any_history_of_forks_cuts_and_half_written_steps(data):
    cache, numbers = scrambled_cache(2, 1, 2, 1024, "int8", page_size=16), np.random.default_rng(0)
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
            np.testing.assert_allclose(cache.read(layer, sequence), (expected, -expected), atol=0.02)
    for sequence in tokens:
        cache.free(sequence)
    assert cache.nbytes == 0


def test_its_size():
    cache = octavo.KVCache(2, 2, 128, 128, "int8")
    step = cache.extend([sequence := cache.new_sequence()], [128])
    assert cache.nbytes * 8 / (2 * step.tokens * 2 * 256) == 8.375  # bits for each number
    cache.truncate(sequence, 1)
    assert cache.nbytes == 2 * 2 * 64 * 256 * (8.375 + 16) / 8


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": ("int8", "f16")}, "both"), ({"page_size": 320}, "at most 256"), ({"values_in_keys": True}, "float")],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        octavo.KVCache(1, 1, 8, 64, **{"dtype": "int8"} | options)
