"""A GGUF file's settings and tensors, under the names that transformers gives them."""

import re
from typing import Any

from octavo.errors import ModelError
from octavo.models.checkpoint import Checkpoint, Matrix
from octavo.models.config import Config, parse_config
from octavo.models.gguf_file import GgufFile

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
}
_TENSORS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_ROPE_DIVISORS = "rope_freqs.weight"


def _own_name(name: str) -> str:
    layer, part, kind = re.findall(r"^(?:model\.layers\.(\d+)\.)?(.*)\.(\w+)$", name)[0]
    return f"{layer and f'blk.{layer}.'}{_TENSORS[part]}.{kind}"


class GgufCheckpoint(Checkpoint):
    interleaved_rope = True  # llama.cpp's converter reorders the rows of the queries and keys for it
    mixes_types = True

    def __init__(self, file: GgufFile) -> None:
        self._file, self._unread = file, set(file.entries)

    def config(self) -> Config:
        settings, entries = self._file.settings, self._file.entries
        kind = settings.get("general.architecture")
        fields: dict[str, Any] = {
            field: settings[f"{kind}.{key}"] for key, field in _FIELDS.items() if f"{kind}.{key}" in settings
        }
        if fields.get("rope_type", "none") == "none":
            fields["rope_type"] = "linear" if "rope_type" not in fields and fields.get("factor") else "default"
        fields |= {
            "model_type": kind,
            "vocab_size": entries["token_embd.weight"].shape[0] if "token_embd.weight" in entries else 1,
            "tie_word_embeddings": "output.weight" not in entries,
            "attention_bias": "blk.0.attn_q.bias" in entries,
            "mlp_bias": "blk.0.ffn_up.bias" in entries,
            _ROPE_DIVISORS: self._read(_ROPE_DIVISORS).numbers if _ROPE_DIVISORS in entries else None,
        }
        stops = [settings.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
        return parse_config(self._file.name, fields, {"eos_token_id": [stop for stop in stops if stop is not None]})

    def matrix(self, name: str, *shape: int) -> Matrix:
        return self._read(_own_name(name), shape)

    def experts(self, layer: int, count: int, inner: int, hidden: int) -> list[Matrix]:
        shapes = {"gate": (count, inner, hidden), "up": (count, inner, hidden), "down": (count, hidden, inner)}
        return [self._read(f"blk.{layer}.ffn_{part}_exps.weight", shape) for part, shape in shapes.items()]

    def finish(self) -> None:
        if self._unread:
            raise ModelError(f"cannot run {self._file.name}: Octavo has no use for its tensor {min(self._unread)}")

    def _read(self, name: str, shape: tuple[int, ...] = ()) -> Matrix:
        entry = self._file.entries.get(name)
        if entry is None:
            raise ModelError(f"{self._file.name} has no tensor {name}")
        if shape and entry.shape != shape:
            raise ModelError(f"{name} of {self._file.name} has shape {entry.shape}, but its settings imply {shape}")
        self._unread.discard(name)
        return Matrix(self._file.read(name), entry.stored)
