"""Granite and Granite MoE, which are Llama with four multipliers.

hidden = embedding_multiplier * embeddings[tokens]
hidden += residual_multiplier * attention(norm(hidden))     # with scores scaled by attention_multiplier
hidden += residual_multiplier * feed_forward(norm(hidden))
logits = head(norm(hidden)) / logits_scaling
"""

from dataclasses import replace
from functools import partial

from octavo.models.config import Config, positive, read_experts
from octavo.models.families import llama
from octavo.models.families.family import Family, Fields, GgufArchitecture
from octavo.models.settings import Settings


def _configure(fields: Settings) -> Config:
    return replace(
        llama.configure(fields),
        embedding_scale=positive(fields, "embedding_multiplier", 1),
        attention_scale=positive(fields, "attention_multiplier", 1),
        residual_scale=positive(fields, "residual_multiplier", 1),
        logit_divisor=positive(fields, "logits_scaling", 1),
    )


def _configure_moe(fields: Settings) -> Config:
    config = _configure(fields)
    return replace(config, experts=read_experts(fields, config))


def _from_gguf(model_type: str, keys: Settings, fields: Fields) -> Fields:
    keys.expect("rope.scaling.finetuned", True)  # which is how a Granite file turns RoPE off
    # A scale of 0 stands for the usual one.
    return {
        "model_type": model_type,
        "embedding_multiplier": keys.get("embedding_scale") or 1,
        "attention_multiplier": keys.get("attention.scale") or max(fields["head_dim"], 1) ** -0.5,
        "residual_multiplier": keys.get("residual_scale") or 1,
        "logits_scaling": keys.get("logit_scale"),
    }


FAMILIES = {
    "granite": Family(_configure, llama.block),
    "granitemoe": Family(_configure_moe, llama.block, {"num_local_experts": 8, "num_experts_per_tok": 2}),
}
GGUF_ARCHITECTURES = {name: GgufArchitecture(partial(_from_gguf, name), interleaved_rope=True) for name in FAMILIES}
