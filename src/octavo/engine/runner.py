"""Running the decoder on a step. Decode steps replay a graph, as Python would take a third of their time."""

from collections.abc import Collection
from functools import lru_cache, partial

import numpy as np

from octavo.cache.kv_cache import KVCache
from octavo.cache.sparse import Sparse
from octavo.cache.step import Step
from octavo.execution.graph import Graph
from octavo.interrupts import deferred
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

        `wanted` is in order. `ending` are the places of the sequences whose prompts end here.
        """
        ending = ending if self._sparse and self._sparse.needs_importance else ()
        if len(embedded) > len(sequences) or ending:
            x, step = Activations(self.decoder.config, len(embedded)), self.cache.extend(sequences, counts)
            x.begin(embedded, step.positions if positions is None else positions)
            normed = self.decoder.normed(self._read(x, step, wanted, {place: sequences[place] for place in ending}))
            return self._head(normed) if self._head else normed
        decode = self._graph_for(len(sequences))
        self.cache.extend(sequences, counts, out=decode.step)
        decode.x.begin(embedded, decode.step.positions if positions is None else positions)
        decode.graph.replay()
        return decode.results if len(wanted) == len(sequences) else decode.results[wanted]

    def _read(self, x: Activations, step: Step, wanted: list[int], ending: dict[int, int]) -> np.ndarray:
        """The last layer's output for the wanted tokens. `ending` has sequences, by their places in the step."""
        *layers, last = self.decoder.layers
        # Python is quicker all at once than between kernels that empty the CPU's caches. With a graph for each layer,
        # an interrupt need not wait for them all.
        graphs = [Graph() for _ in layers]
        for graph, layer in zip(graphs, layers, strict=True):
            with graph:
                layer(x, self.cache, step, self._sparse)
        for graph, layer in zip(graphs, layers, strict=True):
            graph.replay()
            deferred.check()
            self._note_importance(x, step, ending, layer.number)
        last.write(x, self.cache, step)
        self._note_importance(x, step, ending, last.number)
        if not wanted:  # these tokens matter only for their keys and values
            return x.hidden[:0]
        last.attend(x, self.cache, step, self._sparse)
        few = Activations(self.decoder.config, len(wanted))
        few.hidden[:] = x.hidden[wanted]
        last.feed_forward(few)
        return few.hidden

    def _note_importance(self, x: Activations, step: Step, ending: dict[int, int], layer: int) -> None:
        config = self.decoder.config
        if not (ending and self._sparse) or layer < self._sparse.dense_layers or config.windows[layer]:
            return
        last = step.lengths.repeat(np.diff(step.query_starts)) - step.positions <= _IMPORTANT_QUERIES
        shaping = {"scale": config.attention_scale, "softcap": config.attention_softcap, "mask": last[:, None, None]}
        scores = attention_scores(x.q, self.cache, layer, step, by="token", **shaping)
        for place, sequence in ending.items():
            self.cache.set_importance(layer, sequence, scores[place, :, : step.lengths[place]], self._sparse)
