"""What a model's files say is honoured, or refused by name."""

import dataclasses
import importlib
import inspect
import json
import re
import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file
from support.tiny_gguf import save_gguf, with_keys
from support.tiny_model import EXPERTS, FAMILIES, edit_json, save_tiny_model, their_logits

import octavo
from octavo.models import families

TOKENS = np.random.default_rng(0).integers(258, size=300).tolist()
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 300}
# transformers' fields that are for training, for the tokenizer, or for choosing what a call returns.
WITHOUT_EFFECT = {
    *("attention_dropout", "initializer_range", "router_aux_loss_coef", "router_jitter_noise", "pretraining_tp"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "output_router_logits", "_attn_implementation"),
    *("transformers_version", "architectures", "dtype", "output_hidden_states", "return_dict", "is_encoder_decoder"),
    *("chunk_size_feed_forward", "id2label", "label2id", "problem_type"),
    *("text_config", "get_text_config", "vision_config", "image_token_id", "mm_tokens_per_image"),
    "max_window_layers",  # which only fills in the `layer_types` that a config object always has
    "num_experts",  # which transformers stores as `num_local_experts`
}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def assert_same_logits(model, reference):
    np.testing.assert_allclose(octavo.LLM(model).logits(TOKENS), their_logits(reference, TOKENS), atol=2e-3, rtol=0)


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("kind", families.FAMILIES)
def test_every_field_that_transformers_reads_is_read(kind):
    """It fails when a release of transformers gives a family a new field."""
    config = transformers.AutoConfig.for_model(kind)
    source = inspect.getsource(importlib.import_module(type(config).__module__.replace("configuration_", "modeling_")))
    theirs = {field.name for field in dataclasses.fields(config)} | set(re.findall(r'config(?:\.|, ")(\w+)', source))
    assert theirs - families.recognise(kind, config.to_dict()).fields_read - WITHOUT_EFFECT == set()


def test_fields_that_only_describe_a_model_are_passed_over(folder, tiny_model):
    notes = {"type": "chat", "alpha": 0.5, "factor": 3, "unsloth_version": "2025.1", "sliding_window": 4096}
    edit_json(folder / "config.json", **notes)
    extras = {"v_head.summary.weight": np.ones(3), "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(6)}
    edit_tensors(folder, lambda tensors: tensors.update(extras))
    assert_same_logits(folder, tiny_model)


def test_a_stored_head_is_used_though_the_config_ties_it(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_same_logits(folder, folder)
    edit_tensors(
        folder, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].copy()})
    )
    vocabulary = octavo.LLM(folder).vocabulary
    assert vocabulary.head is vocabulary.embeddings
    edit_tensors(folder, lambda tensors: tensors.pop("model.embed_tokens.weight"))
    assert_same_logits(folder, folder)


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.q_proj.bias", "lm_head.bias", "model.layers.0.gate"])
def test_a_tensor_that_the_config_has_no_use_for_is_named(folder, name):
    edit_tensors(folder, lambda tensors: tensors.update({name: np.ones(72, np.float32)}))
    with pytest.raises(octavo.ModelError, match=name):
        octavo.LLM(folder)


def test_a_config_may_leave_out_the_last_layers_and_name_its_weights(folder):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    edit_json(folder / "config.json", num_hidden_layers=1, transformers_weights="tuned.safetensors")
    assert_same_logits(folder, folder)


@pytest.mark.parametrize("kind_key", ["rope_type", "type"])
def test_scaling_that_a_user_adds_keeps_theta(folder, tmp_path, kind_key):
    meant = save_tiny_model(tmp_path / "meant", rope_parameters={"rope_theta": 1e6, **YARN})
    added = {kind_key if name == "rope_type" else name: value for name, value in YARN.items()}
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e6}, rope_scaling=added)
    assert_same_logits(folder, meant)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": YARN | {"attn_factor": 0.878}},
        {"rope_parameters": YARN | {"factor": None, "beta_fast": 0}},
        {"rope_parameters": YARN, "original_max_position_embeddings": 40},
    ],
    ids=["attn_factor", "defaults", "outer field"],
)
def test_yarn_is_read_as_transformers_reads_it(folder, changes):
    edit_json(folder / "config.json", **changes)
    assert_same_logits(folder, folder)


def test_either_name_for_the_count_of_experts(tmp_path):
    path = save_tiny_model(tmp_path, **FAMILIES["mixtral"]) / "config.json"
    fields = json.loads(path.read_text())
    path.write_text(json.dumps(fields | {"num_experts": fields["num_local_experts"]}).replace("num_local_", "former_"))
    assert_same_logits(tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sliding_window": 16}, "sliding_window"),
        ({"kv_sharing_modes": ["reuse"]}, "kv_sharing_modes"),
        ({"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_scaling": {"factor": 4}}, "no rope_type"),
        ({"model_type": "gemma3_text", "rope_parameters": YARN}, "rope_parameters.factor"),
        ({"transformers_weights": "adapter_model.bin"}, "transformers_weights"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(octavo.ModelError, match=message):
        octavo.LLM(folder)


GGUF_YARN = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0, ".rope.scaling.original_context_length": 300}
REMARKS = {"general.tags": ["a"], "quantize.imatrix.file": "x", "mine.epochs": 3, ".tensor_data_layout": "Meta"}


@pytest.mark.parametrize(
    ("keys", "meant"),
    [
        ({".rope.scale_linear": 4.0}, {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ({".rope.scaling.type": "none", ".rope.scaling.factor": 4.0}, {}),
        ({".rope.scaling.type": "linear", ".rope.scaling.factor": 0.0}, {}),
        (GGUF_YARN | {".rope.scaling.yarn_attn_factor": 0.878}, {"rope_parameters": YARN}),
        (GGUF_YARN | {".rope.scaling.attn_factor": 0.5}, {"rope_parameters": YARN | {"attention_factor": 0.569315}}),
        ({".attention.head_count_kv": [2, 2], ".feed_forward_length": [100, 100]}, {}),
        ({".attention.sliding_window": 4096, ".expert_count": 0, ".vocab_size": 258, **REMARKS}, {}),
    ],
    ids=["scale_linear", "none", "zero", "yarn_attn_factor", "attn_factor", "by layer", "harmless"],
)
def test_gguf_keys_mean_what_they_do_in_llama_cpp(folder, tmp_path, keys, meant):
    assert_same_logits(save_gguf(folder, change=with_keys(keys)), save_tiny_model(tmp_path / "meant", **meant))


@pytest.mark.parametrize(
    ("changes", "keys"),
    [
        ({"kind": "mixtral", "rope_parameters": {"rope_theta": 1e4}}, {".rope.freq_base": None}),
        ({"kind": "qwen2", "num_key_value_heads": 6}, {".attention.head_count_kv": None}),
        ({"kind": "qwen3", "head_dim": 12}, {".attention.key_length": None}),
        (EXPERTS | {"attention_multiplier": 12**-0.5}, {".attention.scale": None}),
        (EXPERTS | {"residual_multiplier": 1.0}, {".residual_scale": 0.0}),
        (FAMILIES["gemma2"] | {"query_pre_attn_scalar": 16}, {".attention.sliding_window_pattern": None}),
        (FAMILIES["gemma3_text"] | {"query_pre_attn_scalar": 16}, {".attention.sliding_window_pattern": 2}),
    ],
    ids=lambda each: each.get("kind", ""),
)
def test_a_gguf_key_that_is_left_out_has_llama_cpps_default(tmp_path, changes, keys):
    folder = save_tiny_model(tmp_path, original_format=False, **changes)
    assert_same_logits(save_gguf(folder, change=with_keys(keys)), folder)


def test_a_gguf_file_may_have_any_of_the_biases(tmp_path):
    folder = save_tiny_model(tmp_path, attention_bias=True)
    dropped = {"model.layers.0.self_attn.q_proj.bias", "model.layers.1.self_attn.o_proj.bias"}
    edit_tensors(folder, lambda tensors: [tensors[name].fill(0) for name in dropped])
    expected = their_logits(folder, TOKENS)
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in dropped])
    np.testing.assert_allclose(octavo.LLM(save_gguf(folder)).logits(TOKENS), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "keys",
    [
        {".attention.head_count_kv": [2, 1]},
        {".attention.value_length": 8},
        {".rope.dimension_count": 6},
        {".attention.sliding_window": 16},
        {".attention.causal": False},
        {".attention.clamp_kqv": 8.0},
        {".attention.newly_invented": 1},
        {".hidden_activation": "gelu"},
        {".rope.scaling.yarn_log_multiplier": 0.1},
        {"prism.hadamard.version": 1},
        {"tokenizer.ggml.normalizer.lowercase": True},
        {"tokenizer.ggml.newly_invented": True},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_gguf_key_that_cannot_be_honoured_is_named(folder, keys):
    with pytest.raises(octavo.ModelError, match=next(iter(keys))):
        octavo.LLM(save_gguf(folder, change=with_keys(keys)))


def test_a_granite_without_rope_is_refused(tmp_path):
    path = save_gguf(save_tiny_model(tmp_path, kind="granite"), change=with_keys({".rope.scaling.finetuned": False}))
    with pytest.raises(octavo.ModelError, match="finetuned"):
        octavo.LLM(path)
