"""Running the decoder on a step. Decode steps replay a graph, as Python would take a third of their time."""

from collections.abc import Collection
from functools import lru_cache, partial

import numpy as np

from octavo.cache.kv_cache import KVCache
from octavo.cache.sparse import Sparse
from octavo.cache.step import Step
from octavo.execution.graph import Graph
from octavo.models.decoder import Activations, Decoder
from octavo.ops.attention import attention_scores
from octavo.ops.layers import Linear

_IMPORTANT_QUERIES = 128  # the last of a prompt, whose attention is its tokens' importance
_MOST_GRAPHS = 8


class _DecodeGraph:
    """One new token for each of `sequences` sequences."""

    def __init__(
        self, decoder: Decoder, head: Linear | None, cache: KVCache, sparse: Sparse | None, sequences: int
    ) -> None:
        self.x, self.step = Activations(decoder.config, sequences), cache.new_step(sequences, sequences)
        self.results = np.empty((sequences, head.outputs), np.float32) if head else self.x.hidden
        with Graph() as self.graph:
            decoder(self.x, cache, self.step, sparse)
            decoder.normed(self.x.hidden)
            if head:
                head(self.x.hidden, out=self.results)


class Runner:
    """For one thread at a time, outside any stream or capture. Its results come through `head`, if it has one."""

    def __init__(self, decoder: Decoder, head: Linear | None, cache: KVCache, sparse: Sparse | None) -> None:
        self.decoder, self._head, self.cache, self._sparse = decoder, head, cache, sparse
        self._graph_for = lru_cache(_MOST_GRAPHS)(partial(_DecodeGraph, decoder, head, cache, sparse))
        # The fewest tokens for a prompt's last step. One alone would be sparse.
        self.last_chunk = 1 if not sparse else _IMPORTANT_QUERIES if sparse.needs_importance else 2

    def forward(
        self,
        sequences: list[int],
        counts: list[int],
        embedded: np.ndarray,
        wanted: list[int],
        positions: np.ndarray | None = None,
        ending: Collection[int] = (),
    ) -> np.ndarray:
        """Add tokens [tokens, hidden] to sequences. Returns a row for each of the `wanted`, until the next call.

        `wanted` is in order. `ending` are those of the sequences whose prompts end here.
        """
        ending = ending if self._sparse and self._sparse.needs_importance else ()
        if len(embedded) > len(sequences) or ending:
            x, step = Activations(self.decoder.config, len(embedded)), self.cache.extend(sequences, counts)
            x.begin(embedded, step.positions if positions is None else positions)
            noting = partial(self._note_importance, x, step, sequences, ending) if ending else None
            self.decoder(x, self.cache, step, self._sparse, noting, cache_only=not (wanted or ending))
            normed = self.decoder.normed(x.hidden[wanted])
            return self._head(normed) if self._head else normed
        decode = self._graph_for(len(sequences))
        self.cache.extend(sequences, counts, out=decode.step)
        decode.x.begin(embedded, decode.step.positions if positions is None else positions)
        decode.graph.replay()
        return decode.results if len(wanted) == len(sequences) else decode.results[wanted]

    def _note_importance(
        self, x: Activations, step: Step, sequences: list[int], ending: Collection[int], layer: int
    ) -> None:
        assert self._sparse
        config = self.decoder.config
        if layer < self._sparse.dense_layers or config.windows[layer]:
            return
        last = step.lengths.repeat(np.diff(step.query_starts)) - step.positions <= _IMPORTANT_QUERIES
        shaping = {"scale": config.attention_scale, "softcap": config.attention_softcap, "mask": last[:, None, None]}
        scores = attention_scores(x.q, self.cache, layer, step, by="token", **shaping)
        for sequence, importance, length in zip(sequences, scores, step.lengths, strict=True):
            if sequence in ending:
                self.cache.set_importance(layer, sequence, importance[:, :length], self._sparse)
