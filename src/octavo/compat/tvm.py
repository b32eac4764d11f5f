"""TVM's vLLM operators, `tvm.contrib.vllm.*`. They take NumPy arrays, torch tensors or TVM tensors."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

import octavo
from octavo.arguments import whole_number
from octavo.arrays import INDEX_DTYPES, Array, as_numpy, as_operand, off_host
from octavo.compat.addresses import view_of
from octavo.cpu.runtime.memory import aligned_copy, reserve_array
from octavo.devices import CPU, named_device
from octavo.execution.dispatch import eagerly, indices
from octavo.formats import BF16, F16
from octavo.tracing import untraced

_KEY_CHUNK = 8  # the `x` of vLLM's key layout: the number of f16 values in 16 bytes
_DLPACK_CPU = 1


def _is_tvm(array: Array) -> bool:
    return isinstance(array, getattr(sys.modules.get("tvm_ffi"), "Tensor", ()))


def _readable(array: Array) -> Array:
    """View a bf16 TVM tensor on the CPU by its address, as NumPy's DLPack has no bf16. Other arrays pass through."""
    if (
        _is_tvm(array)
        and str(array.dtype) == "bfloat16"
        and array.__dlpack_device__()[0] == _DLPACK_CPU
        and array.is_contiguous()
    ):
        return view_of(array.data_ptr(), "a tensor", BF16.dtype, tuple(array.shape), owner=array)
    return array


def _to_tvm(array: Array) -> Any:
    """Return a TVM tensor on the same memory as `array`, which must be aligned as TVM's own kernels expect."""
    import tvm_ffi

    if off_host(array) or array.dtype != BF16.dtype:
        return tvm_ffi.from_dlpack(array)
    # NumPy's DLPack has no bf16, so the array crosses as uint16 and TVM reinterprets it.
    view = tvm_ffi.get_global_func("runtime.TVMTensorCreateView")
    return view(tvm_ffi.from_dlpack(array.view(np.uint16)), tvm_ffi.Shape(array.shape), tvm_ffi.dtype("bfloat16"), 0)


@untraced
def single_query_cached_kv_attention_v1(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    block_tables: Array,
    context_lens: Array,
    block_size: int,
    max_context_len: Array,
    out: Array,
) -> Array:
    """Decode attention for `query` [sequences, heads, dim], over caches in the "vllm" layout."""
    q = as_operand(_readable(query), "query")
    keys = as_operand(_readable(key_cache), "key_cache", q.device)
    if keys.ndim == 5 and keys.shape[3] != block_size:
        raise ValueError(f"block_size is {block_size}, but key_cache has blocks of {keys.shape[3]}")
    lengths = indices(context_lens, "context_lens", "sequences", device=q.device)
    if q.ndim != 3 or len(q) != len(lengths):
        raise ValueError(
            f"query has shape {q.shape}, but must be [sequences, heads, dim] with {len(lengths)} sequences"
        )
    if isinstance(lengths, np.ndarray) and not off_host(max_context_len):  # reading a GPU would make the host wait
        longest = max_context_len
        if not isinstance(longest, int):
            longest = as_numpy(longest, "max_context_len", INDEX_DTYPES).item()
        if lengths.max(initial=0) > longest:
            raise ValueError(f"context_lens reach {lengths.max():,}, but max_context_len is {longest:,}")
    octavo.paged_attention(q, keys, _readable(value_cache), block_tables, lengths, "vllm", out=_readable(out))
    return out


@untraced
def single_query_cached_kv_attention_v2(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    block_tables: Array,
    context_lens: Array,
    block_size: int,
    max_context_len: Array,
    exp_sums: Array,
    max_logits: Array,
    tmp_out: Array,
    out: Array,
) -> Array:
    """The same as v1, since Octavo decides on split-KV by itself. The three workspaces are not touched."""
    return single_query_cached_kv_attention_v1(
        query, key_cache, value_cache, block_tables, context_lens, block_size, max_context_len, out
    )


single_query_cached_kv_attention = single_query_cached_kv_attention_v2


@untraced
def reshape_and_cache(
    key: Array, value: Array, key_cache: Array, value_cache: Array, slot_mapping: Array
) -> list[Array]:
    """Store each token's key and value in its slot, in place, and return the two caches."""
    k, v, k_pages, v_pages = map(_readable, (key, value, key_cache, value_cache))
    octavo.write_slots(k, v, k_pages, v_pages, slot_mapping, "vllm")
    return [key_cache, value_cache]


@untraced
def reconstruct_from_cache(key_cache: Array, value_cache: Array, slot_mapping: Array) -> list[Array]:
    """Return new arrays [tokens, heads, dim] of the keys and the values in these slots."""
    k_pages = _readable(key_cache)
    v_pages = _readable(value_cache)
    if not _is_tvm(key_cache):
        return list(octavo.read_slots(k_pages, v_pages, slot_mapping, "vllm"))
    with eagerly():  # the results are copied below, so they must be ready now
        results = octavo.read_slots(k_pages, v_pages, slot_mapping, "vllm")
    return [_to_tvm(result if off_host(result) else aligned_copy(result)) for result in results]


@untraced
def copy_blocks(caches: Sequence[Array], block_mapping: Array) -> None:
    """Copy blocks within each cache. `block_mapping` is flat: source, destination, source, destination, and so on."""
    pairs = indices(block_mapping, "block_mapping", "2 * pairs", device=off_host(block_mapping) or CPU)
    if len(pairs) % 2:
        raise ValueError(f"block_mapping has {len(pairs)} numbers, but must hold [source, destination] pairs")
    octavo.copy_pages(list(map(_readable, caches)), pairs[::2], pairs[1::2])


@untraced
def allocate_kv_cache(
    head_size: int, num_layers: int, num_heads: int, block_size: int, num_blocks: int, *, device: Any = None
) -> list[Array]:
    """Return each layer's key and value caches, [K0, V0, K1, V1, ...], as f16 zeros in the "vllm" layout.

    They are NumPy arrays, or torch tensors on a GPU. When TVM is the caller, they become TVM tensors.
    """
    dim = whole_number(head_size, "head_size", 1)
    layers = whole_number(num_layers, "num_layers", 1)
    heads = whole_number(num_heads, "num_heads", 1)
    block = whole_number(block_size, "block_size", 1)
    blocks = whole_number(num_blocks, "num_blocks", 1)
    if dim % _KEY_CHUNK:
        raise ValueError(f"head_size must be a multiple of {_KEY_CHUNK}, not {dim}")
    key_shape = (blocks, heads, dim // _KEY_CHUNK, block, _KEY_CHUNK)
    value_shape = (blocks, heads, dim, block)
    shapes = [key_shape, value_shape] * layers
    device = named_device(device)
    if "cuda" in device:
        torch = sys.modules["torch"]
        return [torch.zeros(shape, dtype=torch.float16, device=device) for shape in shapes]
    return [reserve_array(shape, F16.dtype) for shape in shapes]


def _for_tvm(function: Callable[..., Any], device: Any) -> Callable[..., Any]:
    """Wrap `function` for TVM's registry: it runs at once, and new caches are TVM tensors on `device`."""

    @wraps(function)
    def call(*args: Any) -> Any:
        with eagerly():  # TVM reads the results as soon as this returns
            if function is allocate_kv_cache:
                return list(map(_to_tvm, function(*args, device=device)))
            return function(*args)

    return call


def register(device: Any = None) -> None:
    """Install each function as the TVM global function `tvm.contrib.vllm.NAME`, in place of any that is there.

    `device` is where `allocate_kv_cache` puts its caches.
    """
    import tvm_ffi

    functions: dict[str, Callable[..., Any]] = {
        "single_query_cached_kv_attention": single_query_cached_kv_attention,
        "single_query_cached_kv_attention_v1": single_query_cached_kv_attention_v1,
        "single_query_cached_kv_attention_v2": single_query_cached_kv_attention_v2,
        "reshape_and_cache": reshape_and_cache,
        "reconstruct_from_cache": reconstruct_from_cache,
        "copy_blocks": copy_blocks,
        "allocate_kv_cache": allocate_kv_cache,
    }
    for name, function in functions.items():
        tvm_ffi.register_global_func(f"tvm.contrib.vllm.{name}", _for_tvm(function, device), override=True)
