"""Missing, damaged and unsupported models."""

import shutil

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.processes import output_of
from support.tiny_model import edit_json

import octavo


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def assert_refused(model, message):
    with pytest.raises(octavo.ModelError, match=message):
        octavo.LLM(model).chat([{"role": "user", "content": "Hi"}], 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ({"model_type": "gemma3_text", "rope_parameters": 7}, "rope_parameters must be an object"),
        ({"rope_scaling": ["x"]}, "rope_scaling must be an object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 5}, "attn_logit_softcapping"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window"),
        ({"num_local_experts": 4}, "num_local_experts"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"intermediate_size": 99}, r"gate_proj.*config.json implies \(99, 72\)"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1 << 29}, "num_hidden_layers"),
        ({"head_dim": 1 << 30}, "head_dim"),
    ],
)
def test_a_config_that_cannot_be_honoured(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_or_missing_file_is_named(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:-20])
    assert_refused(folder, file)
    (folder / file).unlink()
    assert_refused(folder, file)


def test_a_config_saved_on_windows(folder, tiny_model):
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert octavo.LLM(folder).generate("Hi", 4) == octavo.LLM(tiny_model).generate("Hi", 4)


@pytest.mark.parametrize(
    ("norm", "message"), [(np.ones(72, np.int8), "is I8"), (np.full(72, np.nan, np.float32), "not finite")]
)
def test_bad_weights(folder, norm, message):
    save_file(load_file(folder / "model.safetensors") | {"model.norm.weight": norm}, folder / "model.safetensors")
    assert_refused(folder, message)


def test_a_shard_must_be_in_the_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "../model.safetensors"}}')
    assert_refused(folder, "outside its folder")


def test_a_path_is_never_sent_to_the_hub(folder, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", pytest.fail)
    for missing in folder / "other", "./other", "~/no-such-model":
        assert_refused(missing, "there is no folder")
    assert_refused(folder / "config.json", "is a file")


def test_a_cached_model_loads_offline_and_others_are_named(tiny_model, tmp_path):
    repository, commit = tmp_path / "models--some--model", "a" * 40
    shutil.copytree(tiny_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    program = """
        import octavo
        print(octavo.LLM("some/model").generate("Hi", 3)[0].token_ids)
        try:
            octavo.LLM("other/model")
        except octavo.ModelError as error:
            print(error)
    """
    tokens, complaint = output_of(program, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1").splitlines()
    assert tokens == str(octavo.LLM(tiny_model).generate("Hi", 3)[0].token_ids)
    assert complaint.startswith("'other/model' is not a folder, and the hub did not give its config.json")


@pytest.mark.parametrize("file", ["generation_config.json", "chat_template.jinja", "tokenizer_config.json"])
def test_only_a_404_means_that_the_hub_has_no_such_file(folder, monkeypatch, file):
    class NotFound(huggingface_hub.errors.RemoteEntryNotFoundError):
        __init__ = Exception.__init__

    def download(repository, name, revision):
        if name == file:
            raise failure
        if not (folder / name).exists():
            raise NotFound
        return folder / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    failure = NotFound()
    assert octavo.LLM("some/model").generate("Hi", 1)
    failure = huggingface_hub.errors.LocalEntryNotFoundError("503")  # as the library reports it, and being offline
    assert_refused("some/model", f"did not give its {file}")


def test_a_link_that_leads_nowhere_is_not_an_absent_file(folder):
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").symlink_to("lost")
    assert_refused(folder, "cannot read generation_config.json")


def test_the_tokenizer_is_settled_before_the_weights_are_read(folder, tiny_model, monkeypatch):
    monkeypatch.chdir(folder.parent)
    llm = octavo.LLM("model")
    (folder / "tokenizer.json").write_text("{")
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "tokenizer.json")
    monkeypatch.chdir(tiny_model)
    assert llm.generate("Hi", 4) == octavo.LLM(tiny_model).generate("Hi", 4)


def test_a_model_without_any_tokenizer_still_gives_logits(folder):
    for name in "tokenizer.json", "tokenizer_config.json":
        (folder / name).unlink()
    assert octavo.LLM(folder).logits([5]).shape == (1, 258)
    assert_refused(folder, "has no tokenizer")
