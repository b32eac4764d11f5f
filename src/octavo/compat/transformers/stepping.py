"""A decoder's whole `forward` as Octavo's step, which is a graph's replay when each row has one new token."""

from typing import Any

import numpy as np
import torch
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from octavo.arrays import as_numpy
from octavo.compat.transformers.attention import Causal, without_backward
from octavo.compat.transformers.rows import BatchRows, RowsLayer, Shared, check_layers_agree

_EXTRA_OUTPUTS = "output_attentions", "output_hidden_states", "output_router_logits"


class Stepper:
    """It serves left-padded batches that want no extra output. For the rest it returns None, and the modules run."""

    def __init__(self, module: Any, shared: Shared) -> None:
        self._module, self._shared, self._config = module, shared, shared.runner.decoder.config

    def __call__(self, *arguments: Any, **asked: Any) -> Any:
        if len(arguments) > 1 or asked.pop("return_dict", self._module.config.return_dict) is False:
            return None
        ids = arguments[0] if arguments else asked.pop("input_ids", None)
        embedded = asked.pop("inputs_embeds", None)
        mask = asked.pop("attention_mask", None)
        positions = asked.pop("position_ids", None)
        cache = asked.pop("cache", None)
        use_cache = asked.pop("use_cache", None)
        extras = [asked.pop(name, getattr(self._module.config, name, None)) for name in _EXTRA_OUTPUTS]
        if any(extras) or any(each is not None for each in asked.values()) or (ids is None) == (embedded is None):
            return None
        if not self._takes(cache) or self._module.training:
            return None
        embedded = self._module.embed_tokens(ids) if embedded is None else embedded
        if embedded.ndim != 3 or not embedded.numel():
            return None
        batch, tokens, _ = embedded.shape
        earlier = cache.get_seq_length() if cache is not None else 0
        rows = cache.layers[0].rows if earlier else BatchRows(self._shared, batch, embedded.dtype)
        padding = _left_padding(mask, batch, earlier + tokens)
        if padding is None or not np.array_equal(np.minimum(padding, earlier), rows.padding):
            return None
        starts = np.maximum(padding - earlier, 0)
        if (places := self._positions(positions, starts, earlier, tokens)) is None:
            return None

        hidden = rows.extend(as_numpy(embedded, "inputs_embeds"), places, starts.tolist())
        if cache is None and (self._module.config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache()
        if cache is not None and not earlier:
            cache.layers = [RowsLayer(rows, number) for number in range(self._config.layers)]
        result = without_backward(torch.from_numpy(hidden).to(embedded.dtype))
        return (MoeModelOutputWithPast if self._config.experts else BaseModelOutputWithPast)(result, cache=cache)

    def _takes(self, cache: Any) -> bool:
        """Whether the step can use this cache: none, an empty one, or one that it has filled itself."""
        if cache is None:
            return True
        if type(cache) is not DynamicCache or cache.offloading:
            return False
        if not cache.get_seq_length():
            return True
        check_layers_agree(cache.layers, self._config.layers)
        return isinstance(cache.layers[0], RowsLayer) and cache.layers[0].rows.shared is self._shared

    def _positions(self, given: Any, starts: np.ndarray, earlier: int, tokens: int) -> np.ndarray | None:
        """The positions [batch, tokens]; or None if they jump, which is how transformers marks packed sequences."""
        places = np.arange(earlier, earlier + tokens)[None] if given is None else given.numpy()
        if places.shape not in ((1, tokens), (len(starts), tokens)):
            return None
        if tokens > 1 and ((np.diff(places) != 1) & (np.arange(tokens - 1) >= starts[:, None])).any():
            return None
        if self._config.ropes[0].kind == "dynamic" and places.max() >= self._config.context:
            return None
        return np.broadcast_to(places, (len(starts), tokens))


def _left_padding(mask: Any, batch: int, length: int) -> np.ndarray | None:
    """How many tokens at the start of each row are padding; or None if the mask hides any others."""
    if isinstance(mask, dict) and mask and all(isinstance(each, Causal) for each in mask.values()):
        made = next(iter(mask.values())).padding  # a model that also sees images makes its masks early
        mask = None if made is None else made[:: len(made) // batch, 0]
    if mask is None:
        return np.zeros(batch, np.int64)
    if not torch.is_tensor(mask) or mask.shape != (batch, length):
        return None
    kept = mask.bool().numpy()
    return length - kept.sum(1) if (kept[:, 1:] >= kept[:, :-1]).all() else None
