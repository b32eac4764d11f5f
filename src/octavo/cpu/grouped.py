"""The tile product's form for quantised panels: integer dots within each group, and fp32 sums across groups.

A few columns of a stripe are decoded, and then every row passes over them. Whole tiles of rows read them from the
L1 cache, and the rest from registers. Both sum in the same order, so a row's bits do not depend on the others.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import Tile, View, fma, full, native, outlined, unrolled, where
from octavo.cpu.simd.bytewise import ByteDot, bytes_to_floats, repeated_word, store_rounded
from octavo.cpu.simd.emit import target
from octavo.cpu.simd.target import Target
from octavo.cpu.stripes import PANEL_COLUMNS, QUAD, STRIPE, fields_of, striping
from octavo.formats import F16, F32, I32, Quantised

# A stripe of the left operand: 32 signed bytes, their fp32 scale, and the sums of the numbers that they stand for,
# in all and in each half.
LEFT_STRIPE_BYTES = STRIPE + 4 * F32.bytes
LEFT_ROW_BYTES = 4 * LEFT_STRIPE_BYTES  # of one block of depth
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


@dataclass(frozen=True)
class Pass:
    stored: Quantised
    rows: int  # of a tile
    columns: int
    lone: bool = False  # there is only one row, so its bytes stay in registers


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


def byte_dot_for(stored: Quantised, active: Target) -> ByteDot:
    largest = None if stored.signed else (1 << sum(stored.planes)) - 1
    return active.byte_dot(largest, stored.group // QUAD)


@unrolled
def _tiled(stored: Quantised) -> Pass:
    return Pass(stored, byte_dot_for(stored, target()).rows, target().lanes * target().registers // 8)


@unrolled
def _single(stored: Quantised) -> Pass:
    """A vector of columns takes eight registers for its codes."""
    return Pass(stored, 1, target().lanes * target().registers // 16)


@unrolled
def _lone(stored: Quantised) -> Pass:
    return replace(_single(stored), lone=True)


@unrolled
def _hold_left(shape: Pass, left: View) -> Any:
    quads = range(STRIPE // QUAD)
    return Tile([repeated_word(left.after(quad * QUAD)).parts[0] for quad in quads], len(quads)) if shape.lone else 0


@unrolled
def _load_codes(stored: Quantised, stripe: View, column: Any, columns: int) -> Tile:
    """A row for each quad."""
    words = stripe.after(striping(stored).factors * PANEL_COLUMNS).cast(I32).with_stride(PANEL_COLUMNS).after(column)
    parts = []
    for quad in range(STRIPE // QUAD):
        codes: Any = None
        for row, shift, mask, place in fields_of(stored, quad):
            bits = words.row(row).load(columns)
            if stored.planes != (8,):
                bits = (bits >> shift - place if shift >= place else bits << place - shift) & mask << place
            codes = bits if codes is None else codes | bits
        if stored.table:
            codes = codes.map(lambda vector: target().look_up(stored.table, vector))
        parts += (codes ^ _SIGN_BITS if stored.signed and _zero(stored) else codes).parts
    return Tile(parts, STRIPE // QUAD)


@unrolled
def _load_scales(stored: Quantised, block: View, stripe: View, column: Any, columns: int) -> Tile:
    """Two rows for each group: what multiplies its codes, and what is added to them."""
    halves = block.cast(F16).with_stride(PANEL_COLUMNS).after(column)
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


def _add_tile(
    shape: Pass, sums: View, left: View, held: Tile | None, codes: Callable[[int], Tile], scales: Callable[[int], Tile]
) -> None:
    stored = shape.stored
    groups, quads = STRIPE // stored.group, stored.group // QUAD

    def words(row: int, quad: int) -> Tile:
        return held.row(quad) if held else repeated_word(left.at(row, quad * QUAD))

    for group in range(groups):
        dot, own = byte_dot_for(stored, target()), range(group * quads, (group + 1) * quads)
        products = dot.multiply(codes, words, shape.rows, own).to_floats()
        for row in range(shape.rows):
            numbers = left.at(row, STRIPE).cast(F32)
            total = fma(products.row(row) * numbers[0], scales(2 * group), sums.row(row).load(shape.columns))
            if stored.has_minimum or _zero(stored):
                total = fma(scales(2 * group + 1), numbers[groups + group], total)
            sums.row(row).store(total)


@unrolled
def _decode(shape: Pass, block: View, stripe: View, column: Any, spare: View) -> tuple:
    """The codes and the scales: as tiles for a single row, and otherwise as views of `spare`."""
    codes = _load_codes(shape.stored, stripe, column, shape.columns)
    scales = _load_scales(shape.stored, block, stripe, column, shape.columns)
    if shape.rows == 1:
        return codes, scales
    words = spare.cast(I32).with_stride(shape.columns)
    floats = words.row(codes.rows).cast(F32).with_stride(shape.columns)
    words.store(codes)
    floats.store(scales)
    return words, floats


@unrolled
def _add_decoded(shape: Pass, sums: View, left: View, held: Any, decoded: tuple) -> None:
    def rows_of(part: Tile | View) -> Callable[[int], Tile]:
        return part.row if isinstance(part, Tile) else lambda row: part.row(row).load(shape.columns)

    _add_tile(
        shape,
        sums,
        left.with_stride(LEFT_ROW_BYTES),
        held if shape.lone else None,
        rows_of(decoded[0]),
        rows_of(decoded[1]),
    )


@unrolled
def _prefetch_share(shape: Pass, streams: tuple[View, ...]) -> tuple[View, ...]:
    """As many bytes as one tile of a stripe uses, shared between the streams."""
    size = -(-striping(shape.stored).block * shape.columns * STRIPE // (shape.stored.block * len(streams)))
    for offset in range(0, size, CACHE_LINE):
        for stream in streams:
            stream.after(offset).prefetch()
    return tuple(stream.after(size) for stream in streams)


@native
def _add_rows(
    shape: Pass, out: View, left: View, panel: View, first: int, stop: int, rows: int, upcoming: tuple, spare: View
) -> None:
    for k in range(first, stop, STRIPE):
        block, stripe = block_at(shape.stored, panel, k), stripe_at(shape.stored, panel, k)
        stripes = left.after((k - first) // STRIPE * LEFT_STRIPE_BYTES).with_stride(LEFT_ROW_BYTES)
        held = _hold_left(shape, stripes)
        for column in range(0, PANEL_COLUMNS, shape.columns):
            upcoming, decoded = _prefetch_share(shape, upcoming), _decode(shape, block, stripe, column, spare)
            sums = out.after(column).with_stride(PANEL_COLUMNS)
            for row in range(0, 1 if shape.lone else rows, shape.rows):
                _add_decoded(shape, sums.row(row), stripes.row(row), held, decoded)


@outlined
def multiply_groups(
    stored: Quantised, out: View, left: View, panel: View, first: int, stop: int, rows: int, upcoming: tuple
) -> None:
    """`out[:rows] += left[:rows] @ panel[first:stop]`. As many bytes as that reads of the panel are prefetched.

    The next few rows of `out` serve as scratch.
    """
    tiled, single, spare = _tiled(stored), _single(stored), out.row(rows)
    whole = rows - rows % tiled.rows
    for row in range(0, whole, _ROWS_TOGETHER):
        count = min(_ROWS_TOGETHER, whole - row)
        _add_rows(tiled, out.row(row), left.row(row), panel, first, stop, count, upcoming, spare)
    if whole + 1 == rows:
        _add_rows(_lone(stored), out.row(whole), left.row(whole), panel, first, stop, 1, upcoming, spare)
    elif whole < rows:
        _add_rows(single, out.row(whole), left.row(whole), panel, first, stop, rows - whole, upcoming, spare)
