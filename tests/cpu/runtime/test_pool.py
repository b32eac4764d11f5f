"""The thread pool runs each work item once, sleeps when idle, and survives other threads and forks."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.batches import Batch
from support.numbers import assert_same_bits, normal
from support.processes import output_of

import octavo
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import check_launch, launch
from octavo.cpu.runtime.pool import run
from octavo.cpu.simd import Int64s, Record


class Counting(Record):
    counts: Int64s
    items: int


@Kernel
def count(job: Counting, item, scratch):
    job.counts[item] += 1


@Kernel
def check_level(job: Counting, item, scratch):
    """Fail if the items have not all been counted equally often."""
    for other in range(job.items):
        if job.counts[other] != job.counts[0]:
            return other
    return 0


def rounds_of_counting(counts, rounds):
    """Launches that count each item and then check the counts, `rounds` times over."""
    job = Counting.pack(counts=counts.ctypes.data, items=len(counts))
    return [
        launch(count.address(), job, counts, items=len(counts), threads=99, scratch=0),
        check_launch(check_level.address(), job, counts, IndexError),
    ] * rounds


@pytest.mark.parametrize("torch_threads", [1, 3], ids=["pool", "openmp"])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_item_runs_once_before_the_next_launch(use_threads, monkeypatch, threads, torch_threads):
    use_threads(threads)
    monkeypatch.setattr(torch, "get_num_threads", lambda: torch_threads)
    for items in 1, 2, 7, 300:
        counts = np.zeros(items, np.int64)
        for _ in range(20):
            run(rounds_of_counting(counts, 50))
        assert counts.tolist() == [1000] * items


def test_a_failed_check_stops_the_launches_after_it():
    counts = np.array([0, 0, 5])
    with pytest.raises(IndexError, match="2"):
        run(rounds_of_counting(counts, 3))
    assert counts.tolist() == [1, 1, 6]


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs a clock for each thread")
def test_idle_workers_go_to_sleep(use_threads):
    use_threads(3)
    run(rounds_of_counting(np.zeros(100, np.int64), 10))
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate() if thread.name == "octavo"]

    def rested():
        before = list(map(time.clock_gettime_ns, clocks))
        time.sleep(0.2)
        return before == list(map(time.clock_gettime_ns, clocks))

    assert len(clocks) >= 2
    assert any(rested() for _ in range(100))


def test_calls_from_several_threads():
    def work(seed):
        batch, layer = Batch.random([600 + seed], [20]), octavo.Linear(normal(200, 128, seed=seed))
        return np.stack([layer(batch.attend(batch.queries(4))[0].reshape(20, 128)) for _ in range(10)])

    with ThreadPoolExecutor(4) as executor:
        for seed, result in enumerate(list(executor.map(work, range(12)))):
            assert_same_bits(result, work(seed))


@pytest.mark.parametrize("before", ["", "import torch; torch.ones(500, 500) @ torch.ones(500, 500)"])
def test_a_child_runs_even_if_it_is_forked_during_a_call(before):
    program = f"""
        import os, threading, numpy as np, octavo
        {before}
        layer, x = octavo.Linear(np.ones((512, 512), np.float32)), np.ones((64, 512), np.float32)
        layer(x)

        def keep_busy():
            while True:
                layer(x)

        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(5):
            if not os.fork():
                os._exit(7 if (layer(x) == 512).all() else 1)
            print(os.waitstatus_to_exitcode(os.wait()[1]), end="", flush=True)
    """
    assert output_of(program, OCTAVO_THREADS="2") == "77777"
