"""A GGUF file's settings and tensors, under the names that transformers gives them."""

import re
from typing import Any

from octavo.errors import ModelError
from octavo.models.checkpoint import ROUTER, Checkpoint, Matrix
from octavo.models.config import FULL, SLIDING, Config, parse_config
from octavo.models.gguf_file import GgufFile
from octavo.models.rope import GGUF_DIVISORS

_FIELDS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.dimension_count": "rotary_dim",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": "attn_factor",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attention.causal": "is_causal",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_MODEL_TYPES = {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}  # where the names differ
_INTERLEAVED = "llama", "granite", "granitemoe"  # llama.cpp's converter reorders their queries' and keys' rows
# The file has no scale for Gemma's scores. It follows the head's size, except in the models with this many layers.
_LARGEST_GEMMAS = [("gemma2", 46), ("gemma3", 62)]
_ENDS_OF_TURNS = "<end_of_turn>", "<|im_end|>"  # which files often fail to list as stop tokens
_TENSORS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    ROUTER: "ffn_gate_inp",
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_GEMMA_TENSORS = _TENSORS | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class GgufCheckpoint(Checkpoint):
    mixes_types = whole_gains = True

    def __init__(self, file: GgufFile) -> None:
        self._file, self._unread = file, set(file.entries)
        self._kind = str(file.settings.get("general.architecture"))
        self.interleaved_rope, self._is_gemma = self._kind in _INTERLEAVED, self._kind.startswith("gemma")

    def config(self) -> Config:
        settings, entries, kind = self._file.settings, self._file.entries, self._kind
        fields: dict[str, Any] = {
            field: settings[f"{kind}.{key}"] for key, field in _FIELDS.items() if f"{kind}.{key}" in settings
        }
        if fields.get("rope_type", "none") == "none":
            fields["rope_type"] = "linear" if "rope_type" not in fields and fields.get("factor") else "default"
        if self._is_gemma:
            fields |= self._gemma_fields(fields)
        is_mixtral = kind == "llama" and fields.get("num_local_experts")
        fields |= {
            "model_type": "mixtral" if is_mixtral else _MODEL_TYPES.get(kind, kind),
            "norm_topk_prob": True,
            "vocab_size": entries["token_embd.weight"].shape[0] if "token_embd.weight" in entries else 1,
            "tie_word_embeddings": "output.weight" not in entries,
            "attention_bias": "blk.0.attn_q.bias" in entries,
            "mlp_bias": "blk.0.ffn_up.bias" in entries,
            GGUF_DIVISORS: self._read(GGUF_DIVISORS).numbers if GGUF_DIVISORS in entries else None,
        }
        stops = [settings.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
        if isinstance(tokens := settings.get("tokenizer.ggml.tokens"), list):
            stops += [tokens.index(end) for end in _ENDS_OF_TURNS if end in tokens]
        return parse_config(self._file.name, fields, {"eos_token_id": [stop for stop in stops if stop is not None]})

    def matrix(self, name: str, *shape: int) -> Matrix:
        layer, part, kind = re.findall(r"^(?:model\.layers\.(\d+)\.)?(.*)\.(\w+)$", name)[0]
        own = (_GEMMA_TENSORS if self._is_gemma else _TENSORS)[part]
        return self._read(f"{layer and f'blk.{layer}.'}{own}.{kind}", shape)

    def experts(self, layer: int, count: int, inner: int, hidden: int) -> list[Matrix]:
        shapes = {"gate": (count, inner, hidden), "up": (count, inner, hidden), "down": (count, hidden, inner)}
        return [self._read(f"blk.{layer}.ffn_{part}_exps.weight", shape) for part, shape in shapes.items()]

    def finish(self) -> None:
        if self._unread:
            raise ModelError(f"cannot run {self._file.name}: Octavo has no use for its tensor {min(self._unread)}")

    def _gemma_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        added = {"query_pre_attn_scalar": fields.get("head_dim")}
        hidden, heads = fields.get("hidden_size"), fields.get("num_attention_heads")
        if (self._kind, fields.get("num_hidden_layers")) in _LARGEST_GEMMAS and type(hidden) is type(heads) is int:
            added["query_pre_attn_scalar"] = hidden // max(heads, 1)
        if isinstance(pattern := fields.get("sliding_window_pattern"), list):
            added["layer_types"] = [SLIDING if windowed else FULL for windowed in pattern]
            added["sliding_window_pattern"] = None
        return added | ({"sliding_window": fields.get("sliding_window") or None} if self._kind == "gemma3" else {})

    def _read(self, name: str, shape: tuple[int, ...] = ()) -> Matrix:
        entry = self._file.entries.get(name)
        if entry is None:
            raise ModelError(f"{self._file.name} has no tensor {name}")
        if shape and entry.shape != shape:
            raise ModelError(f"{name} of {self._file.name} has shape {entry.shape}, but its settings imply {shape}")
        self._unread.discard(name)
        return Matrix(self._file.read(name), entry.stored)
