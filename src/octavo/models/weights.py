"""Where a family gets its parts' weights, whether they are in a file or in a live transformers model."""

from abc import ABC, abstractmethod

import numpy as np

from octavo.models.blocks import Attention, DenseFeedForward, RmsNorm, RoutedFeedForward
from octavo.models.config import Config, Experts
from octavo.ops.experts import MoE
from octavo.ops.layers import MLP, Linear


class Weights(ABC):
    """Builds parts from tensors that are named as in transformers' decoder, such as "layers.0.self_attn.q_proj"."""

    interleaved_rope = False  # whether the queries' and keys' rows are stored in RoPE's pairs

    def __init__(self, config: Config) -> None:
        self.config = config

    def norm(self, name: str, size: int | None = None, offset: float = 0) -> RmsNorm:
        """`size` is the hidden size by default. `offset` is what the family adds to the stored weight."""
        return RmsNorm(self._norm_weight(name, size or self.config.hidden, offset), self.config.norm_eps)

    def attention(self, layer: int, q_norm: RmsNorm | None = None, k_norm: RmsNorm | None = None) -> Attention:
        config, prefix = self.config, f"layers.{layer}.self_attn"
        q_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        sizes = {f"{prefix}.q_proj": q_size, f"{prefix}.k_proj": kv_size, f"{prefix}.v_proj": kv_size}
        qkv = self._linears(sizes, config.hidden, config.qkv_bias)
        [output] = self._linears({f"{prefix}.o_proj": config.hidden}, q_size, config.output_bias)
        return Attention(layer, qkv, output, self.interleaved_rope, q_norm, k_norm)

    def feed_forward(self, layer: int) -> DenseFeedForward | RoutedFeedForward:
        """A mixture of experts if the config gives this layer one, and otherwise a gated MLP."""
        experts = self.config.experts
        if experts and layer in experts.layers:
            router, mixture = self._router_and_experts(layer, experts)
            return RoutedFeedForward(router, mixture, experts.top_k, experts.normalise)
        return DenseFeedForward(self._mlp(f"layers.{layer}.mlp"))

    @abstractmethod
    def _norm_weight(self, name: str, size: int, offset: float) -> np.ndarray:
        """The fp32 factors [size], with the offset added."""

    @abstractmethod
    def _linears(self, outputs: dict[str, int], inputs: int, has_bias: bool) -> list[Linear]:
        """Layers whose results, side by side, are those of the named ones. Neighbours may be fused."""

    @abstractmethod
    def _mlp(self, name: str) -> MLP: ...

    @abstractmethod
    def _router_and_experts(self, layer: int, experts: Experts) -> tuple[Linear, MoE]: ...
