"""Attention, the MLP and the mixture of experts, beside their peers and the machine's limit."""

import timeit
from collections.abc import Iterator
from unittest.mock import patch

from peers import Variant, on_ggml, on_openvino, on_torch, on_vllm, tensor

from octavo.bench.cases import RAGGED_LENGTHS, AttentionCase, Case, MlpCase, MoeCase
from octavo.bench.timing import Call, interleave
from octavo.cpu.simd import host
from octavo.formats import BF16, F16, INT4, INT8, QUANTISED

PEERS = {"vLLM": on_vllm, "OpenVINO": on_openvino, "ggml": on_ggml, "torch": on_torch}
_PEER_FUNCTIONS = {AttentionCase: "attention", MlpCase: "mlp", MoeCase: "moe"}
_MOST_DISAGREEMENT = 0.03  # a peer whose relative error from Octavo is larger has been called wrongly
# Peers' quantised caches are coarser: some are fp8, and some share one scale over all tokens.
_MOST_QUANTISED_DISAGREEMENT = {INT8: 0.15, INT4: 0.35}
_TOO_SLOW_SECONDS = 2.0  # a call that takes longer is timed only once
_COMMON = [element for element in QUANTISED if element.name in ("q8_0", "q4_0", "q4_k", "q6_k")]


def _fastest(variants: Iterator[Variant]) -> tuple[float, Variant | None]:
    """Return the quickest variant's seconds per call, and that variant. It is None if the peer offers none."""

    def seconds(variant: Variant) -> float:
        if (first := timeit.timeit(variant.calls[0], number=1)) > _TOO_SLOW_SECONDS:
            return first
        return min(timeit.timeit(call, number=1) for call in (variant.calls * 2)[1:6])

    return min(((seconds(variant), variant) for variant in variants), key=lambda pair: pair[0], default=(0, None))


def ready_peers(case: Case, peers: dict, ours: Call) -> tuple[dict[str, list[Call]], dict[str, float]]:
    """Choose each peer's fastest variant, and check its result against that of Octavo's call `ours`.

    Returns two dicts by peer: the calls to time, and the seconds of one call for the peers that are too slow to repeat.
    """
    expected = tensor(ours()).float().flatten()
    operation = _PEER_FUNCTIONS[type(case)]
    contenders, too_slow = {}, {}
    for name, peer in peers.items():
        if not hasattr(peer, operation):
            continue
        seconds, variant = _fastest(getattr(peer, operation)(case))
        if variant is None:
            continue
        if seconds > _TOO_SLOW_SECONDS:
            too_slow[name] = seconds
            continue
        disagreement = (variant.result().float().flatten() - expected).norm() / expected.norm()
        if not disagreement < _MOST_QUANTISED_DISAGREEMENT.get(case.stored, _MOST_DISAGREEMENT):
            raise RuntimeError(f"{name} ({variant.name}) differs from Octavo by {disagreement:.2g} on {case}")
        contenders[name] = variant.calls
    return contenders, too_slow


def _compare(case: Case, peers: dict, others: dict[str, list[Call]] | None = None) -> dict:
    """Time one case, and return its row. `others` are further calls to time, which do not count as peers."""
    ours = case.calls(case.work.copies)
    contenders, too_slow = ready_peers(case, peers, ours[0])
    timing = interleave(case.work, {"Octavo": ours} | contenders | (others or {}))
    seconds = timing.seconds | too_slow
    row = {"Case": f"{case.stored.name} {case}"}
    row |= {f"{name} ms": seconds[name] * 1e3 for name in ["Octavo", *peers, *(others or ())] if name in seconds}
    if peers:
        row["Lead"] = min(seconds[name] for name in peers if name in seconds) / seconds["Octavo"]
    return row | {"Share of the limit": f"{timing.shares['Octavo']:.0%} of {timing.bound_by}"}


def attention() -> Iterator[dict]:
    for stored in F16, BF16:
        for lengths in (512,), (8192,), (32768,), RAGGED_LENGTHS:
            yield _compare(AttentionCase(stored, lengths), PEERS)
        yield _compare(AttentionCase(stored, (2048,), queries=2048), PEERS)


def shapes() -> Iterator[dict]:
    """Decode with other GQA group sizes and head sizes."""
    for stored in F16, BF16:
        for length, heads, kv_heads, dim in [
            (2048, 32, 8, 128),
            (4096, 32, 32, 64),
            (8192, 16, 8, 256),
            (16384, 9, 3, 64),
            (8192, 32, 8, 64),
            (8192, 40, 8, 96),
            (8192, 28, 4, 128),
            (8192, 64, 8, 128),
            (8192, 64, 8, 64),
            (32768, 8, 1, 256),
            (16384, 20, 1, 80),
            (8192, 32, 8, 56),
        ]:
            yield _compare(AttentionCase(stored, (length,), heads=heads, kv_heads=kv_heads, dim=dim), {})


def targets() -> Iterator[dict]:
    """The slower instruction sets that this CPU has, each against its own peak."""
    cases = [AttentionCase(stored, (32768,)) for stored in (F16, BF16)]
    cases += [
        AttentionCase(F16, (2048,), queries=2048),
        *(MlpCase(stored, 512) for stored in (F16, BF16, *_COMMON[:2])),
    ]
    for target in host.runnable_targets()[1:]:
        if target.name in ("avx512-base", "avx2"):
            with patch.object(host, "active_target", lambda target=target: target):
                yield from ({"Case": "", "Target": target.name} | _compare(case, {}) for case in cases)


def mlp() -> Iterator[dict]:
    for stored in F16, BF16:
        for tokens in 1, 2, 4, 8, 16, 30, 128, 512:
            yield _compare(MlpCase(stored, tokens), PEERS)


def quantised() -> Iterator[dict]:
    for stored in QUANTISED:
        for tokens in 1, 30, 512:
            yield _compare(MlpCase(stored, tokens), {"ggml": on_ggml, "OpenVINO": on_openvino})
    for stored in _COMMON:
        for tokens in 1, 4, 512:
            yield _compare(MlpCase(stored, tokens, hidden=1024, intermediate=2816), {"ggml": on_ggml})


def experts() -> Iterator[dict]:
    for stored in *_COMMON, BF16:
        for tokens in 1, 30, 512:
            case = MoeCase(stored, tokens)
            yield _compare(case, {"ggml": on_ggml}, {"Dense": case.dense.calls(case.dense.work.copies)})
