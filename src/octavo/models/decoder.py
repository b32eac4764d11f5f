"""The decoder of Llama and Granite, with dense or expert MLPs. Activations are fp32, whatever the weights' type."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np

from octavo.cache.kv_cache import KVCache
from octavo.cache.sparse import Sparse
from octavo.cache.step import Step
from octavo.formats import QUANTISED, WEIGHTS, Format, Quantised, named_format
from octavo.models.checkpoint import Checkpoint, Matrix
from octavo.models.config import Config
from octavo.ops.attention import attention
from octavo.ops.experts import MoE, route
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
        self.router_logits = np.empty((tokens, config.experts), np.float32)
        self.chosen = np.empty((tokens, config.choices), np.int32), np.empty((tokens, config.choices), np.float32)


def _linear(matrix: Matrix, bias: np.ndarray | None = None) -> Linear:
    return Linear(matrix.array, bias, dtype=matrix.stored.name)


def _gated(kind: Any, matrices: list[Matrix], activation: str, **biases: Any) -> Any:
    return kind(*(each.array for each in matrices), activation, [each.stored.name for each in matrices], **biases)


def _side_by_side(parts: list[tuple[Matrix, np.ndarray]]) -> list[tuple[Linear, slice]]:
    """One product for each run of weights of one type, and the columns of the joint result that it fills."""
    products, start = [], 0
    for (stored, _), alike in groupby(parts, lambda part: (part[0].stored, part[0].array.dtype)):
        matrices, biases = zip(*alike, strict=True)
        joined = np.concatenate([matrix.array for matrix in matrices])
        products.append((_linear(Matrix(joined, stored), np.concatenate(biases)), slice(start, start + len(joined))))
        start += len(joined)
    return products


class Layer:
    def __init__(self, config: Config, checkpoint: Checkpoint, number: int, stored: Format | None) -> None:
        prefix = f"model.layers.{number}"

        def weight(name: str, *shape: int) -> Matrix:
            return checkpoint.matrix(f"{prefix}.{name}.weight", *shape).held_as(stored)

        def bias(name: str, size: int) -> np.ndarray:
            present = config.mlp_bias if name.startswith("mlp") else config.attention_bias
            return checkpoint.vector(f"{prefix}.{name}.bias", size) if present else np.zeros(size)

        hidden, inner = config.hidden, config.intermediate
        q_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.config, self.number, self.interleaved = config, number, checkpoint.interleaved_rope
        self.attention_norm = checkpoint.vector(f"{prefix}.input_layernorm.weight", hidden)
        sizes = {"self_attn.q_proj": q_size, "self_attn.k_proj": kv_size, "self_attn.v_proj": kv_size}
        self.qkv = _side_by_side([(weight(name, size, hidden), bias(name, size)) for name, size in sizes.items()])
        self.output = _linear(weight("self_attn.o_proj", hidden, q_size), bias("self_attn.o_proj", hidden))

        self.mlp_norm = checkpoint.vector(f"{prefix}.post_attention_layernorm.weight", hidden)
        if config.experts:
            # The router keeps its own type: it is small, and a wrong choice costs more than a rounded weight.
            router = checkpoint.matrix(f"{prefix}.block_sparse_moe.router.layer.weight", config.experts, hidden)
            stacks = [stack.held_as(stored) for stack in checkpoint.experts(number, config.experts, inner, hidden)]
            self.router, self.mlp = _linear(router), _gated(MoE, stacks, config.activation)
        else:
            shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
            weights = [weight(f"mlp.{part}_proj", *shape) for part, shape in shapes.items()]
            named = {f"{part}_bias": bias(f"mlp.{part}_proj", shape[0]) for part, shape in shapes.items()}
            self.mlp = _gated(MLP, weights, config.activation, **named)

    def __call__(self, x: Activations, cache: KVCache, step: Step, sparse: Sparse | None) -> None:
        config = self.config
        rms_norm(x.hidden, self.attention_norm, config.norm_eps, out=x.branch)
        for linear, columns in self.qkv:
            linear(x.branch, out=x.qkv[:, columns])
        rope(x.qk, x.cos, x.sin, interleaved=self.interleaved, out=x.qk)
        cache.write(self.number, x.k, x.v, step)
        attention(x.q, cache, self.number, step, scale=config.attention_scale, sparse=sparse, out=x.attended)
        add(x.hidden, self.output(x.attended_rows, out=x.branch), scale=config.residual_scale, out=x.hidden)

        rms_norm(x.hidden, self.mlp_norm, config.norm_eps, out=x.branch)
        chosen: tuple = ()
        if config.experts:
            chosen = route(self.router(x.branch, out=x.router_logits), config.choices, out=x.chosen)
        add(x.hidden, self.mlp(x.branch, *chosen, out=x.branch), scale=config.residual_scale, out=x.hidden)


class Decoder:
    """`dtype` is the type to hold the matrices in; by default, the checkpoint's."""

    def __init__(self, config: Config, checkpoint: Checkpoint, dtype: Any = None) -> None:
        stored = None if dtype is None else named_format(dtype, "weights", WEIGHTS)

        def table(name: str) -> Linear:
            """Every logit and every token's first state comes from these, so they keep at least eight bits."""
            least = named_format("q8_0", "", QUANTISED) if isinstance(stored, Quantised) else stored
            return _linear(checkpoint.matrix(name, config.vocabulary, config.hidden).held_as(least))

        # The largest tensors first, so that their passing copies never add to the peak of memory.
        self.config, self.embeddings = config, table("model.embed_tokens.weight")
        stored = stored or (None if checkpoint.mixes_types else self.embeddings.weights.format)
        self.head = self.embeddings if config.tied_embeddings else table("lm_head.weight")
        self.layers = [Layer(config, checkpoint, number, stored) for number in range(config.layers)]
        self.norm = checkpoint.vector("model.norm.weight", config.hidden).astype(np.float32) / config.logit_divisor
        self.dtype = self.layers[0].output.weights.format.name
        checkpoint.finish()

    def embed(self, token_ids: np.ndarray, positions: np.ndarray, x: Activations) -> None:
        x.hidden[:] = self.embeddings.weights.rows(token_ids)
        x.hidden *= self.config.embedding_scale
        angles = positions[:, None] * self.config.rope_frequencies  # in float64, as fp32 blurs distant positions
        x.cos[:], x.sin[:] = np.cos(angles), np.sin(angles)

    def __call__(
        self,
        x: Activations,
        cache: KVCache,
        step: Step,
        sparse: Sparse | None,
        after_layer: Callable[[int], None] | None = None,
    ) -> None:
        """Take `x.hidden` [tokens, hidden] through every layer. It calls nothing but ops, so it can be captured."""
        for layer in self.layers:
            layer(x, cache, step, sparse)
            if after_layer:
                after_layer(layer.number)

    def logits(self, hidden: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """[tokens, hidden] to [tokens, vocabulary]."""
        return self.head(rms_norm(hidden, self.norm, self.config.norm_eps), out=out)
