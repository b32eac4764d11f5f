"""Requests that join, leave, wait and start again."""

import gc
import os
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.tiny_model import FAMILIES, save_tiny_model

import octavo

TEXT = np.random.default_rng(0).integers(2, 258, 1100).tolist()
SAMPLED = {"temperature": 1.0, "seed": 0, "top_k": 40, "logprobs": 0}  # whose log-probabilities compare bits
SETTINGS = {
    "exact": {},
    "int4": {"kv": "int4"},
    "sparse": {"sparse": octavo.Sparse(0.3, anchor="dynamic", shortlist=0.5)},
}


@pytest.fixture(scope="module", params=["llama", "mistral", "gemma2"])
def model(request, tmp_path_factory):
    """No window, windows alone, and both kinds of layer. None ever stops by itself."""
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), **FAMILIES[request.param])
    (folder / "generation_config.json").write_text('{"eos_token_id": []}')
    return folder


def record_steps(llm, monkeypatch):
    """The counts of each step to come."""
    steps, extend = [], llm.cache.extend
    monkeypatch.setattr(llm.cache, "extend", lambda *both, **out: steps.append(both[1]) or extend(*both, **out))
    return steps


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_a_full_cache_puts_requests_back_and_changes_no_bit(model, settings, monkeypatch):
    prompts = [TEXT[:200], TEXT[5:75], TEXT[:130], TEXT[9:10], TEXT[7:20]]
    roomy, tight = octavo.LLM(model, reuse=0, **settings), octavo.LLM(model, capacity=576, **settings)
    expected = [result for prompt in prompts for result in roomy.generate(prompt, 200, n=2, **SAMPLED)]
    steps = record_steps(tight, monkeypatch)
    assert tight.generate(prompts, 200, n=2, **SAMPLED) == expected
    assert sum(map(sum, steps)) > sum(map(len, prompts)) + 10 * 199  # so some were run twice
    tight.forget()
    assert tight.cache.nbytes == 0


def test_streams_join_and_leave_at_any_step(tiny_model, monkeypatch):
    llm = octavo.LLM(tiny_model, reuse=0)
    expected, steps = llm.generate([TEXT[:5], TEXT], 30), record_steps(llm, monkeypatch)
    first = llm.stream(TEXT[:5], 30)
    pieces, _ = [next(first)], steps.clear()
    second, third = llm.stream(TEXT, 30), llm.stream(TEXT[:9], 999)
    assert "".join([*pieces, *first]) == expected[0].text
    assert steps[:4] == [[1, 448, 9], [1, 1, 448], [1, 1, 204], [1, 1, 1]]
    third.close()
    assert "".join(second) == expected[1].text
    assert (steps[-1], list(third), third.completion.finish_reason, llm.cache.nbytes) == ([1], [], "cancelled", 0)


def test_samples_share_their_prompts_pages(tiny_model, monkeypatch):
    llm = octavo.LLM(tiny_model, reuse=0, capacity=1000 + 70 * 64)
    steps, results = record_steps(llm, monkeypatch), llm.generate(TEXT[:1000], 5, n=70, **SAMPLED)
    assert [result.cached_tokens for result in results] == [0] + [1000] * 69
    assert sum(map(sum, steps)) == 1000 + sum(len(result.token_ids) - 1 for result in results)


def test_threads_share_steps_and_one_may_cancel_anothers_stream(tiny_model, monkeypatch):
    llm, waiting, joined = octavo.LLM(tiny_model), threading.Event(), threading.Event()
    expected, steps = llm.generate(TEXT[:9], 5), record_steps(llm, monkeypatch)
    stream = llm.stream(TEXT[1:], 99, on_step=lambda _: (waiting.set(), joined.wait()))
    with ThreadPoolExecutor(1) as executor:
        reader = executor.submit(list, stream)
        waiting.wait()
        assert llm.generate(TEXT[:9], 5) == expected
        stream.close()
        joined.set()
        assert reader.result() == []
    assert steps[1:4] == [[512], [75, 9], [1, 1]]


def test_a_failed_step_or_a_fork_in_the_midst_of_one_loses_no_other_request(tiny_model, monkeypatch):
    llm, children = octavo.LLM(tiny_model), []
    [expected], stream = llm.generate(TEXT[:70], 40), llm.stream(TEXT[:70], 40)
    first = next(stream)

    def fork_and_fail(*_, **__):
        if not (child := os.fork()):
            patch.undo()
            os._exit(first + "".join(stream) != expected.text)
        children.append(child)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.decoder.blocks[0].feed_forward.part, "mlp", fork_and_fail)
        llm.generate(TEXT[3:99])
    assert first + "".join(stream) == expected.text
    assert os.waitpid(children[0], 0)[1] == 0


def test_a_request_keeps_its_prefix_and_ends_where_prefixes_leave_no_room(tiny_model):
    llm = octavo.LLM(tiny_model, capacity=512)
    prefix, _other = llm.prefill(TEXT[:128]), llm.prefill(TEXT[1:257])
    stream = llm.stream([5], 300, prefix=prefix, repetition_penalty=0.1)
    prefix.close()
    assert "".join(stream) == stream.completion.text
    assert (len(stream.completion.token_ids), stream.completion.finish_reason) == (128, "length")


def test_windowed_models_reuse_a_prompt_that_is_repeated_continued_or_saved(model, tmp_path):
    llm, fresh = octavo.LLM(model), octavo.LLM(model, reuse=0)
    prompts = TEXT[:700], TEXT[:700], TEXT[:900], TEXT[:300]
    results = [llm.generate(prompt, 150, **SAMPLED)[0] for prompt in prompts]
    assert results == [fresh.generate(prompt, 150, **SAMPLED)[0] for prompt in prompts]
    assert [result.cached_tokens for result in results] == [0, 640, 640, 0 if llm.cache.windows else 256]
    llm.prefill(TEXT[:650]).save(tmp_path / "state")
    assert fresh.generate(TEXT[650:700], 150, prefix=fresh.load(tmp_path / "state"), **SAMPLED) == results[:1]


@pytest.mark.parametrize("model", ["gemma2"], indirect=True)
def test_a_thousand_mixed_requests_with_cancellations_leak_nothing(model):
    llm = octavo.LLM(model, kv="int8", capacity=1024, reuse=256)

    def serve(count):
        streams, chance = [], random.Random(0)  # the same each time, so that bounded memos fill only once
        for _ in range(count):
            prompt, settings = (
                TEXT[chance.randrange(3) :][: chance.choice([1, 9, 70, 200])],
                chance.choice([{}, SAMPLED]),
            )
            if chance.random() < 0.03:
                assert [len(each.token_ids) for each in llm.generate(prompt, 3, n=3, **settings)] == [3] * 3
            streams.append(llm.stream(prompt, chance.randint(1, 12), **settings))
            next(chance.choice(streams), None)
            if len(streams) > 12:
                chance.choice([list, octavo.Reply.close, id])(streams.pop(chance.randrange(12)))
        streams.clear()
        llm.forget()
        gc.collect()
        assert (llm.cache.nbytes, llm.cache._manager.sequences) == (0, {})

    def held_bytes():
        llm._loop._runner._graph_for.cache_clear()
        gc.collect()
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/octavo/*")])
        return sum(trace.size for trace in snapshot.traces)

    tracemalloc.start()
    (_, earlier), (_, later) = ((serve(500), held_bytes()) for _ in range(2))
    tracemalloc.stop()
    assert later - earlier < 500 * 50  # less than any one object for each request


def test_samples_start_as_there_is_room(tiny_model, monkeypatch):
    llm, most = octavo.LLM(tiny_model, kv="int8", capacity=512), []
    expected, extend = octavo.LLM(tiny_model, kv="int8").generate(TEXT[:70], 3, n=200, **SAMPLED), llm.cache.extend
    monkeypatch.setattr(
        llm.cache, "extend", lambda *both, **out: most.append(len(llm.cache._manager.sequences)) or extend(*both, **out)
    )
    assert llm.generate(TEXT[:70], 3, n=200, **SAMPLED) == expected
    assert max(most) <= 512 // 64 + 2  # each has an open page, which lies outside the capacity


def test_waiting_samples_cut_no_answer_short(model):
    expected = octavo.LLM(model).generate(TEXT[:70], 50, n=3, **SAMPLED)
    assert octavo.LLM(model, capacity=128).generate(TEXT[:70], 50, n=3, **SAMPLED) == expected


@pytest.mark.parametrize("model", ["llama"], indirect=True)
@pytest.mark.parametrize("capacity", [None, 1024], ids=["no slot", "no room"])
def test_streams_that_nobody_reads_hold_up_no_request(model, capacity, monkeypatch):
    llm = octavo.LLM(model, capacity=capacity)
    expected = [llm.generate(TEXT[start:][:9], 99)[0] for start in (0, 99)]
    streams = [llm.stream(TEXT[start:][:9], 99) for start in range(100)]
    first, steps = next(streams[0]), record_steps(llm, monkeypatch)
    assert llm.generate(TEXT[200:400], 3) == octavo.LLM(model).generate(TEXT[200:400], 3)
    assert len(steps) == 3
    assert [first + "".join(streams[0]), "".join(streams[99])] == [each.text for each in expected]
