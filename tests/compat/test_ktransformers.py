"""The KTransformers adapter's dense attention, layers and task queue."""

import importlib.util
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from support.blocks import TYPES, random_blocks, values_of
from support.plain_torch import assert_near, attend, gathered, shuffled_table
from support.processes import output_of
from torch.nn import functional

from octavo import reference
from octavo.compat import ktransformers as cpuinfer_ext
from octavo.compat.ktransformers import kvcache
from octavo.cpu.simd import host
from octavo.cpu.simd.x86 import AVX2

GGML_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}


def run(*tasks):
    queue = cpuinfer_ext.CPUInfer(48)
    for task in tasks:
        queue.submit(task)
    queue.sync()


def at(*tensors):
    return [tensor.data_ptr() for tensor in tensors]


def relative_error(actual, expected):
    return (actual.double() - expected).abs().mean() / expected.double().abs().mean()


def new_cache(layers=2, kv_heads=2, heads=4, dim=32, block_len=32, blocks=12, kv_type=kvcache.ggml_type.FP16):
    kinds = kvcache.AnchorType.DYNAMIC, kv_type, kvcache.RetrievalType.LAYER
    return kvcache.KVCache(
        kvcache.KVCacheConfig(layers, kv_heads, heads, dim, block_len, 1, *kinds, 1, 1, 0, blocks, 1, 2)
    )


def test_ten_layers_of_8192_tokens():
    cache, table, lengths = new_cache(10, 8, 32, 128, 128, 512), shuffled_table(1, 512), torch.zeros(1).int()
    (k, v), out, lse = torch.randn(2, 8192, 8, 128).half(), torch.empty(1, 32, 128).half(), torch.empty(1, 32)
    for layer in range(10):
        values = v.roll(layer, 2)
        run(cache.update_kvcache_fp16(*at(k, values), layer, table.data_ptr(), 1, 512, lengths.data_ptr(), 8192))
    lengths += 8192
    for q in (torch.randn(1, 32, 128) / 100).half(), torch.randn(1, 32, 128).half():
        expected, expected_lse = attend(q, k, v)
        for layer in range(10):
            run(cache.attn(*at(q, out, lse), layer, 0, 1, 1, 512, *at(table, lengths), -1, -1, -1))
            assert relative_error(out, expected.roll(layer, 2)) < 0.001
            assert_near(lse, expected_lse.T, 1e-4)


@pytest.mark.parametrize("block_len", [7, 16, 128])
def test_a_prompt_in_two_parts_and_then_decoding(block_len):
    cache, table = new_cache(block_len=block_len, blocks=40), shuffled_table(2, 20)
    (k, v), lengths = torch.randn(2, 2, 20 * block_len, 2, 32).half(), torch.zeros(2).int()
    first = [x[:, :21].contiguous() for x in (k, v)]
    run(cache.update_kvcache_fp16(*at(*first), 1, table.data_ptr(), 2, 20, lengths.data_ptr(), 21))
    assert lengths.tolist() == [0, 0]

    lengths[:], buffers = torch.tensor([21, 9]), [k.clone(), v.clone()]
    for buffer in buffers:
        buffer[0, :21] = buffer[1, :9] = 0
    run(cache.get_and_update_kvcache_fp16(*at(*buffers), 1, table.data_ptr(), 2, 20, lengths.data_ptr(), 50))
    assert torch.equal(torch.stack(buffers), torch.stack([k, v]))

    lengths += 50
    q, out, lse, new = (
        3 * torch.randn(2, 1, 4, 32).half(),
        torch.empty(2, 1, 4, 32).half(),
        torch.empty(2, 1, 4),
        torch.empty(2, 2, 2, 32).half(),
    )
    task = cache.attn_with_kvcache(*at(q, *new, out, lse), 1, 0, 1, 2, 20, *at(table, lengths), -1, 0)
    for step in range(1, 4):
        new[:] = torch.stack([k, v])[:, [0, 1], lengths]
        run(task)
        assert lengths.tolist() == [71 + step, 59 + step]
        for b, length in enumerate(lengths):
            assert_near(out[b], attend(q[b], k[b, :length], v[b, :length])[0], 2e-3)

    read = torch.full((2, *k.shape), 7).half()
    run(cache.get_kvcache_fp16(*read, 1, table, 2, 20, lengths))  # arrays serve as well as addresses
    assert torch.equal(read[:, 1, :62], torch.stack([k, v])[:, 1, :62])
    assert (read[:, 1, 62:] == 7).all()
    run(
        cache.clear_kvcache_all_layers(table[:1], lengths[:1], 1, 20),
        cache.get_kvcache_fp16(*read, 1, table, 2, 20, lengths),
    )
    assert not read[:, 0, :74].any()
    assert torch.equal(read[0, 1, :62], k[1, :62])


def test_each_of_several_queries_has_its_own_row_of_the_table():
    cache, (k, v) = new_cache(), torch.randn(2, 12, 32, 2, 32).half()
    run(cache.update_kvcache_fp16(k, v, 0, torch.arange(12).int(), 1, 12, torch.zeros(1).int(), 384))
    q, table, lengths = 40 * torch.randn(4, 4, 32).half(), shuffled_table(4, 3), torch.tensor([96, 0, 33, 5]).int()
    out, lse = torch.empty_like(q), torch.empty(4, 4)
    run(cache.attn(q, out, lse, 0, 0, 2, 2, 3, table, lengths, 1, 1, 1))  # which picks every block
    for row, length in enumerate(lengths):
        expected, expected_lse = attend(q[[row]], gathered(k, table[row], length), gathered(v, table[row], length))
        assert_near(out[[row]], expected, 2e-3)
        assert_near(lse[row], expected_lse[:, 0], 1e-3)


def test_a_failed_task_writes_nothing_and_leaves_the_queue_usable():
    cache, queue, table, lengths = (
        new_cache(),
        cpuinfer_ext.CPUInfer(2),
        torch.tensor([[0, 1, 12]]).int(),
        torch.tensor([64]).int(),
    )
    q, k, out, lse = torch.ones(4, 32).half(), torch.ones(2, 32).half(), torch.full((4, 32), 7).half(), torch.empty(4)
    for topk, message in (-1, "is 12"), (0, "is 12"):
        queue.submit(cache.attn_with_kvcache(q, k, k, out, lse, 0, 0, 1, 1, 3, table, lengths, topk, -1))
        with pytest.raises(ValueError, match=message):
            queue.sync()
    assert lengths.item() == 64
    assert (out == 7).all()
    queue.submit(cache.attn(q, out, lse, 0, 0, 1, 1, 3, table, lengths, -1, -1, -1))
    queue.sync()
    assert not out.any()


def test_what_can_be_checked_is_checked_when_the_task_is_made():
    cache, numbers, x = new_cache(), torch.zeros(1).int(), torch.ones(4, 32).half()
    for call, message in [
        (lambda: cache.update_kvcache_fp16(0, x, 0, numbers, 1, 1, numbers, 1), "k_in is a null address"),
        (lambda: cache.update_kvcache_fp16(x, x, 0, -8, 1, 1, numbers, 1), "block_table is -0x8"),
        (lambda: cache.update_kvcache_fp16(x, x, 2, numbers, 1, 1, numbers, 1), "layer"),
        (lambda: cache.update_kvcache_fp16(x, x, 0, numbers, 1, 1, numbers, 3), "hold at least"),
        (lambda: cache.update_kvcache_fp16(x.T, x, 0, numbers, 1, 1, numbers, 1), "contiguous"),
        (lambda: cache.attn(x, x, x.data_ptr(), 0, 0, 1, 1, 1, numbers, numbers, -1, 0, 0), "attn_lse overlaps"),
        (lambda: new_cache(kv_type=12), "kv_type"),
        (lambda: new_cache(block_len=7, kv_type=kvcache.ggml_type.Q8_0), "block_len"),
        (lambda: cpuinfer_ext.CPUInfer(2).submit(print), "task must"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_the_total_length_is_a_plain_number():
    (cache := new_cache()).update_cache_total_len(77)
    assert cache.get_cache_total_len() == 77


@pytest.mark.parametrize(
    ("hidden", "inner", "dtypes"),
    [(5120, 3072, [torch.float16] * 3), (96, 40, [torch.bfloat16, torch.float16, torch.float32])],
)
def test_mlp(hidden, inner, dtypes):
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    gate, up, down = weights = [torch.randn(shape).to(dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    config = cpuinfer_ext.mlp.MLPConfig(hidden, inner, 32, 10, *at(*weights), *map(GGML_TYPES.get, dtypes), 1)
    mlp, x, out = cpuinfer_ext.mlp.MLP(config), (torch.randn(30, hidden) / 100).half(), torch.empty(30, hidden).half()
    run(mlp.warm_up(), mlp.forward(30, *at(x, out)))
    expected = functional.silu(x.float() @ gate.float().T) * (x.float() @ up.float().T) @ down.float().T
    assert relative_error(out, expected) < (0.005 if torch.bfloat16 in dtypes else 0.001)  # bf16's dot rounds x


@pytest.mark.parametrize("dtype", GGML_TYPES)
def test_linear_tasks_read_their_memory_when_they_run(dtype):
    weight, x = torch.randn(48, 48).to(dtype), torch.zeros(3, 48).to(dtype)
    config = cpuinfer_ext.linear.LinearConfig(48, 48, 32, 1, weight.data_ptr(), GGML_TYPES[dtype], GGML_TYPES[dtype])
    task = cpuinfer_ext.linear.Linear(config).forward(3, *at(x, x))
    expected = x.normal_().double() @ weight.double().T @ weight.double().T
    run(task, task)
    assert relative_error(x, expected) < 0.005


@pytest.mark.parametrize("name", TYPES)
def test_linear_on_each_quantised_type(name):
    blocks, x, out = random_blocks(name, 40, 256), torch.randn(3, 256), torch.empty(3, 40)
    ggml_type = gguf.GGMLQuantizationType[name.upper()].value
    config = cpuinfer_ext.linear.LinearConfig(256, 40, 32, 1, blocks.ctypes.data, ggml_type, 0)
    run(cpuinfer_ext.linear.Linear(config).forward(3, *at(x, out)))
    assert relative_error(out, x @ torch.from_numpy(values_of(blocks, name)).T) < 0.01


@pytest.mark.parametrize(("width", "ggml_type", "message"), [(256, 16, "proj_type is 16"), (96, 12, "96 inputs")])
def test_a_weight_type_that_cannot_serve(width, ggml_type, message):
    with pytest.raises(ValueError, match=message):
        cpuinfer_ext.linear.Linear(cpuinfer_ext.linear.LinearConfig(width, 1, 32, 1, torch.ones(256), ggml_type, 0))


class Experts:
    """Six tokens, each with two of four experts, whose three matrices have three types."""

    def __init__(self):
        shapes = {"q4_k": (4, 64, 256), "q6_k": (4, 64, 256), "q8_0": (4, 256, 64)}
        self.blocks = {name: random_blocks(name, *shape) for name, shape in shapes.items()}
        self.fields = *(blocks.ctypes.data for blocks in self.blocks.values()), 12, 14, 8, 0
        self.ids, self.weights = torch.arange(12).reshape(6, 2) % 5 - 1, torch.rand(6, 2)
        self.x, self.out = torch.randn(6, 256), torch.ones(6, 256)
        self.addresses = at(self.ids, self.weights, self.x, self.out)

    def expected(self, ids, activation="silu"):
        matrices = (values_of(blocks, name) for name, blocks in self.blocks.items())
        return torch.from_numpy(reference.moe(self.x, *matrices, ids, self.weights, activation))


@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_moe(activation):
    case, count = Experts(), torch.tensor([4]).int()
    moe = cpuinfer_ext.moe.MOE(cpuinfer_ext.moe.MOEConfig(4, 2, 256, 64, 32, 10, 1, activation == "silu", *case.fields))
    run(moe.warm_up(), moe.forward(6, 2, *case.addresses, count.data_ptr()))
    assert (case.out[4:] == 1).all()
    run(moe.forward(6, 2, *case.addresses))
    assert relative_error(case.out, case.expected(case.ids, activation)) < 0.02
    case.ids[5, 1] = 4
    with pytest.raises(ValueError, match="4"):
        run(moe.forward(6, 2, *case.addresses))


def test_moe_as_kt_kernel_calls_it():
    case, count, on_gpu = Experts(), torch.zeros(1).int(), torch.tensor([False, False, True, False])
    config = cpuinfer_ext.moe.MOEConfig(4, 2, 256, 64, on_gpu.data_ptr())
    names = "gate_proj", "up_proj", "down_proj", "gate_type", "up_type", "down_type", "hidden_type"
    vars(config).update(zip(names, case.fields, strict=True), pool=cpuinfer_ext.CPUInfer(2).backend_, max_len=1)
    moe = cpuinfer_ext.moe.MOE(config)
    task = moe.forward_task(count.data_ptr(), 2, *case.addresses, True)
    count[0] = 6
    with pytest.raises(ValueError, match="load_weights_task"):
        run(task)
    run(moe.load_weights_task(), moe.warm_up_task(), task)
    assert relative_error(case.out - 1, case.expected(np.where(case.ids == 2, -1, case.ids))) < 0.02

    for order in torch.arange(4), torch.arange(4).int():
        run(moe.load_weights_task(order.data_ptr()), moe.load_weights_task(order))
        with pytest.raises(ValueError, match="in order"):
            moe.load_weights_task(order.add_(1).data_ptr())
    config.swiglu_limit = 7.0
    with pytest.raises(ValueError, match="swiglu_limit"):
        cpuinfer_ext.moe.MOE(config)


_BOTH_LIBRARIES = """
import importlib.util, os, sys, torch
from octavo.bench.cases import random_matrices
from octavo.compat import ktransformers
from octavo.formats import GGML_TYPES
from numpy.random import default_rng

real = importlib.util.module_from_spec(importlib.util.spec_from_file_location("kt_kernel_ext", sys.argv[1]))
types, results = (12, 12, 14), []
blocks = [random_matrices(default_rng(seed), GGML_TYPES[kind], 4, 256, 256) for seed, kind in enumerate(types)]
torch.manual_seed(0)
skipped, ids = torch.tensor([0, 0, 1, 0]).bool(), torch.tensor([[0, 1], [2, 3], [3, 0]] * 5)
count, weights, x = torch.tensor([15]).int(), torch.rand(15, 2), torch.randn(15, 256).bfloat16()
for module in real, ktransformers:
    queue, config = module.CPUInfer(1), module.moe.MOEConfig(4, 2, 256, 256, skipped.data_ptr())
    config.pool, config.m_block = queue.backend_, 32
    config.group_min_len, config.group_max_len, config.max_len = 10, 64, 64
    config.gate_proj, config.up_proj, config.down_proj = (each.ctypes.data for each in blocks)
    config.gate_type, config.up_type, config.down_type, config.hidden_type = *types, 30
    moe, out = module.moe.MOE(config), torch.zeros_like(x)
    queue.submit(moe.load_weights_task())
    for adding in False, True:
        queue.submit(moe.forward_task(count.data_ptr(), 2, *(t.data_ptr() for t in (ids, weights, x, out)), adding))
    queue.sync()
    results.append(out.float())
print(float((results[0] - results[1]).abs().mean() / results[0].abs().mean()))
sys.stdout.flush()
os._exit(0)  # before its destructors print anything
"""


def test_moe_agrees_with_kt_kernel_itself():
    """kt-kernel runs in another process, as its threads pin themselves to cores."""
    package = importlib.util.find_spec("kt_kernel")
    if not package or AVX2 not in host.runnable_targets():
        pytest.skip("needs kt-kernel, and AVX2")
    [library] = Path(package.origin).parent.glob("*avx2*.so")
    assert float(output_of(_BOTH_LIBRARIES, library).split()[-1]) < 0.03
