"""Making a full page's anchors and sketches from its keys, when a sparse call first meets it.

Each write raises its page's version, and a summary of any other version is made afresh. So forks, cuts and reused pages
need no other bookkeeping.
"""

import math
from typing import Any

from octavo.cpu.gemm.kv_codes import LARGEST_F16, decode, encode
from octavo.cpu.gemm.microkernel import DEPTH_STEP, cell
from octavo.cpu.kv.batches import Entry
from octavo.cpu.kv.pages import SHEET_TOKENS, PageFormat, body_sheet, key_panel
from octavo.cpu.simd import GRANULE, Tile, View, maximum, native, outlined, unrolled, zeros
from octavo.cpu.simd.dots import Dot
from octavo.cpu.simd.emit import target
from octavo.cpu.simd.system import atomic_load, atomic_swap
from octavo.cpu.sparse.arguments import SHELF_PAGES, Selection
from octavo.formats import F16, F32, INT4, Format, QuantisedKV

# Scratch is floats: one sheet's keys as [depth][SHEET_TOKENS], and then rows of `depth`. The first four of those are
# each channel's statistics over the page, and the rest are `encode`'s spare.
_SUM, _HIGHEST, _LOWEST, _SPACED, _ENCODING = range(5)
_ENCODING_ROWS = 3


def summary_scratch_bytes(depth: int) -> int:
    """The most scratch that `refresh` uses."""
    return (SHEET_TOKENS + _ENCODING + _ENCODING_ROWS) * depth * F32.bytes


@native
def sheet_tokens(job: Selection) -> int:
    """How many tokens one sketch covers."""
    return min(job.pages.geometry.page_size, SHEET_TOKENS)


@native
def _summary_number(job: Selection, page: int, head: int) -> int:
    """Where one head of one page of this layer comes in the index's order."""
    shelf = (job.layer * job.index.pages + page) // SHELF_PAGES
    return (shelf * job.pages.geometry.heads + head) * SHELF_PAGES + page % SHELF_PAGES


@native
def anchor_of(job: Selection, page: int, head: int) -> View:
    return job.index.anchors.cast(F16).after(_summary_number(job, page, head) * job.index.anchor_numbers)


@native
def sketch_of(job: Selection, entry: Entry, head: int, position: int) -> View:
    """The int4 keys of the sheet that holds a token, as one row of bytes. An int4 cache's own keys serve."""
    index = job.index
    if index.sketches.is_null:
        return body_sheet(job.pages, entry, job.layer, head, position).with_stride(index.sketch_bytes)
    page_size = job.pages.geometry.page_size
    summary = _summary_number(job, entry.table[position // page_size], head)
    sheet = (summary * page_size + position % page_size) // sheet_tokens(job)
    return index.sketches.after(sheet * index.sketch_bytes).with_stride(index.sketch_bytes)


@unrolled
def _widen_step(out: View, panel: View) -> None:
    for k in range(DEPTH_STEP):
        load = Dot().rhs_loader(panel, k)
        out.row(k).store(Tile([load(vector).parts[0] for vector in range(GRANULE // target().lanes)]))


@native
def _widen_panel(out: View, panel: View, depth: int, tokens: int) -> None:
    """Convert a panel of keys in any float format to fp32 [dim][token]."""
    for k in range(0, depth, DEPTH_STEP):
        for token in range(0, tokens, GRANULE):
            _widen_step(out.at(k, token), cell(panel, k, token))


@native
def _gather_rows(element: Format, job: Selection, entry: Entry, head: int, position: int, out: View) -> None:
    """Transpose a sheet's worth of keys that lie in contiguous rows to fp32 [dim][token]."""
    geometry = job.pages.geometry
    spacing = job.pages.keys.spacing
    page = job.pages.keys.data.after(entry.table[position // geometry.page_size] * spacing.page_stride)
    first = page.after(job.layer * spacing.layer_stride + head * spacing.head_stride)
    for token in range(sheet_tokens(job)):
        key = first.after((position % geometry.page_size + token) * spacing.token_stride).cast(element)
        for k in range(geometry.key_dim):
            out[k, token] = key[k]


@unrolled
def _load_keys(formats: PageFormat, job: Selection, entry: Entry, head: Any, position: Any, out: View) -> None:
    """Load the keys of the sheet that starts at `position`, as fp32 [dim][token]."""
    if formats.strided:
        _gather_rows(formats.keys, job, entry, head, position, out)
        return
    geometry = job.pages.geometry
    sheet = body_sheet(job.pages, entry, job.layer, head, position)
    if isinstance(formats.keys, QuantisedKV):
        decode(formats.keys, out, sheet, geometry.key_depth, geometry.sheet_tokens, False)
    else:
        _widen_panel(out, key_panel(job.pages, formats, sheet), geometry.key_depth, geometry.sheet_tokens)


@native
def _add_to_statistics(job: Selection, keys: View, first: int, statistics: View) -> None:
    """Add one sheet's keys to its page's statistics. The sheet starts at the page's token `first`."""
    index = job.index
    tokens = sheet_tokens(job)
    for k in range(index.depth):
        sums = keys.row(k).load(GRANULE)
        highest = sums
        negated_lowest = -sums
        for token in range(GRANULE, tokens, GRANULE):
            own = keys.at(k, token).load(GRANULE)
            sums = sums + own
            highest = maximum(own, highest)
            negated_lowest = maximum(-own, negated_lowest)
        statistics[_SUM, k] += sums.sum()
        statistics[_HIGHEST, k] = max(statistics[_HIGHEST, k], highest.max())
        statistics[_LOWEST, k] = min(statistics[_LOWEST, k], -negated_lowest.max())
    for number in range(index.spaced_keys):
        token = number * job.pages.geometry.page_size // index.spaced_keys - first
        if 0 <= token < tokens:
            for k in range(index.depth):
                statistics[_SPACED, k] += keys[k, token] / index.spaced_keys


@native
def _within_f16(number: float) -> float:
    return max(min(number, LARGEST_F16), -LARGEST_F16)


@outlined
def _summarise(formats: PageFormat, job: Selection, entry: Entry, column: int, head: int, scratch: View) -> None:
    """Write the anchor and, if the index keeps them, the sketches of one KV head of one page."""
    index = job.index
    page_size = job.pages.geometry.page_size
    keys = scratch.with_stride(SHEET_TOKENS)
    statistics = keys.row(index.depth).with_stride(index.depth)
    for k in range(index.depth):
        keys.row(k).store(zeros(1, SHEET_TOKENS))
        statistics[_SUM, k] = 0.0
        statistics[_HIGHEST, k] = -math.inf
        statistics[_LOWEST, k] = math.inf
        statistics[_SPACED, k] = 0.0
    for first in range(0, page_size, SHEET_TOKENS):
        position = column * page_size + first
        _load_keys(formats, job, entry, head, position, keys)
        _add_to_statistics(job, keys, first, statistics)
        if not index.sketches.is_null:
            sketch = sketch_of(job, entry, head, position)
            encode(INT4, sketch, keys, index.depth, sheet_tokens(job), False, False, statistics.row(_ENCODING))
    anchor = anchor_of(job, entry.table[column], head)
    for k in range(index.depth):
        highest = statistics[_HIGHEST, k]
        lowest = statistics[_LOWEST, k]
        centre = index.mean * statistics[_SUM, k] / page_size + index.spaced * statistics[_SPACED, k]
        anchor[k] = _within_f16(centre + index.highest * highest + index.lowest * lowest)
        if index.radius:
            anchor[index.depth + k] = _within_f16(index.radius * (highest - lowest))


@native
def refresh(formats: PageFormat, job: Selection, entry: Entry, column: int, scratch: View) -> None:
    """Summarise a full page, unless its summaries are of its current version. `scratch` is floats.

    Sequences that share a page may do this at the same time, which is harmless: they store the same bytes.
    """
    index = job.index
    place = entry.table[column] * index.layers + job.layer
    if atomic_load(index.stamps.after(place)) != index.versions[place]:
        for head in range(job.pages.geometry.heads):
            _summarise(formats, job, entry, column, head, scratch)
        atomic_swap(index.stamps.after(place), index.versions[place])
