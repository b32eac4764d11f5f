"""Quantised caches beside their peers, sparse decode beside dense, and loading a prompt beside reading it."""

import tempfile
import time
from collections.abc import Iterator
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
    shapes = [(8192, 1), (32768, 1), (2048, 2048), (16384, 1, 9, 3, 64), (8192, 1, 32, 32, 128)]
    for length, queries, *heads in shapes:
        cases = {stored: AttentionCase(stored, (length,), queries, *heads) for stored in (F16, INT8, INT4)}
        ours = {stored.name: case.calls(case.work.copies if queries == 1 else 2) for stored, case in cases.items()}
        for stored in INT8, INT4:
            # In prefill the others take several times as long as OpenVINO, whose best may be its f16 cache.
            peers, hopeless = ready_peers(
                cases[stored], _PEERS if queries == 1 else {"OpenVINO": on_openvino}, ours["f16"][0]
            )
            best = ready_peers(cases[F16], {"OpenVINO": on_openvino}, ours["f16"][0])[0] if queries > 1 else {}
            timing = interleave(
                cases[stored].work, ours | peers | {f"{name} f16": each for name, each in best.items()}, 5
            )
            seconds = timing.seconds | hopeless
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
    """It writes the same random tokens over and over, shifted, as a million distinct ones would not fit beside it."""
    (heads, kv_heads, dim), generator = _HEADS, np.random.default_rng(0)
    cache = octavo.KVCache(layers, kv_heads, dim, length, stored.name)
    tokens = generator.standard_normal((2, 16384, kv_heads, dim), np.float32)
    sequence = cache.new_sequence()
    for count in np.diff([*range(0, length - 1, 8192), length - 1, length]):
        step, first = cache.extend([sequence], [count]), generator.integers(8192)
        for layer in range(layers):
            cache.write(layer, *tokens[:, first : first + count], step)
    queries = generator.standard_normal((8, 1, heads, dim), np.float32)  # which choose different pages
    return cache, [
        partial(octavo.attention, q, cache, layer, step, out=q.copy()) for q in queries for layer in range(layers)
    ]


def sparse() -> Iterator[dict]:
    for length in 8192, 131072, 1 << 20:
        layers, held, contenders = max(1, (1 << 18) // length), {}, {}
        for stored in F16, INT8, INT4:
            held[stored.name], calls = _decoding(stored, length, layers)
            contenders[stored.name] = [partial(call, sparse=octavo.Sparse()) for call in calls]
            contenders.setdefault("dense", calls)
        seconds = interleave(AttentionCase(F16, (length,)).work, contenders, 5).seconds
        for name, cache in held.items():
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
    """Each load is into a new LLM, whose memory is untouched. The file is in the system's cache."""
    prompt = np.random.default_rng(0).integers(100, 40_000, 8000)
    for weights, kv in (None, None), ("q8_0", "int8"), ("q4_0", "int4"):
        new_llm = partial(octavo.LLM, SMOLLM, weights, kv, reuse=0)
        (llm := new_llm()).generate(prompt[:200], 2)
        start, prefix = time.perf_counter(), llm.prefill(prompt)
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
