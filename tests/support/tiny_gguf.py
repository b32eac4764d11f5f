"""A saved model as a GGUF file, with the gguf package's writer and its names for tensors."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file

from support.tiny_model import TEMPLATE

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_NAMES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def _tensors(folder, config, kind):
    names = gguf.TensorNameMap(_ARCHITECTURES[kind], config["num_hidden_layers"])
    for name, array in load_file(folder / "model.safetensors").items():
        if ("q_proj" in name or "k_proj" in name) and kind in (
            "llama",
            "granite",
            "granitemoe",
        ):  # two halves are interleaved
            half = config["hidden_size"] // config["num_attention_heads"] // 2
            array = array.reshape(-1, 2, half, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        if ".experts." in name:
            parts = ("gate", "up") if "gate_up" in name else ("down",)
            for part, stack in zip(parts, np.split(array, len(parts), axis=1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", np.ascontiguousarray(stack)
        elif "router" in name:
            yield f"blk.{name.split('.')[2]}.ffn_gate_inp.weight", array
        else:
            yield names.get_name(name, (".weight", ".bias")), array + ("gemma" in kind and "norm" in name)


def save_gguf(folder, type_of=lambda name: "F32", change=lambda writer: None):
    config, path = json.loads((folder / "config.json").read_text()), folder / "model.gguf"
    writer = gguf.GGUFWriter(path, architecture := _NAMES.get(config["model_type"], config["model_type"]))
    rope = config["rope_parameters"]
    config |= rope.get("full_attention", rope) | {"local_theta": rope.get("sliding_attention", {}).get("rope_theta")}
    if "gemma" in architecture:
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config["layer_types"]])
    setters = {
        "num_hidden_layers": writer.add_block_count,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "max_position_embeddings": writer.add_context_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "head_dim": writer.add_key_length,
        "rope_theta": writer.add_rope_freq_base,
        "local_theta": writer.add_rope_freq_base_swa,
        "factor": writer.add_rope_scaling_factor,
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "eos_token_id": writer.add_eos_token_id,
    }
    for field, setter in setters.items():
        if config.get(field) is not None:
            setter(config[field])
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * 256)
    writer.add_chat_template(TEMPLATE)
    for name, array in _tensors(folder, config, architecture):
        kind = gguf.GGMLQuantizationType[type_of(name) if array.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
    change(writer)
    return finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.path


def with_keys(keys):
    """Sets a GGUF file's keys, where "." stands for its architecture. None removes one."""

    def change(writer):
        for key, value in keys.items():
            name = writer.arch + key if key.startswith(".") else key
            writer.kv_data[0].pop(name, None)
            if value is not None:
                writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))

    return change
