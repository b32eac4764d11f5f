"""Ops that take each row alone: RMS norm, RoPE and addition.

Plain rows are worked on where they lie, as memory then never stands idle. Others pass through rows of fp32.
"""

import math

import numpy as np

from octavo.cpu.rowwise.row_launches import Share, item_rows, row_launch, streamed
from octavo.cpu.rowwise.rows import NO_ROWS, Rows, is_plain, locate, read_index, read_row, rows_of, write_row
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Launch
from octavo.cpu.simd import GRANULE, Record, Tile, View, fma, native, switch, unrolled, where, zeros
from octavo.formats import F32, FLOATS, Format

MAX_COLUMNS = 1 << 17  # of a row that must fit in a thread's scratch several times
_ADD_COLUMNS = 1024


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
def _buffers(scratch: View, columns: int) -> View:
    """Rows of floats, each with room for the padding of `read_row`."""
    return scratch.cast(F32).with_stride((columns + 2 * GRANULE) & -GRANULE)


@native
def _normalise_row(element: Format, job: Norm, x: View, weight: View, out: View) -> None:
    columns, squares = job.share.columns, zeros(1, GRANULE)
    for column in range(0, columns, GRANULE):
        granule = streamed(element, x, column).load(GRANULE)
        squares = fma(granule, granule, squares)
    factor = 1.0 / math.sqrt(squares.sum() / columns + job.eps)
    for column in range(0, columns, GRANULE):
        normed = x.cast(element).after(column).load(GRANULE) * factor * weight.after(column).load(GRANULE)
        streamed(element, out, column).store(normed)


@Kernel
def normalise(job: Norm, item: int, scratch: View) -> None:
    columns, x, format = job.share.columns, _buffers(scratch, job.share.columns), job.x.layout.format
    weight = x.row(1)
    read_row(job.weight, 0, 0, columns, weight)
    first, stop = item_rows(job.share, item)
    for row in range(first, stop):
        if is_plain(job.x, format, columns) and is_plain(job.out, format, columns):
            switch(format, FLOATS, _normalise_row, job, locate(job.x, row, 0), weight, locate(job.out, row, 0))
        else:
            read_row(job.x, row, 0, columns, x)
            _normalise_row(F32, job, x, weight, x)
            write_row(job.out, row, 0, columns, x)


@native
def _add(element: Format, x: View, y: View, scale: float, count: int, out: View) -> None:
    for column in range(0, count, GRANULE):
        total = streamed(element, x, column).load(GRANULE) + streamed(element, y, column).load(GRANULE) * scale
        streamed(element, out, column).store(total)


@Kernel
def add_rows(job: Sum, item: int, scratch: View) -> None:
    x, format = _buffers(scratch, job.share.columns), job.x.layout.format
    first, stop = item_rows(job.share, item)
    for part in range(first, stop):
        row, start = part // job.row_parts, part % job.row_parts * job.share.columns
        count = min(job.share.columns, job.columns - start)
        if is_plain(job.x, format, count) and is_plain(job.y, format, count) and is_plain(job.out, format, count):
            left, right = locate(job.x, row, start), locate(job.y, row, start)
            switch(format, FLOATS, _add, left, right, job.scale, count, locate(job.out, row, start))
        else:
            read_row(job.x, row, start, count, x)
            read_row(job.y, row, start, count, x.row(1))
            _add(F32, x, x.row(1), job.scale, count, x)
            write_row(job.out, row, start, count, x)


@unrolled
def _turned(own: Tile, partner: Tile, cosines: View) -> Tile:
    """The sines are the next row."""
    return fma(partner, cosines.row(1).load(GRANULE), own * cosines.load(GRANULE))


@native
def _turn_halves(element: Format, x: View, cosines: View, pairs: int, out: View) -> None:
    for column in range(0, pairs, GRANULE):
        low, high = streamed(element, x, column).load(GRANULE), streamed(element, x, pairs + column).load(GRANULE)
        streamed(element, out, column).store(_turned(low, -high, cosines.after(column)))
        streamed(element, out, pairs + column).store(_turned(high, low, cosines.after(column)))


@Kernel
def rotate(job: Rotation, item: int, scratch: View) -> None:
    """Each turned column is `x * cosine + partner * sine`, where the partner lies `reach` columns to one side."""
    spread, reach = (2, 1) if job.interleaved else (1, job.pairs)
    cosines = _buffers(scratch, job.dim)
    sides, angles, x, turned = cosines.row(2), cosines.row(3), cosines.row(4), cosines.row(5)
    for column in range(0, job.dim, GRANULE):
        sides.after(column).store(zeros(1, GRANULE))
    for pair in range(job.pairs):
        sides[pair * spread], sides[pair * spread + reach] = 1.0, -1.0
    format, in_halves = job.x.layout.format, 2 * job.pairs == job.dim and not job.interleaved
    halves_are_plain = in_halves and is_plain(job.x, format, job.pairs) and is_plain(job.out, format, job.pairs)
    first, stop = item_rows(job.share, item)
    for token in range(first, stop):
        position = token if job.positions.data.is_null else read_index(job.positions, token, 0)
        for table in range(2):
            read_row(job.cos[table], position, 0, job.pairs, cosines.row(table) if halves_are_plain else angles)
            for pair in range(0 if halves_are_plain else job.pairs):
                cosines[table, pair * spread] = angles[pair]
                cosines[table, pair * spread + reach] = angles[pair]
        for row in range(token * job.heads, (token + 1) * job.heads):
            if halves_are_plain:
                source, out = locate(job.x, row, 0), locate(job.out, row, 0)
                switch(format, FLOATS, _turn_halves, source, cosines, job.pairs, out)
                continue
            read_row(job.x, row, 0, job.dim, x)
            for column in range(0, job.dim, GRANULE):
                own, side = x.after(column).load(GRANULE), sides.after(column).load(GRANULE)
                before, after = x.after(column - reach).load(GRANULE), x.after(column + reach).load(GRANULE)
                rotated = _turned(own, where(side > 0.0, -after, before), cosines.after(column))
                turned.after(column).store(where(side.equals(0.0), own, rotated))
            write_row(job.out, row, 0, job.dim, turned)


def norm_launches(x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> list[Launch]:
    return [row_launch(normalise, Norm, x.shape, (rows_of(x), rows_of(weight), rows_of(out), eps), (x, weight, out))]


def add_launches(x: np.ndarray, y: np.ndarray, scale: float, out: np.ndarray) -> list[Launch]:
    if x.shape == y.shape and x.flags.c_contiguous and y.flags.c_contiguous and out.flags.c_contiguous:
        x, y, out = x.reshape(-1), y.reshape(-1), out.reshape(-1)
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
