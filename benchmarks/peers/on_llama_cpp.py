"""llama.cpp's own programs: its converter, its quantiser, its benchmark and its Python bindings."""

import json
import sys
from functools import cache
from pathlib import Path
from statistics import median

import huggingface_hub
from programs import output

from octavo.cli.answering import DEFAULT_MODEL
from octavo.cpu.runtime.cores import thread_count
from peers.on_ggml import LLAMA_CPP

SMOLLM, GRANITE = DEFAULT_MODEL, "ibm-granite/granite-3.1-1b-a400m-instruct"
_PROGRAMS = LLAMA_CPP / "build/bin"


@cache
def folder_of(model: str) -> Path:
    patterns = ["*.json", "merges.txt", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))


def gguf_file(model: str, kind: str) -> Path:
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


def llama_cpp_rate(path: Path, *test: object) -> float:
    """The faster of its two attention kernels."""
    settings = "-m", path, "-t", thread_count(), "-fa", "on,off", "-o", "json"
    results = json.loads(output(_PROGRAMS / "llama-bench", *settings, *test))
    return max(median(result["samples_ts"]) for result in results)


def bindings() -> dict[str, str]:
    """The environment in which `import llama_cpp` finds llama-cpp-python, on the library that was built here."""
    return {"PYTHONPATH": str(LLAMA_CPP.parent / "bindings"), "LLAMA_CPP_LIB_PATH": str(_PROGRAMS)}
