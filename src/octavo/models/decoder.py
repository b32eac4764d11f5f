"""The Llama decoder. Activations are fp32, whatever the weights' type."""

from typing import Any

import numpy as np

from octavo.cache.kv_cache import KVCache
from octavo.cache.step import Step
from octavo.models.checkpoint import Checkpoint
from octavo.models.config import Config
from octavo.ops.attention import attention
from octavo.ops.layers import MLP, Linear
from octavo.ops.rowwise import add, rms_norm, rope


class Activations:
    """The arrays that one step's layers work in."""

    def __init__(self, config: Config, tokens: int) -> None:
        heads, kv_heads = config.heads, config.kv_heads
        self.hidden, self.branch = np.empty((2, tokens, config.hidden), np.float32)
        by_head = np.empty((tokens, heads + 2 * kv_heads, config.head_dim), np.float32)
        self.qkv, self.qk = by_head.reshape(tokens, -1), by_head[:, :-kv_heads]
        self.q, self.k, self.v = by_head[:, :heads], by_head[:, heads:-kv_heads], by_head[:, -kv_heads:]
        self.attended = np.empty(self.q.shape, np.float32)
        self.attended_rows = self.attended.reshape(tokens, -1)
        self.cos, self.sin = np.empty((2, tokens, config.head_dim // 2), np.float32)


class Layer:
    def __init__(self, config: Config, checkpoint: Checkpoint, number: int, dtype: Any) -> None:
        def weight(name: str, *shape: int) -> np.ndarray:
            return checkpoint.tensor(f"model.layers.{number}.{name}.weight", *shape)

        def bias(name: str, size: int) -> Any:
            present = config.mlp_bias if name.startswith("mlp") else config.attention_bias
            return checkpoint.tensor(f"model.layers.{number}.{name}.bias", size) if present else np.zeros(size)

        hidden, inner = config.hidden, config.intermediate
        q_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        parts = ("self_attn.q_proj", q_size), ("self_attn.k_proj", kv_size), ("self_attn.v_proj", kv_size)
        self.number, self.eps = number, config.norm_eps
        self.attention_norm = weight("input_layernorm", hidden)
        self.qkv = Linear(
            np.concatenate([weight(name, size, hidden) for name, size in parts]),
            np.concatenate([bias(name, size) for name, size in parts]),
            dtype=dtype,
        )
        self.output = Linear(weight("self_attn.o_proj", hidden, q_size), bias("self_attn.o_proj", hidden), dtype=dtype)
        self.mlp_norm = weight("post_attention_layernorm", hidden)
        self.mlp = MLP(
            weight("mlp.gate_proj", inner, hidden),
            weight("mlp.up_proj", inner, hidden),
            weight("mlp.down_proj", hidden, inner),
            config.activation,
            dtype,
            gate_bias=bias("mlp.gate_proj", inner),
            up_bias=bias("mlp.up_proj", inner),
            down_bias=bias("mlp.down_proj", hidden),
        )

    def __call__(self, x: Activations, cache: KVCache, step: Step) -> None:
        self.qkv(rms_norm(x.hidden, self.attention_norm, self.eps, out=x.branch), out=x.qkv)
        rope(x.qk, x.cos, x.sin, out=x.qk)
        cache.write(self.number, x.k, x.v, step)
        attention(x.q, cache, self.number, step, out=x.attended)
        add(x.hidden, self.output(x.attended_rows, out=x.branch), out=x.hidden)

        rms_norm(x.hidden, self.mlp_norm, self.eps, out=x.branch)
        add(x.hidden, self.mlp(x.branch, out=x.branch), out=x.hidden)


class Decoder:
    """`dtype` is the type to hold the matrices in; by default, that of the checkpoint's embeddings."""

    def __init__(self, config: Config, checkpoint: Checkpoint, dtype: Any = None) -> None:
        def table(name: str) -> Linear:
            return Linear(checkpoint.tensor(name, config.vocabulary, config.hidden), dtype=dtype)

        # The largest tensors first, so that their passing copies never add to the peak of memory.
        self.config, self.embeddings = config, table("model.embed_tokens.weight")
        self.dtype = dtype = self.embeddings.weights.format.name
        self.head = self.embeddings if config.tied_embeddings else table("lm_head.weight")
        self.layers = [Layer(config, checkpoint, number, dtype) for number in range(config.layers)]
        self.norm = checkpoint.tensor("model.norm.weight", config.hidden)

    def embed(self, token_ids: np.ndarray, positions: np.ndarray, x: Activations) -> None:
        x.hidden[:] = self.embeddings.weights.rows(token_ids)
        angles = positions[:, None] * self.config.rope_frequencies  # in float64, as fp32 blurs distant positions
        x.cos[:], x.sin[:] = np.cos(angles), np.sin(angles)

    def __call__(self, x: Activations, cache: KVCache, step: Step) -> None:
        """Take `x.hidden` [tokens, hidden] through every layer. It calls nothing but ops, so it can be captured."""
        for layer in self.layers:
            layer(x, cache, step)

    def logits(self, hidden: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """[tokens, hidden] to [tokens, vocabulary]."""
        return self.head(rms_norm(hidden, self.norm, self.config.norm_eps), out=out)
