"""Loading quantised weights for the integer dots, either from their panel or from a *stash*.

The stash is a few columns of one depth block, decoded once into the L1 cache so that many rows can use them. It is rows
of 32-bit words with one word for each column. Each stripe has eight rows of codes and two rows of scales, and the
block's terms follow the last stripe. Everything here runs while code is generated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from octavo.cpu.gemm.activation_stripes import DEPTH_BLOCK
from octavo.cpu.gemm.stripes import PANEL_COLUMNS, QUAD, STRIPE, fields_of, striping
from octavo.cpu.simd import Tile, View, unrolled
from octavo.cpu.simd.bytewise import ByteDot, widen_bytes
from octavo.cpu.simd.emit import target
from octavo.cpu.simd.target import Target
from octavo.formats import F16, F32, I32, Quantised

QUADS = STRIPE // QUAD  # in a stripe
SCALE_ROW, OFFSET_ROW = range(2)  # of a block's f16 header

_MOST_GROUPS = 2  # in a stripe
_STASHED_STRIPE_ROWS = QUADS + _MOST_GROUPS
_STASH_ROWS = DEPTH_BLOCK // STRIPE * (_STASHED_STRIPE_ROWS + _MOST_GROUPS) + 1  # the stripes, and the block's terms
STASH_BYTES = _STASH_ROWS * PANEL_COLUMNS * I32.bytes

_SIGN_BITS = -0x7F7F7F80  # 0x80808080 as an int32

Loader = Callable[[int], Tile]  # emits the load of the item with this number, for each of a tile's columns


@dataclass(frozen=True)
class Tiling:
    """One compiled variant of the microkernel."""

    stored: Quantised
    rows: int
    columns: int
    decodes: bool  # whether it reads the panel itself, and not the stash


class StripeLoaders(NamedTuple):
    codes: Loader  # by quad, as bytes that the dot takes
    scales: Loader  # the integer factors by group, if the type has them; or else fp32 SCALE_ROW and any OFFSET_ROW


class BlockTerms(NamedTuple):
    """What turns a depth block's integer sums into floats, for a type with integer factors."""

    scale: Tile
    minimum: Loader  # by group: the value of a code of 0, which multiplies the sum of the group's activations


def zero_code(stored: Quantised, active: Target) -> int:
    """The loaded code that stands for zero. Signed codes are shifted by 128 for a dot that needs unsigned ones."""
    return 128 if stored.signed and active.unsigned_codes else stored.zero


def byte_dot_for(stored: Quantised, active: Target) -> ByteDot:
    """The target's fastest dot that cannot overflow on one group of these codes."""
    largest = None if stored.signed else (1 << sum(stored.planes)) - 1
    return active.byte_dot(largest, stored.group // QUAD)


def groups_with_minima(stored: Quantised) -> range:
    """The numbers of a depth block's groups, or none of them if a code of 0 always stands for zero."""
    if stored.has_minimum or zero_code(stored, target()):
        return range(DEPTH_BLOCK // stored.group)
    return range(0)


def _block_at(stored: Quantised, panel: View, k: Any) -> View:
    return panel.after(k // stored.block * (striping(stored).block * PANEL_COLUMNS))


@unrolled
def stripe_at(stored: Quantised, panel: View, k: Any) -> View:
    """The start of the panel's stripe that holds position `k`."""
    sizes = striping(stored)
    return _block_at(stored, panel, k).after((k % stored.block // STRIPE * sizes.stripe + sizes.header) * PANEL_COLUMNS)


def _load_codes(tiling: Tiling, stripe: View, column: Any, quad: int) -> Tile:
    """Gather a quad's bits from the planes, into one word of four bytes for each column."""
    stored = tiling.stored
    words = stripe.after(striping(stored).factors * PANEL_COLUMNS).cast(I32).with_stride(PANEL_COLUMNS).after(column)
    codes: Any = None
    for field in fields_of(stored, quad):
        bits = words.row(field.row).load(tiling.columns)
        if stored.planes != (8,):
            distance = field.shift - field.place
            moved = bits >> distance if distance >= 0 else bits << -distance
            bits = moved & (field.mask << field.place)
        codes = bits if codes is None else codes | bits
    if stored.table:
        codes = codes.map(lambda vector: target().look_up(stored.table, vector))
    if stored.signed and zero_code(stored, target()):
        codes = codes ^ _SIGN_BITS  # adds 128 to each byte
    return codes


def _load_factors(tiling: Tiling, stripe: View, column: Any, group: int, *, of_minimum: bool) -> Tile:
    """A group's integer factor of the block's scale or, with `of_minimum`, of its offset."""
    factors = stripe.with_stride(PANEL_COLUMNS).after(column)
    if tiling.stored.factor_bits == 4:  # the two share a byte
        return widen_bytes(factors.row(group), tiling.columns, False, 4 if of_minimum else 0, 15)
    if tiling.stored.has_minimum:  # each has a row, and is unsigned
        return widen_bytes(factors.row(2 * group + (1 if of_minimum else 0)), tiling.columns, False)
    return widen_bytes(factors.row(group), tiling.columns, True)


def _load_header(tiling: Tiling, block: View, column: Any, row: int) -> Tile:
    return block.cast(F16).with_stride(PANEL_COLUMNS).at(row, column).load(tiling.columns)


def stripe_from_panel(tiling: Tiling, panel: View, k: Any, column: Any) -> StripeLoaders:
    """Loaders that decode the stripe at position `k`, from `column` on."""
    stored = tiling.stored
    stripe = stripe_at(stored, panel, k)

    def load_factors(group: int) -> Tile:
        return byte_dot_for(stored, target()).spread(_load_factors(tiling, stripe, column, group, of_minimum=False))

    load_header = partial(_load_header, tiling, _block_at(stored, panel, k), column)
    return StripeLoaders(
        codes=partial(_load_codes, tiling, stripe, column),
        scales=cache(load_factors if stored.factor_bits else load_header),
    )


def terms_from_panel(tiling: Tiling, panel: View, first: Any, column: Any) -> BlockTerms:
    """Decode the terms of the depth block that starts at position `first`, from `column` on."""
    stored = tiling.stored
    block = _block_at(stored, panel, first)
    scale = _load_header(tiling, block, column, SCALE_ROW)
    stripes = stripe_at(stored, panel, first).with_stride(striping(stored).stripe * PANEL_COLUMNS)
    if stored.has_minimum:
        unit = -_load_header(tiling, block, column, OFFSET_ROW)
    else:
        unit = scale * -zero_code(stored, target())

    def load_minimum(number: int) -> Tile:
        stripe, group = divmod(number, STRIPE // stored.group)
        factors = _load_factors(tiling, stripes.row(stripe), column, group, of_minimum=stored.has_minimum)
        return factors.to_floats() * unit

    return BlockTerms(scale, load_minimum)


def _stripe_rows(tiling: Tiling, stash: View, k: Any) -> tuple[View, View]:
    """The stash's rows of codes, and its rows of scales, for the stripe at position `k` of the panel."""
    codes = stash.cast(I32).with_stride(tiling.columns).row(k % DEPTH_BLOCK // STRIPE * _STASHED_STRIPE_ROWS)
    scales = codes.row(QUADS).cast(I32 if tiling.stored.factor_bits else F32).with_stride(tiling.columns)
    return codes, scales


def _term_rows(tiling: Tiling, stash: View) -> tuple[View, View]:
    """The stash's row for the block's scale, and its rows for the groups' minima."""
    scale = stash.cast(F32).with_stride(tiling.columns).row(DEPTH_BLOCK // STRIPE * _STASHED_STRIPE_ROWS)
    return scale, scale.row(1)


def _row_loader(tiling: Tiling, rows: View) -> Loader:
    return lambda row: rows.row(row).load(tiling.columns)


def stash_stripe(tiling: Tiling, stash: View, k: Any, stripe: StripeLoaders) -> None:
    stored = tiling.stored
    codes, scales = _stripe_rows(tiling, stash, k)
    if stored.factor_bits:
        scale_rows = list(range(STRIPE // stored.group))
    else:
        scale_rows = [SCALE_ROW, OFFSET_ROW] if stored.has_minimum else [SCALE_ROW]
    for row in scale_rows:
        scales.row(row).store(stripe.scales(row))
    for quad in range(QUADS):
        codes.row(quad).store(stripe.codes(quad))


def stripe_from_stash(tiling: Tiling, stash: View, k: Any) -> StripeLoaders:
    codes, scales = _stripe_rows(tiling, stash, k)
    return StripeLoaders(codes=_row_loader(tiling, codes), scales=_row_loader(tiling, scales))


def stash_terms(tiling: Tiling, stash: View, terms: BlockTerms) -> None:
    scale, minima = _term_rows(tiling, stash)
    scale.store(terms.scale)
    for group in groups_with_minima(tiling.stored):
        minima.row(group).store(terms.minimum(group))


def terms_from_stash(tiling: Tiling, stash: View) -> BlockTerms:
    scale, minima = _term_rows(tiling, stash)
    return BlockTerms(scale.load(tiling.columns), _row_loader(tiling, minima))
