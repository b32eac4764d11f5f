"""Pages that the caller owns, beside Octavo's own layout, the peers and a plain copy."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from interfaces import captured
from layouts import PAGE_SIZE, CallerPages, through_ktransformers
from operators import ready_peers
from peers import on_ggml, on_openvino, on_vllm, tensor

import octavo
from octavo.bench.cases import RAGGED_LENGTHS, AttentionCase
from octavo.bench.timing import Call, Timing, interleave
from octavo.compat import ascend
from octavo.cpu.runtime.memory import aligned_copy
from octavo.formats import BF16, F16

# Each column's layout and page size. None is a dense cache.
_LAYOUTS = {
    "NHD": ("NHD", PAGE_SIZE),
    "HND": ("HND", PAGE_SIZE),
    "vllm": ("vllm", PAGE_SIZE),
    "Dense NHD": ("NHD", None),
    "Dense HND": ("HND", None),
}


def _beside_our_layout(case: AttentionCase, contenders: dict[str, list[Call]]) -> tuple[dict, Timing]:
    """Time the contenders and vLLM. The row gives each time as a multiple of a `KVCache`'s."""
    own = case.calls(case.work.copies)
    peers, _ = ready_peers(case, {"vLLM": on_vllm}, own[0])
    timing = interleave(case.work, {"own": own} | contenders | peers)
    ratios = {name: seconds / timing.seconds["own"] for name, seconds in timing.seconds.items() if name != "own"}
    return {"Case": f"{case.stored.name} {case}", "KVCache ms": timing.seconds["own"] * 1e3} | ratios, timing


def layouts() -> Iterator[dict]:
    for case in [
        *(AttentionCase(F16, lengths) for lengths in [(2048,), (8192,), RAGGED_LENGTHS]),
        AttentionCase(BF16, (8192,)),
        AttentionCase(F16, (8192,), kv_heads=32),
        AttentionCase(F16, (16384,), heads=9, kv_heads=3, dim=64),
        *(AttentionCase(stored, (2048,), queries=2048) for stored in (F16, BF16)),
        AttentionCase(F16, (2048,), queries=2048, kv_heads=32),
    ]:
        contenders = {name: CallerPages(case, layout, size).direct() for name, (layout, size) in _LAYOUTS.items()}
        row, _ = _beside_our_layout(case, contenders)
        yield row


def adapters() -> Iterator[dict]:
    for lengths in (2048,), (8192,), (32768,), RAGGED_LENGTHS:
        case = AttentionCase(F16, lengths)
        nhd = CallerPages(case, "NHD")
        contenders = {"flash_attn": nhd.through_flash_attn(), "ascend": nhd.through_ascend()}
        contenders |= {"tvm": CallerPages(case, "vllm").through_tvm(), "ktransformers": through_ktransformers(case)}
        row, timing = _beside_our_layout(case, contenders)
        yield row | {"ktransformers' share of the limit": f"{timing.shares['ktransformers']:.0%}"}


def biased() -> Iterator[dict]:
    """A short decode with wide keys and an ALiBi bias, eager and replayed."""
    for stored in F16, BF16:
        case = AttentionCase(stored, (128,), kv_heads=32, dim=288, narrower_values=128, alibi=True)
        own = case.calls(case.work.copies)
        contenders = {"KVCache": own, "ascend": CallerPages(case, "NHD", 128).through_ascend()}
        contenders |= {f"{name}, replayed": list(map(captured, calls)) for name, calls in contenders.items()}
        peers, _ = ready_peers(case, {"ggml": on_ggml, "OpenVINO": on_openvino}, own[0])
        seconds = interleave(case.work, contenders | peers).seconds
        yield {"Case": f"{stored.name} {case}"} | {f"{name} ms": time * 1e3 for name, time in seconds.items()}


def _writers(case: AttentionCase) -> dict[str, list[Call]]:
    """Return calls that store the case's keys and values in each layout, and plain copies of the same bytes."""
    [tokens] = case.lengths
    copies = case.work.copies
    _, k, v = case.data()
    sources = [[aligned_copy(k), aligned_copy(v)] for _ in range(copies)]
    cache = octavo.KVCache(copies, case.kv_heads, case.dim, tokens, case.stored.name)
    step = cache.extend([cache.new_sequence()], [tokens])
    targets = [list(map(aligned_copy, pair)) for pair in sources]
    writers = {"KVCache": [partial(cache.write, layer, *pair, step) for layer, pair in enumerate(sources)]}
    for layout in "NHD", "HND", "vllm":
        pages = CallerPages(case, layout)
        slots = (pages.table[0, :, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()
        pairs = zip(sources, pages.copies, strict=True)
        writers[layout] = [partial(octavo.write_slots, *pair, *pools, slots, layout) for pair, pools in pairs]

    def both(move: object, pair: list, into: list) -> None:
        for source, target in zip(pair, into, strict=True):
            move(target, source)

    def append(target: np.ndarray, source: np.ndarray) -> None:
        ascend.kv_cache_operation(source.reshape(tokens, -1), 0, target.reshape(1, tokens, -1), [tokens], [tokens])

    moves = {"Dense append": append, "NumPy": np.copyto, "torch": lambda into, x: tensor(into).copy_(tensor(x))}
    for name, move in moves.items():
        writers[name] = [partial(both, move, *pairs) for pairs in zip(sources, targets, strict=True)]
    for calls in writers.values():
        for call in calls:
            call()  # commits the memory
    return writers


def writes() -> Iterator[dict]:
    for stored, tokens in (F16, 512), (F16, 8192), (BF16, 512), (BF16, 8192):
        case = AttentionCase(stored, (tokens,))
        seconds = interleave(case.work, _writers(case)).seconds
        copy = min(seconds.pop("NumPy"), seconds.pop("torch"))
        shares = {name: f"{copy / time:.0%}" for name, time in seconds.items()}
        yield {"Case": f"{stored.name}, {tokens:,} tokens", "Copy GB/s": case.work.nbytes / copy / 1e9} | shares
