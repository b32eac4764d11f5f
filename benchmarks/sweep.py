"""Cases drawn at random, each through one interface, beside the machine's limit and the best peer that can run it.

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

_SEED, _ROUNDS = 2, 5
_PEERS = PEERS | {"ONNX Runtime": on_onnxruntime}
_BYTES, _MOST_OPERATIONS = range(3 << 20, 96 << 20), 12e9  # so that a case takes seconds to set up and to time


def _between(draw: random.Random, least: int, most: int) -> int:
    """Each doubling is as likely as any other."""
    return round(math.exp(draw.uniform(math.log(least), math.log(most))))


def _attention(draw: random.Random, number: int) -> AttentionCase:
    stored, kv_heads = (*CACHED, F16, BF16)[number % 7], draw.choice([1, 2, 3, 4, 5, 8, 12])
    queries = draw.choice([1, 1, 1, _between(draw, 2, 8), _between(draw, 2, 64), _between(draw, 65, 600)])
    count, longest = draw.choice([(1, 40_000), (_between(draw, 2, 16), 6000), (_between(draw, 100, 400), 200)])
    longest = _between(draw, longest // 10, longest)
    lengths = tuple(queries + draw.randint(longest // 8, longest) for _ in range(count))
    heads, dim = kv_heads * draw.choice([1, 2, 3, 4, 5, 6, 7, 8, 16]), draw.choice([56, 64, 72, 80, 96, 128, 192, 256])
    pages = [16, 32, 64, 64, 128] if isinstance(stored, QuantisedKV) else [1, 2, 4, 8, 16, 16, 32, 64, 64, 128]
    case = AttentionCase(stored, lengths, queries, heads, kv_heads, dim, page_size=draw.choice(pages))
    latent = {"heads": draw.choice([16, 40, 128]), "kv_heads": 1, "dim": 576, "narrower_values": 512}
    extras = [{}, {}, {}, {"window": _between(draw, longest // 8, longest // 2)}, {"masked": True}]
    extras += [{"alibi": True}] * (not heads & heads - 1)  # peers define other slopes for other counts
    return replace(case, **draw.choice(extras + [latent | {"values_in_keys": True}] * (stored in FLOATS)))


def _layer(draw: random.Random, number: int) -> MlpCase | MoeCase:
    stored = WEIGHTS[number % len(WEIGHTS)]
    step, tokens = getattr(stored, "block", 8), draw.choice([1, _between(draw, 2, 16), _between(draw, 2, 700)])
    hidden, intermediate = (max(_between(draw, 300, 8000) // step, 1) * step for _ in range(2))
    if draw.random() < 0.7:
        return MlpCase(stored, tokens, hidden, intermediate)
    experts = draw.choice([8, 16, 40, 64])
    return MoeCase(stored, tokens, hidden, max(intermediate // 4 // step, 1) * step, experts, draw.choice([2, 4, 6, 8]))


def _is_moderate(case: Case) -> bool:
    if isinstance(case, MoeCase) and case.dense.work.nbytes * case.experts / case.choices > 2 * case.work.nbytes:
        return (
            case.dense.work.nbytes * case.experts / case.choices * case.work.copies < 3e9 and case.work.nbytes in _BYTES
        )
    return case.work.nbytes in _BYTES and case.work.operations < _MOST_OPERATIONS


def _row(name: str, interface: str, work: Work, ours: list[Call], peers: tuple[dict, dict]) -> dict:
    timing = interleave(work, {"Octavo": ours} | peers[0], _ROUNDS)
    theirs = timing.seconds | peers[1]
    seconds, best = theirs.pop("Octavo"), min(theirs, key=theirs.get, default="")
    row = {"Case": name, "Through": interface, "ms": seconds * 1e3, "Best peer": best}
    row["Lead"] = theirs[best] / seconds if best else ""
    return row | {"Share of the limit": f"{timing.shares['Octavo']:.0%} of {timing.bound_by}"}


def _sweep(drawn: Callable[..., Case], count: int, seed: int, peers: dict) -> Iterator[dict]:
    draw, used = random.Random(seed), Counter()
    for number in range(count):
        while not _is_moderate(case := drawn(draw, number)):
            pass
        ways = interfaces(case)
        interface = min(draw.sample(list(ways), len(ways)), key=used.__getitem__)  # so that each has its turn
        used[interface] += 1
        plain = replace(case, page_size=64) if isinstance(case, AttentionCase) else case
        ready = ready_peers(case, peers, plain.calls(1)[0]) if peers else ({}, {})
        yield _row(f"{case.stored.name} {case}", interface, case.work, ways[interface](), ready)


def sweep_attention(count: int = 28, seed: int = _SEED, peers: dict = _PEERS) -> Iterator[dict]:
    return _sweep(_attention, count, seed, peers)


def sweep_layers(count: int = 15, seed: int = _SEED, peers: dict = _PEERS) -> Iterator[dict]:
    return _sweep(_layer, count, seed, peers)


def _row_op(name: str, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> tuple[partial, Call]:
    """Octavo's call, and torch's, on arrays [tokens, heads, dim]."""
    tx, ty, tout, (tokens, _, dim) = tensor(x), tensor(y), tensor(out), x.shape
    if name == "add":
        return partial(octavo.add, x, y, out=out), partial(torch.add, tx, ty, out=tout)
    if name == "rms_norm":
        ours = partial(octavo.rms_norm, x.reshape(tokens, -1), y[0].ravel(), out=out.reshape(tokens, -1))
        return ours, partial(torch.rms_norm, tx.flatten(1), [x[0].size], ty[0].flatten())
    if name == "rope":
        cos, sin, half = y[:, 0, : dim // 2].copy(), y[:, 0, dim // 2 :].copy(), dim // 2
        wide = [tensor(np.tile(table, 2))[:, None] for table in (cos, sin)]
        ours = partial(octavo.rope, x, cos, sin, out=out)
        return ours, lambda: torch.addcmul(tx * wide[0], torch.cat([-tx[..., half:], tx[..., :half]], -1), wide[1])
    lses = [np.float32(each[..., 0]) for each in (x, y)]
    ours, logits = partial(octavo.merge_states, [x, y], lses, out=out), list(map(tensor, lses))

    def merge() -> torch.Tensor:
        torch.lerp(tx, ty, (logits[1] - logits[0]).sigmoid()[..., None].to(tx.dtype), out=tout)
        return torch.logaddexp(*logits)

    return ours, merge


def sweep_rows(count: int = 12, seed: int = _SEED, peers: dict = _PEERS) -> Iterator[dict]:
    """The limit counts the bytes that are written as if they were read."""
    draw = random.Random(seed)
    for number in range(count):
        name, stored = ("add", "rms_norm", "rope", "merge_states")[number % 4], FLOATS[number % 3]
        shape = _between(draw, 128, 3000), draw.choice([9, 14, 32, 40]), draw.choice([56, 64, 80, 128])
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
    for row in globals()[f"sweep_{chosen.kind}"](chosen.cases, chosen.seed, {} if chosen.alone else _PEERS):
        print(report.table([row]).splitlines()[-1], flush=True)
