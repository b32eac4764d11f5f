"""The two stages that score pages for each query head: every page on its anchor, then candidates on their sketches."""

import math
from typing import Any, NamedTuple

from octavo.cpu.gemm.along_lanes import COLUMN_OVERRUN, PARTIAL_FLOATS
from octavo.cpu.gemm.kv_lhs import round_lhs, round_lhs_bytes
from octavo.cpu.gemm.microkernel import TILE_ROWS, multiply
from octavo.cpu.gemm.panel_copy import fill_steps
from octavo.cpu.kv.batches import Batch, Entry, entry_of
from octavo.cpu.kv.pages import SHEET_TOKENS, PageFormat
from octavo.cpu.rowwise.rows import read_row
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.memory import CACHE_LINE, round_up
from octavo.cpu.simd import GRANULE, Tile, View, fma, full, maximum, native, outlined, unrolled, zeros
from octavo.cpu.simd.math import rough_exp, rough_log
from octavo.cpu.simd.scattered import column_panel, runs
from octavo.cpu.simd.shuffles import reduce_rows
from octavo.cpu.simd.tile import stack
from octavo.cpu.sparse.arguments import (
    ESTIMATING,
    ITEM_COLUMNS,
    RESCORING,
    SHELF_PAGES,
    Choice,
    Selection,
    SequencePlan,
    choice_of,
    last_at_most,
    rescored_pages,
    scoring_heads,
)
from octavo.cpu.sparse.summaries import anchor_of, refresh, sheet_tokens, sketch_of, summary_scratch_bytes
from octavo.formats import F16, F32, I64, INT4

_ROWS_TOGETHER = 4  # whose log-sum-exps share the work of reducing their lanes
_BAND_ROWS = _ROWS_TOGETHER * TILE_ROWS  # the most queries in one GEMM
_TABLE_ENTRIES = ITEM_COLUMNS + 4 * COLUMN_OVERRUN  # the GEMM and its prefetches read past the last column


class _EstimateOffsets(NamedTuple):
    """The layout of `estimate_pages`' scratch, in bytes. It starts with a table of the addresses of the anchors."""

    upcoming: int  # a table for `runs`, of the next head's anchors
    dims: int  # the offset of each number within an anchor
    partials: int  # partial sums, for the GEMM's form along the lanes
    estimates: int  # [_BAND_ROWS][ITEM_COLUMNS]
    queries: int  # [_BAND_ROWS][2 * depth]
    end: int


@unrolled
def _estimate_offsets(depth: Any, anchor_numbers: Any) -> _EstimateOffsets:
    upcoming = _TABLE_ENTRIES * I64.bytes
    dims = upcoming + _TABLE_ENTRIES * I64.bytes
    partials = dims + anchor_numbers * I64.bytes
    estimates = partials + TILE_ROWS * PARTIAL_FLOATS * F32.bytes
    queries = estimates + _BAND_ROWS * ITEM_COLUMNS * F32.bytes
    end = queries + _BAND_ROWS * 2 * depth * F32.bytes
    return _EstimateOffsets(
        upcoming=upcoming, dims=dims, partials=partials, estimates=estimates, queries=queries, end=end
    )


def estimate_scratch_bytes(depth: int, anchor_numbers: int) -> int:
    """An item summarises its pages before it scores them, so the two steps use the same memory."""
    return max(summary_scratch_bytes(depth), _estimate_offsets(depth, anchor_numbers).end)


class _RescoreOffsets(NamedTuple):
    """The layout of `rescore_pages`' scratch, in bytes. It starts with the logits, [_BAND_ROWS][SHEET_TOKENS]."""

    score_rows: int  # where each query's row starts in the plan's scores
    totals: int  # each query's log-sum-exp over the page so far; whole granules are stored to it
    queries: int  # [_BAND_ROWS][2 * depth]
    rounded: int  # `round_lhs`'s spare


@unrolled
def _rescore_offsets(depth: Any) -> _RescoreOffsets:
    score_rows = _BAND_ROWS * SHEET_TOKENS * F32.bytes
    totals = score_rows + round_up(_BAND_ROWS * I64.bytes, CACHE_LINE)
    queries = totals + round_up((_BAND_ROWS + GRANULE) * F32.bytes, CACHE_LINE)
    rounded = queries + _BAND_ROWS * 2 * depth * F32.bytes
    return _RescoreOffsets(score_rows=score_rows, totals=totals, queries=queries, rounded=rounded)


def rescore_scratch_bytes(depth: int) -> int:
    return _rescore_offsets(depth).rounded + round_lhs_bytes(_BAND_ROWS, depth)


@native
def _find_item(job: Selection, stage: int, item: int) -> tuple[int, int]:
    """A work item's sequence, and its number among that sequence's items."""
    sequences = Batch.at(job.batch).sequences
    first_items = job.first_items.after(stage * (sequences + 1))
    sequence = last_at_most(first_items, sequences, item)
    return sequence, item - first_items[sequence]


@native
def _query_of(job: Selection, head: int, group: int, row: int) -> int:
    """The number of a head's row among its sequence's queries, which are [token][query head].

    A head's rows go through its group of query heads, then on to the next token.
    """
    return row // group * job.query_heads + head * group + row % group


@outlined
def _read_query(job: Selection, entry: Entry, query: int, out: View) -> None:
    """Load a query as `depth` scaled floats, followed by their magnitudes, which an anchor's radius multiplies."""
    read_row(job.queries, entry.first_token * job.query_heads + query, 0, job.pages.geometry.key_dim, out)
    for k in range(0, job.index.depth, GRANULE):
        numbers = out.after(k).load(GRANULE) * job.scale
        out.after(k).store(numbers)
        out.after(job.index.depth + k).store(abs(numbers))


@native
def _score_own_anchors(
    job: Selection, choice: Choice, query: int, numbers: View, first: int, stop: int, scores: View
) -> None:
    """Replace one query's estimates for the columns from `first` to `stop`, where the sequence has dynamic anchors."""
    if not job.index.dynamic or choice.anchors.is_null or choice.query_heads != job.query_heads:
        return
    depth = job.index.depth
    for column in range(first, min(stop, choice.known)):
        if choice.anchor_rows[column] >= 0:
            row = choice.anchor_rows[column] * job.query_heads + query % job.query_heads
            anchor = choice.anchors.cast(F16).after(row * depth)
            sums = zeros(1, GRANULE)
            for k in range(0, depth, GRANULE):
                sums = fma(numbers.after(k).load(GRANULE), anchor.after(k).load(GRANULE), sums)
            scores[column] = sums.sum()


@Kernel
def estimate_pages(job: Selection, item: int, scratch: View, formats: PageFormat) -> None:
    """Write `q · centre + |q| · radius` to `plan.scores`, for each query and each full page's anchor.

    It is a GEMM along the lanes, on the f16 anchors where they lie in the index. One work item is `ITEM_COLUMNS`
    consecutive pages of one sequence, for all heads. It first refreshes their summaries, from keys in `formats`.
    """
    sequence, number = _find_item(job, ESTIMATING, item)
    entry = entry_of(job.batch, sequence)
    plan = SequencePlan.at(job.plans)[sequence]
    first = number * ITEM_COLUMNS
    stop = min(first + ITEM_COLUMNS, plan.full_pages)
    for column in range(first, stop):
        refresh(formats, job, entry, column, scratch.cast(F32))

    anchor_numbers = job.index.anchor_numbers
    offsets = _estimate_offsets(job.index.depth, anchor_numbers)
    anchors = scratch.cast(I64)
    upcoming = scratch.after(offsets.upcoming).cast(I64)
    dims = scratch.after(offsets.dims).cast(I64)
    partials = scratch.after(offsets.partials).cast(F32)
    estimates = scratch.after(offsets.estimates).cast(F32).with_stride(ITEM_COLUMNS)
    queries = scratch.after(offsets.queries).cast(F32).with_stride(2 * job.index.depth)

    heads = job.pages.geometry.heads
    group = job.query_heads // heads
    anchor_bytes = anchor_numbers * F16.bytes
    head_bytes = SHELF_PAGES * anchor_bytes  # from a page's anchor to that of its next head
    fill_steps(dims, anchor_numbers, F16.bytes)
    for place in range(_TABLE_ENTRIES):
        anchors[place] = anchor_of(job, entry.table[min(first + place, stop - 1)], 0).address
        upcoming[place] = anchors[place] - place * anchor_bytes
    for head in range(heads):
        panel = column_panel(F16, head * head_bytes, dims, anchors, partials)
        if head + 1 < heads:
            for place in range(_TABLE_ENTRIES):
                upcoming[place] += head_bytes
        ahead = runs(upcoming, anchor_bytes).with_stride(ITEM_COLUMNS * anchor_bytes)
        for start in range(0, entry.tokens * group, _BAND_ROWS):
            rows = min(_BAND_ROWS, entry.tokens * group - start)
            for row in range(rows):
                _read_query(job, entry, _query_of(job, head, group, start + row), queries.row(row))
            multiply(estimates, queries, panel, rows, anchor_numbers, ITEM_COLUMNS, False, ahead)
            for row in range(rows):
                query = _query_of(job, head, group, start + row)
                scores = plan.scores.after(query * plan.stride)
                scores.after(first).store(estimates.row(row).load(ITEM_COLUMNS))
                _score_own_anchors(job, choice_of(entry, job.layer), query, queries.row(row), first, stop, scores)


@unrolled
def _highest(logits: View) -> Tile:
    """A granule of each row, folded to one vector of maxima."""
    return stack([logits.row(row).load(GRANULE).fold(maximum) for row in range(_ROWS_TOGETHER)])


@unrolled
def _weights(logits: View, row_maxes: View) -> Tile:
    """A granule of each row, exponentiated and folded to one vector of sums."""
    sums = []
    for row in range(_ROWS_TOGETHER):
        sums.append(rough_exp(logits.row(row).load(GRANULE), row_maxes[row]).fold(Tile.__add__))
    return stack(sums)


@unrolled
def _row_maxes(highest: Tile, totals: View) -> tuple[Tile, Tile]:
    """Each row's highest logit, counting its total so far as one more logit; and that total's weight."""
    earlier = totals.load_short(_ROWS_TOGETHER)
    row_maxes = maximum(reduce_rows(highest, maximum), earlier)
    return row_maxes, rough_exp(earlier, row_maxes)


@unrolled
def _row_sums(weights: Tile) -> Tile:
    return reduce_rows(weights, Tile.__add__)


@native
def _add_log_sums(totals: View, logits: View, count: int, first: bool) -> None:
    """Add `count` logits of each of `_ROWS_TOGETHER` rows to their rough log-sum-exps, which `first` starts afresh."""
    if first:
        totals.store(full(-math.inf, GRANULE))
    highest = _highest(logits)
    for token in range(GRANULE, count, GRANULE):
        highest = maximum(_highest(logits.after(token)), highest)
    row_maxes, earlier = _row_maxes(highest, totals)
    totals.store(row_maxes)  # for `_weights` to read one at a time
    weights = _weights(logits, totals)
    for token in range(GRANULE, count, GRANULE):
        weights += _weights(logits.after(token), totals)
    totals.store(row_maxes + rough_log(_row_sums(weights) + earlier))


@Kernel
def rescore_pages(job: Selection, item: int, scratch: View) -> None:
    """Write the log-sum-exp of `q · key` over each listed page's keys to `plan.scores`, for each query.

    The pages are those in the selected batch's `columns`, and a score goes at its page's place in that list. The keys
    are the int4 sketches. One work item is `ITEM_COLUMNS` listed pages of one sequence, for one of `scoring_heads`.
    """
    sequence, number = _find_item(job, RESCORING, item)
    entry = entry_of(job.batch, sequence)
    plan = SequencePlan.at(job.plans)[sequence]
    heads = scoring_heads(job)
    head = number % heads
    group = job.query_heads // heads
    head_group = head * job.policy.head_groups // heads
    stored_head = head * job.pages.geometry.heads // heads
    columns = entry_of(job.selected, sequence).columns.after(head_group * plan.stride)
    first = number // heads * ITEM_COLUMNS
    stop = min(first + ITEM_COLUMNS, rescored_pages(plan))
    page_size = job.pages.geometry.page_size
    tokens = sheet_tokens(job)
    depth = job.index.depth

    offsets = _rescore_offsets(depth)
    logits = scratch.cast(F32).with_stride(SHEET_TOKENS)
    score_rows = scratch.after(offsets.score_rows).cast(I64)
    totals = scratch.after(offsets.totals).cast(F32)
    queries = scratch.after(offsets.queries).cast(F32).with_stride(2 * depth)
    spare = scratch.after(offsets.rounded)

    for row in range(_BAND_ROWS):  # the rows past the last are summed too, and subnormals there would be slow
        logits.row(row).store(zeros(1, SHEET_TOKENS))
    for start in range(0, entry.tokens * group, _BAND_ROWS):
        rows = min(_BAND_ROWS, entry.tokens * group - start)
        for row in range(rows):
            query = _query_of(job, head, group, start + row)
            _read_query(job, entry, query, queries.row(row))
            score_rows[row] = query * plan.stride
        sketch = sketch_of(job, entry, stored_head, columns[first] * page_size)
        for place in range(first, stop):
            for offset in range(0, page_size, tokens):
                if offset + tokens < page_size:
                    following = columns[place] * page_size + offset + tokens
                else:
                    following = columns[min(place + 1, stop - 1)] * page_size
                upcoming = sketch_of(job, entry, stored_head, following)
                rounded, codes, ahead = round_lhs(queries, sketch.cast(INT4), rows, depth, False, upcoming, spare)
                multiply(logits, rounded, codes, rows, depth, tokens, False, ahead)
                for row in range(0, rows, _ROWS_TOGETHER):
                    _add_log_sums(totals.after(row), logits.row(row), tokens, offset == 0)
                sketch = upcoming
            for row in range(rows):
                plan.scores[score_rows[row] + place] = totals[row]
