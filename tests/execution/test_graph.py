"""Capturing ops in a Graph, and replaying and updating it."""

import asyncio
import contextvars
import gc
import threading

import numpy as np
import pytest
import torch
from support.batches import scrambled_cache
from support.numbers import assert_close, assert_same_bits, normal

import octavo
from octavo import reference
from octavo.execution import dispatch


def test_every_op_is_recorded_not_run_and_replays_on_the_arrays_as_they_are():
    def ops(x, k, v):
        rows, cos, slots = x.reshape(3, 16), normal(3, 4), np.int32([5, 0, 2])
        octavo.rms_norm(rows, normal(16), out=rows)
        octavo.Linear(normal(16, 16))(rows, out=rows)
        octavo.MLP(normal(9, 16), normal(9, 16, seed=1), normal(16, 9, scale=0.01))(rows, out=rows)
        octavo.rope(x, cos, cos, np.int32([2, 1, 0]), out=x)
        octavo.write_slots(x, x, k, v, slots)
        octavo.append_tokens(x, x, k, v, None, np.int32([4]))
        octavo.copy_pages([k, v], np.int32([0]), np.int32([1]))
        out, lse = octavo.paged_attention(x, k, v, None, np.int32([4]), return_lse=True, out=np.empty_like(x))
        octavo.merge_states([out, x], [lse, lse], out=x)
        octavo.add(x, octavo.read_slots(k, v, slots, out=(np.empty_like(x), np.empty_like(x)))[1], out=x)

    eager, captured = ([normal(3, 2, 8), *normal(2, 2, 4, 2, 8)] for _ in range(2))
    with octavo.Graph() as graph:
        ops(*captured)
    assert_same_bits(captured[0], eager[0])
    gc.collect()
    for _ in range(3):
        ops(*eager)
        graph.replay()
        for actual, expected in zip(captured, eager, strict=True):
            assert_same_bits(actual, expected)


def test_replay_reads_lengths_and_tables_afresh_and_checks_them():
    (k, v), q, table, lengths = normal(2, 400, 16, 2, 8), normal(1, 4, 8), np.zeros((1, 400), np.int32), np.int32([10])
    before, after, out = np.zeros(1, np.float32), np.zeros(1, np.float32), np.empty_like(q)
    with octavo.Graph() as graph:
        octavo.add(before, np.ones(1, np.float32), out=before)
        octavo.paged_attention(q, k, v, table, lengths, out=out)
        octavo.add(after, np.ones(1, np.float32), out=after)
    lengths[0], table[0] = 5000, np.arange(400)[::-1]
    graph.replay()
    expected = octavo.paged_attention(q, k, v, table, lengths)
    assert_same_bits(out, expected)
    table[0, 300] = 400
    with pytest.raises(ValueError, match=r"page_table\[0, 300\] is 400"):
        graph.replay()
    assert_same_bits(out, expected)
    assert (before.item(), after.item()) == (2, 1)


class Decoding:
    """A cache, a reusable step, and a graph that applies RoPE, writes the keys and attends."""

    def __init__(self, **options):
        self.cache = scrambled_cache(1, 2, 8, 4096, "f32", page_size=16, **options)
        self.step, (self.q, self.k, self.out) = self.cache.new_step(6, 4), normal(3, 6, 2, 8)
        angles = normal(1100, 4)
        self.tables = np.cos(angles), np.sin(angles)
        with octavo.Graph() as self.graph:
            octavo.rope(self.k, *self.tables, self.step.positions, out=self.k)
            self.cache.write(0, self.k, self.k, self.step)
            _, self.lse = octavo.attention(self.q, self.cache, 0, self.step, return_lse=True, out=self.out)

    def advance(self, sequences, counts):
        self.cache.extend(sequences, counts, out=self.step)
        self.graph.replay()


@pytest.mark.parametrize("values_in_keys", [False, True])
def test_one_graph_serves_a_thousand_tokens_while_sequences_grow_join_and_leave(values_in_keys):
    run, generator = Decoding(values_in_keys=values_in_keys), np.random.default_rng(0)
    keys = {run.cache.new_sequence(): normal(0, 2, 8)}
    for number in range(1000):
        if number % 70 == 10:
            keys[run.cache.fork(next(iter(keys)))] = next(iter(keys.values()))
        elif number % 70 == 30:
            keys[run.cache.new_sequence()] = normal(0, 2, 8)
        while len(keys) > (3 if number % 100 else 1):
            run.cache.free(leaving := list(keys)[1])
            del keys[leaving]
        run.q[:], run.k[:] = fresh = generator.standard_normal((2, 6, 2, 8), np.float32)
        counts = [1, *generator.integers(3, size=len(keys) - 1)]
        run.advance(keys, counts)
        for sequence, count, start in zip(keys, counts, run.step.query_starts, strict=False):
            rows, positions = slice(start, start + count), len(keys[sequence]) + np.arange(count)
            keys[sequence] = np.concatenate([keys[sequence], reference.rope(fresh[1, rows], *run.tables, positions)])
            if number % 9 == 0:
                assert_close(run.out[rows], reference.attention(run.q[rows], keys[sequence], keys[sequence])[0])
        assert not run.out[sum(counts) :].any()
        assert (run.lse[sum(counts) :] == -np.inf).all()


def test_a_stale_step_stops_a_replay_until_it_is_refilled():
    run = Decoding()
    a, b = run.cache.new_sequence(), run.cache.new_sequence()
    run.advance([a], [2])
    run.cache.fork(a)
    with pytest.raises(octavo.StaleStep, match="forked"):
        run.graph.replay()
    run.cache.free(a)
    with pytest.raises(octavo.StaleStep, match="freed"):
        run.graph.replay()
    run.advance([b], [1])
    run.advance([run.cache.new_sequence()], [1])
    run.cache.free(b)  # which has left the step
    run.graph.replay()
    assert_close(run.out[0], run.k[0])


def test_a_step_refuses_more_than_it_has_room_for():
    run = Decoding()
    sequences = [run.cache.new_sequence() for _ in range(5)]
    for members, counts in (sequences, [1] * 5), (sequences[:1], [7]):
        with pytest.raises(ValueError, match="room for 6 tokens in 4 sequences"):
            run.advance(members, counts)
    with pytest.raises(ValueError, match="new_step"):
        run.cache.extend(sequences[:1], [1], out=run.cache.extend([], []))
    assert run.cache.nbytes == 0
    run.advance(sequences[:1], [3])
    with pytest.raises(ValueError, match="step has 3 tokens"):
        octavo.attention(run.q[:2], run.cache, 0, run.step)


def test_a_queued_replay_finishes_before_its_step_is_refilled():
    run, stream, gate = Decoding(), octavo.Stream(), octavo.Event()
    sequence = run.cache.new_sequence()
    gate.wait(stream)
    threading.Timer(0.05, gate.record).start()
    with stream:
        for _ in range(3):
            run.advance([sequence], [1])
    stream.synchronize()
    assert len(run.cache.read(0, sequence)[0]) == 3


def test_an_update_swaps_the_arguments_or_changes_nothing():
    x, y, out = normal(3), normal(500), np.zeros(500, np.float32)
    with octavo.Graph() as graph:
        octavo.add(x, x, out=out[:3])
    with graph.update():
        octavo.add(y, y, out=out)
    assert not out.any()
    for calls, message in [
        (lambda: None, "call 1 was add and is nothing"),
        (lambda: octavo.rms_norm(x, x, out=out[:3]), "call 1 was add and is rms_norm"),
        (lambda: [octavo.add(x, x, out=x) for _ in range(2)], "call 2 was nothing and is add"),
        (lambda: octavo.add(x, y, out=x), "broadcast"),
    ]:
        with pytest.raises(ValueError, match=message), graph.update():
            calls()
    graph.replay()
    assert_same_bits(out, 2 * y)


def test_a_graph_can_be_captured_in_another():
    x = np.ones(1, np.float32)
    with octavo.Graph() as inner:
        octavo.add(x, x, out=x)
    with octavo.Graph() as outer:
        inner.replay()
        inner.replay()
    outer.replay()
    assert x.item() == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: octavo.add(normal(3), normal(3)), "add needs out="),
        (lambda: octavo.write_slots(normal(1, 1, 8), None, normal(1, 4, 1, 8), None, [0]), "slots must be an array"),
        (lambda: octavo.Graph().__enter__(), "another capture"),
        (lambda: octavo.Stream().__enter__(), "Stream"),
        (lambda: octavo.Event().record(), "Event"),
    ],
)
def test_what_a_replay_could_not_honour_is_refused(call, message):
    graph = octavo.Graph()
    with pytest.raises((ValueError, TypeError), match=message), graph:
        call()
    with pytest.raises(ValueError, match="not been captured"):
        graph.replay()
    assert_same_bits(octavo.add(normal(3), normal(3)), 2 * normal(3))


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda x: x.set_(x.clone())], ids=["shared", "set"])
def test_a_tensor_that_has_moved_is_an_error_until_it_is_captured_again(move):
    x, out = torch.ones(1 << 20), torch.empty(1 << 20)
    with octavo.Graph() as inner:
        octavo.add(x, x, out=out)
    with octavo.Graph() as outer:
        inner.replay()
    move(x).fill_(2)
    for graph in inner, outer:
        with pytest.raises(ValueError, match="captured as x has moved"):
            graph.replay()
    with inner.update():
        octavo.add(x, x, out=out)
    inner.replay()
    assert (out == 4).all()


@pytest.mark.parametrize("block", [octavo.Graph, octavo.Stream])
def test_a_block_reaches_no_task_or_thread_that_is_started_inside_it(block):
    x = np.ones(3, np.float32)

    def runs_at_once():
        return dispatch.destination() is None and octavo.add(x, x)[0] == 2

    async def in_a_task():
        return runs_at_once()

    async def main():
        with block():
            results = [await asyncio.to_thread(runs_at_once), await asyncio.create_task(in_a_task())]
            later, copied = asyncio.create_task(in_a_task()), contextvars.copy_context()
            assert dispatch.destination() is not None
        return [*results, await later, copied.run(runs_at_once)]

    assert asyncio.run(main()) == [True] * 4
