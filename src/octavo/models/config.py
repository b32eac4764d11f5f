"""A model's shape, from its config.json. Whatever would change the arithmetic and is not supported is refused."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.arguments import finite_number, whole_number
from octavo.cpu.experts import MAX_EXPERTS
from octavo.cpu.pages import MAX_HEAD_DIM
from octavo.errors import ModelError
from octavo.models.architectures import ARCHITECTURES, Architecture
from octavo.models.rope import Rope, parse_rope, supported
from octavo.models.source import Source

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_MAX_LAYERS = 4096
_MAX_SIZE = 1 << 30
FULL, SLIDING = "full_attention", "sliding_attention"
_REFUSED = {
    "quantization_config": "Octavo reads quantised weights only from GGUF files",
    "use_bidirectional_attention": "Octavo's decoder is causal",
    "per_layer_config": "Octavo needs every layer to have the same sizes",
    "attention_chunk_size": "Octavo's decoder has no chunked attention",
}


@dataclass(frozen=True, eq=False)
class Config:
    architecture: Architecture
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
    windows: tuple[int | None, ...]  # for each layer
    ropes: tuple[Rope, ...]  # a second one is for the layers that have a window
    attention_scale: float | None
    attention_softcap: float | None
    embedding_scale: float
    residual_scale: float
    logit_divisor: float
    logit_softcap: float | None
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    stop_tokens: frozenset[int]
    expert_layers: frozenset[int] = frozenset()
    experts: int = 0
    expert_intermediate: int = 0
    choices: int = 0  # of experts, for each token
    normalise_choices: bool = True


def _windows(architecture: Architecture, fields: dict[str, Any], layers: int) -> tuple[int | None, ...]:
    is_windowed = architecture.is_windowed
    may_slide = is_windowed and fields.get("use_sliding_window", True)
    window = fields.get("sliding_window") if may_slide else None
    window = None if window is None else whole_number(window, "sliding_window", 1)
    if (kinds := fields.get("layer_types")) is None:
        return tuple(
            window if window and is_windowed and is_windowed(fields, layer) else None for layer in range(layers)
        )
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise ValueError(f"layer_types must be a list of {layers:,} names")
    choices = [FULL, SLIDING] if window else [FULL]
    return tuple(window if supported("one of layer_types", kind, choices) == SLIDING else None for kind in kinds)


def _ropes(architecture: Architecture, fields: dict[str, Any], head_dim: int) -> tuple[Rope, ...]:
    own, older = fields.get("rope_parameters") or {}, fields.get("rope_scaling") or {}
    for name, settings in ("rope_parameters", own), ("rope_scaling", older):
        if not isinstance(settings, dict):
            raise TypeError(f"{name} must be an object, not {settings!r}")
    if "rope_local_base_freq" not in architecture.defaults:
        if FULL in own or SLIDING in own:
            raise ValueError("rope_parameters differ by layer type, which Octavo supports only for Gemma 3")
        return (parse_rope(fields | (older or own), head_dim),)
    local = {"rope_theta": fields.get("rope_local_base_freq"), **(own.get(SLIDING) or {})}
    return parse_rope(fields | (own.get(FULL) or {}) | older, head_dim), parse_rope(local, head_dim)


def _experts(architecture: Architecture, fields: dict[str, Any], layers: int) -> dict[str, Any]:
    count = fields.get("num_local_experts", fields.get("num_experts"))
    if not architecture.has_experts:
        supported("num_local_experts", count or None, [None])
        return {}
    count = whole_number(count, "num_local_experts", 1, MAX_EXPERTS)
    own = fields if "norm_topk_prob" in architecture.defaults else {}  # Qwen's fields, which the others ignore
    step, dense = whole_number(own.get("decoder_sparse_step", 1), "decoder_sparse_step", 1), own.get("mlp_only_layers")
    size = own.get("moe_intermediate_size", fields.get("intermediate_size"))
    return {
        "expert_layers": frozenset(range(step - 1, layers, step)) - frozenset(dense or ()),
        "experts": count,
        "expert_intermediate": whole_number(size, "the experts' intermediate_size", 1, _MAX_SIZE),
        "choices": whole_number(fields.get("num_experts_per_tok"), "num_experts_per_tok", 1, count),
        "normalise_choices": bool(own.get("norm_topk_prob", True)),
    }


def _text_fields(given: dict[str, Any]) -> tuple[Architecture, dict[str, Any]]:
    if given.get("model_type") == "gemma3":  # which sees images too
        shared = {name: given[name] for name in ("eos_token_id", "quantization_config") if given.get(name)}
        given = {**(given.get("text_config") or {}), **shared, "model_type": "gemma3_text"}
    architecture = ARCHITECTURES[supported("model_type", given.get("model_type"), ARCHITECTURES)]
    merged = {**architecture.defaults, **given, **architecture.fixed}  # null turns off what is on by default
    fields = {name: value for name, value in merged.items() if value is not None}
    for name, reason in _REFUSED.items():
        if fields.get(name):
            raise ValueError(f"it has {name}, but {reason}")
    supported("is_causal", fields.get("is_causal", True), [True])
    return architecture, fields


def _parse(given: dict[str, Any], generation: dict[str, Any]) -> Config:
    def size(name: str, default: int | None = None, most: int = _MAX_SIZE) -> int:
        return whole_number(fields.get(name, default), name, 1, most)

    def factor(name: str) -> float:
        return finite_number(fields.get(name, 1) if architecture.multipliers else 1, name, 1e-9)

    def cap(name: str) -> float | None:
        return finite_number(fields[name], name, 1e-9) if architecture.is_gemma and name in fields else None

    architecture, fields = _text_fields(given)
    layers, hidden, heads = (
        size("num_hidden_layers", most=_MAX_LAYERS),
        size("hidden_size"),
        size("num_attention_heads"),
    )
    kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads, MAX_HEAD_DIM)
    if heads % kv_heads or head_dim % 2:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads, and head_dim must be even")
    name, activation = "hidden_act", "silu"
    attention_scale = factor("attention_multiplier") if architecture.multipliers else None
    if architecture.is_gemma:
        name, activation = "hidden_activation", "gelu_pytorch_tanh"
        attention_scale = finite_number(fields.get("query_pre_attn_scalar"), "query_pre_attn_scalar", 1e-9) ** -0.5
    if architecture.is_gemma and architecture.head_norms:  # transformers ignores it there, and others do not
        supported("attn_logit_softcapping", fields.get("attn_logit_softcapping"), [None])
    ropes, stops = _ropes(architecture, fields, head_dim), generation.get("eos_token_id")
    stops = fields.get("eos_token_id", []) if stops is None else stops
    return Config(
        architecture=architecture,
        layers=layers,
        hidden=hidden,
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=size("vocab_size"),
        context=max(size("max_position_embeddings", 2048), min(ropes[0].context, _MAX_SIZE)),
        norm_eps=finite_number(fields.get("rms_norm_eps", 1e-6), "rms_norm_eps", 0),
        activation=ACTIVATIONS[supported(name, fields.get(name, activation), ACTIVATIONS)],
        windows=_windows(architecture, fields, layers),
        ropes=ropes,
        attention_scale=attention_scale,
        attention_softcap=cap("attn_logit_softcapping"),
        embedding_scale=hidden**0.5 if architecture.is_gemma else factor("embedding_multiplier"),
        residual_scale=factor("residual_multiplier"),
        logit_divisor=factor("logits_scaling"),
        logit_softcap=cap("final_logit_softcapping"),
        qkv_bias=bool(fields.get("attention_bias") or architecture.fixed.get("qkv_bias")),
        output_bias=bool(fields.get("attention_bias")),
        mlp_bias=bool(fields.get("mlp_bias")),
        tied_embeddings=bool(fields.get("tie_word_embeddings")),
        stop_tokens=frozenset(whole_number(stop, "eos_token_id", 0) for stop in np.ravel(stops)),
        **_experts(architecture, fields, layers),
    )


def parse_config(name: str, fields: dict[str, Any], generation: dict[str, Any]) -> Config:
    try:
        return _parse(fields, generation)
    except (TypeError, ValueError) as error:
        raise ModelError(f"cannot run {name}: {error}") from None


def read_config(source: Source) -> Config:
    return parse_config(source.name, source.settings("config.json"), source.settings("generation_config.json"))
