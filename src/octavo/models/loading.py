"""Opening a model, whichever kind of files it is in."""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from octavo.models.checkpoint import Checkpoint, Safetensors
from octavo.models.config import Config, read_config
from octavo.models.gguf_file import GgufFile
from octavo.models.gguf_model import GgufCheckpoint
from octavo.models.gguf_tokenizer import gguf_tokenizer
from octavo.models.source import Source, find_gguf
from octavo.models.tokenizer import Tokenizer, read_tokenizer


class Model(NamedTuple):
    config: Config
    checkpoint: Checkpoint
    load_tokenizer: Callable[[], Tokenizer]  # only text needs it


def open_model(model: str | os.PathLike) -> Model:
    if path := find_gguf(model):
        checkpoint = GgufCheckpoint(file := GgufFile(path, os.fspath(model)))
        return Model(checkpoint.config(), checkpoint, partial(gguf_tokenizer, file))
    source = Source(model)
    return Model(read_config(source), Safetensors(source), partial(read_tokenizer, source))
