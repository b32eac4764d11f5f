"""A cache's part in sparse page selection: its indices of page summaries, and the importance that a prompt gives."""

from collections.abc import Callable, Iterable

import numpy as np

from octavo.arrays import REAL_DTYPES, Array, as_numpy
from octavo.cache.sparse import Sparse
from octavo.cpu.kv.batches import AnyBatch, PackedBatch
from octavo.cpu.kv.pages import AnyPages, StoreShape
from octavo.cpu.sparse.choices import Choices, Prior, dynamic_anchors
from octavo.cpu.sparse.launches import PageIndex, SelectedBatch
from octavo.scoring import Scoring


class PageSelector:
    """Selects the pages that a sparse call attends to. It allocates nothing until the first such call."""

    def __init__(self, shape: StoreShape, ranks: int = 1) -> None:
        self._shape = shape
        self._ranks = ranks  # of a sharded cache, which share a budget of tokens equally
        self._indices: dict[tuple[str, int, bool], PageIndex] = {}  # one for each kind of summary in use
        self._most_head_groups = 0  # 0 until the first sparse call

    @property
    def page_bytes(self) -> int:
        """The bytes of one page's summaries, over all the layers and indices."""
        return sum(index.page_bytes for index in self._indices.values())

    def reserve_choices(self, sequences_choices: Iterable[Choices]) -> None:
        """Give sequences room to record their selected pages.

        `extend` calls this too, because a graph may replay a sparse call on any sequence that is extended.
        """
        if self._most_head_groups:
            for choices in sequences_choices:
                choices.make_room(self._shape.layers, self._most_head_groups, self._shape.pages)

    def select_pages(
        self, sparse: Sparse, pages: AnyPages, layer: int, batch: PackedBatch, queries: np.ndarray, scoring: Scoring
    ) -> AnyBatch:
        """A batch whose launches select pages for these queries, and whose page tables then list only those."""
        query_heads = queries.shape[1]
        # Reserve for the finest scope, a group for each query head, so that no choice moves while a stream reads it.
        self._most_head_groups = max(self._most_head_groups, query_heads)
        self.reserve_choices(member.choices for member in batch.members)
        index = self._index_for(sparse, pages)
        policy = sparse.policy(layer, pages.page_size, sparse.head_groups(self._shape.heads, query_heads))
        policy["pages"] = -(-policy["pages"] // self._ranks)
        return SelectedBatch(batch, queries, scoring, pages, layer, index, policy, pages.page_count)

    def _index_for(self, sparse: Sparse, pages: AnyPages) -> PageIndex:
        rescores = sparse.candidates > 1  # if so, the index also keeps a 4-bit copy of the keys
        kind = sparse.anchor, sparse.anchor_keys, rescores
        if kind not in self._indices:
            self._indices[kind] = PageIndex(pages, sparse.anchor, sparse.anchor_keys, rescores)
        return self._indices[kind]


def checked_importance(importance: Array, kv_heads: int, length: int) -> np.ndarray:
    weights = as_numpy(importance, "importance", REAL_DTYPES)
    if weights.ndim != 2 or not len(weights) or len(weights) % kv_heads or weights.shape[1] > length:
        raise ValueError(
            f"importance has shape {weights.shape}, but must be [q_heads, tokens], "
            f"with a multiple of {kv_heads} heads and at most {length:,} tokens"
        )
    return weights


def prior_from(importance: np.ndarray, read_keys: Callable[[], np.ndarray], shape: StoreShape, sparse: Sparse) -> Prior:
    """Make the dynamic anchors and the shortlist that `sparse` asks for, over the full pages that `importance` covers.

    `importance` is [q_heads, tokens]. `read_keys` returns [tokens, kv_heads, dim], and is called only for anchors.
    """
    page_size = shape.page_size
    heads, tokens = importance.shape
    pages = tokens // page_size
    by_page = importance[:, : pages * page_size].T.reshape(pages, page_size, heads).astype(np.float32)
    prior = Prior(pages)
    if sparse.anchor == "dynamic":
        keys = read_keys()[: pages * page_size].reshape(pages, page_size, shape.heads, shape.key_dim)
        anchors = dynamic_anchors(keys, by_page, sparse.anchor_keys)
        prior = prior._replace(anchor_rows=np.arange(pages, dtype=np.int32), anchors=anchors)
    if sparse.shortlist is not None:
        head_groups = sparse.head_groups(shape.heads, heads)
        totals = by_page.sum(1).reshape(pages, head_groups, heads // head_groups).sum(2)
        ranking = np.argsort(-totals, 0, kind="stable").argsort(0)  # 0 for each head group's most important page
        prior = prior._replace(shortlisted=np.ascontiguousarray(ranking < sparse.shortlist * pages))
    return prior
