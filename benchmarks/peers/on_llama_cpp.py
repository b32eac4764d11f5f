"""llama.cpp's own programs: its converter, its quantiser, its benchmark and its Python bindings."""

import json
import sys
from functools import cache
from pathlib import Path

import huggingface_hub
import numpy as np
from programs import NEW_TOKENS, Job, output

from octavo.cli.answering import DEFAULT_MODEL
from octavo.cpu.runtime.cores import thread_count
from peers.on_ggml import LLAMA_CPP

SMOLLM = DEFAULT_MODEL
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NAMES = {SMOLLM: "SmolLM2", GRANITE: "granite"}
CACHES = "f16", "q8_0"
_PROGRAMS = LLAMA_CPP / "build/bin"


@cache
def folder_of(model: str) -> Path:
    patterns = ["*.json", "merges.txt", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))


def gguf_file(model: str, kind: str) -> Path:
    """Return the path of the model as a GGUF file of this type, which is converted and quantised on first use."""
    path = LLAMA_CPP.parent / f"{Path(model).name}-{kind}.gguf"
    if not path.exists():
        unfinished = path.with_suffix(".part")
        if kind == "bf16":
            converter = LLAMA_CPP / "convert_hf_to_gguf.py"
            output(sys.executable, converter, folder_of(model), "--outtype=bf16", "--outfile", unfinished)
        else:
            output(_PROGRAMS / "llama-quantize", gguf_file(model, "bf16"), unfinished, kind)
        unfinished.rename(path)
    return path


def file_rates(path: Path, job: Job, cache: str) -> np.ndarray:
    """Return tokens per second for the prompt and for generation, without sampling.

    Each is the better of the runs with and without flash attention.
    """
    context = job.sequences * (job.depth + 256)
    depths = ",".join([str(job.depth)] * job.repeats)
    settings = ["-m", path, "-t", thread_count(), "-c", context]
    settings += ["-ctk", cache, "-ctv", cache, "--output-format", "jsonl"]
    settings += ["-npp", depths, "-ntg", NEW_TOKENS, "-npl", job.sequences]
    best = []
    for flash in ("on", "off") if cache == "f16" else ("on",):  # a quantised cache needs flash attention
        lines = output(_PROGRAMS / "llama-batched-bench", *settings, "-fa", flash).splitlines()
        results = [json.loads(line) for line in lines if line.startswith("{")]
        best.append(np.median([(result["speed_pp"], result["speed_tg"]) for result in results], axis=0))
    return np.max(best, axis=0)


def rates(job: Job, cache: str) -> np.ndarray:
    return file_rates(gguf_file(job.model, "Q8_0" if job.eight_bits else "bf16"), job, cache)


def bindings() -> dict[str, str]:
    """The environment in which `import llama_cpp` finds llama-cpp-python, on the library that was built here."""
    return {"PYTHONPATH": str(LLAMA_CPP.parent / "bindings"), "LLAMA_CPP_LIB_PATH": str(_PROGRAMS)}
