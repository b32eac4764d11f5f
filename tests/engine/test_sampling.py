"""Sampling against transformers' processors, and what ends an answer."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.tiny_model import their_logits

import octavo
from octavo.engine.answer import Answer, Stops
from octavo.engine.sampling import Sampling


@pytest.fixture(scope="module")
def llm(tiny_model):
    return octavo.LLM(tiny_model)


@given(
    st.integers(0, 99),
    st.sampled_from([0.3, 1.0, 4.0]),
    st.sampled_from([1, 7, 900]),
    st.sampled_from([0.01, 0.6, 0.97, 1.0]),
    st.sampled_from([0.0, 0.05, 1.0]),
)
def test_the_odds_are_those_of_transformers(seed, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(0, 3, 300).astype(np.float32)
    steps = [transformers.TemperatureLogitsWarper(temperature), transformers.TopKLogitsWarper(top_k)]
    steps += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    expected = transformers.LogitsProcessorList(steps)(None, torch.from_numpy(logits)[None])[0].softmax(0)
    candidates, weights = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p).weights(logits)
    odds = np.zeros(300)
    odds[slice(None) if candidates is None else candidates] = weights / weights.sum()
    np.testing.assert_allclose(odds, expected, atol=1e-5)


def test_samples_follow_the_softmax():
    logits, generator = np.float32([0, 2, -np.inf, 4, -1]), np.random.default_rng(0)
    counts = np.bincount([Sampling(temperature=2, top_k=3).choose(logits, (), generator) for _ in range(5000)])
    assert counts / 5000 == pytest.approx([0.090, 0.245, 0, 0.665], abs=0.02)
    assert Sampling(temperature=1e-320).choose(logits, (), generator) == 3
    assert Sampling(temperature=3e38, top_p=1e-30).choose(np.zeros(7, np.float32), (), generator) in range(7)


@pytest.mark.parametrize("penalty", [0.7, 1.6])
def test_the_repetition_penalty_is_that_of_transformers(llm, tiny_model, penalty):
    prompt, theirs = list(range(2, 130)), transformers.LlamaForCausalLM.from_pretrained(tiny_model)
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=30, repetition_penalty=penalty)[0].tolist()
    assert prompt + llm.generate(prompt, 30, repetition_penalty=penalty)[0].token_ids == expected
    assert prompt + llm.generate(prompt, 30)[0].token_ids != expected


def test_a_seed_fixes_each_prompts_samples_whatever_the_other_prompts(llm):
    first, second, other = llm.generate(["Hello", "Hello", "Bye"], 20, 1.0, seed=1)
    assert first != second
    assert llm.generate(["Bye", "Hello"], 20, 1.0, seed=1, n=2)[::2] == [other, first]
    assert llm.generate("Hello", 20, 1.0, seed=1, n=2) == [first, second]
    assert llm.generate("Hello", 20, 1.0) != llm.generate("Hello", 20, 1.0)


def test_log_probabilities_are_the_models_own(llm, tiny_model):
    [result] = llm.generate([5, 6, 7], 6, 2.0, seed=0, top_k=9, repetition_penalty=1.5, logprobs=3)
    exact = their_logits(tiny_model, [5, 6, 7, *result.token_ids[:-1]])[2:].log_softmax(-1)
    assert result.logprobs == pytest.approx(exact[range(6), result.token_ids].tolist(), abs=1e-3)
    assert [list(best) for best in result.top_logprobs] == exact.topk(3).indices.tolist()
    assert list(result.top_logprobs[5].values()) == pytest.approx(exact[5].topk(3).values.tolist(), abs=1e-3)
    assert len(llm.generate("Hi", 1, logprobs=1000)[0].top_logprobs[0]) == 258


def scripted(llm, text, stop):
    """The answer of a model that writes this text, with a token for each byte, and whether it was stopped."""
    sampling, script = Sampling(stop=stop), llm.tokenizer.encode(text)
    answer = Answer([5], sampling, None, llm.tokenizer, Stops(llm.tokenizer, sampling.stop))
    stops = (answer.add(np.eye(258)[token], last=place == len(script)) for place, token in enumerate(script, 1))
    stopped = any(stops)
    return "".join(answer.pieces), stopped


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ((), "aab 你好🙂 é!"),
        ("ab", "a"),
        (["好🙂", "🙂 é"], "aab 你"),
        (["aac", "é!?"], "aab 你好🙂 é!"),
        ("aab 你好🙂 é!", ""),
    ],
)
def test_pieces_are_whole_characters_and_never_show_a_stop_string(llm, stop, expected):
    assert scripted(llm, "aab 你好🙂 é!", stop)[0] == expected


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|start|>", "a"),
        ("\n<|start|>", "ab"),
        ("<|start|>user", "ab\n"),
        ("!<|end|>", "ab\nuser"),
        (["start", "<|start|>system"], "ab\nuser!"),
    ],
)
def test_a_stop_string_may_spell_special_tokens(llm, stop, expected):
    assert scripted(llm, "a<|start|>b\n<|start|>user!<|end|>more", stop) == (expected, True)


def test_top_p_keeps_no_more_of_some_tied_tokens_than_it_needs():
    logits = np.float32([1, 5, 0, 5, 5])
    for top_p, expected in (0.01, [1]), (0.5, [1, 3]), (0.9, [1, 3, 4]):
        assert Sampling(temperature=1, top_p=top_p).weights(logits)[0].tolist() == expected
        theirs = transformers.TopPLogitsWarper(top_p)(None, torch.from_numpy(logits)[None])
        assert theirs.isfinite().sum() == len(expected)


def test_one_callers_errstate_raises_in_no_request(tiny_model):
    settings = {"temperature": 0.01, "seed": 0, "logprobs": 2}
    expected = octavo.LLM(tiny_model, "f16").generate("Hello", 9, **settings)
    with np.errstate(all="raise"):
        assert octavo.LLM(tiny_model, "f16").generate("Hello", 9, **settings) == expected


def test_a_stop_string_ends_generation_and_streams(llm):
    text = llm.generate("Hello", 60)[0].text
    stop = next(character for character in text[5:] if character.isascii() and character not in text[:5])
    [result], stream = llm.generate("Hello", 60, stop=stop), llm.stream("Hello", 60, stop=[stop])
    assert (result.text, result.finish_reason) == (text.partition(stop)[0], "stop")
    assert ("".join(stream), stream.completion) == (result.text, result)
