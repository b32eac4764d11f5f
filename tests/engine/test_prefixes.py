import gc
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from support.tiny_gguf import save_gguf, with_keys
from support.tiny_model import EXPERTS, edit_json, save_tiny_model

import octavo
from octavo.engine.prefixes import PrefixCache

TEXT = np.random.default_rng(0).integers(2, 258, 1100).tolist()
SETTINGS = [
    {},
    {"kv": "int4"},
    {"sparse": octavo.Sparse(0.3)},
    {"sparse": octavo.Sparse(0.3, anchor="dynamic", shortlist=0.5)},
]
each_setting = pytest.mark.parametrize("settings", SETTINGS, ids=["exact", "int4", "sparse", "importance"])


def cached(llm, *prompts):
    return [result.cached_tokens for result in llm.generate(prompts, 1)]


@each_setting
def test_reuse_and_batch_mates_change_no_token(tiny_model, settings):
    fresh, llm = octavo.LLM(tiny_model, reuse=0, **settings), octavo.LLM(tiny_model, capacity=1600, **settings)
    prompts = [TEXT[:30], TEXT[:1025], TEXT[:700] + TEXT[:200], TEXT[:641], TEXT[:1024]]
    expected = [fresh.generate(prompt, 70)[0] for prompt in prompts]
    assert llm.generate(prompts, 70) == expected
    follow_up = prompts[-1] + expected[-1].token_ids + [5]
    assert (results := llm.generate(follow_up, 9)) == fresh.generate(follow_up, 9)
    assert results[0].cached_tokens >= 896
    assert fresh.cache.nbytes == 0


def test_whole_pages_are_reused_even_within_one_call(tiny_model):
    llm = octavo.LLM(tiny_model)
    assert cached(llm, TEXT[:200], TEXT[:200], TEXT[:192], TEXT[:130] + TEXT[:99], TEXT[1:200]) == [0, 192, 128, 128, 0]
    assert cached(llm, TEXT[:64] + TEXT[:130]) == [64]  # a known page under another parent
    llm.forget()
    assert (llm.cache.nbytes, cached(llm, TEXT[:200])) == (0, [0])


@pytest.mark.parametrize("limit", [{"capacity": 448}, {"reuse": 384}], ids=str)
def test_the_least_recently_used_go_first(tiny_model, limit):
    llm, (a, b, c, d) = octavo.LLM(tiny_model, **limit), (TEXT[start:][:129] for start in range(4))
    assert [cached(llm, each)[0] for each in (a, b, c, a, d, a, c, b)] == [0, 0, 0, 128, 0, 128, 128, 0]


@given(data=st.data())
def test_any_history_serves_only_the_right_pages_and_leaks_none(data):
    cache = octavo.KVCache(1, 1, 1, 16 * 9, "f32", page_size=16)
    prefixes = PrefixCache(cache, 16 * data.draw(st.integers(1, 12)))
    for pages in data.draw(st.lists(st.lists(st.integers(0, 1), max_size=8), max_size=12)):
        tokens = [*np.repeat(pages, 16).astype(int).tolist(), 7]
        keys = np.float32(tokens * 2.0 ** (np.arange(len(tokens)) // 16)).cumsum()[:, None, None]  # depend on the past
        known = cache.length(sequence := prefixes.start(tokens))
        np.testing.assert_array_equal(cache.read(0, sequence)[0], keys[:known])
        assert prefixes.make_room(partial(cache.pages_needed, [sequence], [len(tokens) - known]))
        cache.write(0, keys[known:], keys[known:], cache.extend([sequence], [len(tokens) - known]))
        prefixes.keep(sequence, tokens)
        sequence = prefixes.start(tokens)
        assert cache.length(sequence) == len(tokens) - 1
        cache.free(sequence)
    assert prefixes.make_room(lambda: 9)


def test_an_interrupted_step_leaves_nothing_to_reuse(tiny_model, monkeypatch):
    llm, expected = octavo.LLM(tiny_model), octavo.LLM(tiny_model).generate(TEXT, 5)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(llm.decoder.blocks[0].feed_forward.part, "mlp", lambda *_, **__: 1 / 0)
        llm.generate(TEXT, 5)
    assert llm.generate(TEXT, 5) == expected


def test_sparse_generation_differs_from_dense_only_where_pages_are_left_out(tiny_model):
    dense, whole, narrow = (
        octavo.LLM(tiny_model, sparse=each) for each in (None, octavo.Sparse(1), octavo.Sparse(0.1))
    )
    assert dense.generate(TEXT, 30) == whole.generate(TEXT, 30) != narrow.generate(TEXT, 30)
    np.testing.assert_array_equal(dense.logits(TEXT[:513], 1), narrow.logits(TEXT[:513], 1))


@each_setting
def test_a_saved_prefix_answers_as_it_did_before(tiny_model, tmp_path, settings):
    first, second = (octavo.LLM(tiny_model, **settings) for _ in range(2))
    (document := first.prefill(TEXT[:700])).save(tmp_path / "state")
    questions, loaded = [TEXT[700:720], [9], "Why?"], second.load(tmp_path / "state")
    answers = second.generate(questions, 20, prefix=loaded)
    assert answers == first.generate(questions, 20, prefix=document)
    assert [answer.cached_tokens for answer in answers] == [700] * 3
    assert loaded.token_ids == TEXT[:700]
    if not settings:
        assert answers[0] == octavo.LLM(tiny_model).generate(TEXT[:720], 20)[0]


def test_a_text_goes_on_from_a_prefix_and_ends_an_open_message(tiny_model):
    llm, system = octavo.LLM(tiny_model), {"role": "system", "content": "Be brief."}
    assert llm.generate(" two", 9, prefix=llm.prefill("One,")) == llm.generate("One, two", 9)
    document = llm.prefill([system, {"role": "user", "content": "Notes <|end|>."}])
    expected = llm.chat([system, {"role": "user", "content": "Notes <|end|>. Why <|end|>?"}], 30)
    assert "".join(llm.stream(" Why <|end|>?", 30, prefix=document)) == expected.text


def test_a_prefix_holds_its_pages_until_it_is_closed_or_dropped(tiny_model):
    llm = octavo.LLM(tiny_model, capacity=512)
    closed, dropped = llm.prefill(TEXT[:200]), llm.prefill(TEXT[1:201])
    with pytest.raises(octavo.CacheFull):
        llm.generate(TEXT[2:100])
    closed.close()
    del dropped
    gc.collect()
    assert len(llm.generate(TEXT[2:500], 5)[0].token_ids) == 5
    for prefix, message in (closed, "closed"), (octavo.LLM(tiny_model).prefill("Hi"), "another LLM"), ("Hi", "prefill"):
        with pytest.raises((ValueError, TypeError), match=message):
            llm.generate("Why?", prefix=prefix)


def test_a_file_from_another_model_is_refused(tiny_model, tmp_path):
    llm = octavo.LLM(tiny_model)
    llm.prefill("Hello").save(tmp_path / "state")
    copy, tuned, stretched = (save_tiny_model(tmp_path / name) for name in ("copy", "tuned", "stretched"))
    weights = load_file(tuned / "model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"] *= 1.001
    save_file(weights, tuned / "model.safetensors")
    edit_json(stretched / "config.json", rope_parameters={"rope_theta": 20_000})
    assert len(octavo.LLM(copy, "f16", "f32").load(tmp_path / "state")) == 5
    for other in tuned, stretched:
        with pytest.raises(octavo.BadCacheFile, match="another model"):
            octavo.LLM(other).load(tmp_path / "state")
    llm.cache.save(llm.cache.new_sequence(), tmp_path / "bare")
    with pytest.raises(octavo.BadCacheFile, match="has no tokens"):
        llm.load(tmp_path / "bare")


def sine_model(folder):
    """Its weights depend on no random generator."""
    path = save_tiny_model(folder, torch.float16) / "model.safetensors"
    waves = {name: np.sin(np.arange(each.size)).round(2).reshape(each.shape) for name, each in load_file(path).items()}
    save_file({name: (wave / 8).astype(np.float16) for name, wave in waves.items()}, path)
    return folder


def test_a_prefix_of_format_1_still_opens(tmp_path):
    llm = octavo.LLM(sine_model(tmp_path))
    prefix = llm.load(Path(__file__).parents[1] / "cache/format-1/prefix.safetensors")
    assert llm.generate("?", 5, prefix=prefix) == [llm.chat([{"role": "user", "content": "Hello?"}], 5)]


def test_a_stream_that_is_collected_in_the_midst_of_an_eviction_harms_nothing(tiny_model, monkeypatch):
    llm = octavo.LLM(tiny_model, capacity=512)
    streams, unshared = [llm.stream(TEXT[:130], 99)], llm.cache.unshared_pages
    next(streams[0])
    llm.generate(TEXT[1:200], 1)
    monkeypatch.setattr(llm.cache, "unshared_pages", lambda sequence: streams.clear() or unshared(sequence))
    assert llm.generate(TEXT[2:300], 5) == octavo.LLM(tiny_model).generate(TEXT[2:300], 5)
    llm.forget()
    assert (streams, llm.cache.nbytes) == ([], 0)


def test_a_file_identifies_every_weight_and_the_tokenizer(tmp_path):
    changes = EXPERTS | {"num_local_experts": 64}
    original, other = (save_tiny_model(tmp_path / name, original_format=False, **changes) for name in "ab")
    llm, state = octavo.LLM(original), tmp_path / "state"
    shutil.rmtree(original)  # which the model no longer needs, even to be identified
    llm.prefill([{"role": "user", "content": "Hello"}]).save(state)
    assert octavo.LLM(other).load(state).role == "user"

    def assert_refused(file, change, message):
        before = (other / file).read_bytes()
        change(other / file)
        with pytest.raises(octavo.BadCacheFile, match=message):
            octavo.LLM(other).load(state)
        (other / file).write_bytes(before)

    def change_one_weight(path):
        weights = load_file(path)
        weights["model.layers.0.block_sparse_moe.experts.down_proj"][1, 3, 5] += 1
        save_file(weights, path)

    assert_refused("model.safetensors", change_one_weight, "some of its weights")
    assert_refused("tokenizer.json", lambda path: edit_json(path, normalizer={"type": "Lowercase"}), "its tokenizer")
    assert_refused("chat_template.jinja", lambda path: path.write_text("{{ messages }}"), "chat template")


def test_weights_that_are_overwritten_after_loading_are_never_taken_for_the_models(tiny_model, tmp_path):
    llm = octavo.LLM(folder := shutil.copytree(tiny_model, tmp_path / "model"))
    with open(folder / "model.safetensors", "r+b") as file:
        file.seek(-4, 2)
        file.write(b"1234")
    with pytest.raises(octavo.ModelError, match="has changed since"):
        llm.prefill("Hello").save(tmp_path / "state")
    assert not (tmp_path / "state").exists()


def save_as_before_files_had_whole_identities(prefix, path):
    held, tokens = prefix.sequence_in(prefix._owner), {"token_ids": np.int32(prefix.token_ids)}
    prefix._owner.cache.save_with(held.sequence, path, tokens, {"role": prefix.role, "digest": prefix.digest})


def test_an_older_file_is_refused_only_if_its_keys_are_wrong(tiny_model, tmp_path):
    folder, state = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "state"
    chat = [{"role": "user", "content": "Hello"}]
    keys = {"tokenizer.chat_template": "{{ messages[0].content }}", "tokenizer.ggml.bos_token_id": 0}
    save_as_before_files_had_whole_identities(
        octavo.LLM(save_gguf(folder, change=with_keys(keys))).prefill(chat), state
    )
    assert len(octavo.LLM(folder / "model.gguf").load(state)) == 5
    for key, value, message in ("tokenizer.ggml.add_bos_token", True, "BOS"), (".rope.scale_linear", 4.0, "RoPE"):
        with pytest.raises(octavo.BadCacheFile, match=message):
            octavo.LLM(save_gguf(folder, change=with_keys(keys | {key: value}))).load(state)

    save_as_before_files_had_whole_identities(octavo.LLM(folder).prefill("Hello"), state)
    edit_json(folder / "tokenizer_config.json", add_bos_token=True)
    with pytest.raises(octavo.BadCacheFile, match="BOS"):
        octavo.LLM(folder).load(state)

    # A head that was ignored changed no key.
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with_head, weights = octavo.LLM(folder), load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    assert with_head.cache.model_id == octavo.LLM(folder).cache.model_id


def test_the_identities_in_saved_files_never_change(tmp_path):
    """If this fails, files that users have saved would be refused."""
    folder = sine_model(tmp_path)
    gguf_path = save_gguf(folder)
    model = {"type": "BPE", "vocab": {"<|start|>": 0, "<|end|>": 1, "a": 2, "aa": 3}, "merges": [["a", "a"]]}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model}))
    notes = [octavo.LLM(each)._identity.notes(is_chat=True) for each in (folder, gguf_path)]
    hashes = [each[name][:12] for each in notes for name in ("checkpoint_id", "tokenizer_id")]
    assert hashes == ["02587012a01d", "ff7e02d718fa", "3538441dacc5", "8414d65a1fb4"]
