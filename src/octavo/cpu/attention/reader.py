"""The interface between the attention loop and one layout of pages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from octavo.cpu.gemm.microkernel import cell
from octavo.cpu.simd import View, native


@dataclass(frozen=True)
class Reader:
    """The kernel functions that do a block's two GEMMs on one layout of pages, in the order that the loop calls them.

    Each takes the `AttentionJob` and the `Scratch` first, and then the arguments in its comment. A reader may keep what
    it likes at `scratch.reader`, and its module's `reader_bytes` says how much that is.
    """

    # (): prepare for a KV split.
    begin: Callable[..., None]
    # (start): prepare for the block from this key on. It is called once for each band.
    open_block: Callable[..., None]
    # (formats, band, queries, scores): QK. Set `scores` to `queries @ keys` for the band's current head.
    multiply_keys: Callable[..., None]
    # (formats, start): return the bytes that the softmax and PV should prefetch, as one row.
    upcoming: Callable[..., Any]
    # (formats, band, weights, accumulators, upcoming): PV. Add `weights @ values` to `accumulators`.
    multiply_values: Callable[..., None]


@native
def without_hidden_tokens(values: View, weights: View, tokens: int, width: int, spare: View) -> View:
    """Copy a panel of values to `spare`, with zeros for the tokens to which one row gives no weight.

    Zero times a NaN or an infinity is NaN, so such a value would otherwise reach a row that cannot see it.
    """
    copy = spare.cast(values.format).with_stride(values.stride)
    for token in range(tokens):
        for column in range(width):
            cell(copy, token, column)[0] = cell(values, token, column)[0] if weights[token] != 0 else 0.0
    return copy
