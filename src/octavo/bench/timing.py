"""Timing calls beside probes of the machine's limits, which drift from second to second on shared hardware."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import median

import numpy as np

from octavo.cpu import probes
from octavo.cpu.runtime.launch import Launch
from octavo.cpu.runtime.memory import reserve
from octavo.cpu.runtime.pool import run
from octavo.formats import INT8, QUANTISED, Format, named_format

Call = Callable[[], object]

ROTATED_BYTES = 384 << 20  # calls take turns over this much data, so that it never comes from a CPU cache
_PREFETCH_DISTANCES = (0, 4096, 16384)  # in bytes; 0 leaves it to the hardware
_BURST_SECONDS = 0.04
_SETTLING_SECONDS = 0.03  # for the last contender's threads to stop spinning


@dataclass(frozen=True)
class Work:
    """The least that a call has to do."""

    nbytes: int
    operations: int
    stored: Format

    @property
    def copies(self) -> int:
        return max(2, -(-ROTATED_BYTES // self.nbytes))


@dataclass(frozen=True)
class Timing:
    seconds: dict[str, float]  # for each contender, the median over rounds
    shares: dict[str, float]  # of the limit, likewise
    bound_by: str  # "memory" or "arithmetic"


def _rate(launch: Launch, amount: int) -> float:
    start = time.perf_counter()
    run([launch])
    return amount / (time.perf_counter() - start)


@cache
def _probed_floats() -> np.ndarray:
    floats = reserve(ROTATED_BYTES).view(np.float32)
    np.random.default_rng(0).random(out=floats, dtype=np.float32)
    return floats


def read_bandwidth() -> float:
    """Bytes a second, for the best of several sequential reads on every thread."""
    return max(_rate(*probes.read_launch(_probed_floats(), distance)) for distance in _PREFETCH_DISTANCES)


def peak_rate(stored: Format) -> float:
    """Operations a second, of the fastest dot that this format allows."""
    dots = (stored, named_format("q8_0", "", QUANTISED)) if stored is INT8 else (stored,)  # of words, or of bytes
    return max(_rate(*probes.dot_launch(each)) for each in dots for _ in range(3))


def _burst(calls: Iterator[Call]) -> float:
    time.sleep(_SETTLING_SECONDS)
    stamps = [time.perf_counter()]
    while stamps[-1] - stamps[0] < _BURST_SECONDS:
        (call := next(calls))()
        stamps.append(time.perf_counter())
    if drain := getattr(call, "drain", None):  # it only queues its work
        drain()
        return (time.perf_counter() - stamps[0]) / (len(stamps) - 1)
    return float(np.median(np.diff(stamps)))


def interleave(work: Work, contenders: Mapping[str, Sequence[Call]], rounds: int = 7) -> Timing:
    """Time each contender's calls, which it goes through in turn, in rounds that each begin with the probes."""
    turns = {name: itertools.cycle(calls) for name, calls in contenders.items()}
    for call in itertools.chain(*contenders.values()):  # each copy may pack its weights in its first call
        call()
    reading, multiplying, seconds = [], [], {name: list[float]() for name in turns}
    for _ in range(rounds):
        time.sleep(_SETTLING_SECONDS)
        reading.append(work.nbytes / read_bandwidth())
        multiplying.append(work.operations / peak_rate(work.stored))
        for name, calls in turns.items():
            seconds[name].append(_burst(calls))
    limits = np.maximum(reading, multiplying)
    return Timing(
        {name: median(times) for name, times in seconds.items()},
        {name: float(np.median(limits / times)) for name, times in seconds.items()},
        "memory" if median(reading) > median(multiplying) else "arithmetic",
    )
