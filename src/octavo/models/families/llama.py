"""Llama, Mistral and Mixtral.

    hidden += attention(norm(hidden))
    hidden += feed_forward(norm(hidden))

Mistral gives attention a sliding window, and Mixtral makes each feed-forward a mixture of experts.
"""

from dataclasses import replace

from octavo.models.blocks import Attention, Block, Residual
from octavo.models.config import Config, attention_biases, read_config, read_experts
from octavo.models.families.family import Family, Fields, GgufArchitecture
from octavo.models.settings import Settings
from octavo.models.weights import Weights


def block(weights: Weights, layer: int, attention: Attention | None = None) -> Block:
    """Other families use it too, some with an attention of their own."""
    prefix, scale = f"layers.{layer}", weights.config.residual_scale
    return Block(
        Residual(weights.norm(f"{prefix}.input_layernorm"), attention or weights.attention(layer), scale=scale),
        Residual(weights.norm(f"{prefix}.post_attention_layernorm"), weights.feed_forward(layer), scale=scale),
    )


def configure(fields: Settings) -> Config:
    return replace(read_config(fields), **attention_biases(fields), mlp_bias=bool(fields.get("mlp_bias")))


def _configure_mistral(fields: Settings) -> Config:
    return read_config(fields, is_windowed=lambda layer: True)


def _configure_mixtral(fields: Settings) -> Config:
    config = _configure_mistral(fields)
    return replace(config, experts=read_experts(fields, config))


def _from_gguf(keys: Settings, fields: Fields) -> Fields:
    if fields["num_local_experts"]:
        return {"model_type": "mixtral", "sliding_window": keys.get("attention.sliding_window") or None}
    return {"model_type": "llama"}


_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
_MIXTRAL = _MISTRAL | {"num_local_experts": 8, "num_experts_per_tok": 2, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
_mistral = Family(_configure_mistral, block, _MISTRAL | {"sliding_window": 4096})

FAMILIES = {
    "llama": Family(configure, block),
    "mistral": _mistral,
    "ministral": _mistral,  # what transformers calls a Mistral that has `layer_types`
    "mixtral": Family(_configure_mixtral, block, _MIXTRAL),
}
GGUF_ARCHITECTURES = {"llama": GgufArchitecture(_from_gguf, interleaved_rope=True)}
