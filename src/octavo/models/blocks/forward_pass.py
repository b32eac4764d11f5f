"""What every block of a decoder needs to know about one step."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from octavo.cache.kv_cache import KVCache
from octavo.cache.sparse import Sparse
from octavo.cache.step import Step
from octavo.models.config import Config

Buffers = TypeVar("Buffers")


class ForwardPass:
    """A step's tokens on their way through the blocks. Its arrays never move, so a graph can replay a pass."""

    def __init__(self, config: Config, tokens: int, cache: KVCache, step: Step, sparse: Sparse | None = None) -> None:
        self.config, self.tokens = config, tokens
        self.cache, self.step, self.sparse = cache, step, sparse
        # The residual stream, and the branch that a block computes and then adds to it.
        self.hidden, self.branch = np.empty((2, tokens, config.hidden), np.float32)
        self.cos_sin = np.empty((len(config.ropes), 2, tokens, config.head_dim // 2), np.float32)
        # If it is set, each attention layer calls it with the layer's number and its queries, after attending.
        self.on_queries: Callable[[int, np.ndarray], None] | None = None
        self._buffers: dict[Hashable, Any] = {}

    def begin(self, embedded: np.ndarray, positions: np.ndarray) -> None:
        """Fill in the inputs: embeddings [tokens, hidden], and RoPE's tables for their positions [tokens]."""
        self.hidden[:] = embedded
        for cos_sin, rope in zip(self.cos_sin, self.config.ropes, strict=True):
            angles = positions[:, None] * rope.frequencies  # in float64, as fp32 blurs distant positions
            cos_sin[0] = np.cos(angles)
            cos_sin[1] = np.sin(angles)
            if rope.magnitude != 1:
                cos_sin *= rope.magnitude

    def buffers(self, make: Callable[..., Buffers], *sizes: int) -> Buffers:
        """A part's working arrays, `make(tokens, *sizes)`. Blocks run in turn, so parts of one shape share them."""
        key = make, sizes
        if key not in self._buffers:
            self._buffers[key] = make(self.tokens, *sizes)
        return self._buffers[key]

    def only(self, rows: list[int]) -> "ForwardPass":
        """A pass with a copy of these rows, for parts that take each token alone."""
        fewer = ForwardPass(self.config, len(rows), self.cache, self.step, self.sparse)
        fewer.hidden[:] = self.hidden[rows]
        return fewer
