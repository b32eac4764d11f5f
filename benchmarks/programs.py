"""Timing whole models, in this process and in others."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

import octavo
from octavo.models.text.endings import Endings

NEW_TOKENS = 32
MEGABYTE = 1e6
OCTAVO_START = """
import sys, octavo
next(octavo.LLM(sys.argv[1]).stream([{"role": "user", "content": "Hello"}]))
print(flush=True)
"""
PRINT_PEAK = 'print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])'  # in KiB


def output(*command: object, **environment: str) -> str:
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
    if finished.returncode:
        raise RuntimeError(finished.stderr)
    return finished.stdout


class Job(NamedTuple):
    model: str
    eight_bits: bool  # for the weights; otherwise sixteen
    depth: int
    sequences: int = 1
    repeats: int = 1


def open_llm(model: str | Path, *types: str, **options: object) -> octavo.LLM:
    """It keeps no prompt and never stops early, and its kernels are loaded."""
    llm = octavo.LLM(model, *types, reuse=0, **options)
    llm.tokenizer.endings = Endings()
    octavo_rates(llm, 70)
    return llm


def octavo_rates(llm: octavo.LLM, depth: int, sequences: int = 1) -> tuple[float, float]:
    """Tokens a second: of the prompts, and of generation after them."""
    *others, last = np.random.default_rng(0).integers(100, 40_000, (sequences, depth))
    stamps = [time.perf_counter()]
    with ExitStack() as running:
        for prompt in others:
            reply = running.enter_context(llm.stream(prompt, depth))
            reply._request.is_awaited = True  # as if a thread were reading it, so that the prompts are read in order
        list(llm.stream(last, NEW_TOKENS + 1, on_step=lambda _: stamps.append(time.perf_counter())))
    first_token = stamps[-NEW_TOKENS - 1]
    return sequences * depth / (first_token - stamps[0]), sequences * NEW_TOKENS / (stamps[-1] - first_token)


def seconds_to_first_token(program: str, model: Path, **environment: str) -> float:
    command, start = [sys.executable, "-c", program, str(model)], time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | environment
    ) as p:
        if not p.stdout.readline():
            raise RuntimeError(f"this program failed:{program}")
        return time.perf_counter() - start
