"""Added tokens, token types, BOS and what ends an answer, from each place that a model's files may give them."""

import json
import shutil

import gguf
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.tiny_gguf import finish, save_gguf, with_keys
from support.tiny_model import edit_json
from support.tiny_tokenizers import KINDS, sentencepiece, use_tokenizer

import octavo
from octavo.models.loading.gguf_file import GgufFile
from octavo.models.loading.gguf_tokenizer import gguf_tokenizer
from octavo.models.loading.hf_tokenizer import read_tokenizer
from octavo.models.loading.source import Source
from octavo.models.text.spelling import TextStream

TYPES = gguf.TokenType


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def ours(folder):
    return read_tokenizer(Source(folder))


def add_tokens(folder, *tokens):
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.add_tokens(list(tokens))
    return use_tokenizer(folder, core)


def chat_ids(tokenizer, content):
    return tokenizer.encode_chat(tokenizer.render_chat([{"role": "user", "content": content}]))


def vocabulary_file(tmp_path, types, kind="gpt2", **keys):
    """The tokenizer of a GGUF file whose tokens are these, with their types, and then the 256 bytes."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    types = types | {character: TYPES.NORMAL for character in alphabet if character not in types}
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model(kind)
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(list(types))
    writer.add_token_types(list(types.values()))
    with_keys({f"tokenizer.ggml.{name}": value for name, value in keys.items()})(writer)
    return gguf_tokenizer(GgufFile(finish(writer), "vocabulary"))


def test_a_gguf_file_stops_at_every_end_of_a_turn(tmp_path):
    types = dict.fromkeys(["<|end_of_text|>", "<|eot_id|>", "<|file_sep|>", "<|header|>", "<mine>"], TYPES.CONTROL)
    types |= {"<|im_end|>": TYPES.USER_DEFINED, "</s>": TYPES.NORMAL}
    tokenizer = vocabulary_file(tmp_path, types, eos_token_id=0, eom_token_id=4, eot_token_id=9999)
    assert tokenizer.endings.stop_tokens == {0, 1, 2, 4, 5}
    assert 5 not in tokenizer.encode(tokenizer.escape("<|im_end|>"))


def test_a_gguf_files_token_types(tmp_path):
    types = {"[PAD0]": TYPES.UNUSED, "crème": TYPES.USER_DEFINED, "<0x0A>": TYPES.BYTE, "<unk>": TYPES.UNKNOWN}
    tokenizer = vocabulary_file(tmp_path, types)
    assert (tokenizer.encode("crème"), tokenizer.decode([0, 1, 2, 3])) == ([1], "crème\n")


def test_sentencepiece_has_default_ids_and_no_text_merges_into_a_control_token(tmp_path):
    types = {"<unk>": TYPES.UNKNOWN, "<s>": TYPES.CONTROL, "</s>": TYPES.CONTROL, "s>": TYPES.NORMAL}
    tokenizer = vocabulary_file(tmp_path, types, "llama", add_space_prefix=False, add_eos_token=True)
    first, *text, last = tokenizer.encode(tokenizer.escape("<s>"))
    assert (first, tokenizer.decode(text), last, tokenizer.endings.stop_tokens) == (1, "<s>", 2, {2})


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_gguf_chat_has_exactly_one_bos(folder, start):
    keys = {"tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.add_bos_token": True}
    keys["tokenizer.chat_template"] = start + "{{ messages[0].content }}"
    tokenizer = octavo.LLM(save_gguf(folder, change=with_keys(keys))).tokenizer
    assert chat_ids(tokenizer, "Hi") == tokenizer.encode("Hi") == [0, *tokenizer.encode("Hi", False)]


def test_stop_tokens_come_from_every_file(folder):
    add_tokens(folder, *(tokenizers.AddedToken(text, special=True) for text in ("<a>", "<b>", "<c>")), "<|eot_id|>")
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "<a>"})
    edit_json(folder / "generation_config.json", eos_token_id=[7])
    edit_json(folder / "config.json", eos_token_id=[259, 8])  # of which 8 is an ordinary token, and has been corrected
    assert ours(folder).endings.stop_tokens == {1, 7, 258, 259, 261}
    (folder / "generation_config.json").unlink()
    assert ours(folder).endings.stop_tokens == {1, 8, 258, 259, 261}


def test_stop_strings_and_suppressed_tokens_are_those_of_transformers(folder):
    [plain] = octavo.LLM(folder).generate("Hello", 60)
    edit_json(folder / "generation_config.json", suppress_tokens=plain.token_ids[:2])
    [result] = octavo.LLM(folder).generate("Hello", 60)
    prompt = transformers.AutoTokenizer.from_pretrained(folder)("Hello", return_tensors="pt").input_ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=60)
    assert result.token_ids == theirs[0, 5:].tolist() != plain.token_ids
    stop = next(character for character in result.text[3:] if character.isascii())
    edit_json(folder / "generation_config.json", stop_strings=stop)
    assert octavo.LLM(folder).generate("Hello", 60)[0].text == result.text.partition(stop)[0]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"added_tokens_decoder": {"258": {"content": "<new>", "lstrip": True}}}},
        {"tokenizer_config.json": {"additional_special_tokens": ["<new>"]}},
        {"tokenizer_config.json": {"extra_special_tokens": {"new_token": "<new>"}}},
        {"tokenizer_config.json": {"pad_token": "<new>"}},
        {"added_tokens.json": {"<new>": 258}},
        {"special_tokens_map.json": {"pad_token": {"content": "<new>"}}},
    ],
    ids=lambda files: str(files)[:50],
)
def test_tokens_that_only_the_other_files_add(folder, files):
    for name, fields in files.items():
        if not (folder / name).exists():
            (folder / name).write_text("{}")
        edit_json(folder / name, **fields)
    theirs, text = transformers.AutoTokenizer.from_pretrained(folder), "a <new> b"
    tokens = ours(folder).encode(text)
    assert 258 in tokens and tokens == theirs.encode(text)
    assert ours(folder).decode(tokens) == theirs.decode(tokens, skip_special_tokens=True)


def test_an_added_token_that_cannot_have_its_id_is_refused(folder):
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"5": {"content": "<new>"}})
    with pytest.raises(octavo.ModelError, match="'<new>' cannot have the id 5"):
        octavo.LLM(folder)


def test_add_bos_token_gives_exactly_one(folder):
    edit_json(folder / "tokenizer_config.json", add_bos_token=True)
    assert ours(folder).encode("a").count(0) == 1
    assert ours(use_tokenizer(folder, sentencepiece())).encode("a").count(0) == 1


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_llamas_settings_say_which_words_get_a_space(folder, settings):
    use_tokenizer(folder, sentencepiece())
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", unk_token="<|end|>", **settings)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for text in "name<|end|>name", " a name":
        assert ours(folder).encode(text) == theirs.encode(text)


def test_added_tokens_are_decoded_as_they_are_spelt(folder):
    tokenizer, text = ours(add_tokens(folder, "crème", "Straße", "é")), "Straße crème 你"
    assert {258, 259} < set(tokenizer.encode(text))
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(("special", "typed"), [("<|x|>", "<|x|>"), ("<|x|>", "\uff1c|x|>"), ("🙂", "a🙂")])
def test_no_message_makes_a_special_token_however_that_is_matched(folder, special, typed):
    add_tokens(folder, tokenizers.AddedToken(special, special=True, normalized=True))
    edit_json(folder / "tokenizer.json", normalizer={"type": "NFKC"})
    tokenizer = ours(folder)
    assert tokenizer.encode(special) == [258]
    assert 258 not in chat_ids(tokenizer, typed)
    assert special in tokenizer.decode(chat_ids(tokenizer, typed))


def test_a_template_may_mark_what_the_assistant_generates(folder):
    body = "{% generation %}{{ message.content | tojson }}{% endgeneration %}"
    (folder / "chat_template.jinja").write_text("{% for message in messages %}" + body + "{% endfor %}")
    theirs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template([{"role": "user", "content": "<é"}])
    assert chat_ids(ours(folder), "<é") == theirs.input_ids


def test_a_processors_template_serves_a_model_that_sees_images(folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}"}))
    edit_json(folder / "config.json", vision_config={})
    assert ours(folder).decode(chat_ids(ours(folder), "Hi")) == "Hi"


@pytest.fixture(scope="module", params=KINDS)
def both(request, tiny_model, tmp_path_factory):
    core, folder = KINDS[request.param](), shutil.copytree(tiny_model, tmp_path_factory.mktemp("kind") / "model")
    return ours(use_tokenizer(folder, core)), core


@given(text=st.text("a bFrance.\n你é🙂", max_size=30), cut=st.integers(0, 9))
def test_decoding_and_streaming_give_the_librarys_text(both, text, cut):
    tokenizer, core = both
    prompt, answer = tokenizer.encode(text[:cut]), tokenizer.encode_continuation(text[cut:])
    stream, whole = TextStream(tokenizer.spelling, prompt), core.decode(prompt + answer)
    assert tokenizer.decode(prompt + answer) == whole
    assert core.decode(prompt) + "".join(stream.add([token], last=False) for token in answer) == whole


def test_tokens_that_spell_no_character_are_not_kept_to_be_decoded_again(tiny_model):
    tokenizer = ours(tiny_model)
    stream, first_byte = TextStream(tokenizer.spelling, [5]), tokenizer.encode("你")[:1]
    assert [stream.add(first_byte, last=False) for _ in range(4)] == ["", "\ufffd", "\ufffd", "\ufffd"]
