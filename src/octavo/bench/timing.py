"""Time calls against the machine's roofline: its memory bandwidth and its peak rate of arithmetic.

Both drift from second to second on shared hardware, so they are probed again in every round.
"""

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

ROTATED_BYTES = 384 << 20  # calls cycle through this much data, so that none of it comes from a CPU cache
_PREFETCH_DISTANCES = (0, 4096, 16384)  # in bytes; 0 leaves it to the hardware
_BURST_SECONDS = 0.04  # how long one contender runs in each round
_SETTLING_SECONDS = 0.03  # a pause in which the previous contender's threads stop spinning


@dataclass(frozen=True)
class Work:
    """The fewest bytes that a call can move and the fewest operations that it can do."""

    nbytes: int
    operations: int
    stored: Format  # of the cache or the weights, which decides the dot instruction

    @property
    def copies(self) -> int:
        """How many copies of the data to cycle through so that none stays in a CPU cache."""
        return max(2, -(-ROTATED_BYTES // self.nbytes))


@dataclass(frozen=True)
class Timing:
    seconds: dict[str, float]  # each contender's time for one call, as the median over rounds
    shares: dict[str, float]  # the limit's time over each contender's, as the median over rounds
    bound_by: str  # "memory" or "arithmetic"


def _rate(launch: Launch, amount: int) -> float:
    """Run a probe once, and return its `amount` of bytes or operations per second."""
    start = time.perf_counter()
    run([launch])
    return amount / (time.perf_counter() - start)


@cache
def _probed_floats() -> np.ndarray:
    floats = reserve(ROTATED_BYTES).view(np.float32)
    np.random.default_rng(0).random(out=floats, dtype=np.float32)
    return floats


def read_bandwidth() -> float:
    """Measure bytes per second, as the best of several sequential reads that use every thread."""
    return max(_rate(*probes.read_launch(_probed_floats(), distance)) for distance in _PREFETCH_DISTANCES)


def peak_rate(stored: Format) -> float:
    """Measure operations per second for the fastest dot instruction that this format allows."""
    formats = [stored]
    if stored is INT8:  # an int8 cache multiplies 16-bit pairs, but the dot of bytes that q8_0 uses may be faster
        formats.append(named_format("q8_0", "", QUANTISED))
    return max(_rate(*probes.dot_launch(each)) for each in formats for _ in range(3))


def _seconds_per_call(calls: Iterator[Call]) -> float:
    """Make calls for `_BURST_SECONDS`, and return their median time, or their mean if they are queued."""
    time.sleep(_SETTLING_SECONDS)
    stamps = [time.perf_counter()]
    while stamps[-1] - stamps[0] < _BURST_SECONDS:
        call = next(calls)
        call()
        stamps.append(time.perf_counter())
    if drain := getattr(call, "drain", None):  # a call that only queues its work has a `drain` to wait for it
        drain()
        return (time.perf_counter() - stamps[0]) / (len(stamps) - 1)
    return float(np.median(np.diff(stamps)))


def interleave(work: Work, contenders: Mapping[str, Sequence[Call]], rounds: int = 7) -> Timing:
    """Time the contenders in alternating rounds, each of which begins by probing the machine's limits.

    A contender is a list of equivalent calls on separate copies of the data, and cycles through them.
    """
    turns = {name: itertools.cycle(calls) for name, calls in contenders.items()}
    for call in itertools.chain(*contenders.values()):  # each copy may pack its weights in its first call
        call()
    reading = []  # in each round, the time to read the call's bytes at the probed bandwidth
    multiplying = []  # and the time to do its arithmetic at the probed peak
    seconds: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        time.sleep(_SETTLING_SECONDS)
        reading.append(work.nbytes / read_bandwidth())
        multiplying.append(work.operations / peak_rate(work.stored))
        for name, calls in turns.items():
            seconds[name].append(_seconds_per_call(calls))
    limits = np.maximum(reading, multiplying)
    return Timing(
        seconds={name: median(times) for name, times in seconds.items()},
        shares={name: float(np.median(limits / times)) for name, times in seconds.items()},
        bound_by="memory" if median(reading) > median(multiplying) else "arithmetic",
    )
