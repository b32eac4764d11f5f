"""A whole model's start-up time and peak memory, each measured in a fresh process."""

import sys
import tempfile
from collections.abc import Iterator

import numpy as np
from peers.on_llama_cpp import SMOLLM, folder_of
from programs import MEGABYTE, OCTAVO_START, PRINT_PEAK, output, seconds_to_first_token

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


def start() -> Iterator[dict]:
    """The time from starting Python to the first token, with an empty kernel cache and then with a full one."""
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
    """Peak resident memory, split into the weights, the KV cache's pages and the rest."""
    weights = (folder_of(SMOLLM) / "model.safetensors").stat().st_size / MEGABYTE
    with tempfile.TemporaryDirectory() as empty:
        for name, depth in ("First run, which compiles", 128), ("Later run", 128), ("Later run", 8000):
            printed = output(sys.executable, "-c", _OCTAVO_PEAK, folder_of(SMOLLM), depth, OCTAVO_CACHE_DIR=empty)
            *_, page_bytes, peak_kibibytes = map(int, printed.split())
            pages, peak = page_bytes / MEGABYTE, peak_kibibytes * 1024 / MEGABYTE
            sizes = {"Peak MB": peak, "Weights MB": weights, "Pages MB": pages, "The rest MB": peak - weights - pages}
            yield {"Case": f"{name}, depth {depth:,}", **sizes}
