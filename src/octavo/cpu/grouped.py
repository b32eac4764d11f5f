"""The tile product's form for quantised panels: integer dots within each group, and fp32 sums across groups.

A few columns of a stripe are decoded, and then every row passes over them: in the L1 cache or, if the rows are too
few for a tile, in registers. Both sum in the same order, so a row's bits do not depend on the others.

Where groups have integer factors, the left operand has one scale for a whole block of depth, which is summed
in integers and *settled* into the fp32 sums at its end.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import GRANULE, Tile, View, fma, maximum, native, outlined, unrolled, where, zeros
from octavo.cpu.simd.bytewise import SMALLEST_SCALED, ByteDot, repeated_word, store_rounded, widen_bytes
from octavo.cpu.simd.emit import INT32, target
from octavo.cpu.simd.math import ROUNDER
from octavo.cpu.simd.target import Target
from octavo.cpu.simd.tile import shuffle, stack
from octavo.cpu.stripes import PANEL_COLUMNS, QUAD, STRIPE, fields_of, striping
from octavo.formats import F16, F32, I32, Format, Quantised

# A stripe of the left operand: 32 signed bytes, their fp32 scale, and the sums of the numbers that they stand for,
# in all and in each half. With a scale of its own, the last is instead the integer that takes away what the codes'
# zero adds, so that a weight of zero gives exactly zero.
_SURPLUS = 3
_ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))
LEFT_STRIPE_BYTES = STRIPE + 4 * F32.bytes
DEPTH_BLOCK = 128  # a block of a panel stays in the L1 cache while every row passes over it
_BLOCK_STRIPES = DEPTH_BLOCK // STRIPE
LEFT_ROW_BYTES = _BLOCK_STRIPES * LEFT_STRIPE_BYTES
_ROWS_TOGETHER = 48  # whose sums and left stripes fit in the L1 cache
_SIGN_BITS = -0x7F7F7F80  # of four bytes
_PAIR_SHARE = 127 / 127.9999  # two numbers that add up to under 128 are rounded to at most 128


def _neighbours(vector: Any) -> Any:
    return shuffle(vector, vector, [lane ^ 1 for lane in range(vector.type.count)])


@unrolled
def store_left_stripes(destination: View, source: View, stripes: int, whole_bytes: Any, zero: Any) -> None:
    """They share one scale. The rest is of the codes that they will meet: `whole_bytes` is 1 or 0."""
    numbers = source.with_stride(STRIPE).load_rows(stripes, STRIPE)
    sizes = abs(numbers)
    if target().byte_dot(None, STRIPE // QUAD).bounds_pairs:
        sizes = maximum(abs(numbers + numbers.map(_neighbours)) * _PAIR_SHARE * whole_bytes, sizes)
    largest = sizes.max()
    scale = largest * (1 / 127) + (numbers * 0.0).sum()  # NaN, if any number is not finite
    for stripe in range(stripes):
        own = destination.after(stripe * LEFT_STRIPE_BYTES)
        rounded = store_rounded(own, numbers.row(stripe), where(largest > SMALLEST_SCALED, 127.0 / largest, 0.0))
        halves = [Tile((rounded - ROUNDER).parts, 2).row(half).sum() for half in range(2)]
        total, after = halves[0] + halves[1], own.after(STRIPE)
        for place, number in enumerate([1.0, total, *(halves if stripes > 1 else ())]):
            after.cast(F32)[place] = scale * number
        if stripes == 1:
            after.cast(I32)[_SURPLUS] = fma(total, zero * -1, ROUNDER).reinterpret(INT32) - _ROUNDER_BITS


@dataclass(frozen=True)
class Pass:
    stored: Quantised
    rows: int  # of a tile
    columns: int
    fewest_rows: int  # that a call of this kind has in all

    @property
    def lone(self) -> bool:
        """There is only one row, so its bytes stay in registers."""
        return self.fewest_rows == 1


@unrolled
def block_at(stored: Quantised, panel: View, k: Any) -> View:
    return panel.after(k // stored.block * (striping(stored).block * PANEL_COLUMNS))


@unrolled
def stripe_at(stored: Quantised, panel: View, k: Any) -> View:
    header = striping(stored).header * PANEL_COLUMNS
    return block_at(stored, panel, k).after(header + k % stored.block // STRIPE * _stripe_bytes(stored))


def zero_code(stored: Quantised, active: Target) -> int:
    return 128 if stored.signed and active.unsigned_codes else stored.zero


def _zero(stored: Quantised) -> int:
    return zero_code(stored, target())


def byte_dot_for(stored: Quantised, active: Target) -> ByteDot:
    largest = None if stored.signed else (1 << sum(stored.planes)) - 1
    return active.byte_dot(largest, stored.group // QUAD)


@unrolled
def _tiled(stored: Quantised) -> Pass:
    rows = byte_dot_for(stored, target()).rows
    return Pass(stored, rows, target().lanes * target().registers // 8, rows)


@unrolled
def _single(stored: Quantised) -> Pass:
    """A vector of columns takes eight registers for its codes."""
    return Pass(stored, 1, target().lanes * target().registers // 16, 2)


@unrolled
def _lone(stored: Quantised) -> Pass:
    return replace(_single(stored), fewest_rows=1)


@unrolled
def _one_row(shape: Pass) -> Pass:
    return replace(shape, rows=1)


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


def _load_factors(stored: Quantised, stripe: View, group: int, column: Any, columns: int, of_minimum: bool) -> Tile:
    factors = stripe.with_stride(PANEL_COLUMNS).after(column)
    if stored.factor_bits == 4:
        return widen_bytes(factors.row(group), columns, False, 4 * of_minimum, 15)
    return widen_bytes(factors.row(group * (1 + stored.has_minimum) + of_minimum), columns, not stored.has_minimum)


def _load_halves(stored: Quantised, block: View, column: Any, columns: int) -> tuple[Tile, Tile]:
    """What multiplies a block's codes, and what is added to them."""
    halves = block.cast(F16).with_stride(PANEL_COLUMNS).after(column)
    step = halves.load(columns)
    return step, halves.row(1).load(columns) if stored.has_minimum else step * -_zero(stored)


def _load_scales(stored: Quantised, block: View, stripe: View, column: Any, columns: int) -> Tile:
    """The steps and any minima or, if there are factors, a row of them for each group."""
    if stored.factor_bits:
        dot, groups = byte_dot_for(stored, target()), range(STRIPE // stored.group)
        rows = [dot.spread(_load_factors(stored, stripe, group, column, columns, False)) for group in groups]
    else:
        rows = list(_load_halves(stored, block, column, columns)[: 1 + stored.has_minimum])
    return stack(rows)


@unrolled
def _sums_format(stored: Quantised) -> Format:
    return I32 if stored.factor_bits else F32


def _add_tile(
    shape: Pass, sums: View, left: View, held: Tile | None, codes: Callable[[int], Tile], scales: Callable[[int], Tile]
) -> None:
    stored, dot, quads = shape.stored, byte_dot_for(shape.stored, target()), shape.stored.group // QUAD

    def words(row: int, quad: int) -> Tile:
        return held.row(quad) if held else repeated_word(left.at(row, quad * QUAD))

    def surplus(row: int) -> Tile:
        return repeated_word(left.at(row, STRIPE + _SURPLUS * I32.bytes))

    start = surplus if _zero(stored) and not stored.factor_bits else None
    for group in range(STRIPE // stored.group):
        own, factors = range(group * quads, (group + 1) * quads), partial(scales, group) if stored.factor_bits else None
        products = dot.multiply(codes, words, shape.rows, shape.columns, own, factors, start)
        for row in range(shape.rows):
            numbers, total = left.at(row, STRIPE).cast(F32), sums.row(row).load(shape.columns)
            if factors:
                total += products.row(row)
            else:
                total = fma(products.row(row).to_floats() * numbers[0], scales(0), total)
                if stored.has_minimum:
                    total = fma(scales(1), numbers[1], total)
            sums.row(row).store(total)


@unrolled
def _decode(shape: Pass, block: View, stripe: View, column: Any, spare: View) -> tuple:
    """The codes and the scales: as tiles for a single row, and otherwise as views of `spare`."""
    codes = _load_codes(shape.stored, stripe, column, shape.columns)
    scales = _load_scales(shape.stored, block, stripe, column, shape.columns)
    if shape.rows == 1:
        return codes, scales
    words = spare.cast(I32).with_stride(shape.columns)
    numbers = words.row(codes.rows).cast(_sums_format(shape.stored)).with_stride(shape.columns)
    words.store(codes)
    numbers.store(scales)
    return words, numbers


@unrolled
def _tile_bytes(shape: Pass) -> int:
    """Of each stream, for one tile of a stripe."""
    return -(-striping(shape.stored).block * shape.columns * STRIPE // (shape.stored.block * target().read_streams))


@unrolled
def _fetches(shape: Pass) -> int:
    """From each stream, in one tile. They are enough for every line, however few the rows."""
    return -(-_tile_bytes(shape) * shape.rows // (CACHE_LINE * shape.fewest_rows))


@unrolled
def _add_decoded(shape: Pass, sums: View, left: View, held: Any, decoded: tuple, ahead: tuple) -> tuple:
    """Prefetches go between the dots, as Zen 5 drops most of a long burst. Returns where they have got to."""
    quads, count = STRIPE // QUAD, _fetches(shape)

    def row_of(part: Tile | View, row: int) -> Tile:
        return part.row(row) if isinstance(part, Tile) else part.row(row).load(shape.columns)

    def codes(quad: int) -> Tile:
        nonlocal ahead
        for _ in range(count * quad // quads, count * (quad + 1) // quads):
            for stream in ahead:
                stream.prefetch()
            ahead = tuple(stream.row(1) for stream in ahead)
        return row_of(decoded[0], quad)

    _add_tile(shape, sums, left, held if shape.lone else None, codes, partial(row_of, decoded[1]))
    return ahead


@unrolled
def _paced(streams: tuple[View, ...], offset: Any, pace: Any) -> tuple[View, ...]:
    return tuple(stream.after(offset).with_stride(pace) for stream in streams)


@native
def _add_rows(
    shape: Pass, out: View, left: View, panel: View, first: int, stop: int, rows: int, upcoming: tuple, spare: View
) -> None:
    whole = 1 if shape.lone else rows - rows % shape.rows
    fetches = whole // shape.rows * _fetches(shape) + (0 if shape.lone else rows - whole) * _fetches(_one_row(shape))
    pace = (_tile_bytes(shape) + fetches - 1) // fetches
    for k in range(first, stop, STRIPE):
        block, stripe = block_at(shape.stored, panel, k), stripe_at(shape.stored, panel, k)
        stripes = left.after((k - first) // STRIPE * LEFT_STRIPE_BYTES).with_stride(LEFT_ROW_BYTES)
        held = _hold_left(shape, stripes)
        for column in range(0, PANEL_COLUMNS, shape.columns):
            ahead, upcoming = _paced(upcoming, 0, pace), _paced(upcoming, _tile_bytes(shape), 0)
            sums, decoded = out.after(column).with_stride(PANEL_COLUMNS), _decode(shape, block, stripe, column, spare)
            for row in range(0, whole, shape.rows):
                ahead = _add_decoded(shape, sums.row(row), stripes.row(row), held, decoded, ahead)
            for row in range(whole, rows if shape.rows > 1 else 0):
                ahead = _add_decoded(_one_row(shape), sums.row(row), stripes.row(row), held, decoded, ahead)


def _added_groups(stored: Quantised) -> range:
    """Where the groups of a block of depth start, if they add anything to their codes."""
    return range(0, DEPTH_BLOCK if stored.has_minimum or _zero(stored) else 0, stored.group)


@unrolled
def _store_terms(stored: Quantised, terms: View, panel: View, first: Any, column: Any) -> None:
    """A row with the block's step, and one with what each group adds."""
    step, added = _load_halves(stored, block_at(stored, panel, first), column, GRANULE)
    terms.after(column).store(step)
    for number, k in enumerate(_added_groups(stored)):
        stripe = stripe_at(stored, panel, first).after(k // STRIPE * _stripe_bytes(stored))
        group = k % STRIPE // stored.group
        factors = _load_factors(stored, stripe, group, column, GRANULE, stored.has_minimum).to_floats()
        terms.at(1 + number, column).store(factors * (-added if stored.has_minimum else added))


def _stripe_bytes(stored: Quantised) -> int:
    return striping(stored).stripe * PANEL_COLUMNS


@unrolled
def _settle_row(stored: Quantised, sums: View, integers: View, left: View, terms: View) -> None:
    groups, numbers = STRIPE // stored.group, left.after(STRIPE).cast(F32).with_stride(LEFT_STRIPE_BYTES // F32.bytes)
    products = integers.load(PANEL_COLUMNS)
    total = fma(products.to_floats() * numbers[0], terms.load(PANEL_COLUMNS), sums.load(PANEL_COLUMNS))
    integers.store(products & 0)
    for group in range(len(_added_groups(stored))):
        total = fma(terms.row(1 + group).load(PANEL_COLUMNS), numbers[group // groups, groups + group % groups], total)
    sums.store(total)


@native
def _settle(stored: Quantised, out: View, integers: View, left: View, panel: View, first: int, rows: int) -> None:
    terms = integers.row(_ROWS_TOGETHER).cast(F32).with_stride(PANEL_COLUMNS)
    for column in range(0, PANEL_COLUMNS, GRANULE):
        _store_terms(stored, terms, panel, first, column)
    for row in range(rows):
        _settle_row(stored, out.row(row), integers.row(row), left.row(row), terms)


@unrolled
def _add_block(shape: Pass, out: View, left: View, panel: View, first: Any, stop: Any, rows: Any, *rest: Any) -> None:
    upcoming, spare = rest
    if shape.stored.factor_bits:
        integers = spare.cast(I32).with_stride(PANEL_COLUMNS)
        _add_rows(shape, integers, left, panel, first, stop, rows, upcoming, spare.row(_ROWS_TOGETHER))
        _settle(shape.stored, out, integers, left, panel, first, rows)
    else:
        _add_rows(shape, out, left, panel, first, stop, rows, upcoming, spare)


@native
def clear_sums(out: View, rows: int) -> None:
    """Before a panel's first block. As many rows again may be the integer sums, which settling leaves clear."""
    for row in range(rows + min(rows, _ROWS_TOGETHER)):
        out.row(row).store(zeros(1, PANEL_COLUMNS))


@outlined
def multiply_groups(
    stored: Quantised, out: View, left: View, panel: View, first: int, stop: int, rows: int, upcoming: tuple
) -> None:
    """`out[:rows] += left[:rows] @ panel[first:stop]`. As many bytes as that reads of the panel are prefetched.

    The next 64 rows of `out` serve as scratch.
    """
    tiled, single, spare = _tiled(stored), _single(stored), out.row(rows)
    if rows == 1:
        _add_block(_lone(stored), out, left, panel, first, stop, 1, upcoming, spare)
    elif rows < tiled.rows:
        _add_block(single, out, left, panel, first, stop, rows, upcoming, spare)
    else:
        for row in range(0, rows, _ROWS_TOGETHER):
            count = min(_ROWS_TOGETHER, rows - row)
            _add_block(tiled, out.row(row), left.row(row), panel, first, stop, count, upcoming, spare)
