"""Running the decoder on a step. Decode steps replay a graph, as Python would take a third of their time."""

from collections.abc import Collection
from functools import lru_cache, partial

import numpy as np

from octavo.cache.kv_cache import KVCache
from octavo.cache.sparse import Sparse
from octavo.cache.step import Step
from octavo.execution.graph import Graph
from octavo.models.blocks import ForwardPass
from octavo.models.decoder import Decoder
from octavo.ops.attention import attention_scores
from octavo.ops.layers import Linear

_IMPORTANT_QUERIES = 128  # the last of a prompt, whose attention is its tokens' importance
_MOST_GRAPHS = 8


class _DecodeGraph:
    """A captured forward pass with one new token for each of `sequences` sequences."""

    def __init__(
        self, decoder: Decoder, head: Linear | None, cache: KVCache, sparse: Sparse | None, sequences: int
    ) -> None:
        self.forward = ForwardPass(decoder.config, sequences, cache, cache.new_step(sequences, sequences), sparse)
        with Graph() as self.graph:
            self.results = decoder(self.forward)
            if head:
                self.results = head(self.results, out=np.empty((sequences, head.outputs), np.float32))


def _least_last_chunk(sparse: Sparse | None) -> int:
    """The fewest tokens that a prompt's last step may have."""
    if not sparse:
        return 1
    return _IMPORTANT_QUERIES if sparse.needs_importance else 2  # one token alone would be attended sparsely


class Runner:
    """For one thread at a time, outside any stream or capture. Its results come through `head`, if it has one."""

    def __init__(self, decoder: Decoder, head: Linear | None, cache: KVCache, sparse: Sparse | None) -> None:
        self.decoder, self.cache = decoder, cache
        self._head, self._sparse = head, sparse
        self._graph_for = lru_cache(_MOST_GRAPHS)(partial(_DecodeGraph, decoder, head, cache, sparse))
        self.last_chunk = _least_last_chunk(sparse)

    def forward(
        self,
        sequences: list[int],
        counts: list[int],
        embedded: np.ndarray,
        wanted: list[int],
        positions: np.ndarray | None = None,
        ending: Collection[int] = (),
    ) -> np.ndarray:
        """Add tokens [tokens, hidden] to sequences, and return a row for each of the `wanted` tokens.

        The result is valid until the next call. `wanted` is in order. `ending` has the indices, in `sequences`,
        of those whose prompts end in this step.
        """
        needs_importance = bool(ending and self._sparse and self._sparse.needs_importance)
        if len(embedded) == len(sequences) and not needs_importance:
            decode = self._graph_for(len(sequences))
            step = self.cache.extend(sequences, counts, out=decode.forward.step)
            decode.forward.begin(embedded, step.positions if positions is None else positions)
            decode.graph.replay()
            return decode.results if len(wanted) == len(sequences) else decode.results[wanted]

        step = self.cache.extend(sequences, counts)
        forward = ForwardPass(self.decoder.config, len(embedded), self.cache, step, self._sparse)
        if needs_importance:
            forward.on_queries = partial(self._note_importance, step, {index: sequences[index] for index in ending})
        forward.begin(embedded, step.positions if positions is None else positions)
        hidden = self.decoder(forward, wanted)
        return self._head(hidden) if self._head else hidden

    def _note_importance(self, step: Step, ending: dict[int, int], layer: int, queries: np.ndarray) -> None:
        """Tell the cache how much attention each token got from its prompt's last queries.

        `ending` has the sequences whose prompts end here, by their indices in the step.
        """
        config = self.decoder.config
        if not self._sparse or layer < self._sparse.dense_layers or config.windows[layer]:
            return
        is_last = step.lengths.repeat(np.diff(step.query_starts)) - step.positions <= _IMPORTANT_QUERIES
        options = {"scale": config.attention_scale, "softcap": config.attention_softcap, "mask": is_last[:, None, None]}
        scores = attention_scores(queries, self.cache, layer, step, by="token", **options)
        for index, sequence in ending.items():
            self.cache.set_importance(layer, sequence, scores[index, :, : step.lengths[index]], self._sparse)
