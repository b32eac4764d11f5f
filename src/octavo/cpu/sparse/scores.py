"""The two stages that score pages for each query head: every page on its anchor, and then candidates on their keys."""

import math

from octavo.cpu.gemm.along_lanes import COLUMN_OVERRUN, PARTIAL_FLOATS
from octavo.cpu.gemm.kv_lhs import round_left
from octavo.cpu.gemm.microkernel import TILE_ROWS, multiply
from octavo.cpu.gemm.panel_copy import fill_steps
from octavo.cpu.kv.batches import Batch, Entry, entry_of
from octavo.cpu.kv.pages import SHEET_TOKENS, PageFormat
from octavo.cpu.rowwise.rows import read_row
from octavo.cpu.runtime.compile_cache import Kernel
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
    Retrieval,
    Search,
    choice_of,
    last_at_most,
    listed_pages,
    scoring_heads,
)
from octavo.cpu.sparse.summaries import anchor_of, refresh, sheet_tokens, sketch_of
from octavo.formats import F16, F32, I64, INT4, U8

_ROWS_TOGETHER = 4
_BAND_ROWS = _ROWS_TOGETHER * TILE_ROWS
_TABLE_ENTRIES = ITEM_COLUMNS + 4 * COLUMN_OVERRUN  # products and prefetches read past the last


@native
def _find(job: Retrieval, stage: int, item: int) -> tuple[int, int]:
    """An item's sequence, and its number among that sequence's."""
    first_items = job.first_items.after(stage * (Batch.at(job.batch).sequences + 1))
    sequence = last_at_most(first_items, Batch.at(job.batch).sequences, item)
    return sequence, item - first_items[sequence]


@native
def _query_of(job: Retrieval, head: int, group: int, row: int) -> int:
    """Among a sequence's. A head's rows go through its group of query heads, then on to the next token."""
    return row // group * job.query_heads + head * group + row % group


@outlined
def _read_query(job: Retrieval, entry: Entry, query: int, out: View) -> None:
    """Scaled, and followed by its magnitudes."""
    read_row(job.queries, entry.first_token * job.query_heads + query, 0, job.pages.geometry.key_dim, out)
    for k in range(0, job.index.depth, GRANULE):
        numbers = out.after(k).load(GRANULE) * job.scale
        out.after(k).store(numbers)
        out.after(job.index.depth + k).store(abs(numbers))


@native
def _score_own_anchors(
    job: Retrieval, choice: Choice, query: int, left: View, first: int, stop: int, scores: View
) -> None:
    """Where the prompt's importance has given a query head an anchor, that one counts."""
    usable, depth = not choice.anchors.is_null and choice.query_heads == job.query_heads, job.index.depth
    for column in range(first, min(stop, choice.known) if usable and job.index.dynamic else 0):
        if choice.anchor_rows[column] >= 0:
            row, sums = choice.anchor_rows[column] * job.query_heads + query % job.query_heads, zeros(1, GRANULE)
            anchor = choice.anchors.cast(F16).after(row * depth)
            for k in range(0, depth, GRANULE):
                sums = fma(left.after(k).load(GRANULE), anchor.after(k).load(GRANULE), sums)
            scores[column] = sums.sum()


@Kernel
def estimate_pages(job: Retrieval, item: int, scratch: View, formats: PageFormat) -> None:
    sequence, number = _find(job, ESTIMATING, item)
    entry, search, first = entry_of(job.batch, sequence), Search.at(job.searches)[sequence], number * ITEM_COLUMNS
    stop = min(first + ITEM_COLUMNS, search.full_pages)
    numbers, heads = job.index.anchor_numbers, job.pages.geometry.heads
    for column in range(first, stop):
        refresh(formats, job, entry, column, scratch.cast(F32))
    anchors, run_bytes, group = scratch.cast(I64), numbers * F16.bytes, job.query_heads // heads
    upcoming, summed = anchors.after(_TABLE_ENTRIES), anchors.after(2 * _TABLE_ENTRIES)
    partials = summed.after(numbers).cast(F32)
    sums = partials.after(TILE_ROWS * PARTIAL_FLOATS).with_stride(ITEM_COLUMNS)
    left = sums.row(_BAND_ROWS).with_stride(2 * job.index.depth)
    fill_steps(summed, numbers, F16.bytes)
    for place in range(_TABLE_ENTRIES):
        anchors[place] = anchor_of(job, entry.table[min(first + place, stop - 1)], 0).address
        upcoming[place] = anchors[place] - place * run_bytes
    for head in range(heads):
        panel = column_panel(F16, head * SHELF_PAGES * run_bytes, summed, anchors, partials)
        for place in range(_TABLE_ENTRIES if head + 1 < heads else 0):
            upcoming[place] += SHELF_PAGES * run_bytes
        ahead = runs(upcoming, run_bytes).with_stride(ITEM_COLUMNS * run_bytes)
        for start in range(0, entry.tokens * group, _BAND_ROWS):
            rows = min(_BAND_ROWS, entry.tokens * group - start)
            for row in range(rows):
                _read_query(job, entry, _query_of(job, head, group, start + row), left.row(row))
            multiply(sums, left, panel, rows, numbers, ITEM_COLUMNS, False, ahead)
            for row in range(rows):
                query = _query_of(job, head, group, start + row)
                scores = search.scores.after(query * search.stride)
                scores.after(first).store(sums.row(row).load(ITEM_COLUMNS))
                _score_own_anchors(job, choice_of(entry, job.layer), query, left.row(row), first, stop, scores)


@unrolled
def _highest(logits: View) -> Tile:
    return stack([logits.row(row).load(GRANULE).fold(maximum) for row in range(_ROWS_TOGETHER)])


@unrolled
def _weights(logits: View, tops: View) -> Tile:
    return stack(
        [rough_exp(logits.row(row).load(GRANULE), tops[row]).fold(Tile.__add__) for row in range(_ROWS_TOGETHER)]
    )


@unrolled
def _tops(highest: Tile, totals: View) -> tuple[Tile, Tile]:
    """Each row's highest logit, counting its total so far as one; and that total's weight."""
    earlier = totals.load_short(_ROWS_TOGETHER)
    tops = maximum(reduce_rows(highest, maximum), earlier)
    return tops, rough_exp(earlier, tops)


@unrolled
def _sums(weights: Tile) -> Tile:
    return reduce_rows(weights, Tile.__add__)


@native
def _add_log_sums(totals: View, logits: View, count: int, first: bool) -> None:
    """Roughly, for a few rows: the log of the sum of the exponentials of `logits` and, unless `first`, the total."""
    if first:
        totals.store(full(-math.inf, GRANULE))
    highest = _highest(logits)
    for token in range(GRANULE, count, GRANULE):
        highest = maximum(_highest(logits.after(token)), highest)
    tops, earlier = _tops(highest, totals)
    totals.store(tops)
    weights = _weights(logits, totals)
    for token in range(GRANULE, count, GRANULE):
        weights += _weights(logits.after(token), totals)
    totals.store(tops + rough_log(_sums(weights) + earlier))


@Kernel
def rescore_pages(job: Retrieval, item: int, scratch: View) -> None:
    """A candidate's score goes where it stands in its head_group's list."""
    sequence, number = _find(job, RESCORING, item)
    entry, search, heads = entry_of(job.batch, sequence), Search.at(job.searches)[sequence], scoring_heads(job)
    head, first, group = number % heads, number // heads * ITEM_COLUMNS, job.query_heads // heads
    stop = min(first + ITEM_COLUMNS, listed_pages(search))
    columns = entry_of(job.narrowed, sequence).columns.after(head * job.policy.head_groups // heads * search.stride)
    stored_head = head * job.pages.geometry.heads // heads
    size, tokens = job.pages.geometry.page_size, sheet_tokens(job)
    logits, depth = scratch.cast(F32).with_stride(SHEET_TOKENS), job.index.depth
    outputs = logits.row(_BAND_ROWS).cast(I64)
    totals, left = logits.row(_BAND_ROWS + 1), logits.row(_BAND_ROWS + 2).with_stride(2 * depth)
    for row in range(_BAND_ROWS):  # the rows past the last are summed too, and subnormals there would be slow
        logits.row(row).store(zeros(1, SHEET_TOKENS))
    for start in range(0, entry.tokens * group, _BAND_ROWS):
        rows = min(_BAND_ROWS, entry.tokens * group - start)
        for row in range(rows):
            query = _query_of(job, head, group, start + row)
            _read_query(job, entry, query, left.row(row))
            outputs[row] = query * search.stride
        sketch = sketch_of(job, entry, stored_head, columns[first] * size)
        for place in range(first, stop):
            for offset in range(0, size, tokens):
                following = columns[place] * size + offset + tokens
                following = following if offset + tokens < size else columns[min(place + 1, stop - 1)] * size
                upcoming = sketch_of(job, entry, stored_head, following)
                rounded, codes, ahead = round_left(
                    left, sketch.cast(INT4), rows, depth, False, upcoming, left.row(_BAND_ROWS).cast(U8)
                )
                multiply(logits, rounded, codes, rows, depth, tokens, False, ahead)
                for row in range(0, rows, _ROWS_TOGETHER):
                    _add_log_sums(totals.after(row), logits.row(row), tokens, offset == 0)
                sketch = upcoming
            for row in range(rows):
                search.scores[outputs[row] + place] = totals[row]
