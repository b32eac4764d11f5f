"""Moving elements between lanes: transposes and horizontal reductions. The loads here decode nothing."""

from collections.abc import Sequence

from llvmlite import ir

from octavo.cpu.simd.codecs import CODECS
from octavo.cpu.simd.tile import GRANULE, Combine, Tile, shuffle
from octavo.cpu.simd.view import View

PIECE_BYTES = 16  # the shuffles of every target are cheapest within this many bytes


def concatenate(vectors: Sequence[ir.Value]) -> ir.Value:
    """Join vectors of one type into one long vector. Their number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    low = concatenate(vectors[:half])
    high = concatenate(vectors[half:])
    return shuffle(low, high, range(2 * low.type.count))


def load_transposed(rows: Sequence[View], word_bytes: int) -> Tile:
    """Load `PIECE_BYTES` from each of `GRANULE` rows, transposed: row `n` of the tile has each row's word `n`."""
    words = PIECE_BYTES // word_bytes
    half = words // 2
    pieces = [row.read(ir.VectorType(ir.IntType(8 * word_bytes), words)) for row in rows]
    vectors = [concatenate(pieces[first::words]) for first in range(words)]
    # These lanes interleave the lower, or the upper, halves of two vectors' pieces, as x86's `unpck` instructions do.
    lower = [start + n + side for start in range(0, GRANULE, words) for n in range(half) for side in (0, GRANULE)]
    upper = [lane + half for lane in lower]
    for _ in range(half.bit_length()):  # a perfect shuffle, repeated log2(words) times, is a transpose
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [shuffle(first, second, lanes) for first, second in pairs for lanes in (lower, upper)]
    return Tile(vectors, words)


def load_interleaved(rows: Sequence[View], columns: int) -> ir.Value:
    """Load `columns` elements of each row as one vector: every row's first element, then their second, and so on."""
    joined = concatenate([row.read(ir.VectorType(CODECS[row.format].stored, columns)) for row in rows])
    return shuffle(joined, joined, [row * columns + n for n in range(columns) for row in range(len(rows))])


def load_deinterleaved(source: View, word_bytes: int, count: int) -> Tile:
    """Load `GRANULE` columns of `count` adjacent words each. Row `n` of the tile has each column's word `n`."""
    words = source.read(ir.VectorType(ir.IntType(8 * word_bytes), GRANULE * count))
    return Tile([shuffle(words, words, range(n, GRANULE * count, count)) for n in range(count)], count)


def _even_lanes(lanes: int) -> list[int]:
    """For a shuffle of two vectors: in each four lanes, the two even ones of the first and then those of the second."""
    return [start + n for start in range(0, lanes, 4) for n in (0, 2, lanes, lanes + 2)]


def _combine_pairs(vectors: Sequence[ir.Value], lanes: list[int], gap: int, combine: Combine) -> list[ir.Value]:
    """Make one vector from each two, by combining each of their `lanes` with the lane that is `gap` after it."""
    combined = []
    for first, second in zip(vectors[::2], vectors[1::2], strict=True):
        near = Tile([shuffle(first, second, lanes)])
        far = Tile([shuffle(first, second, [lane + gap for lane in lanes])])
        combined += combine(near, far).parts
    return combined


def reduce_rows(tile: Tile, combine: Combine) -> Tile:
    """Reduce each of four rows, of one vector each, to one number. Return the four in a vector of four lanes."""
    lanes = tile.kind.count
    vectors = tile.parts
    while len(vectors) > 1:
        vectors = _combine_pairs(vectors, _even_lanes(lanes), 1, combine)
    [vector] = vectors  # each four lanes now hold one partial result of each row
    partials = Tile([shuffle(vector, vector, range(start, start + 4)) for start in range(0, lanes, 4)])
    return partials.fold(combine)


def sum_neighbours(tile: Tile, count: int) -> ir.Value:
    """Sum each `count` neighbouring lanes of `count` vectors, and return the sums as one vector. `count` is 4 or 8."""
    lanes = tile.kind.count
    vectors = tile.parts
    if count == 8:
        first_fours = [start + n for start in range(0, 2 * lanes, 8) for n in range(4)]
        vectors = _combine_pairs(vectors, first_fours, 4, Tile.__add__)
    # Shuffles within each four lanes are cheap, but leave the sums out of order. One last shuffle puts that right.
    for _ in range(2):
        vectors = _combine_pairs(vectors, _even_lanes(lanes), 1, Tile.__add__)
    [sums] = vectors
    fours = lanes // 4
    return shuffle(sums, sums, [n % fours * 4 + n // fours for n in range(lanes)])
