"""The GEMM microkernel that linear layers and attention's QK and PV all share, and its entry point `multiply`.

This file has the broadcast form: each lane of an accumulator is one column, and each element of the left-hand side
(*lhs*) is broadcast. `multiply` hands a `ColumnPanel` to `along_lanes.py` instead, and a quantised cache's codes to
`quantised_kv.py`. Every sum starts from zero and runs along the depth in order, so a result's bits do not depend on the
shape of the tile that computed it.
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

DEPTH_STEP = 2  # a GEMM's depth is a multiple of this
TILE_ROWS = 6  # the most rows in a tile; row counts that are multiples of this run fastest


@dataclass(frozen=True)
class Shape:
    """The size of a tile of accumulators, which is known at compile time."""

    rows: int
    columns: int


@unrolled
def dot_for(stored: Format) -> Dot:
    """The target's dot for panels of this format. One that would misread their layout is refused."""
    dot = target().dot(stored)
    if dot.depth not in (1, stored.interleave):
        raise AssertionError(
            f"{target().name}'s dot takes {dot.depth} neighbours, but {stored.name} interleaves {stored.interleave}"
        )
    return dot


@unrolled
def cell(panel: View | RowPanel, k: Any, column: Any) -> Any:
    """Where a panel keeps the element of `column` at position `k` of the summed axis."""
    if isinstance(panel, RowPanel):
        return panel.moved(k, column)
    interleave = panel.format.interleave
    return panel.at(k // interleave, column * interleave + k % interleave)


@unrolled
def sums_in_registers() -> int:
    """How many fp32 accumulators a tile may have."""
    return target().tile_floats


@unrolled
def _most_rows() -> int:
    return min(TILE_ROWS, sums_in_registers() // GRANULE)


@unrolled
def _step_bytes(columns: Any, stored: Format) -> Any:
    """The bytes of a panel that one step of the depth reads, for this many columns."""
    return columns * (DEPTH_STEP * int(stored.bits) // 8)


@unrolled
def _add_step(sums: Tile, lhs: View, panel: View) -> Tile:
    """Add the outer products of the first DEPTH_STEP positions to the accumulators."""
    dot = dot_for(panel.format)
    for k in range(0, DEPTH_STEP, dot.depth):
        sums = dot.add_outer(sums, lhs, panel, k)
    return sums


@native
def _multiply_tiles(
    shape: Shape, out: View, lhs: View, panel: View, steps: int, column: int, width: int, add: bool, streams: Any
) -> int:
    """Compute tiles of one shape from `column` on, for as long as they fit. Returns the first column not done."""
    while column + shape.columns <= width:
        sums = zeros(shape.rows, shape.columns)
        lhs_cursor = lhs
        panel_cursor = cell(panel, 0, column)
        ahead = skip(streams, _step_bytes(column, panel.format) * steps)
        for _ in range(steps):
            ahead = prefetch(ahead, _step_bytes(shape.columns, panel.format))
            sums = _add_step(sums, lhs_cursor, panel_cursor)
            lhs_cursor = lhs_cursor.after(DEPTH_STEP)
            panel_cursor = cell(panel_cursor, DEPTH_STEP, 0)
        if add:
            sums += out.after(column).load_rows(shape.rows, shape.columns)
        out.after(column).store(sums)
        column += shape.columns
    return column


@unrolled
def _multiply_band(rows: int, out: View, lhs: View, panel: Any, steps: int, width: int, add: Any, streams: Any) -> None:
    """Cover a band of `rows` rows with the widest tiles that fit in the registers, and its remainder with narrower."""
    if isinstance(panel, ColumnPanel):
        multiply_along(Shape(rows, tile_columns(rows, panel)), out, lhs, panel, steps * DEPTH_STEP, width, streams)
        return

    column = 0
    if isinstance(panel.format, QuantisedKV):
        # Integer sums have no latency to hide, so narrow tiles will do where the widest do not always fit.
        widest_fits = sums_in_registers() >= 4 * GRANULE * TILE_ROWS
        depth = steps * DEPTH_STEP
        for columns in [4 * GRANULE, GRANULE] if widest_fits else [GRANULE]:
            column = multiply_codes(Shape(rows, columns), out, lhs, panel, depth, column, width, add, streams)
        return

    most_columns = sums_in_registers() // rows
    if most_columns == 3 * GRANULE // 2 and most_columns % target().lanes == 0:
        # Tiles of a granule and a half fill the registers. They go in pairs, so that whole granules remain.
        stop = width - width % (2 * most_columns)
        column = _multiply_tiles(Shape(rows, most_columns), out, lhs, panel, steps, column, stop, add, streams)
    for columns in (4 * GRANULE, 2 * GRANULE, GRANULE):
        if columns <= most_columns:
            column = _multiply_tiles(Shape(rows, columns), out, lhs, panel, steps, column, width, add, streams)


@unrolled
def _band_heights() -> tuple[int, ...]:
    return tuple(range(1, _most_rows() + 1))


@outlined
def multiply(out: View, lhs: View, panel: Any, rows: int, depth: int, width: int, add: bool, upcoming: Any) -> None:
    """Compute fp32 `out[:rows, :width] = lhs[:rows, :depth] @ panel[:depth, :width]`, or `+=` if `add`.

    `panel` is a `View` of a packed panel, a `RowPanel`, or a `ColumnPanel`, which ignores `add`. `lhs` is in the format
    that the panel's dot broadcasts; for a quantised cache, both operands come from `round_lhs`. `width` is whole
    granules, and `depth` a multiple of DEPTH_STEP.

    `upcoming` is the memory that the caller will read next, `upcoming.stride` bytes of it. It is prefetched evenly over
    the call, except that any excess over what the call itself reads is prefetched at the start.
    """
    bands = (rows + _most_rows() - 1) // _most_rows()
    steps = depth // DEPTH_STEP
    band_bytes = _step_bytes(width, panel.format) * steps
    ahead = start_streams(upcoming, bands * band_bytes)
    # Bands have nearly equal heights, as a short last one would have too few accumulators to hide the dot's latency.
    least_height = rows // bands
    taller_bands = rows % bands
    for band in range(bands):
        height = least_height + (1 if band < taller_bands else 0)
        switch(height - 1, _band_heights(), _multiply_band, out, lhs, panel, steps, width, add, ahead)
        out = out.row(height)
        lhs = lhs.row(height)
        ahead = skip(ahead, band_bytes)
