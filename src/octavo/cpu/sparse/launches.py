"""The launches that select a batch's pages, and the index of summaries that they read."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from octavo.cpu.gemm.kv_codes import panel_bytes
from octavo.cpu.kv.batches import AnyBatch, Batch, Entry
from octavo.cpu.kv.pages import AnyPages, tokens_per_sheet
from octavo.cpu.rowwise.rows import rows_of
from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import Extent, Launch, check_launch, planned_launch
from octavo.cpu.runtime.memory import CACHE_LINE, address_of, reserve, reserve_array, round_up, workspace
from octavo.cpu.simd import GRANULE
from octavo.cpu.sparse.arguments import (
    ESTIMATING,
    RESCORING,
    SCORING_STAGES,
    SELECTING,
    SHELF_PAGES,
    Index,
    Policy,
    Selection,
    SequencePlan,
)
from octavo.cpu.sparse.plan import ROW_PADDING, plan_selection
from octavo.cpu.sparse.scores import estimate_pages, estimate_scratch_bytes, rescore_pages, rescore_scratch_bytes
from octavo.cpu.sparse.selecting import Round, select_pages
from octavo.formats import F16, F32, I64, INT4
from octavo.scoring import Scoring


class AnchorMix(NamedTuple):
    """The factors that make an anchor from a page's statistics. `Index` describes them."""

    mean: float = 0.0
    highest: float = 0.0
    lowest: float = 0.0
    spaced: float = 0.0
    radius: float = 0.0


ANCHORS = {
    "blend": AnchorMix(mean=0.5, highest=0.25, lowest=0.25, radius=0.25),
    "mean": AnchorMix(mean=1.0),
    "max": AnchorMix(highest=1.0),
    "quest": AnchorMix(highest=0.5, lowest=0.5, radius=0.5),
    "fixed": AnchorMix(spaced=1.0),
    "dynamic": AnchorMix(spaced=1.0),  # the same as "fixed", in pages to which no prompt has given importance
}

_BATCH_AT = round_up((SELECTING + 1) * Extent.size, CACHE_LINE)  # the workspace starts with the stages' extents


class PageIndex:
    """The memory for pages' summaries. It is committed as sparse calls first need each one.

    With `sketched` it has room for sketches, which rescoring reads, unless the cache's keys are int4 already.
    """

    def __init__(self, pages: AnyPages, anchor: str, anchor_keys: int, sketched: bool) -> None:
        versions = pages.versions
        assert versions is not None
        mix = ANCHORS[anchor]
        layers = versions.shape[1]
        page_count = round_up(pages.page_count, SHELF_PAGES)
        depth = round_up(pages.key_dim, GRANULE)
        anchor_numbers = 2 * depth if mix.radius else depth
        sheet_tokens = tokens_per_sheet(pages.page_size)
        sketch_bytes = panel_bytes(INT4, depth, sheet_tokens)
        has_sketches = sketched and pages.formats.keys is not INT4

        # For one page in one layer.
        page_anchor_bytes = pages.heads * anchor_numbers * F16.bytes
        page_sketch_bytes = pages.heads * (pages.page_size // sheet_tokens) * sketch_bytes if has_sketches else 0
        self._stamps = reserve_array(versions.shape, versions.dtype)
        self._anchors = reserve(layers * page_count * page_anchor_bytes)
        self._sketches = reserve(layers * page_count * page_sketch_bytes)
        self.page_bytes = layers * (page_anchor_bytes + page_sketch_bytes + I64.bytes)  # over all layers

        self.estimate_scratch = estimate_scratch_bytes(depth, anchor_numbers)
        self.rescore_scratch = rescore_scratch_bytes(depth)
        self.record = Index.pack(
            versions=address_of(versions),
            stamps=address_of(self._stamps),
            layers=layers,
            pages=page_count,
            anchors=address_of(self._anchors),
            anchor_numbers=anchor_numbers,
            sketches=address_of(self._sketches) if has_sketches else 0,
            sketch_bytes=sketch_bytes,
            depth=depth,
            mean=mix.mean,
            highest=mix.highest,
            lowest=mix.lowest,
            spaced=mix.spaced,
            radius=mix.radius,
            spaced_keys=anchor_keys if mix.spaced else 0,
            dynamic=anchor == "dynamic",
        )


def _select_launch(job: bytes, extents: int, rescored: bool, final: bool) -> Launch:
    arguments = Round.pack(job=job, rescored=rescored, final=final)
    return planned_launch(select_pages.address(), arguments, None, extents + SELECTING * Extent.size, scratch=0)


def _stage_launches(
    job: bytes, extents: int, pages: AnyPages, index: PageIndex, policy: dict[str, Any]
) -> list[Launch]:
    """The launches after the planner's, which keeps their arrays alive. `extents` is the address of their extents."""
    if not policy["may_choose"]:
        return [_select_launch(job, extents, rescored=False, final=True)]
    function = estimate_pages.address(pages.formats)
    estimate = planned_launch(function, job, None, extents + ESTIMATING * Extent.size, scratch=index.estimate_scratch)
    if policy["candidates"] <= 1:
        return [estimate, _select_launch(job, extents, rescored=False, final=True)]
    function = rescore_pages.address()
    return [
        estimate,
        _select_launch(job, extents, rescored=False, final=False),
        planned_launch(function, job, None, extents + RESCORING * Extent.size, scratch=index.rescore_scratch),
        _select_launch(job, extents, rescored=True, final=True),
    ]


class SelectedBatch(AnyBatch):
    """The batch `whole`, with only the pages that its queries select. Its launches fill it in.

    `queries` is [tokens, query heads, key_dim], and `policy` has a value for each field of a `Policy`. No sequence may
    have over `most_pages` pages, and each one with new tokens must have `Choices` with room for that many.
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
        sequences = whole.most_sequences
        tokens, query_heads, _ = queries.shape
        self._whole = whole
        self.most_sequences = sequences
        self.head_groups = policy["head_groups"]

        plans_at = _BATCH_AT + Batch.size + sequences * Entry.size
        first_items_at = plans_at + sequences * SequencePlan.size
        room_at = round_up(first_items_at + SCORING_STAGES * (sequences + 1) * I64.bytes, CACHE_LINE)
        # The room is rows with a 32-bit number for each page: each sparse query's scores, and each head group's page
        # table and columns.
        score_rows = min(tokens, sequences * policy["most_queries"]) * query_heads
        table_rows = 2 * min(sequences, tokens) * self.head_groups
        room_bytes = (score_rows + table_rows) * (most_pages + ROW_PADDING) * F32.bytes
        space = workspace(room_at + room_bytes, "page selection")  # attention's own workspace is in use as well
        start = space.address
        self.address = start + _BATCH_AT

        job = Selection.pack(
            queries=rows_of(queries),
            tokens=tokens,
            query_heads=query_heads,
            scale=scoring.scale,
            mask_keys=scoring.mask_keys,
            layer=layer,
            pages=pages.record,
            batch=whole.address,
            selected=self.address,
            policy=Policy.pack(**policy),
            index=index.record,
            plans=start + plans_at,
            first_items=start + first_items_at,
            extents=start,
            room=start + room_at,
            threads=thread_count(),
        )
        arrays = whole, queries, pages, index, space
        self.launches = [
            *whole.launches,
            check_launch(plan_selection.address(), job, arrays, partial(whole.explain, layer)),
            *_stage_launches(job, start, pages, index, policy),
        ]

    def explain(self, layer: int, status: int) -> Exception:
        return self._whole.explain(layer, status)
