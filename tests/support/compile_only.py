"""Compile the kernels of a range of calls, for a GPU that is not there.

Run it as a program, with the GPU's compute capability (such as 90) and optionally the names of some calls. It prints
JSON with each kernel that would run: its call, its name, its tensor-core instruction and its shared memory.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import octavo
from octavo import arrays, devices
from octavo.gpu import launch
from octavo.gpu.attention import launches

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def zeros(*shape, dtype=F16):
    return torch.zeros(shape, dtype=dtype)


def cached(dtype, tokens, q_dtype=F16, dim=128, settings=None, kind=octavo.KVCache, **options):
    cache = kind(1, 2, dim, 1024, dtype, **settings or {})
    sequence = cache.new_sequence()
    step = cache.extend([sequence], [tokens])
    k = zeros(tokens, 2, dim)
    cache.write(0, k, k[..., : cache.value_dim], step)
    octavo.attention(zeros(tokens, 8, dim, dtype=q_dtype), cache, 0, step, **options)
    cache.read(0, sequence)


def paged(layout, tokens, key_shape, value_shape=None):
    x = zeros(tokens, 2, 128)
    pools = zeros(9, *key_shape), zeros(9, *(value_shape or key_shape))
    page_table = [[1] * 9]
    octavo.append_tokens(x, x, *pools, page_table, [tokens], layout)
    octavo.paged_attention(x, *pools, page_table, [tokens], layout)


def sharded():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    cached("f16", 1, kind=octavo.distributed.ShardedKVCache, mask=zeros(80, dtype=torch.bool), **BIASES)


def others():
    x, pool = zeros(3, 2, 64), zeros(2, 8, 2, 64)
    octavo.copy_pages([pool], [0], [1])
    octavo.merge_states([octavo.rope(x, x[0, :, :16], x[0, :, :16], [1, 0, 1])] * 2, [x[..., 0].float()] * 2)
    for activation in "silu", "gelu", "gelu_tanh", "relu":
        octavo.MLP(*zeros(3, 64, 64), activation)(octavo.rms_norm(x, x[0, 0]))


BIASES = {"softcap": 9, "alibi_slopes": zeros(8), "sinks": zeros(8), "return_lse": True}
MLA = {"value_dim": 512, "values_in_keys": True}
CALLS = {"others": others, "decode sharded": sharded}
for phase, n in ("decode", 1), ("prefill", 70):
    CALLS |= {
        f"{phase} f16": lambda n=n: cached("f16", n),
        f"{phase} bf16": lambda n=n: cached("bf16", n, BF16),
        f"{phase} int8": lambda n=n: cached("int8", n, BF16),
        f"{phase} f32": lambda n=n: cached("f32", n, F32),
        f"{phase} f32 queries": lambda n=n: cached("f16", n, F32),
        f"{phase} biased": lambda n=n: cached("f16", n, mask=zeros(n, 8, 80, dtype=F32), **BIASES),
        f"{phase} masked": lambda n=n: cached("bf16", n, BF16, 80, mask=zeros(80, dtype=torch.bool)),
        f"{phase} 256": lambda n=n: cached("f16", n, dim=256),
        f"{phase} MLA": lambda n=n: cached("f16", n, dim=576, settings=MLA),
        f"{phase} NHD": lambda n=n: paged("NHD", n, (16, 2, 128)),
        f"{phase} HND": lambda n=n: paged("HND", n, (2, 24, 128)),
        f"{phase} vllm": lambda n=n: paged("vllm", n, (2, 16, 16, 8), (2, 128, 16)),
    }
CALLS["prefill 1024"] = lambda: cached("f16", 70, dim=1024)


def main(architecture, names):
    target = GPUTarget("cuda", architecture, 32)
    compiled = []
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    arrays.require_triton = devices.require_triton = lambda device: None
    launches.chip_of = lambda device: launch.Chip(108, SHARED_BYTES[architecture], architecture // 10)
    launch.captured_by_torch = lambda: False
    run = triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        kernel = run(self, *arguments, **options | {"warmup": True})
        instruction = next((name for name in ("wgmma", "mma.sync") if name in kernel.asm["ptx"]), None)
        compiled.append(
            {"call": call, "name": kernel.name, "instruction": instruction, "shared_bytes": kernel.metadata.shared}
        )

    triton.JITFunction.run = compile_only
    for call in names or CALLS:
        CALLS[call]()
    print(json.dumps(compiled))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
