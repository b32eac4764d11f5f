"""OpenVINO GenAI, and its exporter. Their environment has no telemetry package."""

from pathlib import Path

import numpy as np
from programs import NEW_TOKENS, Job, output

from octavo.cpu.runtime.cores import thread_count
from peers.on_ggml import LLAMA_CPP
from peers.on_llama_cpp import folder_of
from peers.on_openvino import HAS_BF16

CACHES = "u8", "f16", "bf16" if HAS_BF16 else "f32"
_PROGRAMS = LLAMA_CPP.parent / "genai/bin"


def _exported(model: str, kind: str) -> Path:
    path = LLAMA_CPP.parent / f"{Path(model).name}-{kind}.openvino"
    if not path.exists():
        unfinished = path.with_suffix(".part")
        settings = "--task", "text-generation-with-past", "--weight-format", kind
        output(_PROGRAMS / "optimum-cli", "export", "openvino", "-m", folder_of(model), *settings, unfinished)
        unfinished.rename(path)
    return path


def rates(job: Job, cache: str) -> np.ndarray:
    """Return tokens per second, for the prompt and for generation. GenAI has no bf16 weights, so it gets f16."""
    model = _exported(job.model, "int8" if job.eight_bits else "fp16")
    sizes = job.sequences, job.depth, NEW_TOKENS
    driver = Path(__file__).with_name("genai_driver.py")
    printed = output(_PROGRAMS / "python", driver, model, cache, thread_count(), *sizes, job.repeats)
    return np.median(np.array(printed.split(), float).reshape(-1, 2), axis=0)
