"""Ops that take each row alone: RMS norm, RoPE and addition."""

import math

import numpy as np

from octavo.cpu.rows import NO_ROWS, Rows, read_index, read_row, rows_of, write_row
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Launch, launch, threads_for
from octavo.cpu.simd import GRANULE, Record, View, fma, native, where, zeros
from octavo.formats import F32

MAX_COLUMNS = 1 << 17  # of a row that must fit in a thread's scratch several times
_ITEM_ELEMENTS = 1 << 14
_WORK_PER_ELEMENT = 8
_ADD_COLUMNS = 1024


class Share(Record):
    rows: int
    columns: int
    item_rows: int


class Norm(Record):
    share: Share
    x: Rows
    weight: Rows
    out: Rows
    eps: float


class Sum(Record):
    share: Share  # whose rows are parts of the arrays' rows, so that threads can share one long row
    row_parts: int
    columns: int
    x: Rows
    y: Rows
    scale: float
    out: Rows


class Rotation(Record):
    share: Share  # whose rows are tokens
    x: Rows
    out: Rows
    heads: int
    dim: int
    cos: Rows
    sin: Rows
    pairs: int
    interleaved: int
    positions: Rows  # a row for each token; or null, if token `n` is at position `n`


@native
def item_rows(share: Share, item: int) -> tuple[int, int]:
    return item * share.item_rows, min((item + 1) * share.item_rows, share.rows)


@native
def _buffers(scratch: View, columns: int) -> View:
    """Rows of floats, each with room for the padding of `read_row`."""
    return scratch.cast(F32).with_stride((columns + 2 * GRANULE) & -GRANULE)


@Kernel
def normalise(job: Norm, item: int, scratch: View) -> None:
    columns, x = job.share.columns, _buffers(scratch, job.share.columns)
    weight = x.row(1)
    read_row(job.weight, 0, 0, columns, weight)
    first, stop = item_rows(job.share, item)
    for row in range(first, stop):
        read_row(job.x, row, 0, columns, x)
        squares = zeros(1, GRANULE)
        for column in range(0, columns, GRANULE):
            granule = x.after(column).load(GRANULE)
            squares = fma(granule, granule, squares)
        factor = 1.0 / math.sqrt(squares.sum() / columns + job.eps)
        for column in range(0, columns, GRANULE):
            x.after(column).store(x.after(column).load(GRANULE) * factor * weight.after(column).load(GRANULE))
        write_row(job.out, row, 0, columns, x)


@Kernel
def add_rows(job: Sum, item: int, scratch: View) -> None:
    x = _buffers(scratch, job.share.columns)
    y = x.row(1)
    first, stop = item_rows(job.share, item)
    for part in range(first, stop):
        row, start = part // job.row_parts, part % job.row_parts * job.share.columns
        count = min(job.share.columns, job.columns - start)
        read_row(job.x, row, start, count, x)
        read_row(job.y, row, start, count, y)
        for column in range(0, count, GRANULE):
            x.after(column).store(x.after(column).load(GRANULE) + y.after(column).load(GRANULE) * job.scale)
        write_row(job.out, row, start, count, x)


@Kernel
def rotate(job: Rotation, item: int, scratch: View) -> None:
    """Each turned column is `x * cosine + partner * sine`, where the partner lies `reach` columns to one side."""
    spread, reach = (2, 1) if job.interleaved else (1, job.pairs)
    cosines = _buffers(scratch, job.dim)
    sines, sides, angles, x, turned = cosines.row(1), cosines.row(2), cosines.row(3), cosines.row(4), cosines.row(5)
    for column in range(0, job.dim, GRANULE):
        sides.after(column).store(zeros(1, GRANULE))
    for pair in range(job.pairs):
        sides[pair * spread], sides[pair * spread + reach] = 1.0, -1.0
    first, stop = item_rows(job.share, item)
    for token in range(first, stop):
        position = token if job.positions.data.is_null else read_index(job.positions, token, 0)
        for table in range(2):
            read_row(job.cos[table], position, 0, job.pairs, angles)
            for pair in range(job.pairs):
                cosines[table, pair * spread] = angles[pair]
                cosines[table, pair * spread + reach] = angles[pair]
        for row in range(token * job.heads, (token + 1) * job.heads):
            read_row(job.x, row, 0, job.dim, x)
            for column in range(0, job.dim, GRANULE):
                own, side = x.after(column).load(GRANULE), sides.after(column).load(GRANULE)
                before, after = x.after(column - reach).load(GRANULE), x.after(column + reach).load(GRANULE)
                cosine, sine = cosines.after(column).load(GRANULE), sines.after(column).load(GRANULE)
                rotated = fma(where(side > 0.0, -after, before), sine, own * cosine)
                turned.after(column).store(where(side.equals(0.0), own, rotated))
            write_row(job.out, row, 0, job.dim, turned)


def row_launch(
    kernel: Kernel, record: type[Record], shape: tuple[int, ...], fields: tuple, arrays: object, trailer: bytes = b""
) -> Launch:
    """A launch over the rows of an array of this shape. `fields` are those of `record` after its `Share`."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    per_item, threads = 1 + _ITEM_ELEMENTS // (columns or 1), threads_for(rows * columns * _WORK_PER_ELEMENT)
    share, items = Share.pack(rows, columns, per_item), -(-rows // per_item)
    return launch(kernel.address(), record.pack(share, *fields) + trailer, arrays, items, threads)


def norm_launches(x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> list[Launch]:
    return [row_launch(normalise, Norm, x.shape, (rows_of(x), rows_of(weight), rows_of(out), eps), (x, weight, out))]


def add_launches(x: np.ndarray, y: np.ndarray, scale: float, out: np.ndarray) -> list[Launch]:
    *leading, columns = x.shape
    parts = -(-columns // _ADD_COLUMNS)
    fields = parts, columns, rows_of(x), rows_of(y, x.shape), scale, rows_of(out)
    return [row_launch(add_rows, Sum, (*leading, parts, min(columns, _ADD_COLUMNS)), fields, (x, y, out))]


def rope_launch(
    x: np.ndarray, cos: np.ndarray, sin: np.ndarray, positions: np.ndarray | None, interleaved: bool, out: np.ndarray
) -> Launch:
    *tokens, heads, dim = x.shape
    located = NO_ROWS if positions is None else rows_of(positions[..., None])
    fields = rows_of(x), rows_of(out), heads, dim, rows_of(cos), rows_of(sin), cos.shape[1], interleaved, located
    return row_launch(rotate, Rotation, (*tokens, heads * dim), fields, (x, cos, sin, positions, out))
