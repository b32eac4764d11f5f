"""Logits against transformers', on small random models."""

import numpy as np
import pytest
import torch
from support.numbers import assert_close, error
from support.tiny_model import EXPERTS, GRANITE, WHOLE_BLOCKS, edit_json, save_tiny_model, their_logits

import octavo

TOKENS = np.random.default_rng(0).integers(258, size=600).tolist()
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}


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
    ],
    ids=lambda changes: next(iter(changes), "plain"),
)
def test_the_llama_family(tmp_path, changes):
    assert_same_logits(save_tiny_model(tmp_path, **changes))


@pytest.mark.parametrize("changes", [{"kind": "granite", **GRANITE}, EXPERTS], ids=["dense", "experts"])
def test_granite(tmp_path, changes):
    assert_same_logits(save_tiny_model(tmp_path, **changes))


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
    assert (llm.decoder.dtype, *(stored.name for stored in llm.cache.formats[:2])) == ("f16", "f16", "f32")
    assert_close(llm.logits(TOKENS[:50]), their_logits(tiny_model, TOKENS[:50]), "bf16")


@pytest.mark.parametrize("changes", [{}, EXPERTS], ids=["dense", "experts"])
def test_weights_can_be_quantised_as_they_load(tmp_path, changes):
    exact = their_logits(save_tiny_model(tmp_path, **WHOLE_BLOCKS, **changes), TOKENS[:50])
    models = [octavo.LLM(tmp_path, weights) for weights in ("q8_0", "q4_0")]
    assert [llm.decoder.dtype for llm in models] == ["q8_0", "q4_0"]
    fine, coarse = (np.abs(llm.logits(TOKENS[:50]) - exact.numpy()).mean() / exact.abs().mean() for llm in models)
    assert 0 < fine < 0.05 < coarse < 0.5


def test_weights_that_cannot_be_quantised(tiny_model):
    with pytest.raises(ValueError, match=r"72.*32|32.*72"):
        octavo.LLM(tiny_model, "q8_0")
    with pytest.raises(ValueError, match="q4_k"):
        octavo.LLM(tiny_model, "q4_k")
