"""The dot-product form of the GEMM microkernel, for a panel whose summed axis is contiguous, such as a caller's keys.

Vectors run along the summed axis, so the panel needs no transposing. Each column takes several lanes of an accumulator,
each with a partial sum, and those lanes are added up at the end. A *piece* is what one step takes from each column.
"""

from typing import Any

from octavo.cpu.gemm.prefetching import prefetch_all, skip
from octavo.cpu.simd import GRANULE, Tile, View, native, unrolled, zeros
from octavo.cpu.simd.emit import target
from octavo.cpu.simd.scattered import ColumnPanel
from octavo.cpu.simd.shuffles import sum_neighbours

MOST_COLUMNS = 4 * GRANULE
COLUMN_OVERRUN = GRANULE  # a panel is read up to this many columns past its width
_MOST_COLUMN_LANES = 8
PARTIAL_FLOATS = _MOST_COLUMN_LANES * (MOST_COLUMNS + COLUMN_OVERRUN)  # for each row, in a panel's `spare`
_MOST_VECTORS = 8  # in a row of a tile, as each column's address takes a register


@unrolled
def _column_lanes(panel: ColumnPanel) -> int:
    return target().dot(panel.format).column_lanes(panel.format)


@unrolled
def _piece_length(panel: ColumnPanel) -> int:
    return _column_lanes(panel) * target().dot(panel.format).depth


def tile_columns(rows: int, panel: ColumnPanel) -> int:
    """How many columns a tile of this many rows can keep in registers."""
    lanes = target().lanes
    vectors = min(target().tile_floats // rows // lanes, _MOST_VECTORS)
    return min(vectors * lanes // _column_lanes(panel), COLUMN_OVERRUN)


@unrolled
def _start_tile(shape: Any, panel: ColumnPanel, first: Any) -> tuple[Tile, tuple[View, ...]]:
    """Zeroed accumulators, and the address of each of the tile's columns."""
    columns = tuple(panel.column(first + number) for number in range(shape.columns))
    return zeros(shape.rows, shape.columns * _column_lanes(panel)), columns


@unrolled
def _add_piece(sums: Tile, lhs: View, panel: ColumnPanel, columns: tuple[View, ...], k: Any) -> Tile:
    offset = panel.offset(k)
    pieces = [column.after(offset).cast(panel.format) for column in columns]
    return target().dot(panel.format).add_along(sums, lhs.after(k), pieces)


@unrolled
def _add_up_granule(panel: ColumnPanel, partials: View) -> Tile:
    """Reduce the partial sums of a granule of columns to one sum for each."""
    column_lanes = _column_lanes(panel)
    lanes = target().lanes
    groups = [partials.after(column * column_lanes).load(lanes * column_lanes) for column in range(0, GRANULE, lanes)]
    return Tile([sum_neighbours(group, column_lanes) for group in groups])


@native
def multiply_along(shape: Any, out: View, lhs: View, panel: Any, depth: int, width: int, streams: Any) -> None:
    """Compute `out = lhs @ panel` for `shape.rows` rows. `depth` is whole pieces, and `width` at most MOST_COLUMNS."""
    partials = panel.spare.with_stride(PARTIAL_FLOATS)
    tile_bytes = shape.columns * depth * panel.format.bytes
    for column in range(0, width, shape.columns):
        prefetch_all(streams, tile_bytes)  # all at once, as the loop below has no time to spare
        streams = skip(streams, tile_bytes)
        sums, columns = _start_tile(shape, panel, column)
        for k in range(0, depth, _piece_length(panel)):
            sums = _add_piece(sums, lhs, panel, columns, k)
        partials.after(column * _column_lanes(panel)).store(sums)
    for row in range(shape.rows):
        for column in range(0, width, GRANULE):
            out.at(row, column).store(_add_up_granule(panel, partials.at(row, column * _column_lanes(panel))))
