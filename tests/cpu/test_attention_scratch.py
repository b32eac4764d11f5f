"""Attention's kernels stay within the scratch that their launches state, at the largest sizes that ops accept."""

import ctypes

import numpy as np
import pytest

import octavo
from octavo.cpu.attention import attention_mass, merging
from octavo.cpu.attention import launches as attention_launches
from octavo.cpu.runtime.launch import SCRATCH_BYTES
from octavo.cpu.sparse import launches as sparse_launches

ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
UNTOUCHED = 0xA5
SIZES = [(1024, 1024), (1023, 1), (1, 1009), (5, 7)]


class Watched:
    """Stands in for a kernel, and runs it on scratch of its own, which shows how far the kernel wrote."""

    def __init__(self, function, stated):
        self.stated = stated
        self.scratch = np.full(2 * SCRATCH_BYTES, UNTOUCHED, np.uint8)
        kernel = ENTRY(function)
        self.entry = ENTRY(lambda arguments, item, _: kernel(arguments, item, self.scratch.ctypes.data))

    @property
    def used(self):
        touched = np.flatnonzero(self.scratch != UNTOUCHED)
        return touched[-1] + 1 if len(touched) else 0


@pytest.fixture(autouse=True)
def watch_scratch(monkeypatch, use_threads):
    use_threads(1)  # which makes the largest query tiles, and lets a launch's items share one buffer
    watched = []

    def watching(make_launch):
        def make_watched_launch(function, *arguments, scratch):
            watched.append(Watched(function, scratch))
            address = ctypes.cast(watched[-1].entry, ctypes.c_void_p).value
            return make_launch(address, *arguments, scratch=scratch)

        return make_watched_launch

    for module in attention_launches, sparse_launches:
        monkeypatch.setattr(module, "planned_launch", watching(module.planned_launch))
    for module in attention_mass, merging:
        monkeypatch.setattr(module, "launch", watching(module.launch))
    yield
    sizes = [(each.used, each.stated) for each in watched]
    assert any(used for used, _ in sizes)
    assert [(used, stated) for used, stated in sizes if used > stated] == []


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", ["f32", "int8"])
@pytest.mark.parametrize(("dim", "value_dim"), SIZES)
def test_a_cache_dense_and_sparse(dtype, dim, value_dim):
    cache = octavo.KVCache(layers=1, kv_heads=1, head_dim=dim, value_dim=value_dim, capacity=1024, dtype=dtype)
    sequence = cache.new_sequence()
    for tokens in 900, 4:
        step = cache.extend([sequence], [tokens])
        cache.write(0, normal(tokens, 1, dim), normal(tokens, 1, value_dim), step)
    q = normal(4, 200, dim)
    octavo.attention_scores(q, cache, 0, step)
    octavo.attention(q, cache, 0, step, sparse=octavo.Sparse(0.5, max_queries=4))


@pytest.mark.parametrize(("kv_heads", "group"), [(1, 800), (64, 3)])
@pytest.mark.parametrize(("dim", "value_dim"), SIZES)
def test_a_callers_pages(kv_heads, group, dim, value_dim):
    keys, values = normal(1, 70, kv_heads, dim), normal(1, 70, kv_heads, value_dim)
    values[0, 0] = np.nan  # hidden by the window, so that the NaN-safe pass runs too
    out = octavo.paged_attention(normal(1, kv_heads * group, dim), keys, values, None, [70], window=69)
    assert np.isfinite(out).all()


@pytest.mark.parametrize(("states", "width"), [(merging.MAX_STATES, 16), (merging.MAX_STATES, 1), (2, (1 << 17) - 1)])
def test_merging_states(states, width):
    octavo.merge_states([normal(1, width)] * states, [normal(1)] * states)


def test_the_most_states_of_the_widest_rows_fit():
    octavo.merge_states([normal(1, 1 << 17)], [normal(1)])
    assert merging.scratch_bytes(merging.MAX_STATES, 1 << 17) <= SCRATCH_BYTES
