"""What a call costs beyond its arithmetic: when it is tiny, and when it has to share the cores."""

import os
import subprocess
import sys
import time
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from statistics import median

import numpy as np
import torch
from peers import by_sequence

import octavo
from octavo.bench.cases import AttentionCase
from octavo.formats import F16

_ROUNDS = 9
_DECODE = AttentionCase(F16, (2048,))


def _row(name: str, unit: str, baseline: str, rounds: list[tuple[float, float]]) -> dict:
    """Make a row from each round's pair of times: Octavo's, and then the baseline's."""
    ours, theirs = (median(column) for column in zip(*rounds, strict=True))
    return {"Case": name, "Unit": unit, "Octavo": ours, "Beside": baseline, "Its time": theirs, "Ratio": ours / theirs}


def _smallest() -> dict:
    case = AttentionCase(F16, (5,), heads=1, kv_heads=1)
    [ours] = case.calls(1)
    [operands] = by_sequence(case)
    theirs = partial(torch.nn.functional.scaled_dot_product_attention, *(x[None] for x in operands))
    rounds = [tuple(timeit.timeit(call, number=2000) / 2000 * 1e6 for call in (ours, theirs)) for _ in range(_ROUNDS)]
    return _row("One head, five keys", "µs", "torch", rounds)


def _between_torch_ops() -> dict:
    calls = cycle(_DECODE.calls(_DECODE.work.copies))
    matrix = torch.randn(192, 192)

    def milliseconds(before: object) -> float:
        time.sleep(0.1)  # for torch's threads to stop spinning
        return 1e3 * median(timeit.timeit(call, before, number=1) for call in islice(calls, 200))

    rounds = [(milliseconds(lambda: matrix @ matrix), milliseconds(lambda: None)) for _ in range(_ROUNDS)]
    return _row("Decode 2,048, between torch products", "ms", "back to back", rounds)


@contextmanager
def _busy_core() -> Iterator[None]:
    """Keep one core busy with another process for the length of the block."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, [min(os.sched_getaffinity(0))])
            yield
        finally:
            process.kill()


def _beside_a_busy_process(length: int) -> dict:
    case = AttentionCase(F16, (length,))
    calls = cycle(case.calls(case.work.copies))

    def milliseconds() -> float:
        return 1e3 * timeit.timeit(lambda: next(calls)(), number=1000)

    rounds = []
    for _ in range(_ROUNDS):
        quiet = milliseconds()
        with _busy_core():
            rounds.append((milliseconds(), quiet))
    return _row(f"1,000 decodes of {length:,}, one core busy", "ms", "idle cores", rounds)


def _with_alibi() -> dict:
    """With ALiBi most softmax weights would be subnormal, and ten times slower, if they were not flushed to zero."""
    case = AttentionCase(F16, (32768,))
    calls = case.calls(case.work.copies)
    slopes = 2 ** np.linspace(-0.25, -8, case.heads)

    def milliseconds(**options: object) -> float:
        return 1e3 * median(timeit.timeit(partial(call, **options), number=1) for call in calls * 4)

    rounds = [(milliseconds(alibi_slopes=slopes), milliseconds()) for _ in range(_ROUNDS)]
    return _row("Decode 32,768 with ALiBi", "ms", "without", rounds)


def _replay() -> dict:
    x = np.ones(16, np.float32)
    count = 1000
    with octavo.Graph() as graph:
        for _ in range(count):
            octavo.add(x, 0 * x, out=x)
    eager = partial(octavo.add, x, 0 * x, out=x)
    rounds = []
    for _ in range(_ROUNDS):
        replayed_seconds = timeit.timeit(graph.replay, number=100) / (100 * count)
        eager_seconds = timeit.timeit(eager, number=count) / count
        rounds.append((1e6 * replayed_seconds, 1e6 * eager_seconds))
    return _row("A replayed launch, adding 16 numbers", "µs", "an eager call", rounds)


def overheads() -> Iterator[dict]:
    yield _smallest()
    yield _replay()
    yield _between_torch_ops()
    yield from map(_beside_a_busy_process, (512, 2048))
    yield _with_alibi()
