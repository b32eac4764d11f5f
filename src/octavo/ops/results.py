"""Empty tensors with the shapes and dtypes of each op's results, which torch.compile needs before the op has run.

Each function takes its op's arguments by name. The first entry of its list is what the op's `out` stands for.
"""

import sys
from typing import Any

from octavo.ops.layouts import LAYOUTS


def _empty(template: Any, shape: Any, dtype: str = "") -> Any:
    """A tensor on the template's device, with the template's dtype unless another is named."""
    torch = sys.modules["torch"]
    tensor = torch.as_tensor(template)
    return torch.empty(shape, dtype=getattr(torch, dtype) if dtype else tensor.dtype, device=tensor.device)


def like_x(x: Any, **_: Any) -> list:
    return [_empty(x, x.shape)]


def of_layer(self: Any, x: Any, **_: Any) -> list:
    return [_empty(x, (*x.shape[:-1], self.outputs))]


def of_route(logits: Any, choices: int, **_: Any) -> list:
    shape = *logits.shape[:-1], choices
    return [(_empty(logits, shape, "int64"), _empty(logits, shape, "float32"))]


def of_merge(outputs: Any, **_: Any) -> list:
    return _output_and_lse(outputs[0], outputs[0].shape[-1], return_lse=True)


def of_attention(q: Any, cache: Any, return_lse: bool = False, **_: Any) -> list:
    return _output_and_lse(q, cache.value_dim, return_lse)


def of_paged_attention(q: Any, v_pages: Any, layout: str = "NHD", return_lse: bool = False, **_: Any) -> list:
    _key_axes, value_axes = LAYOUTS[layout]
    _heads, value_dim = _heads_and_dim(v_pages, value_axes)
    return _output_and_lse(q, value_dim, return_lse)


def of_slots(k_pages: Any, v_pages: Any, slots: Any, layout: str = "NHD", **_: Any) -> list:
    key_axes, value_axes = LAYOUTS[layout]
    keys = _empty(k_pages, (len(slots), *_heads_and_dim(k_pages, key_axes)))
    values = _empty(v_pages, (len(slots), *_heads_and_dim(v_pages, value_axes)))
    return [(keys, values)]


def _heads_and_dim(pages: Any, axes: str) -> tuple[int, int]:
    sizes = dict(zip(axes, pages.shape, strict=True))
    return sizes["H"], sizes["D"] * sizes.get("C", 1)


def _output_and_lse(q: Any, dim: int, return_lse: bool) -> list:
    tensors = [_empty(q, (*q.shape[:-1], dim))]
    if return_lse:
        tensors.append(_empty(q, q.shape[:-1], "float32"))
    return tensors
