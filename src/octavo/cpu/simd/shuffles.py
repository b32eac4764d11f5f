"""Moving elements between lanes. The loads decode nothing, and take a view for each row that they read."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from octavo.cpu.simd.codecs import CODECS
from octavo.cpu.simd.tile import GRANULE, Tile, shuffle
from octavo.cpu.simd.view import View

PIECE_BYTES = 16  # the shuffles of every target are cheapest within this many bytes


def concatenate(vectors: Sequence[ir.Value]) -> ir.Value:
    if len(vectors) == 1:
        return vectors[0]
    low, high = concatenate(vectors[: len(vectors) // 2]), concatenate(vectors[len(vectors) // 2 :])
    return shuffle(low, high, range(2 * low.type.count))


def load_transposed(rows: Sequence[View], word_bytes: int) -> Tile:
    """From one piece of each of a granule of rows: a tile whose row `n` holds word `n` of every piece."""
    words = PIECE_BYTES // word_bytes
    pieces = [row.read(ir.VectorType(ir.IntType(8 * word_bytes), words)) for row in rows]
    vectors, half = [concatenate(pieces[first::words]) for first in range(words)], words // 2
    low = [start + n + side for start in range(0, GRANULE, words) for n in range(half) for side in (0, GRANULE)]
    for _ in range(half.bit_length()):  # a perfect shuffle, repeated, is a transpose
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [shuffle(*pair, [lane + offset for lane in low]) for pair in pairs for offset in (0, half)]
    return Tile(vectors, words)


def load_interleaved(rows: Sequence[View], columns: int) -> ir.Value:
    """The rows' first elements together, then their second, and so on."""
    joined = concatenate([row.read(ir.VectorType(CODECS[row.format].stored, columns)) for row in rows])
    return shuffle(joined, joined, [row * columns + n for n in range(columns) for row in range(len(rows))])


def load_deinterleaved(source: View, word_bytes: int, count: int) -> Tile:
    """From a granule of columns with `count` neighbouring words each: a tile whose row `n` holds every word `n`."""
    words = source.read(ir.VectorType(ir.IntType(8 * word_bytes), GRANULE * count))
    return Tile([shuffle(words, words, range(n, GRANULE * count, count)) for n in range(count)], count)


def reduce_rows(tile: Tile, combine: Callable[[Tile, Tile], Tile]) -> Tile:
    """From four rows of one vector each, four lanes: each row's elements, combined."""
    vectors, lanes = tile.parts, tile.kind.count
    even = [start + n for start in range(0, lanes, 4) for n in (0, 2, lanes, lanes + 2)]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            combine(*(Tile([shuffle(*pair, [n + odd for n in even])]) for odd in (0, 1))).parts[0] for pair in pairs
        ]
    return Tile([shuffle(vectors[0], vectors[0], range(start, start + 4)) for start in range(0, lanes, 4)]).fold(
        combine
    )


def sum_neighbours(tile: Tile, count: int) -> ir.Value:
    """One vector, from `count` of them: the sum of each `count` neighbouring lanes. `count` is 4 or 8."""
    vectors, lanes = tile.vectors(), tile.kind.count
    fours = lanes // 4

    def fold(first: list[int], gap: int) -> list[Tile]:
        def pick(pair: tuple[Tile, Tile], offset: int) -> Tile:
            return Tile([shuffle(pair[0].parts[0], pair[1].parts[0], [lane + offset for lane in first])])

        return [pick(pair, 0) + pick(pair, gap) for pair in zip(vectors[::2], vectors[1::2], strict=True)]

    if count == 8:
        vectors = fold([start + n for start in range(0, 2 * lanes, 8) for n in range(4)], 4)
    for _ in range(2):  # within each four lanes, which is cheap, and then put back in order once
        vectors = fold([start + n for start in range(0, lanes, 4) for n in (0, 2, lanes, lanes + 2)], 1)
    [sums] = vectors[0].parts
    return shuffle(sums, sums, [n % fours * 4 + n // fours for n in range(lanes)])
