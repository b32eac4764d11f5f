"""Empty tensors like the results of each op, which a compiled graph needs before the op has run."""

import sys
from typing import Any

from octavo.ops.layouts import LAYOUTS


def _empty(model: Any, shape: Any, dtype: str = "") -> Any:
    torch = sys.modules["torch"]
    tensor = torch.as_tensor(model)
    return torch.empty(shape, dtype=getattr(torch, dtype) if dtype else tensor.dtype, device=tensor.device)


def like_x(x: Any, **_: Any) -> list:
    return [_empty(x, x.shape)]


def of_layer(self: Any, x: Any, **_: Any) -> list:
    return [_empty(x, (*x.shape[:-1], self.outputs))]


def of_route(logits: Any, choices: int, **_: Any) -> list:
    shape = *logits.shape[:-1], choices
    return [(_empty(logits, shape, "int64"), _empty(logits, shape, "float32"))]


def of_merge(outputs: Any, **_: Any) -> list:
    return _attended(outputs[0], outputs[0].shape[-1], True)


def of_attention(q: Any, cache: Any, return_lse: bool = False, **_: Any) -> list:
    return _attended(q, cache.value_dim, return_lse)


def of_paged_attention(q: Any, v_pages: Any, layout: str = "NHD", return_lse: bool = False, **_: Any) -> list:
    return _attended(q, _heads_and_dim(v_pages, layout, 1)[1], return_lse)


def of_slots(k_pages: Any, v_pages: Any, slots: Any, layout: str = "NHD", **_: Any) -> list:
    keys, values = _heads_and_dim(k_pages, layout, 0), _heads_and_dim(v_pages, layout, 1)
    return [(_empty(k_pages, (len(slots), *keys)), _empty(v_pages, (len(slots), *values)))]


def _heads_and_dim(pages: Any, layout: str, side: int) -> tuple[int, int]:
    sizes = dict(zip(LAYOUTS[layout][side], pages.shape, strict=True))
    return sizes["H"], sizes["D"] * sizes.get("C", 1)


def _attended(q: Any, dim: int, return_lse: bool) -> list:
    return [_empty(q, (*q.shape[:-1], dim)), *([_empty(q, q.shape[:-1], "float32")] if return_lse else [])]
