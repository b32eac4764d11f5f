"""Attention and page writes on a CUDA GPU, beside torch. Prints its tables, and saves them for report.py."""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

import report
import torch
import triton
from peers import on_cuda

import octavo

PEERS = {"flash": on_cuda.flash, "cuDNN": on_cuda.cudnn, "Flex": on_cuda.flex}
TOKENS = 1 << 18  # a gibibyte of 16-bit cache, in the usual shape
_ROTATED_BYTES = 4 << 30
_MOST_LAYERS = 32
_MOST_DISAGREEMENT = 0.02
_ROUNDS = 9

Call = Callable[[], object]


class Case(NamedTuple):
    lengths: list[int]
    queries: int = 1  # of each sequence
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    dtype: torch.dtype = torch.float16

    def __str__(self) -> str:
        low, high, count = min(self.lengths), max(self.lengths), len(self.lengths)
        text = f"{count} x {low:,}" if low == high else f"{count} ragged, {low:,} to {high:,}"
        shape = "" if self[2:5] == (32, 8, 128) else f", {self.heads}/{self.kv_heads} heads of {self.dim}"
        return text + shape + ", bf16" * (self.dtype == torch.bfloat16)

    @property
    def nbytes(self) -> int:
        return sum(self.lengths) * self.kv_heads * self.dim * 4

    def normal(self, tokens: int, heads: int) -> torch.Tensor:
        return torch.randn(tokens, heads, self.dim, dtype=self.dtype, device="cuda")


def ragged(sequences: int) -> list[int]:
    shares = torch.rand(sequences, generator=torch.Generator().manual_seed(0)) ** 2 + 0.01
    lengths = (shares / shares.sum() * TOKENS).long().tolist()
    return [lengths[0] + TOKENS - sum(lengths), *lengths[1:]]


def interleave(contenders: dict[str, Call], calls: int) -> dict[str, float]:
    """Microseconds for each of the `calls` that a contender makes: the median over rounds in which all take a turn."""
    times = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, contender in contenders.items():
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            contender()  # so that the GPU is busy while the timed one is issued
            start.record()
            contender()
            stop.record()
            stop.synchronize()
            times[name].append(start.elapsed_time(stop) * 1e3 / calls)
    return {name: median(each) for name, each in times.items()}


def in_turn(calls: list[Call]) -> Call:
    return lambda: [call() for call in calls]


def replayed(calls: list[Call]) -> Call:
    with octavo.Graph() as graph:
        in_turn(calls)()
    return graph.replay


def replayed_by_torch(calls: list[Call]) -> Call:
    in_turn(calls)()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        in_turn(calls)()
    return lambda: (graph.replay(), calls)  # which own the tensors


def copying(nbytes: int, layers: int) -> Call:
    """Moves this many bytes a layer, counting those read and those written."""
    source = torch.randint(256, (layers * nbytes // 2,), dtype=torch.uint8, device="cuda")
    return partial(torch.empty_like(source).copy_, source)


class Operands:
    """One case's queries, keys and values, and the ways that Octavo can hold enough layers of them to miss the L2."""

    def __init__(self, case: Case, layers: int) -> None:
        self.case, self.layers = case, layers
        self.q = case.normal(case.queries * len(case.lengths), case.heads)
        self.k, self.v = (case.normal(sum(case.lengths), case.kv_heads) for _ in range(2))
        self.out = torch.empty_like(self.q)

    def cache(self, dtype: object) -> tuple[list[Call], list[Call]]:
        """The calls that attend, and those that write every token."""
        lengths, queries = self.case.lengths, self.case.queries
        cache = octavo.KVCache(self.layers, *self.k.shape[1:], len(self.k) + 64 * len(lengths), dtype, device="cuda")
        sequences = [cache.new_sequence() for _ in lengths]
        for counts, part in (
            ([n - queries for n in lengths], slice(-queries)),
            ([queries] * len(lengths), slice(-queries, None)),
        ):
            step = cache.extend(sequences, counts)
            k, v = (torch.cat([each[part] for each in x.split(lengths)]) for x in (self.k, self.v))
            writes = [partial(cache.write, layer, k, v, step) for layer in range(self.layers)]
            in_turn(writes)()
        return [
            partial(octavo.attention, self.q, cache, layer, step, out=self.out) for layer in range(self.layers)
        ], writes

    def pools(self, layout: str) -> tuple[list[Call], list[Call]]:
        """Likewise, on shuffled pages of 16."""
        case, widths = self.case, [-(-length // 16) for length in self.case.lengths]
        table = (
            torch.nn.utils.rnn.pad_sequence(torch.randperm(sum(widths)).split(widths), batch_first=True).int().cuda()
        )
        lengths, attends, writes = torch.tensor(case.lengths).int().cuda(), [], []
        shapes = {
            "NHD": [(16, case.kv_heads, case.dim)] * 2,
            "vllm": [(case.kv_heads, case.dim // 8, 16, 8), (case.kv_heads, case.dim, 16)],
        }
        for _ in range(self.layers):
            pages = *(self.k.new_zeros(sum(widths), *shape) for shape in shapes[layout]), table, lengths, layout
            writes.append(partial(octavo.append_tokens, self.k, self.v, *pages, query_lengths=lengths))
            attends.append(partial(octavo.paged_attention, self.q, *pages, out=self.out))
        in_turn(writes)()
        return attends, writes

    def holdings(self, names: list[str]) -> dict[str, tuple[list[Call], list[Call]]]:
        caches = {"Octavo": self.case.dtype, "int8": "int8"}
        return {name: self.cache(caches[name]) if name in caches else self.pools(name) for name in names}

    def fastest(self, peer: Callable) -> list[Call] | None:
        routes = dict(enumerate(peer(self.q, self.case.lengths, self.case.kv_heads)))
        times = interleave({n: replayed_by_torch([route(self.k, self.v)]) for n, route in routes.items()}, 1)
        return (
            [routes[min(times, key=times.get)](self.k.clone(), self.v.clone()) for _ in range(self.layers)]
            if times
            else None
        )


def compare(case: Case, ours: list[str], peers: list[str], layers: int) -> dict[str, float]:
    operands = Operands(case, layers)
    calls = {name: attends for name, (attends, _) in operands.holdings(ours).items()}
    theirs = {name: found for name in peers if (found := operands.fastest(PEERS[name]))}
    expected = calls["Octavo"][0]().float()
    for name, (call, *_) in (calls | theirs).items():
        if not (call().reshape(expected.shape) - expected).norm() < _MOST_DISAGREEMENT * expected.norm():
            raise RuntimeError(f"{name} differs from Octavo on {case}")
    contenders = {name: replayed(each) for name, each in calls.items()} | {"Eager": in_turn(calls["Octavo"])}
    contenders |= {name: replayed_by_torch(each) for name, each in theirs.items()}
    return interleave(contenders | {"Copy": copying(case.nbytes, layers)}, layers)


def gpu_decode(peers: list[str]) -> Iterator[dict]:
    usual = [Case([TOKENS // count] * count) for count in (1, 16, 128)] + [Case(ragged(64))]
    others = [
        Case([TOKENS // 50] * 50, dtype=torch.bfloat16),
        Case([16384] * 8, kv_heads=32, dim=64),
        Case([100000] * 6, heads=28, kv_heads=4),
        Case([65536] * 4, heads=16, kv_heads=4, dim=256),
        Case([256] * 1024),
        Case([8192]),
    ]
    for case in usual + others:
        rivals = [name for name in peers if name != "Flex" or case in usual]  # which compiles for each shape
        times = compare(
            case, ["Octavo", "int8", "NHD", "vllm"], rivals, min(_ROTATED_BYTES // case.nbytes + 1, _MOST_LAYERS)
        )
        copy = times.pop("Copy")
        yield {"Case": str(case)} | times | {"Share of a copy": f"{copy / times['Octavo']:.0%}"}


def gpu_prefill(peers: list[str]) -> Iterator[dict]:
    long = Case([8192], 8192)
    for case in (
        long,
        long._replace(dtype=torch.bfloat16),
        Case([1024] * 8, 1024),
        Case([32768], 32768),
        long._replace(dim=64),
    ):
        times = compare(case, ["Octavo", "int8", "NHD", "vllm"], [n for n in peers if n != "Flex" or case == long], 2)
        del times["Copy"], times["Eager"]
        yield (
            {"Case": str(case)}
            | times
            | ({"Lead over flash": times["flash"] / times["Octavo"]} if "flash" in times else {})
        )


def gpu_writes(peers: list[str]) -> Iterator[dict]:
    for case in Case([1] * 64), Case([32768], 32768):
        holdings = Operands(case, 8).holdings(["Octavo", "int8", "NHD", "vllm"])
        contenders = {name: replayed(writes) for name, (_, writes) in holdings.items()}
        yield {"Case": str(case)} | interleave(contenders | {"Copy": copying(2 * case.nbytes, 8)}, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    peers = parser.parse_args().peers
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}; microseconds a layer"
    )
    report.RESULTS.mkdir(parents=True, exist_ok=True)
    for section in gpu_decode, gpu_prefill, gpu_writes:
        rows = list(section(peers))
        print(f"\n## {section.__name__}\n\n{report.table(rows)}", flush=True)
        (report.RESULTS / f"{section.__name__}.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
