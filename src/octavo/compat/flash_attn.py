"""flash-attn 2's forward functions, on `paged_attention`. docs/from-flash-attn.md lists what differs."""

import sys
from typing import Any

import numpy as np

import octavo
from octavo.arguments import whole_number
from octavo.arrays import Array, as_operand, check_shape, empty, like
from octavo.devices import DeviceArray, Operand
from octavo.execution.dispatch import indices, refuse_in_capture, together
from octavo.tracing import untraced

Window = tuple[int, int]


def _operands(**arrays: Array | None) -> list[Any]:
    """Return the arrays as operands on the device of `q`. Refuses graph capture, and tensors that need gradients."""
    refuse_in_capture("a flash_attn function, which returns new arrays,")
    for name, array in arrays.items():
        if getattr(array, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
            raise ValueError(f"{name} needs gradients, but there is no backward pass; use torch.no_grad()")
    device = as_operand(arrays["q"], "q").device
    return [as_operand(array, name, device) for name, array in arrays.items()]


def _integers(values: Array, name: str, device: str, *axes: str) -> Array:
    """Return indices as a NumPy array or a CUDA tensor, so that arithmetic on them stays on their own device."""
    array = indices(values, name, *axes, device=device)
    return array.tensor if isinstance(array, DeviceArray) else array


def _numpy_or_torch(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def _filled(shape: tuple[int, ...], number: int, device: str) -> Array:
    """Return indices that all equal `number`. They need no check, so for a GPU they are made there directly."""
    if "cuda" in device:
        return sys.modules["torch"].full(shape, number, device=device)
    return np.full(shape, number)


def _pad_with_zero_rows(rows: Array) -> Array:
    """Return `rows` with a row of zeros before the first and another after the last."""
    library = _numpy_or_torch(rows)
    zeros = library.zeros((1, *rows.shape[1:]), dtype=rows.dtype, device=rows.device)
    return library.concatenate([zeros, rows, zeros])


def _check_axes(axes: str, **arrays: Operand) -> None:
    for name, array in arrays.items():
        if array.ndim != len(axes.split(",")):
            raise ValueError(f"{name} has shape {array.shape}, but must be [{axes}]")


def _options(
    scale: Any, causal: bool, window: Window, softcap: float, slopes: Array | None, dropout: float = 0
) -> dict:
    """Translate flash-attn's options to `paged_attention`'s keywords."""
    if dropout:
        raise ValueError(f"dropout_p is {dropout}, but only inference is supported")
    return {"scale": scale, "causal": causal, "window": tuple(window), "softcap": softcap, "alibi_slopes": slopes}


def _never_empty(keys: Operand) -> Operand:
    """Replace keys or values that have no tokens by one unused slot, since a page cannot have a size of 0."""
    return keys if keys.shape[1] else empty((len(keys), 1, *keys.shape[2:]), keys.dtype, keys.device)


def _out_and_lse(template: Array, out: Operand, lse: Operand) -> tuple[Array, Array]:
    """Return both results as `template`'s kind of array, with the LSE in flash-attn's order: heads before tokens."""
    return like(template, out), like(template, lse.swapaxes(-1, -2))


@untraced
def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on dense `q`, `k` and `v`, each [batch, tokens, heads, dim]."""
    queries, keys, values = _operands(q=q, k=k, v=v)
    _check_axes("batch, tokens, heads, dim", q=queries, k=keys, v=values)
    check_shape(values, "v", (*keys.shape[:3], values.shape[3]), "that of k, but for its dim")
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p)
    lengths = _filled((len(keys),), keys.shape[1], keys.device)
    # Each sequence is one page, so there is no page table.
    out, lse = octavo.paged_attention(
        queries, _never_empty(keys), _never_empty(values), None, lengths, return_lse=True, **options
    )
    out, lse = _out_and_lse(q, out, lse)
    return (out, lse, None) if return_attn_probs else out


def _boundaries(cumulative: Array, name: str, longest: int, device: str) -> tuple[Array, Array]:
    """Check a `cu_seqlens` argument, and return its offsets [batch + 1] and the sequences' sizes [batch]."""
    ends = _integers(cumulative, name, device, "batch + 1")
    sizes = ends[1:] - ends[:-1]
    longest = whole_number(longest, name.replace("cu_seqlens", "max_seqlen"), 0)
    if not len(ends) or (isinstance(sizes, np.ndarray) and ((sizes < 0) | (sizes > longest)).any()):
        raise ValueError(f"{name} must rise, in steps of at most its max_seqlen of {longest:,}")
    return ends, sizes


@untraced
def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Array | None = None,
) -> Any:
    """Attention on packed sequences [tokens, heads, dim]. With `block_table`, `k` and `v` are paged instead."""
    queries, keys, values = _operands(q=q, k=k, v=v)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p)
    query_ends, query_sizes = _boundaries(cu_seqlens_q, "cu_seqlens_q", max_seqlen_q, queries.device)
    key_ends, key_sizes = _boundaries(cu_seqlens_k, "cu_seqlens_k", max_seqlen_k, queries.device)
    check_shape(key_ends, "cu_seqlens_k", query_ends.shape, "that of cu_seqlens_q")
    if block_table is None:  # the packed keys are one long page, in which each sequence has its own start
        _check_axes("tokens, heads, dim", k=keys, v=values)
        keys, values = _never_empty(keys[None]), _never_empty(values[None])
        table = _filled((len(key_sizes), 1), 0, keys.device)
        lengths = key_ends[1:]
        starts = key_ends[:-1]
    else:
        table = _integers(block_table, "block_table", keys.device, "batch", "pages")
        lengths = key_sizes
        starts = None
    _check_axes("tokens, heads, dim", q=queries)
    on_host = isinstance(query_ends, np.ndarray)  # reading offsets on a GPU would make the host wait
    if on_host and not 0 <= query_ends[0] <= query_ends[-1] <= len(queries):
        raise ValueError(f"cu_seqlens_q must lie between 0 and the {len(queries):,} rows of q")
    if not on_host or query_ends[0] != 0 or query_ends[-1] != len(queries):
        # The rows before and after the batch become two more sequences, which have no keys and so give zeros.
        rows_before = query_ends[:1]
        rows_after = len(queries) - query_ends[-1:]
        query_sizes = _numpy_or_torch(query_ends).concatenate([rows_before, query_sizes, rows_after])
        table = _pad_with_zero_rows(table)
        lengths = _pad_with_zero_rows(lengths)
        if starts is not None:
            starts = _pad_with_zero_rows(starts)
        if getattr(alibi_slopes, "ndim", 0) == 2:
            options["alibi_slopes"] = _pad_with_zero_rows(alibi_slopes)
    options |= {"query_lengths": query_sizes, "starts": starts, "return_lse": True}
    out, lse = _out_and_lse(q, *octavo.paged_attention(queries, keys, values, table, lengths, **options))
    return (out, lse, None) if return_attn_probs else out


def _unpacked(packed: Array, name: str, axes: str) -> list[Array]:
    """Split a packed `qkv` or `kv` into views along its third axis from the end. `axes` names the axes before it."""
    count = len(name)  # "qkv" has three parts, and "kv" two
    if np.ndim(packed) != len(axes.split(",")) + 3 or packed.shape[-3] != count:
        raise ValueError(f"{name} has shape {tuple(np.shape(packed))}, but must be [{axes}, {count}, heads, dim]")
    return [packed[..., part, :, :] for part in range(count)]


def flash_attn_qkvpacked_func(qkv: Array, *arguments: Any, **keywords: Any) -> Any:
    """`qkv` is [batch, tokens, 3, heads, dim]. The other arguments are those of `flash_attn_func`."""
    return flash_attn_func(*_unpacked(qkv, "qkv", "batch, tokens"), *arguments, **keywords)


def flash_attn_kvpacked_func(q: Array, kv: Array, *arguments: Any, **keywords: Any) -> Any:
    """`kv` is [batch, tokens, 2, heads, dim]. The other arguments are those of `flash_attn_func`."""
    return flash_attn_func(q, *_unpacked(kv, "kv", "batch, tokens"), *arguments, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Array, cu_seqlens: Array, max_seqlen: int, *arguments: Any, **keywords: Any
) -> Any:
    """`qkv` is [tokens, 3, heads, dim]. The other arguments are those of `flash_attn_varlen_func`."""
    q, k, v = _unpacked(qkv, "qkv", "tokens")
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *arguments, **keywords)


def flash_attn_varlen_kvpacked_func(q: Array, kv: Array, *arguments: Any, **keywords: Any) -> Any:
    """`kv` is [tokens, 2, heads, dim]. The other arguments are those of `flash_attn_varlen_func`."""
    return flash_attn_varlen_func(q, *_unpacked(kv, "kv", "tokens"), *arguments, **keywords)


def _old_lengths(cache_seqlens: Any, batch: int, capacity: int, device: str) -> Array:
    """Return each sequence's length before this call's append. Without `cache_seqlens`, the cache counts as full."""
    if cache_seqlens is None:
        return _filled((batch,), capacity, device)
    if not np.ndim(cache_seqlens):
        return np.full(batch, whole_number(cache_seqlens, "cache_seqlens", 0))
    lengths = _integers(cache_seqlens, "cache_seqlens", device)
    check_shape(lengths, "cache_seqlens", (batch,), "[batch]")
    return lengths.astype(np.int64) if isinstance(lengths, np.ndarray) else lengths


@untraced
def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: int | Array | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    block_table: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Array | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attend to a dense or paged cache, after applying RoPE and appending `k` and `v` if those are given."""
    queries, k_pages, v_pages = _operands(q=q, k_cache=k_cache, v_cache=v_cache)
    _check_axes("batch, tokens, heads, dim", q=queries, k_cache=k_pages, v_cache=v_pages)
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError("block_table and cache_batch_idx cannot both be given")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("to append, give k, v and cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("to rotate, give rotary_cos, rotary_sin, k and v")
    device = queries.device
    table = None if block_table is None else _integers(block_table, "block_table", device, "batch", "pages")
    starts = None if cache_leftpad is None else _integers(cache_leftpad, "cache_leftpad", device)
    if cache_batch_idx is not None:
        table = _integers(cache_batch_idx, "cache_batch_idx", device, "batch")[:, None]
    pages_per_sequence = 1 if table is None else table.shape[1]
    old_lengths = _old_lengths(cache_seqlens, len(queries), k_pages.shape[1] * pages_per_sequence, device)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {
        "starts": starts,
        "return_lse": True,
        "out": empty((*queries.shape[:3], v_pages.shape[3]), queries.dtype, device),
    }
    if k is None:
        out, lse = octavo.paged_attention(queries, k_pages, v_pages, table, old_lengths, **options)
        return _out_and_lse(q, out, lse) if return_softmax_lse else like(q, out)

    def rotated(x: Operand, *, advance: bool) -> Operand:
        """Apply RoPE from each sequence's old length on. Without `advance`, all its tokens take that one position."""
        if rotary_cos is None:
            return x
        offsets = _numpy_or_torch(old_lengths).arange(x.shape[1], device=old_lengths.device)
        positions = old_lengths[:, None] + offsets * (1 if advance else 0)
        result = empty(x.shape, x.dtype, device)
        return octavo.rope(x, rotary_cos, rotary_sin, positions, interleaved=rotary_interleaved, out=result)

    _, keys, values = _operands(q=q, k=k, v=v)
    _check_axes("batch, tokens, heads, dim", k=keys)
    lengths = old_lengths + keys.shape[1]
    with together("flash_attn_with_kvcache"):  # every check runs before the cache is written
        # As in flash-attn, the queries have consecutive positions only if attention is causal or windowed.
        queries = rotated(queries, advance=bool(causal) or tuple(window_size) != (-1, -1))
        octavo.append_tokens(rotated(keys, advance=True), values, k_pages, v_pages, table, lengths, starts=starts)
        out, lse = octavo.paged_attention(queries, k_pages, v_pages, table, lengths, **options)
    return _out_and_lse(q, out, lse) if return_softmax_lse else like(q, out)
