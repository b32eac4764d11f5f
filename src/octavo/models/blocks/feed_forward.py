"""The parts that take each token alone: a gated MLP, or a mixture of them."""

from dataclasses import dataclass

import numpy as np

from octavo.models.blocks.forward_pass import ForwardPass
from octavo.ops.experts import MoE, route
from octavo.ops.layers import MLP, Linear


@dataclass
class DenseFeedForward:
    mlp: MLP

    def __call__(self, forward: ForwardPass, x: np.ndarray) -> None:
        """Replace `x` [tokens, hidden] with `down(activation(gate(x)) * up(x))`."""
        self.mlp(x, out=x)


class _Routing:
    def __init__(self, tokens: int, experts: int, top_k: int) -> None:
        self.logits = np.empty((tokens, experts), np.float32)
        self.expert_ids = np.empty((tokens, top_k), np.int32)
        self.weights = np.empty((tokens, top_k), np.float32)


@dataclass
class RoutedFeedForward:
    router: Linear
    experts: MoE
    top_k: int
    normalise: bool  # whether the chosen experts' weights are scaled to add up to one

    def __call__(self, forward: ForwardPass, x: np.ndarray) -> None:
        """Replace `x` [tokens, hidden] with the weighted sum of each token's `top_k` experts."""
        routing = forward.buffers(_Routing, self.router.outputs, self.top_k)
        self.router(x, out=routing.logits)
        route(routing.logits, self.top_k, normalise=self.normalise, out=(routing.expert_ids, routing.weights))
        self.experts(x, routing.expert_ids, routing.weights, out=x)
