"""Qwen 2, Qwen 3 and Qwen 3 MoE.

They have Llama's block. Qwen 2 adds biases to the queries, keys and values. Qwen 3 normalises each head of the
queries and keys before RoPE instead.
"""

from dataclasses import replace

from octavo.arguments import whole_number
from octavo.models.blocks import Block
from octavo.models.config import Config, attention_biases, read_config, read_experts, size
from octavo.models.families import llama
from octavo.models.families.family import Family, Fields, GgufArchitecture
from octavo.models.settings import Settings
from octavo.models.weights import Weights


def _qwen3_block(weights: Weights, layer: int) -> Block:
    q_norm = weights.norm(f"layers.{layer}.self_attn.q_norm", weights.config.head_dim)
    k_norm = weights.norm(f"layers.{layer}.self_attn.k_norm", weights.config.head_dim)
    return llama.block(weights, layer, weights.attention(layer, q_norm, k_norm))


def _configure_dense(fields: Settings) -> Config:
    def is_windowed(layer: int) -> bool:
        return layer >= whole_number(fields.get("max_window_layers"), "max_window_layers", 0)

    return read_config(fields, is_windowed=is_windowed)


def _configure_qwen2(fields: Settings) -> Config:
    return replace(_configure_dense(fields), qkv_bias=True)


def _configure_qwen3(fields: Settings) -> Config:
    return replace(_configure_dense(fields), **attention_biases(fields))


def _configure_moe(fields: Settings) -> Config:
    config = read_config(fields, is_windowed=lambda layer: True)
    period = size(fields, "decoder_sparse_step", 1)
    experts = read_experts(fields, config)._replace(
        intermediate=size(fields, "moe_intermediate_size", config.intermediate),
        layers=frozenset(range(period - 1, config.layers, period)) - frozenset(fields.get("mlp_only_layers", ())),
        normalise=bool(fields.get("norm_topk_prob")),
    )
    return replace(config, **attention_biases(fields), experts=experts)


def _moe_from_gguf(keys: Settings, fields: Fields) -> Fields:
    equal_share = fields["intermediate_size"] // max(fields["num_experts_per_tok"], 1)
    intermediate = keys.uniform_size("expert_feed_forward_length", 0) or equal_share
    return {"model_type": "qwen3_moe", "moe_intermediate_size": intermediate, "norm_topk_prob": True}


_QWEN = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MOE = {"num_key_value_heads": 4, "num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}

FAMILIES = {
    "qwen2": Family(_configure_qwen2, llama.block, _QWEN),
    "qwen3": Family(_configure_qwen3, _qwen3_block, _QWEN | {"head_dim": 128}),
    "qwen3_moe": Family(_configure_moe, _qwen3_block, _QWEN | _MOE),
}
GGUF_ARCHITECTURES = {
    "qwen2": GgufArchitecture(lambda keys, fields: {"model_type": "qwen2"}),
    "qwen3": GgufArchitecture(lambda keys, fields: {"model_type": "qwen3"}),
    "qwen3moe": GgufArchitecture(_moe_from_gguf),
}
