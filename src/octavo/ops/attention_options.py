"""Attention's options, and the checks that every form of attention shares.

An op gathers its options in one `AttentionOptions`. `checked_call` turns that into a `Scoring`, which reaches the
launch builder of either device unchanged. docs/attention.md defines the options.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from octavo.arguments import finite_number, whole_number
from octavo.arrays import MASK_DTYPES, REAL_DTYPES, Array, as_operand, check_broadcast, check_shape, empty, like, output
from octavo.backends.interface import AttentionCall, BatchLike, OperandT, PagesLike
from octavo.devices import Operand
from octavo.formats import F32
from octavo.scoring import UNBOUNDED, Scoring

_MAX_QUERY_OFFSET = 1 << 31

Window = int | tuple[int, int] | None


class AttentionOptions(NamedTuple):
    """The options that shape the scores, as the caller gave them and in the order of the public signatures."""

    scale: float | None = None
    causal: bool = True
    window: Window = None
    softcap: float | None = None
    alibi_slopes: Array | None = None
    sinks: Array | None = None
    mask: Array | None = None
    query_offset: int = 0


def checked_call(
    q: Array,
    queries: OperandT,
    pages: PagesLike,
    batch: BatchLike,
    options: AttentionOptions,
    out: Array | None,
    return_lse: bool,
    read_only: Sequence[Operand] = (),
) -> tuple[AttentionCall[OperandT], Any]:
    """Check the heads, the options and `out`, and allocate the results that the caller did not supply.

    `queries` is `q` as an operand, with its token axes already checked. The output may not overlap `read_only`.
    Returns the call for the backend, and what the op should return: the output, or the output and the LSE.
    """
    rows, heads = queries.shape[:-1], queries.shape[-2]
    if queries.shape[-1] != pages.key_dim or not heads or heads % pages.heads:
        raise ValueError(
            f"q has shape {queries.shape}, but must have a multiple of {pages.heads} heads "
            f"and a head_dim of {pages.key_dim}"
        )
    shared_inputs: Sequence[Operand | None] = read_only
    if _are_defaults(options):
        scoring = _default_scoring(pages.key_dim)
    else:
        scoring = _checked_scoring(options, queries, batch.most_sequences)
        shared_inputs = (scoring.mask, scoring.slopes, scoring.sinks, *read_only)
    result, returned = output(out, q, (*rows, pages.value_dim), queries, (queries,), shared_inputs)
    lse = None
    if return_lse:
        lse = empty(rows, F32.dtype, queries.device)
        returned = returned, like(q, lse)
    return AttentionCall(queries, result, lse, scoring, out is None), returned


def window_within_layer(layer_window: int | None, window: Window, query_offset: int) -> Window:
    """The call's window, for a layer that keeps only its last `layer_window` tokens. It defaults to the layer's."""
    if layer_window is None:
        return window
    if window is None:
        window = layer_window
    left, _ = _window_sides(window, causal=True)
    if left - whole_number(query_offset, "query_offset", -_MAX_QUERY_OFFSET) >= layer_window:
        raise ValueError(f"window and query_offset reach back beyond the layer's window of {layer_window:,} tokens")
    return window


def _are_defaults(options: AttentionOptions) -> bool:
    """Whether the call can skip checking its options. `==` would not do, as some of them may be arrays."""
    return (
        options.scale is None
        and options.window is None
        and options.softcap is None
        and options.alibi_slopes is None
        and options.sinks is None
        and options.mask is None
        and options.causal
        and not options.query_offset
    )


@lru_cache(maxsize=64)
def _default_scoring(head_dim: int) -> Scoring:
    return Scoring(scale=head_dim**-0.5)


def _checked_scoring(options: AttentionOptions, queries: Operand, sequences: int) -> Scoring:
    heads, head_dim = queries.shape[-2:]
    device = queries.device
    slopes = sinks = mask = None
    if options.alibi_slopes is not None:
        slopes = _checked_per_head(options.alibi_slopes, "alibi_slopes", device, (sequences, heads))
    if options.mask is not None:
        mask = _checked_mask(options.mask, device, queries.shape[:-1])
    if options.sinks is not None:
        sinks = _checked_per_head(options.sinks, "sinks", device, (heads,))
    scale = head_dim**-0.5 if options.scale is None else finite_number(options.scale, "scale")
    softcap = 0.0 if options.softcap is None else finite_number(options.softcap, "softcap", 0)
    left, right = _window_sides(options.window, options.causal)
    query_offset = whole_number(options.query_offset, "query_offset", -_MAX_QUERY_OFFSET, _MAX_QUERY_OFFSET)
    return Scoring(scale, softcap, left, right, query_offset, mask, slopes, sinks)


def _window_sides(window: Window, causal: bool) -> tuple[int, int]:
    """How many keys a query sees before its own position, and how many after it."""
    if window is None:
        left = right = UNBOUNDED
    elif isinstance(window, tuple | list) and len(window) == 2:
        sides = [whole_number(side, "each side of window", -1) for side in window]
        left, right = (UNBOUNDED if side < 0 else side for side in sides)
    else:
        left = whole_number(window, "window", 1) - 1
        right = UNBOUNDED
    return min(left, UNBOUNDED), 0 if causal else min(right, UNBOUNDED)


def _checked_per_head(values: Array, name: str, device: str, shape: tuple[int, ...]) -> Operand:
    """An operand of this shape, or of its last axis alone: one number for each query head."""
    array = as_operand(values, name, device, REAL_DTYPES)
    if array.shape != shape[-1:]:
        check_shape(array, name, shape, "[q_heads]" if len(shape) == 1 else "[sequences, q_heads], or else [q_heads]")
    return array


def _checked_mask(mask: Array, device: str, rows: tuple[int, ...]) -> Operand:
    """An operand that broadcasts to [*rows, keys] and has at least one axis."""
    array = as_operand(mask, "mask", device, MASK_DTYPES)
    keys = array.shape[-1] if array.ndim else 1
    check_broadcast(array, "mask", (*rows, keys))
    return array if array.ndim else array[None]
