"""Attention's options, and what every form of it does with them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from octavo.arguments import finite_number, whole_number
from octavo.arrays import MASK_DTYPES, REAL_DTYPES, Array, as_operand, check_broadcast, check_shape, empty, like, output
from octavo.cpu.attention import merging
from octavo.cpu.attention.launches import launches
from octavo.devices import CPU, Operand
from octavo.execution.dispatch import Backlog, submit, submit_to_device, together
from octavo.formats import F32
from octavo.scoring import UNBOUNDED, Scoring

_MAX_QUERY_OFFSET = 1 << 31


class Options(NamedTuple):
    scale: Any = None
    causal: bool = True
    window: Any = None
    softcap: Any = None
    alibi_slopes: Array | None = None
    sinks: Array | None = None
    mask: Array | None = None
    query_offset: Any = 0
    return_lse: bool = False
    out: Array | None = None
    narrow: Callable[[Any, Scoring], Any] | None = None  # from a batch on the CPU to that of its chosen pages
    masses: tuple[Any, int] | None = None  # as the CPU's launches take them
    shards: Any = None  # of a sharded cache, its `Exchanges`


def _window(window: Any, causal: bool) -> tuple[int, int]:
    """How many keys a query sees before its position, and after it."""
    if window is None:
        left = right = UNBOUNDED
    elif isinstance(window, tuple | list) and len(window) == 2:
        sides = [whole_number(side, "each side of window", -1) for side in window]
        left, right = (UNBOUNDED if side < 0 else side for side in sides)
    else:
        left, right = whole_number(window, "window", 1) - 1, UNBOUNDED
    return min(left, UNBOUNDED), 0 if causal else min(right, UNBOUNDED)


def within_window(held: int | None, window: Any, query_offset: Any) -> Any:
    """The window for a layer that holds only this many tokens: by default that many."""
    if held is None:
        return window
    window = held if window is None else window
    if _window(window, True)[0] - whole_number(query_offset, "query_offset", -_MAX_QUERY_OFFSET) >= held:
        raise ValueError(f"window and query_offset reach back beyond the layer's window of {held:,} tokens")
    return window


def _scoring(head_dim: int, scale: Any, causal: bool, window: Any, softcap: Any, offset: Any, *biases: Any) -> Scoring:
    return Scoring(
        head_dim**-0.5 if scale is None else finite_number(scale, "scale"),
        0.0 if softcap is None else finite_number(softcap, "softcap", 0),
        *_window(window, causal),
        whole_number(offset, "query_offset", -_MAX_QUERY_OFFSET, _MAX_QUERY_OFFSET),
        *biases,
    )


@lru_cache(maxsize=64)
def _default_scoring(head_dim: int) -> Scoring:
    return _scoring(head_dim, None, True, None, None, 0)


def _per_head(values: Array | None, name: str, device: str, shape: tuple[int, ...]) -> Operand | None:
    if values is None:
        return None
    array = as_operand(values, name, device, REAL_DTYPES)
    if array.shape != shape[-1:]:
        check_shape(array, name, shape, "[q_heads]" if len(shape) == 1 else "[sequences, q_heads], or else [q_heads]")
    return array


def _mask(mask: Array | None, device: str, rows: tuple[int, ...]) -> Operand | None:
    if mask is None:
        return None
    array = as_operand(mask, "mask", device, MASK_DTYPES)
    check_broadcast(array, "mask", (*rows, *(array.shape[-1:] or (1,))))
    return array if array.ndim else array[None]


def attend(
    q: Array,
    queries: Any,
    pages: Any,
    layer: int,
    batch: Any,
    options: Options,
    backlogs: Sequence[Backlog] = (),
    kept: Sequence[Operand] = (),
) -> Any:
    """`queries` is `q` as an operand, with its token axes checked. `kept` are arrays that the output may not overlap.

    `pages` and `batch` are an `AnyPages` and an `AnyBatch` on the CPU, and a `Layer` and a `Batch` on a GPU.
    """
    scale, causal, window, softcap, slopes, sinks, mask, offset, return_lse, out, narrow, masses, shards = options
    rows, heads, device = queries.shape[:-1], queries.shape[-2], queries.device
    if queries.shape[-1] != pages.key_dim or not heads or heads % pages.heads:
        raise ValueError(
            f"q has shape {queries.shape}, but must have a multiple of {pages.heads} heads "
            f"and a head_dim of {pages.key_dim}"
        )
    tables: tuple = ()
    if scale is window is softcap is slopes is sinks is mask is None and causal and not offset:
        scoring = _default_scoring(pages.key_dim)
    else:
        slopes = _per_head(slopes, "alibi_slopes", device, (batch.most_sequences, heads))
        tables = _mask(mask, device, rows), slopes, _per_head(sinks, "sinks", device, (heads,))
        scoring = _scoring(pages.key_dim, scale, causal, window, softcap, offset, *tables)
    result, returned = output(out, q, (*rows, pages.value_dim), queries, (queries,), (*tables, *kept))
    lse = empty(rows, F32.dtype, device) if return_lse else None
    if narrow and scoring.left == UNBOUNDED and scoring.query_offset >= 0:
        batch = narrow(batch, scoring)
    if shards is None:
        _submit(queries, result, lse, pages, batch, layer, scoring, masses, backlogs, out is None)
    else:
        exchange = shards.of(result.shape)
        with together("attention", out is None):
            own = scoring._replace(sinks=None) if exchange.rank else scoring  # a sink counts once
            _submit(queries, exchange.own_output, exchange.own_lse, pages, batch, layer, own, None, backlogs, False)
            exchange.submit(layer, scoring)
            submit_merge(
                exchange.outputs, exchange.lses, result, empty(rows, F32.dtype, device) if lse is None else lse
            )
    return returned if lse is None else (returned, like(q, lse))


def _submit(
    queries: Any,
    out: Any,
    lse: Any,
    pages: Any,
    batch: Any,
    layer: int,
    scoring: Scoring,
    masses: Any,
    backlogs: Sequence[Backlog],
    allocated: bool,
) -> None:
    if queries.device == CPU:
        submit("attention", launches(queries, out, lse, pages, batch, layer, scoring, masses), backlogs, allocated)
    else:
        from octavo.ops import on_gpu

        on_gpu.attend(queries, out, lse, pages, batch, layer, scoring, backlogs, allocated)


def submit_merge(outputs: Sequence[Any], lses: Sequence[Any], out: Any, lse: Any, allocated: bool = False) -> None:
    if out.device == CPU:
        submit("merge_states", merging.launches(outputs, lses, out, lse), allocated=allocated)
    else:
        from octavo.gpu.attention.merging import launch

        submit_to_device("merge_states", launch(outputs, lses, out, lse), allocated=allocated)
