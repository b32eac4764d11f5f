"""A cache sharded over two ranks of one thread each, beside one process of two threads.

Each rank is a process that runs this file.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import torch
from programs import octavo_rates, open_llm

import octavo
from octavo.bench.cases import AttentionCase
from octavo.cli.answering import DEFAULT_MODEL
from octavo.formats import F16, INT8

_RANKS = 2
_ROUNDS = 15
_LONG = AttentionCase(F16, (131072,))
_CASES = [
    _LONG,
    replace(_LONG, stored=INT8),
    replace(_LONG, lengths=(8192,)),
    replace(_LONG, lengths=(16384,), queries=512),
]
_MODEL_DEPTH = 8000
# The projection is for a 7B model with 8-bit weights, on a network whose speed is assumed and not measured.
_LAYERS = 32
_WEIGHT_BYTES = 7.7e9
_TOKENS = 1 << 20
_LATENCY = 50e-6  # seconds
_LINK_BYTES_A_SECOND = 25e9 / 8


def _median_seconds(calls: Iterator, count: int = 9) -> float:
    return median(timeit.timeit(next(calls), number=1) for _ in range(count))


def _measurements(number: int, group: object = None) -> Iterator[list[float]]:
    """Yield one round's figures at a time for `_CASES[number]`, or for a whole model if `number` is past the end.

    A case gives the seconds of a call and the bytes held for each layer. With a `group`, it also gives the seconds of a
    collective and the bytes sent. The model gives the seconds per token of its prompt and of generation.
    """
    if number == len(_CASES):
        llm = open_llm(DEFAULT_MODEL, "q8_0", "int8", group=group)
        while True:
            yield [1 / rate for rate in octavo_rates(llm, _MODEL_DEPTH)]
    case = _CASES[number]
    calls = case.calls(case.work.copies, octavo.distributed.ShardedKVCache if group else octavo.KVCache)
    q, cache, *_ = calls[0].args
    turns = itertools.cycle(calls)
    while True:
        figures = [_median_seconds(turns, 9 if case.queries == 1 else 1), cache.nbytes / cache.layers]
        if group:
            exchange = cache.exchanges.of(q.shape)
            collective_seconds = _median_seconds(itertools.repeat(partial(exchange.swap, 0)), 21)
            figures += [collective_seconds, exchange.packet_bytes]
        yield figures


def _be_a_rank(rank: str, store: str, number: str) -> None:
    """Measure one round for each line on standard input, and print its figures."""
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=_RANKS)
    for _, figures in zip(sys.stdin, _measurements(int(number), torch.distributed.group.WORLD), strict=False):
        print(*figures, flush=True)
    torch.distributed.destroy_process_group()


@contextmanager
def _ranks(number: int) -> Iterator[list[subprocess.Popen]]:
    environment = os.environ | {"OCTAVO_THREADS": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        commands = [[sys.executable, __file__, str(rank), f"{folder}/store", str(number)] for rank in range(_RANKS)]
        ranks = [stack.enter_context(start(command)) for command in commands]
        for rank in ranks:
            stack.callback(rank.stdin.close)  # every rank must be told to stop before any is waited for
        yield ranks


def _alternating(number: int, rounds: int) -> tuple[np.ndarray, np.ndarray]:
    """Alternate rounds in this process and on the ranks. Returns the medians for this one, and for the slower rank."""
    alone, together = [], []
    with _ranks(number) as ranks:
        for figures in itertools.islice(_measurements(number), rounds):
            alone.append(figures)
            for rank in ranks:
                print(file=rank.stdin, flush=True)
            together.append(np.max([list(map(float, rank.stdout.readline().split())) for rank in ranks], axis=0))
            time.sleep(0.05)
    return np.median(alone, axis=0), np.median(together, axis=0)


def sharded() -> Iterator[dict]:
    for number, case in enumerate(_CASES):
        one_process, two_ranks = _alternating(number, _ROUNDS if case.queries == 1 else 5)
        alone, whole = one_process
        together, share, collective, sent = two_ranks
        name = f"{case.stored.name} {case}"
        row = {"Case": name, "One process ms": alone * 1e3, "Two ranks ms": together * 1e3, "Ratio": together / alone}
        yield row | {"Collective ms": collective * 1e3, "Bytes sent": f"{sent:,.0f}", "Held": f"{share / whole:.0%}"}
    for phase, alone, together in zip(("prompt", "generation"), *_alternating(len(_CASES), 1), strict=True):
        row = {"Case": f"SmolLM2 8-bit, {phase}, {_MODEL_DEPTH:,}, a token", "One process ms": alone * 1e3}
        yield row | {"Two ranks ms": together * 1e3, "Ratio": together / alone}


def projection() -> Iterator[dict]:
    """Apply the cost model of docs/distributed.md to more machines, from the figures measured here."""
    one_process, two_ranks = _alternating(0, _ROUNDS)
    seconds, layer_bytes = one_process
    _, _, collective, sent = two_ranks
    bandwidth = layer_bytes / seconds
    token_bytes = _LAYERS * layer_bytes / sum(_LONG.lengths)
    for machines in 1, 8, 64:
        states = np.ones((machines, 1, _LONG.heads, _LONG.dim), np.float32)
        merging = _median_seconds(itertools.repeat(partial(octavo.merge_states, list(states), list(states[..., 0]))))
        exchange = _LATENCY + (machines - 1) * (collective + sent / _LINK_BYTES_A_SECOND) + merging
        parts = {
            "Attention": _TOKENS * token_bytes / machines / bandwidth,
            "Exchanges": _LAYERS * exchange if machines > 1 else 0.0,
            "Weights": _WEIGHT_BYTES / bandwidth,
        }
        row = {"Case": f"{machines} at {bandwidth / 1e9:.0f} GB/s", "GB each": _TOKENS * token_bytes / machines / 1e9}
        yield row | {f"{name} ms": 1e3 * part for name, part in (parts | {"A token": sum(parts.values())}).items()}


if __name__ == "__main__":
    _be_a_rank(*sys.argv[1:])
