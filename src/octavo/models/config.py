"""A model's shape, from its config.json. Whatever would change the arithmetic and is not supported is refused."""

from dataclasses import dataclass
from typing import Any

from octavo.arguments import finite_number, whole_number
from octavo.cpu.kv.pages import MAX_HEAD_DIM
from octavo.cpu.linear.experts import MAX_EXPERTS
from octavo.errors import ModelError
from octavo.models.architectures import ARCHITECTURES, Architecture
from octavo.models.rope import Rope, parse_rope
from octavo.models.settings import Settings, supported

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
# transformers applies these to a model of any family. A field that is neither here nor read below has no effect in
# transformers either, which tests/models/test_config.py checks against its source.
_REFUSED = {
    "quantization_config": "Octavo reads quantised weights only from GGUF files",
    "use_bidirectional_attention": "Octavo's decoder is causal",
    "per_layer_config": "Octavo needs every layer to have the same sizes",
    "attention_chunk_size": "Octavo's decoder has no chunked attention",
    "kv_sharing_modes": "Octavo's layers do not share keys and values",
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
    fields_read: frozenset[str]  # the names of the fields that all this depends on
    expert_layers: frozenset[int] = frozenset()
    experts: int = 0
    expert_intermediate: int = 0
    choices: int = 0  # of experts, for each token
    normalise_choices: bool = True


def _windows(architecture: Architecture, fields: Settings, layers: int, context: int) -> tuple[int | None, ...]:
    window = fields.get("sliding_window")
    if not fields.get("use_sliding_window", True):
        window = None
    is_windowed, kinds = architecture.is_windowed, fields.get("layer_types")
    if not is_windowed:
        # transformers' cache would apply the window to generated tokens, and its mask would not apply it to prompts.
        if window and kinds is None and whole_number(window, "sliding_window", 1) < context:
            raise ValueError("it has a sliding_window, which its model_type does not define; set that to null")
        window = None
    elif window is not None:
        window = whole_number(window, "sliding_window", 1)
    if kinds is None:
        return tuple(
            window if window and is_windowed and is_windowed(fields, layer) else None for layer in range(layers)
        )
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise ValueError(f"layer_types must be a list of {layers:,} names")
    choices = [FULL, SLIDING] if window else [FULL]
    if window and architecture.has_experts:  # transformers gives every layer of these families the same mask
        choices = [SLIDING]
    return tuple(window if supported("one of layer_types", kind, choices) == SLIDING else None for kind in kinds)


def _rope_object(value: Any, name: str) -> dict[str, Any]:
    """An object of RoPE parameters, with `type` under its newer name."""
    if not isinstance(value, dict | None):
        raise TypeError(f"{name} must be an object, not {value!r}")
    parameters = dict(value or {})
    if "type" in parameters:
        parameters.setdefault("rope_type", parameters.pop("type"))
    return parameters


def _ropes(architecture: Architecture, fields: Settings, head_dim: int, context: int) -> tuple[Rope, ...]:
    def parse(parameters: dict[str, Any]) -> Rope:
        return parse_rope(Settings(parameters, "the RoPE parameter "), head_dim, context)

    fields.expect("partial_rotary_factor", 1)
    fields.expect("rotary_dim", head_dim)
    parameters = _rope_object(fields.get("rope_parameters"), "rope_parameters")
    scaling = _rope_object(fields.get("rope_scaling"), "rope_scaling")  # the older field, which users still add
    theta = {"rope_theta": fields.get("rope_theta")}
    if "rope_local_base_freq" in architecture.defaults:
        by_layer_type = Settings(parameters, "rope_parameters.")
        full = theta | _rope_object(by_layer_type.get(FULL), FULL) | scaling
        local = {"rope_theta": fields.get("rope_local_base_freq")} | _rope_object(by_layer_type.get(SLIDING), SLIDING)
        by_layer_type.refuse_unread()
        return parse(full), parse(local)
    if FULL in parameters or SLIDING in parameters:
        raise ValueError("rope_parameters differ by layer type, which Octavo supports only for Gemma 3")
    if scaling:  # it replaces the way of scaling, and leaves the rest
        parameters = {name: parameters[name] for name in ("rope_theta", "partial_rotary_factor") if name in parameters}
    parameters = theta | parameters | scaling
    if original := fields.get("original_max_position_embeddings"):  # transformers lets the outer field win
        parameters["original_max_position_embeddings"] = original
    return (parse(parameters),)


def _experts(architecture: Architecture, fields: Settings, layers: int) -> dict[str, Any]:
    count = fields.get("num_local_experts", fields.get("num_experts"))
    if not architecture.has_experts:
        supported("num_local_experts", count or None, [None])
        return {}
    count = whole_number(count, "num_local_experts", 1, MAX_EXPERTS)
    own = fields if "norm_topk_prob" in architecture.defaults else Settings({})  # the others ignore Qwen's fields
    step, dense = whole_number(own.get("decoder_sparse_step", 1), "decoder_sparse_step", 1), own.get("mlp_only_layers")
    size = own.get("moe_intermediate_size", fields.get("intermediate_size"))
    return {
        "expert_layers": frozenset(range(step - 1, layers, step)) - frozenset(dense or ()),
        "experts": count,
        "expert_intermediate": whole_number(size, "the experts' intermediate_size", 1, _MAX_SIZE),
        "choices": whole_number(fields.get("num_experts_per_tok"), "num_experts_per_tok", 1, count),
        "normalise_choices": bool(own.get("norm_topk_prob")) or own is not fields,
    }


def _text_fields(given: dict[str, Any]) -> tuple[Architecture, Settings]:
    if given.get("model_type") == "gemma3":  # which sees images too
        outer = {name: given[name] for name in _REFUSED if given.get(name)}
        given = {**(given.get("text_config") or {}), **outer, "model_type": "gemma3_text"}
    architecture = ARCHITECTURES[supported("model_type", given.get("model_type"), ARCHITECTURES)]
    if "num_experts" in given:  # transformers takes either name, and either must outrank a default
        given = {"num_local_experts": given["num_experts"], **given}
    fields = Settings({**architecture.defaults, **given, **architecture.fixed})  # null turns off a default
    for name, reason in _REFUSED.items():
        if fields.get(name):
            raise ValueError(f"it has {name}, but {reason}")
    fields.expect("is_causal", True)
    return architecture, fields


def _parse(given: dict[str, Any]) -> Config:
    def size(name: str, default: int | None = None, most: int = _MAX_SIZE) -> int:
        return whole_number(fields.get(name, default), name, 1, most)

    def factor(name: str) -> float:
        return finite_number(fields.get(name, 1) if architecture.multipliers else 1, name, 1e-9)

    def cap(name: str) -> float | None:
        value = fields.get(name) if architecture.is_gemma else None
        return None if value is None else finite_number(value, name, 1e-9)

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
        fields.expect("attn_logit_softcapping", None)
    context = size("max_position_embeddings", 2048)
    ropes = _ropes(architecture, fields, head_dim, context)
    context = max(context, min(ropes[0].context, _MAX_SIZE))
    return Config(
        architecture=architecture,
        layers=layers,
        hidden=hidden,
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=size("vocab_size"),
        context=context,
        norm_eps=finite_number(fields.get("rms_norm_eps", 1e-6), "rms_norm_eps", 0),
        activation=ACTIVATIONS[supported(name, fields.get(name, activation), ACTIVATIONS)],
        windows=_windows(architecture, fields, layers, context),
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
        **_experts(architecture, fields, layers),
        fields_read=frozenset(fields.names_read),
    )


def parse_config(name: str, fields: dict[str, Any]) -> Config:
    try:
        return _parse(fields)
    except (TypeError, ValueError) as error:
        raise ModelError(f"cannot run {name}: {error}") from None
