"""Switching a model over, after a trial that shows it can be served."""

import inspect
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from octavo.compat.transformers.attention import attend, make_mask
from octavo.compat.transformers.cache import PagedLayer
from octavo.errors import ModelError

_NAME = "octavo"


@dataclass
class _Paging:
    """A hook that puts pages under each empty `DynamicCache` that the model is given. Other caches keep tensors."""

    dtype: Any
    enabled: bool = True

    def __call__(self, model: Any, arguments: tuple, keywords: dict) -> None:
        for cache in *arguments, *keywords.values():
            if self.enabled and type(cache) is DynamicCache and not cache.offloading and not cache.get_seq_length():
                plain = DynamicLayer, DynamicSlidingWindowLayer
                cache.layers = [self.layer() if type(layer) in plain else layer for layer in cache.layers]
                cache.layer_class_to_replicate = cache.layer_class_to_replicate and self.layer

    def layer(self) -> PagedLayer:
        return PagedLayer(self.dtype)


def _try(model: PreTrainedModel) -> None:
    """A padded prompt, and one more token."""
    cache, padding = DynamicCache(config=model.config), torch.tensor([[0, 1, 1], [1, 1, 1]], device=model.device)
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # its old name
    with torch.no_grad():
        for start, stop in (0, 2), (2, 3):
            model(padding[:, start:stop], attention_mask=padding[:, :stop], use_cache=True, **{keyword: cache})


def patch(model: PreTrainedModel, *, kv: Any = None) -> PreTrainedModel:
    """Make a decoder use Octavo's attention and cache, and return it. `kv` is a KVCache's dtype.

    A model that cannot be served raises `ModelError`, and is left as it was.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, not {type(model).__name__}")
    name, paging = type(model).__name__, _Paging(kv)
    if model.config._attn_implementation == _NAME:
        raise ModelError(f"this {name} has been patched already")
    if model.training:
        raise ModelError(f"this {name} is set up for training; call model.eval() first")
    if model.config.is_encoder_decoder or not model.is_backend_compatible():
        raise ModelError(f"{name} is not a decoder that uses transformers' attention interface")
    AttentionInterface.register(_NAME, attend)
    AttentionMaskInterface.register(_NAME, make_mask)  # or else padding would be attended to
    with ExitStack() as undo:
        undo.callback(model.set_attn_implementation, model.config._attn_implementation)
        model.set_attn_implementation(_NAME)
        undo.callback(model.register_forward_pre_hook(paging, with_kwargs=True).remove)
        # Some models compute with their keys after caching them, and so have to keep transformers' own cache.
        for paging.enabled in (True,) if kv else (True, False):
            try:
                _try(model)
            except Exception as error:
                failure = error
            else:
                undo.pop_all()
                return model
        raise ModelError(f"Octavo cannot serve this {name}: {failure}") from failure
