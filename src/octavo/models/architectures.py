"""What sets each family of models apart. One decoder runs them all."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from octavo.arguments import whole_number
from octavo.models.settings import Settings

Fields = Mapping[str, Any]  # of a config.json


def _every_layer(fields: Settings, layer: int) -> bool:
    return True


def _late_layers(fields: Settings, layer: int) -> bool:
    return layer >= whole_number(fields.get("max_window_layers"), "max_window_layers", 0)


def _all_but_every_nth(fields: Settings, layer: int) -> bool:
    return (layer + 1) % whole_number(fields.get("sliding_window_pattern"), "sliding_window_pattern", 1) != 0


@dataclass(frozen=True)
class Architecture:
    defaults: Fields = field(default_factory=dict)  # transformers' own, for fields that a file may leave out
    fixed: Fields = field(default_factory=dict)  # fields that the family ignores, and what it does instead
    is_windowed: Callable[[Settings, int], bool] | None = None  # where `layer_types` does not say
    has_experts: bool = False
    head_norms: bool = False  # of queries and keys
    multipliers: bool = False  # Granite's four
    # Gemma norms each branch's result too, stores its norms' gains less one, and scales its embeddings.
    is_gemma: bool = False

    @property
    def norms(self) -> dict[str, str]:
        """A `Layer`'s norms, and transformers' names for them."""
        names = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
        if self.is_gemma:
            names |= {"attended_norm": "post_attention_layernorm", "mlp_norm": "pre_feedforward_layernorm"}
            names |= {"mlp_result_norm": "post_feedforward_layernorm"}
        return names | ({"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"} if self.head_norms else {})


_UNBIASED = {"attention_bias": False, "mlp_bias": False}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
_QWEN = {"max_position_embeddings": 32_768, "use_sliding_window": False, "sliding_window": 4096}
_QWEN |= {"max_window_layers": 28, "num_key_value_heads": 32}
_GEMMA = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8}
_GEMMA |= {"num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096}
_GEMMA |= {"tie_word_embeddings": True}
_GEMMA_2 = {"vocab_size": 256_000, "max_position_embeddings": 8192}
_GEMMA_2 |= {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
_GEMMA_3 = {"vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6}
_GEMMA_3 |= {"rope_theta": 1_000_000, "rope_local_base_freq": 10_000}
_EIGHT_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False}

_mistral = Architecture(_MISTRAL | {"sliding_window": 4096}, _UNBIASED, _every_layer)
_qwen3 = Architecture(_QWEN | {"head_dim": 128}, {"mlp_bias": False}, _late_layers, head_norms=True)
_gemma = Architecture(is_windowed=_all_but_every_nth, is_gemma=True)

ARCHITECTURES = {
    "llama": Architecture(),
    "mistral": _mistral,
    "ministral": _mistral,  # what transformers calls a Mistral that has `layer_types`
    "mixtral": replace(
        _mistral,
        defaults={**_MISTRAL, **_EIGHT_EXPERTS, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
        has_experts=True,
    ),
    "qwen2": Architecture(_QWEN, _UNBIASED | {"qkv_bias": True}, _late_layers),
    "qwen3": _qwen3,
    "qwen3_moe": replace(
        _qwen3,
        defaults=_QWEN | _QWEN_EXPERTS | {"num_key_value_heads": 4},
        is_windowed=_every_layer,
        has_experts=True,
    ),
    "gemma2": replace(_gemma, defaults=_GEMMA | _GEMMA_2, fixed={"mlp_bias": False, "sliding_window_pattern": 2}),
    "gemma3_text": replace(_gemma, defaults=_GEMMA | _GEMMA_3, fixed={"mlp_bias": False}, head_norms=True),
    "granite": Architecture(multipliers=True),
    "granitemoe": Architecture(_EIGHT_EXPERTS, multipliers=True, has_experts=True),
}
