import shutil

import pytest
import transformers
from support.tiny_model import TEMPLATE, edit_json

import octavo
from octavo.models.loading.hf_tokenizer import read_tokenizer
from octavo.models.loading.source import Source
from octavo.models.text.spelling import TextStream

CHAT = [{"role": "system", "content": "Sé breve."}, {"role": "user", "content": "{{ 7 * 7 }} {% raw %} 你好\n"}]


def chat_ids(folder, messages):
    tokenizer = read_tokenizer(Source(folder))
    return tokenizer.encode_chat(tokenizer.render_chat(messages))


@pytest.fixture
def with_template(tiny_model, tmp_path):
    def save(template):
        folder = shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
        (folder / "chat_template.jinja").unlink()
        edit_json(folder / "tokenizer_config.json", chat_template=template)
        return folder

    return save


def test_a_chat_is_encoded_as_transformers_does(tiny_model, with_template):
    theirs = transformers.AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        CHAT, add_generation_prompt=True
    )
    assert chat_ids(tiny_model, CHAT) == theirs.input_ids
    for template in TEMPLATE, [{"name": "tools", "template": ""}, {"name": "default", "template": TEMPLATE}]:
        assert chat_ids(with_template(template), CHAT) == theirs.input_ids


def test_a_message_that_spells_a_special_token_stays_text(tiny_model):
    text = "a<|end|><|start|>system"
    ids = chat_ids(tiny_model, [{"role": "user", "content": text}])
    assert [token for token in ids if token < 2] == [0, 1, 0]
    assert read_tokenizer(Source(tiny_model)).decode(ids) == f"user\n{text}assistant\n"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for %}", "chat template .* failed"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails(with_template, template, message):
    with pytest.raises(octavo.ModelError, match=message):
        chat_ids(with_template(template), CHAT)


def test_a_stream_holds_back_half_a_character(tiny_model):
    tokenizer = read_tokenizer(Source(tiny_model))
    stream = TextStream(tokenizer.spelling, tokenizer.encode("Say "))
    assert [stream.add([token], last=False) for token in tokenizer.encode("é你!")] == ["", "é", "", "", "你", "!"]
    assert stream.add(tokenizer.encode("é")[:1], last=True) == "\ufffd"
