"""Running the decoder on a step. Decode steps replay a graph, as Python would take a third of their time."""

from collections.abc import Collection
from functools import partial

import numpy as np

from octavo.cache.kv_cache import KVCache
from octavo.cache.sparse import Sparse
from octavo.cache.step import Step
from octavo.cpu.runtime.lock import LOCK
from octavo.engine.prefixes import PrefixCache
from octavo.execution.dispatch import eagerly
from octavo.execution.graph import Graph
from octavo.models.decoder import Activations, Decoder
from octavo.ops.attention import attention_scores

IMPORTANT_QUERIES = 128  # the last of a prompt, whose attention is its tokens' importance
_MOST_GRAPHS = 4


class _DecodeGraph:
    """One new token for each of `sequences` sequences."""

    def __init__(self, decoder: Decoder, cache: KVCache, sparse: Sparse | None, sequences: int) -> None:
        self.x, self.step = Activations(decoder.config, sequences), cache.new_step(sequences, sequences)
        with Graph() as self.graph:
            decoder(self.x, cache, self.step, sparse)


class Runner:
    """Its methods run at once, even inside a stream or a capture, since the engine reads their results."""

    def __init__(self, decoder: Decoder, prefixes: PrefixCache, sparse: Sparse | None) -> None:
        self._decoder, self._prefixes, self._cache, self._sparse = decoder, prefixes, prefixes.cache, sparse
        self._graphs: dict[int, _DecodeGraph] = {}

    @eagerly()
    def forward(
        self, sequences: list[int], counts: list[int], token_ids: list[int], ending: Collection[int] = ()
    ) -> np.ndarray:
        """Add tokens to sequences, and return the last layer's output for them: [tokens, hidden].

        `ending` are those of the sequences whose prompts end here.
        """
        ending = ending if self._sparse and self._sparse.needs_importance else ()
        if len(token_ids) > len(sequences) or ending:
            x, step = Activations(self._decoder.config, len(token_ids)), self._extend(sequences, counts)
            self._decoder.embed(np.array(token_ids), step.positions, x)
            noting = partial(self._note_importance, x, step, sequences, ending) if ending else None
            self._decoder(x, self._cache, step, self._sparse, noting)
            return x.hidden
        with LOCK:  # threads share the graphs' arrays
            decode = self._graph_for(len(sequences))
            self._extend(sequences, counts, decode.step)
            self._decoder.embed(np.array(token_ids), decode.step.positions, decode.x)
            decode.graph.replay()
            return decode.x.hidden.copy()

    @eagerly()
    def logits(self, hidden: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        return self._decoder.logits(hidden, out)

    def _extend(self, sequences: list[int], counts: list[int], out: Step | None = None) -> Step:
        with LOCK:  # or another thread could take the room
            self._prefixes.make_room(self._cache.pages_needed(sequences, counts))
            return self._cache.extend(sequences, counts, out=out)

    def _note_importance(
        self, x: Activations, step: Step, sequences: list[int], ending: Collection[int], layer: int
    ) -> None:
        assert self._sparse
        if layer < self._sparse.dense_layers:
            return
        counts, scale = np.diff(step.query_starts), self._decoder.config.attention_scale
        last = step.lengths.repeat(counts) - step.positions <= IMPORTANT_QUERIES
        scores = attention_scores(x.q, self._cache, layer, step, by="token", scale=scale, mask=last[:, None, None])
        for sequence, importance, length in zip(sequences, scores, step.lengths, strict=True):
            if sequence in ending:
                self._cache.set_importance(layer, sequence, importance[:, :length], self._sparse)

    def _graph_for(self, sequences: int) -> _DecodeGraph:
        if sequences not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[sequences] = _DecodeGraph(self._decoder, self._cache, self._sparse, sequences)
        return self._graphs[sequences]
