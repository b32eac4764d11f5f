"""The frequencies of rotary position embeddings, under each way of stretching them to a longer context."""

import math
from typing import NamedTuple

import numpy as np

from octavo.arguments import finite_number
from octavo.models.settings import Settings, supported

# Two parameters that only GGUF files have, under their names there.
GGUF_DIVISORS = "rope_freqs.weight"  # of the frequencies, which is how such a file gives Llama 3's scaling
GGUF_MAGNITUDE = "rope.scaling.attn_factor"  # multiplies the magnitude, whatever the kind

# Dynamic scaling begins only past `max_position_embeddings`, where the context ends.
_KINDS = "default", "dynamic", "linear", "llama3", "yarn"
_IGNORED = (
    # Each of these belongs to some kinds, and means nothing to the others.
    *("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    # Neither transformers nor llama.cpp applies these.
    *("attn_factor", "finetuned"),
    # These share the frequencies among an image's axes, and text has the same position on every axis.
    *("mrope_section", "mrope_interleaved"),
)


class Rope(NamedTuple):
    kind: str
    frequencies: np.ndarray  # [head_dim / 2], in radians a token
    magnitude: float = 1  # of the cosines and sines
    context: int = 0  # that it stretches to, if the model's own field does not say


def _positive(parameters: Settings, name: str, default: float | None = None) -> float:
    return finite_number(parameters.get(name, default), name, 1e-6)


def _llama3(parameters: Settings, frequencies: np.ndarray, context: int) -> Rope:
    """Slow the waves that are long beside the original context, and keep the short ones."""
    factor = _positive(parameters, "factor")
    cycles = frequencies * _positive(parameters, "original_max_position_embeddings", context) / (2 * math.pi)
    bounds = [_positive(parameters, "low_freq_factor"), _positive(parameters, "high_freq_factor")]
    kept = np.interp(cycles, bounds, [0, 1])
    return Rope("llama3", frequencies * (kept + (1 - kept) / factor))


def _yarn(parameters: Settings, frequencies: np.ndarray, context: int, theta: float) -> Rope:
    """Like Llama 3's scaling, but the blend is linear in the pair's number, and the magnitude grows."""
    head_dim = 2 * len(frequencies)
    original = _positive(parameters, "original_max_position_embeddings", context)
    factor = _positive(parameters, "factor", context / original)

    def pair_that_makes(name: str, default_cycles: float) -> float:
        cycles = finite_number(parameters.get(name) or default_cycles, name, 1e-6)
        return head_dim * math.log(original / (cycles * 2 * math.pi)) / (2 * math.log(max(theta, 1.001)))

    def magnitude_for(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    low, high = pair_that_makes("beta_fast", 32), pair_that_makes("beta_slow", 1)
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    kept = 1 - np.clip((np.arange(len(frequencies)) - low) / (high - low or 0.001), 0, 1)
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        usual = magnitude_for(_positive(parameters, "mscale")) / magnitude_for(_positive(parameters, "mscale_all_dim"))
    else:
        usual = magnitude_for(1)
    stretched = frequencies * (kept + (1 - kept) / factor)
    return Rope("yarn", stretched, _positive(parameters, "attention_factor", usual), int(original * factor))


def parse_rope(parameters: Settings, head_dim: int, context: int) -> Rope:
    """`parameters` are those of transformers' `rope_parameters`. Any that is not known here is refused."""
    if parameters.get("rope_type") is None and parameters.get("factor", 1) != 1:
        raise ValueError("its RoPE has a factor but no rope_type")
    kind = supported("rope_type", parameters.get("rope_type", "default"), _KINDS)
    parameters.expect("partial_rotary_factor", 1)
    parameters.expect("extrapolation_factor", 1)
    theta = _positive(parameters, "rope_theta", 10_000)
    frequencies = theta ** -(2 * np.arange(head_dim // 2) / head_dim)
    if (divisors := parameters.get(GGUF_DIVISORS)) is not None:
        if np.shape(divisors) != frequencies.shape or not np.all(np.greater(divisors, 0)):
            raise ValueError(f"{GGUF_DIVISORS} must be {len(frequencies)} positive numbers")
        frequencies /= divisors
    if kind == "linear":
        rope = Rope(kind, frequencies * (1 / _positive(parameters, "factor")))
    elif kind == "llama3":
        rope = _llama3(parameters, frequencies, context)
    elif kind == "yarn":
        rope = _yarn(parameters, frequencies, context, theta)
    else:
        rope = Rope(kind, frequencies)
    magnitude = rope.magnitude * _positive(parameters, GGUF_MAGNITUDE, 1)
    parameters.ignore(_IGNORED)
    parameters.refuse_unread()
    return rope._replace(magnitude=magnitude)
