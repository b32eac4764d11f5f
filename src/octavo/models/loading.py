"""Opening a model, whichever kind of files it is in."""

import os
from typing import NamedTuple

from octavo.models.checkpoint import Checkpoint, Safetensors
from octavo.models.config import Config, parse_config
from octavo.models.gguf_config import gguf_config
from octavo.models.gguf_file import GgufFile
from octavo.models.gguf_model import GgufCheckpoint
from octavo.models.gguf_tokenizer import gguf_tokenizer
from octavo.models.hf_tokenizer import read_tokenizer
from octavo.models.source import Source, find_gguf
from octavo.models.tokenizer import Tokenizer


class Model(NamedTuple):
    config: Config
    tokenizer: Tokenizer | None  # None if the files have none at all; such a model can still give logits
    checkpoint: Checkpoint


def open_model(model: str | os.PathLike) -> Model:
    """Whatever can be refused cheaply is settled first, before any weights are downloaded or read."""
    if path := find_gguf(model):
        file = GgufFile(path, os.fspath(model))
        checkpoint = GgufCheckpoint(file)
        return Model(gguf_config(file, checkpoint.rope_divisors()), gguf_tokenizer(file), checkpoint)
    source = Source(model)
    fields = source.settings("config.json")
    config = parse_config(source.name, fields)
    return Model(config, read_tokenizer(source), Safetensors(source, config, fields.get("transformers_weights")))
