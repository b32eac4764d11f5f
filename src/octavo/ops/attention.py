"""Attention over a KVCache, and merging its partial results."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from octavo.arguments import whole_number
from octavo.arrays import REAL_DTYPES, Array, as_operand, as_operands, check_shape, empty, like, output
from octavo.cache.kv_cache import KVCache
from octavo.cache.sparse import Sparse
from octavo.cache.step import Step
from octavo.cpu.attention.merging import MAX_STATES
from octavo.cpu.rowwise.row_kernels import MAX_COLUMNS
from octavo.cpu.runtime.lock import LOCK
from octavo.cpu.runtime.memory import round_up
from octavo.cpu.simd import GRANULE
from octavo.devices import CPU
from octavo.execution.dispatch import refuse_in_capture
from octavo.formats import F32
from octavo.ops import results
from octavo.ops.attending import Options, attend, submit_merge, within_window
from octavo.tracing import traced_as_op, untraced


@traced_as_op(results.of_attention, writes=("cache",))  # so that it keeps its place among the writes
def attention(
    q: Array,
    cache: KVCache,
    layer: int,
    step: Step,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    mask: Array | None = None,
    query_offset: int = 0,
    sparse: Sparse | None = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """Attend the step's queries [tokens, q_heads, head_dim] to their sequences' keys in one layer.

    Returns [tokens, q_heads, value_dim] of the queries' dtype and, if `return_lse`, the float32 natural
    logarithm of each softmax's denominator, [tokens, q_heads]. docs/attention.md defines the options.
    """
    queries, layer, narrow = _queries(q, cache), cache.check_layer(layer), None
    if sparse is not None and layer >= cache.check_sparse(sparse).dense_layers:
        narrow = partial(cache.retrieval.narrow, sparse, layer, queries)
    if cache.windows:
        window = within_window(cache.windows[layer], window, query_offset)
    shaping = scale, causal, window, softcap, alibi_slopes, sinks, mask, query_offset
    options = Options(*shaping, return_lse, out, narrow, None, cache.exchanges)
    cache.backlog.wait_if_eager()
    with LOCK:
        batch, queries = cache.attended_batch(step, layer), _of_step(queries, step)
        if cache.place == CPU:
            return attend(q, queries, cache.store.pages, layer, batch, options, (cache.backlog,))
        from octavo.ops import on_gpu

        both = on_gpu.step_batch(cache.place, step.on_device(), batch)
        return attend(q, queries, cache.store.layers[layer], layer, both, options, (cache.backlog,))


@untraced  # the shape of its result follows the sequences' lengths
def attention_scores(q: Array, cache: KVCache, layer: int, step: Step, *, by: str = "page", **options: Any) -> Array:
    """The exact softmax weights of the step's queries, summed over each sequence's queries and `by` "page" or "token".

    Returns float32 [sequences, q_heads, pages or tokens], with zeros past a sequence's end. `options` are those of
    `attention` that shape the scores.
    """
    if by not in ("page", "token"):
        raise ValueError(f"by must be 'page' or 'token', not {by!r}")
    if unknown := options.keys() - set(Options._fields[: Options._fields.index("return_lse")]):
        raise TypeError(f"attention_scores has no option {min(unknown)!r}")
    refuse_in_capture("attention_scores")
    queries, bucket_keys = _queries(q, cache), cache.page_size if by == "page" else 1
    cache.require_cpu("attention_scores")
    cache.require_whole("attention_scores")
    layer = cache.check_layer(layer)
    options["window"] = within_window(cache.window_of(layer), options.get("window"), options.get("query_offset", 0))
    cache.backlog.wait_if_eager()
    with LOCK:
        batch = cache.attended_batch(step, layer)
        lengths = [member.length for member in batch.members]
        buckets = -(-max(lengths, default=0) // bucket_keys)
        masses = np.zeros((len(lengths), queries.shape[1], round_up(buckets, GRANULE)), np.float32)
        shaping = Options(**options, return_lse=True, masses=(masses, bucket_keys))
        attend(q, _of_step(queries, step), cache.store.pages, layer, batch, shaping, (cache.backlog,))
    return like(q, masses[..., :buckets])


def _queries(q: Array, cache: KVCache) -> Any:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, not {type(cache).__name__}")
    if (queries := as_operand(q, "q", cache.place)).ndim != 3:
        raise ValueError(f"q has shape {queries.shape}, but must be [tokens, q_heads, head_dim]")
    return queries


def _of_step(queries: Any, step: Step) -> Any:
    if len(queries) != (tokens := step.rows_for(queries)):
        raise ValueError(f"q has shape {queries.shape}, but must be [tokens, q_heads, head_dim] with {tokens} tokens")
    return queries


@traced_as_op(results.of_merge)
def merge_states(outputs: Sequence[Array], lses: Sequence[Array], *, out: Array | None = None) -> tuple[Array, Array]:
    """Join attention over disjoint sets of keys: outputs [..., dim] and their LSEs [...], into one of each."""
    parts = as_operands(outputs, "outputs")
    device = parts[0].device if parts else ""
    logits = [as_operand(part, "lses", device, REAL_DTYPES) for part in lses]
    if not parts or len(parts) != len(logits):
        raise ValueError(f"outputs and lses must have one length, at least 1, not {len(parts)} and {len(logits)}")
    shape = parts[0].shape
    whole_number(len(parts), "the number of outputs", 1, MAX_STATES)
    whole_number(shape[-1] if shape else 0, "the last axis of outputs", 1, MAX_COLUMNS)
    for part, logit in zip(parts, logits, strict=True):
        check_shape(part, "one of outputs", shape)
        check_shape(logit, "one of lses", shape[:-1])
    result, returned = output(out, outputs[0], shape, parts[0], parts, logits)
    lse = empty(shape[:-1], F32.dtype, device)
    submit_merge(parts, logits, result, lse, out is None)
    return returned, like(outputs[0], lse)
