import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from support.numbers import assert_same_bits
from support.tiny_model import CONTEXT, edit_json

import octavo

PROMPTS = [np.random.default_rng(length).integers(2, 258, length).tolist() for length in (3, 9, 700, 1, 481)]


@pytest.fixture
def llm(tiny_model):
    model = octavo.LLM(tiny_model)
    yield model
    model.forget()
    assert model.cache.nbytes == 0


def test_greedy_tokens_are_those_of_transformers(llm, tiny_model):
    theirs = transformers.LlamaForCausalLM.from_pretrained(tiny_model)
    for prompt, result in zip(PROMPTS, llm.generate(PROMPTS, 12), strict=True):
        assert prompt + result.token_ids == theirs.generate(torch.tensor([prompt]), max_new_tokens=12)[0].tolist()


def test_each_prompt_runs_as_it_does_alone_however_small_the_cache(llm, tiny_model):
    alone = [llm.generate(prompt, 20)[0] for prompt in PROMPTS]
    assert llm.generate(PROMPTS * 15, 20) == alone * 15
    assert octavo.LLM(tiny_model, capacity=720).generate(PROMPTS, 20) == alone


def test_every_way_to_give_prompts(llm):
    ids, expected = llm.tokenizer.encode("Hello"), llm.generate("Hello", 5)
    for prompts in ["Hello"], iter(["Hello"]), ids, [ids], np.array([ids]), np.array(ids), torch.tensor([ids]):
        assert llm.generate(prompts, 5) == expected
    assert llm.generate([]) == []


def test_a_stop_token_ends_the_text_and_is_not_in_it(llm, tiny_model, tmp_path):
    [unstopped], [shorter] = llm.generate("Hello", 8), llm.generate("Hello", 3)
    folder = shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    edit_json(folder / "generation_config.json", eos_token_id=[1, unstopped.token_ids[3]])
    assert octavo.LLM(folder).generate("Hello", 8) == [octavo.Completion(shorter.text, unstopped.token_ids[:4], "stop")]
    assert (len(unstopped.token_ids), unstopped.finish_reason) == (8, "length")


def test_generation_ends_at_the_context(llm):
    [result] = llm.generate([5] * (CONTEXT - 2), 100)
    assert (len(result.token_ids), result.finish_reason) == (3, "length")


def test_a_stream_spells_the_same_text(llm):
    messages = [{"role": "user", "content": "Hello"}]
    assert "".join(llm.stream(messages, 40)) == llm.chat(messages, 40).text != ""
    assert "".join(llm.stream(PROMPTS[2], 40, 1.0, seed=3)) == llm.generate(PROMPTS[2], 40, 1.0, seed=3)[0].text


def test_closing_a_stream_frees_its_pages(llm):
    stream = llm.stream("Hello", 500)
    next(stream)
    assert llm.cache.nbytes > 0
    stream.close()
    assert llm.cache.nbytes == 0


def test_threads_share_a_model(llm):
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(lambda prompt: llm.generate(prompt, 9)[0], PROMPTS)) == llm.generate(PROMPTS, 9)


@pytest.mark.parametrize("last", [0, 1, 220, 221, 700])
def test_the_last_logits(llm, last):
    assert_same_bits(llm.logits(PROMPTS[2], last), llm.logits(PROMPTS[2])[700 - last :])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": ["Hello", ""]}, "empty"),
        ({"prompts": "x" * (CONTEXT + 1)}, "1,201 tokens, but the model's context is 1,200"),
        ({"prompts": "x" * 10**8}, "100,000,000 characters"),
        ({"prompts": [258]}, "token id"),
        ({"prompts": [-1]}, "token id"),
        ({"prompts": [1.5]}, "token id"),
        ({"prompts": b"Hello"}, "not bytes"),
        ({"prompts": None}, "not NoneType"),
        ({"prompts": "\ud800"}, "surrogate"),
        ({"prompts": [[{"content": "Hello"}]]}, "messages must be"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        *(({name: value}, name) for name, value in [("top_k", -1), ("top_p", 0), ("top_p", 1.1), ("min_p", 2)]),
        *(({name: value}, name) for name, value in [("seed", 1.5), ("n", 0), ("logprobs", -1), ("topk", 1)]),
        *(({name: value}, name) for name, value in [("stop", ""), ("stop", [1]), ("repetition_penalty", 0)]),
        ({"temperature": float("nan")}, "temperature"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_named_and_leaves_the_others_running(llm, arguments, message):
    first = next(stream := llm.stream("Hello", 9))
    with pytest.raises((ValueError, TypeError), match=message):
        llm.generate(**{"prompts": "Hello"} | arguments)
    assert first + "".join(stream) == llm.generate("Hello", 9)[0].text


def test_a_dictionary_is_no_prompt(llm, tiny_model):
    encoding = transformers.AutoTokenizer.from_pretrained(tiny_model)("Hi")
    for prompt, hint in [
        ({"prompt": "Hi"}, r'its \["prompt"\]'),
        ({"role": "user", "content": "Hi"}, "put a message in a list"),
        (encoding, r'its \["input_ids"\]'),
        ({"Hi", "Bye"}, "not set"),
        (bytearray(b"Hi"), "not bytearray"),
    ]:
        for call in llm.generate, llm.stream, llm.prefill, llm.logits:
            with pytest.raises(TypeError, match=hint):
                call(prompt)


def test_an_error_names_its_prompt_or_setting(llm):
    with pytest.raises(ValueError, match=r"^prompts\[2\]: the prompt is empty"):
        llm.generate(["a", "b", ""])
    with pytest.raises(TypeError, match=r"^there is no setting 'topk'.* top_k"):
        llm.chat([{"role": "user", "content": "Hi"}], topk=3)


def test_a_huge_text_is_refused_before_most_of_it_is_encoded(tiny_model, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    edit_json(folder / "config.json", max_position_embeddings=131_072)
    llm, sizes = octavo.LLM(folder), []
    encode, text = llm.tokenizer.encode, "word " * 2_000_000
    monkeypatch.setattr(llm.tokenizer, "encode", lambda text, *more: sizes.append(len(text)) or encode(text, *more))
    for prompt in text, [{"role": "user", "content": text}]:
        with pytest.raises(ValueError, match="too many tokens: the model's context is 131,072"):
            llm.stream(prompt)
    assert sum(sizes) < 4 * 131_072
