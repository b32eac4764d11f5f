"""The launches that narrow a batch to its chosen pages, and the index that they read."""

from functools import partial
from typing import Any

import numpy as np

from octavo.cpu.gemm.kv_codes import panel_bytes
from octavo.cpu.kv.batches import AnyBatch, Batch, Entry
from octavo.cpu.kv.pages import AnyPages, tokens_per_sheet
from octavo.cpu.rowwise.rows import rows_of
from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import Extent, check_launch, planned_launch
from octavo.cpu.runtime.memory import CACHE_LINE, address_of, reserve, reserve_array, round_up, workspace
from octavo.cpu.simd import GRANULE
from octavo.cpu.sparse.arguments import ITEM_COLUMNS, SHELF_PAGES, Index, Policy, Retrieval, Search
from octavo.cpu.sparse.choosing import Narrowing, narrow_pages
from octavo.cpu.sparse.plan import plan_retrieval
from octavo.cpu.sparse.scores import estimate_pages, rescore_pages
from octavo.formats import F16, F32, I64, INT4
from octavo.scoring import Scoring

# The fields of an `Index` from `mean` to `radius`. Dynamic anchors are fixed ones until a prompt gives them importance.
ANCHORS = {
    "blend": (0.5, 0.25, 0.25, 0, 0.25),
    "mean": (1, 0, 0, 0, 0),
    "max": (0, 1, 0, 0, 0),
    "quest": (0, 0.5, 0.5, 0, 0.5),
    "fixed": (0, 0, 0, 1, 0),
    "dynamic": (0, 0, 0, 1, 0),
}


class PageIndex:
    """Summaries of pages, made when a search first needs them. Memory is committed as that happens."""

    def __init__(self, pages: AnyPages, anchor: str, anchor_keys: int, sketched: bool) -> None:
        versions, mix = pages.versions, ANCHORS[anchor]
        assert versions is not None
        depth, tokens = round_up(pages.key_dim, GRANULE), tokens_per_sheet(pages.page_size)
        numbers, sketch_bytes = depth * (2 if mix[-1] else 1), panel_bytes(INT4, depth, tokens)
        sketches = pages.page_size // tokens * (sketched and pages.formats.keys is not INT4)
        sizes = pages.heads * numbers * F16.bytes, pages.heads * sketches * sketch_bytes
        layers, count = versions.shape[1], round_up(pages.page_count, SHELF_PAGES)
        self._memory = (
            reserve_array(versions.shape, versions.dtype),
            *(reserve(layers * count * size) for size in sizes),
        )
        stamps, anchors, sketches_at = map(address_of, self._memory)
        self.page_bytes = layers * (sum(sizes) + I64.bytes)  # over all layers
        self.record = Index.pack(
            *(address_of(versions), stamps, layers, count, anchors, numbers),
            *(
                sketches_at if sketches else 0,
                sketch_bytes,
                depth,
                *mix,
                anchor_keys if mix[3] else 0,
                anchor == "dynamic",
            ),
        )


class NarrowedBatch(AnyBatch):
    """`whole`, less the pages that its queries do not choose. `policy` has the fields of a `Policy`.

    No sequence has over `most_pages`, and each one with new tokens must have `Choices` with room for them.
    """

    def __init__(
        self,
        whole: AnyBatch,
        queries: np.ndarray,
        scoring: Scoring,
        pages: AnyPages,
        layer: int,
        index: PageIndex,
        policy: dict[str, Any],
        most_pages: int,
    ) -> None:
        self._whole, self.most_sequences, self.head_groups = whole, whole.most_sequences, policy["head_groups"]
        sequences, (tokens, heads, _) = whole.most_sequences, queries.shape
        searches_at = CACHE_LINE + Batch.size + sequences * Entry.size
        items_at = searches_at + sequences * Search.size
        room_at = round_up(items_at + 2 * (sequences + 1) * I64.bytes, CACHE_LINE)
        rows = min(tokens, sequences * policy["most_queries"]) * heads + 2 * min(sequences, tokens) * self.head_groups
        space = workspace(room_at + rows * (most_pages + ITEM_COLUMNS + GRANULE) * F32.bytes, "retrieval")
        start, arrays = space.address, (whole, queries, pages, index, space)
        self.address = start + CACHE_LINE
        job = Retrieval.pack(
            *(rows_of(queries), tokens, heads, scoring.scale, scoring.mask_keys, layer, pages.record),
            *(whole.address, self.address, Policy.pack(**policy), index.record),
            *(start + searches_at, start + items_at, start, start + room_at, thread_count()),
        )
        narrow = partial(planned_launch, narrow_pages.address(), arrays=None, extent=start + 2 * Extent.size)
        self.launches = [
            *whole.launches,
            check_launch(plan_retrieval.address(), job, arrays, partial(whole.explain, layer)),
        ]
        rescores = policy["may_choose"] and policy["candidates"] > 1
        if policy["may_choose"]:
            self.launches.append(planned_launch(estimate_pages.address(pages.formats), job, None, start))
        if rescores:
            self.launches.append(narrow(Narrowing.pack(job, False, False)))
            self.launches.append(planned_launch(rescore_pages.address(), job, None, start + Extent.size))
        self.launches.append(narrow(Narrowing.pack(job, rescores, True)))

    def explain(self, layer: int, status: int) -> Exception:
        return self._whole.explain(layer, status)
