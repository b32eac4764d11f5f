"""The tile product's form for a cache's codes: exact integer dots, on the codes as they are stored."""

from typing import Any

from octavo.cpu.gemm.kv_codes import per_word
from octavo.cpu.gemm.kv_lhs import ADDED, SCALE, element_of, left_bytes
from octavo.cpu.gemm.prefetching import prefetch, skip
from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import GRANULE, Tile, View, fma, native, unrolled, zeros
from octavo.cpu.simd.bytewise import ByteDot, low_fields, repeated_word
from octavo.cpu.simd.emit import INT32, target
from octavo.cpu.simd.target import Target
from octavo.formats import F32, I32, QuantisedKV

_BYTE_RUN = 32  # of the summed axis, after which sums of bytes' products could leave 16 bits


def dot_of(element: QuantisedKV, active: Target) -> ByteDot:
    return active.word_dot() if element.code_bits == 8 else active.byte_dot(element.largest, _BYTE_RUN // 4)


@unrolled
def _step_bytes(element: QuantisedKV, columns: int) -> int:
    return columns * _granules_together(element) * GRANULE * element.code_bits // 8


@unrolled
def _no_sums(shape: Any) -> Tile:
    return zeros(shape.rows, shape.columns).reinterpret(INT32)


@unrolled
def _step(sums: Tile, left: View, codes: View, granules: int) -> Tile:
    """Add some granules of the summed axis."""
    element = element_of(codes)

    def field(number: int) -> Tile:
        rows = [codes.at(granule, number // 2 * CACHE_LINE) for granule in range(sums.columns // GRANULE)]
        words = Tile([part for row in rows for part in row.cast(I32).load(GRANULE).parts])
        return low_fields(words, element.code_bits, number % 2)

    def lefts(row: int, number: int) -> Tile:
        return repeated_word(left.at(row, 4 * number))

    dot, fields = dot_of(element, target()), range(2 * granules * GRANULE // per_word(element))
    if dot.keeps_halves:
        return sums + dot.multiply(field, lefts, sums.rows, sums.columns, fields, None)
    return dot.accumulate(sums, field, lefts, fields)


@unrolled
def _granules_together(element: QuantisedKV) -> int:
    return _BYTE_RUN // GRANULE if dot_of(element, target()).keeps_halves else 1


@unrolled
def _last_step(sums: Tile, left: View, codes: View) -> Tile:
    return _step(sums, left, codes, 1) if _granules_together(element_of(codes)) > 1 else sums


@unrolled
def _deliver(out: View, sums: Tile, left: View, add: bool) -> None:
    for row in range(sums.rows):
        header = left.row(row).cast(F32)
        numbers = fma(sums.row(row).to_floats(), header[SCALE], header[ADDED])
        out.row(row).store(numbers + out.row(row).load(sums.columns) if add else numbers)


@native
def multiply_codes(
    shape: Any, out: View, left: View, codes: View, depth: int, column: int, width: int, add: bool, streams: Any
) -> int:
    """Do tiles of one shape from `column` on, while they fit. Returns the first column that is left."""
    element = element_of(codes)
    together = _granules_together(element)
    ahead = skip(streams, column // GRANULE * codes.stride)
    while column + shape.columns <= width:
        totals, lefts, rights = _no_sums(shape), left.after(CACHE_LINE), codes.row(column // GRANULE)
        for _ in range(depth // GRANULE // together):
            ahead = prefetch(ahead, _step_bytes(element, shape.columns))
            totals = _step(totals, lefts, rights, together)
            lefts = lefts.after(together * GRANULE * left_bytes(element))
            rights = rights.after(_step_bytes(element, GRANULE))
        if depth // GRANULE % together:
            totals = _last_step(totals, lefts, rights)
        if add:
            _deliver(out.after(column), totals, left, True)
        else:
            _deliver(out.after(column), totals, left, False)
        column += shape.columns
    return column
