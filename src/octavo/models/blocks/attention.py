"""Grouped-query attention with RoPE, over the paged cache."""

from dataclasses import dataclass

import numpy as np

from octavo.models.blocks.forward_pass import ForwardPass
from octavo.models.blocks.norm import RmsNorm
from octavo.ops.attention import attention
from octavo.ops.layers import Linear
from octavo.ops.rowwise import rope


class _Buffers:
    def __init__(self, tokens: int, heads: int, kv_heads: int, head_dim: int) -> None:
        # Queries, keys and values lie side by side, so that one GEMM makes them all and one call rotates the first two.
        by_head = np.empty((tokens, heads + 2 * kv_heads, head_dim), np.float32)
        self.qkv = by_head.reshape(tokens, -1)
        self.qk = by_head[:, :-kv_heads]
        self.q = by_head[:, :heads]
        self.k = by_head[:, heads:-kv_heads]
        self.v = by_head[:, -kv_heads:]
        self.attended = np.empty((tokens, heads, head_dim), np.float32)
        self.attended_rows = self.attended.reshape(tokens, -1)


@dataclass
class Attention:
    """A mixer. Its sizes, window, scale and soft cap are those that the model's config gives this layer."""

    layer: int
    qkv: list[Linear]  # whose outputs lie side by side; there are several if the matrices differ in type
    output: Linear
    interleaved_rope: bool = False  # whether RoPE pairs neighbouring channels, and not the two halves
    q_norm: RmsNorm | None = None  # of each head
    k_norm: RmsNorm | None = None

    def __call__(self, forward: ForwardPass, x: np.ndarray) -> None:
        """Replace `x` [tokens, hidden] with attention's output."""
        config = forward.config
        buffers = self._project_and_cache(forward, x)
        attention(
            buffers.q,
            forward.cache,
            self.layer,
            forward.step,
            scale=config.attention_scale,
            window=config.windows[self.layer],
            softcap=config.attention_softcap,
            sparse=forward.sparse,
            out=buffers.attended,
        )
        if forward.on_queries:
            forward.on_queries(self.layer, buffers.q)
        self.output(buffers.attended_rows, out=x)

    def update_state(self, forward: ForwardPass, x: np.ndarray) -> None:
        """Cache the keys and values of tokens whose outputs nobody wants."""
        self._project_and_cache(forward, x)

    def _project_and_cache(self, forward: ForwardPass, x: np.ndarray) -> _Buffers:
        config = forward.config
        buffers = forward.buffers(_Buffers, config.heads, config.kv_heads, config.head_dim)
        unfilled = buffers.qkv
        for linear in self.qkv:
            linear(x, out=unfilled[:, : linear.outputs])
            unfilled = unfilled[:, linear.outputs :]
        if self.q_norm:
            self.q_norm(buffers.q, out=buffers.q)
        if self.k_norm:
            self.k_norm(buffers.k, out=buffers.k)
        cos, sin = forward.cos_sin[config.rope_number(self.layer)]
        rope(buffers.qk, cos, sin, interleaved=self.interleaved_rope, out=buffers.qk)
        forward.cache.write(self.layer, buffers.k, buffers.v, forward.step)
        return buffers
