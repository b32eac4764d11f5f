"""Graphs and streams, on tensors."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from support.gpu import HAS_GPU, needs_gpu, unseen
from support.plain_torch import assert_near, attend

import octavo
from octavo.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@contextmanager
def never_waiting():
    """Make torch raise if the host waits for the GPU."""
    if HAS_GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if HAS_GPU:
            torch.cuda.set_sync_debug_mode("default")


class Decoding:
    """Two layers, each of whose tokens serves as its own query, key and value."""

    def __init__(self, dtype="f16"):
        self.cache, self.mask = octavo.KVCache(2, 2, 16, 4096, dtype, page_size=16), torch.ones(900, dtype=torch.bool)
        self.step, (self.x, self.turned, *self.outs) = self.cache.new_step(20, 3), torch.zeros(4, 20, 2, 16).half()
        self.tables = torch.ones(2000, 8), torch.zeros(2000, 8)
        with octavo.Graph() as self.graph:
            self.layers()

    def layers(self):
        octavo.rope(self.x, *self.tables, self.step.positions, out=self.turned)
        for layer, out in enumerate(self.outs):
            self.cache.write(layer, self.turned, self.turned, self.step)
            octavo.attention(self.turned, self.cache, layer, self.step, mask=self.mask, out=out)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f16", 3e-3), ("int8", 0.06)])
def test_one_graph_follows_sequences_that_grow_join_and_leave(dtype, tolerance):
    run = Decoding(dtype)
    tokens = {run.cache.new_sequence(): run.x[:0].clone()}
    assert not run.outs[0].any()
    for number in range(70 if HAS_GPU else 5):
        if number % 4 == 1:
            tokens[run.cache.fork(next(iter(tokens)))] = next(iter(tokens.values()))
        elif len(tokens) == 3:
            run.cache.free(leaving := list(tokens)[1])
            del tokens[leaving]
        counts = [11, 1, 0][: len(tokens)]
        with never_waiting():
            run.x.normal_()
            run.cache.extend(tokens, counts, out=run.step)
            run.graph.replay() if number % 3 else run.layers()
        for sequence, count, start in zip(tokens, counts, np.cumsum([0, *counts]), strict=False):
            new = run.x[start : start + count]
            assert run.step.positions[start : start + count].tolist() == [
                len(tokens[sequence]) + n for n in range(count)
            ]
            tokens[sequence] = past = torch.cat([tokens[sequence], new])
            assert_near(run.outs[1][start : start + count], attend(new, past, past, causal=True)[0], tolerance)
        assert not run.outs[1][sum(counts) :].any()


def test_a_failed_check_stops_a_replay_after_the_ops_before_it():
    run = Decoding()
    run.cache.write(0, *torch.ones(2, 900, 2, 16), run.cache.extend([sequence := run.cache.new_sequence()], [900]))
    run.cache.extend([sequence], [1], out=run.step)
    run.x.fill_(7)
    with pytest.raises(ValueError, match="mask's last axis"):
        run.graph.replay()
    assert (run.cache.read(0, sequence)[0][900] == 7).all() and not run.outs[0].any()
    run.cache.free(sequence)
    with pytest.raises(octavo.StaleStep):
        run.graph.replay()


@pytest.mark.parametrize("on_host", [False, True])
def test_replay_reads_lengths_and_tables_afresh(on_host):
    (k, v), (q, out) = torch.randn(2, 40, 16, 1, 16).half(), torch.randn(2, 1, 4, 16).half()
    table, lengths = (np.int32(x) if on_host else unseen(x) for x in ([[0] * 40], [10]))
    with octavo.Graph() as graph:
        octavo.paged_attention(q, k, v, table, lengths, out=out)
    for array, values in (table, [list(range(39, -1, -1))]), (lengths, [630]):
        getattr(array, "tensor", array)[:] = values if on_host else torch.tensor(values)
    graph.replay()
    assert_near(out, attend(q, k.flip(0).flatten(0, 1)[:630], v.flip(0).flatten(0, 1)[:630])[0], 1e-3)
    with graph.update():
        octavo.paged_attention(q, k, v, None, np.int32([3]), out=out)
    graph.replay()
    assert_near(out, attend(q, k[0, :3], v[0, :3])[0], 2e-3)


def test_every_op_can_be_captured_and_runs_only_on_replay():
    weights, cos, slots, pages = torch.randn(3, 32, 32).half() / 6, torch.rand(3, 8), unseen([5, 0, 2]), unseen([0, 1])
    linear, mlp = octavo.Linear(weights[0], weights[1, 0]), octavo.MLP(*weights)

    def ops(x, k, v):
        rows = x.view(3, 32)
        mlp(linear(octavo.rms_norm(rows, weights[2, 0], out=rows), out=rows), out=rows)
        octavo.write_slots(octavo.rope(x, cos, cos, out=x), x, k, v, slots)
        octavo.append_tokens(x, x, k, v, None, slots[:1])
        octavo.copy_pages([k, v], pages[:1], pages[1:])
        out, lse = octavo.paged_attention(x, k, v, None, slots[:1], return_lse=True, out=torch.empty_like(x))
        octavo.merge_states([out, x], [lse, lse], out=x)
        octavo.add(x, octavo.read_slots(k, v, slots, out=torch.empty(2, 3, 2, 16).half().unbind())[1], out=x)

    eager = [torch.randn(3, 2, 16).half(), *torch.randn(2, 2, 8, 2, 16).half()]
    captured = [tensor.clone() for tensor in eager]
    with octavo.Graph() as graph:
        ops(*captured)
    for _ in range(2):
        assert all(map(torch.equal, captured, eager))
        with never_waiting():
            ops(*eager)
            graph.replay()
    assert all(map(torch.equal, captured, eager))


def test_a_stream_takes_steps_and_lengths_as_they_were_when_queued():
    run, stream, gate = Decoding(), octavo.Stream(), octavo.Event()
    sequence, lengths, pool = run.cache.new_sequence(), unseen([3]), torch.randn(1, 9, 2, 16).half()
    run.x.normal_()
    gate.wait(stream)
    with stream:
        out = octavo.paged_attention(run.x[:1], pool, pool, None, lengths)
        getattr(lengths, "tensor", lengths).add_(1)
        for count in 2, 3:
            step = run.cache.extend([sequence], [count], out=run.step)
            run.cache.write(0, run.x, run.x, step)
    threading.Timer(0.05, gate.record).start()
    assert torch.equal(torch.as_tensor(run.cache.read(0, sequence)[0]), run.x[[0, 1, 0, 1, 2]])
    stream.synchronize()
    assert_near(out, attend(run.x[:1], pool[0, :3], pool[0, :3])[0], 2e-3)


def test_a_cache_made_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        cache, x = octavo.KVCache(1, 1, 8, 256, "int8"), torch.ones(2, 1, 8)
        step = cache.extend([sequence := cache.new_sequence()], [2], out=cache.new_step(2, 2))
        cache.write(0, x, x, step)
    cache.write(0, x, x, cache.extend([cache.fork(sequence)], [2], out=step))
    assert torch.equal(octavo.attention(x, cache, 0, step), x)


@needs_gpu
def test_torchs_own_graph_captures_the_flash_attn_adapter():
    (q, k, v), caches, old = torch.randn(3, 2, 1, 2, 64).half(), torch.randn(2, 2, 900, 2, 64).half(), unseen([5, 9])
    ends, tables = unseen([0, 1, 2]), {"rotary_cos": torch.ones(900, 8), "rotary_sin": torch.zeros(900, 8)}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=old, **tables)
        alone = flash_attn_varlen_func(q[:, 0], k[:, 0], v[:, 0], ends, ends, 1, 1)
    old += 800
    graph.replay()
    assert torch.equal(caches[0, 1, 809], k[1, 0]) and torch.equal(alone, v[:, 0])
    assert_near(out[1], attend(q[1], *caches[:, 1, :810])[0], 1e-3)


@needs_gpu
def test_torchs_own_graph_may_not_capture_what_it_would_not_follow():
    run = Decoding()
    run.cache.extend([sequence := run.cache.new_sequence()], [1], out=run.step)
    with pytest.raises(ValueError, match=r"use octavo\.Graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        run.layers()
    with pytest.raises(octavo.UnwrittenTokens):
        run.cache.read(0, sequence)


@needs_gpu
def test_ops_follow_torchs_current_stream():
    x = torch.zeros(4, 8)
    with octavo.Graph() as graph:
        octavo.rms_norm(x, torch.ones(8), out=x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x += 5
        graph.replay()
        y = octavo.rms_norm(x, 2 * torch.ones(8))
    side.synchronize()
    assert_near(torch.stack([2 * x, y]), torch.full((2, 4, 8), 2), 1e-5)
