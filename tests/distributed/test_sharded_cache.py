"""A sharded cache gives the results of one process, with an even share of the pages on each rank."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.gpu import DEVICE
from support.numbers import assert_close, assert_same_bits, assert_same_state, error, normal, tensor
from support.ranks import results_on_ranks
from support.sessions import DIM, HEADS, KV_HEADS, append, attend, new_cache, session

import octavo
from octavo import reference
from octavo.distributed.ranks import Ranks

CACHES = {
    "f32": {"dtype": "f32"},
    "f16, small pages": {"dtype": "f16", "page_size": 16},
    "bf16, large pages": {"dtype": "bf16", "page_size": 128},
    "int8": {"dtype": "int8"},
    "int8 and int4, small pages": {"dtype": ("int8", "int4"), "page_size": 32},
    "MLA": {"dtype": "f32", "values_in_keys": True, "value_dim": 16, "page_size": 32},
    "a window in one layer": {"dtype": "f32", "window": [100, None]},
}


def assert_like_one_process(on_each_rank, expected, tolerance):
    for results in on_each_rank:
        assert results.keys() == expected.keys()
        for name, arrays in results.items():
            for array, first, alone in zip(arrays, on_each_rank[0][name], expected[name], strict=True):
                assert_same_bits(array, alone if name[0] == "read" else first)
                assert_close(array, alone, tolerance)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", CACHES)
def test_every_rank_gets_what_one_process_does(name, size):
    options = CACHES[name]
    tolerance = "f32" if options["dtype"] in ("f32", "f16") else "bf16"  # the others round the softmax's weights
    expected = session(None, options)
    assert_like_one_process(results_on_ranks(size, session, options), expected, tolerance)


@pytest.mark.gpu
def test_triton_gives_the_same():
    arguments = {"dtype": "int8", "page_size": 16, "device": DEVICE}, 8, 3
    expected = session(None, *arguments)
    assert_like_one_process(results_on_ranks(2, session, *arguments, gpu=True), expected, "f16")


@pytest.mark.parametrize("size", [1, 3])
def test_windows_give_up_pages_and_match_the_reference(size):
    q, k, v = normal(900, HEADS, DIM), normal(900, KV_HEADS, DIM, seed=1), normal(900, KV_HEADS, DIM, seed=2)
    sinks, slopes = normal(HEADS), np.float32([0.5, 0.1, 0.01, 0])

    def run(rank):
        cache, outputs = new_cache(rank, 384, dtype="f32", window=100), []
        sequence = cache.new_sequence()
        for start in range(0, 900, 60):
            step, rows = cache.extend([sequence], [60]), slice(start, start + 60)
            cache.write(0, tensor(k[rows]), tensor(v[rows]), step)
            outputs.append(octavo.attention(tensor(q[rows]), cache, 0, step, sinks=sinks, alibi_slopes=slopes))
        return torch.cat(outputs).numpy()

    for output in results_on_ranks(size, run):
        assert_close(output, reference.attention(q, k, v, window=100, sinks=sinks, alibi_slopes=slopes)[0])


def test_each_rank_holds_an_even_share_of_long_and_of_short_sequences():
    def run(rank):
        cache, sizes = new_cache(rank, 12 * 64), []
        for counts in [768], [3] * 12, [64 * 5, 64, 64 * 4, 128]:
            sequences = [cache.new_sequence() for _ in counts]
            append(cache, sequences, counts)
            sizes.append(cache.nbytes / cache.page_nbytes)
            for sequence in sequences:
                cache.free(sequence)
        return sizes, cache.free_pages, cache.capacity

    assert results_on_ranks(3, run) == [([4, 4, 4], 12, 768)] * 3


def test_a_layer_takes_one_collective_whose_size_does_not_follow_the_context(monkeypatch):
    sent, swap = [], Ranks.swap
    monkeypatch.setattr(Ranks, "swap", lambda self, out, into: sent.append(out[0].nbytes) or swap(self, out, into))

    def run(rank):
        cache, sizes = new_cache(rank), []
        sequence = cache.new_sequence()
        for count in 10, 4000:
            append(cache, [sequence], [count])
            step = append(cache, [sequence], [1])
            sent.clear()
            attend(cache, step)
            sizes.append(sent.copy())
        return sizes

    assert results_on_ranks(2, run) == [[[640], [640]]] * 2  # 4 heads of 33 floats, a header and padding


def test_graphs_and_streams_follow_the_step():
    def run(rank):
        cache, outputs = new_cache(rank, dtype="f32"), []
        sequences, step = [cache.new_sequence(), cache.new_sequence()], cache.new_step(3, 2)
        q, out = normal(3, HEADS, DIM), np.empty((2, 3, HEADS, DIM), np.float32)
        append(cache, sequences, [126, 3])
        with octavo.Graph() as graph:
            for layer in range(2):
                octavo.attention(q, cache, layer, step, out=out[layer])
        for _ in range(4):
            append(cache, sequences, [1, 1], out=step)
            graph.replay()
            outputs.append(out.copy())
        with octavo.Stream() as stream:
            for _ in range(4):
                outputs.append(octavo.attention(q, cache, 0, append(cache, sequences, [2, 1])))
        stream.synchronize()
        return outputs

    expected = run(None)
    for outputs in results_on_ranks(2, run):
        for output, alone in zip(outputs, expected, strict=True):
            assert_close(output, alone)


def test_sparse_decode_finds_a_needle_with_the_whole_budget_shared_out():
    k, v = normal(4096, KV_HEADS, DIM, seed=1), normal(4096, KV_HEADS, DIM, seed=2)
    k[2000] *= 5
    q, slopes = k[2000:2001].repeat(2, 1), np.full(HEADS, 0.001, np.float32)

    def run(rank):
        cache = new_cache(rank, dtype="f32")
        sequence = cache.new_sequence()
        for rows in slice(4095), slice(4095, None):
            cache.write(0, k[rows], v[rows], step := cache.extend([sequence], [len(k[rows])]))
        options = {"sparse": octavo.Sparse(tokens=768), "alibi_slopes": slopes, "return_lse": True}
        return *octavo.attention(q, cache, 0, step, **options), cache.chosen_pages(0, sequence)

    (out, lse, even), (_, _, odd) = results_on_ranks(2, run)
    chosen = np.hstack([even, odd])
    assert chosen.shape == (KV_HEADS, 12) and all({0, 2000 // 64, 63} <= set(pages) for pages in chosen.tolist())
    mask = (np.arange(4096)[:, None] // 64 == chosen[:, None]).any(-1).repeat(2, 0)[None]
    assert_same_state((out, lse), reference.attention(q, k, v, mask=mask, alibi_slopes=slopes))


@pytest.mark.parametrize("name", ["f16, small pages", "int8", "MLA", "a window in one layer"])
def test_files_are_those_of_one_process(name, tmp_path):
    def run(rank, source, destination):
        cache = new_cache(rank, **CACHES[name])
        sequence = cache.load(source) if source else cache.new_sequence()
        output, _ = attend(cache, append(cache, [sequence], [2100 if source else 333]))
        cache.save(sequence, tmp_path / destination)
        return output

    run(None, None, "start")
    expected = run(None, tmp_path / "start", "alone")
    for output in results_on_ranks(3, run, tmp_path / "start", "shared"):
        assert error(output, expected) < 1e-3
    assert (tmp_path / "shared").read_bytes() == (tmp_path / "alone").read_bytes()


def test_the_documented_program_runs():
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text()
    program = page.split("```py\n")[1].split("```")[0].replace('dist.init_process_group("gloo")', "")

    def run(rank):
        exec(program, names := {})
        return names["out"]

    assert_same_bits(*results_on_ranks(2, run))
