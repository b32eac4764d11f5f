"""Timing whole models, in this process and in others."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import octavo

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


def octavo_rates(llm: octavo.LLM, depth: int) -> tuple[float, float]:
    """Tokens a second: of the prompt, and of generation after it."""
    prompt, stamps = np.random.default_rng(0).integers(100, 40_000, depth), [time.perf_counter()]
    for _ in llm.stream(prompt, NEW_TOKENS + 1, on_step=lambda _: stamps.append(time.perf_counter())):
        pass
    first_token = stamps[-NEW_TOKENS - 1]
    return depth / (first_token - stamps[0]), NEW_TOKENS / (stamps[-1] - first_token)


def seconds_to_first_token(program: str, model: Path, **environment: str) -> float:
    command, start = [sys.executable, "-c", program, str(model)], time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | environment
    ) as p:
        if not p.stdout.readline():
            raise RuntimeError(f"this program failed:{program}")
        return time.perf_counter() - start
