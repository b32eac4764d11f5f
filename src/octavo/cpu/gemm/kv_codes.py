"""Panels of a cache's codes: their layout, and turning numbers into them and back.

Each step of the summed axis has a *range*: an f16 step, and an f16 minimum. For keys that is a channel of the sheet's
tokens, and for values a token. A panel is the steps, the minima, and then its granules of columns. A granule is rows
of 32-bit words, one for each column. A word has two *fields*, which a mask and a shift part, and a field holds
neighbours along the summed axis in lanes twice as wide as a code.
"""

from typing import Any

from octavo.cpu.simd import GRANULE, Tile, View, fma, full, iota, maximum, outlined, unrolled, where
from octavo.cpu.simd.emit import INT32
from octavo.cpu.simd.math import ROUNDER
from octavo.formats import F16, F32, I32, Format, QuantisedKV

RANGE_BYTES = 2 * F16.bytes
LARGEST_F16 = 65504.0
_INFINITY = float("inf")


def panel_bytes(element: Format, depth: int, width: int) -> int:
    return int(depth * width * element.bits) // 8 + depth * RANGE_BYTES * isinstance(element, QuantisedKV)


@unrolled
def per_word(element: QuantisedKV) -> int:
    return 32 // element.code_bits


@unrolled
def ranges_of(panel: View, depth: Any) -> View:
    """Two rows: the steps, and the minima."""
    return panel.cast(F16).with_stride(depth)


@unrolled
def words_of(element: QuantisedKV, panel: View, depth: Any) -> View:
    """A row for each granule of columns."""
    return panel.after(depth * RANGE_BYTES).cast(I32).with_stride(depth * (GRANULE // per_word(element)))


@unrolled
def _shift(element: QuantisedKV, k: Any) -> Any:
    in_field = per_word(element) // 2
    return (k % in_field * 2 + k % per_word(element) // in_field) * element.code_bits


@unrolled
def _word_at(element: QuantisedKV, words: View, k: Any, column: Any) -> View:
    return words.at(column // GRANULE, k // per_word(element) * GRANULE)


@unrolled
def _encode_granule(element: QuantisedKV, source: View, settings: View, k: Any, column: Any) -> Tile:
    """`settings` has three rows: each range's minimum, the reciprocal of its step, and its highest code."""
    words: Any = 0
    for number in range(per_word(element)):
        minimum, reciprocal, top = (settings[row, k + number] for row in range(3))
        exact = maximum((source.at(k + number, column).load(GRANULE) - minimum) * reciprocal, 0.0)
        codes = (where(exact < top, exact, top) + ROUNDER).reinterpret(INT32) & element.largest
        words = codes << _shift(element, number) | words
    return words


@outlined
def _find_range(element: QuantisedKV, ranges: View, numbers: View, columns: int, spoils: bool) -> None:
    highest, negated, count = full(-_INFINITY, GRANULE), full(-_INFINITY, GRANULE), full(0.0, GRANULE)
    for column in range(0, columns, GRANULE):
        own = numbers.after(column).load(GRANULE)
        usable = (abs(own) <= LARGEST_F16) & (iota(GRANULE) < columns - column)
        highest, negated = where(usable, maximum(own, highest), highest), where(usable, maximum(-own, negated), negated)
        count += where(usable, 1.0, 0.0)
    ranges[1, 0] = -negated.max() if count.sum() else 0.0
    exact = max(highest.max() - ranges[1, 0], 0.0) / element.largest
    ranges[0, 0] = exact * (1 + 2.0**-11) + 2.0**-25  # which rounds up, to reach the highest
    if spoils and count.sum() < columns:
        ranges[0, 0] = ranges[1, 0] = _INFINITY - _INFINITY


@outlined
def encode(
    element: QuantisedKV, panel: View, source: View, depth: int, columns: int, spoils: bool, raw: bool, spare: View
) -> None:
    """Fill a panel from floats [depth, columns], whose rows are padded to whole granules.

    Numbers that f16 cannot hold are left out of their range or, with `spoils`, make it NaN.
    With `raw` they are codes already, and the ranges are left alone.
    """
    ranges, settings = ranges_of(panel, depth), spare.cast(F32).with_stride(depth)
    for k in range(depth):
        if not raw:
            _find_range(element, ranges.after(k), source.row(k), columns, spoils)
        step, minimum = 1.0 if raw else ranges[0, k], 0.0 if raw else ranges[1, k]
        settings[0, k], settings[1, k], settings[2, k] = minimum, 1 / step if step > 0 else 0.0, element.largest
        if minimum + step * element.largest > LARGEST_F16:  # so that every code decodes to a finite f16
            settings[2, k] = element.largest - 1
    words = words_of(element, panel, depth)
    for column in range(0, columns, GRANULE):
        for k in range(0, depth, per_word(element)):
            _word_at(element, words, k, column).store(_encode_granule(element, source, settings, k, column))


@unrolled
def _load_codes(element: QuantisedKV, words: View, k: Any, column: Any) -> Tile:
    return (_word_at(element, words, k, column).load(GRANULE) >> _shift(element, k) & element.largest).to_floats()


@outlined
def decode(element: QuantisedKV, out: View, panel: View, depth: int, columns: int, raw: bool) -> None:
    """The reverse of `encode`."""
    ranges, words = ranges_of(panel, depth), words_of(element, panel, depth)
    for k in range(depth):
        step, minimum = 1.0 if raw else ranges[0, k], 0.0 if raw else ranges[1, k]
        for column in range(0, columns, GRANULE):
            out.at(k, column).store(fma(_load_codes(element, words, k, column), step, minimum))
