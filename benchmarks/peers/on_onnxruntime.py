"""ONNX Runtime's grouped-query attention, on int8 and int4 caches with a scale for each channel."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read on import

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnxruntime
from onnx import helper

from octavo.bench.cases import AttentionCase
from octavo.cpu.runtime.cores import thread_count
from octavo.formats import QuantisedKV
from peers import Variant, tensor

_INPUTS = ["q", "k", "v", "past_k", "past_v", "last", "total", *[""] * 5, "k_scale", "v_scale"]
onnxruntime.set_global_thread_pool_sizes(thread_count(), 1)  # or each session's own threads would spin


def _quantised(tokens: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes as [1, heads, tokens, dim], with two to a byte for int4, and each channel's scale."""
    numbers = np.ascontiguousarray(tokens.swapaxes(0, 1)[None], np.float32)
    scales = abs(numbers).max(2, keepdims=True) / (2 ** (bits - 1) - 1)
    codes = (numbers / scales).round().astype(np.int8)
    return codes if bits == 8 else ((codes[..., ::2] + 8) | (codes[..., 1::2] + 8) << 4).view(np.uint8), scales


def _described(arrays: dict[str, np.ndarray]) -> list:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]


def _outputs(inputs: dict[str, np.ndarray], out: np.ndarray) -> dict[str, np.ndarray]:
    return {"out": out, "present_k": inputs["past_k"], "present_v": inputs["past_v"]}  # so it appends in place


def _bound(session: onnxruntime.InferenceSession, inputs: dict[str, np.ndarray], out: np.ndarray) -> partial:
    binding = session.io_binding()
    for bind, arrays in (binding.bind_input, inputs), (binding.bind_output, _outputs(inputs, out)):
        for name, x in arrays.items():
            bind(name, "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)
    return partial(lambda *_: session.run_with_iobinding(binding), inputs, out)  # keeps the bound arrays alive


def attention(case: AttentionCase) -> Iterator[Variant]:
    if len(case.lengths) > 1 or not isinstance(case.stored, QuantisedKV) or case.dim % 8 or case.dim != case.value_dim:
        return
    if any(option is not None for option in case.options.values()):
        return
    [length] = case.lengths
    bits = int(case.stored.bits)
    q, k, v = case.data()
    inputs = {
        name: np.float32(x[-case.queries :]).reshape(1, case.queries, -1)
        for name, x in zip("qkv", (q, k, v), strict=True)
    }
    inputs |= {"last": np.int32([length - 1]), "total": np.int32([length])}
    for name, tokens in ("k", k), ("v", v):
        inputs[f"past_{name}"], inputs[f"{name}_scale"] = _quantised(tokens, bits)
    out = np.empty_like(inputs["q"])
    settings = {"num_heads": case.heads, "kv_num_heads": case.kv_heads}
    settings |= {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "kv_cache_bit_width": bits}
    node = helper.make_node(
        "GroupQueryAttention", _INPUTS, list(_outputs(inputs, out)), domain="com.microsoft", **settings
    )
    graph = helper.make_graph([node], "attention", _described(inputs), _described(_outputs(inputs, out)))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    pasts = ({name: inputs[name].copy() for name in ("past_k", "past_v")} for _ in range(case.work.copies))
    calls = [_bound(session, inputs | past, out) for past in pasts]
    yield Variant(case.stored.name, calls, lambda: (calls[0](), tensor(out))[1])
