"""A GGUF file's keys, read as llama.cpp reads them and turned into the fields of a config.json."""

import re
from typing import Any

import numpy as np

from octavo.errors import ModelError
from octavo.models.config import FULL, SLIDING, Config, parse_config
from octavo.models.gguf_file import GgufFile
from octavo.models.rope import GGUF_DIVISORS, GGUF_MAGNITUDE
from octavo.models.settings import Settings, supported

_MODEL_TYPES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "granite", "granitemoe")}
_MODEL_TYPES |= {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
# The file has no scale for Gemma's scores. It follows the head's size, except in the models with this many layers.
_LARGEST_GEMMAS = [("gemma2", 46), ("gemma3", 62)]

# Keys that Octavo does not implement, each with the values at which it changes nothing.
_HARMLESS_VALUES: dict[str, list[Any]] = {
    "attention.causal": [True],
    "attention.max_alibi_bias": [0],
    "attention.clamp_kqv": [0],
    "expert_shared_count": [0],
    "expert_shared_feed_forward_length": [0],
    "expert_group_count": [0, 1],
    "expert_group_used_count": [0, 1],
    "expert_gating_func": [1],  # softmax
    "expert_weights_norm": [True],
    "expert_weights_scale": [0, 1],
    "leading_dense_block_count": [0],
    "nextn_predict_layers": [0],
    "rope.scaling.alpha": [0],
    "rope.scaling.yarn_ext_factor": [1, -1],
    "rope.scaling.yarn_log_multiplier": [0],
}
# Keys that converters write, and that change none of these families' logits in llama.cpp.
_IGNORED = (
    "vocab_size",
    "pooling_type",
    "classifier.output_labels",
    "use_parallel_residual",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_attn_factor",
)
# An unknown key that holds a text is taken for a remark, unless it names a part of the arithmetic.
_ARITHMETIC = re.compile("activation|attention|attn|expert|norm|rope")
# Outside the architecture's own keys and the tokenizer's, only these change what llama.cpp computes.
_ROTATED_WEIGHTS = "prism.hadamard."


def _size(keys: Settings, name: str, default: int | None = None) -> int:
    """A whole number, which the file may give once or for each layer."""
    value = keys.require(name) if default is None else keys.get(name, default)
    each = value if isinstance(value, list) else [value]
    if not each or not all(type(number) is int for number in each):
        raise ValueError(f"{keys.prefix}{name} must be a whole number, not {value!r}")
    if len(set(each)) > 1:
        raise ValueError(f"{keys.prefix}{name} differs between layers, but Octavo needs them all alike")
    return each[0]


def _sizes(keys: Settings) -> dict[str, Any]:
    hidden, heads = _size(keys, "embedding_length"), _size(keys, "attention.head_count")
    head_dim = _size(keys, "attention.key_length", hidden // max(heads, 1))
    keys.expect("embedding_length_out", hidden)
    for name in "attention.value_length", "rope.dimension_count":
        keys.expect(name, head_dim)
        keys.expect(f"{name}_swa", head_dim)
    keys.expect("attention.key_length_swa", head_dim)
    return {
        "num_hidden_layers": _size(keys, "block_count"),
        "max_position_embeddings": _size(keys, "context_length"),
        "hidden_size": hidden,
        "intermediate_size": _size(keys, "feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": _size(keys, "attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.require("attention.layer_norm_rms_epsilon"),
    }


def _experts(keys: Settings, kind: str) -> dict[str, Any]:
    count, used = _size(keys, "expert_count", 0), _size(keys, "expert_used_count", 0)
    fields = {"num_local_experts": count, "num_experts_per_tok": used, "norm_topk_prob": True}
    inner, dense_inner = _size(keys, "expert_feed_forward_length", 0), _size(keys, "feed_forward_length")
    if kind == "qwen3moe":
        return fields | {"moe_intermediate_size": inner or dense_inner // max(used, 1)}
    keys.expect("expert_feed_forward_length", 0, dense_inner)
    return fields


def _rope(keys: Settings, divisors: np.ndarray | None) -> dict[str, Any]:
    scaling = keys.get("rope.scaling.type", "linear")
    supported(keys.prefix + "rope.scaling.type", scaling, ["none", "linear", "yarn"])
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear"))  # its older name
    return {
        "rope_type": scaling if factor and scaling != "none" else "default",
        "rope_theta": keys.get("rope.freq_base", 10_000),
        "factor": factor,
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length") or None,
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow"),
        "truncate": keys.get("rope.scaling.yarn_truncate"),
        GGUF_MAGNITUDE: keys.get(GGUF_MAGNITUDE),
        GGUF_DIVISORS: divisors,
    }


def _granite(keys: Settings, head_dim: int) -> dict[str, Any]:
    keys.expect("rope.scaling.finetuned", True)  # which is how a Granite file turns RoPE off
    # A scale of 0 stands for the usual one.
    return {
        "attention_multiplier": keys.get("attention.scale") or max(head_dim, 1) ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1,
        "residual_multiplier": keys.get("residual_scale") or 1,
        "logits_scaling": keys.get("logit_scale"),
    }


def _gemma(keys: Settings, kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    layers, rope = fields["num_hidden_layers"], fields["rope_parameters"]
    added: dict[str, Any] = {"query_pre_attn_scalar": fields["head_dim"]}
    if (kind, layers) in _LARGEST_GEMMAS:
        added["query_pre_attn_scalar"] = fields["hidden_size"] // max(fields["num_attention_heads"], 1)
    if kind == "gemma2":
        keys.expect("rope.freq_base_swa", rope["rope_theta"])
        added["sliding_window"] = keys.get("attention.sliding_window", 4096)
        added["attn_logit_softcapping"] = keys.get("attn_logit_softcapping", 50)
        added["final_logit_softcapping"] = keys.get("final_logit_softcapping", 30)
    else:
        keys.expect("attn_logit_softcapping", 0)
        local = {"rope_theta": keys.get("rope.freq_base_swa", 10_000), GGUF_MAGNITUDE: rope[GGUF_MAGNITUDE]}
        added["rope_parameters"] = {FULL: rope, SLIDING: local}
        added["sliding_window"] = keys.get("attention.sliding_window") or None
        added["final_logit_softcapping"] = keys.get("final_logit_softcapping") or None
    pattern = keys.get("attention.sliding_window_pattern", 2 if kind == "gemma2" else 6)
    if not isinstance(pattern, list):
        # The last of every `period` layers has no window. A period of 0 gives them all one.
        period = _size(keys, "attention.sliding_window_pattern", pattern)
        pattern = (not period or (layer + 1) % period for layer in range(min(layers, 1 << 16)))
    added["layer_types"] = [SLIDING if windowed and added["sliding_window"] else FULL for windowed in pattern]
    return added


def _fields(file: GgufFile, divisors: np.ndarray | None) -> dict[str, Any]:
    kind = supported("general.architecture", file.settings.get("general.architecture"), _MODEL_TYPES)
    keys = Settings.under(f"{kind}.", file.settings)
    fields = _sizes(keys) | _experts(keys, kind)
    fields["model_type"] = _MODEL_TYPES[kind]
    fields["rope_parameters"] = _rope(keys, divisors)
    fields["vocab_size"] = file.entries["token_embd.weight"].shape[0] if "token_embd.weight" in file.entries else 1
    fields["tie_word_embeddings"] = "output.weight" not in file.entries
    if kind.startswith("granite"):
        fields |= _granite(keys, fields["head_dim"])
    if kind.startswith("gemma"):
        fields |= _gemma(keys, kind, fields)
    elif kind == "llama" and fields["num_local_experts"]:
        fields |= {"model_type": "mixtral", "sliding_window": keys.get("attention.sliding_window") or None}
    elif 0 < _size(keys, "attention.sliding_window", 0) < fields["max_position_embeddings"]:
        raise ValueError(f"it has {kind}.attention.sliding_window, but a GGUF file of this architecture has no windows")

    for name, values in _HARMLESS_VALUES.items():
        keys.expect(name, *values)
    keys.ignore(_IGNORED)
    keys.ignore([name for name, value in keys.unread().items() if type(value) is str and not _ARITHMETIC.search(name)])
    keys.refuse_unread()
    Settings.under(_ROTATED_WEIGHTS, file.settings).refuse_unread()
    return fields


def gguf_config(file: GgufFile, divisors: np.ndarray | None) -> Config:
    """`divisors` is the file's tensor of that name, if it has one."""
    try:
        fields = _fields(file, divisors)
    except ValueError as error:
        raise ModelError(f"cannot run {file.name}: {error}") from None
    return parse_config(file.name, fields)
