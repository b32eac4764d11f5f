"""Summarising a full page's keys, when a search first meets it."""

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
from octavo.cpu.sparse.arguments import SHELF_PAGES, Retrieval
from octavo.formats import F16, INT4, Format, QuantisedKV

_SUM, _HIGHEST, _LOWEST, _SPACED = range(4)


@native
def sheet_tokens(job: Retrieval) -> int:
    return min(job.pages.geometry.page_size, SHEET_TOKENS)


@native
def _place(job: Retrieval, page: int, head: int) -> int:
    shelf = (job.layer * job.index.pages + page) // SHELF_PAGES
    return (shelf * job.pages.geometry.heads + head) * SHELF_PAGES + page % SHELF_PAGES


@native
def anchor_of(job: Retrieval, page: int, head: int) -> View:
    return job.index.anchors.cast(F16).after(_place(job, page, head) * job.index.anchor_numbers)


@native
def sketch_of(job: Retrieval, entry: Entry, head: int, position: int) -> View:
    """The int4 keys of the sheet that holds a token, as one row of bytes. An int4 cache's own keys serve."""
    size, index = job.pages.geometry.page_size, job.index
    if index.sketches.is_null:
        return body_sheet(job.pages, entry, job.layer, head, position).with_stride(index.sketch_bytes)
    sheet = (_place(job, entry.table[position // size], head) * size + position % size) // sheet_tokens(job)
    return index.sketches.after(sheet * index.sketch_bytes).with_stride(index.sketch_bytes)


@unrolled
def _widen_step(out: View, panel: View) -> None:
    for k in range(DEPTH_STEP):
        load = Dot().right_loader(panel, k)
        out.row(k).store(Tile([load(vector).parts[0] for vector in range(GRANULE // target().lanes)]))


@native
def _widen_panel(out: View, panel: View, depth: int, tokens: int) -> None:
    for k in range(0, depth, DEPTH_STEP):
        for token in range(0, tokens, GRANULE):
            _widen_step(out.at(k, token), cell(panel, k, token))


@native
def _gather_rows(element: Format, job: Retrieval, entry: Entry, head: int, position: int, out: View) -> None:
    geometry, spacing = job.pages.geometry, job.pages.keys.spacing
    page = job.pages.keys.data.after(entry.table[position // geometry.page_size] * spacing.page_stride)
    first = page.after(job.layer * spacing.layer_stride + head * spacing.head_stride)
    for token in range(sheet_tokens(job)):
        key = first.after((position % geometry.page_size + token) * spacing.token_stride).cast(element)
        for k in range(geometry.key_dim):
            out[k, token] = key[k]


@unrolled
def _load_keys(formats: PageFormat, job: Retrieval, entry: Entry, head: Any, position: Any, out: View) -> None:
    """One sheet's, as floats [dim][token]."""
    if formats.strided:
        _gather_rows(formats.keys, job, entry, head, position, out)
        return
    geometry, sheet = job.pages.geometry, body_sheet(job.pages, entry, job.layer, head, position)
    if isinstance(formats.keys, QuantisedKV):
        decode(formats.keys, out, sheet, geometry.key_depth, geometry.sheet_tokens, False)
    else:
        _widen_panel(out, key_panel(job.pages, formats, sheet), geometry.key_depth, geometry.sheet_tokens)


@native
def _tally(job: Retrieval, keys: View, first: int, tallies: View) -> None:
    """Take in a sheet whose first token has this place in its page."""
    index, tokens = job.index, sheet_tokens(job)
    for k in range(index.depth):
        sums = highest = keys.row(k).load(GRANULE)
        negated = -highest
        for token in range(GRANULE, tokens, GRANULE):
            own = keys.at(k, token).load(GRANULE)
            sums, highest, negated = sums + own, maximum(own, highest), maximum(-own, negated)
        tallies[_SUM, k] += sums.sum()
        tallies[_HIGHEST, k] = max(tallies[_HIGHEST, k], highest.max())
        tallies[_LOWEST, k] = min(tallies[_LOWEST, k], -negated.max())
    for number in range(index.spaced_keys):
        token = number * job.pages.geometry.page_size // index.spaced_keys - first
        for k in range(index.depth if 0 <= token < tokens else 0):
            tallies[_SPACED, k] += keys[k, token] / index.spaced_keys


@native
def _within_f16(number: float) -> float:
    return max(min(number, LARGEST_F16), -LARGEST_F16)


@outlined
def _summarise(formats: PageFormat, job: Retrieval, entry: Entry, column: int, head: int, scratch: View) -> None:
    index, size = job.index, job.pages.geometry.page_size
    keys = scratch.with_stride(SHEET_TOKENS)
    tallies = keys.row(index.depth).with_stride(index.depth)
    for k in range(index.depth):
        keys.row(k).store(zeros(1, SHEET_TOKENS))
        tallies[_SUM, k], tallies[_HIGHEST, k], tallies[_LOWEST, k], tallies[_SPACED, k] = 0.0, -math.inf, math.inf, 0.0
    for first in range(0, size, SHEET_TOKENS):
        _load_keys(formats, job, entry, head, column * size + first, keys)
        _tally(job, keys, first, tallies)
        if not index.sketches.is_null:
            sketch = sketch_of(job, entry, head, column * size + first)
            encode(INT4, sketch, keys, index.depth, sheet_tokens(job), False, False, tallies.row(_SPACED + 1))
    anchor = anchor_of(job, entry.table[column], head)
    for k in range(index.depth):
        highest, lowest = tallies[_HIGHEST, k], tallies[_LOWEST, k]
        centre = index.mean * tallies[_SUM, k] / size + index.spaced * tallies[_SPACED, k]
        anchor[k] = _within_f16(centre + index.highest * highest + index.lowest * lowest)
        if index.radius:
            anchor[index.depth + k] = _within_f16(index.radius * (highest - lowest))


@native
def refresh(formats: PageFormat, job: Retrieval, entry: Entry, column: int, scratch: View) -> None:
    """Sequences that share a page may do this at once, which is harmless: they store the same bytes."""
    index = job.index
    place = entry.table[column] * index.layers + job.layer
    if atomic_load(index.stamps.after(place)) != index.versions[place]:
        for head in range(job.pages.geometry.heads):
            _summarise(formats, job, entry, column, head, scratch)
        atomic_swap(index.stamps.after(place), index.versions[place])
