"""The GEMM microkernel for a quantised KV cache: exact integer dots, on the codes as they are stored.

`kv_codes.py` lays out the panel, and `kv_lhs.py` rounds the left-hand side.
"""

from typing import Any

from octavo.cpu.gemm.kv_codes import per_word
from octavo.cpu.gemm.kv_lhs import ROW_OFFSET, ROW_SCALE, element_of, lhs_bytes
from octavo.cpu.gemm.prefetching import prefetch, skip
from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import GRANULE, Tile, View, fma, native, unrolled, zeros
from octavo.cpu.simd.bytewise import ByteDot, repeated_word, unpack_codes
from octavo.cpu.simd.emit import INT32, target
from octavo.cpu.simd.target import Target
from octavo.formats import F32, I32, QuantisedKV

_BYTE_RUN = 32  # over more positions than this, a 16-bit sum of bytes times int4 codes could overflow


def dot_of(element: QuantisedKV, active: Target) -> ByteDot:
    """The integer dot for these codes: int8 ones meet 16-bit integers, and int4 ones meet bytes."""
    return active.word_dot() if element.code_bits == 8 else active.byte_dot(element.largest, _BYTE_RUN // 4)


@unrolled
def _granules_per_step(element: QuantisedKV) -> int:
    """The depth of one step, in granules. A dot with 16-bit sums goes as far as it can before they are widened."""
    return _BYTE_RUN // GRANULE if dot_of(element, target()).sums_in_int16 else 1


@unrolled
def _step_bytes(element: QuantisedKV, columns: int) -> int:
    """The bytes of codes that one step reads, for this many columns."""
    return columns * _granules_per_step(element) * GRANULE * element.code_bits // 8


@unrolled
def _zero_sums(shape: Any) -> Tile:
    return zeros(shape.rows, shape.columns).reinterpret(INT32)


@unrolled
def _add_step(sums: Tile, lhs: View, codes: View, granules: int) -> Tile:
    """Add the dots over some granules of the summed axis to int32 accumulators."""
    element = element_of(codes)

    def load_field(field: int) -> Tile:
        word_row, which = divmod(field, 2)  # a granule's row of words is one cache line, and holds two fields
        rows = [codes.at(granule, word_row * CACHE_LINE) for granule in range(sums.columns // GRANULE)]
        words = Tile([part for row in rows for part in row.cast(I32).load(GRANULE).parts])
        return unpack_codes(words, element.code_bits, which)

    def load_lhs(row: int, field: int) -> Tile:
        return repeated_word(lhs.at(row, field * I32.bytes))

    dot = dot_of(element, target())
    fields = range(2 * granules * GRANULE // per_word(element))
    if dot.sums_in_int16:
        return sums + dot.multiply(load_field, load_lhs, sums.rows, sums.columns, fields, None)
    return dot.accumulate(sums, load_field, load_lhs, fields)


@unrolled
def _add_last_granule(sums: Tile, lhs: View, codes: View) -> Tile:
    """Add the granule that steps of two may leave over. Where steps are single granules, this emits nothing."""
    return _add_step(sums, lhs, codes, 1) if _granules_per_step(element_of(codes)) > 1 else sums


@unrolled
def _epilogue(out: View, sums: Tile, lhs: View, add: bool) -> None:
    """Apply each row's scale and offset to the integer sums, and store them in `out` or add them to it."""
    for row in range(sums.rows):
        header = lhs.row(row).cast(F32)
        numbers = fma(sums.row(row).to_floats(), header[ROW_SCALE], header[ROW_OFFSET])
        out.row(row).store(numbers + out.row(row).load(sums.columns) if add else numbers)


@native
def multiply_codes(
    shape: Any, out: View, lhs: View, codes: View, depth: int, column: int, width: int, add: bool, streams: Any
) -> int:
    """Compute tiles of one shape from `column` on, for as long as they fit. Returns the first column not done."""
    element = element_of(codes)
    granules = _granules_per_step(element)
    ahead = skip(streams, column // GRANULE * codes.stride)
    while column + shape.columns <= width:
        sums = _zero_sums(shape)
        lhs_cursor = lhs.after(CACHE_LINE)  # past the rows' headers
        codes_cursor = codes.row(column // GRANULE)
        for _ in range(depth // GRANULE // granules):
            ahead = prefetch(ahead, _step_bytes(element, shape.columns))
            sums = _add_step(sums, lhs_cursor, codes_cursor, granules)
            lhs_cursor = lhs_cursor.after(granules * GRANULE * lhs_bytes(element))
            codes_cursor = codes_cursor.after(_step_bytes(element, GRANULE))
        if depth // GRANULE % granules:
            sums = _add_last_granule(sums, lhs_cursor, codes_cursor)
        if add:  # the epilogue needs this as a compile-time constant
            _epilogue(out.after(column), sums, lhs, True)
        else:
            _epilogue(out.after(column), sums, lhs, False)
        column += shape.columns
    return column
