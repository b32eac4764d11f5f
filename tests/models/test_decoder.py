"""Logits against transformers', on small random models."""

import copy
import json

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from support.numbers import assert_close, error
from support.tiny_model import EXPERTS, FAMILIES, WHOLE_BLOCKS, edit_json, save_tiny_model, their_logits

import octavo

TOKENS = np.random.default_rng(0).integers(258, size=600).tolist()
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0, "original_max_position_embeddings": 300}


def type_of(llm):
    return llm.decoder.blocks[0].mixer.part.output.weights.format.name


def assert_same_logits(folder):
    np.testing.assert_allclose(octavo.LLM(folder).logits(TOKENS), their_logits(folder, TOKENS), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True, "head_dim": 20, "num_key_value_heads": 6},
        {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "rms_norm_eps": 0.01},
        {"hidden_act": "gelu_pytorch_tanh", "max_shard_size": "100KB"},
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
        {"rope_parameters": YARN},
        {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 8.0, "truncate": False}},
    ],
    ids=lambda changes: next(iter(changes), "plain"),
)
def test_the_llama_family(tmp_path, changes):
    assert_same_logits(save_tiny_model(tmp_path, **changes))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, family):
    llm = octavo.LLM(save_tiny_model(tmp_path, **FAMILIES[family]))
    [answer] = llm.generate(TOKENS[:520], 80, 1.0, seed=0, logprobs=0)
    exact = their_logits(tmp_path, tokens := TOKENS[:520] + answer.token_ids)
    np.testing.assert_allclose(llm.logits(tokens), exact, atol=2e-3, rtol=0)
    decoded = exact.log_softmax(-1)[range(519, len(tokens) - 1), answer.token_ids]
    np.testing.assert_allclose(answer.logprobs, decoded, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", [name for name in FAMILIES if "mo" in name or "mixtral" in name])
def test_experts_as_transformers_holds_them(tmp_path, family):
    assert_same_logits(save_tiny_model(tmp_path, original_format=False, **FAMILIES[family]))


@pytest.mark.parametrize("family", ["mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text"])
def test_fields_that_are_left_out_have_transformers_defaults(tmp_path, family):
    path = (
        save_tiny_model(tmp_path, kind=family, num_hidden_layers=6, head_dim=12, moe_intermediate_size=8)
        / "config.json"
    )
    written = json.loads(path.read_text())
    sizes = "model_type", "hidden_size", "intermediate_size", "vocab_size", "head_dim", "moe_intermediate_size"
    path.write_text(
        json.dumps({name: written[name] for name in written if name in sizes or name.endswith(("heads", "n_layers"))})
    )
    assert_same_logits(tmp_path)
    theirs, ours = transformers.AutoConfig.from_pretrained(tmp_path), octavo.LLM(tmp_path).config
    assert (ours.context, ours.windows[0]) == (theirs.max_position_embeddings, theirs.sliding_window)


def test_the_text_half_of_a_gemma_that_sees_images(tmp_path):
    text = json.loads((save_tiny_model(tmp_path, **FAMILIES["gemma3_text"]) / "config.json").read_text())
    text |= {"rope_parameters": None, "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "layer_types": None}
    text |= {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "final_logit_softcapping": None}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=copy.deepcopy(text), vision_config=vision, initializer_range=0.2)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", text_config=text)
    assert_same_logits(tmp_path)


def test_rope_as_older_configs_spell_it(tmp_path):
    scaling = {"rope_type": "llama3", **LLAMA3}
    edit_json(save_tiny_model(tmp_path) / "config.json", rope_parameters=None, rope_theta=300.0, rope_scaling=scaling)
    assert_same_logits(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_as_close_to_fp32_as_transformers_is(target, tmp_path, dtype):
    llm, exact = octavo.LLM(save_tiny_model(tmp_path, dtype)), their_logits(tmp_path, TOKENS)
    assert llm.cache.formats.keys.dtype.name == str(dtype).removeprefix("torch.")
    assert error(llm.logits(TOKENS), exact) <= error(their_logits(tmp_path, TOKENS, dtype), exact)


def test_the_types_of_weights_and_cache_can_be_chosen(tiny_model):
    llm = octavo.LLM(tiny_model, "f16", ("f16", "f32"))
    assert (type_of(llm), *(stored.name for stored in llm.cache.formats[:2])) == ("f16", "f16", "f32")
    assert_close(llm.logits(TOKENS[:50]), their_logits(tiny_model, TOKENS[:50]), "bf16")


@pytest.mark.parametrize("weights", ["q8_0", "q4_0"])
@pytest.mark.parametrize("changes", [{}, EXPERTS], ids=["dense", "experts"])
def test_weights_are_quantised_as_they_load_as_ggml_would(tmp_path, changes, weights):
    """transformers gets the same rounded weights, so only the activations' eight bits are left to differ."""
    llm = octavo.LLM(save_tiny_model(tmp_path, **WHOLE_BLOCKS, **changes), weights)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, array in tensors.items():
        if array.ndim > 1 and "router" not in name:
            kind = gguf.GGMLQuantizationType[(weights if ".layers." in name else "q8_0").upper()]
            tensors[name] = gguf.dequantize(gguf.quantize(array, kind), kind)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    expected = their_logits(tmp_path, TOKENS[:50]).numpy()
    assert type_of(llm) == weights
    assert 0 < np.abs(llm.logits(TOKENS[:50]) - expected).mean() < 0.04 * np.abs(expected).mean()


def test_weights_that_cannot_be_quantised(tiny_model):
    with pytest.raises(ValueError, match=r"72.*32|32.*72"):
        octavo.LLM(tiny_model, "q8_0")
    with pytest.raises(ValueError, match="q4_k"):
        octavo.LLM(tiny_model, "q4_k")
