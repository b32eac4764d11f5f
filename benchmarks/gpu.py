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
_ROTATED_BYTES = 4 << 30  # decode cycles through layers that hold about this much, so that none stays in the L2 cache
_MOST_LAYERS = 32
_MOST_DISAGREEMENT = 0.02  # a contender whose relative error from Octavo is larger has been called wrongly
_ROUNDS = 9

Call = Callable[[], object]


class Case(NamedTuple):
    lengths: list[int]
    queries: int = 1  # new tokens in each sequence
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    dtype: torch.dtype = torch.float16

    def __str__(self) -> str:
        low, high, count = min(self.lengths), max(self.lengths), len(self.lengths)
        text = f"{count} x {low:,}" if low == high else f"{count} ragged, {low:,} to {high:,}"
        if (self.heads, self.kv_heads, self.dim) != (32, 8, 128):
            text += f", {self.heads}/{self.kv_heads} heads of {self.dim}"
        if self.dtype == torch.bfloat16:
            text += ", bf16"
        return text

    @property
    def nbytes(self) -> int:
        """The bytes of one layer's 16-bit keys and values."""
        return sum(self.lengths) * self.kv_heads * self.dim * 4

    def normal(self, tokens: int, heads: int) -> torch.Tensor:
        return torch.randn(tokens, heads, self.dim, dtype=self.dtype, device="cuda")


class Calls(NamedTuple):
    """The calls on one way of storing a case's keys and values. Each list has a call for each layer."""

    attends: list[Call]
    writes: list[Call]


def ragged(sequences: int) -> list[int]:
    """Return uneven lengths that add up to `TOKENS`."""
    shares = torch.rand(sequences, generator=torch.Generator().manual_seed(0)) ** 2 + 0.01
    lengths = (shares / shares.sum() * TOKENS).long().tolist()
    return [lengths[0] + TOKENS - sum(lengths), *lengths[1:]]


def interleave(contenders: dict[str, Call], calls: int) -> dict[str, float]:
    """Return each contender's microseconds per call, given that one run of it makes `calls` calls.

    Contenders take turns for `_ROUNDS` rounds, and the median counts.
    """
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
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        in_turn(calls)()
    return lambda: (graph.replay(), calls)  # naming `calls` keeps the graph's tensors alive


def copying(nbytes: int, layers: int) -> Call:
    """Return a plain copy that moves `nbytes` for each layer, counting both the bytes read and those written."""
    source = torch.randint(256, (layers * nbytes // 2,), dtype=torch.uint8, device="cuda")
    return partial(torch.empty_like(source).copy_, source)


class Operands:
    """One case's queries, keys and values, which can be stored in enough layers to miss the L2 cache."""

    def __init__(self, case: Case, layers: int) -> None:
        self.case = case
        self.layers = layers
        self.q = case.normal(case.queries * len(case.lengths), case.heads)
        self.k, self.v = (case.normal(sum(case.lengths), case.kv_heads) for _ in range(2))
        self.out = torch.empty_like(self.q)

    def cache(self, dtype: object) -> Calls:
        """Store the tokens in a `KVCache`. The returned writes store only the new tokens."""
        lengths, queries = self.case.lengths, self.case.queries
        capacity = len(self.k) + 64 * len(lengths)  # each sequence takes whole pages
        cache = octavo.KVCache(self.layers, self.case.kv_heads, self.case.dim, capacity, dtype, device="cuda")
        sequences = [cache.new_sequence() for _ in lengths]
        past = [n - queries for n in lengths], slice(-queries)
        new = [queries] * len(lengths), slice(-queries, None)
        for counts, part in past, new:
            step = cache.extend(sequences, counts)
            k, v = (torch.cat([each[part] for each in x.split(lengths)]) for x in (self.k, self.v))
            writes = [partial(cache.write, layer, k, v, step) for layer in range(self.layers)]
            in_turn(writes)()
        attends = [partial(octavo.attention, self.q, cache, layer, step, out=self.out) for layer in range(self.layers)]
        return Calls(attends, writes)

    def pools(self, layout: str) -> Calls:
        """Store the tokens in a caller's shuffled pages of 16. The returned writes store every token."""
        case = self.case
        page_counts = [-(-length // 16) for length in case.lengths]
        shuffled = torch.randperm(sum(page_counts)).split(page_counts)
        table = torch.nn.utils.rnn.pad_sequence(shuffled, batch_first=True).int().cuda()
        lengths = torch.tensor(case.lengths).int().cuda()
        shapes = {
            "NHD": [(16, case.kv_heads, case.dim)] * 2,
            "vllm": [(case.kv_heads, case.dim // 8, 16, 8), (case.kv_heads, case.dim, 16)],
        }
        attends, writes = [], []
        for _ in range(self.layers):
            k_pages, v_pages = (self.k.new_zeros(sum(page_counts), *shape) for shape in shapes[layout])
            paged = {"k_pages": k_pages, "v_pages": v_pages, "page_table": table, "lengths": lengths, "layout": layout}
            writes.append(partial(octavo.append_tokens, self.k, self.v, **paged, query_lengths=lengths))
            attends.append(partial(octavo.paged_attention, self.q, **paged, out=self.out))
        in_turn(writes)()
        return Calls(attends, writes)

    def storages(self, names: list[str]) -> dict[str, Calls]:
        """Store the tokens in each way that is named: "Octavo" or "int8" for a `KVCache`, or else a page layout."""
        caches = {"Octavo": self.case.dtype, "int8": "int8"}
        return {name: self.cache(caches[name]) if name in caches else self.pools(name) for name in names}

    def fastest(self, peer: Callable) -> list[Call] | None:
        """Return a call for each layer by the peer's fastest route, or None if it cannot run the case."""
        routes = dict(enumerate(peer(self.q, self.case.lengths, self.case.kv_heads)))
        times = interleave({n: replayed_by_torch([route(self.k, self.v)]) for n, route in routes.items()}, 1)
        if not times:
            return None
        best = routes[min(times, key=times.get)]
        return [best(self.k.clone(), self.v.clone()) for _ in range(self.layers)]


def compare(case: Case, ours: list[str], peers: list[str], layers: int) -> dict[str, float]:
    """Check that every contender agrees with Octavo, and return their microseconds per layer."""
    operands = Operands(case, layers)
    calls = {name: storage.attends for name, storage in operands.storages(ours).items()}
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
        rivals = [name for name in peers if name != "Flex" or case in usual]  # Flex compiles for each shape
        layers = min(_ROTATED_BYTES // case.nbytes + 1, _MOST_LAYERS)
        times = compare(case, ["Octavo", "int8", "NHD", "vllm"], rivals, layers)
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
        rivals = [name for name in peers if name != "Flex" or case == long]
        times = compare(case, ["Octavo", "int8", "NHD", "vllm"], rivals, layers=2)
        del times["Copy"], times["Eager"]
        row = {"Case": str(case)} | times
        if "flash" in times:
            row["Lead over flash"] = times["flash"] / times["Octavo"]
        yield row


def gpu_writes(peers: list[str]) -> Iterator[dict]:
    for case in Case([1] * 64), Case([32768], 32768):
        storages = Operands(case, 8).storages(["Octavo", "int8", "NHD", "vllm"])
        contenders = {name: replayed(storage.writes) for name, storage in storages.items()}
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
