"""Panels of a quantised KV cache: their layout, and quantising and dequantising them.

A number is `code * scale + minimum`. Each position `k` of the summed axis has one *range*: an f16 scale and an f16
minimum. For keys that position is a channel, over the sheet's tokens; for values it is a token, over its channels.

A panel [depth, width] is `depth` scales, then `depth` minima, and then the codes, one granule of columns after another.
A granule is rows of 32-bit words, with a word for each column. A word holds consecutive positions in two interleaved
*fields*, the first half of them in its even codes and the second half in its odd ones. So one mask and one shift
give a field in lanes twice as wide as a code, as the integer dots take it.
"""

from typing import Any

from octavo.cpu.simd import GRANULE, Tile, View, fma, full, iota, maximum, outlined, unrolled, where
from octavo.cpu.simd.emit import INT32
from octavo.cpu.simd.math import ROUNDER
from octavo.formats import F16, F32, I32, Format, QuantisedKV

RANGE_BYTES = 2 * F16.bytes
LARGEST_F16 = 65504.0
_INFINITY = float("inf")

SCALES, MINIMA = range(2)  # the rows of `ranges_of`
_MINIMUM, _RECIPROCAL_SCALE, _TOP_CODE = range(3)  # the rows of fp32 settings that `encode` keeps in its spare memory


def panel_bytes(element: Format, depth: int, width: int) -> int:
    """The size of a panel [depth, width] of floats, or of codes with their ranges."""
    size = int(depth * width * element.bits) // 8
    if isinstance(element, QuantisedKV):
        size += depth * RANGE_BYTES
    return size


@unrolled
def per_word(element: QuantisedKV) -> int:
    """How many codes a 32-bit word holds."""
    return 32 // element.code_bits


@unrolled
def ranges_of(panel: View, depth: Any) -> View:
    """A panel's ranges, as f16 [SCALES or MINIMA, depth]."""
    return panel.cast(F16).with_stride(depth)


@unrolled
def words_of(element: QuantisedKV, panel: View, depth: Any) -> View:
    """A panel's codes as 32-bit words, with one row of the view for each granule of columns."""
    return panel.after(depth * RANGE_BYTES).cast(I32).with_stride(depth * (GRANULE // per_word(element)))


@unrolled
def _shift(element: QuantisedKV, k: Any) -> Any:
    """The lowest bit of position `k`'s code in its word."""
    per_field = per_word(element) // 2
    lane = k % per_field
    field = k % per_word(element) // per_field
    return (lane * 2 + field) * element.code_bits


@unrolled
def _words_at(element: QuantisedKV, words: View, k: Any, column: Any) -> View:
    """The words that hold position `k` of the granule that starts at `column`."""
    return words.at(column // GRANULE, k // per_word(element) * GRANULE)


@unrolled
def _encode_granule(element: QuantisedKV, source: View, settings: View, k: Any, column: Any) -> Tile:
    """Quantise one word's positions, from `k` on, for a granule of columns."""
    words: Any = 0
    for number in range(per_word(element)):
        minimum = settings[_MINIMUM, k + number]
        reciprocal = settings[_RECIPROCAL_SCALE, k + number]
        top = settings[_TOP_CODE, k + number]
        exact = maximum((source.at(k + number, column).load(GRANULE) - minimum) * reciprocal, 0.0)
        codes = (where(exact < top, exact, top) + ROUNDER).reinterpret(INT32) & element.largest
        words = codes << _shift(element, number) | words
    return words


@outlined
def _find_range(element: QuantisedKV, ranges: View, numbers: View, columns: int, propagate_nan: bool) -> None:
    """Write the first range of `ranges`, so that it covers those of the `columns` numbers that f16 can hold."""
    highest = full(-_INFINITY, GRANULE)
    negated_lowest = full(-_INFINITY, GRANULE)
    count = full(0.0, GRANULE)
    for column in range(0, columns, GRANULE):
        granule = numbers.after(column).load(GRANULE)
        usable = (abs(granule) <= LARGEST_F16) & (iota(GRANULE) < columns - column)
        highest = where(usable, maximum(granule, highest), highest)
        negated_lowest = where(usable, maximum(-granule, negated_lowest), negated_lowest)
        count += where(usable, 1.0, 0.0)
    ranges[MINIMA, 0] = -negated_lowest.max() if count.sum() else 0.0
    # The scale is measured from the minimum as f16 stored it, and is rounded up so that it reaches the highest number.
    exact = max(highest.max() - ranges[MINIMA, 0], 0.0) / element.largest
    ranges[SCALES, 0] = exact * (1 + 2.0**-11) + 2.0**-25
    if propagate_nan and count.sum() < columns:
        ranges[SCALES, 0] = ranges[MINIMA, 0] = _INFINITY - _INFINITY


@outlined
def encode(
    element: QuantisedKV,
    panel: View,
    source: View,
    depth: int,
    columns: int,
    propagate_nan: bool,
    raw: bool,
    spare: View,
) -> None:
    """Quantise floats [depth, columns], whose rows are padded to whole granules, into `panel`.

    A number that f16 cannot hold is left out of its range or, with `propagate_nan`, makes the whole range NaN.
    With `raw` the numbers are codes already, and the ranges are left alone. `spare` is room for `3 * depth` floats.
    """
    ranges = ranges_of(panel, depth)
    settings = spare.cast(F32).with_stride(depth)
    for k in range(depth):
        if not raw:
            _find_range(element, ranges.after(k), source.row(k), columns, propagate_nan)
        scale = 1.0 if raw else ranges[SCALES, k]
        minimum = 0.0 if raw else ranges[MINIMA, k]
        settings[_MINIMUM, k] = minimum
        settings[_RECIPROCAL_SCALE, k] = 1 / scale if scale > 0 else 0.0
        settings[_TOP_CODE, k] = element.largest
        if minimum + scale * element.largest > LARGEST_F16:  # every code must decode to a finite f16
            settings[_TOP_CODE, k] = element.largest - 1
    words = words_of(element, panel, depth)
    for column in range(0, columns, GRANULE):
        for k in range(0, depth, per_word(element)):
            _words_at(element, words, k, column).store(_encode_granule(element, source, settings, k, column))


@unrolled
def _load_codes(element: QuantisedKV, words: View, k: Any, column: Any) -> Tile:
    return (_words_at(element, words, k, column).load(GRANULE) >> _shift(element, k) & element.largest).to_floats()


@outlined
def decode(element: QuantisedKV, out: View, panel: View, depth: int, columns: int, raw: bool) -> None:
    """Dequantise `panel` into floats [depth, columns], in whole granules. With `raw`, give the codes themselves."""
    ranges = ranges_of(panel, depth)
    words = words_of(element, panel, depth)
    for k in range(depth):
        scale = 1.0 if raw else ranges[SCALES, k]
        minimum = 0.0 if raw else ranges[MINIMA, k]
        for column in range(0, columns, GRANULE):
            out.at(k, column).store(fma(_load_codes(element, words, k, column), scale, minimum))
