"""A patched model against the same model as transformers runs it."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import octavo
from octavo.compat.transformers import patch
from octavo.compat.transformers.cache import PagedLayer

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.3}
SIZES |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 12}
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "head_dim": 16, "attn_logit_softcapping": 2.0},
    "gpt_oss": {"sliding_window": 5, "head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": {"attention_chunk_size": 4, "head_dim": 16, "intermediate_size_mlp": 8, "moe_layers": []},
    "deepseek_v3": {"num_key_value_heads": 4, "first_k_dense_replace": 2, **LATENT},
    "diffllama": {},
}
GREEDY = {"do_sample": False, "max_new_tokens": 6}


def stock(kind="llama"):
    config = AutoConfig.for_model(kind, **SIZES | ARCHITECTURES.get(kind, {}))
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def prompts():
    ids = torch.randint(1, 99, (2, 9))
    ids[0, :6] = 0
    return {"input_ids": ids, "attention_mask": ids != 0}


def assert_same_generation(model, inputs, kv=None, tolerance=1e-3, **options):
    options = GREEDY | {"output_logits": True, "return_dict_in_generate": True} | options
    expected = model.generate(**inputs, **options)
    actual = patch(model, kv=kv).generate(**inputs, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=tolerance, rtol=0)
    return actual.get("cache", actual.get("past_key_values"))


@pytest.mark.every_device(interpreted=False)
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_padded_batch(kind):
    cache = assert_same_generation(stock(kind), prompts())
    assert isinstance(cache.layers[0], PagedLayer) == (kind not in ("deepseek_v3", "diffllama"))


@pytest.mark.every_device(interpreted=False)
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"max_new_tokens": 280},
    ],
    ids=["beams", "no cache", "static cache", "outgrowing the cache"],
)
def test_ways_to_generate(options):
    assert_same_generation(stock("mistral"), prompts(), **options)


@pytest.mark.every_device(interpreted=False)
def test_assisted_decoding():
    model, inputs = stock("mistral"), {"input_ids": torch.tensor([[5, 6, 7] * 4])}
    assert_same_generation(model, inputs, assistant_model=patch(stock()), max_new_tokens=12)


@pytest.mark.every_device
def test_an_int8_cache():
    model, ids = stock().half(), torch.randint(1, 99, (1, 70))
    expected = model(ids).logits[:, -1].detach()
    actual = patch(model, kv="int8").generate(ids, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    assert 0 < (actual.logits[0] - expected).norm() < 0.08 * expected.norm()


def test_a_copied_cache_continues_by_itself_and_shows_its_keys():
    model, ids = stock(), torch.randint(1, 99, (1, 12))
    with torch.no_grad():
        expected, keys = model.generate(ids, **GREEDY), model(ids[:, :8]).cache.layers[1].keys
        patch(model)(ids[:, :8], cache=(cache := DynamicCache()))
    torch.testing.assert_close(cache.layers[1].keys, keys, atol=1e-4, rtol=0)
    for _ in range(2):
        assert torch.equal(model.generate(ids, cache=copy.deepcopy(cache), **GREEDY), expected)
    assert cache.get_seq_length() == 8


def test_a_forward_pass_works_with_gradients_on_and_a_backward_pass_raises():
    model, ids = stock(), torch.randint(1, 99, (2, 7))
    expected, loss = model(ids, labels=ids).loss, patch(model)(ids, labels=ids).loss
    torch.testing.assert_close(loss, expected)
    with pytest.raises(octavo.OctavoError, match="no backward"):
        loss.backward()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: stock().train(), {}, "eval"),
        (lambda: stock().double(), {}, "float64"),
        (lambda: stock("bloom"), {}, "attention interface"),
        (lambda: stock("diffllama"), {"kv": "f16"}, "cannot serve"),
        (stock, {"kv": "int3"}, "dtype must be"),
        (
            lambda: transformers.T5Model(transformers.T5Config(vocab_size=9, d_model=8, num_layers=1)).eval(),
            {},
            "not a decoder",
        ),
    ],
)
def test_what_cannot_be_served_is_left_as_it_was(make, options, message):
    model = make()
    before = model.config._attn_implementation
    with pytest.raises(octavo.ModelError, match=message):
        patch(model, **options)
    assert model.config._attn_implementation == before and not model._forward_pre_hooks
