"""A layer's activations, packed as the left-hand side of a GEMM.

The weights' format and the target decide how activations are stored. `activation_format` is the only place that makes
this decision: the kernels that write activations and the GEMM that reads them all ask it, so they cannot disagree.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

from octavo.cpu.gemm.activation_stripes import DEPTH_BLOCK, LHS_ROW_BYTES, LHS_STRIPE_BYTES, quantise_stripes
from octavo.cpu.gemm.stripes import STRIPE
from octavo.cpu.gemm.weight_decoding import zero_code
from octavo.cpu.rowwise.rows import Rows, read_row
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Launch, launch, threads_for
from octavo.cpu.runtime.memory import round_up
from octavo.cpu.simd import Bytes, Int64s, Record, View, switch, unrolled
from octavo.cpu.simd.dots import Dot
from octavo.cpu.simd.emit import target
from octavo.cpu.simd.target import Target
from octavo.formats import F32, FLOATS, Format, Quantised

_ITEM_ROWS = 16
_WORK_PER_ELEMENT = 8  # packing one activation takes about as long as this many multiply-adds
_SCRATCH_BYTES = DEPTH_BLOCK * F32.bytes  # one depth block of one row


@dataclass(frozen=True)
class FloatActivations:
    """Floats in the format that `dot` broadcasts, which that same dot stores."""

    dot: Dot


@dataclass(frozen=True)
class Int8Activations:
    """Signed bytes for quantised weights, laid out as `gemm/activation_stripes.py` describes."""

    scale_span: int  # how many consecutive activations share one scale


ActivationFormat = FloatActivations | Int8Activations

PLAIN_F32 = FloatActivations(Dot())
INT8_BY_STRIPE = Int8Activations(scale_span=STRIPE)
INT8_BY_BLOCK = Int8Activations(scale_span=DEPTH_BLOCK)


def needs_block_scales(stored: Format) -> bool:
    """Whether the GEMM for these weights keeps integer sums over a whole depth block, as it does for k-quants."""
    return isinstance(stored, Quantised) and stored.factor_bits > 0


def activation_format(stored: Format, active: Target) -> ActivationFormat:
    """The format in which this target's GEMM reads the activations for weights of the format `stored`."""
    if isinstance(stored, Quantised):
        return INT8_BY_BLOCK if needs_block_scales(stored) else INT8_BY_STRIPE
    return FloatActivations(active.dot(stored))


def _formats_of(active: Target) -> tuple[ActivationFormat, ...]:
    """Every format that this target uses, once each. Kernels that write activations choose among them at run time."""
    floats = [activation_format(stored, active) for stored in FLOATS]
    return tuple(dict.fromkeys([PLAIN_F32, *floats, INT8_BY_STRIPE, INT8_BY_BLOCK]))


class Encoding(Record):
    """What a kernel must know at run time to write activations for some weights. Only int8 uses the last two fields."""

    format: int  # an index into the target's activation formats
    whole_bytes: int  # 1 if the weights' codes use all eight bits, which can saturate AVX2's dot; or else 0
    zero_code: int  # the weights' code that stands for zero


@cache
def encoding_for(stored: Format, active: Target) -> bytes:
    """A packed `Encoding` of the activations that will be multiplied by weights of the format `stored`."""
    number = _formats_of(active).index(activation_format(stored, active))
    if isinstance(stored, Quantised):
        return Encoding.pack(format=number, whole_bytes=int(stored.signed), zero_code=zero_code(stored, active))
    return Encoding.pack(format=number, whole_bytes=0, zero_code=0)


@cache
def plain_f32_encoding(active: Target) -> bytes:
    """A packed `Encoding` of activations that a later launch reads as an ordinary array of fp32."""
    return Encoding.pack(format=_formats_of(active).index(PLAIN_F32), whole_bytes=0, zero_code=0)


def packed_row_bytes(width: int) -> int:
    """The room that a row of `width` activations needs in any format. None of them is larger than fp32."""
    return round_up(width, DEPTH_BLOCK) * F32.bytes


class Activations(Record):
    """A matrix [rows, depth], stored as [depth block][row][DEPTH_BLOCK] so that a GEMM reads a block in one run."""

    data: Bytes
    rows: int
    encoding: Encoding

    def view(self, layout: ActivationFormat, row: Any, k: Any) -> View:
        """The rows from `row` on, from column `k` to the end of its depth block. `k` is a multiple of STRIPE."""
        block_row = k // DEPTH_BLOCK * self.rows + row
        if isinstance(layout, Int8Activations):
            return self.data.with_stride(LHS_ROW_BYTES).at(block_row, k % DEPTH_BLOCK // STRIPE * LHS_STRIPE_BYTES)
        return self.data.cast(layout.dot.lhs).with_stride(DEPTH_BLOCK).at(block_row, k % DEPTH_BLOCK)

    def lhs_for(self, stored: Format, row: Any, k: Any) -> View:
        """That view, as the GEMM for weights of the format `stored` reads it."""
        return self.view(activation_format(stored, target()), row, k)


def _quantise(layout: Int8Activations, activations: Activations, row: Any, k: Any, numbers: View) -> None:
    encoding = activations.encoding
    destination = activations.view(layout, row, k)
    quantise_stripes(destination, numbers, layout.scale_span // STRIPE, encoding.whole_bytes, encoding.zero_code)


@unrolled
def store_stripe(activations: Activations, row: Any, k: Any, numbers: View) -> None:
    """Encode 32 fp32 `numbers` as columns `k` onwards of `row`.

    This cannot write INT8_BY_BLOCK, whose scale depends on a whole block. Only `pack_activations` writes that.
    """

    def store(layout: ActivationFormat) -> None:
        if isinstance(layout, FloatActivations):
            layout.dot.store_lhs(activations.view(layout, row, k), numbers.load(STRIPE))
        elif layout.scale_span == STRIPE:
            _quantise(layout, activations, row, k, numbers)

    switch(activations.encoding.format, _formats_of(target()), store)


@unrolled
def _block_format_number() -> int:
    return _formats_of(target()).index(INT8_BY_BLOCK)


@unrolled
def _store_block(activations: Activations, row: Any, k: Any, numbers: View) -> None:
    _quantise(INT8_BY_BLOCK, activations, row, k, numbers)


class RowSlice(Record):
    """The rows of a strided array, from row `first` on."""

    array: Rows
    first: int


class Packing(Record):
    source: RowSlice
    inputs: int  # the columns of a row
    tokens: Int64s  # for each packed row, its row of the source, or -1 to skip it; null to take the rows in order
    activations: Activations


@Kernel
def pack_activations(job: Packing, item: int, scratch: View) -> None:
    """Convert rows [rows, inputs], of any float format and strides, to `Activations`. One item is 16 rows."""
    numbers = scratch.cast(F32)
    activations = job.activations
    for row in range(item * _ITEM_ROWS, min((item + 1) * _ITEM_ROWS, activations.rows)):
        token = row if job.tokens.is_null else job.tokens[row]
        if token < 0:
            continue
        for k in range(0, job.inputs, DEPTH_BLOCK):
            count = min(DEPTH_BLOCK, job.inputs - k)
            read_row(job.source.array, job.source.first + token, k, count, numbers)
            if activations.encoding.format == _block_format_number():
                _store_block(activations, row, k, numbers)
            else:
                for column in range(0, count, STRIPE):
                    store_stripe(activations, row, k + column, numbers.after(column))


def packing_launch(source: bytes, activations: bytes, rows: int, inputs: int, tokens: int = 0) -> Launch:
    """Fill packed `Activations` [rows, inputs] from a packed `RowSlice`. `tokens` is `Packing.tokens`."""
    job = Packing.pack(source=source, inputs=inputs, tokens=tokens, activations=activations)
    items = -(-rows // _ITEM_ROWS)
    threads = threads_for(rows * inputs * _WORK_PER_ELEMENT)
    return launch(pack_activations.address(), job, None, items, threads, scratch=_SCRATCH_BYTES)
