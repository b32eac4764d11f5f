"""Gemma 2 and the text half of Gemma 3.

    hidden = sqrt(hidden_size) * embeddings[tokens]
    hidden += norm(attention(norm(hidden)))
    hidden += norm(feed_forward(norm(hidden)))

Every norm multiplies by 1 + weight, and most layers have a sliding window. Gemma 2 soft-caps its scores and logits.
Gemma 3 normalises each head of the queries and keys instead, and gives the windowed layers a RoPE of their own.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from octavo.models.blocks import Block, Residual, RmsNorm
from octavo.models.config import (
    FULL,
    MAX_LAYERS,
    SLIDING,
    Config,
    attention_biases,
    positive,
    read_config,
    rope_object,
    size,
)
from octavo.models.families.family import Family, Fields, GgufArchitecture
from octavo.models.rope import GGUF_MAGNITUDE
from octavo.models.settings import Settings
from octavo.models.weights import Weights


def _block(weights: Weights, layer: int, has_qk_norm: bool = False) -> Block:
    def norm(name: str, width: int | None = None) -> RmsNorm:
        return weights.norm(f"layers.{layer}.{name}", width, offset=1)

    head_norms = [norm(f"self_attn.{part}_norm", weights.config.head_dim) for part in "qk"] if has_qk_norm else []
    return Block(
        Residual(norm("input_layernorm"), weights.attention(layer, *head_norms), norm("post_attention_layernorm")),
        Residual(norm("pre_feedforward_layernorm"), weights.feed_forward(layer), norm("post_feedforward_layernorm")),
    )


def _configure(fields: Settings, period: int, **options: Any) -> Config:
    """The last of every `period` layers has no window."""

    def soft_cap(name: str) -> float | None:
        return None if fields.get(name) is None else positive(fields, name)

    config = read_config(
        fields,
        is_windowed=lambda layer: (layer + 1) % period != 0,
        activation_field="hidden_activation",
        default_activation="gelu_pytorch_tanh",
        **options,
    )
    return replace(
        config,
        **attention_biases(fields),
        embedding_scale=config.hidden**0.5,
        attention_scale=positive(fields, "query_pre_attn_scalar") ** -0.5,
        attention_softcap=soft_cap("attn_logit_softcapping"),
        logit_softcap=soft_cap("final_logit_softcapping"),
    )


def _two_ropes(fields: Settings) -> list[Fields]:
    by_layer_type = Settings(rope_object(fields.get("rope_parameters"), "rope_parameters"), "rope_parameters.")
    full = {"rope_theta": fields.get("rope_theta")} | rope_object(by_layer_type.get(FULL), FULL)
    local = {"rope_theta": fields.get("rope_local_base_freq")} | rope_object(by_layer_type.get(SLIDING), SLIDING)
    by_layer_type.refuse_unread()
    return [full | rope_object(fields.get("rope_scaling"), "rope_scaling"), local]


def _configure_gemma3(fields: Settings) -> Config:
    fields.expect("attn_logit_softcapping", None)  # transformers ignores it here, and other engines do not
    return _configure(fields, size(fields, "sliding_window_pattern", 6), rope_parameters=_two_ropes)


def _common_from_gguf(keys: Settings, fields: Fields, window: int | None, period: int, largest: int) -> Fields:
    """The file has no scale for the scores. It follows the head's size, except in the model with `largest` layers."""
    layers, scalar = fields["num_hidden_layers"], fields["head_dim"]
    if layers == largest:
        scalar = fields["hidden_size"] // max(fields["num_attention_heads"], 1)
    pattern = keys.get("attention.sliding_window_pattern")
    if not isinstance(pattern, list):
        period = keys.uniform_size("attention.sliding_window_pattern", period)  # 0 gives every layer a window
        pattern = [not period or (layer + 1) % period for layer in range(min(layers, MAX_LAYERS))]
    layer_types = [SLIDING if is_windowed and window else FULL for is_windowed in pattern]
    return {"query_pre_attn_scalar": scalar, "sliding_window": window, "layer_types": layer_types}


def _gemma2_from_gguf(keys: Settings, fields: Fields) -> Fields:
    keys.expect("rope.freq_base_swa", fields["rope_parameters"]["rope_theta"])
    return _common_from_gguf(keys, fields, keys.get("attention.sliding_window", 4096), period=2, largest=46) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", 50),
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30),
    }


def _gemma3_from_gguf(keys: Settings, fields: Fields) -> Fields:
    keys.expect("attn_logit_softcapping", 0)
    full = fields["rope_parameters"]
    local = {"rope_theta": keys.get("rope.freq_base_swa", 10_000), GGUF_MAGNITUDE: full[GGUF_MAGNITUDE]}
    return _common_from_gguf(keys, fields, keys.get("attention.sliding_window") or None, period=6, largest=62) | {
        "model_type": "gemma3_text",
        "rope_parameters": {FULL: full, SLIDING: local},
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
    }


_GEMMA = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "tie_word_embeddings": True}
_GEMMA |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_GEMMA |= {"query_pre_attn_scalar": 256, "sliding_window": 4096}
_GEMMA_2 = _GEMMA | {"vocab_size": 256_000, "max_position_embeddings": 8192}
_GEMMA_2 |= {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
_GEMMA_3 = _GEMMA | {"vocab_size": 262_208, "max_position_embeddings": 131_072}
_GEMMA_3 |= {"rope_theta": 1_000_000, "rope_local_base_freq": 10_000}
_GGUF_TENSORS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}

FAMILIES = {
    "gemma2": Family(partial(_configure, period=2), _block, _GEMMA_2, norm_offset=1),
    "gemma3_text": Family(_configure_gemma3, partial(_block, has_qk_norm=True), _GEMMA_3, norm_offset=1),
}
GGUF_ARCHITECTURES = {
    "gemma2": GgufArchitecture(_gemma2_from_gguf, _GGUF_TENSORS),
    "gemma3": GgufArchitecture(_gemma3_from_gguf, _GGUF_TENSORS),
}
