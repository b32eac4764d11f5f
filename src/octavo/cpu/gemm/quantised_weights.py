"""The GEMM microkernel for quantised weights: int8 dots within each group, and fp32 sums across groups.

With several rows, a few columns of a depth block are first decoded into a stash (`weight_decoding.py`), and then every
row passes over them. A single row decodes as it goes. Both sum in the same order, so a row's bits do not depend on how
many rows there are.

Where groups have integer factors, as in the k-quants, the activations have one scale for the whole depth block. The
accumulators then stay integers until the block's end, and are converted to fp32 once.
"""

from functools import partial
from typing import Any

from octavo.cpu.gemm.activation_stripes import HALF_TOTALS, LHS_STRIPE_BYTES, SCALE, TOTAL, ZERO_CORRECTION, metadata_of
from octavo.cpu.gemm.stripes import PANEL_COLUMNS, QUAD, STRIPE, striping
from octavo.cpu.gemm.weight_decoding import (
    OFFSET_ROW,
    QUADS,
    SCALE_ROW,
    Loader,
    Tiling,
    byte_dot_for,
    groups_with_minima,
    stash_stripe,
    stash_terms,
    stripe_from_panel,
    stripe_from_stash,
    terms_from_panel,
    terms_from_stash,
    zero_code,
)
from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import Tile, View, fma, native, outlined, unrolled, zeros
from octavo.cpu.simd.bytewise import repeated_word
from octavo.cpu.simd.emit import INT32, target
from octavo.cpu.simd.tile import stack
from octavo.formats import Quantised

_TILE_ROWS = 3  # with this many, a group's sums and a block's totals both stay in registers
_DOTS_PER_FETCH = 12  # this many dot instructions take about as long as memory does to deliver a cache line


def _tile_columns() -> int:
    """A row of a tile takes an eighth of the registers."""
    return target().lanes * target().registers // 8


@unrolled
def _decoding_row(stored: Quantised) -> Tiling:
    return Tiling(stored, rows=1, columns=_tile_columns(), decodes=True)


@unrolled
def _stashed_row(stored: Quantised) -> Tiling:
    return Tiling(stored, rows=1, columns=_tile_columns(), decodes=False)


@unrolled
def _stashed_tile(stored: Quantised) -> Tiling:
    return Tiling(stored, rows=_TILE_ROWS, columns=_tile_columns(), decodes=False)


@unrolled
def _stream_bytes(tiling: Tiling) -> int:
    """The bytes that each read stream must prefetch to keep up with one stripe of a tile's columns."""
    stored = tiling.stored
    return -(-striping(stored).block * tiling.columns * STRIPE // (stored.block * target().read_streams))


@unrolled
def _fetches(tiling: Tiling) -> int:
    """How many prefetch instructions each stream gets in one stripe of one tile."""
    if tiling.decodes:
        return -(-_stream_bytes(tiling) // CACHE_LINE)
    return -(-QUADS * tiling.rows * tiling.columns // (target().lanes * _DOTS_PER_FETCH * target().read_streams))


class _PrefetchingLoader:
    """Loads a stripe's codes with its prefetches spread in between, as a burst of them halves Zen 5's speed.

    A stream's stride is how far it advances with each prefetch. Afterwards `streams` holds where they have got to.
    """

    def __init__(self, tiling: Tiling, codes: Loader, streams: tuple[View, ...]) -> None:
        self._count = _fetches(tiling)
        self._codes = codes
        self.streams = streams

    def __call__(self, quad: int) -> Tile:
        for _ in range(self._count * quad // QUADS, self._count * (quad + 1) // QUADS):
            for stream in self.streams:
                stream.prefetch()
            self.streams = tuple(stream.row(1) for stream in self.streams)
        return self._codes(quad)


@unrolled
def _paced(streams: tuple[View, ...], pace: Any) -> tuple[View, ...]:
    return tuple(stream.with_stride(pace) for stream in streams)


@unrolled
def _decode_stripe(tiling: Tiling, panel: View, k: Any, column: Any, stash: View, ahead: tuple) -> tuple:
    """Decode one stripe into the stash, and return the advanced prefetch streams."""
    stripe = stripe_from_panel(tiling, panel, k, column)
    codes = _PrefetchingLoader(tiling, stripe.codes, ahead)
    stash_stripe(tiling, stash, k, stripe._replace(codes=codes))
    return codes.streams


@unrolled
def _decode_terms(tiling: Tiling, panel: View, first: Any, column: Any, stash: View) -> None:
    if tiling.stored.factor_bits:
        stash_terms(tiling, stash, terms_from_panel(tiling, panel, first, column))


@unrolled
def _start_block(tiling: Tiling, sums: View) -> Tile:
    """A depth block's accumulators: integer zeros for a type with factors, or else the fp32 sums so far."""
    if tiling.stored.factor_bits:
        return zeros(tiling.rows, tiling.columns).reinterpret(INT32)
    return sums.load_rows(tiling.rows, tiling.columns)


@unrolled
def _add_stripe(
    tiling: Tiling, totals: Tile, lhs: View, panel: View, k: Any, column: Any, stash: View, ahead: tuple
) -> tuple[Tile, tuple]:
    """Add one stripe's products to the accumulators. Returns those, and the advanced prefetch streams."""
    stored = tiling.stored
    stripe = stripe_from_panel(tiling, panel, k, column) if tiling.decodes else stripe_from_stash(tiling, stash, k)
    codes = _PrefetchingLoader(tiling, stripe.codes, ahead)

    def load_lhs(row: int, quad: int) -> Tile:
        return repeated_word(lhs.at(row, quad * QUAD))

    def load_correction(row: int) -> Tile:
        return repeated_word(metadata_of(lhs.row(row)).after(ZERO_CORRECTION))

    dot_quads = partial(byte_dot_for(stored, target()).multiply, codes, load_lhs, tiling.rows, tiling.columns)
    if stored.factor_bits:
        group_quads = stored.group // QUAD
        for group in range(STRIPE // stored.group):
            totals += dot_quads(range(group * group_quads, (group + 1) * group_quads), partial(stripe.scales, group))
        return totals, codes.streams

    # Without factors, the stripe is one group with f16 scales of its own.
    products = dot_quads(range(QUADS), None, load_correction if zero_code(stored, target()) else None)
    rows = []
    for row in range(tiling.rows):
        metadata = metadata_of(lhs.row(row))
        total = fma(products.row(row).to_floats() * metadata[SCALE], stripe.scales(SCALE_ROW), totals.row(row))
        if stored.has_minimum:
            total = fma(stripe.scales(OFFSET_ROW), metadata[TOTAL], total)
        rows.append(total)
    return stack(rows), codes.streams


@unrolled
def _finish_block(
    tiling: Tiling, totals: Tile, sums: View, lhs: View, panel: View, first: Any, column: Any, stash: View
) -> Tile:
    """The new fp32 sums at the end of a depth block. Integer accumulators are scaled here, and their minima added."""
    stored = tiling.stored
    if not stored.factor_bits:
        return totals
    terms = terms_from_panel(tiling, panel, first, column) if tiling.decodes else terms_from_stash(tiling, stash)
    floats = totals.to_floats()
    rows = []
    for row in range(tiling.rows):
        scaled = floats.row(row) * metadata_of(lhs.row(row))[SCALE]
        rows.append(fma(scaled, terms.scale, sums.row(row).load(tiling.columns)))
    for group in groups_with_minima(stored):
        stripe, half = divmod(group, STRIPE // stored.group)
        lhs_stripe = lhs.after(stripe * LHS_STRIPE_BYTES)
        minimum = terms.minimum(group)
        group_total = TOTAL if stored.group == STRIPE else HALF_TOTALS + half
        for row in range(tiling.rows):
            rows[row] = fma(minimum, metadata_of(lhs_stripe.row(row))[group_total], rows[row])
    return stack(rows)


@native
def _add_tile(
    tiling: Tiling, sums: View, lhs: View, panel: View, first: int, stop: int, column: int, stash: View, ahead: tuple
) -> tuple:
    """Add one depth block's products to one tile of `sums`, and return the advanced prefetch streams."""
    totals = _start_block(tiling, sums)
    lhs_stripe = lhs
    for k in range(first, stop, STRIPE):
        totals, ahead = _add_stripe(tiling, totals, lhs_stripe, panel, k, column, stash, ahead)
        lhs_stripe = lhs_stripe.after(LHS_STRIPE_BYTES)
    sums.store(_finish_block(tiling, totals, sums, lhs, panel, first, column, stash))
    return ahead


@outlined
def multiply_groups(
    stored: Quantised, out: View, lhs: View, panel: View, first: int, stop: int, rows: int, ahead: tuple
) -> None:
    """Compute fp32 `out[:rows, :64] += lhs[:rows] @ panel[first:stop]`, for one depth block of a panel.

    `lhs` is that block of the int8 activations. The STASH_BYTES after the last row of `out` serve as the stash.
    `ahead` has an address for each read stream, from which as many bytes are prefetched as this reads of the panel.
    """
    decoding = _decoding_row(stored)
    single = _stashed_row(stored)
    tiled = _stashed_tile(stored)
    stash = out.row(rows)
    stream_bytes = _stream_bytes(decoding)
    if rows == 1:
        ahead = _paced(ahead, (stream_bytes + _fetches(decoding) - 1) // _fetches(decoding))
        for column in range(0, PANEL_COLUMNS, decoding.columns):
            ahead = _add_tile(decoding, out.after(column), lhs, panel, first, stop, column, stash, ahead)
        return

    # The dots prefetch as much as memory can deliver while they run, and the decoding prefetches the rest.
    tiled_rows = rows - rows % tiled.rows
    dot_fetches = tiled_rows // tiled.rows * _fetches(tiled) + (rows - tiled_rows) * _fetches(single)
    dot_pace = min((stream_bytes + dot_fetches - 1) // dot_fetches, CACHE_LINE)
    decoding_pace = (max(stream_bytes - dot_pace * dot_fetches, 0) + _fetches(decoding) - 1) // _fetches(decoding)
    for column in range(0, PANEL_COLUMNS, tiled.columns):
        ahead = _paced(ahead, decoding_pace)
        for k in range(first, stop, STRIPE):
            ahead = _decode_stripe(decoding, panel, k, column, stash, ahead)
        _decode_terms(decoding, panel, first, column, stash)
        ahead = _paced(ahead, dot_pace)
        for row in range(0, tiled_rows, tiled.rows):
            ahead = _add_tile(tiled, out.at(row, column), lhs.row(row), panel, first, stop, column, stash, ahead)
        for row in range(tiled_rows, rows):
            ahead = _add_tile(single, out.at(row, column), lhs.row(row), panel, first, stop, column, stash, ahead)
