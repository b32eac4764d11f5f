"""Models in GGUF files, beside llama.cpp: speed, loading and accuracy."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from peers.on_llama_cpp import NAMES, bindings, file_rates, gguf_file
from programs import MEGABYTE, OCTAVO_START, PRINT_PEAK, Job, octavo_rates, open_llm, output, seconds_to_first_token

import octavo
from octavo.cpu.runtime.cores import thread_count

_FILES = [(model, kind) for model in NAMES for kind in ("Q8_0", "Q4_0", "Q4_K_M")]
_PROMPT = 512

_LLAMA_CPP_START = f"""
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_threads={thread_count()}, verbose=False)
model.create_chat_completion([{{"role": "user", "content": "Hello"}}], max_tokens=1)
print(flush=True)
"""
_LOADING_PEAKS = f"import sys; from octavo import LLM; {PRINT_PEAK}; LLM(sys.argv[1]); {PRINT_PEAK}"


def gguf_speed() -> Iterator[dict]:
    """Tokens per second on each file. llama.cpp runs between runs of Octavo, whose median counts."""
    for model, kind in _FILES:
        path = gguf_file(model, kind)
        llm = open_llm(path)
        ours = [octavo_rates(llm, _PROMPT)]
        theirs = file_rates(path, Job(model, eight_bits=False, depth=_PROMPT), "f16")
        ours += [octavo_rates(llm, _PROMPT) for _ in range(2)]
        for phase, rate, peer_rate in zip(("prompt", "generation"), np.median(ours, axis=0), theirs, strict=True):
            rates = {"Octavo tokens/s": rate, "llama.cpp tokens/s": peer_rate}
            yield {"Case": f"{NAMES[model]} {kind}, {phase}", **rates, "Lead": rate / peer_rate}


def gguf_loading() -> Iterator[dict]:
    """The memory that loading adds, and the time from starting Python to the first token."""
    for model in NAMES:
        path = gguf_file(model, "Q8_0")
        before, after = (
            int(peak) * 1024 / MEGABYTE for peak in output(sys.executable, "-c", _LOADING_PEAKS, path).split()
        )
        rounds = [
            [seconds_to_first_token(code, path, **bindings()) for code in (OCTAVO_START, _LLAMA_CPP_START)]
            for _ in range(4)
        ]
        ours, theirs = np.median(rounds[1:], axis=0)  # the first round may compile kernels
        sizes = {"File MB": path.stat().st_size / MEGABYTE, "Added to the peak, MB": after - before}
        times = {"Octavo s": ours, "llama-cpp-python s": theirs, "Ratio": ours / theirs}
        yield {"Case": f"{NAMES[model]} Q8_0", **sizes, **times}


def _llama_cpp_logits(path: Path, passages: list[list[int]]) -> np.ndarray:
    import llama_cpp

    model = llama_cpp.Llama(str(path), logits_all=True, n_threads=thread_count(), verbose=False)
    logits = []
    for passage in passages:
        model.reset()
        model.eval(passage)
        logits.append(model.scores[: len(passage)].copy())
    model.close()
    return np.stack(logits)


def _divergence(exact: torch.Tensor, logits: np.ndarray) -> float:
    """The mean KL divergence of `logits` from the log-probabilities `exact`."""
    return float((exact.exp() * (exact - torch.from_numpy(logits).log_softmax(-1))).sum(-1).mean())


def gguf_accuracy() -> Iterator[dict]:
    """Each engine's divergence from the bf16 checkpoint run in fp32, on text from Python's reference manual."""
    os.environ.update(bindings())
    sys.path.append(bindings()["PYTHONPATH"])
    for model in NAMES:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        passages = [tokenizer.encode(topics[name])[:_PROMPT] for name in ("execmodel", "objects")]
        with torch.no_grad():
            stock = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
            exact = stock(torch.tensor(passages)).logits.log_softmax(-1)
        del stock
        for kind in "Q8_0", "Q4_0", "Q4_K_M":
            path = gguf_file(model, kind)
            llm = octavo.LLM(path)
            ours = _divergence(exact, np.stack([llm.logits(passage) for passage in passages]))
            theirs = _divergence(exact, _llama_cpp_logits(path, passages))
            yield {"Case": f"{NAMES[model]} {kind}", "Octavo": ours, "llama.cpp": theirs, "Ratio": ours / theirs}
