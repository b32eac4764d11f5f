"""Cases draw_case at random, each through one interface, beside the machine's limit and the best peer that can run it.

Run this file to draw others than the published ones.
"""

import argparse
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import report
import torch
from interfaces import in_each_mode, interfaces
from operators import PEERS, ready_peers
from peers import on_onnxruntime, tensor

import octavo
from octavo.bench.cases import AttentionCase, Case, MlpCase, MoeCase
from octavo.bench.timing import Call, Work, interleave
from octavo.formats import BF16, CACHED, F16, FLOATS, WEIGHTS, QuantisedKV

_SEED = 2  # of the published cases, which change if the order of the draws below does
_ROUNDS = 5
_PEERS = PEERS | {"ONNX Runtime": on_onnxruntime}
# Limits on a case's size, so that it takes only seconds to set up and to time.
_BYTES = range(3 << 20, 96 << 20)
_MOST_OPERATIONS = 12e9


def _log_uniform(draw: random.Random, least: int, most: int) -> int:
    """Draw a whole number from `least` to `most`, so that each doubling is as likely as any other."""
    return round(math.exp(draw.uniform(math.log(least), math.log(most))))


def _attention(draw: random.Random, number: int) -> AttentionCase:
    stored = (*CACHED, F16, BF16)[number % 7]
    kv_heads = draw.choice([1, 2, 3, 4, 5, 8, 12])
    queries = draw.choice([1, 1, 1, _log_uniform(draw, 2, 8), _log_uniform(draw, 2, 64), _log_uniform(draw, 65, 600)])
    count, longest = draw.choice([(1, 40_000), (_log_uniform(draw, 2, 16), 6000), (_log_uniform(draw, 100, 400), 200)])
    longest = _log_uniform(draw, longest // 10, longest)
    lengths = tuple(queries + draw.randint(longest // 8, longest) for _ in range(count))
    heads = kv_heads * draw.choice([1, 2, 3, 4, 5, 6, 7, 8, 16])
    dim = draw.choice([56, 64, 72, 80, 96, 128, 192, 256])
    pages = [16, 32, 64, 64, 128] if isinstance(stored, QuantisedKV) else [1, 2, 4, 8, 16, 16, 32, 64, 64, 128]
    case = AttentionCase(stored, lengths, queries, heads, kv_heads, dim, page_size=draw.choice(pages))
    mla_heads = draw.choice([16, 40, 128])
    extras = [{}, {}, {}, {"window": _log_uniform(draw, longest // 8, longest // 2)}, {"masked": True}]
    if heads.bit_count() == 1:  # peers' ALiBi slopes match the case's only for a power of two
        extras.append({"alibi": True})
    if stored in FLOATS:
        extras.append({"heads": mla_heads, "kv_heads": 1, "dim": 576, "narrower_values": 512, "values_in_keys": True})
    return replace(case, **draw.choice(extras))


def _layer(draw: random.Random, number: int) -> MlpCase | MoeCase:
    stored = WEIGHTS[number % len(WEIGHTS)]
    step = getattr(stored, "block", 8)  # sizes are multiples of this
    tokens = draw.choice([1, _log_uniform(draw, 2, 16), _log_uniform(draw, 2, 700)])
    hidden, intermediate = (max(_log_uniform(draw, 300, 8000) // step, 1) * step for _ in range(2))
    if draw.random() < 0.7:
        return MlpCase(stored, tokens, hidden, intermediate)
    experts = draw.choice([8, 16, 40, 64])
    return MoeCase(stored, tokens, hidden, max(intermediate // 4 // step, 1) * step, experts, draw.choice([2, 4, 6, 8]))


def _is_moderate(case: Case) -> bool:
    if isinstance(case, MoeCase):
        all_experts_bytes = case.dense.work.nbytes * case.experts / case.choices
        if all_experts_bytes > 2 * case.work.nbytes:  # most experts are idle, but each copy still holds them all
            return all_experts_bytes * case.work.copies < 3e9 and case.work.nbytes in _BYTES
    return case.work.nbytes in _BYTES and case.work.operations < _MOST_OPERATIONS


def _row(name: str, interface: str, work: Work, ours: list[Call], peers: tuple[dict, dict]) -> dict:
    """Time one case, and return its row. `peers` is what `ready_peers` returns."""
    contenders, too_slow = peers
    timing = interleave(work, {"Octavo": ours} | contenders, _ROUNDS)
    theirs = timing.seconds | too_slow
    seconds = theirs.pop("Octavo")
    best = min(theirs, key=theirs.get, default="")
    row = {"Case": name, "Through": interface, "ms": seconds * 1e3, "Best peer": best}
    row["Lead"] = theirs[best] / seconds if best else ""
    return row | {"Share of the limit": f"{timing.shares['Octavo']:.0%} of {timing.bound_by}"}


def _sweep(draw_case: Callable[..., Case], count: int, seed: int, peers: dict) -> Iterator[dict]:
    draw = random.Random(seed)
    used = Counter()
    for number in range(count):
        case = draw_case(draw, number)
        while not _is_moderate(case):
            case = draw_case(draw, number)
        ways = interfaces(case)
        interface = min(draw.sample(list(ways), len(ways)), key=used.__getitem__)  # the least used so far
        used[interface] += 1
        # Peers are checked against a KVCache, which does not take every page size.
        plain = replace(case, page_size=64) if isinstance(case, AttentionCase) else case
        ready = ready_peers(case, peers, plain.calls(1)[0]) if peers else ({}, {})
        yield _row(f"{case.stored.name} {case}", interface, case.work, ways[interface](), ready)


def sweep_attention(count: int = 28, seed: int = _SEED, peers: dict = _PEERS) -> Iterator[dict]:
    return _sweep(_attention, count, seed, peers)


def sweep_layers(count: int = 15, seed: int = _SEED, peers: dict = _PEERS) -> Iterator[dict]:
    return _sweep(_layer, count, seed, peers)


def _row_op(name: str, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> tuple[partial, Call]:
    """Return Octavo's call and torch's for the row-wise op `name`, on arrays [tokens, heads, dim]."""
    tx, ty, tout = map(tensor, (x, y, out))
    tokens, _, dim = x.shape
    if name == "add":
        return partial(octavo.add, x, y, out=out), partial(torch.add, tx, ty, out=tout)
    if name == "rms_norm":
        ours = partial(octavo.rms_norm, x.reshape(tokens, -1), y[0].ravel(), out=out.reshape(tokens, -1))
        return ours, partial(torch.rms_norm, tx.flatten(1), [x[0].size], ty[0].flatten())
    if name == "rope":
        half = dim // 2
        cos = y[:, 0, :half].copy()
        sin = y[:, 0, half:].copy()
        wide_cos, wide_sin = (tensor(np.tile(table, 2))[:, None] for table in (cos, sin))
        ours = partial(octavo.rope, x, cos, sin, out=out)
        return ours, lambda: torch.addcmul(tx * wide_cos, torch.cat([-tx[..., half:], tx[..., :half]], -1), wide_sin)
    lses = [np.float32(each[..., 0]) for each in (x, y)]
    ours = partial(octavo.merge_states, [x, y], lses, out=out)
    logits = list(map(tensor, lses))

    def merge() -> torch.Tensor:
        torch.lerp(tx, ty, (logits[1] - logits[0]).sigmoid()[..., None].to(tx.dtype), out=tout)
        return torch.logaddexp(*logits)

    return ours, merge


def sweep_rows(count: int = 12, seed: int = _SEED, peers: dict = _PEERS) -> Iterator[dict]:
    """Random row-wise ops beside torch. The limit counts the bytes that are written as if they were read."""
    draw = random.Random(seed)
    for number in range(count):
        name = ("add", "rms_norm", "rope", "merge_states")[number % 4]
        stored = FLOATS[number % 3]
        shape = _log_uniform(draw, 128, 3000), draw.choice([9, 14, 32, 40]), draw.choice([56, 64, 80, 128])
        x = np.random.default_rng(0).standard_normal(shape, np.float32).astype(stored.dtype)
        work = Work(x.nbytes * (3 if name in ("add", "merge_states") else 2), 0, stored)
        ours, theirs = zip(
            *(_row_op(name, x.copy(), x[::-1].copy(), x.copy()) for _ in range(work.copies)), strict=True
        )
        interface, calls = draw.choice(list(in_each_mode(partial(list, ours)).items()))
        label = f"{stored.name} {name}, {' x '.join(map(str, shape))}"
        yield _row(label, interface, work, calls(), ({"torch": theirs} if peers else {}, {}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["attention", "layers", "rows"])
    parser.add_argument("--cases", type=int, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 20))
    parser.add_argument("--alone", action="store_true", help="leave out the peers, which is much quicker")
    chosen = parser.parse_args()
    section = {"attention": sweep_attention, "layers": sweep_layers, "rows": sweep_rows}[chosen.kind]
    for row in section(chosen.cases, chosen.seed, {} if chosen.alone else _PEERS):
        print(report.table([row]).splitlines()[-1], flush=True)
