"""Opening a model, whichever kind of files it is in."""

import os
from typing import NamedTuple

from octavo.models.config import Config
from octavo.models.families import recognise
from octavo.models.families.family import Family
from octavo.models.loading.checkpoint import Checkpoint, Safetensors
from octavo.models.loading.gguf_checkpoint import GgufCheckpoint
from octavo.models.loading.gguf_config import gguf_config
from octavo.models.loading.gguf_file import GgufFile
from octavo.models.loading.gguf_tokenizer import gguf_tokenizer
from octavo.models.loading.hf_tokenizer import read_tokenizer
from octavo.models.loading.source import Source, find_gguf
from octavo.models.text.tokenizer import Tokenizer


class Model(NamedTuple):
    family: Family
    config: Config
    tokenizer: Tokenizer | None  # None if the files have none at all; such a model can still give logits
    checkpoint: Checkpoint


def open_model(model: str | os.PathLike) -> Model:
    """Whatever can be refused cheaply is settled first, before any weights are downloaded or read."""
    if path := find_gguf(model):
        file = GgufFile(path, os.fspath(model))
        checkpoint = GgufCheckpoint(file)
        family, config, _ = gguf_config(file, checkpoint.rope_divisors())
        return Model(family, config, gguf_tokenizer(file), checkpoint)
    source = Source(model)
    fields = source.settings("config.json")
    family, config, _ = recognise(source.name, fields)
    return Model(
        family, config, read_tokenizer(source), Safetensors(source, config, fields.get("transformers_weights"))
    )
