"""Workloads: their shapes, their random data, and Octavo's calls on it."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from octavo.bench.timing import Call, Work
from octavo.cache.kv_cache import KVCache
from octavo.cache.sparse import Sparse
from octavo.cpu.kv.pages import SHEET_TOKENS, PageFormat, sheet_sizes, tokens_per_sheet
from octavo.formats import F16, F32, Format, Quantised, QuantisedKV
from octavo.ggml import take_apart
from octavo.ops.attention import attention
from octavo.ops.experts import MoE, route
from octavo.ops.layers import MLP, Linear

RAGGED_LENGTHS = tuple(128 + 3968 * (7 * n % 16) // 15 for n in range(16))


def _normal(generator: np.random.Generator, stored: Format, *shape: int, scale: float = 1) -> np.ndarray:
    return (generator.standard_normal(shape, np.float32) * scale).astype(stored.dtype)


@dataclass(frozen=True)
class AttentionCase:
    stored: Format
    lengths: tuple[int, ...]
    queries: int = 1  # of each sequence
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    narrower_values: int = 0  # their size, if it is not `dim`
    alibi: bool = False
    sparse: Sparse | None = None
    window: int | None = None
    masked: bool = False  # a tenth of the keys, at random for each query
    values_in_keys: bool = False
    page_size: int = SHEET_TOKENS

    @property
    def value_dim(self) -> int:
        return self.narrower_values or self.dim

    @property
    def given(self) -> Format:
        """That of the queries, keys and values."""
        return F16 if isinstance(self.stored, QuantisedKV) else self.stored

    @property
    def slopes(self) -> np.ndarray | None:
        return (
            np.float32(2) ** (np.arange(1, self.heads + 1, dtype=np.float32) * -8 / self.heads) if self.alibi else None
        )

    @property
    def mask(self) -> np.ndarray | None:
        """[tokens, 1, keys]"""
        shape = len(self.lengths) * self.queries, 1, max(self.lengths)
        return (np.random.default_rng(1).random(shape) > 0.1) | (np.arange(shape[2]) == 0) if self.masked else None

    @property
    def options(self) -> dict[str, Any]:
        return {"alibi_slopes": self.slopes, "window": self.window, "mask": self.mask}

    def __str__(self) -> str:
        shortest, longest, count = min(self.lengths), max(self.lengths), len(self.lengths)
        keys = f"{longest:,}" if count == 1 else f"{count} of {shortest:,}-{longest:,}"
        heads = f"{self.heads}/{self.kv_heads} x {self.dim}" + f"/{self.value_dim}" * (self.value_dim != self.dim)
        kind = "decode" if self.queries == 1 else "prefill" if self.queries == longest else f"{self.queries} queries on"
        marks = {"ALiBi": self.alibi, f"window {self.window}": self.window, "mask": self.masked}
        marks |= {"MLA": self.values_in_keys, f"pages of {self.page_size}": self.page_size != SHEET_TOKENS}
        return ", ".join([f"{kind} {keys}", heads, *(mark for mark, applies in marks.items() if applies)])

    @property
    def work(self) -> Work:
        lengths, reach = np.array(self.lengths), self.window or max(self.lengths)
        keys = int(np.minimum(lengths, reach + self.queries - 1).sum())
        scores = int(np.minimum(lengths[:, None] - np.arange(self.queries), reach).sum())
        formats, width = PageFormat(self.stored, self.stored), self.dim + self.value_dim
        size = tokens_per_sheet(self.page_size if formats.quantised else SHEET_TOKENS)
        open_keys = int(np.minimum(lengths % size, reach).sum())  # which a quantised cache holds in floats
        sheets = [
            sheet_sizes(self.dim, self.value_dim, size, each)[self.values_in_keys] for each in (formats, formats.open)
        ]
        cached = self.kv_heads * ((keys - open_keys) * sheets[0] + open_keys * sheets[1]) // size
        rows = len(self.lengths) * self.queries * self.heads * width * self.given.bytes
        return Work(cached + rows, 2 * scores * self.heads * width, self.stored)

    def data(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """q, k and v as [tokens, heads, dim], with the sequences packed in order."""
        normal = partial(_normal, np.random.default_rng(0), self.given)
        q = normal(len(self.lengths) * self.queries, self.heads, self.dim)
        k, v = (normal(sum(self.lengths), self.kv_heads, size) for size in (self.dim, self.value_dim))
        return q, k, k[..., : self.value_dim] if self.values_in_keys else v

    def calls(self, copies: int, kind: type[KVCache] = KVCache) -> list[Call]:
        (q, k, v), pages = self.data(), sum(-(-length // self.page_size) for length in self.lengths)
        layout: Any = {"value_dim": self.value_dim, "page_size": self.page_size, "values_in_keys": self.values_in_keys}
        cache = kind(copies, self.kv_heads, self.dim, pages * self.page_size, self.stored.name, **layout)
        sequences = [cache.new_sequence() for _ in self.lengths]
        old = np.concatenate([np.arange(length) < length - self.queries for length in self.lengths])
        for tokens, counts in (old, np.subtract(self.lengths, self.queries)), (~old, [self.queries] * len(sequences)):
            step, keys, values = cache.extend(sequences, counts), k[tokens], v[tokens]
            for layer in range(copies):
                cache.write(layer, keys, None if self.values_in_keys else values, step)
        out = np.empty((*q.shape[:2], self.value_dim), q.dtype)
        options: Any = self.options | {"sparse": self.sparse, "out": out}
        return [partial(attention, q, cache, layer, step, **options) for layer in range(copies)]


def random_matrices(generator: np.random.Generator, stored: Format, *shape: int) -> np.ndarray:
    """Weights of about `inputs ** -0.5`: numbers, or ggml's blocks with random codes."""
    if not isinstance(stored, Quantised):
        return _normal(generator, stored, *shape, scale=shape[-1] ** -0.5)
    blocks = generator.integers(256, size=(*shape[:-1], int(shape[-1] * stored.bits) // 8), dtype=np.uint8)
    halves = take_apart(blocks, stored).halves.view(np.float16)
    halves[:] = generator.uniform(-1, 1, halves.shape)
    sample = Linear(blocks.reshape(-1, blocks.shape[-1])[:8], dtype=stored.name).weights.rows(np.arange(8))
    halves[:] = halves * (shape[-1] ** -0.5 / sample.std())
    return blocks


@lru_cache(maxsize=1)
def _mlp_weights(stored: Format, hidden: int, intermediate: int, *experts: int) -> tuple[np.ndarray, ...]:
    generator, shapes = np.random.default_rng(0), [(intermediate, hidden)] * 2 + [(hidden, intermediate)]
    return tuple(random_matrices(generator, stored, *experts, *shape) for shape in shapes)


def _activations(stored: Format, *shape: int) -> np.ndarray:
    return _normal(np.random.default_rng(1), F32 if isinstance(stored, Quantised) else stored, *shape)


@dataclass(frozen=True)
class MlpCase:
    stored: Format
    tokens: int
    hidden: int = 5120
    intermediate: int = 3072

    def __str__(self) -> str:
        return f"MLP {self.tokens} token{'s' * (self.tokens > 1)}, {self.hidden} x {self.intermediate}"

    @property
    def work(self) -> Work:
        weights = 3 * self.hidden * self.intermediate
        return Work(int(weights * self.stored.bits) // 8, 2 * self.tokens * weights, self.stored)

    def data(self) -> tuple[np.ndarray, ...]:
        """x, then the gate, up and down weights."""
        x = _activations(self.stored, self.tokens, self.hidden)
        return x, *_mlp_weights(self.stored, self.hidden, self.intermediate)

    def calls(self, copies: int) -> list[Call]:
        x, gate, up, down = self.data()
        out = np.empty_like(x)
        return [partial(MLP(gate, up, down, dtype=self.stored.name), x, out=out) for _ in range(copies)]


@dataclass(frozen=True)
class MoeCase:
    stored: Format
    tokens: int
    hidden: int = 1024
    intermediate: int = 512
    experts: int = 32
    choices: int = 8

    def __str__(self) -> str:
        sizes = f"{self.choices} of {self.experts} x {self.hidden} x {self.intermediate}"
        return f"MoE {self.tokens} token{'s' * (self.tokens > 1)}, {sizes}"

    @property
    def dense(self) -> MlpCase:
        """An MLP with the same arithmetic."""
        return MlpCase(self.stored, self.tokens, self.hidden, self.choices * self.intermediate)

    @property
    def work(self) -> Work:
        dense, used = self.dense.work, len(np.unique(self.routing()[0]))
        return Work(dense.nbytes * used // self.choices, dense.operations, self.stored)

    def routing(self) -> tuple[np.ndarray, np.ndarray]:
        return route(_normal(np.random.default_rng(2), F32, self.tokens, self.experts), self.choices)

    def data(self) -> tuple[np.ndarray, ...]:
        x = _activations(self.stored, self.tokens, self.hidden)
        return x, *_mlp_weights(self.stored, self.hidden, self.intermediate, self.experts)

    def calls(self, copies: int) -> list[Call]:
        (x, gate, up, down), chosen = self.data(), self.routing()
        out = np.empty_like(x)
        return [partial(MoE(gate, up, down, dtype=self.stored.name), x, *chosen, out=out) for _ in range(copies)]


Case = AttentionCase | MlpCase | MoeCase
