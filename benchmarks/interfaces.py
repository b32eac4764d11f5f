"""The interfaces through which a case can be called: NumPy, torch, a graph, a stream, page layouts and adapters."""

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

_QUEUED_CALLS = 4  # how many calls a stream's caller may run ahead of the stream
_GGML_IDS = {element: number for number, element in GGML_TYPES.items()}


def _plain(case: Case) -> list:
    return case.calls(case.work.copies)


def on_tensors(call: partial) -> Call:
    """Return the same call with torch tensors in place of its NumPy arrays."""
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

    queue.drain = stream.synchronize  # the timer calls this before it stops the clock
    return queue


def in_each_mode(calls: Callable[[], list]) -> dict[str, Callable[[], list[Call]]]:
    """Given a function that makes eager calls on NumPy arrays, return one for each way of running those calls."""
    return {
        "NumPy": calls,
        "torch": lambda: list(map(on_tensors, calls())),
        "Graph": lambda: list(map(captured, calls())),
        "Stream": lambda: list(map(partial(queued, stream=octavo.Stream()), calls())),
    }


def _layers_through_ktransformers(case: MlpCase | MoeCase) -> list[Call]:
    x, *weights = case.data()
    out = np.empty_like(x)
    queue = ktransformers.CPUInfer(2)
    # The configs are positional, as in KTransformers. Octavo ignores the stride and the limits on a group's length.
    sizes = case.hidden, case.intermediate
    stride, group_min_len, group_max_len = 32, 10, 1024
    activation_type = next(number for element, number in _GGML_IDS.items() if element.dtype == x.dtype)
    types = [_GGML_IDS[case.stored]] * 3 + [activation_type]
    if isinstance(case, MlpCase):
        config = ktransformers.mlp.MLPConfig(*sizes, stride, group_max_len, *weights, *types)
        make = partial(ktransformers.mlp.MLP, config)
        arguments = case.tokens, x, out
    else:
        config = ktransformers.moe.MOEConfig(
            case.experts, case.choices, *sizes, stride, group_min_len, group_max_len, True, *weights, *types
        )
        make = partial(ktransformers.moe.MOE, config)
        arguments = case.tokens, case.choices, *case.routing(), x, out

    def call(layer: ktransformers.mlp.MLP) -> None:
        queue.submit(layer.forward(*arguments))
        queue.sync()

    return [partial(call, make()) for _ in range(case.work.copies)]


def interfaces(case: Case) -> dict[str, Callable[[], list[Call]]]:
    """Map the name of each interface that can run the case to a function that makes its calls, one for each copy."""
    ways = in_each_mode(partial(_plain, case))
    if not isinstance(case, AttentionCase):
        return ways | {"KTransformers": partial(_layers_through_ktransformers, case)}
    if case.page_size < 16:  # too small for a KVCache
        ways = {}
    if isinstance(case.stored, QuantisedKV):
        return ways
    pages = partial(CallerPages, case, page_size=case.page_size)
    fits_vllm = not case.values_in_keys and case.dim % (16 // case.stored.bytes) == 0  # its keys are in 16-byte chunks
    for layout in ("NHD", "HND", "vllm") if fits_vllm else ("NHD", "HND"):
        ways[f"{layout} pages"] = lambda layout=layout: pages(layout).direct()
    if not case.masked:
        ways["flash-attn"] = lambda: pages("NHD").through_flash_attn()
    if case.queries == 1 and all(option is None for option in case.options.values()):
        ways["Ascend"] = lambda: pages("NHD").through_ascend()
        if case.stored is F16 and fits_vllm:
            ways["TVM"] = lambda: pages("vllm").through_tvm()
            ways["KTransformers"] = partial(through_ktransformers, case)
    return ways
