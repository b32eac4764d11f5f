"""Benchmark cases for attention, the gated MLP and the mixture of experts.

Each case has `work`, the least that it must read and compute; `data()`, its random inputs, which peers get too; and
`calls(copies)`, Octavo's calls on that many separate copies of the data. Its `str` labels its row in a table.
"""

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

# Sixteen evenly spaced lengths from 128 to 4,096, in a shuffled order.
RAGGED_LENGTHS = tuple(128 + 3968 * (7 * n % 16) // 15 for n in range(16))


def _normal(generator: np.random.Generator, stored: Format, *shape: int, scale: float = 1) -> np.ndarray:
    return (generator.standard_normal(shape, np.float32) * scale).astype(stored.dtype)


@dataclass(frozen=True)
class AttentionCase:
    """One causal attention call on a batch of sequences."""

    stored: Format  # the cache's format
    lengths: tuple[int, ...]  # each sequence's keys, counting its new tokens
    queries: int = 1  # new tokens in each sequence
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    narrower_values: int = 0  # the size of a value, or 0 if it is `dim`
    alibi: bool = False
    sparse: Sparse | None = None
    window: int | None = None
    masked: bool = False  # whether a mask hides a random tenth of the keys from each query
    values_in_keys: bool = False
    page_size: int = SHEET_TOKENS

    @property
    def value_dim(self) -> int:
        return self.narrower_values or self.dim

    @property
    def given(self) -> Format:
        """The format in which the queries, keys and values are passed in."""
        return F16 if isinstance(self.stored, QuantisedKV) else self.stored

    @property
    def slopes(self) -> np.ndarray | None:
        """The standard ALiBi slopes, one for each query head, if the case has ALiBi."""
        if not self.alibi:
            return None
        return np.float32(2) ** (np.arange(1, self.heads + 1, dtype=np.float32) * -8 / self.heads)

    @property
    def mask(self) -> np.ndarray | None:
        """A boolean mask [tokens, 1, keys] in which true keeps a key, if the case is masked."""
        if not self.masked:
            return None
        mask = np.random.default_rng(1).random((len(self.lengths) * self.queries, 1, max(self.lengths))) > 0.1
        mask[..., 0] = True  # so that every query sees at least one key
        return mask

    @property
    def options(self) -> dict[str, Any]:
        return {"alibi_slopes": self.slopes, "window": self.window, "mask": self.mask}

    def __str__(self) -> str:
        longest = max(self.lengths)
        keys = f"{longest:,}"
        if len(self.lengths) > 1:
            keys = f"{len(self.lengths)} of {min(self.lengths):,}-{longest:,}"
        heads = f"{self.heads}/{self.kv_heads} x {self.dim}"
        if self.value_dim != self.dim:
            heads += f"/{self.value_dim}"
        if self.queries == 1:
            kind = "decode"
        elif self.queries == longest:
            kind = "prefill"
        else:
            kind = f"{self.queries} queries on"
        options = {
            "ALiBi": self.alibi,
            f"window {self.window}": self.window,
            "mask": self.masked,
            "MLA": self.values_in_keys,
            f"pages of {self.page_size}": self.page_size != SHEET_TOKENS,
        }
        return ", ".join([f"{kind} {keys}", heads, *(label for label, applies in options.items() if applies)])

    def _sheet_bytes(self, tokens: int, formats: PageFormat) -> int:
        """The bytes that one KV head stores for a sheet of this many tokens."""
        whole, keys_only = sheet_sizes(self.dim, self.value_dim, tokens, formats)
        return keys_only if self.values_in_keys else whole

    @property
    def work(self) -> Work:
        lengths = np.array(self.lengths)
        window = self.window or max(self.lengths)
        keys_read = int(np.minimum(lengths, window + self.queries - 1).sum())
        scores_per_head = int(np.minimum(lengths[:, None] - np.arange(self.queries), window).sum())

        # A quantised cache holds each sequence's tail, the sheet that is still filling, in floats.
        formats = PageFormat(self.stored, self.stored)
        sheet_tokens = tokens_per_sheet(self.page_size if formats.quantised else SHEET_TOKENS)
        tail_keys = int(np.minimum(lengths % sheet_tokens, window).sum())
        full = (keys_read - tail_keys) * self._sheet_bytes(sheet_tokens, formats)
        tails = tail_keys * self._sheet_bytes(sheet_tokens, formats.open)
        cache_bytes = self.kv_heads * (full + tails) // sheet_tokens

        width = self.dim + self.value_dim
        query_and_output_bytes = len(self.lengths) * self.queries * self.heads * width * self.given.bytes
        return Work(cache_bytes + query_and_output_bytes, 2 * scores_per_head * self.heads * width, self.stored)

    def data(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return q, k and v as [tokens, heads, dim], with the sequences packed in order."""
        normal = partial(_normal, np.random.default_rng(0), self.given)
        q = normal(len(self.lengths) * self.queries, self.heads, self.dim)
        k, v = (normal(sum(self.lengths), self.kv_heads, size) for size in (self.dim, self.value_dim))
        return q, k, k[..., : self.value_dim] if self.values_in_keys else v

    def calls(self, copies: int, kind: type[KVCache] = KVCache) -> list[Call]:
        """Fill a cache of class `kind` that has one layer for each copy, and return a call on each layer."""
        q, k, v = self.data()
        pages = sum(-(-length // self.page_size) for length in self.lengths)
        cache = kind(
            layers=copies,
            kv_heads=self.kv_heads,
            head_dim=self.dim,
            capacity=pages * self.page_size,
            dtype=self.stored.name,
            value_dim=self.value_dim,
            page_size=self.page_size,
            values_in_keys=self.values_in_keys,
        )
        sequences = [cache.new_sequence() for _ in self.lengths]
        # The first step writes the past tokens. The second writes the new ones, and is the step that the calls attend.
        is_past = np.concatenate([np.arange(length) < length - self.queries for length in self.lengths])
        past_counts = [length - self.queries for length in self.lengths]
        new_counts = [self.queries] * len(sequences)
        for tokens, counts in (is_past, past_counts), (~is_past, new_counts):
            step = cache.extend(sequences, counts)
            keys = k[tokens]
            values = None if self.values_in_keys else v[tokens]
            for layer in range(copies):
                cache.write(layer, keys, values, step)
        out = np.empty((*q.shape[:2], self.value_dim), q.dtype)
        options: Any = self.options | {"sparse": self.sparse, "out": out}
        return [partial(attention, q, cache, layer, step, **options) for layer in range(copies)]


def random_matrices(generator: np.random.Generator, stored: Format, *shape: int) -> np.ndarray:
    """Return random weights whose spread is about `inputs ** -0.5`: floats, or ggml's blocks as bytes."""
    if not isinstance(stored, Quantised):
        return _normal(generator, stored, *shape, scale=shape[-1] ** -0.5)
    blocks = generator.integers(256, size=(*shape[:-1], int(shape[-1] * stored.bits) // 8), dtype=np.uint8)
    # Random bytes make wild f16 scales. Replace them, and then rescale by the spread of a few decoded rows.
    halves = take_apart(blocks, stored).header.view(np.float16)
    halves[:] = generator.uniform(-1, 1, halves.shape)
    sample = Linear(blocks.reshape(-1, blocks.shape[-1])[:8], dtype=stored.name).weights.rows(np.arange(8))
    halves[:] = halves * (shape[-1] ** -0.5 / sample.std())
    return blocks


@lru_cache(maxsize=1)
def _mlp_weights(stored: Format, hidden: int, intermediate: int, *experts: int) -> tuple[np.ndarray, ...]:
    generator = np.random.default_rng(0)
    shapes = [(intermediate, hidden)] * 2 + [(hidden, intermediate)]
    return tuple(random_matrices(generator, stored, *experts, *shape) for shape in shapes)


def _activations(stored: Format, *shape: int) -> np.ndarray:
    return _normal(np.random.default_rng(1), F32 if isinstance(stored, Quantised) else stored, *shape)


def _count_of_tokens(tokens: int) -> str:
    return "1 token" if tokens == 1 else f"{tokens} tokens"


@dataclass(frozen=True)
class MlpCase:
    """One call to a gated MLP whose weights are in the format `stored`."""

    stored: Format
    tokens: int
    hidden: int = 5120
    intermediate: int = 3072

    def __str__(self) -> str:
        return f"MLP {_count_of_tokens(self.tokens)}, {self.hidden} x {self.intermediate}"

    @property
    def work(self) -> Work:
        weights = 3 * self.hidden * self.intermediate
        return Work(int(weights * self.stored.bits) // 8, 2 * self.tokens * weights, self.stored)

    def data(self) -> tuple[np.ndarray, ...]:
        """Return the activations, and then the gate, up and down weights."""
        x = _activations(self.stored, self.tokens, self.hidden)
        return x, *_mlp_weights(self.stored, self.hidden, self.intermediate)

    def calls(self, copies: int) -> list[Call]:
        x, gate, up, down = self.data()
        out = np.empty_like(x)
        return [partial(MLP(gate, up, down, dtype=self.stored.name), x, out=out) for _ in range(copies)]


@dataclass(frozen=True)
class MoeCase:
    """One call to a mixture of experts, with the routing already done."""

    stored: Format
    tokens: int
    hidden: int = 1024
    intermediate: int = 512
    experts: int = 32
    choices: int = 8  # top-k: the experts that each token is routed to

    def __str__(self) -> str:
        sizes = f"{self.choices} of {self.experts} x {self.hidden} x {self.intermediate}"
        return f"MoE {_count_of_tokens(self.tokens)}, {sizes}"

    @property
    def dense(self) -> MlpCase:
        """A dense MLP that does the same amount of arithmetic."""
        return MlpCase(self.stored, self.tokens, self.hidden, self.choices * self.intermediate)

    @property
    def work(self) -> Work:
        expert_ids, _ = self.routing()
        experts_used = len(np.unique(expert_ids))
        dense = self.dense.work
        return Work(dense.nbytes * experts_used // self.choices, dense.operations, self.stored)

    def routing(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each token's expert ids and their weights, from random logits."""
        return route(_normal(np.random.default_rng(2), F32, self.tokens, self.experts), self.choices)

    def data(self) -> tuple[np.ndarray, ...]:
        x = _activations(self.stored, self.tokens, self.hidden)
        return x, *_mlp_weights(self.stored, self.hidden, self.intermediate, self.experts)

    def calls(self, copies: int) -> list[Call]:
        x, gate, up, down = self.data()
        expert_ids, weights = self.routing()
        out = np.empty_like(x)
        layers = [MoE(gate, up, down, dtype=self.stored.name) for _ in range(copies)]
        return [partial(layer, x, expert_ids, weights, out=out) for layer in layers]


Case = AttentionCase | MlpCase | MoeCase
