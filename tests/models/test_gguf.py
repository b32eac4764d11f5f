"""Models and tokenizers in GGUF files."""

import shutil

import gguf
import huggingface_hub
import numpy as np
import pytest
from support.tiny_gguf import finish, save_gguf
from support.tiny_model import EXPERTS, FAMILIES, WHOLE_BLOCKS, save_tiny_model, their_logits

import octavo
from octavo.models.loading.gguf_file import GgufFile
from octavo.models.loading.gguf_tokenizer import gguf_tokenizer

TOKENS = np.random.default_rng(0).integers(258, size=80).tolist()
CHAT = [{"role": "user", "content": "Sé breve <|end|>"}]


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    "changes",
    [
        {"kind": "llama", "attention_bias": True, "mlp_bias": True},
        {"tie_word_embeddings": True, **EXPERTS},
        {"kind": "mixtral"},
        {"kind": "qwen2"},
        {"kind": "qwen3", "head_dim": 20},
        FAMILIES["qwen3_moe"] | {"mlp_only_layers": [], "norm_topk_prob": True},
        *(FAMILIES[kind] | {"query_pre_attn_scalar": 16} for kind in ("gemma2", "gemma3_text")),
    ],
    ids=lambda changes: changes["kind"],
)
def test_logits_are_transformers(tmp_path, changes):
    llm = octavo.LLM(save_gguf(save_tiny_model(tmp_path, original_format=False, **changes)))
    np.testing.assert_allclose(llm.logits(TOKENS), their_logits(tmp_path, TOKENS), atol=2e-3, rtol=0)


def test_each_matrix_keeps_its_type(tmp_path):
    types = {"attn_v": "F16", "ffn_up": "Q5_1", "attn_output": "BF16"}
    path = save_gguf(save_tiny_model(tmp_path, **WHOLE_BLOCKS), lambda name: types.get(name.split(".")[-2], "Q8_0"))
    llm, exact = octavo.LLM(path), their_logits(tmp_path, TOKENS).numpy()
    assert [linear.weights.format.name for linear in llm.decoder.blocks[1].mixer.part.qkv] == ["q8_0", "f16"]
    for model in llm, octavo.LLM(path, "f32"):
        assert np.abs(model.logits(TOKENS) - exact).mean() < 0.1 * np.abs(exact).mean()


def test_chat_uses_the_files_tokenizer_and_template(folder):
    assert octavo.LLM(save_gguf(folder)).chat(CHAT, 8) == octavo.LLM(folder).chat(CHAT, 8)


def test_a_file_on_the_hub(folder, monkeypatch):
    files = {("some/model", "small/model.gguf"): str(save_gguf(folder))}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *name: files[name])
    assert octavo.LLM("some/model/small/model.gguf").config.layers == 2
    for missing, message in (
        ("some/model/x.gguf", "hub did not give"),
        ("./a/b/x.gguf", "no file"),
        ("x.gguf", "no file"),
    ):
        with pytest.raises(octavo.ModelError, match=message):
            octavo.LLM(missing)


def test_a_truncated_file_is_named(folder):
    contents = (path := save_gguf(folder)).read_bytes()
    for size in 0, 3, 20, 300, 4000, len(contents) // 2, len(contents) - 40:
        path.write_bytes(contents[:size])
        with pytest.raises(octavo.ModelError, match=r"model\.gguf.*(truncated|empty)"):
            octavo.LLM(path)


def test_a_corrupt_header_never_gives_another_kind_of_error(folder):
    contents, generator, refused = (path := save_gguf(folder)).read_bytes(), np.random.default_rng(0), 0
    tensors = contents.index(b"attn_norm") - 200
    for at in [*range(0, 600, 7), *range(tensors, tensors + 900, 11)]:
        path.write_bytes(contents[:at] + generator.bytes(2) + contents[at + 2 :])
        try:
            octavo.LLM(path, capacity=64).tokenizer.encode("Hi")
        except octavo.ModelError:
            refused += 1
    assert refused > 100


def adding(name, kind="F32", array=None):
    array = np.ones((1, 72), np.float32) if array is None else array
    return lambda writer: writer.add_tensor(name, array, raw_dtype=gguf.GGMLQuantizationType[kind])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (adding("extra.weight", "IQ2_XXS", np.zeros((1, 66), np.uint8)), "extra.weight has the type IQ2_XXS"),
        (adding("blk.0.attn_q_norm.weight"), "no use for its tensor blk.0.attn_q_norm"),
        (adding("rope_freqs.weight", array=np.ones(5, np.float32)), "rope_freqs"),
        (lambda writer: writer.add_string("general.architecture", "mamba"), "mamba"),
        (lambda writer: writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE), "longrope"),
        (lambda writer: writer.add_feed_forward_length(99), r"ffn_gate.*\(99, 72\)"),
        (lambda writer: writer.add_tokenizer_pre("falcon"), "falcon"),
        (lambda writer: writer.add_uint16("split.count", 2), "split"),
    ],
)
def test_what_cannot_be_honoured_is_named(folder, change, message):
    with pytest.raises(octavo.ModelError, match=message):
        octavo.LLM(save_gguf(folder, change=change)).chat(CHAT, 1)


def test_sentencepiece_joins_the_highest_score_first(tmp_path):
    scores = {"<s>": 0, "<0xC3>": 0, "<0xA9>": 0, "▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(scores))
    writer.add_token_scores([float(score) for score in scores.values()])
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.BYTE] * 2 + [gguf.TokenType.NORMAL] * 7)
    writer.add_bos_token_id(0)
    tokenizer = gguf_tokenizer(GgufFile(finish(writer), "vocabulary"))
    ids = tokenizer.encode("abc abé")
    assert [list(scores)[token] for token in ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids) == "abc abé"
