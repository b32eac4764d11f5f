"""The ways to make a case's call. Each is a function from a case to its calls, one for each copy of the data."""

from collections.abc import Callable
from functools import partial

import numpy as np
from layouts import CallerPages, through_ktransformers
from peers import tensor
from torch.utils._pytree import tree_map_only

import octavo
from octavo.bench.cases import AttentionCase, Case, MlpCase, MoeCase
from octavo.bench.timing import Call
from octavo.compat import ktransformers
from octavo.formats import F16, GGML_TYPES, QuantisedKV

_QUEUED_CALLS = 4  # a stream's caller runs this far ahead
_GGML_IDS = {element: number for number, element in GGML_TYPES.items()}


def _plain(case: Case) -> list:
    return case.calls(case.work.copies)


def on_tensors(call: partial) -> Call:
    arguments, keywords = tree_map_only(np.ndarray, tensor, (call.args, call.keywords))
    return partial(call.func, *arguments, **keywords)


def captured(call: Call) -> Call:
    with octavo.Graph() as graph:
        call()
    return graph.replay


def queued(call: Call, stream: octavo.Stream) -> Call:
    def queue() -> None:
        with stream:
            call()
        stream.synchronize(_QUEUED_CALLS)

    queue.drain = stream.synchronize
    return queue


def in_each_mode(calls: Callable[[], list]) -> dict[str, Callable[[], list[Call]]]:
    return {
        "NumPy": calls,
        "torch": lambda: list(map(on_tensors, calls())),
        "Graph": lambda: list(map(captured, calls())),
        "Stream": lambda: list(map(partial(queued, stream=octavo.Stream()), calls())),
    }


def _layers_through_ktransformers(case: MlpCase | MoeCase) -> list[Call]:
    (x, *weights), queue = case.data(), ktransformers.CPUInfer(2)
    sizes, out = (case.hidden, case.intermediate, 32), np.empty_like(x)
    types = *[_GGML_IDS[case.stored]] * 3, next(n for each, n in _GGML_IDS.items() if each.dtype == x.dtype)
    if isinstance(case, MlpCase):
        make = partial(ktransformers.mlp.MLP, ktransformers.mlp.MLPConfig(*sizes, 1024, *weights, *types))
        arguments = case.tokens, x, out
    else:
        config = ktransformers.moe.MOEConfig(case.experts, case.choices, *sizes, 10, 1024, True, *weights, *types)
        make, arguments = partial(ktransformers.moe.MOE, config), (case.tokens, case.choices, *case.routing(), x, out)

    def call(layer: ktransformers.mlp.MLP) -> None:
        queue.submit(layer.forward(*arguments))
        queue.sync()

    return [partial(call, make()) for _ in range(case.work.copies)]


def interfaces(case: Case) -> dict[str, Callable[[], list[Call]]]:
    """Those that can run the case."""
    ways = in_each_mode(partial(_plain, case))
    if not isinstance(case, AttentionCase):
        return ways | {"KTransformers": partial(_layers_through_ktransformers, case)}
    ways = ways if case.page_size >= 16 else {}
    if isinstance(case.stored, QuantisedKV):
        return ways
    pages = partial(CallerPages, case, page_size=case.page_size)
    chunked = not case.values_in_keys and not case.dim % (16 // case.stored.bytes)
    for layout in ("NHD", "HND", "vllm")[: 2 + chunked]:
        ways[f"{layout} pages"] = lambda layout=layout: pages(layout).direct()
    if not case.masked:
        ways["flash-attn"] = lambda: pages("NHD").through_flash_attn()
    if case.queries == 1 and all(option is None for option in case.options.values()):
        ways["Ascend"] = lambda: pages("NHD").through_ascend()
        if case.stored is F16 and chunked:
            ways["TVM"] = lambda: pages("vllm").through_tvm()
            ways["KTransformers"] = partial(through_ktransformers, case)
    return ways
