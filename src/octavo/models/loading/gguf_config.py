"""A GGUF file's keys, read as llama.cpp reads them and turned into the fields of a config.json."""

import re
from typing import Any

import numpy as np

from octavo.errors import ModelError
from octavo.models.families import GGUF_ARCHITECTURES, Recognised, recognise
from octavo.models.loading.gguf_file import GgufFile
from octavo.models.rope import GGUF_DIVISORS, GGUF_MAGNITUDE
from octavo.models.settings import Settings, supported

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


def _sizes(keys: Settings) -> dict[str, Any]:
    hidden, heads = keys.uniform_size("embedding_length"), keys.uniform_size("attention.head_count")
    head_dim = keys.uniform_size("attention.key_length", hidden // max(heads, 1))
    keys.expect("embedding_length_out", hidden)
    for name in "attention.value_length", "rope.dimension_count":
        keys.expect(name, head_dim)
        keys.expect(f"{name}_swa", head_dim)
    keys.expect("attention.key_length_swa", head_dim)
    return {
        "num_hidden_layers": keys.uniform_size("block_count"),
        "max_position_embeddings": keys.uniform_size("context_length"),
        "hidden_size": hidden,
        "intermediate_size": keys.uniform_size("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.uniform_size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "num_local_experts": keys.uniform_size("expert_count", 0),
        "num_experts_per_tok": keys.uniform_size("expert_used_count", 0),
        "rms_norm_eps": keys.require("attention.layer_norm_rms_epsilon"),
    }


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


def _fields(file: GgufFile, divisors: np.ndarray | None) -> dict[str, Any]:
    kind = supported("general.architecture", file.settings.get("general.architecture"), GGUF_ARCHITECTURES)
    keys = Settings.under(f"{kind}.", file.settings)
    fields = _sizes(keys)
    fields["rope_parameters"] = _rope(keys, divisors)
    fields["vocab_size"] = file.entries["token_embd.weight"].shape[0] if "token_embd.weight" in file.entries else 1
    fields["tie_word_embeddings"] = "output.weight" not in file.entries
    fields |= GGUF_ARCHITECTURES[kind].fields(keys, fields)

    # Some families read these two. In the others they must change nothing.
    if "expert_feed_forward_length" in keys.unread():
        keys.expect("expert_feed_forward_length", 0, fields["intermediate_size"])
    window = "attention.sliding_window"
    if window in keys.unread() and 0 < keys.uniform_size(window) < fields["max_position_embeddings"]:
        raise ValueError(f"it has {kind}.{window}, but a GGUF file of this architecture has no windows")
    for name, values in _HARMLESS_VALUES.items():
        keys.expect(name, *values)
    keys.ignore(_IGNORED)
    keys.ignore([name for name, value in keys.unread().items() if type(value) is str and not _ARITHMETIC.search(name)])
    keys.refuse_unread()
    Settings.under(_ROTATED_WEIGHTS, file.settings).refuse_unread()
    return fields


def gguf_config(file: GgufFile, divisors: np.ndarray | None) -> Recognised:
    """`divisors` is the file's tensor of that name, if it has one."""
    try:
        fields = _fields(file, divisors)
    except ValueError as error:
        raise ModelError(f"cannot run {file.name}: {error}") from None
    return recognise(file.name, fields)
