"""Whole models through LLM and through transformers, beside llama.cpp and OpenVINO GenAI."""

import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
import transformers
from peers import on_genai, on_llama_cpp
from peers.on_llama_cpp import GRANITE, NAMES, SMOLLM
from programs import NEW_TOKENS, Job, octavo_rates, open_llm

import octavo
from octavo.bench.timing import peak_rate, read_bandwidth
from octavo.compat.transformers import patch
from octavo.models.blocks import RoutedFeedForward

_PILOT = Job(SMOLLM, True, 2048)


@cache
def _fastest_cache(peer: Any) -> str:
    """For long contexts, which take too long to try with each."""
    return max(peer.CACHES, key=lambda kind: peer.rates(_PILOT, kind)[1])


def _limits(llm: octavo.LLM, job: Job) -> np.ndarray:
    """Tokens a second, of the prompt and of generation, if nothing but the products or their reading took time."""
    config, parts = llm.config, []
    for block in llm.decoder.blocks:
        attention, feed_forward = block.mixer.part, block.feed_forward.part
        parts += [(linear.weights, 1) for linear in (*attention.qkv, attention.output)]
        if isinstance(feed_forward, RoutedFeedForward):
            parts += [(panels, config.experts.top_k / config.experts.total) for panels in feed_forward.experts.weights]
        else:
            parts += [(panels, 1) for panels in feed_forward.mlp.weights]
    head, stored = llm.vocabulary.head.weights, attention.output.weights.format
    bandwidth, peak, cache_peak = read_bandwidth(), peak_rate(stored), peak_rate(llm.cache.formats.keys)
    layer_bytes, bits = sum(panels.memory.nbytes * share for panels, share in parts), stored.bits
    multiplying, head_multiplying = (16 * size / bits / peak for size in (layer_bytes, head.memory.nbytes))
    attending = 4 * config.layers * config.heads * config.head_dim * job.depth / cache_peak
    cached = llm.cache.page_nbytes * job.depth / llm.cache.page_size
    step = max((layer_bytes + head.memory.nbytes) / bandwidth, job.sequences * (multiplying + head_multiplying))
    step += job.sequences * max(cached / bandwidth, attending)
    return np.array([1 / (multiplying + attending / 2), job.sequences / step])


def _compare(jobs: list[Job]) -> Iterator[dict]:
    for job in jobs:
        llm = open_llm(job.model, *(("q8_0", "int8") if job.eight_bits else ()))
        ours, limits, theirs = [], [], {}
        for name, peer in ("llama.cpp", on_llama_cpp), ("OpenVINO", on_genai), ("", None):
            limits += [_limits(llm, job)]
            ours += [octavo_rates(llm, job.depth, job.sequences) for _ in range(job.repeats)]
            if peer:
                kinds = peer.CACHES if job.repeats > 1 and job.model == SMOLLM else [_fastest_cache(peer)]
                theirs[name] = np.max([peer.rates(job, kind) for kind in kinds], axis=0)
        yield from _rows(job, "8-bit" if job.eight_bits else "bf16", np.median(ours, 0), np.median(limits, 0), theirs)


def _rows(job: Job, label: str, ours: np.ndarray, limits: np.ndarray, theirs: dict) -> Iterator[dict]:
    size = f"{job.sequences} x {job.depth:,}" if job.sequences > 1 else f"{job.depth:,}"
    for phase, own, limit, *others in zip(("prompt", "generation"), ours, limits, *theirs.values(), strict=True):
        rates = {"Octavo": own, **dict(zip(theirs, others, strict=True)), "Lead": own / max(others)}
        yield {"Case": f"{NAMES[job.model]} {label}, {phase}, {size}", **rates, "Of the limit": f"{own / limit:.0%}"}


def short_contexts() -> Iterator[dict]:
    jobs = [Job(model, eight_bits, 128, repeats=5) for eight_bits in (True, False) for model in (SMOLLM, GRANITE)]
    return _compare([*jobs, Job(SMOLLM, True, 1024, sequences=16)])


def long_contexts() -> Iterator[dict]:
    return _compare([Job(model, eight_bits, 8000) for eight_bits in (True, False) for model in (SMOLLM, GRANITE)])


def _command_rates(words: int) -> tuple[int, np.ndarray]:
    """The prompt's tokens, and the two rates that the command prints."""
    prompt = "Go on: " + " ".join(np.random.default_rng(0).choice(["red", "green", "blue", "grey"], words))
    options = "--weights", "q8_0", "--kv", "int8", "--max-tokens", str(NEW_TOKENS), "--model", SMOLLM
    notes = subprocess.run([sys.executable, "-m", "octavo", "generate", prompt, *options], capture_output=True).stderr
    tokens, prompt_rate, _, rate = map(
        float, re.findall(rb"([\d.]+) tokens", notes.splitlines()[-1].replace(b",", b""))
    )
    return int(tokens), np.array([prompt_rate, rate])


def sweep_models() -> Iterator[dict]:
    """LLM on batches drawn at random, and then the command."""
    draw = random.Random(2)
    for sequences in 1, draw.randint(2, 8), draw.randint(9, 40):
        yield from _compare([Job(SMOLLM, True, draw.randint(40, 2400 // sequences), sequences)])
    runs = [_command_rates(300) for _ in range(3)]
    job, ours = Job(SMOLLM, True, runs[0][0]), np.median([rates for _, rates in runs], axis=0)
    theirs = [peer.rates(job, _fastest_cache(peer)) for peer in (on_llama_cpp, on_genai)]
    limits = _limits(open_llm(SMOLLM, "q8_0", "int8"), job)
    yield from _rows(
        job, "8-bit by the command", ours, limits, dict(zip(("llama.cpp", "OpenVINO"), theirs, strict=True))
    )


def _generate_rates(model: Any, depth: int) -> tuple[float, float]:
    ids, stamps = torch.randint(100, 40_000, (1, depth)), [time.perf_counter()]
    stamping = transformers.LogitsProcessorList([lambda _, scores: stamps.append(time.perf_counter()) or scores])
    lengths = dict.fromkeys(["min_new_tokens", "max_new_tokens"], NEW_TOKENS + 1)
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, logits_processor=stamping, **lengths)
    return depth / (stamps[1] - stamps[0]), NEW_TOKENS / (stamps[-1] - stamps[1])


def patched() -> Iterator[dict]:
    def load(dtype: str) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype)

    stock = {"Stock bf16": load("bfloat16"), "Stock f32": load("float32")}
    ours = {
        "Patched bf16": patch(load("bfloat16")),
        "Patched 8-bit": patch(load("bfloat16"), weights="q8_0", kv="int8"),
    }
    for depth, repeats in (16, 1), (128, 5), (8000, 1):  # the first is to warm up
        rounds = [[_generate_rates(model, depth) for model in (stock | ours).values()] for _ in range(repeats)]
        for phase, rates in zip(("prompt", "generation"), np.median(rounds, axis=0).T, strict=True):
            if depth > 16:
                lead = rates[len(stock)] / max(rates[: len(stock)])
                yield {
                    "Case": f"{phase}, {depth:,}",
                    **dict(zip(stock | ours, rates, strict=True)),
                    "Lead of bf16": lead,
                }
