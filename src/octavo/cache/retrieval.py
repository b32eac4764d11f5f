"""A cache's part in sparse decode: its indices of pages, and room for its sequences' choices."""

from collections.abc import Callable, Iterable

import numpy as np

from octavo.arrays import REAL_DTYPES, Array, as_numpy
from octavo.cache.sparse import Sparse
from octavo.cpu.kv.batches import PackedBatch
from octavo.cpu.kv.pages import StoreShape
from octavo.cpu.kv.store import HostStore
from octavo.cpu.sparse.choices import Choices, Prior, dynamic_anchors
from octavo.cpu.sparse.launches import NarrowedBatch, PageIndex
from octavo.scoring import Scoring


class Retrieval:
    """It costs nothing until the first sparse call."""

    def __init__(self, store: HostStore, ranks: int = 1) -> None:
        self._ranks = ranks  # which share a budget of tokens
        self._store, self._indices, self._most_head_groups = store, dict[tuple, PageIndex](), 0

    @property
    def page_bytes(self) -> int:
        return sum(index.page_bytes for index in self._indices.values())

    def prepare(self, members: Iterable[Choices]) -> None:
        """A graph may replay a sparse call on any sequence that is extended."""
        for choices in members if self._most_head_groups else ():
            choices.make_room(self._store.shape.layers, self._most_head_groups, self._store.shape.pages)

    def narrow(
        self, sparse: Sparse, layer: int, queries: np.ndarray, batch: PackedBatch, scoring: Scoring
    ) -> NarrowedBatch:
        pages, head_groups = self._store.pages, sparse.head_groups(self._store.shape.heads, queries.shape[1])
        # Room for any scope, so that no choice moves while a stream is using it.
        self._most_head_groups = max(self._most_head_groups, queries.shape[1])
        self.prepare(member.choices for member in batch.members)
        if (kind := (sparse.anchor, sparse.anchor_keys, sparse.candidates > 1)) not in self._indices:
            self._indices[kind] = PageIndex(pages, *kind)
        policy = sparse.policy(layer, pages.page_size, head_groups)
        policy["pages"] = -(-policy["pages"] // self._ranks)
        return NarrowedBatch(batch, queries, scoring, pages, layer, self._indices[kind], policy, pages.page_count)


def checked_importance(importance: Array, kv_heads: int, length: int) -> np.ndarray:
    weights = as_numpy(importance, "importance", REAL_DTYPES)
    if weights.ndim != 2 or not len(weights) or len(weights) % kv_heads or weights.shape[1] > length:
        raise ValueError(
            f"importance has shape {weights.shape}, but must be [q_heads, tokens], "
            f"with a multiple of {kv_heads} heads and at most {length:,} tokens"
        )
    return weights


def prior_from(importance: np.ndarray, read_keys: Callable[[], np.ndarray], shape: StoreShape, sparse: Sparse) -> Prior:
    """`importance` is [query heads, tokens], and the keys [tokens, KV heads, dim]."""
    page_size = shape.page_size
    heads, pages = len(importance), importance.shape[1] // page_size
    by_page = importance[:, : pages * page_size].T.reshape(pages, page_size, heads).astype(np.float32)
    prior = Prior(pages)
    if sparse.anchor == "dynamic":
        paged = read_keys()[: pages * page_size].reshape(pages, page_size, shape.heads, shape.key_dim)
        anchors = dynamic_anchors(paged, by_page, sparse.anchor_keys)
        prior = prior._replace(anchor_rows=np.arange(pages, dtype=np.int32), anchors=anchors)
    if sparse.shortlist is not None:
        head_groups = sparse.head_groups(shape.heads, heads)
        totals = by_page.sum(1).reshape(pages, head_groups, heads // head_groups).sum(2)
        ranks = np.argsort(-totals, 0, kind="stable").argsort(0)
        prior = prior._replace(shortlisted=np.ascontiguousarray(ranks < sparse.shortlist * pages))
    return prior
