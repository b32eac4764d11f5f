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
from octavo.models.config import Config, parse_config
from octavo.models.decoder import Decoder, Layer


def _decoder(module: Any, config: Config, swapper: Swapper) -> Decoder | None:
    """On the layers that serve the module's parts, if they all are served."""
    frozen, layers = [], []

    def gains(norm: Any) -> np.ndarray:
        frozen.append(norm.weight)
        return norm.weight.detach().float().numpy() + np.float32(config.architecture.is_gemma)

    for number, block in enumerate(module.layers[: config.layers]):
        q, k, v, output = (layer_of(getattr(block.self_attn, f"{part}_proj")) for part in "qkvo")
        mixer, router = block.mlp if hasattr(block, "mlp") else block.block_sparse_moe, None
        if number in config.expert_layers:
            frozen.append((mixer.gate if hasattr(mixer, "gate") else mixer.router).weight)
            mixer, router = mixer.experts, octavo.Linear(frozen[-1])
        if not all([q, k, v, output, layer_of(mixer)]):
            return None
        if [each.outputs / config.head_dim for each in (q, k, v)] != [config.heads, *[config.kv_heads] * 2]:
            return None
        norms: dict[str, Any] = {
            role: gains(block.get_submodule(name)) for role, name in config.architecture.norms.items()
        }
        layers.append(Layer(config, number, [q, k, v], output, layer_of(mixer), router, **norms))
    decoder = Decoder(config, layers, gains(module.norm))
    for parameter in frozen:
        swapper.freeze(parameter)
    return decoder


class _DecoderReplacement(Replacement):
    """The modules need a cache for each layer, so one that the step has filled is copied for them."""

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
    """If it is of an architecture that Octavo's decoder runs, and nobody has changed it. It returns whether it did."""
    module = model.get_decoder()
    try:
        config = parse_config("", module.config.to_dict())
    except ModelError:
        return False
    is_served = all(layer_of(part) for part in module.modules() if "forward" in vars(part))
    if not (is_served and hasattr(module, "layers") and is_as_configured(module)):
        return False
    if not (decoder := _decoder(module, config, swapper)):
        return False
    shared = Shared(decoder, paging.dtype or model.dtype, paging.sparse, capacity)
    _DecoderReplacement(module, Stepper(module, shared), undo, config.fields_read).paging = paging
    return True
