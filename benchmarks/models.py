"""A whole model, beside llama.cpp and transformers."""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from peers.on_llama_cpp import SMOLLM, folder_of, gguf_file, llama_cpp_rate
from programs import MEGABYTE, NEW_TOKENS, OCTAVO_START, PRINT_PEAK, octavo_rates, output, seconds_to_first_token

import octavo

_TRANSFORMERS_START = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="bfloat16")
chat = [{"role": "user", "content": "Hello"}]
model.generate(**tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt"), max_new_tokens=1)
print(flush=True)
"""
_OCTAVO_PEAK = f"""
import sys, octavo
llm = octavo.LLM(sys.argv[1])
for _ in llm.stream(list(range(100, 100 + int(sys.argv[2]))), 8, on_step=lambda _: print(llm.cache.nbytes)):
    pass
{PRINT_PEAK}
"""


def model() -> Iterator[dict]:
    llm = octavo.LLM(SMOLLM, reuse=0)
    llm.config = replace(llm.config, stop_tokens=frozenset())
    octavo_rates(llm, 64)
    for depth, repeats in (128, ("-r", 5)), (2048, ("-r", 1)), (8000, ("-r", 1, "--no-warmup")):
        ours, theirs = [octavo_rates(llm, depth)], []
        for test in ("-p", depth, "-n", 0, *repeats), ("-p", 0, "-n", NEW_TOKENS, "-d", depth, "-r", 3):
            theirs.append(llama_cpp_rate(gguf_file(SMOLLM, "bf16"), *test))
            ours.append(octavo_rates(llm, depth))
        for phase, rate, peer_rate in zip(("prompt", "generation"), np.median(ours, axis=0), theirs, strict=True):
            rates = {"Octavo tokens/s": rate, "llama.cpp tokens/s": peer_rate}
            yield {"Case": f"{phase}, depth {depth:,}", **rates, "Lead": rate / peer_rate}


def start() -> Iterator[dict]:
    with tempfile.TemporaryDirectory() as empty:
        first = seconds_to_first_token(OCTAVO_START, folder_of(SMOLLM), OCTAVO_CACHE_DIR=empty)
        rounds = [
            [
                seconds_to_first_token(code, folder_of(SMOLLM), OCTAVO_CACHE_DIR=empty)
                for code in (OCTAVO_START, _TRANSFORMERS_START)
            ]
            for _ in range(5)
        ]
    ours, theirs = np.median(rounds, axis=0)
    for name, seconds in ("First run, which compiles", first), ("Later runs", ours):
        yield {"Case": name, "Octavo s": seconds, "transformers s": theirs, "Ratio": seconds / theirs}


def memory() -> Iterator[dict]:
    weights = (folder_of(SMOLLM) / "model.safetensors").stat().st_size / MEGABYTE
    with tempfile.TemporaryDirectory() as empty:
        for name, depth in ("First run, which compiles", 128), ("Later run", 128), ("Later run", 8000):
            printed = output(sys.executable, "-c", _OCTAVO_PEAK, folder_of(SMOLLM), depth, OCTAVO_CACHE_DIR=empty)
            *_, page_bytes, peak_kibibytes = map(int, printed.split())
            pages, peak = page_bytes / MEGABYTE, peak_kibibytes * 1024 / MEGABYTE
            sizes = {"Peak MB": peak, "Weights MB": weights, "Pages MB": pages, "The rest MB": peak - weights - pages}
            yield {"Case": f"{name}, depth {depth:,}", **sizes}
