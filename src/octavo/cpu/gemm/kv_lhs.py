"""The left-hand side of a GEMM with a quantised KV cache: queries or softmax weights, rounded to integers.

Each position `k` of the summed axis has its own scale and minimum, so both can move out of the panel:

    sum(lhs[k] * (code[k] * scale[k] + minimum[k])) = sum(lhs[k] * scale[k] * code[k]) + sum(lhs[k] * minimum[k])

The products `lhs[k] * scale[k]` are rounded to integers twice as wide as a code, with one fp32 scale for each row. The
second sum is one offset for each row. A rounded row is a cache line that holds ROW_SCALE and ROW_OFFSET, and then
its integers.
"""

from typing import Any

from octavo.cpu.gemm.kv_codes import MINIMA, SCALES, ranges_of, words_of
from octavo.cpu.runtime.memory import CACHE_LINE, round_up
from octavo.cpu.simd import GRANULE, Tile, View, fma, maximum, native, outlined, unrolled, where, zeros
from octavo.cpu.simd.bytewise import SMALLEST_SCALED, store_rounded
from octavo.cpu.simd.emit import INT32, target
from octavo.cpu.simd.shuffles import reduce_rows
from octavo.cpu.simd.tile import stack
from octavo.formats import F32, U8, QuantisedKV

ROW_SCALE, ROW_OFFSET = range(2)
_ORIGINS = MINIMA  # in the fp32 copy of the ranges, the value of each origin takes the place of the minimum
_ROWS_TOGETHER = 4  # rows are rounded this many at a time, to share the work of reducing their lanes
_WIDEST_ROUNDED_BYTES = 2  # of an integer, against int8 codes
_FETCHED_LINES = 2  # for each granule that is rounded: about what memory delivers meanwhile


@unrolled
def element_of(codes: View) -> QuantisedKV:
    assert isinstance(codes.format, QuantisedKV)
    return codes.format


@unrolled
def lhs_bytes(element: QuantisedKV) -> int:
    """The size of one rounded integer, which is twice that of a code."""
    return element.code_bits // 4


@unrolled
def _origin(element: QuantisedKV) -> float:
    """The code that the rounded part is measured from. The middle one halves the rounding error, which int8 needs."""
    return element.largest / 2 if lhs_bytes(element) == 1 else 0.0


@native
def _largest_integer(element: QuantisedKV, depth: int) -> int:
    """The largest magnitude to round to, so that an integer fits its type and a whole dot fits in 31 bits."""
    return min((1 << 8 * lhs_bytes(element) - 1) - 1, 0x7FFFFFFF // element.largest // depth - 1)


@native
def _load_ranges(element: QuantisedKV, stored: View, depth: int, ranges: View) -> None:
    """Fill fp32 `ranges` [SCALES or _ORIGINS, depth] from a panel's f16 ones."""
    for k in range(0, depth, GRANULE):
        scales = stored.at(SCALES, k).load(GRANULE)
        ranges.at(SCALES, k).store(scales)
        ranges.at(_ORIGINS, k).store(fma(scales, _origin(element), stored.at(MINIMA, k).load(GRANULE)))


@unrolled
def _rows_from(lhs: View, first: Any, rows: Any) -> tuple[View, ...]:
    """The rows that are rounded together. The last row stands in for any past the end."""
    return tuple(lhs.row(where(first + n < rows, first + n, rows - 1)) for n in range(_ROWS_TOGETHER))


@unrolled
def _zero_floats() -> Tile:
    return zeros(_ROWS_TOGETHER, target().lanes)


@unrolled
def _zero_integers() -> Tile:
    return _zero_floats().reinterpret(INT32)


@unrolled
def _survey_granule(largest: Tile, offsets: Tile, rows: tuple[View, ...], ranges: View, k: Any) -> tuple[Tile, Tile]:
    """Update, lane by lane, each row's largest `abs(lhs * scale)` and its sum of `lhs * origin`."""
    lanes = target().lanes
    row_largest = largest.vectors()
    row_offsets = offsets.vectors()
    for start in range(0, GRANULE, lanes):
        scales = ranges.at(SCALES, k + start).load(lanes)
        origins = ranges.at(_ORIGINS, k + start).load(lanes)
        for number, row in enumerate(rows):
            numbers = row.after(k + start).load(lanes)
            row_largest[number] = maximum(abs(numbers * scales), row_largest[number])
            row_offsets[number] = fma(numbers, origins, row_offsets[number])
    return stack(row_largest), stack(row_offsets)


@unrolled
def _reduce_survey(largest: Tile, offsets: Tile) -> tuple[Tile, Tile]:
    """Reduce each row's lanes to one number."""
    return maximum(reduce_rows(largest, maximum), SMALLEST_SCALED), reduce_rows(offsets, Tile.__add__)


@unrolled
def _round_granule(
    element: QuantisedKV, totals: Tile, rounded: View, rows: tuple[View, ...], ranges: View, factors: View, k: Any
) -> Tile:
    """Store `round(lhs * scale * factors[row])` for a granule of each row, and add those integers to `totals`."""
    size = lhs_bytes(element)
    scales = ranges.at(SCALES, k).load(GRANULE)
    sums = []
    for number, row in enumerate(rows):
        destination = rounded.at(number, k * size)
        shifted = store_rounded(destination, row.after(k).load(GRANULE) * scales, factors[number], size)
        sums.append(shifted.reinterpret(INT32).fold(Tile.__add__))
    return totals + stack(sums)


@unrolled
def _store_headers(element: QuantisedKV, rounded: View, scales: Tile, offsets: Tile, totals: Tile, spare: View) -> None:
    """Write each row's ROW_SCALE and ROW_OFFSET."""
    if _origin(element):
        # The dots use the codes as they are stored, so `origin * sum(integers)` comes off the offset. `totals` are sums
        # of the bits of `integer + ROUNDER`, whose low 22 bits hold the signed sum of the integers.
        biased_sums = reduce_rows(totals, Tile.__add__) + (1 << 21) & (1 << 22) - 1
        offsets = fma((biased_sums - (1 << 21)).to_floats(), scales * -_origin(element), offsets)
    for field, numbers in (ROW_SCALE, scales), (ROW_OFFSET, offsets):
        spare.store(numbers)
        for row in range(_ROWS_TOGETHER):
            rounded.row(row).cast(F32)[field] = spare[row]


@unrolled
def _fetch(ahead: View) -> View:
    """Prefetch a few lines, `ahead.stride` bytes apart, and return the place after them."""
    for line in range(_FETCHED_LINES):
        ahead.row(line).prefetch()
    return ahead.row(_FETCHED_LINES)


@unrolled
def _as_codes(element: QuantisedKV, words: View) -> View:
    return words.cast(element).with_stride(words.stride * words.format.bytes)


@outlined
def round_lhs(
    lhs: View, panel: View, rows: int, depth: int, nan_safe: bool, upcoming: View, spare: View
) -> tuple[View, View, View]:
    """Round fp32 `lhs` [rows, depth] for a GEMM with a quantised `panel`. `depth` is whole granules.

    Returns three of `multiply`'s arguments: the rounded rows, the panel's codes, and the part of `upcoming` that has
    not been prefetched meanwhile. With `nan_safe` there is one row, and a range that it multiplies by zero may hold
    anything, even NaN.

    `spare` is room for a granule of floats, `2 * depth` more, and then `rows` rounded rows, rounded up to four.
    """
    element = element_of(panel)
    factors = spare.cast(F32)
    ranges = factors.after(GRANULE).with_stride(depth)
    limit = _largest_integer(element, depth)
    rounded = ranges.row(2).cast(U8).with_stride(CACHE_LINE + depth * lhs_bytes(element))
    _load_ranges(element, ranges_of(panel, depth), depth, ranges)

    # The first rows' two passes prefetch. If that would take over half of `upcoming`, they go at a quarter of the pace.
    lines = depth // GRANULE * 2 * _FETCHED_LINES
    ahead = upcoming.with_stride(CACHE_LINE if 2 * lines * CACHE_LINE <= upcoming.stride else CACHE_LINE // 4)
    fetched = min(lines * ahead.stride, upcoming.stride)

    if nan_safe:
        for k in range(depth):
            if lhs[k] == 0:
                ranges[SCALES, k] = ranges[_ORIGINS, k] = 0.0
    for first in range(0, rows, _ROWS_TOGETHER):
        lhs_rows = _rows_from(lhs, first, rows)
        lane_largest = _zero_floats()
        lane_offsets = _zero_floats()
        for k in range(0, depth, GRANULE):
            lane_largest, lane_offsets = _survey_granule(lane_largest, lane_offsets, lhs_rows, ranges, k)
            ahead = _fetch(ahead)
        largest, offsets = _reduce_survey(lane_largest, lane_offsets)
        factors.store(limit / largest)
        totals = _zero_integers()
        for k in range(0, depth, GRANULE):
            totals = _round_granule(element, totals, rounded.at(first, CACHE_LINE), lhs_rows, ranges, factors, k)
            ahead = _fetch(ahead)
        _store_headers(element, rounded.row(first), largest / limit, offsets, totals, factors)
        ahead = ahead.with_stride(0)

    codes = _as_codes(element, words_of(element, panel, depth))
    return rounded, codes, upcoming.after(fetched).with_stride(upcoming.stride - fetched)


def round_lhs_bytes(rows: int, depth: int) -> int:
    """The most `spare` memory that `round_lhs` uses: its factors, two rows of ranges, and the rounded rows."""
    row_bytes = CACHE_LINE + depth * _WIDEST_ROUNDED_BYTES
    return (GRANULE + 2 * depth) * F32.bytes + round_up(rows, _ROWS_TOGETHER) * row_bytes
