"""The tile product's form along the lanes, for a panel whose summed axis is contiguous.

A column takes several lanes, each with a part of its sum, and they are added up at the end.
"""

from typing import Any

from octavo.cpu.gemm.prefetching import prefetch_all, skip
from octavo.cpu.simd import GRANULE, Tile, View, native, unrolled, zeros
from octavo.cpu.simd.emit import target
from octavo.cpu.simd.scattered import ColumnPanel
from octavo.cpu.simd.shuffles import sum_neighbours

MOST_COLUMNS = 4 * GRANULE
COLUMN_OVERRUN = GRANULE  # a panel is read up to this many columns past its width
PARTIAL_FLOATS = 8 * (MOST_COLUMNS + COLUMN_OVERRUN)  # in each row of a panel's spare
_MOST_VECTORS = 8  # each column's address takes a register


@unrolled
def _column_lanes(panel: ColumnPanel) -> int:
    return target().dot(panel.format).column_lanes(panel.format)


@unrolled
def _piece(panel: ColumnPanel) -> int:
    return _column_lanes(panel) * target().dot(panel.format).depth


def tile_columns(rows: int, panel: ColumnPanel) -> int:
    lanes = target().lanes
    vectors = min(target().tile_floats // rows // lanes, _MOST_VECTORS)
    return min(vectors * lanes // _column_lanes(panel), COLUMN_OVERRUN)


@unrolled
def _start_tile(shape: Any, panel: ColumnPanel, first: Any) -> tuple[Tile, tuple[View, ...]]:
    columns = tuple(panel.column(first + number) for number in range(shape.columns))
    return zeros(shape.rows, shape.columns * _column_lanes(panel)), columns


@unrolled
def _step(sums: Tile, left: View, panel: ColumnPanel, columns: tuple[View, ...], k: Any) -> Tile:
    offset = panel.offset(k)
    pieces = [column.after(offset).cast(panel.format) for column in columns]
    return target().dot(panel.format).add_along(sums, left.after(k), pieces)


@unrolled
def _add_up_granule(panel: ColumnPanel, partials: View) -> Tile:
    count, lanes = _column_lanes(panel), target().lanes
    groups = [partials.after(column * count).load(lanes * count) for column in range(0, GRANULE, lanes)]
    return Tile([sum_neighbours(group, count) for group in groups])


@native
def multiply_along(shape: Any, out: View, left: View, panel: Any, depth: int, width: int, streams: Any) -> None:
    """`out = left @ panel` for one band of rows. `depth` is whole pieces, and `width` at most MOST_COLUMNS."""
    partials, tile_bytes = panel.spare.with_stride(PARTIAL_FLOATS), shape.columns * depth * panel.format.bytes
    for column in range(0, width, shape.columns):
        prefetch_all(streams, tile_bytes)  # here, as the loop below has no time to spare
        streams = skip(streams, tile_bytes)
        sums, columns = _start_tile(shape, panel, column)
        for k in range(0, depth, _piece(panel)):
            sums = _step(sums, left, panel, columns, k)
        partials.after(column * _column_lanes(panel)).store(sums)
    for row in range(shape.rows):
        for column in range(0, width, GRANULE):
            out.at(row, column).store(_add_up_granule(panel, partials.at(row, column * _column_lanes(panel))))
