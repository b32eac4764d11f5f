"""Torch's routes to attention on a GPU. They read dense tensors, so none of them pays for a page table."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

# A route takes one layer's packed keys and values [tokens, heads, dim], and returns a call that attends to them.
Route = Callable[[torch.Tensor, torch.Tensor], Callable[[], torch.Tensor]]


def _dense(attend: Callable, q: torch.Tensor, lengths: list[int], folded: int = 0) -> Route:
    """Return a route that pads the sequences to a dense batch.

    If `folded` is the number of KV heads, each group's query heads are passed as that many queries of one head.
    """

    def route(*packed: torch.Tensor) -> Callable[[], torch.Tensor]:
        k, v = (pad_sequence(x.split(lengths), batch_first=True).transpose(1, 2).contiguous() for x in packed)
        if folded:
            return partial(attend, q.unflatten(1, (folded, -1)), k, v)
        return lambda: attend(q.unflatten(0, (len(lengths), -1)).transpose(1, 2), k, v, enable_gqa=True).transpose(1, 2)

    return route


def _sdpa(backend: SDPBackend, q: torch.Tensor, lengths: list[int], kv_heads: int) -> Iterator[Route]:
    """Yield the routes through one SDPA back end, which needs sequences of equal length."""

    def attend(*operands: torch.Tensor, **options: bool) -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*operands, is_causal=len(q) > len(lengths), **options)

    if len(set(lengths)) == 1:
        yield _dense(attend, q, lengths)
        if len(q) == len(lengths):
            yield _dense(attend, q, lengths, kv_heads)


def flash(q: torch.Tensor, lengths: list[int], kv_heads: int) -> Iterator[Route]:
    yield from _sdpa(SDPBackend.FLASH_ATTENTION, q, lengths, kv_heads)
    if len(set(lengths)) > 1:
        group = q.shape[1] // kv_heads
        rows = q.unflatten(1, (kv_heads, group)).transpose(1, 2).flatten(0, 1)
        query_ends, key_ends = (
            torch.tensor([0, *sizes], device="cuda").cumsum(0).int() for sizes in ([group] * len(q), lengths)
        )
        attend = partial(varlen_attn, cu_seq_q=query_ends, cu_seq_k=key_ends, max_q=group, max_k=max(lengths))
        yield lambda k, v: lambda: attend(rows, k, v).unflatten(0, (-1, group)).transpose(1, 2)


def cudnn(q: torch.Tensor, lengths: list[int], kv_heads: int) -> Iterator[Route]:
    return _sdpa(SDPBackend.CUDNN_ATTENTION, q, lengths, kv_heads)


def flex(q: torch.Tensor, lengths: list[int], kv_heads: int) -> Iterator[Route]:
    torch.compiler.reset()
    stops = torch.tensor(lengths, device="cuda")
    count = len(q) // len(lengths)  # of each sequence's queries
    mask = None
    if count > 1:
        mask = create_block_mask(lambda b, h, query, key: key <= query, None, None, count, count)
    elif len(set(lengths)) > 1:
        mask = create_block_mask(lambda b, h, query, key: key < stops[b], len(lengths), None, 1, max(lengths))
    yield _dense(partial(torch.compile(flex_attention, dynamic=False), block_mask=mask), q, lengths)
