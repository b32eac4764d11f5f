"""A patched model against the same model as transformers runs it."""

import copy
import weakref

import pytest
import torch
import transformers
from support.tiny_model import FAMILIES
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import octavo
from octavo.compat.transformers import patch
from octavo.compat.transformers.cache import PagedLayer
from octavo.compat.transformers.modules import layer_of
from octavo.compat.transformers.rows import RowsLayer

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
    **{
        kind: {name: 5 if name == "sliding_window" else own[name] for name in own.keys() - {"kind"}}
        for kind, own in FAMILIES.items()
    },
    "gpt2": {},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {"sliding_window": 5, "head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": {"attention_chunk_size": 4, "head_dim": 16, "intermediate_size_mlp": 8, "moe_layers": []},
    "deepseek_v3": {"num_key_value_heads": 4, "first_k_dense_replace": 2, **LATENT},
    "diffllama": {},
}
GREEDY = {"do_sample": False, "max_new_tokens": 6}


def stock(kind="llama", **changes):
    config = AutoConfig.for_model(kind, **copy.deepcopy(SIZES | ARCHITECTURES.get(kind, {}) | changes))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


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
def test_a_padded_batch(kind, kernels):
    layer = assert_same_generation(stock(kind), prompts()).layers[0]
    assert isinstance(layer, RowsLayer) == (kind in FAMILIES and kernels != "triton")
    assert isinstance(layer, PagedLayer | RowsLayer) == (kind not in ("deepseek_v3", "diffllama"))


@pytest.mark.every_device(interpreted=False)
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"max_new_tokens": 280},
        {"prefill_chunk_size": 4},
        {"output_hidden_states": True},
    ],
    ids=["beams", "no cache", "static cache", "outgrowing the cache", "chunks", "hidden states"],
)
@pytest.mark.parametrize("kind", ["mistral", "gpt2"])
def test_ways_to_generate(kind, options):
    assert_same_generation(stock(kind), prompts(), **options)


@pytest.mark.every_device(interpreted=False)
def test_assisted_decoding():
    model, inputs = stock("mistral"), {"input_ids": torch.tensor([[5, 6, 7] * 4])}
    assert_same_generation(model, inputs, assistant_model=patch(stock()), max_new_tokens=12)


@pytest.mark.every_device
def test_an_int8_cache():
    """This model's sharp attention gives one prompt an error of anything from 2 to 8%, so it takes several."""
    model, ids = stock().half(), torch.randint(1, 99, (4, 70))
    expected = model(ids).logits[:, -1].detach()
    actual = patch(model, kv="int8").generate(ids, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    assert 0 < (actual.logits[0] - expected).norm() < 0.07 * expected.norm()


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
        (stock, {"weights": "q8_0"}, r"layers.0.mlp, down has 48 inputs"),
        (lambda: stock("gpt2"), {"sparse": octavo.Sparse(layer_step=2)}, "layer_step"),
        (
            lambda: transformers.T5Model(transformers.T5Config(vocab_size=9, d_model=8, num_layers=1)).eval(),
            {},
            "not a decoder",
        ),
    ],
)
def test_what_cannot_be_served_is_left_as_it_was(make, options, message):
    model = make()
    before, weights = model.config._attn_implementation, copy.deepcopy(model.state_dict())
    with pytest.raises(octavo.ModelError, match=message):
        patch(model, **options)
    assert model.config._attn_implementation == before and not model._forward_pre_hooks
    assert not any("forward" in vars(part) or part._state_dict_hooks for part in model.modules())
    assert all(type(each) is torch.nn.Parameter and each.requires_grad for each in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


def test_long_rows_are_read_in_steps_and_windows_move_on():
    ids = torch.randint(1, 99, (3, 1300))
    ids[1, :787] = 0
    model, inputs = stock("gemma2"), {"input_ids": ids[[0, 1, 0]], "attention_mask": ids[[0, 1, 0]] != 0}
    cache = assert_same_generation(model, inputs, tolerance=5e-3)
    with pytest.raises(ValueError, match="windows have moved on"):
        cache.crop(-1000)
    cache.crop(-500)
    assert cache.get_seq_length() == 805


@pytest.mark.parametrize(
    "call",
    [
        lambda model, ids: model(ids, attention_mask=(torch.arange(12) < torch.tensor([[8], [12]])).long()),
        lambda model, ids: model(ids, position_ids=torch.arange(12)[None] % 6, use_cache=False),
        lambda model, ids: model(ids, position_ids=torch.arange(12)[None] + 50),
        lambda model, ids: model(inputs_embeds=model.get_input_embeddings()(ids) * 2),
        lambda model, ids: model(ids[:, 9:], cache=model(ids[:, :9]).cache, output_hidden_states=True),
        lambda model, ids: model(ids[:, 9:], cache=model(ids[:, :9], output_hidden_states=True).cache),
        lambda model, ids: copy.deepcopy(model)(ids, return_dict=False),
    ],
    ids=["right padding", "packed", "positions", "embeddings", "step then modules", "modules then step", "copy"],
)
@pytest.mark.parametrize("kind", ["granitemoe", "gemma3_text"])
def test_other_calls_give_the_stock_logits(kind, call):
    model, ids = stock(kind), torch.randint(1, 99, (2, 12))
    with torch.no_grad():
        expected = call(model, ids)[0]
        torch.testing.assert_close(call(patch(model), ids)[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.mlp.down_proj.register_forward_hook(lambda *seen: seen[2] * 3),
        lambda layer: layer.register_forward_pre_hook(lambda _, given: (given[0] + 1, *given[1:])),
        lambda layer: setattr(layer.self_attn.o_proj, "weight", torch.nn.Parameter(torch.eye(64))),
        lambda layer: setattr(layer, "mlp", torch.nn.Identity()),
    ],
    ids=["hook", "pre-hook", "weight", "module"],
)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_change_to_the_model_is_never_ignored(change, when):
    changed, model, ids = stock(), stock(), torch.randint(1, 99, (1, 7))
    change(changed.model.layers[1])
    change((patch(model) if when == "after" else model).model.layers[1])
    model = patch(model) if when == "before" else model
    torch.testing.assert_close(model(ids).logits, changed(ids).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("gpt2", torch.float32), ("qwen2", torch.bfloat16), ("mixtral", torch.half)]
)
def test_the_weights_are_held_once_and_can_be_saved_but_not_changed(tmp_path, kind, dtype):
    model = stock(kind, tie_word_embeddings=True).to(dtype)
    expected = copy.deepcopy(model.state_dict())
    matrices = [weakref.ref(each) for name, each in model.named_parameters() if each.ndim > 1 and "wpe" not in name]
    patch(model).save_pretrained(tmp_path)
    assert [each() for each in matrices] == [None] * len(matrices)
    for state in model.state_dict(), AutoModelForCausalLM.from_pretrained(tmp_path).state_dict():
        torch.testing.assert_close(state, expected, atol=0, rtol=0)
    head = model.lm_head.weight
    for change in head.zero_, head.data[3].zero_, head.chunk(2)[1].zero_, lambda: model.load_state_dict(expected):
        with pytest.raises(octavo.OctavoError, match="cannot be changed"):
            change()
    with pytest.raises(IndexError, match="0 to 98"):
        model(torch.tensor([[-1]]))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt2", "olmoe"])
def test_rounded_weights_run_and_are_never_saved(tmp_path, kind):
    model, ids = stock(kind, intermediate_size=64, head_dim=16, initializer_range=0.05), torch.randint(1, 99, (1, 9))
    expected = model(ids).logits
    assert 0 < (patch(model, weights="q8_0")(ids).logits - expected).norm() < 0.1 * expected.norm()
    assert layer_of(model.lm_head).weights.format.name == "q8_0"
    for save in model.state_dict, lambda: model.save_pretrained(tmp_path):
        with pytest.raises(octavo.OctavoError, match="rounded"):
            save()


@pytest.mark.parametrize(("kind", "anchor"), [("llama", "blend"), ("llama", "dynamic"), ("gpt2", "blend")])
def test_sparse_decode(kind, anchor):
    ids, options = torch.randint(1, 99, (1, 700)), GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    dense, whole, narrow = (
        torch.stack(patch(stock(kind), sparse=sparse).generate(ids, **options).logits)
        for sparse in (None, octavo.Sparse(1, anchor=anchor), octavo.Sparse(0.3, anchor=anchor, dense_layers=1))
    )
    assert torch.equal(dense, whole) and torch.equal(dense[0], narrow[0]) and not torch.equal(dense[1], narrow[1])


def test_a_gemma_that_sees_images_runs_its_text_as_one_step():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = copy.deepcopy(SIZES | ARCHITECTURES["gemma3_text"])
    model = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text, vision_config=vision)
    )
    assert isinstance(assert_same_generation(model.eval(), prompts()).layers[0], RowsLayer)


def test_a_patched_model_may_be_given_more_tokens_but_not_cast(tmp_path):
    changed, model, ids = stock(), patch(stock()).to("cpu").float(), torch.randint(1, 99, (1, 7))
    for cast in model.half, model.model.layers[0].half, lambda: model.to("meta"):
        with pytest.raises(octavo.OctavoError, match="before patch"):
            cast()
    torch.save(model.state_dict(), tmp_path / "weights")
    torch.testing.assert_close(torch.load(tmp_path / "weights"), changed.state_dict())
    for each in changed, model:
        each.resize_token_embeddings(110, mean_resizing=False)
    torch.testing.assert_close(model(ids).logits[..., :99], changed(ids).logits[..., :99], atol=1e-3, rtol=0)


def test_a_pipeline(tiny_model):
    generator = transformers.pipeline("text-generation", str(tiny_model), **GREEDY)
    expected = generator("Hello")
    patched = patch(AutoModelForCausalLM.from_pretrained(tiny_model))
    assert (
        transformers.pipeline("text-generation", patched, tokenizer=generator.tokenizer, **GREEDY)("Hello") == expected
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda decoder: decoder.rotary_emb.inv_freq.data.mul_(0.25),
        lambda decoder: setattr(decoder.rotary_emb, "inv_freq", decoder.rotary_emb.inv_freq / 4),
        lambda decoder: setattr(decoder.rotary_emb, "attention_scaling", 1.5),
        lambda decoder: setattr(decoder.layers[1].self_attn, "scaling", 0.01),
        lambda decoder: setattr(decoder.layers[0].input_layernorm, "variance_epsilon", 1.0),
        lambda decoder: setattr(decoder.layers[1].mlp.gate, "norm_topk_prob", True),
        lambda decoder: setattr(decoder.config, "num_hidden_layers", 1),
        lambda decoder: setattr(decoder.config, "sliding_window", 2),
        lambda decoder: setattr(decoder.config, "rms_norm_eps", 1.0),  # which the modules have copied already
        lambda decoder: decoder.config.rope_parameters.update(rope_theta=5.0),  # likewise
    ],
    ids=["inv_freq", "new inv_freq", "magnitude", "scaling", "epsilon", "router", "layers", "window", "eps", "theta"],
)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_changed_setting_gives_the_stock_logits(change, when):
    changed, model, ids = stock("qwen3_moe"), stock("qwen3_moe"), torch.randint(1, 99, (1, 7))
    change(changed.model)
    change((patch(model) if when == "after" else model).model)
    model = patch(model) if when == "before" else model
    torch.testing.assert_close(model(ids).logits, changed(ids).logits, atol=1e-3, rtol=0)


def test_a_loaded_or_cast_model_with_other_token_ids_still_runs_as_one_step(tiny_model):
    for model in AutoModelForCausalLM.from_pretrained(tiny_model), stock("gemma3_text").bfloat16():
        patch(model).config.pad_token_id = 3
        assert isinstance(model(torch.tensor([[5]])).cache.layers[0], RowsLayer)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_change_to_the_cached_values_raises(kind):
    layer = patch(stock(kind))(torch.randint(1, 99, (1, 7)), cache=DynamicCache()).cache.layers[0]
    changes = layer.values.zero_, lambda: layer.values.__setitem__((..., 1), 0), layer.keys[:, :, 1:4].zero_
    for change in changes:
        with pytest.raises(octavo.OctavoError, match="cannot be changed"):
            change()
    assert not layer.keys.numpy().flags.writeable
    assert (layer.keys.clone().zero_() + layer.keys).tolist() == copy.deepcopy(layer.keys).tolist()


def test_one_layer_of_a_steps_cache_cannot_be_cropped_alone():
    model, ids = patch(stock()), torch.randint(1, 99, (1, 7))
    (cache := model(ids).cache).layers[1].crop(-2)
    with pytest.raises(ValueError, match="some layers of this cache were changed"):
        model(ids, cache=cache)


def test_capacity():
    with pytest.raises(octavo.CacheFull):
        patch(stock(), capacity=128)(torch.randint(1, 99, (1, 129)))
    with pytest.raises(octavo.ModelError, match="capacity="):
        patch(stock("gpt2"), capacity=128)
