"""Queuing ops on a Stream, and ordering streams with an Event."""

import gc
import threading
import weakref

import numpy as np
import pytest
from support.numbers import assert_close, assert_same_bits, normal
from support.processes import output_of

import octavo
from octavo import reference


@pytest.fixture
def held():
    """A stream that does nothing until `held.release()`."""
    stream, gate = octavo.Stream(), octavo.Event()
    gate.wait(stream)
    stream.release = gate.record
    yield stream
    gate.record()
    stream.synchronize()


def test_ops_return_at_once_and_run_in_order(held):
    x = np.ones(8, np.float32)
    with held:
        for _ in range(600):
            octavo.add(x, np.ones(8, np.float32), out=x)
        doubled = octavo.add(x, x)
    assert not held.query()
    assert (x == 1).all()
    held.release()
    held.synchronize()
    assert held.query()
    assert (doubled == 1202).all()


def test_queued_arguments_stay_alive_until_they_have_been_used(held):
    with held:
        x = normal(64, 300)
        result, watcher = octavo.Linear(normal(50, 300))(x), weakref.ref(x)
    del x
    gc.collect()
    junk = [np.full((64, 300), np.nan, np.float32) for _ in range(50)]
    held.release()
    held.synchronize()
    assert_close(result, reference.linear(normal(64, 300), normal(50, 300)))
    assert watcher() is None
    assert np.isnan(junk).all()


def test_lengths_tables_slots_and_positions_are_copied(held):
    def calls(numbers):
        (k, v), x, table = normal(2, 4, 4, 1, 8), normal(1, 1, 8), numbers.reshape(1, 2)
        octavo.write_slots(x, x, k, v, numbers[:1])
        octavo.copy_pages([k, v], numbers[:1], numbers[1:])
        return k, octavo.paged_attention(
            octavo.rope(x, normal(9, 4), normal(9, 4), numbers[:1]), k, v, table, numbers[1:]
        )

    numbers = np.int32([1, 2])
    expected = calls(numbers)
    with held:
        results = calls(numbers)
    numbers += 1
    held.release()
    held.synchronize()
    for actual, eager in zip(results, expected, strict=True):
        assert_same_bits(actual, eager)


@pytest.mark.parametrize("refilled", [False, True])
def test_many_steps_of_one_sequence_can_be_queued(held, refilled):
    cache, (q, k, v) = octavo.KVCache(1, 1, 8, 256, "f32", page_size=16), normal(3, 90, 1, 8)
    sequence, out, reused = cache.new_sequence(), np.empty_like(q), cache.new_step(1, 1) if refilled else None
    with held:
        for row in map(slice, range(90), range(1, 91)):
            step = cache.extend([sequence], [1], out=reused)
            cache.write(0, k[row], v[row], step)
            octavo.attention(q[row], cache, 0, step, out=out[row])
    held.release()
    held.synchronize()
    assert_close(out, reference.attention(q, k, v)[0])


@pytest.mark.parametrize(
    "use",
    [
        lambda cache, a, step: cache.free(a),
        lambda cache, a, step: cache.truncate(a, 1),
        lambda cache, a, step: cache.fork(a),
        lambda cache, a, step: cache.read(0, a),
        lambda cache, a, step: octavo.attention(normal(5, 1, 8), cache, 0, step),
    ],
)
def test_a_cache_waits_for_queued_work_before_its_pages_are_used_otherwise(held, use):
    cache, x = octavo.KVCache(1, 1, 8, 256, "f32"), normal(5, 1, 8)
    step = cache.extend([a := cache.new_sequence()], [5])
    with held:
        cache.write(0, x, x, step)
        out = octavo.attention(x, cache, 0, step)
    threading.Timer(0.05, held.release).start()
    use(cache, a, step)
    assert held.query()
    assert_close(out, reference.attention(x, x, x)[0])


def test_the_first_error_surfaces_once_and_stops_only_its_own_op(held):
    pool, x = np.zeros((2, 4, 1, 8), np.float32), np.ones((1, 1, 8), np.float32)
    with held:
        for slot in 0, 8, 1, 9, 2:
            octavo.write_slots(x, None, pool, None, [slot])
        held.call(lambda: 1 / 0)
        octavo.write_slots(x, None, pool, None, [3])
    held.release()
    with pytest.raises(ValueError, match="is 8"):
        held.synchronize()
    held.synchronize()
    assert pool[..., 0, 0].tolist() == [[1, 1, 1, 1], [0, 0, 0, 0]]


def test_a_wrong_shape_is_raised_at_the_call(held):
    with held, pytest.raises(ValueError, match="broadcast"):
        octavo.add(normal(2), normal(3))


def test_synchronize_may_leave_calls_pending():
    stream, gate, done = octavo.Stream(), threading.Event(), []
    for function in lambda: done.append(octavo.add(normal(1), normal(1)).item()), gate.wait:
        stream.call(function)
    stream.synchronize(pending=1)
    assert (done, stream.query()) == ([2 * normal(1).item()], False)
    gate.set()


def test_an_event_orders_two_streams(held):
    other, event, x = octavo.Stream(), octavo.Event(), np.ones(4, np.float32)
    with held:
        octavo.add(x, x, out=x)
        event.record()
    with other:
        event.wait()
        result = octavo.add(x, x)
    assert not event.query()
    assert not other.query()
    held.release()
    other.synchronize()
    assert event.query()
    assert (result == 4).all()


def test_a_stream_belongs_to_the_thread_that_entered_it(held):
    results = []
    with held:
        thread = threading.Thread(target=lambda: results.append(octavo.add(normal(3), normal(3))))
        thread.start()
        thread.join()
    assert_same_bits(results[0], 2 * normal(3))


def test_a_model_runs_at_once_inside_a_stream(held, tiny_model):
    llm = octavo.LLM(tiny_model)
    with held:
        results = llm.generate("Hello", 5)
    assert results == llm.generate("Hello", 5)


BUSY = """
    import os, signal, threading, numpy as np, octavo
    layer, x = octavo.Linear(np.ones((2048, 2048), np.float32)), np.ones((900, 2048), np.float32)
    stream = octavo.Stream()
    out = layer(x)
    with stream:
        for _ in range(100_000):  # over an hour of work
            layer(x, out=out)
"""


def test_the_interpreter_exits_without_finishing_the_queue():
    assert output_of(BUSY + "    print(stream.query())") == "False"


def test_ctrl_c_interrupts_a_wait():
    ending = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        stream.synchronize()
    except KeyboardInterrupt:
        print("interrupted")
    """
    assert output_of(BUSY + ending) == "interrupted"


def test_a_forked_child_is_told_of_lost_work_and_can_use_the_stream():
    program = """
        import os, numpy as np, octavo
        stream, x = octavo.Stream(), np.ones(3, np.float32)
        octavo.Event().wait(stream)
        if not os.fork():
            with stream:
                octavo.add(x, x, out=x)
            try:
                stream.synchronize()
            except octavo.OctavoError as error:
                print(x.sum(), error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert output_of(program).startswith("6.0 the process forked")


def test_a_stream_that_gets_no_thread_queues_nothing(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    stream, calls = octavo.Stream(), []
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(octavo.OctavoError, match="needs a thread"):
            stream.call(lambda: calls.append(1))
    stream.call(lambda: calls.append(2))
    stream.synchronize()
    assert calls == [2]
