"""Layers with sliding windows, compared with a cache that keeps every token."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.batches import scrambled_cache
from support.numbers import assert_same_bits, normal

import octavo

WINDOWS = [70, None, 5]


def add_tokens(cache, sequences, counts, seed=0, windows=None):
    """Each layer's attention, with the cache's own windows unless others are given."""
    step, results = cache.extend(sequences, counts), []
    for layer in range(cache.layers):
        q, k, v = (normal(step.tokens, heads, 16, seed=seed + 3 * layer + n) for n, heads in enumerate((2, 1, 1)))
        cache.write(layer, k, v, step)
        results.append(octavo.attention(q, cache, layer, step, window=windows and windows[layer]))
    return np.stack(results)


@pytest.mark.parametrize(("dtype", "page_size"), [("f32", 16), ("int8", 64), ("f16", 128)])
@given(data=st.data())
def test_any_history_attends_as_if_every_page_were_kept(dtype, page_size, data):
    windowed = scrambled_cache(
        3, 1, 16, 8192, dtype, page_size=page_size, window=WINDOWS, rewind=data.draw(st.sampled_from([0, 99]))
    )
    whole = octavo.KVCache(3, 1, 16, 8192, dtype, page_size=page_size)
    pairs = [(windowed.new_sequence(), whole.new_sequence())]
    for seed, change in enumerate(
        data.draw(st.lists(st.sampled_from(["extend", "extend", "fork", "cut"]), max_size=12))
    ):
        ours, theirs = data.draw(st.sampled_from(pairs))
        if change == "fork" and len(pairs) < 3:
            pairs.append((windowed.fork(ours), whole.fork(theirs)))
        elif change == "cut":
            length = data.draw(st.just(0) | st.integers(windowed.shortest(ours), whole.length(theirs)))
            windowed.truncate(ours, length)
            whole.truncate(theirs, length)
        counts, (mine, others) = [data.draw(st.sampled_from([0, 1, 37, 200])) for _ in pairs], zip(*pairs, strict=True)
        assert_same_bits(add_tokens(windowed, mine, counts, seed), add_tokens(whole, others, counts, seed, WINDOWS))
        assert_same_bits(windowed.read(0, ours)[1], whole.read(0, theirs)[1][-70:])
    for ours, _ in pairs:
        windowed.free(ours)
    assert windowed.nbytes == 0


def test_a_sequence_may_outgrow_the_capacity_if_every_layer_has_a_window():
    cache = octavo.KVCache(2, 1, 16, 256, window=64)
    sequence = cache.new_sequence()
    for count in [256, *[100] * 30]:
        add_tokens(cache, [sequence], [count])
    with pytest.raises(octavo.CacheFull):
        cache.extend([sequence], [200])
    assert (cache.length(sequence), len(cache.read(1, sequence)[0])) == (3256, 64)


def test_windowed_layers_hold_only_their_pages_and_a_graph_follows_them():
    cache, plain = octavo.KVCache(3, 1, 16, 4096, window=WINDOWS), octavo.KVCache(3, 1, 16, 4096)
    ours, theirs, step = cache.new_sequence(), plain.new_sequence(), cache.new_step(1, 1)
    x, out = np.zeros((2, 1, 1, 16), np.float32)
    with octavo.Graph() as graph:
        for layer in 2, 1, 0:
            cache.write(layer, x, x, step)
            octavo.attention(x, cache, layer, step, out=out)
    for x[:] in normal(640, 1, 1, 16):
        cache.extend([ours], [1], out=step)
        graph.replay()
        plain.write(0, x, x, plain_step := plain.extend([theirs], [1]))
        assert_same_bits(out, octavo.attention(x, plain, 0, plain_step, window=70))
    assert cache.nbytes == (3 + 10 + 2) * cache.page_nbytes // 3


def test_what_reaches_past_a_window_is_refused():
    cache = octavo.KVCache(3, 1, 16, 1024, window=WINDOWS)
    add_tokens(cache, [sequence := cache.new_sequence()], [300])
    add_tokens(cache, [sequence], [1])
    with pytest.raises(ValueError, match="0 or at least 256"):
        cache.truncate(sequence, 255)
    step = cache.extend([sequence], [0])
    for options in {"window": 6}, {"window": (-1, 0)}, {"query_offset": -1}:
        for op in octavo.attention, octavo.attention_scores:
            with pytest.raises(ValueError, match="window of 5"):
                op(normal(0, 1, 16), cache, 2, step, **options)
    for window in 0, [5], 1.5:
        with pytest.raises((ValueError, TypeError), match="window"):
            octavo.KVCache(2, 1, 16, 64, window=window)


def saved_example(dtype):
    cache = octavo.KVCache(3, 1, 16, 1024, dtype, window=WINDOWS)
    waves = np.sin(np.arange(270 * 16)).round(2).reshape(270, 1, 16).astype(np.float16)
    step = cache.extend([sequence := cache.new_sequence()], [270])
    for layer in range(3):
        cache.write(layer, waves, -waves, step)
    return cache, sequence


@pytest.mark.parametrize("dtype", ["f16", "int4"])
def test_a_saved_sequence_goes_on_as_the_original_does(tmp_path, dtype):
    cache, sequence = saved_example(dtype)
    cache.save(sequence, tmp_path / "state")
    other = scrambled_cache(3, 1, 16, 1024, dtype, window=WINDOWS)
    assert_same_bits(add_tokens(other, [other.load(tmp_path / "state")], [90]), add_tokens(cache, [sequence], [90]))
    for window in None, 70:
        with pytest.raises(octavo.BadCacheFile, match="its windows is '70 0 5'"):
            octavo.KVCache(3, 1, 16, 1024, dtype, window=window).load(tmp_path / "state")


def test_a_file_of_format_2_still_opens():
    cache, sequence = saved_example("int4")
    loaded = cache.load(Path(__file__).parent / "format-2/windows.safetensors")
    assert_same_bits(add_tokens(cache, [loaded], [3]), add_tokens(cache, [sequence], [3]))
