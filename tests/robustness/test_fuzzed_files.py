"""Files that are well formed but say absurd things are refused by name. Damaged bytes are tested with each reader."""

import json
import shutil
import struct
import zlib

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support.fuzzing import fuzzed
from support.tiny_gguf import save_gguf
from support.tiny_model import FAMILIES, save_tiny_model

import octavo
from octavo.cache import saved

REFUSALS = octavo.ModelError, octavo.BadCacheFile, octavo.CacheFull, MemoryError
VALUES = [None, True, -1, 0, 1, 7, 0.5, 1e300, 1 << 29, 1 << 70, "", "x", [], [[1], 2], ["x"], {}, {"x": {}}]
_MOST_CORRUPTIONS = 2


def corrupted(spoil, tree):
    """A copy of a JSON tree in which one value, at any depth, is replaced or left out."""
    if not tree or not isinstance(tree, dict | list) or spoil.random.random() < 0.15:
        return spoil.pick(*VALUES)
    tree, key = tree.copy(), spoil.pick(*(tree if isinstance(tree, dict) else range(len(tree))))
    tree[key] = corrupted(spoil, tree[key])
    if spoil.random.random() < 0.1:
        del tree[key]
    return tree


def run(model):
    llm = octavo.LLM(model, capacity=128)
    llm.logits([0])
    try:
        llm.chat([{"role": "user", "content": "Hi"}], 2)
    except ValueError as error:  # the model is sound, but does not suit the prompt
        if "prompt" not in str(error) and "token id" not in str(error):
            raise


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    yarn = {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 600}}
    kinds = [FAMILIES["gemma3_text"], FAMILIES["qwen3_moe"], FAMILIES["granitemoe"], FAMILIES["qwen2"] | yarn]
    return [save_tiny_model(tmp_path_factory.mktemp("model"), original_format=False, **kind) for kind in kinds]


@fuzzed(200, REFUSALS)
def test_a_checkpoint(spoil, folders, tmp_path):
    folder = shutil.copytree(spoil.pick(*folders), tmp_path / "model", dirs_exist_ok=True)
    for _ in range(spoil.size(_MOST_CORRUPTIONS)):
        name = spoil.pick(*["config"] * 5, "generation_config", "tokenizer_config", "tokenizer", "")
        if name:
            path = folder / f"{name}.json"
            path.write_text(json.dumps(corrupted(spoil, json.loads(path.read_text()))))
        else:
            whole = (path := folder / "model.safetensors").read_bytes()
            size = 8 + struct.unpack_from("<Q", whole)[0]
            header = json.dumps(corrupted(spoil, json.loads(whole[8:size]))).encode()
            path.write_bytes(struct.pack("<Q", len(header)) + header + whole[size:])
    run(folder)


@fuzzed(60, REFUSALS)
def test_a_gguf_files_settings(spoil, folders, tmp_path):
    def change(writer):
        del writer.kv_data[0][key := spoil.pick(*writer.kv_data[0])]
        adders = [(writer.add_uint64, 1 << 63), (writer.add_int32, spoil.pick(-1, 0, 1, 1 << 29))]
        adders += [
            (writer.add_string, "x"),
            (writer.add_array, spoil.pick([1, 2], ["x"])),
            (writer.add_float32, np.nan),
        ]
        add, value = spoil.pick(*adders)
        add(key, value)

    run(save_gguf(shutil.copytree(folders[spoil.pick(0, 2)], tmp_path / "model", dirs_exist_ok=True), change=change))


@pytest.fixture(scope="module")
def state(tiny_model, tmp_path_factory):
    llm, path = octavo.LLM(tiny_model, kv="int8", capacity=256), tmp_path_factory.mktemp("state") / "state"
    llm.prefill("A prompt of over one page. " * 3).save(path)
    with safe_open(path, "numpy") as file:
        return llm, file.metadata(), load_file(path)


@fuzzed(200, REFUSALS)
def test_a_saved_prompt_whose_checksums_hold(spoil, state, tmp_path):
    llm, metadata, tensors = state[0], state[1].copy(), state[2].copy()
    del tensors["checksums"]
    name = spoil.pick(*tensors)
    match spoil.size(5):
        case 1:
            metadata[spoil.pick("length", *metadata)] = str(spoil.pick(*VALUES, "9" * 5000, "²", "٨١", 81, 128))
        case 2:
            tensors[name] = spoil.pick(tensors[name][1:], tensors[name].astype("f8"), tensors[name].ravel())
        case 3:
            del tensors[name]
        case 4:
            tensors[name] = np.frombuffer(spoil.random.randbytes(tensors[name].nbytes), tensors[name].dtype)
            tensors[name] = tensors[name].reshape(state[2][name].shape)
    sums = saved._checksums(metadata, {name: zlib.crc32(array.tobytes()) for name, array in tensors.items()})
    save_file(tensors | {"checksums": sums}, tmp_path / "state", metadata)
    llm.generate("Hi", 2, prefix=llm.load(tmp_path / "state"))
