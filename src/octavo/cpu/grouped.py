"""The tile product's form for quantised panels: integer dots within each group, and fp32 sums across groups.

A few columns of a stripe are decoded into registers, and then every row passes over them. So decoding is paid for
once, however many rows there are, and a row's bits do not depend on the others.
"""

from typing import Any

from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import Tile, View, fma, full, outlined, unrolled, where
from octavo.cpu.simd.bytewise import bytes_to_floats, repeated_word, store_rounded
from octavo.cpu.simd.emit import target
from octavo.cpu.stripes import PANEL_COLUMNS, QUAD, STRIPE, fields_of, striping
from octavo.formats import F16, F32, I32, Quantised

# A stripe of the left operand: 32 signed bytes, their fp32 scale, and the sums of the numbers that they stand for,
# in all and in each half.
LEFT_STRIPE_BYTES = STRIPE + 4 * F32.bytes
_ROWS_TOGETHER = 48  # whose sums and left stripes fit in the L1 cache
_SMALLEST_SCALED = 1e-30  # a smaller number's reciprocal could overflow
_SIGN_BITS = -0x7F7F7F80  # of four bytes


@unrolled
def store_left_stripe(destination: View, numbers: Tile) -> None:
    largest = abs(numbers).max()
    rounded = store_rounded(destination, numbers * where(largest > _SMALLEST_SCALED, 127.0 / largest, 0.0))
    scale = largest * (1 / 127) + (numbers * 0.0).sum()  # NaN, if any number is not finite
    halves = [Tile(rounded.parts, 2).row(half).sum() for half in range(2)]
    for place, number in enumerate([1.0, halves[0] + halves[1], *halves]):
        destination.after(STRIPE).cast(F32)[place] = scale * number


@unrolled
def _tile_columns() -> int:
    """A vector of columns takes eight registers for its codes."""
    return target().lanes * max(1, target().registers // 16)


@unrolled
def block_at(stored: Quantised, panel: View, k: Any) -> View:
    return panel.after(k // stored.block * (striping(stored).block * PANEL_COLUMNS))


@unrolled
def stripe_at(stored: Quantised, panel: View, k: Any) -> View:
    sizes = striping(stored)
    return block_at(stored, panel, k).after((k % stored.block // STRIPE * sizes.stripe + sizes.header) * PANEL_COLUMNS)


@unrolled
def _zero(stored: Quantised) -> int:
    return 128 if stored.signed and target().unsigned_codes else stored.zero


def largest_code(stored: Quantised) -> int | None:
    """As the target's dot sees them. None stands for signed bytes."""
    return (1 << sum(stored.planes)) - 1 if not stored.signed else 255 if _zero(stored) else None


@unrolled
def _load_codes(stored: Quantised, stripe: View, column: Any) -> Tile:
    """A row for each quad."""
    words = stripe.after(striping(stored).factors * PANEL_COLUMNS).cast(I32).with_stride(PANEL_COLUMNS).after(column)
    parts = []
    for quad in range(STRIPE // QUAD):
        codes: Any = None
        for row, shift, mask, place in fields_of(stored, quad):
            bits = words.row(row).load(_tile_columns())
            if stored.planes != (8,):
                bits = (bits >> shift - place if shift >= place else bits << place - shift) & mask << place
            codes = bits if codes is None else codes | bits
        if stored.table:
            codes = codes.map(lambda vector: target().look_up(stored.table, vector))
        parts += (codes ^ _SIGN_BITS if stored.signed and _zero(stored) else codes).parts
    return Tile(parts, STRIPE // QUAD)


@unrolled
def _load_scales(stored: Quantised, block: View, stripe: View, column: Any) -> Tile:
    """Two rows for each group: what multiplies its codes, and what is added to them."""
    columns, halves = _tile_columns(), block.cast(F16).with_stride(PANEL_COLUMNS).after(column)
    factors, parts = stripe.with_stride(PANEL_COLUMNS).after(column), []
    for group in range(STRIPE // stored.group):
        step = halves.load(columns)
        minimum = halves.row(1).load(columns) if stored.has_minimum else full(0.0, columns)
        if stored.factor_bits == 4:
            step *= bytes_to_floats(factors.row(group), columns, False, 0, 15)
            minimum *= -bytes_to_floats(factors.row(group), columns, False, 4, 15)
        elif stored.factor_bits and stored.has_minimum:
            step *= bytes_to_floats(factors.row(2 * group), columns, False)
            minimum *= -bytes_to_floats(factors.row(2 * group + 1), columns, False)
        elif stored.factor_bits:
            step *= bytes_to_floats(factors.row(group), columns, True)
        parts += step.parts + (step * -_zero(stored) if _zero(stored) else minimum).parts
    return Tile(parts, 2 * STRIPE // stored.group)


@unrolled
def _add_stripe(stored: Quantised, sums: View, left: View, codes: Tile, scales: Tile) -> None:
    """One row's."""
    groups, numbers, total = STRIPE // stored.group, left.after(STRIPE).cast(F32), sums.load(_tile_columns())
    for group in range(groups):
        quads = range(group * stored.group // QUAD, (group + 1) * stored.group // QUAD)
        lefts = [repeated_word(left.after(quad * QUAD)).parts[0] for quad in quads]
        by_vector = zip(*(codes.row(quad).parts for quad in quads), strict=True)
        products = Tile([target().dot_bytes(own, lefts, largest_code(stored)) for own in by_vector]).to_floats()
        total = fma(products * numbers[0], scales.row(2 * group), total)
        if stored.has_minimum or _zero(stored):
            total = fma(scales.row(2 * group + 1), numbers[groups + group], total)
    sums.store(total)


@unrolled
def _prefetch_share(stored: Quantised, upcoming: View) -> View:
    """As many bytes as one tile of a stripe uses."""
    size = striping(stored).block * _tile_columns() * STRIPE // stored.block
    for offset in range(0, size, CACHE_LINE):
        upcoming.after(offset).prefetch()
    return upcoming.after(size)


@outlined
def multiply_groups(
    stored: Quantised, out: View, left: View, panel: View, first: int, stop: int, rows: int, upcoming: View
) -> None:
    """`out[:rows] += left[:rows] @ panel[first:stop]`. As many bytes as that reads of the panel are prefetched."""
    for first_row in range(0, rows, _ROWS_TOGETHER):
        count, ahead = min(_ROWS_TOGETHER, rows - first_row), upcoming
        for k in range(first, stop, STRIPE):
            block, stripe = block_at(stored, panel, k), stripe_at(stored, panel, k)
            stripes = left.at(first_row, (k - first) // STRIPE * LEFT_STRIPE_BYTES)
            for column in range(0, PANEL_COLUMNS, _tile_columns()):
                ahead = _prefetch_share(stored, ahead)
                codes, scales = _load_codes(stored, stripe, column), _load_scales(stored, block, stripe, column)
                sums = out.at(first_row, column)
                for row in range(count):
                    _add_stripe(stored, sums.row(row), stripes.row(row), codes, scales)
