"""PyTorch's scaled dot-product attention and linear layers, on dense tensors."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

from octavo.bench.cases import AttentionCase, MlpCase
from octavo.formats import BF16, Quantised, QuantisedKV
from peers import Variant, tensors, within_window


def attention(case: AttentionCase) -> Iterator[Variant]:
    if case.alibi or isinstance(case.stored, QuantisedKV):
        return
    prefill = case.lengths == (case.queries,) and not (case.window or case.masked)
    group = case.heads // case.kv_heads

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if prefill:
            out = functional.scaled_dot_product_attention(q[None], k, v, is_causal=True, enable_gqa=True)
        else:  # taking a KV head's group as a run of queries is several times faster than enable_gqa
            out = functional.scaled_dot_product_attention(q.view(1, case.kv_heads, -1, case.dim), k, v, bias)
        return out.reshape(case.heads, case.queries, -1).transpose(0, 1)

    def layer(operands: list[tuple]) -> list[torch.Tensor]:
        return [attend(*sequence) for sequence in operands]

    def copy_of(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None) -> tuple:
        return q, k[None].clone(), v[None].clone(), bias

    sequences = [
        (q, k, v, None if bias is None or prefill else bias.repeat(group, 1).to(q.dtype))
        for q, k, v, bias in within_window(case)
    ]
    copies = [[copy_of(*sequence) for sequence in sequences] for _ in range(case.work.copies)]
    yield Variant("sdpa", [partial(layer, copy) for copy in copies], lambda: torch.cat(layer(copies[0])))


def mlp(case: MlpCase) -> Iterator[Variant]:
    if isinstance(case.stored, Quantised):
        return
    x, *weights = tensors(case)

    def variant(name: str, pack: Callable, linear: Callable) -> Variant:
        def call(gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
            return linear(functional.silu(linear(x, gate)) * linear(x, up), down)

        calls = [partial(call, *map(pack, weights)) for _ in range(case.work.copies)]
        return Variant(name, calls, calls[0])

    yield variant("linear", torch.clone, functional.linear)
    onednn = torch.ops.mkldnn
    if case.stored is BF16 and onednn._is_mkldnn_bf16_supported():
        yield variant(
            "prepacked",
            lambda weight: onednn._reorder_linear_weight(weight, case.tokens),
            lambda rows, weight: onednn._linear_pointwise(rows, weight, None, "none", [], ""),
        )
