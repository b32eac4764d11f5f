"""Packing a checkpoint's tensors into a decoder's layers."""

from itertools import groupby
from typing import Any

import numpy as np

from octavo.formats import F16, FLOATS, QUANTISED, Format, Quantised, named_format
from octavo.ggml import QUANTISABLE
from octavo.models.checkpoint import EMBEDDINGS, HEAD, ROUTER, Checkpoint, Matrix
from octavo.models.config import Config
from octavo.models.decoder import Decoder, Layer, Vocabulary
from octavo.ops.experts import MoE
from octavo.ops.layers import MLP, Linear

_CHOICES = (*FLOATS, *(element for element in QUANTISED if element.name in QUANTISABLE))


def weights_format(weights: Any) -> Format | None:
    """The type that a caller has asked for, if any."""
    return None if weights is None else named_format(weights, "weights", _CHOICES)


def cache_type(decoder: Decoder) -> str:
    own = decoder.layers[0].output.weights.format
    return F16.name if isinstance(own, Quantised) else own.name


def table_format(stored: Format | None) -> Format | None:
    """Every logit and every token's first state comes from a table, so those keep at least eight bits."""
    return named_format("q8_0", "", QUANTISED) if isinstance(stored, Quantised) else stored


def _linear(matrix: Matrix, bias: np.ndarray | None = None) -> Linear:
    return Linear(matrix.array, bias, dtype=matrix.stored.name)


def _gated(kind: Any, matrices: list[Matrix], activation: str, **biases: Any) -> Any:
    return kind(*(each.array for each in matrices), activation, [each.stored.name for each in matrices], **biases)


def _side_by_side(parts: list[tuple[Matrix, np.ndarray]]) -> list[Linear]:
    """One product for each run of weights of one type."""
    products = []
    for (stored, _), alike in groupby(parts, lambda part: (part[0].stored, part[0].array.dtype)):
        matrices, biases = zip(*alike, strict=True)
        joined = np.concatenate([matrix.array for matrix in matrices])
        products.append(_linear(Matrix(joined, stored), np.concatenate(biases)))
    return products


def _gains(config: Config, checkpoint: Checkpoint, name: str, size: int) -> np.ndarray:
    stored = checkpoint.vector(f"{name}.weight", size).astype(np.float32)
    return stored + 1 if config.architecture.is_gemma and not checkpoint.whole_gains else stored


def _layer(config: Config, checkpoint: Checkpoint, number: int, stored: Format | None) -> Layer:
    prefix, hidden = f"model.layers.{number}", config.hidden

    def weight(name: str, *shape: int) -> Matrix:
        return checkpoint.matrix(f"{prefix}.{name}.weight", *shape).held_as(stored)

    def bias(part: str, size: int, in_config: bool) -> np.ndarray:
        name = f"{prefix}.{part}.bias"
        return checkpoint.vector(name, size) if checkpoint.has_bias(name, in_config) else np.zeros(size)

    norms: dict[str, Any] = {
        role: _gains(config, checkpoint, f"{prefix}.{name}", config.head_dim if "self_attn" in name else hidden)
        for role, name in config.architecture.norms.items()
    }
    q_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
    sizes = {"self_attn.q_proj": q_size, "self_attn.k_proj": kv_size, "self_attn.v_proj": kv_size}
    qkv = _side_by_side([(weight(name, n, hidden), bias(name, n, config.qkv_bias)) for name, n in sizes.items()])
    output = _linear(weight("self_attn.o_proj", hidden, q_size), bias("self_attn.o_proj", hidden, config.output_bias))
    if number in config.expert_layers:
        # The router keeps its own type: it is small, and a wrong choice costs more than a rounded weight.
        router = _linear(checkpoint.matrix(f"{prefix}.{ROUTER}.weight", config.experts, hidden))
        stacks = checkpoint.experts(number, config.experts, config.expert_intermediate, hidden)
        mlp = _gated(MoE, [stack.held_as(stored) for stack in stacks], config.activation)
    else:
        inner = config.intermediate
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        weights = [weight(f"mlp.{part}_proj", *shape) for part, shape in shapes.items()]
        named = {f"{part}_bias": bias(f"mlp.{part}_proj", shape[0], config.mlp_bias) for part, shape in shapes.items()}
        router, mlp = None, _gated(MLP, weights, config.activation, **named)
    return Layer(config, number, qkv, output, mlp, router, **norms, interleaved=checkpoint.interleaved_rope)


def _vocabulary(config: Config, checkpoint: Checkpoint, stored: Format | None) -> Vocabulary:
    """As in transformers, a stored head that differs from the embeddings is used even if the config ties them."""
    shape = config.vocabulary, config.hidden
    table = checkpoint.matrix(EMBEDDINGS, *shape)
    embeddings = _linear(table.held_as(table_format(stored)))
    if config.tied_embeddings and not checkpoint.has(HEAD):
        return Vocabulary(config, embeddings, embeddings)
    tied_to = table.array.view(np.uint8) if config.tied_embeddings else None
    del table
    table = checkpoint.matrix(HEAD, *shape)
    if tied_to is not None and all(map(np.array_equal, tied_to, table.array.view(np.uint8))):
        return Vocabulary(config, embeddings, embeddings)
    if not checkpoint.mixes_types:
        stored = stored or embeddings.weights.format
    return Vocabulary(config, embeddings, _linear(table.held_as(table_format(stored))))


def pack_model(config: Config, checkpoint: Checkpoint, stored: Format | None) -> tuple[Decoder, Vocabulary]:
    """`stored` is the type to hold the matrices in; by default, the checkpoint's."""
    # The largest tensors first, so that their passing copies never add to the peak of memory.
    vocabulary = _vocabulary(config, checkpoint, stored)
    if not checkpoint.mixes_types:
        stored = stored or vocabulary.embeddings.weights.format
    layers = [_layer(config, checkpoint, number, stored) for number in range(config.layers)]
    norm = _gains(config, checkpoint, "model.norm", config.hidden) / config.logit_divisor
    checkpoint.finish()
    return Decoder(config, layers, norm), vocabulary
