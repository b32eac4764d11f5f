"""The two functions that transformers calls: one for the mask, once a step, and one for attention, in each layer."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import masking_utils

import octavo
from octavo.compat.transformers.cache import Written
from octavo.tracing import untraced

_UNSUPPORTED = "dropout", "position_bias", "output_attentions"


class Causal(NamedTuple):
    """A mask that needs no matrix, unless there is padding."""

    window: int | None
    padding: torch.Tensor | None  # [batch * queries, 1, keys], false for keys that are padding
    ndim: int = 4  # for a static cache, transformers makes the mask early and then asks for it again


def make_mask(**asked: Any) -> Causal | torch.Tensor:
    """Describe a plain causal mask, with any window and padding. Any other becomes a matrix, as for SDPA."""
    if isinstance(asked.get("attention_mask"), Causal):
        return asked["attention_mask"]
    queries = asked["q_length"]
    first = asked["kv_offset"]
    stop = first + asked["kv_length"]
    window, config = asked.get("local_size"), asked.get("config")
    if window is None:
        is_plain = asked["mask_function"] is masking_utils.causal_mask_function
    else:  # which may be the size of a chunk instead
        is_plain = window == getattr(config, "sliding_window", None) != getattr(config, "attention_chunk_size", None)
    # A static cache has room after its last key.
    if not (is_plain and asked.get("allow_is_causal_skip") and asked["q_offset"] + queries == stop):
        return masking_utils.sdpa_mask(**asked | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    padding = masking_utils.prepare_padding_mask(asked.get("attention_mask"), stop - first, first)
    if padding is None or padding[:, first:stop].all():
        return Causal(window, None)
    return Causal(window, padding[:, None, None, first:stop].expand(-1, queries, -1, -1).flatten(0, 1))


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, out: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        return out.view_as(out)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> None:
        raise octavo.OctavoError("a patched model has no backward pass")


_NEEDS_GRADIENT = torch.empty(0, requires_grad=True)  # an input that makes autograd record the function


def without_backward(out: torch.Tensor) -> torch.Tensor:
    """Make a backward pass through this result raise. Otherwise it would stop here, and leave wrong gradients."""
    return _NoBackward.apply(out, _NEEDS_GRADIENT) if torch.is_grad_enabled() else out


def _sparse_for(module: Any, sparse: octavo.Sparse | None) -> octavo.Sparse | None:
    """Adapt `sparse` to one module, which has a one-layer cache of its own and cannot tell where a prompt ends."""
    if sparse is None or getattr(module, "layer_idx", sparse.dense_layers) < sparse.dense_layers:
        return None
    if sparse.layer_step > 1 or sparse.needs_importance:
        raise ValueError(
            "sparse's layer_step, shortlist and dynamic anchors need a model and a call that run as one step"
        )
    return replace(sparse, dense_layers=0) if sparse.dense_layers else sparse


@untraced
def attention_forward(
    module: Any, query: torch.Tensor, key: Any, value: Any, attention_mask: Any, **asked: Any
) -> tuple:
    """`query` is [batch, heads, tokens, dim], and so are the keys and values unless they are `Written`."""
    for name in _UNSUPPORTED:
        if torch.is_tensor(asked.get(name)) or asked.get(name):
            raise ValueError(f"a patched model's attention does not support {name}")
    batch, _, tokens, _ = query.shape
    q = query.transpose(1, 2).flatten(0, 1)
    options: dict[str, Any] = {
        "scale": asked.get("scaling"),
        "softcap": asked.get("softcap"),
        "sinks": asked.get("s_aux"),
    }
    if isinstance(attention_mask, Causal):
        options |= {"window": attention_mask.window, "mask": attention_mask.padding}
    elif attention_mask is None:
        causal = getattr(module, "is_causal", True) if asked.get("is_causal") is None else asked["is_causal"]
        options |= {"causal": causal, "window": asked.get("sliding_window")}
    else:
        options |= {"causal": False, "mask": attention_mask.expand(batch, -1, tokens, -1).transpose(1, 2).flatten(0, 1)}
    if isinstance(key, Written):
        out = octavo.attention(q, key.cache, 0, key.step, sparse=_sparse_for(module, key.sparse), **options)
    else:
        out = octavo.paged_attention(q, key, value, None, [key.shape[2]] * batch, "HND", **options)
    return without_backward(out.unflatten(0, (batch, tokens))), None
