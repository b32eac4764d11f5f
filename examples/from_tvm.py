"""A Relax module, built for the CPU, that calls vLLM's attention."""

import numpy as np
import tvm
from tvm import relax

import octavo.compat.tvm

octavo.compat.tvm.register()  # the one line that is new

query, key, value = np.random.randn(3, 1, 4, 64).astype(np.float16)
# Heads of 64, one layer, four heads, and two blocks of 16 tokens. Slot 16 is the first of block 1.
caches = tvm.get_global_func("tvm.contrib.vllm.allocate_kv_cache")(64, 1, 4, 16, 2)
slot, table, length = (tvm.runtime.tensor(np.int32(numbers)) for numbers in ([16], [[1]], [1]))
tvm.get_global_func("tvm.contrib.vllm.reshape_and_cache")(*map(tvm.runtime.tensor, (key, value)), *caches, slot)

inputs = [tvm.runtime.tensor(query), *caches, table, length]
builder = relax.BlockBuilder()
names = "query", "key_cache", "value_cache", "block_tables", "context_lens"
parameters = [relax.Var(name, relax.TensorType(x.shape, x.dtype)) for name, x in zip(names, inputs, strict=True)]
with builder.function("main", parameters):
    arguments = [*parameters, relax.prim_value(16), relax.const(np.int32([16]))]  # block_size, max_context_len
    name = "tvm.contrib.vllm.single_query_cached_kv_attention_v1"
    result = relax.TensorType(query.shape, "float16")
    builder.emit_func_output(builder.emit(relax.call_dps_packed(name, arguments, result)))

out = relax.VirtualMachine(tvm.compile(builder.get(), "llvm"), tvm.cpu())["main"](*inputs).numpy()
assert np.array_equal(out, value)
print("Attention to one token gave that token's value")
