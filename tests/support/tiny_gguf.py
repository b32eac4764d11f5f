"""A saved model as a GGUF file, with the gguf package's writer and its names for tensors."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file

from support.tiny_model import TEMPLATE


def _tensors(folder, config):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.GRANITE_MOE, config["num_hidden_layers"])
    dense_names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, array in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # each head's two halves are interleaved
            half = config["hidden_size"] // config["num_attention_heads"] // 2
            array = array.reshape(-1, 2, half, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        if "input_linear" in name:
            for part, stack in zip(("gate", "up"), np.split(array, 2, axis=1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", np.ascontiguousarray(stack)
        else:
            yield names.get_name(name, (".weight", ".bias")) or dense_names.get_name(name, (".weight", ".bias")), array


def save_gguf(folder, type_of=lambda name: "F32", change=lambda writer: None):
    config, path = json.loads((folder / "config.json").read_text()), folder / "model.gguf"
    writer = gguf.GGUFWriter(path, config["model_type"])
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
        "eos_token_id": writer.add_eos_token_id,
    }
    for field in setters.keys() & config.keys():
        setters[field](config[field])
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * 256)
    writer.add_chat_template(TEMPLATE)
    for name, array in _tensors(folder, config):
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
