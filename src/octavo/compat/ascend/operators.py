"""Ascend's attention and cache operators."""

import inspect
from typing import Any

import numpy as np

import octavo
from octavo.arguments import whole_number
from octavo.arrays import MOVED_DTYPES, REAL_DTYPES, Array, as_operand, empty, integers_from, like, off_host
from octavo.devices import Operand
from octavo.execution.dispatch import indices, refuse_in_capture
from octavo.tracing import untraced

_WORKSPACE_BYTES = 1  # Octavo does not use the caller's workspace


def _lengths(values: Any, name: str) -> Array:
    """Copy a list of lengths, which a capture then fixes, as on the NPU. A tensor is kept, and read at each replay."""
    return integers_from(values, name) if isinstance(values, list | tuple) else values


def _additive_mask(mask: Array | None, mask_type: int, tokens: int, heads: int, device: str) -> Operand | None:
    """Return Ascend's mask in a shape that broadcasts to [tokens, heads, keys].

    `mask_type` is 0 for no mask, 1 for a mask that all heads share, and 2 for one that may differ by head, as ALiBi
    does. Type 2 has a query axis of size 1, which is dropped.
    """
    if whole_number(mask_type, "mask_type", 0, 2) == 0:
        return None
    if mask is None:
        raise ValueError(f"mask_type is {mask_type}, but there is no mask")
    array = as_operand(mask, "mask", device, REAL_DTYPES)
    forms = [(1,), (tokens, 1)] if mask_type == 1 else [(tokens, heads, 1), (tokens, 1, 1), (heads, 1)]
    if array.shape[:-1] not in forms:
        shapes = " or ".join(f"[{', '.join(map(str, form))}, keys]" for form in forms)
        raise ValueError(f"mask has shape {array.shape}, but with mask_type {mask_type} must be {shapes}")
    return array if mask_type == 1 else array[..., 0, :]


@untraced
def _npu_paged_attention_v2(
    query: Array,
    key_cache: Array,
    block_table: Array,
    context_lens: Any,
    *,
    value_cache: Array,
    mask: Array | None = None,
    num_kv_heads: int = 0,
    num_heads: int = 0,
    scale_value: float = 1.0,
    mask_type: int = 0,
    workspace: Array | None = None,
    out: Array,
) -> Array:
    """Decode attention for `query` [tokens, heads, dim], with one token from each sequence.

    The caches are [blocks, block_size, kv_heads, dim]. A head count of 0 is taken from the tensors, except that
    `num_kv_heads` defaults to `num_heads` if that is given.
    """
    q = as_operand(query, "query")
    keys = as_operand(key_cache, "key_cache", q.device)
    lengths = _lengths(context_lens, "context_lens")
    if q.ndim != 3 or keys.ndim != 4 or getattr(lengths, "shape", ()) != q.shape[:1]:
        raise ValueError(
            f"query, key_cache and context_lens have shapes {q.shape}, {keys.shape} and {tuple(np.shape(lengths))}, "
            "but must be [tokens, heads, dim], [blocks, block_size, kv_heads, dim] and [tokens]"
        )
    heads, kv_heads = q.shape[1], keys.shape[2]
    if num_heads not in (0, heads) or (num_kv_heads or num_heads) not in (0, kv_heads):
        raise ValueError(
            f"num_heads is {num_heads} and num_kv_heads {num_kv_heads or num_heads}, "
            f"but query has {heads} heads and key_cache {kv_heads}"
        )
    bias = _additive_mask(mask, mask_type, len(q), heads, q.device)
    return octavo.paged_attention(q, keys, value_cache, block_table, lengths, scale=scale_value, mask=bias, out=out)


@untraced
def _npu_paged_attention_v2_get_workspace(query: Array, *arguments: Any, **keywords: Any) -> Array:
    """Return a placeholder for the workspace, on the device of `query`."""
    # Binding raises a TypeError for arguments that the operator itself would not accept.
    inspect.signature(_npu_paged_attention_v2).bind(query, *arguments, **keywords, workspace=None)
    return like(query, empty((_WORKSPACE_BYTES,), np.dtype(np.uint8), as_operand(query, "query").device))


@untraced
def _npu_paged_attention_mla(
    query: Array,
    key_cache: Array,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Array,
    context_lens: Any,
    mla_vheadsize: int,
    out: Array,
) -> Array:
    """Decode attention for MLA, where each value is the first `mla_vheadsize` channels of its key."""
    keys = as_operand(key_cache, "key_cache")
    if keys.ndim == 0:  # give a scalar an axis to slice, so that the checks below can refuse it by name
        keys = keys[None]
    values = keys[..., : whole_number(mla_vheadsize, "mla_vheadsize", 1, keys.shape[-1])]
    return _npu_paged_attention_v2(
        query,
        keys,
        block_table,
        context_lens,
        value_cache=values,
        num_kv_heads=num_kv_heads,
        num_heads=num_heads,
        scale_value=scale_value,
        out=out,
    )


@untraced
def _npu_reshape_and_cache(key: Array, value: Array, key_cache: Array, value_cache: Array, slot_indices: Array) -> None:
    """Store each token's key and value in its slot of the paged caches. Negative slots are skipped."""
    octavo.write_slots(key, value, key_cache, value_cache, slot_indices)


@untraced
def kv_cache_operation(
    new_kv: Array, layer_id: Any, cache: Array, token_offset: Any, seq_len: Any, batch_run_status: Any = None
) -> Array:
    """Append packed rows [tokens, hidden] to a dense cache. `token_offset` holds the lengths after the append."""
    rows = as_operand(new_kv, "new_kv", dtypes=MOVED_DTYPES)
    dense = as_operand(cache, "cache", rows.device, (rows.dtype,))
    if rows.ndim != 2 or dense.ndim not in (3, 4):
        raise ValueError(
            f"new_kv and cache have shapes {rows.shape} and {dense.shape}, "
            "but must be [tokens, hidden] and [batch, max_seq, hidden] or [layers, batch, max_seq, hidden]"
        )
    if dense.ndim == 4:
        if hasattr(layer_id, "__dlpack__"):
            refuse_in_capture("a layer_id that is a tensor, which a replay would not read again,")
            layer_id = indices(layer_id.tolist() if off_host(layer_id) else layer_id, "layer_id")
        if np.size(layer_id) == 1:
            [layer_id] = np.ravel(layer_id)
        dense = dense[whole_number(layer_id, "layer_id", 0, len(dense) - 1)]
    # The dense cache is treated as keys alone, with one page for each sequence and one head of size `hidden`.
    octavo.append_tokens(
        k=rows[:, None],
        v=None,
        k_pages=dense[:, :, None],
        v_pages=None,
        page_table=None,
        lengths=_lengths(token_offset, "token_offset"),
        query_lengths=_lengths(seq_len, "seq_len"),
        active=_lengths(batch_run_status, "batch_run_status"),
    )
    return cache
