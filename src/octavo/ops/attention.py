"""Attention over a KVCache, and merging its partial results."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.arguments import whole_number
from octavo.arrays import REAL_DTYPES, Array, as_operand, as_operands, check_shape, empty, like, output
from octavo.backends import backend_for
from octavo.backends.cpu import CPU_BACKEND
from octavo.backends.interface import AttentionCall, BatchLike, PagesLike
from octavo.cache.kv_cache import KVCache
from octavo.cache.sparse import Sparse
from octavo.cache.step import Step
from octavo.cpu.attention.merging import MAX_STATES
from octavo.cpu.rowwise.row_kernels import MAX_COLUMNS
from octavo.cpu.runtime.lock import LOCK
from octavo.cpu.runtime.memory import round_up
from octavo.cpu.simd import GRANULE
from octavo.devices import Operand
from octavo.distributed import ShardedKVCache
from octavo.execution.dispatch import refuse_in_capture, together
from octavo.formats import F32
from octavo.ops import results
from octavo.ops.attention_options import AttentionOptions, checked_call, window_within_layer
from octavo.tracing import traced_as_op, untraced


# It only reads the cache, but declaring a write stops torch.compile from moving it past `KVCache.write`.
@traced_as_op(results.of_attention, writes=("cache",))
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
    queries = _checked_queries(q, cache)
    layer = cache.check_layer(layer)
    if sparse is not None and layer < cache.check_sparse(sparse).dense_layers:
        sparse = None
    if cache.windows:
        window = window_within_layer(cache.windows[layer], window, query_offset)
    options = AttentionOptions(scale, causal, window, softcap, alibi_slopes, sinks, mask, query_offset)
    cache.backlog.wait_if_eager()
    with LOCK:
        host_batch = cache.attended_batch(step, layer)
        _check_token_count(queries, step)
        pages, batch = cache.backend.step_inputs(cache.local_store, layer, host_batch, step.on_device())
        call, returned = checked_call(q, queries, pages, batch, options, out, return_lse)
        if sparse is not None and call.scoring.allows_page_selection:
            batch = cache.page_selector.select_pages(sparse, cache.host_pages, layer, host_batch, queries, call.scoring)
        if isinstance(cache, ShardedKVCache):
            _submit_sharded_attention(call, cache, pages, layer, batch)
        else:
            cache.backend.submit_attention(call, pages, layer, batch, (cache.backlog,))
        return returned


def _submit_sharded_attention(
    call: AttentionCall[Operand], cache: ShardedKVCache, pages: PagesLike, layer: int, batch: BatchLike
) -> None:
    """Attend to this rank's pages, exchange (output, LSE) states with the other ranks, and merge all the states."""
    backend = cache.backend
    exchange = cache.exchanges.of(call.out.shape)
    # The merged softmax must count each sink once, so only the first rank applies them.
    own_scoring = call.scoring if exchange.rank == 0 else call.scoring._replace(sinks=None)
    own_call = AttentionCall(call.queries, exchange.own_output, exchange.own_lse, own_scoring, allocated=False)
    lse = empty(call.out.shape[:-1], F32.dtype, backend.device) if call.lse is None else call.lse
    with together("attention", call.allocated):
        backend.submit_attention(own_call, pages, layer, batch, (cache.backlog,))
        exchange.submit(layer, call.scoring)
        backend.merge_states(exchange.outputs, exchange.lses, call.out, lse, allocated=False)


@untraced  # the shape of its result depends on the sequences' lengths, which a compiled graph cannot know
def attention_scores(q: Array, cache: KVCache, layer: int, step: Step, *, by: str = "page", **options: Any) -> Array:
    """The exact softmax weights of the step's queries, summed over each sequence's queries and `by` "page" or "token".

    Returns float32 [sequences, q_heads, pages or tokens], with zeros past a sequence's end. `options` are those of
    `attention` that shape the scores.
    """
    if by not in ("page", "token"):
        raise ValueError(f"by must be 'page' or 'token', not {by!r}")
    if unknown := options.keys() - set(AttentionOptions._fields):
        raise TypeError(f"attention_scores has no option {min(unknown)!r}")
    refuse_in_capture("attention_scores")
    queries = _checked_queries(q, cache)
    cache.require_cpu("attention_scores")
    cache.require_whole("attention_scores")
    layer = cache.check_layer(layer)
    given = AttentionOptions(**options)
    given = given._replace(window=window_within_layer(cache.window_of(layer), given.window, given.query_offset))
    keys_per_sum = cache.page_size if by == "page" else 1
    cache.backlog.wait_if_eager()
    with LOCK:
        batch = cache.attended_batch(step, layer)
        lengths = [member.length for member in batch.members]
        sums = -(-max(lengths, default=0) // keys_per_sum)
        attention_mass = np.zeros((len(lengths), queries.shape[1], round_up(sums, GRANULE)), np.float32)
        _check_token_count(queries, step)
        pages = cache.host_pages
        # The weights are normalised by each row's LSE, so attention itself runs first and its output is dropped.
        call, _ = checked_call(q, queries, pages, batch, given, out=None, return_lse=True)
        CPU_BACKEND.submit_attention(call, pages, layer, batch, (cache.backlog,), (attention_mass, keys_per_sum))
    return like(q, attention_mass[..., :sums])


def _checked_queries(q: Array, cache: KVCache) -> Any:
    """`q` as an operand on the cache's device."""
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, not {type(cache).__name__}")
    queries = as_operand(q, "q", cache.backend.device)
    if queries.ndim != 3:
        raise ValueError(f"q has shape {queries.shape}, but must be [tokens, q_heads, head_dim]")
    return queries


def _check_token_count(queries: Operand, step: Step) -> None:
    tokens = step.rows_for(queries)
    if len(queries) != tokens:
        raise ValueError(f"q has shape {queries.shape}, but must be [tokens, q_heads, head_dim] with {tokens} tokens")


@traced_as_op(results.of_merge)
def merge_states(outputs: Sequence[Array], lses: Sequence[Array], *, out: Array | None = None) -> tuple[Array, Array]:
    """Merge attention over disjoint sets of keys: outputs [..., dim] and their LSEs [...], into one of each."""
    part_outputs = as_operands(outputs, "outputs")
    device = part_outputs[0].device if part_outputs else ""
    part_lses = [as_operand(part, "lses", device, REAL_DTYPES) for part in lses]
    if not part_outputs or len(part_outputs) != len(part_lses):
        raise ValueError(
            f"outputs and lses must have one length, at least 1, not {len(part_outputs)} and {len(part_lses)}"
        )
    shape = part_outputs[0].shape
    whole_number(len(part_outputs), "the number of outputs", 1, MAX_STATES)
    whole_number(shape[-1] if shape else 0, "the last axis of outputs", 1, MAX_COLUMNS)
    for part_output, part_lse in zip(part_outputs, part_lses, strict=True):
        check_shape(part_output, "one of outputs", shape)
        check_shape(part_lse, "one of lses", shape[:-1])
    result, returned = output(out, outputs[0], shape, part_outputs[0], part_outputs, part_lses)
    lse = empty(shape[:-1], F32.dtype, device)
    backend_for(device).merge_states(part_outputs, part_lses, result, lse, allocated=out is None)
    return returned, like(outputs[0], lse)
