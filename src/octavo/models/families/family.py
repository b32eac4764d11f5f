"""What a family of models has to say about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from octavo.models.blocks import Block
from octavo.models.config import Config
from octavo.models.decoder import Decoder
from octavo.models.settings import Settings
from octavo.models.weights import Weights

Fields = dict[str, Any]  # of a config.json


@dataclass(frozen=True)
class Family:
    """One `model_type`."""

    configure: Callable[[Settings], Config]  # from the fields of its config.json
    block: Callable[[Weights, int], Block]  # builds the layer of this number
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' own, for fields that a file leaves out
    norm_offset: float = 0  # is added to the final norm's stored weight

    def decoder(self, weights: Weights) -> Decoder:
        blocks = [self.block(weights, layer) for layer in range(weights.config.layers)]
        return Decoder(weights.config, blocks, weights.norm("norm", offset=self.norm_offset))


@dataclass(frozen=True)
class GgufArchitecture:
    """One `general.architecture`: how llama.cpp's converter writes a family, beyond what it does for them all."""

    # Given the file's keys and the fields that have been made of the common ones, it returns `model_type` and the rest.
    fields: Callable[[Settings, Fields], Fields]
    tensor_names: Mapping[str, str] = field(default_factory=dict)  # from transformers' names, where they are unusual
    interleaved_rope: bool = False  # whether it reorders the queries' and keys' rows into RoPE's pairs
