"""Packing a matrix with any strides into a GEMM panel, bit for bit."""

from typing import Any

from octavo.cpu.gemm.microkernel import cell
from octavo.cpu.simd import GRANULE, View, native, outlined, switch, unrolled, view_at
from octavo.cpu.simd.scattered import Runs
from octavo.cpu.simd.shuffles import PIECE_BYTES, load_deinterleaved, load_interleaved, load_transposed
from octavo.formats import U8

# Which of the source's elements are contiguous in memory. This decides how `pack` can use vector loads.
NO_RUNS = 0  # none, so they are copied one at a time
SUMMED_RUNS = 1  # pieces of PIECE_BYTES along the summed axis
COLUMN_RUNS = 2  # all the columns at each position of the summed axis
SHORT_RUNS = 3  # `SHORT_RUNS + n` means SHORT_LENGTHS[n] positions of a column, followed by those of the next column
SHORT_LENGTHS = 2, 4


@unrolled
def piece_length(panel: View) -> int:
    """How many of the panel's elements make up a piece."""
    return PIECE_BYTES // panel.format.bytes


@unrolled
def _interleave(panel: View) -> int:
    return panel.format.interleave


@unrolled
def _rows_at(panel: View, base: Any, table: View, count: int) -> tuple[View, ...]:
    """Views of the addresses `base + table[n]`, for the first `count` entries of the table."""
    return tuple(view_at(base + table[number]).cast(panel.format) for number in range(count))


@unrolled
def _transpose(panel: View, rows: tuple[View, ...], offset: Any) -> None:
    """Pack one piece from each of a granule's columns. It starts `offset` bytes into each of `rows`."""
    pieces = [row.cast(U8).after(offset) for row in rows]
    panel.store_encoded(load_transposed(pieces, panel.format.bytes * panel.format.interleave))


@unrolled
def _copy_granules(panel: View, rows: tuple[View, ...], first: Any, count: int) -> None:
    """Pack `count` granules of columns from `first` on, by interleaving `rows`, which are neighbouring positions."""
    for column in range(0, count * GRANULE, GRANULE):
        cell(panel, 0, first + column).write(load_interleaved([row.after(first + column) for row in rows], GRANULE))


@unrolled
def _fetch(upcoming: Any, amount: Any) -> Any:
    """Prefetch the next `amount` bytes of `upcoming`, and return the rest.

    The number of instructions is fixed, as a loop would slow the shuffles. Callers give `Runs` for a quarter of a
    panel, which one instruction covers, and a `View` for a whole panel, which takes four.
    """
    for line in range(1 if isinstance(upcoming, Runs) else 4):
        upcoming.after(amount * line // 4).prefetch()
    return upcoming.after(amount)


@unrolled
def _store_short(length: int, panel: View, source: View) -> None:
    """Pack a granule of columns from a source that has `length` positions of each column in turn."""
    element = panel.format
    panel.store_encoded(load_deinterleaved(source, element.bytes * element.interleave, length // element.interleave))


@unrolled
def _short_lengths() -> tuple[int, ...]:
    return SHORT_LENGTHS


@native
def run_length(panel: View, runs: int) -> int:
    """How many positions of the summed axis are contiguous in a source with this kind of runs."""
    if runs >= SHORT_RUNS:
        return 2 << (runs - SHORT_RUNS)  # as in SHORT_LENGTHS
    return piece_length(panel) if runs == SUMMED_RUNS else 1


@outlined
def pack(panel: View, base: int, summed: View, columns: View, depth: int, width: int, runs: int, upcoming: Any) -> None:
    """Fill exactly `panel[:depth, :width]`. Element (k, c) comes from the address `base + summed[k] + columns[c]`.

    The source has the panel's format, and `runs` says which of its elements are contiguous. The first
    `upcoming.stride` bytes of `upcoming` are prefetched meanwhile.
    """
    done = 0  # the positions that vector loads have covered
    last = width - GRANULE  # the last granule's first column; it overlaps the granule before, if it has to
    if runs == SUMMED_RUNS and last >= 0:
        done = depth - depth % piece_length(panel)
        pace = upcoming.stride * GRANULE * piece_length(panel) // (depth * width + 1) + 1
        for column in range(0, width, GRANULE):
            first = min(column, last)
            rows = _rows_at(panel, base, columns.after(first), GRANULE)
            for k in range(0, done, piece_length(panel)):
                upcoming = _fetch(upcoming, pace)
                _transpose(cell(panel, k, first), rows, summed[k])
    elif runs == COLUMN_RUNS and last >= 0:
        done = depth - depth % _interleave(panel)
        wide = width - width % (4 * GRANULE)  # the columns that are copied four granules at a time
        pace = upcoming.stride * 4 * GRANULE * _interleave(panel) // (depth * width + 1) + 1
        for k in range(0, done, _interleave(panel)):
            into = cell(panel, k, 0)
            neighbours = _rows_at(panel, base + columns[0], summed.after(k), _interleave(panel))
            for column in range(0, wide, 4 * GRANULE):
                upcoming = _fetch(upcoming, pace)
                _copy_granules(into, neighbours, column, 4)
            for column in range(wide, width, GRANULE):
                _copy_granules(into, neighbours, min(column, last), 1)
    elif runs >= SHORT_RUNS and last >= 0:
        length = run_length(panel, runs)
        done = depth - depth % length
        pace = upcoming.stride * GRANULE * length // (depth * width + 1) + 1
        for k in range(0, done, length):
            source = view_at(base + summed[k] + columns[0]).cast(panel.format)
            for column in range(0, width, GRANULE):
                upcoming = _fetch(upcoming, pace)
                first = min(column, last)
                into = cell(panel, k, first)
                switch(runs - SHORT_RUNS, _short_lengths(), _store_short, into, source.after(first * length))
    for k in range(done, depth):
        for column in range(width):
            cell(panel, k, column).copy_element(view_at(base + summed[k] + columns[column]))


@outlined
def fill_steps(table: View, count: int, step: int) -> None:
    """Fill a table of offsets for `pack`, along an axis whose `count` elements are `step` bytes apart."""
    for number in range(count):
        table[number] = number * step
