"""Building Octavo's decoder on the layers that already serve a model's modules, and putting it in place."""

from contextlib import ExitStack
from typing import Any

import numpy as np
from transformers import DynamicCache

import octavo
from octavo.compat.transformers.cache import PagedLayer, Paging
from octavo.compat.transformers.modules import layer_of
from octavo.compat.transformers.rows import RowsLayer, Shared, check_layers_agree
from octavo.compat.transformers.stand_ins import Swapper
from octavo.compat.transformers.stepping import Stepper
from octavo.compat.transformers.watch import Replacement, is_as_configured
from octavo.errors import ModelError
from octavo.models.config import Config, Experts
from octavo.models.families import recognise
from octavo.models.weights import Weights


class _NotServed(Exception):
    """A part of the decoder is not one that Octavo's layers have taken over."""


class _ServedWeights(Weights):
    """The layers that already serve a model's modules, so that the step and the modules share one copy."""

    def __init__(self, config: Config, decoder: Any) -> None:
        super().__init__(config)
        self._decoder = decoder
        self.copied: list[Any] = []  # the small parameters that Octavo now has copies of

    def _norm_weight(self, name: str, size: int, offset: float) -> np.ndarray:
        weight = self._decoder.get_submodule(name).weight
        self.copied.append(weight)
        return weight.detach().float().numpy() + np.float32(offset)

    def _linears(self, outputs: dict[str, int], inputs: int, has_bias: bool) -> list[octavo.Linear]:
        layers = [self._served(self._decoder.get_submodule(name)) for name in outputs]
        if [layer.outputs for layer in layers] != list(outputs.values()):
            raise _NotServed
        return layers

    def _mlp(self, name: str) -> octavo.MLP:
        return self._served(self._decoder.get_submodule(name))

    def _router_and_experts(self, layer: int, experts: Experts) -> tuple[octavo.Linear, octavo.MoE]:
        block = self._decoder.layers[layer]
        mixture = block.mlp if hasattr(block, "mlp") else block.block_sparse_moe
        router = mixture.gate if hasattr(mixture, "gate") else mixture.router
        self.copied.append(router.weight)
        return octavo.Linear(router.weight), self._served(mixture.experts)

    @staticmethod
    def _served(module: Any) -> Any:
        if not (layer := layer_of(module)):
            raise _NotServed
        return layer


class _DecoderReplacement(Replacement):
    """When a call falls back to the modules, a cache that the step has filled is copied into one for each layer."""

    paging: Paging

    def stock(self, *arguments: Any, **keywords: Any) -> Any:
        for cache in *arguments, *keywords.values():
            if type(cache) is DynamicCache and cache.layers and isinstance(cache.layers[0], RowsLayer):
                check_layers_agree(cache.layers, len(cache.layers))
                layers = [PagedLayer(self.paging) for _ in cache.layers]
                for new, old in zip(layers, cache.layers if cache.get_seq_length() else (), strict=False):
                    new.update(old.keys.read(), old.values.read())
                cache.layers = layers
        return super().stock(*arguments, **keywords)


def replace_decoder(model: Any, swapper: Swapper, paging: Paging, capacity: int | None, undo: ExitStack) -> bool:
    """Make the whole decoder run as one step, if its family is known and nobody has changed it. Say whether it does."""
    module = model.get_decoder()
    try:
        family, config, fields_read = recognise("", module.config.to_dict())
    except ModelError:
        return False
    has_only_our_forwards = all(layer_of(part) for part in module.modules() if "forward" in vars(part))
    if not (has_only_our_forwards and hasattr(module, "layers") and is_as_configured(module)):
        return False
    weights = _ServedWeights(config, module)
    try:
        decoder = family.decoder(weights)
    except _NotServed:
        return False
    for parameter in weights.copied:
        swapper.freeze(parameter)
    # Some families' embedding modules apply the scale themselves.
    input_scale = 1 if hasattr(module.embed_tokens, "embed_scale") else config.embedding_scale
    shared = Shared(decoder, input_scale, paging.dtype or model.dtype, paging.sparse, capacity)
    _DecoderReplacement(module, Stepper(module, shared), undo, fields_read).paging = paging
    return True
