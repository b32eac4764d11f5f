"""Switching a model over, with trials that show it can be served."""

import inspect
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from octavo.arguments import whole_number
from octavo.cache.sparse import Sparse, checked_sparse
from octavo.compat.transformers.attention import attention_forward, make_mask
from octavo.compat.transformers.cache import Paging
from octavo.compat.transformers.decoders import replace_decoder
from octavo.compat.transformers.modules import Packer
from octavo.compat.transformers.stand_ins import StandIn, Swapper
from octavo.devices import CPU, host_device
from octavo.errors import ModelError
from octavo.formats import Format
from octavo.models.loading.packing import weights_format

_NAME = "octavo"
_LEAST_CAPACITY = 128  # a page for each of the two rows that `_try` runs


def _try(model: PreTrainedModel) -> None:
    """Run a padded prompt and one more token, so that a model which cannot be served fails now."""
    cache, padding = DynamicCache(config=model.config), torch.tensor([[0, 1, 1], [1, 1, 1]], device=model.device)
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # its old name
    with torch.no_grad():
        for start, stop in (0, 2), (2, 3):
            model(padding[:, start:stop], attention_mask=padding[:, :stop], use_cache=True, **{keyword: cache})


def _switch(
    model: PreTrainedModel, stored: Format | None, kv: Any, sparse: Sparse | None, capacity: int | None, undo: ExitStack
) -> None:
    paging = Paging(kv)
    undo.callback(model.set_attn_implementation, model.config._attn_implementation)
    model.set_attn_implementation(_NAME)
    undo.callback(model.register_forward_pre_hook(paging, with_kwargs=True).remove)
    try:
        _try(model)
    except Exception:
        if kv or sparse:
            raise
        paging.enabled = False  # some models compute with their keys after caching them
        _try(model)
    paging.sparse = sparse
    is_one_step = False
    if host_device() == CPU and all(parameter.is_cpu for parameter in model.parameters()):
        swapper = Swapper(model, undo)
        Packer(swapper, stored, undo).pack(model)
        is_one_step = replace_decoder(model, swapper, paging, capacity, undo)
    elif stored:
        raise ValueError("weights= needs the whole model to be on the CPU")
    if capacity and not is_one_step:
        raise ValueError("capacity= is for a decoder that runs as one step; this one's cache grows as it is needed")
    _try(model)


def patch(
    model: PreTrainedModel,
    *,
    weights: Any = None,
    kv: Any = None,
    sparse: Sparse | None = None,
    capacity: int | None = None,
) -> PreTrainedModel:
    """Make a decoder run on Octavo, and return it. The other arguments are those of `LLM`.

    A model that cannot be served raises `ModelError`, and is left as it was.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, not {type(model).__name__}")
    name, stored = type(model).__name__, weights_format(weights)
    sparse = None if sparse is None else replace(checked_sparse(sparse), max_queries=1)
    capacity = None if capacity is None else whole_number(capacity, "capacity", _LEAST_CAPACITY)
    if model.config._attn_implementation == _NAME:
        raise ModelError(f"this {name} has been patched already")
    if model.training:
        raise ModelError(f"this {name} is set up for training; call model.eval() first")
    if model.config.is_encoder_decoder or not model.is_backend_compatible():
        raise ModelError(f"{name} is not a decoder that uses transformers' attention interface")
    AttentionInterface.register(_NAME, attention_forward)
    AttentionMaskInterface.register(_NAME, make_mask)  # or else padding would be attended to
    with ExitStack() as undo, torch.inference_mode(False):
        try:
            _switch(model, stored, kv, sparse, capacity, undo)
        except Exception as error:
            raise ModelError(f"Octavo cannot serve this {name}: {error}") from error
        undo.pop_all()
    # Any one tensor of a mapped checkpoint would keep all of it in memory.
    if any(isinstance(parameter, StandIn) for parameter in model.parameters()):
        for parameter in model.parameters():
            if type(parameter) is torch.nn.Parameter and not parameter.is_inference():
                parameter.data = parameter.data.clone()
    return model
