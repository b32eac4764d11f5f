"""Time and memory at a usual size, and at ten times that. Run as a program, this file measures one job at one size."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from programs import MEGABYTE, output

import octavo
from octavo.cli.answering import DEFAULT_MODEL
from octavo.models.text.spelling import TextStream

_CHUNK = 512
_TOKENS = np.random.default_rng(0).standard_normal((_CHUNK, 8, 64), np.float32)


def _filled(tokens: int, dtype: str = "f16") -> tuple[octavo.KVCache, int]:
    cache = octavo.KVCache(1, 8, 64, 1 << 22, dtype)
    sequence = cache.new_sequence()
    for _ in range(tokens // _CHUNK):
        cache.write(0, _TOKENS, _TOKENS, cache.extend([sequence], [_CHUNK]))
    return cache, sequence


def _decode(tokens: int, dtype: str = "f16", **options: object) -> None:
    cache, sequence = _filled(tokens, dtype)
    for _ in range(10):
        step = cache.extend([sequence], [1])
        cache.write(0, _TOKENS[:1], _TOKENS[:1], step)
        octavo.attention(_TOKENS[:1], cache, 0, step, **options)


def _forks(count: int) -> None:
    cache, parent = _filled(_CHUNK)
    sequences = [cache.fork(parent) for _ in range(count)]
    rows = np.broadcast_to(_TOKENS[0], (count, 8, 64))
    for _ in range(3):
        step = cache.extend(sequences, [1] * count)
        cache.write(0, rows, rows, step)
        octavo.attention(rows, cache, 0, step)
    for sequence in sequences:
        cache.free(sequence)


def _forks_of_a_step(count: int) -> None:
    cache = octavo.KVCache(1, 1, 8, 64 * count)
    sequences = [cache.new_sequence() for _ in range(count)]
    rows = np.zeros((count, 1, 8), np.float32)
    cache.write(0, rows, rows, cache.extend(sequences, [1] * count))
    for sequence in sequences:
        cache.fork(sequence)


def _broken_characters(count: int) -> None:
    """Stream tokens that never complete a UTF-8 character."""
    tokenizer = _llm().tokenizer
    stream = TextStream(tokenizer.spelling, [100])
    half_a_character = tokenizer.encode("\U000f0000")[:1]
    for _ in range(count):
        stream.add(half_a_character, last=False)


def _saving(tokens: int) -> None:
    cache, sequence = _filled(tokens, "int8")
    with tempfile.NamedTemporaryFile() as file:
        cache.save(sequence, file.name)
        cache.load(file.name)


def _experts(tokens: int) -> None:
    weights = _TOKENS.reshape(16, 128, 128)
    x = np.resize(_TOKENS, (tokens, 128))
    octavo.MoE(weights, weights, weights, dtype="q8_0")(x, *octavo.route(x[:, :16], 4))


def _queued(kind: type, calls: int) -> None:
    with kind() as block:
        for _ in range(calls):
            octavo.add(_TOKENS[0], _TOKENS[1], scale=0, out=_TOKENS[0])
    if kind is octavo.Graph:
        block.replay()
    else:
        block.synchronize()


@lru_cache
def _llm() -> octavo.LLM:
    return octavo.LLM(DEFAULT_MODEL, "q8_0", reuse=0)


def _prompts(count: int) -> None:
    _llm().generate(np.random.default_rng(0).integers(100, 40_000, (count, 12)), max_tokens=4)


# Each job's function, which takes a size, and its usual size.
_JOBS: dict[str, tuple[Callable[[int], None], int]] = {
    "Filling a sequence, and decoding": (_decode, 102_400),
    "The same, int8 and sparse": (partial(_decode, dtype="int8", sparse=octavo.Sparse()), 102_400),
    "Forks that decode together": (_forks, 1000),
    "Forks of each sequence of a step": (_forks_of_a_step, 8000),
    "Tokens that spell no character": (_broken_characters, 80_000),
    "Saving and loading, in tokens": (_saving, 51_200),
    "MoE, in tokens": (_experts, 20_000),
    "A graph's calls": (partial(_queued, octavo.Graph), 10_000),
    "A stream's calls": (partial(_queued, octavo.Stream), 10_000),
    "Prompts in one call to LLM": (_prompts, 64),
}


def seconds_and_megabytes(job: Callable[[], object]) -> tuple[float, float]:
    """Run `job`, and return how long it took and how much it added to the process's peak resident memory."""

    def resident(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    start = time.perf_counter()
    job()
    return time.perf_counter() - start, (resident("VmHWM") - before) / MEGABYTE


def _measure(name: str, size: int) -> None:
    job, usual = _JOBS[name]
    job(usual // 10)  # loads the kernels
    print(*seconds_and_megabytes(partial(job, size)))


def _in_a_fresh_process(name: str, size: int) -> tuple[float, float]:
    seconds, megabytes = output(sys.executable, __file__, name, size).split()
    return float(seconds), float(megabytes)


def scaling() -> Iterator[dict]:
    for name, (_, usual) in _JOBS.items():
        # This run is discarded. It may compile, and a virtual machine's memory is ten times as slow when first touched.
        _in_a_fresh_process(name, 10 * usual)
        large_seconds, large_megabytes = _in_a_fresh_process(name, 10 * usual)
        seconds, megabytes = _in_a_fresh_process(name, usual)
        row = {"Case": name, "Size": f"{usual:,}", "Seconds": seconds, "At ten times": large_seconds}
        yield row | {"Added MB": megabytes, "MB at ten times": large_megabytes}


if __name__ == "__main__":
    _measure(sys.argv[1], int(sys.argv[2]))
