"""KTransformers' settings and state for retrieval, in the terms of Octavo's."""

from collections import defaultdict
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from octavo.arguments import whole_number
from octavo.cache.sparse import SCOPES, head_groups_in
from octavo.cpu.kv.batches import AnyBatch
from octavo.cpu.kv.pages import fits_sheets
from octavo.cpu.runtime.memory import reserve_array, round_up
from octavo.cpu.simd import GRANULE
from octavo.cpu.sparse.choices import Choices, Prior, dynamic_anchors
from octavo.cpu.sparse.launches import NarrowedBatch, PageIndex
from octavo.formats import F16, F32
from octavo.ops.attending import Options
from octavo.ops.page_pool import PagePool
from octavo.scoring import Scoring

_BLOCKS_TOGETHER = 32  # whose keys are read at once
_PLAIN_POLICY = {"share": 0.0, "pages": 0, "most_queries": 1, "candidates": 1, "token_step": 1}
_PLAIN_POLICY |= {"normalised": False, "recalls": False}


class AnchorType(IntEnum):
    FIXED, DYNAMIC, QUEST, BLOCK_MEAN, BLOCK_MAX = range(5)


class RetrievalType(IntEnum):
    LAYER, KVHEAD, QHEAD = range(3)


class Retriever:
    """Each row of the batch has its own choices. Importance and dynamic anchors belong to blocks.

    The config's settings for retrieval are checked once they are needed.
    """

    def __init__(self, config: Any, pool: PagePool) -> None:
        self._config, self._pool, self._shape = config, pool, pool.store.shape
        self._choices: defaultdict[int, Choices] = defaultdict(Choices)

    @cached_property
    def importance(self) -> np.ndarray:
        """[layer, block, token, query head]."""
        layers, blocks, *_, block_len = self._shape
        return reserve_array((layers, blocks, block_len, self._config.q_head_num), F32.dtype)

    @property
    def has_importance(self) -> bool:
        return "importance" in vars(self)

    def forget(self, layer: int, rows: int) -> None:
        """After a dense call."""
        for row in range(min(rows, len(self._choices))):
            self._choices[row].forget(layer // self._config.layer_step)

    def attend(
        self, layer: int, token: int, counts: tuple[int, ...], q: np.ndarray, tables: Any, options: Options
    ) -> Any:
        """`counts` are of the blocks to pick, the first blocks and the local ones."""
        config, (table, lengths), pages = self._config, tables, self._pool.pages
        head_groups, index = head_groups_in(SCOPES[config.retrieval_type], pages.heads, config.q_head_num), self.index
        fresh = token % config.token_step == 0 and layer % config.layer_step == config.layer_offset
        slot, most_pages = layer // config.layer_step, max(pages.page_count, table.shape[1])
        policy = _PLAIN_POLICY | dict(zip(("picks", "first_pages", "local_pages"), counts, strict=True))
        policy |= {"head_groups": head_groups, "slot": slot, "source_slot": slot, "may_choose": fresh}
        choices = [self._choices[row] for row in range(len(lengths))]
        for own, row, length in zip(choices, table, lengths, strict=True):
            own.make_room(self._shape.layers, head_groups, most_pages)
            if fresh and "_dynamic" in vars(self):
                (anchors, stamps), blocks = self._dynamic, row[: length // pages.page_size]
                current = np.where(stamps[blocks, layer] == pages.versions[blocks, layer] + 1, blocks, -1)
                own.set_prior(layer, Prior(len(blocks), current.astype(np.int32), anchors[layer]))

        def narrow(batch: AnyBatch, scoring: Scoring) -> AnyBatch:
            return NarrowedBatch(batch, q, scoring, pages, layer, index, policy, most_pages)

        return self._pool.attend(layer, q, table, lengths, options._replace(narrow=narrow), choices)

    def make_anchors(self, blocks: np.ndarray) -> None:
        """Only dynamic ones need this. The others follow the keys by themselves."""
        if self._config.anchor_type != AnchorType.DYNAMIC or not self.has_importance:
            return
        (anchors, stamps), (layers, _, heads, dim, _, block_len) = self._dynamic, self._shape
        count = whole_number(self._config.anchor_num, "anchor_num", 1)
        for first in range(0, len(blocks), _BLOCKS_TOGETHER):
            some = blocks[first : first + _BLOCKS_TOGETHER]
            k, v = np.empty((2, len(some), block_len, heads, dim), np.float32)
            for layer in range(layers):
                self._pool.read(layer, k, v, some[:, None], [block_len] * len(some))
                anchors[layer, some] = dynamic_anchors(k, self.importance[layer, some], count)
        stamps[blocks] = self._pool.pages.versions[blocks] + 1

    @cached_property
    def index(self) -> PageIndex:
        config = self._config
        if not fits_sheets(config.block_len):
            raise ValueError(f"retrieval needs a block_len of 16, 32 or a multiple of 64, not {config.block_len}")
        for name in "anchor_num", "layer_step", "token_step":
            whole_number(getattr(config, name), name, 1, 1 << 20)
        whole_number(config.layer_offset, "layer_offset", 0, config.layer_step - 1)
        whole_number(config.retrieval_type, "retrieval_type", 0, len(RetrievalType) - 1)
        anchor = AnchorType(config.anchor_type).name.lower().removeprefix("block_")
        return PageIndex(self._pool.pages, anchor, config.anchor_num, sketched=False)

    @cached_property
    def _dynamic(self) -> tuple[np.ndarray, np.ndarray]:
        """The anchors, and for each block and layer one more than the version that they were made from."""
        (layers, blocks, _, dim, *_), versions = self._shape, self._pool.pages.versions
        shape = layers, blocks, self._config.q_head_num, round_up(dim, GRANULE)
        return reserve_array(shape, F16.dtype), reserve_array(versions.shape, versions.dtype)
