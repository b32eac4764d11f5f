"""The families of models that Octavo runs, one to a file. docs/adding-a-family.md adds one."""

from typing import NamedTuple

from octavo.errors import ModelError
from octavo.models.config import Config
from octavo.models.families import gemma, granite, llama, qwen
from octavo.models.families.family import Family, Fields, GgufArchitecture
from octavo.models.settings import Settings, supported

_FILES = llama, qwen, gemma, granite
FAMILIES: dict[str, Family] = {name: each for file in _FILES for name, each in file.FAMILIES.items()}
GGUF_ARCHITECTURES: dict[str, GgufArchitecture] = {
    name: each for file in _FILES for name, each in file.GGUF_ARCHITECTURES.items()
}

# The `model_type` of the `text_config` in each model that sees images too.
_TEXT_HALVES = {"gemma3": "gemma3_text"}
# transformers applies these to a model of any family. A field that is neither here nor read by its family has no effect
# in transformers either, which tests/models/test_config.py checks against its source.
_REFUSED = {
    "quantization_config": "Octavo reads quantised weights only from GGUF files",
    "use_bidirectional_attention": "Octavo's decoder is causal",
    "per_layer_config": "Octavo needs every layer to have the same sizes",
    "attention_chunk_size": "Octavo's decoder has no chunked attention",
    "kv_sharing_modes": "Octavo's layers do not share keys and values",
}


class Recognised(NamedTuple):
    family: Family
    config: Config
    fields_read: frozenset[str]  # the names of the fields that the config depends on


def _recognise(given: Fields) -> Recognised:
    if text_type := _TEXT_HALVES.get(str(given.get("model_type"))):
        outer = {name: given[name] for name in _REFUSED if given.get(name)}
        given = {**(given.get("text_config") or {}), **outer, "model_type": text_type}
    family = FAMILIES[supported("model_type", given.get("model_type"), FAMILIES)]
    if "num_experts" in given:  # transformers takes either name
        given = {"num_local_experts": given["num_experts"], **given}
    fields = Settings({**family.defaults, **given})  # null turns off a default
    for name, reason in _REFUSED.items():
        if fields.get(name):
            raise ValueError(f"it has {name}, but {reason}")
    fields.expect("is_causal", True)
    config = family.configure(fields)
    if not config.experts:
        fields.expect("num_local_experts", 0)
    return Recognised(family, config, frozenset(fields.names_read))


def recognise(name: str, fields: Fields) -> Recognised:
    """Find a model's family from the fields of its config.json, or raise `ModelError`. `name` is for that message."""
    try:
        return _recognise(fields)
    except (TypeError, ValueError) as error:
        raise ModelError(f"cannot run {name}: {error}") from None
