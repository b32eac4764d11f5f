"""A model's shape, from its config.json. Whatever would change the arithmetic and is not supported is refused."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.arrays import finite_number, whole_number
from octavo.cpu.experts import MAX_EXPERTS
from octavo.cpu.pages import MAX_HEAD_DIM
from octavo.errors import ModelError
from octavo.models.source import Source

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True, eq=False)
class Config:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    norm_eps: float
    activation: str
    experts: int  # or 0, for dense MLPs
    choices: int  # of experts, for each token
    attention_scale: float | None
    embedding_scale: float
    residual_scale: float
    logit_divisor: float
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rope_frequencies: np.ndarray  # [head_dim / 2], in radians a token
    stop_tokens: frozenset[int]


def _supported(name: str, value: Any, choices: Any) -> Any:
    if value not in list(choices):
        raise ValueError(f"{name} is {value!r}, but Octavo supports only {', '.join(map(repr, choices))}")
    return value


def _rope_frequencies(fields: dict[str, Any], head_dim: int) -> np.ndarray:
    rope = {"rope_theta": 10_000, **fields, **(fields.get("rope_scaling") or fields.get("rope_parameters") or {})}

    def positive(name: str) -> float:
        return finite_number(rope.get(name), name, 1e-6)

    kind = _supported("rope_type", rope.get("rope_type", rope.get("type", "default")), ("default", "linear", "llama3"))
    _supported("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
    _supported("rotary_dim", rope.get("rotary_dim", head_dim), (head_dim,))
    frequencies = positive("rope_theta") ** -(np.arange(0, head_dim, 2) / head_dim)
    if (divisors := rope.get("rope_freqs.weight")) is not None:  # how a GGUF file gives Llama 3's scaling
        if np.shape(divisors) != frequencies.shape or not np.all(divisors > 0):
            raise ValueError(f"rope_freqs.weight must be {len(frequencies)} positive numbers")
        frequencies /= divisors
    if kind == "default":
        return frequencies
    kept: Any = 0
    if kind == "llama3":  # slows only the waves that are long beside the original context
        turns = frequencies * positive("original_max_position_embeddings") / (2 * math.pi)
        kept = np.interp(turns, [positive("low_freq_factor"), positive("high_freq_factor")], [0, 1])
    return frequencies * (kept + (1 - kept) / positive("factor"))


def _parse(fields: dict[str, Any], generation: dict[str, Any]) -> Config:
    def size(name: str, default: int | None = None, most: int = 1 << 30) -> int:
        return whole_number(fields.get(name, default), name, 1, most)

    def factor(name: str) -> float:
        return finite_number(fields.get(name, 1) if is_granite else 1, name, 1e-9)

    kind = _supported("model_type", fields.get("model_type"), ("llama", "granite", "granitemoe"))
    is_granite = kind != "llama"
    experts = size("num_local_experts", 8, MAX_EXPERTS) if kind == "granitemoe" else 0
    if fields.get("num_local_experts") and kind == "llama":
        raise ValueError("it is a llama with experts, such as Mixtral, which Octavo does not support")
    if fields.get("quantization_config"):
        raise ValueError("it has a quantization_config, but Octavo reads quantised weights only from GGUF files")
    hidden, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads, MAX_HEAD_DIM)
    if heads % kv_heads or head_dim % 2:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads, and head_dim must be even")
    stops = generation.get("eos_token_id")
    stops = fields.get("eos_token_id", []) if stops is None else stops
    return Config(
        layers=size("num_hidden_layers"),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=size("vocab_size"),
        context=size("max_position_embeddings", 2048),
        norm_eps=finite_number(fields.get("rms_norm_eps", 1e-6), "rms_norm_eps", 0),
        activation=_ACTIVATIONS[_supported("hidden_act", fields.get("hidden_act", "silu"), _ACTIVATIONS)],
        experts=experts,
        choices=size("num_experts_per_tok", 2, experts) if experts else 0,
        attention_scale=factor("attention_multiplier") if is_granite else None,
        embedding_scale=factor("embedding_multiplier"),
        residual_scale=factor("residual_multiplier"),
        logit_divisor=factor("logits_scaling"),
        attention_bias=bool(fields.get("attention_bias")),
        mlp_bias=bool(fields.get("mlp_bias")),
        tied_embeddings=bool(fields.get("tie_word_embeddings")),
        rope_frequencies=_rope_frequencies(fields, head_dim),
        stop_tokens=frozenset(whole_number(stop, "eos_token_id", 0) for stop in np.ravel(stops)),
    )


def parse_config(name: str, fields: dict[str, Any], generation: dict[str, Any]) -> Config:
    try:
        return _parse(fields, generation)
    except (TypeError, ValueError) as error:
        raise ModelError(f"cannot run {name}: {error}") from None


def read_config(source: Source) -> Config:
    fields = {name: value for name, value in source.settings("config.json").items() if value is not None}
    return parse_config(source.name, fields, source.settings("generation_config.json"))
