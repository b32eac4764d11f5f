"""The decoder that every architecture runs on. Activations are fp32, whatever the weights' type."""

from dataclasses import dataclass

import numpy as np

from octavo.cache.kv_cache import KVCache
from octavo.cache.sparse import Sparse
from octavo.cache.step import Step
from octavo.models.config import Config
from octavo.ops.attention import attention
from octavo.ops.experts import MoE, route
from octavo.ops.layers import MLP, Linear
from octavo.ops.rowwise import add, rms_norm, rope


class Activations:
    """The arrays that one step's layers work in."""

    def __init__(self, config: Config, tokens: int) -> None:
        heads, kv_heads, self._ropes = config.heads, config.kv_heads, config.ropes
        self.hidden, self.branch = np.empty((2, tokens, config.hidden), np.float32)
        by_head = np.empty((tokens, heads + 2 * kv_heads, config.head_dim), np.float32)
        self.qkv, self.qk = by_head.reshape(tokens, -1), by_head[:, :-kv_heads]
        self.q, self.k, self.v = by_head[:, :heads], by_head[:, heads:-kv_heads], by_head[:, -kv_heads:]
        self.attended = np.empty(self.q.shape, np.float32)
        self.attended_rows = self.attended.reshape(tokens, -1)
        self.turns = np.empty((len(config.ropes), 2, tokens, config.head_dim // 2), np.float32)  # cosines and sines
        self.router_logits = np.empty((tokens, config.experts), np.float32)
        self.chosen = np.empty((tokens, config.choices), np.int32), np.empty((tokens, config.choices), np.float32)

    def begin(self, embedded: np.ndarray, positions: np.ndarray) -> None:
        self.hidden[:] = embedded
        for turns, each in zip(self.turns, self._ropes, strict=True):
            angles = positions[:, None] * each.frequencies  # in float64, as fp32 blurs distant positions
            turns[0], turns[1] = np.cos(angles), np.sin(angles)
            if each.magnitude != 1:
                turns *= each.magnitude


@dataclass
class Layer:
    config: Config
    number: int
    qkv: list[Linear]  # whose results lie side by side
    output: Linear
    mlp: MLP | MoE
    router: Linear | None
    attention_norm: np.ndarray
    mlp_norm: np.ndarray
    q_norm: np.ndarray | None = None
    k_norm: np.ndarray | None = None
    attended_norm: np.ndarray | None = None
    mlp_result_norm: np.ndarray | None = None
    interleaved: bool = False  # RoPE's pairs

    def __call__(self, x: Activations, cache: KVCache, step: Step, sparse: Sparse | None) -> None:
        """Update `x.hidden` [tokens, hidden]. It calls nothing but ops, so it can be captured."""
        self.write(x, cache, step)
        self.attend(x, cache, step, sparse)
        self.feed_forward(x)

    def write(self, x: Activations, cache: KVCache, step: Step) -> None:
        """Make the queries, and cache the keys and values."""
        rms_norm(x.hidden, self.attention_norm, self.config.norm_eps, out=x.branch)
        unfilled = x.qkv
        for linear in self.qkv:
            linear(x.branch, out=unfilled[:, : linear.outputs])
            unfilled = unfilled[:, linear.outputs :]
        self._norm(x.q, self.q_norm)
        self._norm(x.k, self.k_norm)
        cos, sin = x.turns[-1 if self.config.windows[self.number] else 0]
        rope(x.qk, cos, sin, interleaved=self.interleaved, out=x.qk)
        cache.write(self.number, x.k, x.v, step)

    def attend(self, x: Activations, cache: KVCache, step: Step, sparse: Sparse | None) -> None:
        config, window = self.config, self.config.windows[self.number]
        scale, softcap = config.attention_scale, config.attention_softcap
        attention(
            x.q, cache, self.number, step, scale=scale, window=window, softcap=softcap, sparse=sparse, out=x.attended
        )
        self._norm(self.output(x.attended_rows, out=x.branch), self.attended_norm)
        add(x.hidden, x.branch, scale=config.residual_scale, out=x.hidden)

    def feed_forward(self, x: Activations) -> None:
        config, chosen = self.config, tuple[np.ndarray, ...]()
        rms_norm(x.hidden, self.mlp_norm, config.norm_eps, out=x.branch)
        if self.router:
            self.router(x.branch, out=x.router_logits)
            chosen = route(x.router_logits, config.choices, normalise=config.normalise_choices, out=x.chosen)
        self._norm(self.mlp(x.branch, *chosen, out=x.branch), self.mlp_result_norm)
        add(x.hidden, x.branch, scale=config.residual_scale, out=x.hidden)

    def _norm(self, rows: np.ndarray, gains: np.ndarray | None) -> None:
        if gains is not None:
            rms_norm(rows, gains, self.config.norm_eps, out=rows)


@dataclass
class Decoder:
    config: Config
    layers: list[Layer]
    norm: np.ndarray

    def __call__(self, x: Activations, cache: KVCache, step: Step, sparse: Sparse | None) -> None:
        for layer in self.layers:
            layer(x, cache, step, sparse)

    def normed(self, hidden: np.ndarray) -> np.ndarray:
        """In place."""
        return rms_norm(hidden, self.norm, self.config.norm_eps, out=hidden)


@dataclass
class Vocabulary:
    """From token ids to the decoder's input, and from its output to logits."""

    config: Config
    embeddings: Linear
    head: Linear

    def embed(self, token_ids: np.ndarray) -> np.ndarray:
        return np.multiply(self.embeddings.weights.rows(token_ids), self.config.embedding_scale, dtype=np.float32)

    def capped(self, logits: np.ndarray) -> np.ndarray:
        """The head's results, in place."""
        if cap := self.config.logit_softcap:
            np.multiply(np.tanh(np.divide(logits, cap, logits), logits), cap, logits)
        return logits
