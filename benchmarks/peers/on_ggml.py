"""ggml, the kernels of llama.cpp, through its C interface."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_float, c_int, c_int64, c_void_p
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch

from octavo.bench.cases import AttentionCase, MlpCase, MoeCase
from octavo.cpu.runtime.cores import thread_count
from octavo.formats import GGML_TYPES, INT4, INT8, Format, Quantised
from octavo.ggml import quantise
from peers import Variant, tensors, within_window

LLAMA_CPP = Path(__file__).parents[2] / "build/llama.cpp"

_library = ctypes.CDLL(str(LLAMA_CPP / "build/bin/libggml-cpu.so"))
_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30, torch.int32: 26}
_REPACKED = {"q4_0", "q4_k", "iq4_nl"}  # the types that ggml repacks on x86
if _library.ggml_cpu_has_avx512():
    _REPACKED.add("q2_k")
_QUANTISED_CACHE_TYPES = {INT8: GGML_TYPES[8], INT4: GGML_TYPES[2]}  # Q8_0 and Q4_0
_MOST_UNFUSED_QUERIES = 256
_FP32_SUMS = 10  # ggml's code for fp32 accumulation, which llama.cpp asks for too


class _ContextSettings(ctypes.Structure):
    _fields_ = (("size", c_int64), ("buffer", c_void_p), ("no_alloc", c_bool))


def _ggml(name: str, *args: Any) -> c_void_p:
    """Call the C function `ggml_NAME`, passing Python's integers as int64 and returning a pointer."""
    function = getattr(_library, f"ggml_{name}")
    function.restype = c_void_p
    return c_void_p(function(*(c_int64(arg) if isinstance(arg, int) else arg for arg in args)))


def _repacking_buffer_type() -> c_void_p:
    function = _library._Z35ggml_backend_cpu_repack_buffer_typev
    function.restype = c_void_p
    return c_void_p(function())


_silence = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_void_p)(lambda *_: None)
_library.ggml_log_set(_silence, None)
_backend = _ggml("backend_cpu_init")
_ggml("backend_cpu_set_n_threads", _backend, c_int(thread_count()))


class _Graph:
    """One call's tensors and nodes."""

    def __init__(self) -> None:
        self._context = _ggml("init", _ContextSettings(size=4 << 20, buffer=None, no_alloc=True))
        self._contents: list[tuple[c_void_p, torch.Tensor]] = []  # constants to copy in once they have memory

    def node(self, name: str, *args: Any) -> c_void_p:
        return _ggml(name, self._context, *args)

    def constant(self, values: torch.Tensor, stored: Format | None = None) -> c_void_p:
        kind = _TYPES.get(values.dtype)
        sizes = [*reversed(values.shape), 1][:3]  # ggml lists the innermost axis first
        if isinstance(stored, Quantised):
            kind = stored.ggml_id
            sizes[0] = sizes[0] // stored.ggml_bytes * stored.block  # from a row's bytes to its weights
        node = self.node("new_tensor_3d", c_int(kind), *sizes)
        self._contents.append((node, values.contiguous()))
        return node

    def finish(self, outputs: list[c_void_p]) -> "_Graph":
        self._outputs = outputs
        self._graph = self.node("new_graph")
        for output in outputs:
            _ggml("build_forward_expand", self._graph, output)
        return self.allocate(_ggml("backend_cpu_buffer_type"))

    def allocate(self, buffer_type: c_void_p) -> "_Graph":
        buffer = self.node("backend_alloc_ctx_tensors_from_buft", buffer_type)
        weakref.finalize(self, _ggml, "backend_buffer_free", buffer)
        while self._contents:
            node, values = self._contents.pop()
            _ggml("backend_tensor_set", node, values.data_ptr(), 0, values.nbytes)
        return self

    def __call__(self) -> None:
        _library.ggml_backend_graph_compute(_backend, self._graph)

    def result(self, elements: int) -> torch.Tensor:
        self()
        result = torch.empty(len(self._outputs), elements)
        for output, row in zip(self._outputs, result, strict=True):
            _ggml("backend_tensor_get", output, row.data_ptr(), 0, row.nbytes)
        return result


def _mask(case: AttentionCase, length: int, bias: torch.Tensor | None) -> tuple[torch.Tensor, c_float]:
    """Return an additive mask, which ggml multiplies by each head's slope, and the `max_bias` that gives the slopes."""
    distances = torch.arange(length) - torch.arange(length - case.queries, length)[:, None]
    mask = distances if case.alibi else torch.zeros_like(distances)
    if bias is not None:
        mask = mask + bias
    return mask.half(), c_float(8 if case.alibi else 0)


def _fused(
    graph: _Graph, case: AttentionCase, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: Any
) -> c_void_p:
    """Attention by ggml's flash-attention kernel."""
    added, max_bias = _mask(case, k.shape[1], bias)
    mask = graph.constant(added) if bias is not None or case.alibi else None
    stored = _QUANTISED_CACHE_TYPES.get(case.stored)
    if stored:
        k, v = (torch.from_numpy(quantise(x.numpy(), stored)) for x in (k, v))
    operands = graph.constant(q.float()), graph.constant(k, stored), graph.constant(v, stored), mask
    node = graph.node("flash_attn_ext", *operands, c_float(case.dim**-0.5), max_bias, c_float(0))
    _ggml("prec_set_acc", node, c_int(_FP32_SUMS))
    return node


def _two_products(
    graph: _Graph, case: AttentionCase, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: Any
) -> c_void_p:
    """Attention as two GEMMs and a softmax. A group's heads are the rows, and keys are padded for the fast path."""
    length = k.shape[1]
    rows = q.float().view(case.kv_heads, -1, case.dim)
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, -length % 32)) for x in (k, v))
    added, max_bias = _mask(case, length, bias)
    padded = torch.nn.functional.pad(added, (0, -length % 32), value=-torch.inf).repeat(case.heads // case.kv_heads, 1)
    scores = graph.node("mul_mat", graph.constant(k), graph.constant(rows))
    mask = graph.constant(padded) if length % 32 or case.alibi or bias is not None else None
    weights = graph.node("soft_max_ext", scores, mask, c_float(case.dim**-0.5), max_bias)
    return graph.node("mul_mat", graph.constant(v.transpose(1, 2)), weights)


def attention(case: AttentionCase) -> Iterator[Variant]:
    sequences = within_window(case)
    is_quantised = case.stored in _QUANTISED_CACHE_TYPES
    ways = {"flash": _fused}
    if is_quantised and (case.dim % 32 or case.value_dim % 32):
        return
    # Once a group's heads are rows, ggml would give ALiBi's slopes to KV heads and not to query heads. For long
    # prompts, llama.cpp uses only the fused kernel.
    if not (is_quantised or case.queries > _MOST_UNFUSED_QUERIES or (case.alibi and case.heads > case.kv_heads)):
        ways["two products"] = _two_products
    for name, attend in ways.items():
        graphs = [_Graph() for _ in range(case.work.copies)]
        calls = [graph.finish([attend(graph, case, *sequence) for sequence in sequences]) for graph in graphs]

        def result(graph: _Graph = graphs[0], by_head: bool = attend is _two_products) -> torch.Tensor:
            numbers = graph.result(case.queries * case.heads * case.value_dim)
            return numbers.view(len(sequences), case.heads, case.queries, -1).transpose(1, 2) if by_head else numbers

        yield Variant(name, calls, result)


def _gated(case: MlpCase | MoeCase, build: Callable[..., c_void_p]) -> Iterator[Variant]:
    """Yield the variant of a gated layer. `build` takes a graph, the activations and the three weights."""
    x, *weights = tensors(case)
    repack = case.stored.name in _REPACKED and not (case.hidden % 8 or case.intermediate % 8)
    graphs = [_Graph() for _ in range(case.work.copies)]
    for graph in graphs:
        store = _Graph()  # the weights need a buffer of their own, to be repacked
        graph.store = store  # keeps that buffer alive
        nodes = [store.constant(weight, case.stored) for weight in weights]
        store.allocate(_repacking_buffer_type() if repack else _ggml("backend_cpu_buffer_type"))
        graph.finish([build(graph, x.float(), *nodes)])
    yield Variant("repacked" if repack else "plain", graphs, partial(graphs[0].result, x.numel()))


def mlp(case: MlpCase) -> Iterator[Variant]:
    def build(graph: _Graph, x: torch.Tensor, gate: c_void_p, up: c_void_p, down: c_void_p) -> c_void_p:
        rows = graph.constant(x)
        hidden = graph.node("swiglu_split", graph.node("mul_mat", gate, rows), graph.node("mul_mat", up, rows))
        return graph.node("mul_mat", down, hidden)

    return _gated(case, build)


def moe(case: MoeCase) -> Iterator[Variant]:
    """The mixture as llama.cpp builds it, starting after the routing."""
    ids, shares = map(torch.from_numpy, case.routing())

    def build(graph: _Graph, x: torch.Tensor, gate: c_void_p, up: c_void_p, down: c_void_p) -> c_void_p:
        rows = graph.constant(x[:, None])
        chosen = graph.constant(ids.int())
        row_bytes = 4 * case.hidden
        hidden = graph.node("swiglu_split", *(graph.node("mul_mat_id", each, rows, chosen) for each in (gate, up)))
        terms = graph.node("mul", graph.node("mul_mat_id", down, hidden, chosen), graph.constant(shares[..., None]))
        sizes = case.hidden, case.tokens, case.choices * row_bytes
        views = [graph.node("view_2d", terms, *sizes, choice * row_bytes) for choice in range(case.choices)]
        return reduce(partial(graph.node, "add"), views)

    return _gated(case, build)
