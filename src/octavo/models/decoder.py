"""The forward pass that every family runs, and the tables at its two ends."""

from dataclasses import dataclass

import numpy as np

from octavo.execution.dispatch import capturing
from octavo.execution.graph import Graph
from octavo.interrupts import deferred
from octavo.models.blocks import Block, ForwardPass, RmsNorm
from octavo.models.config import Config
from octavo.ops.layers import Linear


@dataclass
class Decoder:
    config: Config
    blocks: list[Block]
    norm: RmsNorm

    def __call__(self, forward: ForwardPass, wanted: list[int] | None = None) -> np.ndarray:
        """Add a step's tokens to the cache, and return the final hidden states [rows, hidden] of the `wanted` rows.

        Without `wanted` it returns every row, and calls nothing but ops, so that a graph can capture it.
        """
        *blocks, last = self.blocks
        if capturing() or forward.on_queries:
            for block in blocks:
                block(forward)
        else:
            _run_as_graphs(blocks, forward)
        hidden = last(forward, wanted)
        return self.norm(hidden, out=hidden)


def _run_as_graphs(blocks: list[Block], forward: ForwardPass) -> None:
    """Python is quicker all at once than between kernels that empty the CPU's caches, so the blocks are captured first.

    Each has a graph of its own, so that Ctrl-C need not wait for them all.
    """
    graphs = [Graph() for _ in blocks]
    for graph, block in zip(graphs, blocks, strict=True):
        with graph:
            block(forward)
    for graph in graphs:
        graph.replay()
        deferred.check()


@dataclass
class Vocabulary:
    """From token ids to the decoder's input, and from its output to logits."""

    config: Config
    embeddings: Linear
    head: Linear

    def embed(self, token_ids: np.ndarray) -> np.ndarray:
        return np.multiply(self.embeddings.weights.rows(token_ids), self.config.embedding_scale, dtype=np.float32)

    def capped(self, logits: np.ndarray) -> np.ndarray:
        """Apply the model's soft cap, if it has one, to the head's results in place."""
        if cap := self.config.logit_softcap:
            logits /= cap
            np.tanh(logits, out=logits)
            logits *= cap
        return logits
