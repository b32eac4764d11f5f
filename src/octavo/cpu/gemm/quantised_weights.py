"""The tile product's form for quantised panels: integer dots within each group, and fp32 sums across groups.

A few columns of a block of depth are decoded into a *stash* in the L1 cache, and then every row passes over them.
A lone row decodes as it goes. Both sum in the same order, so a row's bits do not depend on the others.

Where groups have integer factors, the left operand has one scale for the whole block, which is summed
in integers and *settled* into the fp32 sums at its end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from octavo.cpu.gemm.activation_stripes import DEPTH_BLOCK, HALVES, LEFT_STRIPE_BYTES, SCALE, SURPLUS, TOTAL, numbers_of
from octavo.cpu.gemm.stripes import PANEL_COLUMNS, QUAD, STRIPE, fields_of, striping
from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import Tile, View, fma, native, outlined, unrolled, zeros
from octavo.cpu.simd.bytewise import ByteDot, repeated_word, widen_bytes
from octavo.cpu.simd.emit import INT32, target
from octavo.cpu.simd.target import Target
from octavo.cpu.simd.tile import stack
from octavo.formats import F16, F32, I32, Quantised

_TILE_ROWS = 3  # whose sums for a group, and totals for a block, both stay in registers
_QUADS = STRIPE // QUAD
_STASHED_ROWS = _QUADS + 2  # of a stripe: its codes and its scales. What settling needs follows the last stripe.
_DOTS_PER_FETCH = 12  # take about as long as memory does to deliver a line
_SIGN_BITS = -0x7F7F7F80  # of four bytes

Loader = Callable[[int], Tile]


@dataclass(frozen=True)
class Pass:
    stored: Quantised
    rows: int  # of a tile
    columns: int
    decodes: bool  # rather than read the stash


def zero_code(stored: Quantised, active: Target) -> int:
    return 128 if stored.signed and active.unsigned_codes else stored.zero


def _zero(stored: Quantised) -> int:
    return zero_code(stored, target())


def byte_dot_for(stored: Quantised, active: Target) -> ByteDot:
    largest = None if stored.signed else (1 << sum(stored.planes)) - 1
    return active.byte_dot(largest, stored.group // QUAD)


@unrolled
def _pass(stored: Quantised, tiled: bool, decodes: bool) -> Pass:
    return Pass(stored, _TILE_ROWS if tiled else 1, target().lanes * target().registers // 8, decodes)


def _block_at(stored: Quantised, panel: View, k: Any) -> View:
    return panel.after(k // stored.block * (striping(stored).block * PANEL_COLUMNS))


@unrolled
def stripe_at(stored: Quantised, panel: View, k: Any) -> View:
    sizes = striping(stored)
    return _block_at(stored, panel, k).after((k % stored.block // STRIPE * sizes.stripe + sizes.header) * PANEL_COLUMNS)


def _load_codes(shape: Pass, stripe: View, column: Any, quad: int) -> Tile:
    stored = shape.stored
    words = stripe.after(striping(stored).factors * PANEL_COLUMNS).cast(I32).with_stride(PANEL_COLUMNS).after(column)
    codes: Any = None
    for row, shift, mask, place in fields_of(stored, quad):
        bits = words.row(row).load(shape.columns)
        if stored.planes != (8,):
            bits = (bits >> shift - place if shift >= place else bits << place - shift) & mask << place
        codes = bits if codes is None else codes | bits
    if stored.table:
        codes = codes.map(lambda vector: target().look_up(stored.table, vector))
    return codes ^ _SIGN_BITS if stored.signed and _zero(stored) else codes


def _load_factors(shape: Pass, stripe: View, column: Any, group: int, of_minimum: bool) -> Tile:
    factors, has_minimum = stripe.with_stride(PANEL_COLUMNS).after(column), shape.stored.has_minimum
    if shape.stored.factor_bits == 4:
        return widen_bytes(factors.row(group), shape.columns, False, 4 * of_minimum, 15)
    return widen_bytes(factors.row(group * (1 + has_minimum) + of_minimum), shape.columns, not has_minimum)


def _load_halves(shape: Pass, block: View, column: Any, row: int) -> Tile:
    return block.cast(F16).with_stride(PANEL_COLUMNS).at(row, column).load(shape.columns)


def _from_panel(shape: Pass, panel: View, k: Any, column: Any) -> tuple[Loader, Loader]:
    """What loads a stripe's codes by quad; and its step and any minimum or, if it has them, its factors by group."""
    stored, stripe = shape.stored, stripe_at(shape.stored, panel, k)

    def factors(group: int) -> Tile:
        return byte_dot_for(stored, target()).spread(_load_factors(shape, stripe, column, group, False))

    halves = partial(_load_halves, shape, _block_at(stored, panel, k), column)
    return partial(_load_codes, shape, stripe, column), cache(factors if stored.factor_bits else halves)


def _stashed(shape: Pass, stash: View, offset: Any) -> tuple[View, View]:
    codes = stash.cast(I32).with_stride(shape.columns).row(offset // STRIPE * _STASHED_ROWS)
    return codes, codes.row(_QUADS).cast(I32 if shape.stored.factor_bits else F32).with_stride(shape.columns)


def _loader(shape: Pass, rows: View) -> Loader:
    return lambda row: rows.row(row).load(shape.columns)


def _added_groups(stored: Quantised) -> range:
    """Where the groups of a block of depth start, if they add anything to their codes."""
    return range(0, DEPTH_BLOCK if stored.has_minimum or _zero(stored) else 0, stored.group)


def _terms(shape: Pass, panel: View, first: Any, column: Any) -> Loader:
    """For settling: what loads the block's step, and then what each group adds."""
    stored, halves = shape.stored, partial(_load_halves, shape, _block_at(shape.stored, panel, first), column)
    step, stripes = halves(0), stripe_at(stored, panel, first).with_stride(striping(stored).stripe * PANEL_COLUMNS)
    added = -halves(1) if stored.has_minimum else step * -_zero(stored)

    def term(number: int) -> Tile:
        stripe, group = divmod(number - 1, STRIPE // stored.group)
        return _load_factors(shape, stripes.row(stripe), column, group, stored.has_minimum).to_floats() * added

    return lambda number: term(number) if number else step


def _stashed_terms(shape: Pass, stash: View) -> View:
    return _stashed(shape, stash, DEPTH_BLOCK)[0].cast(F32).with_stride(shape.columns)


@unrolled
def _stream_bytes(shape: Pass) -> int:
    """Each stream's share of one tile of a stripe."""
    return -(-striping(shape.stored).block * shape.columns * STRIPE // (shape.stored.block * target().read_streams))


@unrolled
def _fetches(shape: Pass) -> int:
    """From each stream, in one tile of a stripe."""
    if shape.decodes:
        return -(-_stream_bytes(shape) // CACHE_LINE)
    return -(-_QUADS * shape.rows * shape.columns // (target().lanes * _DOTS_PER_FETCH * target().read_streams))


class _Fetching:
    """Loads codes with prefetches in between, as a burst of those halves Zen 5's speed. Strides give the pace."""

    def __init__(self, shape: Pass, codes: Loader, streams: tuple[View, ...]) -> None:
        self._count, self._codes, self.streams = _fetches(shape), codes, streams

    def __call__(self, quad: int) -> Tile:
        for _ in range(self._count * quad // _QUADS, self._count * (quad + 1) // _QUADS):
            for stream in self.streams:
                stream.prefetch()
            self.streams = tuple(stream.row(1) for stream in self.streams)
        return self._codes(quad)


@unrolled
def _paced(streams: tuple[View, ...], pace: Any) -> tuple[View, ...]:
    return tuple(stream.with_stride(pace) for stream in streams)


@unrolled
def _stash_stripe(shape: Pass, panel: View, k: Any, column: Any, stash: View, ahead: tuple) -> tuple:
    stored, (codes, scales) = shape.stored, _from_panel(shape, panel, k, column)
    fetching, (words, numbers) = _Fetching(shape, codes, ahead), _stashed(shape, stash, k % DEPTH_BLOCK)
    for row in range(STRIPE // stored.group if stored.factor_bits else 1 + stored.has_minimum):
        numbers.row(row).store(scales(row))
    for quad in range(_QUADS):
        words.row(quad).store(fetching(quad))
    return fetching.streams


@unrolled
def _stash_terms(shape: Pass, panel: View, first: Any, column: Any, stash: View) -> None:
    if shape.stored.factor_bits:
        terms = _terms(shape, panel, first, column)
        for number in range(1 + len(_added_groups(shape.stored))):
            _stashed_terms(shape, stash).row(number).store(terms(number))


@unrolled
def _first_totals(shape: Pass, sums: View) -> Tile:
    if shape.stored.factor_bits:
        return zeros(shape.rows, shape.columns).reinterpret(INT32)
    return sums.load_rows(shape.rows, shape.columns)


@unrolled
def _add_stripe(
    shape: Pass, totals: Tile, left: View, panel: View, k: Any, column: Any, stash: View, ahead: tuple
) -> tuple[Tile, tuple]:
    stored, stashed = shape.stored, (_loader(shape, rows) for rows in _stashed(shape, stash, k % DEPTH_BLOCK))
    codes, scales = _from_panel(shape, panel, k, column) if shape.decodes else stashed
    fetching, quads = _Fetching(shape, codes, ahead), stored.group // QUAD

    def words(row: int, quad: int) -> Tile:
        return repeated_word(left.at(row, quad * QUAD))

    def surplus(row: int) -> Tile:
        return repeated_word(numbers_of(left.row(row)).after(SURPLUS))

    multiply = partial(byte_dot_for(stored, target()).multiply, fetching, words, shape.rows, shape.columns)
    if stored.factor_bits:
        for group in range(STRIPE // stored.group):
            totals += multiply(range(group * quads, (group + 1) * quads), partial(scales, group))
        return totals, fetching.streams
    products, rows = multiply(range(quads), None, surplus if _zero(stored) else None), []
    for row in range(shape.rows):
        numbers = numbers_of(left.row(row))
        total = fma(products.row(row).to_floats() * numbers[SCALE], scales(0), totals.row(row))
        rows.append(fma(scales(1), numbers[TOTAL], total) if stored.has_minimum else total)
    return stack(rows), fetching.streams


@unrolled
def _settled(shape: Pass, totals: Tile, sums: View, left: View, panel: View, *place: Any) -> Tile:
    stored, (first, column, stash), rows = shape.stored, place, range(shape.rows)
    if not stored.factor_bits:
        return totals
    terms = _terms(shape, panel, first, column) if shape.decodes else _loader(shape, _stashed_terms(shape, stash))
    step, floats = terms(0), totals.to_floats()
    settled = [fma(floats.row(r) * numbers_of(left.row(r))[SCALE], step, sums.row(r).load(shape.columns)) for r in rows]
    for number, k in enumerate(_added_groups(stored), 1):
        stripe, term = left.after(k // STRIPE * LEFT_STRIPE_BYTES), terms(number)
        field = TOTAL if stored.group == STRIPE else HALVES + k % STRIPE // stored.group
        settled = [fma(term, numbers_of(stripe.row(row))[field], settled[row]) for row in rows]
    return stack(settled)


@native
def _add_tile(
    shape: Pass, sums: View, left: View, panel: View, first: int, stop: int, column: int, stash: View, ahead: tuple
) -> tuple:
    totals, stripe = _first_totals(shape, sums), left
    for k in range(first, stop, STRIPE):
        totals, ahead = _add_stripe(shape, totals, stripe, panel, k, column, stash, ahead)
        stripe = stripe.after(LEFT_STRIPE_BYTES)
    sums.store(_settled(shape, totals, sums, left, panel, first, column, stash))
    return ahead


@outlined
def multiply_groups(
    stored: Quantised, out: View, left: View, panel: View, first: int, stop: int, rows: int, ahead: tuple
) -> None:
    """`out[:rows] += left[:rows] @ panel[first:stop]`. As many bytes as that reads of the panel are prefetched.

    The next 64 rows of `out` serve as the stash.
    """
    lone, single, tiled = _pass(stored, False, True), _pass(stored, False, False), _pass(stored, True, False)
    stash, size = out.row(rows), _stream_bytes(lone)
    if rows == 1:
        ahead = _paced(ahead, (size + _fetches(lone) - 1) // _fetches(lone))
        for column in range(0, PANEL_COLUMNS, lone.columns):
            ahead = _add_tile(lone, out.after(column), left, panel, first, stop, column, stash, ahead)
        return
    # The dots fetch what memory can deliver while they run, and decoding the rest.
    whole = rows - rows % tiled.rows
    fetches = whole // tiled.rows * _fetches(tiled) + (rows - whole) * _fetches(single)
    pace = min((size + fetches - 1) // fetches, CACHE_LINE)
    decoding_pace = (max(size - pace * fetches, 0) + _fetches(lone) - 1) // _fetches(lone)
    for column in range(0, PANEL_COLUMNS, tiled.columns):
        ahead = _paced(ahead, decoding_pace)
        for k in range(first, stop, STRIPE):
            ahead = _stash_stripe(lone, panel, k, column, stash, ahead)
        _stash_terms(lone, panel, first, column, stash)
        ahead = _paced(ahead, pace)
        for row in range(0, whole, tiled.rows):
            ahead = _add_tile(tiled, out.at(row, column), left.row(row), panel, first, stop, column, stash, ahead)
        for row in range(whole, rows):
            ahead = _add_tile(single, out.at(row, column), left.row(row), panel, first, stop, column, stash, ahead)
