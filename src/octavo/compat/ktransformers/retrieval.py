"""KTransformers' retrieval of blocks, translated into Octavo's sparse page selection. A block is a page."""

from collections import defaultdict
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from octavo.arguments import whole_number
from octavo.cache.sparse import SCOPES, head_groups_in
from octavo.compat.ktransformers.page_pool import PagePool
from octavo.cpu.kv.batches import AnyBatch
from octavo.cpu.kv.pages import fits_sheets
from octavo.cpu.runtime.memory import reserve_array, round_up
from octavo.cpu.simd import GRANULE
from octavo.cpu.sparse.choices import Choices, Prior, dynamic_anchors
from octavo.cpu.sparse.launches import PageIndex, SelectedBatch
from octavo.formats import F16, F32
from octavo.scoring import Scoring

_BLOCKS_PER_READ = 32  # while dynamic anchors are made, to bound the memory for their keys
# The fields of the kernels' `Policy` that turn off what KTransformers lacks: budgets, rescoring and recall.
_PLAIN_POLICY = {
    "share": 0.0,
    "pages": 0,
    "most_queries": 1,
    "candidates": 1,
    "token_step": 1,
    "normalised": False,
    "recalls": False,
}


class AnchorType(IntEnum):
    FIXED = 0
    DYNAMIC = 1
    QUEST = 2
    BLOCK_MEAN = 3
    BLOCK_MAX = 4


class RetrievalType(IntEnum):
    """In the order of `SCOPES`."""

    LAYER = 0
    KVHEAD = 1
    QHEAD = 2


class BlockCounts(NamedTuple):
    """How many full blocks a sparse call attends to."""

    picked: int  # by their scores
    first: int
    local: int


class _DynamicAnchors(NamedTuple):
    anchors: np.ndarray  # f16 [layer, block, query head, padded dim]
    stamps: np.ndarray  # [block, layer]: 1 + the version of the block that its anchor was made from, or 0 for none


class Retriever:
    """The state of retrieval. Each row of the batch has its own choices; importance and anchors belong to blocks.

    Nothing is allocated, and the config's settings for retrieval are not checked, until they are first needed.
    """

    def __init__(self, config: Any, pool: PagePool) -> None:
        self._config = config
        self._pool = pool
        self._shape = pool.store.shape
        self._choices: defaultdict[int, Choices] = defaultdict(Choices)  # by row of the batch
        self._dynamic: _DynamicAnchors | None = None

    @cached_property
    def importance(self) -> np.ndarray:
        """float32 [layer, block, token, query head]."""
        shape = self._shape
        return reserve_array((shape.layers, shape.pages, shape.page_size, self._config.q_head_num), F32.dtype)

    @property
    def has_importance(self) -> bool:
        """Whether `importance` has been allocated yet."""
        return "importance" in vars(self)

    @cached_property
    def index(self) -> PageIndex:
        """The blocks' summaries. The first use checks the config's settings for retrieval."""
        config = self._config
        if not fits_sheets(config.block_len):
            raise ValueError(f"retrieval needs a block_len of 16, 32 or a multiple of 64, not {config.block_len}")
        for name in "anchor_num", "layer_step", "token_step":
            whole_number(getattr(config, name), name, 1, 1 << 20)
        whole_number(config.layer_offset, "layer_offset", 0, config.layer_step - 1)
        whole_number(config.retrieval_type, "retrieval_type", 0, len(RetrievalType) - 1)
        anchor = AnchorType(config.anchor_type).name.lower().removeprefix("block_")
        return PageIndex(self._pool.pages, anchor, config.anchor_num, sketched=False)

    def forget(self, layer: int, rows: int) -> None:
        """Erase the choices that this layer shares, for the first `rows` rows, as a dense call must."""
        for row in range(min(rows, len(self._choices))):
            self._choices[row].forget(layer // self._config.layer_step)

    def sparse_attention(
        self,
        layer: int,
        token: int,
        counts: BlockCounts,
        q: np.ndarray,
        table: np.ndarray,
        lengths: np.ndarray,
        out: np.ndarray,
    ) -> np.ndarray:
        """Write attention over the retrieved blocks to `out`, and return its LSE.

        Blocks are chosen afresh once in `token_step` tokens and `layer_step` layers. Other calls reuse that choice.
        """
        config, pages = self._config, self._pool.pages
        head_groups = head_groups_in(SCOPES[config.retrieval_type], pages.heads, config.q_head_num)
        index = self.index
        chooses = token % config.token_step == 0 and layer % config.layer_step == config.layer_offset
        slot = layer // config.layer_step
        policy = _PLAIN_POLICY | {
            "picks": counts.picked,
            "first_pages": counts.first,
            "local_pages": counts.local,
            "head_groups": head_groups,
            "slot": slot,
            "source_slot": slot,
            "may_choose": chooses,
        }
        most_pages = max(pages.page_count, table.shape[1])  # a row of the table may name a block more than once
        choices = [self._choices[row] for row in range(len(lengths))]
        for own, row, length in zip(choices, table, lengths, strict=True):
            own.make_room(self._shape.layers, head_groups, most_pages)
            if chooses and self._dynamic:
                own.set_prior(layer, self._prior(self._dynamic, layer, row[: length // pages.page_size]))

        def select_pages(batch: AnyBatch, scoring: Scoring) -> AnyBatch:
            return SelectedBatch(batch, q, scoring, pages, layer, index, policy, most_pages)

        return self._pool.attention(layer, q, table, lengths, out, select_pages, choices)

    def make_anchors(self, blocks: np.ndarray) -> None:
        """Compute these blocks' dynamic anchors. The index keeps every other kind of anchor up to date by itself."""
        if self._config.anchor_type != AnchorType.DYNAMIC or not self.has_importance:
            return
        shape, versions = self._shape, self._pool.pages.versions
        if self._dynamic is None:
            anchors_shape = shape.layers, shape.pages, self._config.q_head_num, round_up(shape.key_dim, GRANULE)
            self._dynamic = _DynamicAnchors(
                anchors=reserve_array(anchors_shape, F16.dtype), stamps=reserve_array(versions.shape, versions.dtype)
            )
        anchor_keys = whole_number(self._config.anchor_num, "anchor_num", 1)
        for first in range(0, len(blocks), _BLOCKS_PER_READ):
            some = blocks[first : first + _BLOCKS_PER_READ]
            k, v = np.empty((2, len(some), shape.page_size, shape.heads, shape.key_dim), np.float32)
            for layer in range(shape.layers):
                self._pool.read(layer, k, v, some[:, None], [shape.page_size] * len(some))  # a sequence for each block
                self._dynamic.anchors[layer, some] = dynamic_anchors(k, self.importance[layer, some], anchor_keys)
        self._dynamic.stamps[blocks] = versions[blocks] + 1

    def _prior(self, dynamic: _DynamicAnchors, layer: int, blocks: np.ndarray) -> Prior:
        """The dynamic anchors of a sequence's full blocks, less those of blocks that have been written since."""
        is_current = dynamic.stamps[blocks, layer] == self._pool.pages.versions[blocks, layer] + 1
        anchor_rows = np.where(is_current, blocks, -1).astype(np.int32)
        return Prior(len(blocks), anchor_rows, dynamic.anchors[layer])
