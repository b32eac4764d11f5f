"""OpenVINO's paged attention and matrix products."""

# ruff: noqa: E402
import sys

sys.modules["openvino.tools.ovc"] = None  # importing OpenVINO would otherwise send a telemetry event

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino.op import _PagedAttentionExtension

from octavo.bench.cases import AttentionCase, Case, MlpCase
from octavo.cpu.runtime.cores import thread_count
from octavo.formats import BF16, F16, F32, Format, Quantised, QuantisedKV
from octavo.ggml import take_apart
from peers import Variant, page_counts, tensor

_PAGE_SIZE = 32
_core = ov.Core()
HAS_BF16 = "BF16" in _core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _type(element: Format) -> ov.Type:
    return getattr(ov.Type, element.name.replace("int", "u"))


def _arithmetic(case: Case) -> Format:
    """The precision that OpenVINO is told to compute in."""
    return BF16 if (case.stored is BF16 or isinstance(case.stored, QuantisedKV)) and HAS_BF16 else F32


def _copy_in(array: np.ndarray, element: Format) -> ov.Tensor:
    result = ov.Tensor(_type(element), array.shape)
    result.data.view(element.dtype)[:] = array
    return result


def _request(output: Any, parameters: list, arithmetic: Format, **settings: Any) -> ov.InferRequest:
    settings |= {"INFERENCE_NUM_THREADS": thread_count(), "NUM_STREAMS": 1, "ENABLE_CPU_PINNING": False}
    model = ov.Model([output.output(0)], parameters)
    compiled = _core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": _type(arithmetic), **settings})
    return compiled.create_infer_request()


def _infer(request: ov.InferRequest, *caches: ov.Tensor) -> None:
    for index, cache in enumerate(caches, start=3):
        request.set_input_tensor(index, cache)
    ov._pyopenvino.InferRequest.infer(request, {}, True, False)  # skips the wrapper's dispatch and copies


def _variant(name: str, calls: list, request: ov.InferRequest, element: Format) -> Variant:
    return Variant(name, calls, lambda: (calls[0](), tensor(request.get_output_tensor(0).data.view(element.dtype)))[1])


def _attention_request(case: AttentionCase, arithmetic: Format, cached: Format) -> ov.InferRequest:
    widths = case.heads * case.dim, case.kv_heads * case.dim, case.kv_heads * case.value_dim
    inputs = [ops.parameter([-1, width], _type(arithmetic)) for width in widths]
    inputs += [ops.parameter([-1] * 4, ov.Type.dynamic, name=f"{kind}_cache.0") for kind in ("key", "value")]
    inputs += [ops.parameter([-1], ov.Type.i32) for _ in range(4)]
    longest = ops.parameter([], ov.Type.i32)
    # The features that are not in use still take an argument each: a zero, or an empty array.
    zero, ints, floats = np.int32(0), np.zeros(0, np.int32), np.zeros(0, np.float32)
    before = [np.float32(case.dim**-0.5), np.int32(case.window or 0), case.slopes if case.alibi else floats]
    after = [*[ints] * 3, floats, floats, zero, zero, floats.reshape(0, 0, 0, 0), zero, *[ints] * 4]
    after += [np.zeros(0, np.uint8), ints]
    nodes = [*inputs, *map(ops.constant, before), longest, *map(ops.constant, after)]
    node = _PagedAttentionExtension([node.output(0) for node in nodes])
    for kind, size in ("k", case.dim), ("v", case.value_dim):
        node.get_rt_info()[f"num_{kind}_heads"] = case.kv_heads
        node.get_rt_info()[f"{kind}_head_size"] = size
    return _request(node, [*inputs, longest], arithmetic, KV_CACHE_PRECISION=_type(cached))


def _feed(request: ov.InferRequest, arithmetic: Format, rows: list[np.ndarray], past: Any, new: Any) -> None:
    """Set the inputs for sequences in consecutive pages, with `past` and `new` tokens each.

    `rows` are q, k and v for the new tokens, which the op itself appends to the cache.
    """
    lengths = np.add(past, new)
    pages = np.cumsum([0, *-(-lengths // _PAGE_SIZE)])
    for index, each in enumerate(rows):
        request.set_input_tensor(index, _copy_in(each.reshape(len(each), -1), arithmetic))
    for index, numbers in enumerate([past, np.cumsum([0, *new]), range(pages[-1]), pages, max(lengths)], 5):
        request.set_input_tensor(index, ov.Tensor(np.array(numbers, np.int32)))


def attention(case: AttentionCase) -> Iterator[Variant]:
    if case.masked:
        return
    arithmetic = _arithmetic(case)
    q, k, v = case.data()
    ends = np.cumsum(case.lengths)
    cached = case.stored
    if cached in (F16, BF16):  # OpenVINO refuses a bf16 cache on a CPU without bf16 instructions
        cached = BF16 if arithmetic is BF16 else F16
    request = _attention_request(case, arithmetic, cached)
    pages = sum(page_counts(case, _PAGE_SIZE))

    def new_pools() -> list[ov.Tensor]:
        inputs = request.get_compiled_model().inputs[3:5]
        return [
            ov.Tensor(each.element_type, [pages, *(size.get_length() for size in list(each.partial_shape)[1:])])
            for each in inputs
        ]

    # Only the op knows its quantised layouts, so it fills the pools, with each page as a short prompt.
    filled = new_pools()
    sizes = [min(_PAGE_SIZE, n - start) for n in case.lengths for start in range(0, n, _PAGE_SIZE)]
    _feed(request, arithmetic, [np.zeros((len(k), *q.shape[1:]), np.float32), k, v], [0] * pages, sizes)
    _infer(request, *filled)
    new_tokens = (ends[:, None] - np.arange(case.queries, 0, -1)).ravel()
    counts = [case.queries] * len(ends)
    _feed(request, arithmetic, [q, k[new_tokens], v[new_tokens]], np.subtract(case.lengths, counts), counts)
    calls = [partial(_infer, request, *new_pools()) for _ in range(case.work.copies)]
    for call in calls:
        for source, copy in zip(filled, call.args[1:], strict=True):
            source.copy_to(copy)
    yield _variant(f"{arithmetic.name} arithmetic", calls, request, arithmetic)


def _compressed(blocks: np.ndarray, element: Quantised) -> Any:
    """Q8_0 or Q4_0 as OpenVINO's compressed weights: unsigned codes in groups of 32, with f16 scales."""
    parts = take_apart(blocks, element)
    shape = [len(blocks), blocks.shape[1] // element.ggml_bytes, 32]
    kind, zero = (ov.Type.u8, 128) if element.signed else (ov.Type.u4, 8)
    codes = parts.codes.ravel()
    stored = ov.Tensor(kind, shape)
    stored.data.reshape(-1)[:] = codes ^ 128 if element.signed else codes[::2] | codes[1::2] << 4
    operands = (
        ops.convert(x, ov.Type.f16) for x in (ops.constant(stored), ops.constant(np.full((1, 1, 1), zero), kind))
    )
    scales = ops.constant(parts.header.copy().view(np.float16).reshape(*shape[:2], 1))
    return ops.reshape(ops.multiply(ops.subtract(*operands), scales), [shape[0], shape[1] * 32], False)


def mlp(case: MlpCase) -> Iterator[Variant]:
    if isinstance(case.stored, Quantised) and case.stored.name not in ("q8_0", "q4_0"):
        return
    yield _mlp(case, _arithmetic(case))
    if isinstance(case.stored, Quantised) and HAS_BF16:
        yield _mlp(case, BF16)


def _mlp(case: MlpCase, arithmetic: Format) -> Variant:
    x, gate, up, down = case.data()
    requests = []

    def linear(rows: Any, weight: np.ndarray) -> Any:
        quantised = isinstance(case.stored, Quantised)
        matrix = _compressed(weight, case.stored) if quantised else ops.constant(_copy_in(weight, case.stored))
        return ops.matmul(rows, ops.convert(matrix, ov.Type.f32), False, True)

    for _ in range(case.work.copies):
        rows = ops.parameter([-1, case.hidden], ov.Type.f32)
        out = linear(ops.multiply(ops.swish(linear(rows, gate)), linear(rows, up)), down)
        requests.append(_request(out, [rows], arithmetic))
        requests[-1].set_input_tensor(0, _copy_in(x, F32))
    return _variant(f"{arithmetic.name} arithmetic", [partial(_infer, each) for each in requests], requests[0], F32)
