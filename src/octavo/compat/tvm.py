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

_CHUNK = 8  # f16 numbers in 16 bytes
_DLPACK_CPU = 1


def _is_tvm(array: Array) -> bool:
    return isinstance(array, getattr(sys.modules.get("tvm_ffi"), "Tensor", ()))


def _readable(array: Array) -> Array:
    """NumPy's DLPack has no bf16, so such a TVM tensor is reached through its address."""
    if (
        _is_tvm(array)
        and str(array.dtype) == "bfloat16"
        and array.__dlpack_device__()[0] == _DLPACK_CPU
        and array.is_contiguous()
    ):
        return view_of(array.data_ptr(), "a tensor", BF16.dtype, tuple(array.shape), owner=array)
    return array


def _to_tvm(array: Array) -> Any:
    """A tensor on the same memory. TVM's own kernels need that to be aligned."""
    import tvm_ffi

    if off_host(array) or array.dtype != BF16.dtype:
        return tvm_ffi.from_dlpack(array)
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
    q = as_operand(_readable(query), "query")
    keys = as_operand(_readable(key_cache), "key_cache", q.device)
    if keys.ndim == 5 and keys.shape[3] != block_size:
        raise ValueError(f"block_size is {block_size}, but key_cache has blocks of {keys.shape[3]}")
    lengths = indices(context_lens, "context_lens", "sequences", device=q.device)
    if q.ndim != 3 or len(q) != len(lengths):
        raise ValueError(
            f"query has shape {q.shape}, but must be [sequences, heads, dim] with {len(lengths)} sequences"
        )
    if isinstance(lengths, np.ndarray) and not off_host(longest := max_context_len):
        longest = longest if isinstance(longest, int) else as_numpy(longest, "max_context_len", INDEX_DTYPES).item()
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
    """The same as v1, which splits long sequences by itself. The three workspaces are not touched."""
    operands = query, key_cache, value_cache, block_tables, context_lens, block_size, max_context_len
    return single_query_cached_kv_attention_v1(*operands, out)


single_query_cached_kv_attention = single_query_cached_kv_attention_v2


@untraced
def reshape_and_cache(
    key: Array, value: Array, key_cache: Array, value_cache: Array, slot_mapping: Array
) -> list[Array]:
    k, v, k_pages, v_pages = map(_readable, (key, value, key_cache, value_cache))
    octavo.write_slots(k, v, k_pages, v_pages, slot_mapping, "vllm")
    return [key_cache, value_cache]


@untraced
def reconstruct_from_cache(key_cache: Array, value_cache: Array, slot_mapping: Array) -> list[Array]:
    arguments = _readable(key_cache), _readable(value_cache), slot_mapping, "vllm"
    if not _is_tvm(key_cache):
        return list(octavo.read_slots(*arguments))
    with eagerly():  # the results are copied
        results = octavo.read_slots(*arguments)
    return [_to_tvm(result if off_host(result) else aligned_copy(result)) for result in results]


@untraced
def copy_blocks(caches: Sequence[Array], block_mapping: Array) -> None:
    pairs = indices(block_mapping, "block_mapping", "2 * pairs", device=off_host(block_mapping) or CPU)
    if len(pairs) % 2:
        raise ValueError(f"block_mapping has {len(pairs)} numbers, but must hold [source, destination] pairs")
    octavo.copy_pages(list(map(_readable, caches)), pairs[::2], pairs[1::2])


@untraced
def allocate_kv_cache(
    head_size: int, num_layers: int, num_heads: int, block_size: int, num_blocks: int, *, device: Any = None
) -> list[Array]:
    """[K0, V0, K1, ...] of zeros, in f16: NumPy arrays, tensors on a GPU, or TVM tensors when TVM is the caller."""
    sizes = {
        "head_size": head_size,
        "num_layers": num_layers,
        "num_heads": num_heads,
        "block_size": block_size,
        "num_blocks": num_blocks,
    }
    dim, layers, heads, block, blocks = (whole_number(size, name, 1) for name, size in sizes.items())
    if dim % _CHUNK:
        raise ValueError(f"head_size must be a multiple of {_CHUNK}, not {dim}")
    shapes = (blocks, heads, dim // _CHUNK, block, _CHUNK), (blocks, heads, dim, block)
    if "cuda" in (place := named_device(device)):
        torch = sys.modules["torch"]
        return [torch.zeros(shape, dtype=torch.float16, device=place) for shape in shapes * layers]
    return [reserve_array(shape, F16.dtype) for shape in shapes * layers]


def _for_tvm(function: Callable[..., Any], device: Any) -> Callable[..., Any]:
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

    attention = "single_query_cached_kv_attention"
    others = "reshape_and_cache", "reconstruct_from_cache", "copy_blocks", "allocate_kv_cache"
    for name in attention, f"{attention}_v1", f"{attention}_v2", *others:
        tvm_ffi.register_global_func(f"tvm.contrib.vllm.{name}", _for_tvm(globals()[name], device), override=True)
