"""Packing a checkpoint's tensors into Octavo's layers."""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from octavo.formats import F16, FLOATS, QUANTISED, Format, Quantised, named_format
from octavo.ggml import QUANTISABLE
from octavo.models.config import Config, Experts
from octavo.models.decoder import Decoder, Vocabulary
from octavo.models.families.family import Family
from octavo.models.loading.checkpoint import EMBEDDINGS, HEAD, ROUTER, Checkpoint, Matrix
from octavo.models.weights import Weights
from octavo.ops.experts import MoE
from octavo.ops.layers import MLP, Linear

_CHOICES = (*FLOATS, *(element for element in QUANTISED if element.name in QUANTISABLE))


def weights_format(weights: Any) -> Format | None:
    """The type that a caller has asked for with `weights=`, if any."""
    return None if weights is None else named_format(weights, "weights", _CHOICES)


def table_format(stored: Format | None) -> Format | None:
    """Every logit and every token's first state comes from a table, so those keep at least eight bits."""
    return named_format("q8_0", "", QUANTISED) if isinstance(stored, Quantised) else stored


def _linear(matrix: Matrix, bias: np.ndarray | None = None) -> Linear:
    return Linear(matrix.array, bias, dtype=matrix.stored.name)


class _CheckpointWeights(Weights):
    def __init__(self, config: Config, checkpoint: Checkpoint, stored: Format | None) -> None:
        """`stored` is the type to hold the matrices in, or None for each one's own."""
        super().__init__(config)
        self._checkpoint, self._stored = checkpoint, stored
        self.interleaved_rope = checkpoint.interleaved_rope
        self.first_type: Format | None = None  # of the first output projection, which sets the cache's default type

    def _norm_weight(self, name: str, size: int, offset: float) -> np.ndarray:
        weight = self._checkpoint.vector(f"model.{name}.weight", size).astype(np.float32)
        return weight + offset if offset and not self._checkpoint.has_norm_offsets else weight

    def _linears(self, outputs: dict[str, int], inputs: int, has_bias: bool) -> list[Linear]:
        """Each run of matrices of one type becomes one GEMM."""
        matrices = {name: self._matrix(name, size, inputs) for name, size in outputs.items()}
        fused = []
        for (stored, _), run in groupby(matrices, lambda name: (matrices[name].stored, matrices[name].array.dtype)):
            names = list(run)
            arrays = [matrices[name].array for name in names]
            bias = np.concatenate([self._bias(name, outputs[name], has_bias) for name in names])
            fused.append(_linear(Matrix(np.concatenate(arrays) if arrays[1:] else arrays[0], stored), bias))
            if len(outputs) == 1:
                self.first_type = self.first_type or stored
        return fused

    def _mlp(self, name: str) -> MLP:
        hidden, inner = self.config.hidden, self.config.intermediate
        gate = self._matrix(f"{name}.gate_proj", inner, hidden)
        up = self._matrix(f"{name}.up_proj", inner, hidden)
        down = self._matrix(f"{name}.down_proj", hidden, inner)
        return MLP(
            gate.array,
            up.array,
            down.array,
            self.config.activation,
            [gate.stored.name, up.stored.name, down.stored.name],
            gate_bias=self._bias(f"{name}.gate_proj", inner, self.config.mlp_bias),
            up_bias=self._bias(f"{name}.up_proj", inner, self.config.mlp_bias),
            down_bias=self._bias(f"{name}.down_proj", hidden, self.config.mlp_bias),
        )

    def _router_and_experts(self, layer: int, experts: Experts) -> tuple[Linear, MoE]:
        hidden = self.config.hidden
        # The router keeps its own type: it is small, and a wrong choice costs more than a rounded weight.
        router = _linear(self._checkpoint.matrix(f"model.layers.{layer}.{ROUTER}.weight", experts.total, hidden))
        stacks = self._checkpoint.experts(layer, experts.total, experts.intermediate, hidden)
        gate, up, down = (stack.held_as(self._stored) for stack in stacks)
        types = [gate.stored.name, up.stored.name, down.stored.name]
        return router, MoE(gate.array, up.array, down.array, self.config.activation, types)

    def _matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self._checkpoint.matrix(f"model.{name}.weight", outputs, inputs).held_as(self._stored)

    def _bias(self, name: str, size: int, in_config: bool) -> np.ndarray:
        tensor = f"model.{name}.bias"
        return self._checkpoint.vector(tensor, size) if self._checkpoint.has_bias(tensor, in_config) else np.zeros(size)


def _vocabulary(config: Config, checkpoint: Checkpoint, stored: Format | None) -> Vocabulary:
    """As in transformers, a stored head that differs from the embeddings is used even if the config ties them."""
    shape = config.vocabulary, config.hidden
    table = checkpoint.matrix(EMBEDDINGS, *shape)
    embeddings = _linear(table.held_as(table_format(stored)))
    if config.tied_embeddings and not checkpoint.has(HEAD):
        return Vocabulary(config, embeddings, embeddings)
    tied_to = table.array.view(np.uint8) if config.tied_embeddings else None
    del table  # before another as large is read
    table = checkpoint.matrix(HEAD, *shape)
    if tied_to is not None and all(map(np.array_equal, tied_to, table.array.view(np.uint8))):
        return Vocabulary(config, embeddings, embeddings)
    if not checkpoint.mixes_types:
        stored = stored or embeddings.weights.format
    return Vocabulary(config, embeddings, _linear(table.held_as(table_format(stored))))


class PackedModel(NamedTuple):
    decoder: Decoder
    vocabulary: Vocabulary
    cache_type: str  # the default: that of the weights, or f16 if they are quantised


def pack_model(family: Family, config: Config, checkpoint: Checkpoint, stored: Format | None) -> PackedModel:
    """`stored` is the type to hold the matrices in; by default, the checkpoint's."""
    # The largest tensors first, so that their passing copies never add to the peak of memory.
    vocabulary = _vocabulary(config, checkpoint, stored)
    if not checkpoint.mixes_types:
        stored = stored or vocabulary.embeddings.weights.format
    weights = _CheckpointWeights(config, checkpoint, stored)
    decoder = family.decoder(weights)
    decoder.norm.weight /= config.logit_divisor  # the head is linear, so this divides the logits
    checkpoint.finish()
    own = weights.first_type or F16
    return PackedModel(decoder, vocabulary, F16.name if isinstance(own, Quantised) else own.name)
