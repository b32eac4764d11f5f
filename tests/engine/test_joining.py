"""A text means the same whether or not its start came from a prefix or a file."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.tiny_gguf import save_gguf, with_keys
from support.tiny_model import FAMILIES, TEMPLATE, save_tiny_model
from support.tiny_tokenizers import KINDS, VOCABULARY, byte_level, use_tokenizer

import octavo

PIECES = [
    "Fran",
    "ce",
    " ",
    ".",
    "\n",
    "\n\n",
    "e",
    "\u0301",
    "12",
    "3" * 200,
    " name" * 70,
    "<|en",
    "d|>",
    "<|end|>",
    "你",
]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
SAMPLED = {"temperature": 1.0, "seed": 0, "logprobs": 0}  # whose log-probabilities compare bits


def model_with(folder, core, **changes):
    return use_tokenizer(save_tiny_model(folder, vocab_size=VOCABULARY, **changes), core)


@pytest.fixture(scope="module", params=KINDS)
def encoder(request, tmp_path_factory):
    folder = model_with(tmp_path_factory.mktemp("model"), KINDS[request.param](), max_position_embeddings=9999)
    template = TEMPLATE.replace("message.content", "message.content | trim") + "{{ messages | length }}"
    (folder / "chat_template.jinja").write_text(template)
    return octavo.LLM(folder)._encoder


@given(first=texts, second=texts)
@example(first="The capital of Fran", second="ce is")
@example(first="France.", second="\n\nWhy?")
@example(first="a<|en", second="d|>name")
@example(first="a<|end|>", second="name")
def test_the_tokens_are_those_of_the_joined_text(encoder, first, second):
    assert encoder.after(encoder.opening(first), second) == encoder.whole(first + second)
    system, first = {"role": "system", "content": "Be brief."}, "A" + first
    opening = encoder.opening([system, {"role": "user", "content": first}])
    assert encoder.after(opening, second) == encoder.whole([system, {"role": "user", "content": first + second}])


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("llama", {"kv": "int8"}), ("llama", {"sparse": octavo.Sparse(0.3)}), ("gemma2", {"kv": "int8"})],
    ids=str,
)
def test_the_answer_has_the_bits_of_the_joined_texts(tmp_path, family, settings):
    folder = model_with(tmp_path, byte_level(), **FAMILIES[family])
    llm, fresh = (octavo.LLM(folder, reuse=0, **settings) for _ in range(2))
    filler = "".join(np.random.default_rng(0).choice(list("#$%&"), 400))
    for tokens in 255, 256, 257, 300:  # so that the seam falls on each side of a page's end
        text = filler[: tokens - 2] + "France."
        llm.prefill(text).save(tmp_path / "state")
        prefix = llm.load(tmp_path / "state")
        assert len(prefix) == tokens
        [result] = llm.generate("\n\nWhy?", 9, prefix=prefix, **SAMPLED)
        assert [result] == fresh.generate(text + "\n\nWhy?", 9, **SAMPLED)
        assert tokens - 65 <= result.cached_tokens < tokens or (family, tokens) == ("gemma2", 256)


def test_an_eos_that_the_tokenizer_adds_comes_only_at_the_very_end(tmp_path):
    keys = {"tokenizer.ggml.add_eos_token": True}
    encoder = octavo.LLM(save_gguf(save_tiny_model(tmp_path), change=with_keys(keys)))._encoder
    opening, joined = encoder.opening("One,"), encoder.whole("One, two")
    assert joined[-1] == 1
    for each in opening, opening._replace(token_ids=opening.token_ids[:-1]):
        assert encoder.after(each, " two") == joined
