"""The left operand of a product with a cache's codes.

A range belongs to a step of the summed axis, so it can move to the left operand. That is then rounded to integers
twice as wide as a code, with one scale for each row.
"""

from typing import Any

from octavo.cpu.gemm.kv_codes import ranges_of, words_of
from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import GRANULE, Tile, View, fma, maximum, native, outlined, unrolled, where, zeros
from octavo.cpu.simd.bytewise import SMALLEST_SCALED, store_rounded
from octavo.cpu.simd.emit import INT32, target
from octavo.cpu.simd.shuffles import reduce_rows
from octavo.cpu.simd.tile import stack
from octavo.formats import F32, U8, QuantisedKV

# A row of the rounded left operand: its scale and what the minima add, in a cache line, and then its integers.
SCALE, ADDED = range(2)
_ROWS_TOGETHER = 4  # are rounded, to share the work of reducing their lanes
_FETCHED_LINES = 2  # in each step of rounding: about what memory delivers meanwhile


@unrolled
def element_of(codes: View) -> QuantisedKV:
    assert isinstance(codes.format, QuantisedKV)
    return codes.format


@unrolled
def left_bytes(element: QuantisedKV) -> int:
    return element.code_bits // 4


@unrolled
def _origin(element: QuantisedKV) -> float:
    """The code that the rounded operand counts from. The middle halves what rounding costs, which bytes need."""
    return element.largest / 2 if left_bytes(element) == 1 else 0.0


@native
def _limit(element: QuantisedKV, depth: int) -> int:
    """Of the rounded operand, so that it fits its type, and its sums fit in 31 bits."""
    return min((1 << 8 * left_bytes(element) - 1) - 1, 0x7FFFFFFF // element.largest // depth - 1)


@native
def _load_ranges(element: QuantisedKV, ranges: View, depth: int, floats: View) -> None:
    """The steps, and what the origin of each range stands for."""
    for k in range(0, depth, GRANULE):
        steps = ranges.after(k).load(GRANULE)
        floats.after(k).store(steps)
        floats.at(1, k).store(fma(steps, _origin(element), ranges.at(1, k).load(GRANULE)))


@unrolled
def _some_rows(left: View, first: Any, rows: Any) -> tuple[View, ...]:
    """The last row stands in for any past the end."""
    return tuple(left.row(where(first + n < rows, first + n, rows - 1)) for n in range(_ROWS_TOGETHER))


@unrolled
def _no_floats() -> Tile:
    return zeros(_ROWS_TOGETHER, target().lanes)


@unrolled
def _survey(largest: Tile, added: Tile, lefts: tuple[View, ...], floats: View, k: Any) -> tuple[Tile, Tile]:
    """Take a granule into each row's largest magnitude, once scaled, and into what the ranges' origins add to it."""
    lanes, highs, sums = target().lanes, largest.vectors(), added.vectors()
    for offset in range(0, GRANULE, lanes):
        steps, origins = (floats.at(row, k + offset).load(lanes) for row in range(2))
        for row, left in enumerate(lefts):
            numbers = left.after(k + offset).load(lanes)
            highs[row], sums[row] = maximum(abs(numbers * steps), highs[row]), fma(numbers, origins, sums[row])
    return stack(highs), stack(sums)


@unrolled
def _round_granule(
    element: QuantisedKV, totals: Tile, rounded: View, lefts: tuple[View, ...], floats: View, factors: View, k: Any
) -> Tile:
    size, steps, sums = left_bytes(element), floats.after(k).load(GRANULE), []
    for row, left in enumerate(lefts):
        shifted = store_rounded(rounded.at(row, k * size), left.after(k).load(GRANULE) * steps, factors[row], size)
        sums.append(shifted.reinterpret(INT32).fold(Tile.__add__))
    return totals + stack(sums)


@unrolled
def _store_headers(element: QuantisedKV, rounded: View, scales: Tile, added: Tile, totals: Tile, spare: View) -> None:
    if _origin(element):  # the low 22 bits hold the sum of the integers
        whole = reduce_rows(totals, Tile.__add__) + (1 << 21) & (1 << 22) - 1
        added = fma((whole - (1 << 21)).to_floats(), scales * -_origin(element), added)
    for field, numbers in (SCALE, scales), (ADDED, added):
        spare.store(numbers)
        for row in range(_ROWS_TOGETHER):
            rounded.row(row).cast(F32)[field] = spare[row]


@unrolled
def _reduce(largest: Tile, added: Tile) -> tuple[Tile, Tile]:
    return maximum(reduce_rows(largest, maximum), SMALLEST_SCALED), reduce_rows(added, Tile.__add__)


@unrolled
def _no_integers() -> Tile:
    return _no_floats().reinterpret(INT32)


@unrolled
def _fetch(ahead: View) -> View:
    """Its stride is the distance between prefetches."""
    for line in range(_FETCHED_LINES):
        ahead.row(line).prefetch()
    return ahead.row(_FETCHED_LINES)


@outlined
def round_left(
    left: View, panel: View, rows: int, depth: int, nan_safe: bool, upcoming: View, spare: View
) -> tuple[View, View, View]:
    """The two operands of the product of fp32 rows and a panel of codes. `depth` is whole granules.

    The start of `upcoming` is prefetched meanwhile, and the rest of it is returned too.
    With `nan_safe` there is one row, and a range that it multiplies by zero may hold anything.
    """
    element, factors = element_of(panel), spare.cast(F32)
    floats, limit = factors.after(GRANULE).with_stride(depth), _limit(element, depth)
    rounded = floats.row(2).cast(U8).with_stride(CACHE_LINE + depth * left_bytes(element))
    _load_ranges(element, ranges_of(panel, depth), depth, floats)
    lines = depth // GRANULE * 2 * _FETCHED_LINES
    ahead = upcoming.with_stride(CACHE_LINE if 2 * lines * CACHE_LINE <= upcoming.stride else CACHE_LINE // 4)
    fetched = min(lines * ahead.stride, upcoming.stride)
    for k in range(depth if nan_safe else 0):
        if left[k] == 0:
            floats[0, k] = floats[1, k] = 0.0
    for first in range(0, rows, _ROWS_TOGETHER):
        lefts, highs, sums, totals = _some_rows(left, first, rows), _no_floats(), _no_floats(), _no_integers()
        for k in range(0, depth, GRANULE):
            highs, sums = _survey(highs, sums, lefts, floats, k)
            ahead = _fetch(ahead)
        largest, added = _reduce(highs, sums)
        factors.store(limit / largest)
        for k in range(0, depth, GRANULE):
            totals = _round_granule(element, totals, rounded.at(first, CACHE_LINE), lefts, floats, factors, k)
            ahead = _fetch(ahead)
        _store_headers(element, rounded.row(first), largest / limit, added, totals, factors)
        ahead = ahead.with_stride(0)
    return (
        rounded,
        _as_codes(element, words_of(element, panel, depth)),
        upcoming.after(fetched).with_stride(upcoming.stride - fetched),
    )


@unrolled
def _as_codes(element: QuantisedKV, words: View) -> View:
    return words.cast(element).with_stride(words.stride * words.format.bytes)
