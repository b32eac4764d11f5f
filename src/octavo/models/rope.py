"""The frequencies of rotary position embeddings, under each way of stretching them to a longer context."""

import math
from typing import Any, NamedTuple

import numpy as np

from octavo.arguments import finite_number

GGUF_DIVISORS = "rope_freqs.weight"  # how a GGUF file gives Llama 3's scaling
# Dynamic scaling begins only past `max_position_embeddings`, where the context ends.
_KINDS = "default", "dynamic", "linear", "llama3", "yarn"


class Rope(NamedTuple):
    kind: str
    frequencies: np.ndarray  # [head_dim / 2], in radians a token
    magnitude: float = 1  # of the cosines and sines
    context: int = 0  # that it stretches to, if the model's own field does not say


def supported(name: str, value: Any, choices: Any) -> Any:
    if value not in list(choices):
        raise ValueError(f"{name} is {value!r}, but Octavo supports only {', '.join(map(repr, choices))}")
    return value


def parse_rope(fields: dict[str, Any], head_dim: int) -> Rope:
    """`fields` are the config's, with its RoPE's own on top."""

    def positive(name: str, default: float | None = None) -> float:
        return finite_number(default if fields.get(name) is None else fields[name], name, 1e-6)

    kind = supported("rope_type", fields.get("rope_type", fields.get("type", "default")), _KINDS)
    for name, plain in ("partial_rotary_factor", 1), ("rotary_dim", head_dim), ("attn_factor", 1), ("alpha", None):
        supported(name, fields.get(name, plain), [plain])
    theta, pairs = positive("rope_theta", 10_000), np.arange(head_dim // 2)
    frequencies = theta ** -(2 * pairs / head_dim)
    if (divisors := fields.get(GGUF_DIVISORS)) is not None:
        if np.shape(divisors) != frequencies.shape or not np.all(divisors > 0):
            raise ValueError(f"{GGUF_DIVISORS} must be {len(frequencies)} positive numbers")
        frequencies /= divisors
    if kind in ("default", "dynamic"):
        return Rope(kind, frequencies)
    factor = positive("factor")
    if kind == "linear":
        return Rope(kind, frequencies * (1 / factor))

    # The others slow only the waves that are long beside the original context.
    original = positive("original_max_position_embeddings", fields.get("max_position_embeddings"))
    if kind == "llama3":
        turns = frequencies * original / (2 * math.pi)
        kept = np.interp(turns, [positive("low_freq_factor"), positive("high_freq_factor")], [0, 1])
        return Rope(kind, frequencies * (kept + (1 - kept) / factor))

    def pair_that_makes(turns: float) -> float:
        return head_dim * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(max(theta, 1.001)))

    def gain(share: float) -> float:
        return 1 + 0.1 * share * math.log(max(factor, 1))

    low, high = pair_that_makes(positive("beta_fast", 32)), pair_that_makes(positive("beta_slow", 1))
    if fields.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    kept = 1 - np.clip((pairs - low) / (high - low or 0.001), 0, 1)
    has_both = fields.get("mscale") and fields.get("mscale_all_dim")
    usual = gain(positive("mscale")) / gain(positive("mscale_all_dim")) if has_both else gain(1)
    stretched = frequencies * (kept + (1 - kept) / factor)
    return Rope(kind, stretched, positive("attention_factor", usual), int(original * factor))
