"""KVCache's bookkeeping: steps, capacity, copy-on-write, stale steps and bad arguments."""

import itertools

import numpy as np
import pytest
import torch
from support.batches import Batch
from support.numbers import DTYPES, assert_close, assert_same_bits, normal

import octavo
from octavo import reference


def small_cache(capacity=64):
    return octavo.KVCache(2, 1, 4, capacity, "f32", page_size=16)


def append(cache, sequence, count, layers=(0, 1)):
    step = cache.extend([sequence], [count])
    for layer in layers:
        cache.write(layer, normal(count, 1, 4), normal(count, 1, 4, seed=1), step)
    return step


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "value_dim", "page_size"), [(5, 19, 16), (64, 64, 64), (80, 48, 128)])
@pytest.mark.every_device
def test_reading_gives_back_what_was_written(target, dtype, dim, value_dim, page_size):
    batch = Batch.random([700, 0, 65, 1], [301, 0, 1, 1], dtype, 3, dim, value_dim, page_size=page_size)
    for sequence, *given in zip(batch.sequences, batch.keys, batch.values, strict=True):
        for actual, expected in zip(batch.cache.read(1, sequence), given, strict=True):
            assert_same_bits(actual, expected)


def test_a_step_describes_its_tokens():
    cache = small_cache()
    a, b, c = (cache.new_sequence() for _ in range(3))
    append(cache, c, 5)
    step = cache.extend([a, b, c], [3, 0, 2])
    assert (step.tokens, step.positions.tolist()) == (5, [0, 1, 2, 5, 6])
    assert (step.lengths.tolist(), step.query_starts.tolist()) == ([3, 0, 7], [0, 3, 3, 5])
    assert (cache.free_pages, cache.nbytes) == (2, 2 * 2 * 16 * (4 + 16) * 4)


@pytest.mark.every_device
def test_a_step_without_sequences():
    cache = small_cache()
    step = cache.extend([], [])
    cache.write(0, normal(0, 1, 4), normal(0, 1, 4), step)
    assert octavo.attention(normal(0, 2, 4), cache, 0, step).shape == (0, 2, 4)
    assert step.positions.shape == (0,)


def test_offsets_pass_four_gigabytes():
    cache, (q, k, v) = octavo.KVCache(80, 8, 128, 1 << 16), normal(3, 70, 8, 128, dtype="f16")
    step = cache.extend([cache.new_sequence()], [70])
    for layer in 79, 79 - 16, 79 - 64:  # these layers would alias each other if offsets wrapped at 32 bits
        cache.write(layer, k, v if layer == 79 else -v, step)
    assert_close(octavo.attention(q, cache, 79, step), reference.attention(q, k, v)[0], "f16")


@pytest.mark.every_device
def test_a_full_cache_changes_nothing():
    cache = small_cache()
    a, b = cache.new_sequence(), cache.new_sequence()
    step = append(cache, a, 40)
    assert cache.can_extend([a, b], [8, 16])
    assert not cache.can_extend([a, b], [9, 16])
    with pytest.raises(octavo.CacheFull, match="need 2 pages of 16, but 1 of 4 are free"):
        cache.extend([a, b], [9, 16])
    assert (cache.length(a), cache.length(b), cache.free_pages) == (40, 0, 1)
    assert octavo.attention(normal(40, 1, 4), cache, 0, step).shape == (40, 1, 4)


def test_a_fork_costs_a_page_only_when_it_writes_to_a_shared_one():
    cache = small_cache()
    append(cache, parent := cache.new_sequence(), 40)
    child = cache.fork(parent)
    assert cache.free_pages == 1
    cache.extend([parent, child], [1, 1])
    assert cache.free_pages == 0


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda cache, a: cache.extend([a], [0]), "extended"),
        (lambda cache, a: cache.truncate(a, 1), "truncated"),
        (lambda cache, a: cache.free(a), "freed"),
    ],
)
@pytest.mark.every_device
def test_a_step_goes_stale_with_its_own_sequences_only(change, word):
    cache, x = small_cache(), normal(3, 1, 4)
    a, b = cache.new_sequence(), cache.new_sequence()
    stale, fresh = append(cache, a, 3), append(cache, b, 3)
    change(cache, a)
    for use in lambda step: cache.write(0, x, x, step), lambda step: octavo.attention(x, cache, 0, step):
        use(fresh)
        with pytest.raises(octavo.StaleStep, match=word):
            use(stale)


@pytest.mark.every_device
def test_a_step_cannot_overwrite_tokens_that_a_fork_shares():
    cache = small_cache()
    step = append(cache, parent := cache.new_sequence(), 3)
    cache.fork(parent)
    with pytest.raises(octavo.StaleStep, match="forked"):
        cache.write(0, normal(3, 1, 4), normal(3, 1, 4), step)


@pytest.mark.every_device
def test_unwritten_tokens_never_show_what_a_page_held_before():
    cache = small_cache()
    append(cache, old := cache.new_sequence(), 10)
    cache.free(old)
    append(cache, a := cache.new_sequence(), 3, layers=[0])
    step = append(cache, a, 2)
    for use in (
        lambda: cache.read(1, a),
        lambda: cache.fork(a),
        lambda: octavo.attention(normal(2, 1, 4), cache, 1, step),
    ):
        with pytest.raises(octavo.UnwrittenTokens, match="first 0 have been written in layer 1"):
            use()
    cache.truncate(a, 2)
    cache.extend([a], [1])
    with pytest.raises(octavo.UnwrittenTokens, match="first 2"):
        cache.read(0, a)


def test_freed_and_foreign_sequences_and_steps():
    cache, other = small_cache(), small_cache()
    cache.free(freed := cache.new_sequence())
    cache.new_sequence()
    step = append(other, foreign := other.new_sequence(), 1)
    for sequence, use in itertools.product(
        [freed, foreign], [cache.free, cache.fork, lambda s: cache.extend([s], [1])]
    ):
        with pytest.raises(octavo.UnknownSequence):
            use(sequence)
    with pytest.raises(ValueError, match="another cache"):
        cache.write(0, normal(1, 1, 4), normal(1, 1, 4), step)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache, a, step: cache.extend([a], [-1]), "counts"),
        (lambda cache, a, step: cache.extend([a], [1.5]), "counts"),
        (lambda cache, a, step: cache.extend([a], [1, 1]), "2 counts"),
        (lambda cache, a, step: cache.extend([a, a], [1, 1]), "twice"),
        (lambda cache, a, step: cache.extend(a, 1), "must be lists"),
        (lambda cache, a, step: cache.truncate(a, 4), "length"),
        (lambda cache, a, step: cache.truncate(a, -1), "length"),
        (lambda cache, a, step: cache.read(2, a), "layer"),
        (lambda cache, a, step: cache.write(-1, normal(3, 1, 4), normal(3, 1, 4), step), "layer"),
        (lambda cache, a, step: cache.write(0, normal(2, 1, 4), normal(3, 1, 4), step), "k has shape"),
        (lambda cache, a, step: cache.write(0, -normal(3, 1, 4), normal(3, 1, 5), step), "v has shape"),
        (lambda cache, a, step: cache.write(0, -normal(3, 1, 4), np.ones((3, 1, 4), int), step), "v has dtype"),
    ],
)
@pytest.mark.every_device
def test_a_bad_call_changes_nothing(call, message):
    cache = small_cache()
    step = append(cache, a := cache.new_sequence(), 3)
    with pytest.raises((ValueError, TypeError), match=message):
        call(cache, a, step)
    assert_same_bits(cache.read(0, a)[0], normal(3, 1, 4))
    assert (cache.free_pages, step.batch.fault) == (3, 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [("layers", 0), ("kv_heads", "8"), ("head_dim", 1025), ("capacity", 1 << 40), ("dtype", "f64"), ("page_size", 48)],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        octavo.KVCache(**{"layers": 1, "kv_heads": 1, "head_dim": 4, "capacity": 64, name: value})


def test_a_dtype_may_be_named_as_numpy_or_torch_do():
    cache = octavo.KVCache(1, 1, 4, 64, (np.float16, torch.bfloat16))
    assert [part.dtype for part in cache.read(0, cache.new_sequence())] == [DTYPES["f16"], DTYPES["bf16"]]
