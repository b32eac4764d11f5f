"""Models in GGUF files, beside llama.cpp: speed, loading and accuracy."""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from peers.on_llama_cpp import GRANITE, SMOLLM, bindings, gguf_file, llama_cpp_rate
from programs import MEGABYTE, NEW_TOKENS, OCTAVO_START, PRINT_PEAK, octavo_rates, output, seconds_to_first_token

import octavo
from octavo.cpu.runtime.cores import thread_count

_NAMES = {SMOLLM: "SmolLM2", GRANITE: "granite"}
_FILES = [(model, kind) for model in _NAMES for kind in ("Q8_0", "Q4_0", "Q4_K_M")]
_PROMPT = 512

_LLAMA_CPP_START = f"""
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_threads={thread_count()}, verbose=False)
model.create_chat_completion([{{"role": "user", "content": "Hello"}}], max_tokens=1)
print(flush=True)
"""
_LOADING_PEAKS = f"import sys; from octavo import LLM; {PRINT_PEAK}; LLM(sys.argv[1]); {PRINT_PEAK}"


def gguf_speed() -> Iterator[dict]:
    for model, kind in _FILES:
        llm = octavo.LLM(path := gguf_file(model, kind), reuse=0)
        llm.config = replace(llm.config, stop_tokens=frozenset())
        octavo_rates(llm, _PROMPT)
        ours, theirs = [octavo_rates(llm, _PROMPT)], []
        for test in ("-p", _PROMPT, "-n", 0, "-r", 1), ("-p", 0, "-n", NEW_TOKENS, "-d", _PROMPT, "-r", 3):
            theirs.append(llama_cpp_rate(path, *test))
            ours.append(octavo_rates(llm, _PROMPT))
        for phase, rate, peer_rate in zip(("prompt", "generation"), np.median(ours, axis=0), theirs, strict=True):
            rates = {"Octavo tokens/s": rate, "llama.cpp tokens/s": peer_rate}
            yield {"Case": f"{_NAMES[model]} {kind}, {phase}", **rates, "Lead": rate / peer_rate}


def gguf_loading() -> Iterator[dict]:
    for model in _NAMES:
        path = gguf_file(model, "Q8_0")
        before, after = (
            int(peak) * 1024 / MEGABYTE for peak in output(sys.executable, "-c", _LOADING_PEAKS, path).split()
        )
        rounds = [
            [seconds_to_first_token(code, path, **bindings()) for code in (OCTAVO_START, _LLAMA_CPP_START)]
            for _ in range(4)
        ]
        ours, theirs = np.median(rounds[1:], axis=0)  # the first may compile
        sizes = {"File MB": path.stat().st_size / MEGABYTE, "Added to the peak, MB": after - before}
        times = {"Octavo s": ours, "llama-cpp-python s": theirs, "Ratio": ours / theirs}
        yield {"Case": f"{_NAMES[model]} Q8_0", **sizes, **times}


def _llama_cpp_logits(path: Path, passages: list[list[int]]) -> np.ndarray:
    import llama_cpp

    model, logits = llama_cpp.Llama(str(path), logits_all=True, n_threads=thread_count(), verbose=False), []
    for passage in passages:
        model.reset()
        model.eval(passage)
        logits.append(model.scores[: len(passage)].copy())
    model.close()
    return np.stack(logits)


def _divergence(exact: torch.Tensor, logits: np.ndarray) -> float:
    return float((exact.exp() * (exact - torch.from_numpy(logits).log_softmax(-1))).sum(-1).mean())


def gguf_accuracy() -> Iterator[dict]:
    """The text is Python's own reference manual. The exact model is the bf16 checkpoint, run in fp32."""
    os.environ.update(bindings())
    sys.path.append(bindings()["PYTHONPATH"])
    for model in _NAMES:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        passages = [tokenizer.encode(topics[name])[:_PROMPT] for name in ("execmodel", "objects")]
        with torch.no_grad():
            stock = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
            exact = stock(torch.tensor(passages)).logits.log_softmax(-1)
        del stock
        for kind in "Q8_0", "Q4_0", "Q4_K_M":
            llm = octavo.LLM(path := gguf_file(model, kind))
            ours = _divergence(exact, np.stack([llm.logits(passage) for passage in passages]))
            theirs = _divergence(exact, _llama_cpp_logits(path, passages))
            yield {"Case": f"{_NAMES[model]} {kind}", "Octavo": ours, "llama.cpp": theirs, "Ratio": ours / theirs}
