"""Quantised caches beside their peers, sparse decode beside dense, and loading a saved prompt beside prefill."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from operators import ready_peers
from peers import on_ggml, on_onnxruntime, on_openvino, on_vllm
from peers.on_llama_cpp import SMOLLM
from programs import MEGABYTE

import octavo
from octavo.bench.cases import AttentionCase
from octavo.bench.timing import Call, interleave
from octavo.formats import F16, INT4, INT8, Format

_PEERS = {"vLLM": on_vllm, "OpenVINO": on_openvino, "ggml": on_ggml, "ONNX Runtime": on_onnxruntime}
_HEADS = 32, 8, 128


def caches() -> Iterator[dict]:
    f16_cases = [
        AttentionCase(F16, (8192,)),
        AttentionCase(F16, (32768,)),
        AttentionCase(F16, (2048,), queries=2048),
        AttentionCase(F16, (16384,), heads=9, kv_heads=3, dim=64),
        AttentionCase(F16, (8192,), kv_heads=32),
    ]
    for f16_case in f16_cases:
        is_decode = f16_case.queries == 1
        cases = {stored: replace(f16_case, stored=stored) for stored in (F16, INT8, INT4)}
        ours = {stored.name: case.calls(case.work.copies if is_decode else 2) for stored, case in cases.items()}
        for stored in INT8, INT4:
            f16_call = ours["f16"][0]
            if is_decode:
                peers, too_slow = ready_peers(cases[stored], _PEERS, f16_call)
            else:
                # In prefill the other peers take several times as long as OpenVINO, whose f16 cache may be its fastest.
                peers, too_slow = ready_peers(cases[stored], {"OpenVINO": on_openvino}, f16_call)
                on_f16, _ = ready_peers(f16_case, {"OpenVINO f16": on_openvino}, f16_call)
                peers |= on_f16
            timing = interleave(cases[stored].work, ours | peers, rounds=5)
            seconds = timing.seconds | too_slow
            fastest = min(seconds.keys() - ours.keys(), key=seconds.get)
            yield {
                "Case": f"{stored.name} {cases[stored]}",
                "Octavo ms": seconds[stored.name] * 1e3,
                "Fastest peer": fastest,
                "Its ms": seconds[fastest] * 1e3,
                "Lead": seconds[fastest] / seconds[stored.name],
                "Over f16": seconds["f16"] / seconds[stored.name],
                "Over int8": seconds["int8"] / seconds[stored.name],
                "Share of the limit": f"{timing.shares[stored.name]:.0%} of {timing.bound_by}",
            }


def _decoding(stored: Format, length: int, layers: int) -> tuple[octavo.KVCache, list[Call]]:
    """Return a cache that holds one sequence of `length` tokens, and dense decode calls on it.

    It is filled with random slices of one block of tokens, as a million distinct ones would not fit in memory too.
    """
    heads, kv_heads, dim = _HEADS
    generator = np.random.default_rng(0)
    cache = octavo.KVCache(layers, kv_heads, dim, length, stored.name)
    tokens = generator.standard_normal((2, 16384, kv_heads, dim), np.float32)
    sequence = cache.new_sequence()
    for count in np.diff([*range(0, length - 1, 8192), length - 1, length]):
        step = cache.extend([sequence], [count])
        first = generator.integers(8192)
        for layer in range(layers):
            cache.write(layer, *tokens[:, first : first + count], step)
    queries = generator.standard_normal((8, 1, heads, dim), np.float32)  # each chooses different pages
    return cache, [
        partial(octavo.attention, q, cache, layer, step, out=q.copy()) for q in queries for layer in range(layers)
    ]


def sparse() -> Iterator[dict]:
    for length in 8192, 131072, 1 << 20:
        layers = max(1, (1 << 18) // length)  # enough to miss the CPU's caches
        by_format, contenders = {}, {}
        for stored in F16, INT8, INT4:
            by_format[stored.name], calls = _decoding(stored, length, layers)
            contenders[stored.name] = [partial(call, sparse=octavo.Sparse()) for call in calls]
            contenders.setdefault("dense", calls)  # on the first format, f16
        seconds = interleave(AttentionCase(F16, (length,)).work, contenders, rounds=5).seconds
        for name, cache in by_format.items():
            yield {
                "Case": f"{name}, {length:,} tokens",
                "Sparse ms": seconds[name] * 1e3,
                "Dense f16 ms": seconds["dense"] * 1e3,
                "Ratio": seconds["dense"] / seconds[name],
                "ns a token": seconds[name] / length * 1e9,
                "Cache MB": cache.nbytes / layers / MEGABYTE,
                "Index MB": cache.index_nbytes / layers / MEGABYTE,
            }


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def saving() -> Iterator[dict]:
    """Each load is into a new LLM, whose memory is untouched, from a file that is in the system's page cache."""
    prompt = np.random.default_rng(0).integers(100, 40_000, 8000)
    for weights, kv in (None, None), ("q8_0", "int8"), ("q4_0", "int4"):
        new_llm = partial(octavo.LLM, SMOLLM, weights, kv, reuse=0)
        llm = new_llm()
        llm.generate(prompt[:200], 2)  # loads the kernels
        start = time.perf_counter()
        prefix = llm.prefill(prompt)
        times = {"Reading s": time.perf_counter() - start}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "state")
            times["Saving s"] = median(_seconds(partial(prefix.save, path)) for _ in range(3))
            times["Loading s"] = median(_seconds(partial(new_llm().load, path)) for _ in range(3))
            row = {
                "Case": f"{weights or 'bf16'} weights, {kv or 'bf16'} cache",
                "File MB": path.stat().st_size / MEGABYTE,
            }
        yield row | times | {"Ratio": times["Reading s"] / times["Loading s"]}
