"""The tile product, which Linear, QK and PV all share.

This file has the broadcast form, with a column in each lane. A `ColumnPanel` takes the form in along.py instead,
and a cache's codes that in ranged.py.
Every sum runs from zero along the depth in order, so a result's bits do not depend on the tile's shape.
"""

from dataclasses import dataclass
from typing import Any

from octavo.cpu.gemm.along_lanes import multiply_along, tile_columns
from octavo.cpu.gemm.prefetching import prefetch, skip, start_streams
from octavo.cpu.gemm.quantised_kv import multiply_codes
from octavo.cpu.simd import GRANULE, Tile, View, native, outlined, switch, unrolled, zeros
from octavo.cpu.simd.dots import Dot
from octavo.cpu.simd.emit import target
from octavo.cpu.simd.scattered import ColumnPanel, RowPanel
from octavo.formats import Format, QuantisedKV

DEPTH_STEP = 2  # a product's depth is a multiple of this
TILE_ROWS = 6  # at most; row counts that are multiples of this run fastest


@dataclass(frozen=True)
class Shape:
    rows: int
    columns: int


@unrolled
def dot_for(stored: Format) -> Dot:
    return target().dot(stored)


@unrolled
def cell(panel: View | RowPanel, k: Any, column: Any) -> Any:
    """Where a panel keeps the element at position `k` of the summed axis."""
    if isinstance(panel, RowPanel):
        return panel.moved(k, column)
    interleave = panel.format.interleave
    return panel.at(k // interleave, column * interleave + k % interleave)


@unrolled
def sums_in_registers() -> int:
    return target().tile_floats


@unrolled
def _most_rows() -> int:
    return min(TILE_ROWS, sums_in_registers() // GRANULE)


@unrolled
def _step_bytes(columns: Any, stored: Format) -> Any:
    return columns * (DEPTH_STEP * int(stored.bits) // 8)


@unrolled
def _step(sums: Tile, left: View, panel: View) -> Tile:
    dot = dot_for(panel.format)
    for k in range(0, DEPTH_STEP, dot.depth):
        sums = dot.add_outer(sums, left, panel, k)
    return sums


@native
def _multiply_tiles(
    shape: Shape, out: View, left: View, panel: View, steps: int, column: int, width: int, add: bool, streams: Any
) -> int:
    """Do tiles of one shape from `column` on, while they fit. Returns the first column that is left."""
    while column + shape.columns <= width:
        sums, lefts, rights = zeros(shape.rows, shape.columns), left, cell(panel, 0, column)
        ahead = skip(streams, _step_bytes(column, panel.format) * steps)
        for _ in range(steps):
            ahead = prefetch(ahead, _step_bytes(shape.columns, panel.format))
            sums = _step(sums, lefts, rights)
            lefts, rights = lefts.after(DEPTH_STEP), cell(rights, DEPTH_STEP, 0)
        if add:
            sums += out.after(column).load_rows(shape.rows, shape.columns)
        out.after(column).store(sums)
        column += shape.columns
    return column


@unrolled
def _multiply_rows(rows: int, out: View, left: View, panel: Any, steps: int, width: int, *others: Any) -> None:
    if isinstance(panel, ColumnPanel):
        multiply_along(Shape(rows, tile_columns(rows, panel)), out, left, panel, steps * DEPTH_STEP, width, others[-1])
        return
    column, most = 0, sums_in_registers() // rows
    if isinstance(panel.format, QuantisedKV):  # integer sums have no latency to hide, so narrow tiles do
        for columns in (4 * GRANULE, GRANULE) if sums_in_registers() >= 4 * GRANULE * TILE_ROWS else (GRANULE,):
            column = multiply_codes(Shape(rows, columns), out, left, panel, steps * DEPTH_STEP, column, width, *others)
        return
    if most == 3 * GRANULE // 2 and not most % target().lanes:  # taken in twos, which leave whole granules
        stop = width - width % (2 * most)
        column = _multiply_tiles(Shape(rows, most), out, left, panel, steps, column, stop, *others)
    for columns in (4 * GRANULE, 2 * GRANULE, GRANULE):
        if columns <= most:
            column = _multiply_tiles(Shape(rows, columns), out, left, panel, steps, column, width, *others)


@unrolled
def _row_counts() -> tuple[int, ...]:
    return tuple(range(1, _most_rows() + 1))


@outlined
def multiply(out: View, left: View, panel: Any, rows: int, depth: int, width: int, add: bool, upcoming: Any) -> None:
    """`out[:rows, :width] = left[:rows, :depth] @ panel[:depth, :width]`, or `+=` if `add`.

    `left` has the format that the panel's dot asks for, and `width` is whole granules. The first row of
    the bytes `upcoming` is prefetched: as much as the call reads, evenly over it, and any more at its start.
    """
    bands, steps = (rows + _most_rows() - 1) // _most_rows(), depth // DEPTH_STEP
    band_bytes = _step_bytes(width, panel.format) * steps
    ahead = start_streams(upcoming, bands * band_bytes)
    # Bands of nearly equal height, as a short last one would have too few sums to hide the dot's latency.
    height, taller = rows // bands, rows % bands
    for band in range(bands):
        count = height + (band < taller)
        switch(count - 1, _row_counts(), _multiply_rows, out, left, panel, steps, width, add, ahead)
        out, left, ahead = out.row(count), left.row(count), skip(ahead, band_bytes)
