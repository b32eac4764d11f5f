"""Through real TVM: Relax modules, built for LLVM, that call the registered functions."""

import numpy as np
import pytest
import torch
from support.numbers import assert_same_bits, normal, tensor
from support.plain_torch import assert_near, attend, gathered
from support.pools import in_layout

from octavo.compat import tvm as adapter

tvm, relax = pytest.importorskip("tvm"), pytest.importorskip("tvm.relax")

ATTENTION = "single_query_cached_kv_attention"


@pytest.fixture(scope="module", autouse=True)
def registered():
    adapter.register()


def type_of(array):
    return relax.TensorType(array.shape, str(array.dtype))


def through_relax(name, arguments, result=None):
    """With `result`, an array like the output, the call is destination-passing."""
    arrays = [argument for argument in arguments if not isinstance(argument, int)]
    parameters, builder = [relax.Var(f"x{n}", type_of(array)) for n, array in enumerate(arrays)], relax.BlockBuilder()
    unused = iter(parameters)
    operands = [relax.prim_value(argument) if isinstance(argument, int) else next(unused) for argument in arguments]
    with builder.function("main", parameters):
        if result is None:
            call = relax.call_pure_packed(f"tvm.contrib.vllm.{name}", *operands, ty_args=relax.AnyType())
        else:
            call = relax.call_dps_packed(f"tvm.contrib.vllm.{name}", operands, type_of(result))
        builder.emit_func_output(builder.emit(call))
    machine = relax.VirtualMachine(tvm.compile(builder.get(), "llvm"), tvm.cpu())
    return machine["main"](*(tvm.runtime.tensor(x) if isinstance(x, np.ndarray) else x for x in arrays))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "table", "lengths", "sharpness"),
    [(1, 1, [[0], [0]], [3, 5], 1), (8, 2, np.random.default_rng(0).permutation(80).reshape(2, 40), [631, 17], 3)],
)
def test_both_versions_of_attention(heads, kv_heads, table, lengths, sharpness):
    pools, q = (
        normal(2, np.max(table) + 1, 16, kv_heads, 64, dtype="f16", scale=0.7),
        normal(2, heads, 64, dtype="f16", scale=sharpness),
    )
    arguments = [q, *in_layout(*pools, "vllm"), np.int32(table), np.int32(lengths), 16, np.int32([max(lengths)])]
    workspaces = [np.zeros((2, heads, 2), np.float32)] * 2 + [np.zeros((2, heads, 2, 64), np.float16)]
    first = through_relax(f"{ATTENTION}_v1", arguments, q).numpy()
    for name in f"{ATTENTION}_v2", ATTENTION:
        assert_same_bits(through_relax(name, arguments + workspaces, q).numpy(), first)
    for row, length in enumerate(lengths):
        k, v = (gathered(tensor(pool), torch.tensor(table[row]), length) for pool in pools)
        assert_near(tensor(first[[row]]), attend(tensor(q[[row]]), k, v)[0], 0.001)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_write_and_a_read_leave_other_slots_alone(dtype):
    pools, tokens = normal(2, 2, 16, 3, 8, dtype=dtype), normal(2, 9, 3, 8, dtype=dtype)
    caches, slots = (
        [tvm.runtime.tensor(pool) for pool in in_layout(*pools, "vllm")],
        np.int32([30, 0, 5, 6, 17, 2, 15, 16, -1]),
    )
    returned = through_relax("reshape_and_cache", [*tokens, *caches, slots])
    pools[:, slots[:8] // 16, slots[:8] % 16] = tokens[:, :8]
    for cache, same, expected in zip(caches, returned, in_layout(*pools, "vllm"), strict=True):
        assert same.data_ptr() == cache.data_ptr()
        assert_same_bits(cache.numpy(), expected)
    for read, given in zip(through_relax("reconstruct_from_cache", [*caches, slots[:8]]), tokens, strict=True):
        assert read.data_ptr() % 64 == 0
        assert_same_bits(read.numpy(), given[:8])


def test_allocating_and_copying_blocks():
    caches = through_relax("allocate_kv_cache", [32, 2, 3, 16, 5])
    assert [(tuple(x.shape), str(x.dtype)) for x in caches] == [
        ((5, 3, 4, 16, 8), "float16"),
        ((5, 3, 32, 16), "float16"),
    ] * 2
    contents = [normal(*cache.shape, dtype="f16", seed=seed) for seed, cache in enumerate(caches)]
    for cache, array in zip(caches, contents, strict=True):
        cache.copyfrom(array)
    tvm.get_global_func("tvm.contrib.vllm.copy_blocks")(caches, tvm.runtime.tensor(np.int64([0, 3, 0, 4, 2, 1])))
    for cache, array in zip(caches, contents, strict=True):
        assert_same_bits(cache.numpy(), array[[0, 2, 2, 0, 0]])


@pytest.mark.parametrize(
    ("table", "block_size", "longest", "message"),
    [(1, 16, 5, "not one of the 1 pages"), (0, 8, 5, "block_size"), (0, 16, 4, "max_context_len")],
)
def test_errors_reach_the_caller(table, block_size, longest, message):
    q, caches = normal(1, 1, 8, dtype="f16"), adapter.allocate_kv_cache(8, 1, 1, 16, 1)
    with pytest.raises(ValueError, match=message):
        through_relax(
            f"{ATTENTION}_v1", [q, *caches, np.int32([[table]]), np.int32([5]), block_size, np.int32([longest])], q
        )


def test_the_plain_functions_take_torch_tensors():
    caches, (k, v) = map(torch.from_numpy, adapter.allocate_kv_cache(8, 1, 2, 16, 1)), torch.randn(2, 3, 2, 8).half()
    caches = adapter.reshape_and_cache(k, v, *caches, torch.tensor([4, 5, 6]))
    assert torch.equal(adapter.reconstruct_from_cache(*caches, torch.tensor([4, 5, 6]))[1], v)
