"""Attention over a KVCache, and merging its partial results."""

from collections.abc import Sequence
from typing import Any

from octavo.arrays import REAL_DTYPES, Array, as_operand, as_operands, check_shape, empty, like, output, whole_number
from octavo.cache.kv_cache import KVCache
from octavo.cache.step import Step, batch_of
from octavo.cpu.attention import merging
from octavo.cpu.rowwise import MAX_COLUMNS
from octavo.cpu.runtime.lock import LOCK
from octavo.devices import CPU
from octavo.execution.dispatch import submit, submit_to_device
from octavo.formats import F32
from octavo.ops.attending import Options, attend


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
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """Attend the step's queries [tokens, q_heads, head_dim] to their sequences' keys in one layer.

    Returns [tokens, q_heads, value_dim] of the queries' dtype and, if `return_lse`, the float32 natural
    logarithm of each softmax's denominator, [tokens, q_heads]. docs/attention.md defines the options.
    """
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, not {type(cache).__name__}")
    queries, layer = as_operand(q, "q", cache.place), cache.check_layer(layer)
    options = Options(scale, causal, window, softcap, alibi_slopes, sinks, mask, query_offset, return_lse, out)
    cache.backlog.wait_if_eager()
    with LOCK:
        batch, tokens = batch_of(step, cache.identity), step.rows_for(queries)
        if queries.ndim != 3 or len(queries) != tokens:
            raise ValueError(
                f"q has shape {queries.shape}, but must be [tokens, q_heads, head_dim] with {tokens} tokens"
            )
        if cache.place == CPU:
            return attend(q, queries, cache.store.pages, layer, batch, options, (cache.backlog,))
        from octavo.ops import on_gpu

        both = on_gpu.step_batch(cache.place, step.on_device(), batch)
        return attend(q, queries, cache.store.layers[layer], layer, both, options, (cache.backlog,))


def merge_states(outputs: Sequence[Array], lses: Sequence[Array], *, out: Array | None = None) -> tuple[Array, Array]:
    """Join attention over disjoint sets of keys: outputs [..., dim] and their LSEs [...], into one of each."""
    parts = as_operands(outputs, "outputs")
    device = parts[0].device if parts else ""
    logits = [as_operand(part, "lses", device, REAL_DTYPES) for part in lses]
    if not parts or len(parts) != len(logits):
        raise ValueError(f"outputs and lses must have one length, at least 1, not {len(parts)} and {len(logits)}")
    shape = parts[0].shape
    whole_number(shape[-1] if shape else 0, "the last axis of outputs", 1, MAX_COLUMNS)
    for part, logit in zip(parts, logits, strict=True):
        check_shape(part, "one of outputs", shape)
        check_shape(logit, "one of lses", shape[:-1])
    result, returned = output(out, outputs[0], shape, parts[0], parts, logits)
    lse = empty(shape[:-1], F32.dtype, device)
    if device == CPU:
        submit("merge_states", merging.launches(parts, logits, result, lse), allocated=out is None)
    else:
        from octavo.gpu.attention.merging import launch

        submit_to_device("merge_states", launch(parts, logits, result, lse), allocated=out is None)
    return returned, like(outputs[0], lse)
