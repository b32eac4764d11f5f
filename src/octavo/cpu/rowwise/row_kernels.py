"""The kernels that take each row alone: RMS norm, addition and rotary position embedding (RoPE).

A row that is *plain*, as `is_plain` defines it, is worked on where it lies, which keeps memory busy all the time.
Any other row is first converted into a buffer of fp32 in scratch, and converted back afterwards.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from octavo.cpu.rowwise.row_launches import Share, item_rows, plan_rows, streamed
from octavo.cpu.rowwise.rows import NO_ROWS, Rows, is_plain, locate, read_index, read_row, rows_of, write_row
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Launch, launch
from octavo.cpu.simd import GRANULE, Record, Tile, View, fma, native, switch, unrolled, where, zeros
from octavo.formats import F32, FLOATS, Format

MAX_COLUMNS = 1 << 17  # the longest row, since several fp32 copies of it must fit in a thread's scratch
_ADD_COLUMNS = 1024  # addition cuts rows into parts of this length, so that threads can share one long row

# How many buffers of fp32 each kernel keeps in scratch.
_NORM_BUFFERS = 2
_ADD_BUFFERS = 2
_ROPE_BUFFERS = 6

# RoPE's first two buffers are an array `cos_sin` with these rows.
_COS = 0
_SIN = 1


class Norm(Record):
    share: Share
    x: Rows
    weight: Rows
    out: Rows
    eps: float


class Sum(Record):
    share: Share  # each of its rows is one part of a row of the arrays
    row_parts: int  # how many parts a row of the arrays has
    columns: int  # the length of a whole row of the arrays
    x: Rows
    y: Rows
    scale: float
    out: Rows


class Rotation(Record):
    share: Share  # each of its rows is one token, with all its heads
    x: Rows
    out: Rows
    heads: int
    dim: int
    cos: Rows  # [positions, pairs]
    sin: Rows  # [positions, pairs]
    pairs: int
    interleaved: int
    positions: Rows  # [tokens, 1]; or null, if token `n` is at position `n`


@unrolled
def _buffer_length(columns: Any) -> Any:
    """Return how many floats a buffer takes: whole granules, with room for the padding that `read_row` adds."""
    return (columns + 2 * GRANULE) & -GRANULE


@unrolled
def _buffers(scratch: View, columns: Any) -> View:
    """Return the scratch as rows of fp32, each of which is one buffer."""
    return scratch.cast(F32).with_stride(_buffer_length(columns))


@lru_cache(maxsize=256)
def _scratch_bytes(buffers: int, columns: int) -> int:
    return buffers * _buffer_length(columns) * F32.bytes


@native
def _normalise_row(element: Format, job: Norm, x: View, weight: View, out: View) -> None:
    columns = job.share.columns
    squares = zeros(1, GRANULE)
    for column in range(0, columns, GRANULE):
        granule = streamed(element, x, column).load(GRANULE)
        squares = fma(granule, granule, squares)
    factor = 1.0 / math.sqrt(squares.sum() / columns + job.eps)
    for column in range(0, columns, GRANULE):
        normed = x.cast(element).after(column).load(GRANULE) * factor * weight.after(column).load(GRANULE)
        streamed(element, out, column).store(normed)


@Kernel
def normalise(job: Norm, item: int, scratch: View) -> None:
    """Compute `out = x / sqrt(mean(x * x) + eps) * weight` along each row of `x` [rows, columns].

    A work item is some consecutive rows.
    """
    columns = job.share.columns
    format = job.x.layout.format
    buffers = _buffers(scratch, columns)
    x = buffers.row(0)
    weight = buffers.row(1)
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
    """Compute `out = x + y * scale` on arrays [rows, columns]. A work item is some consecutive parts of rows."""
    format = job.x.layout.format
    buffers = _buffers(scratch, job.share.columns)
    x = buffers.row(0)
    y = buffers.row(1)
    first, stop = item_rows(job.share, item)
    for part in range(first, stop):
        row = part // job.row_parts
        start = part % job.row_parts * job.share.columns
        count = min(job.share.columns, job.columns - start)
        if is_plain(job.x, format, count) and is_plain(job.y, format, count) and is_plain(job.out, format, count):
            plain_x = locate(job.x, row, start)
            plain_y = locate(job.y, row, start)
            switch(format, FLOATS, _add, plain_x, plain_y, job.scale, count, locate(job.out, row, start))
        else:
            read_row(job.x, row, start, count, x)
            read_row(job.y, row, start, count, y)
            _add(F32, x, y, job.scale, count, x)
            write_row(job.out, row, start, count, x)


@unrolled
def _rotated(own: Tile, partner: Tile, cos_sin: View) -> Tile:
    """Return `own * cos + partner * sin` for one granule of columns."""
    return fma(partner, cos_sin.row(_SIN).load(GRANULE), own * cos_sin.row(_COS).load(GRANULE))


@native
def _rotate_halves(element: Format, x: View, cos_sin: View, pairs: int, out: View) -> None:
    """Rotate a plain row in which column `n` pairs with column `pairs + n`. `cos_sin` has a column for each pair."""
    for column in range(0, pairs, GRANULE):
        low = streamed(element, x, column).load(GRANULE)
        high = streamed(element, x, pairs + column).load(GRANULE)
        streamed(element, out, column).store(_rotated(low, -high, cos_sin.after(column)))
        streamed(element, out, pairs + column).store(_rotated(high, low, cos_sin.after(column)))


@Kernel
def rotate(job: Rotation, item: int, scratch: View) -> None:
    """Apply RoPE to the first `2 * pairs` columns of `x` [tokens, heads, dim], and copy the other columns.

    A pair `(a, b)` becomes `(a * cos - b * sin, b * cos + a * sin)`. Its two columns are neighbours if `interleaved`,
    as in GPT-J, and otherwise lie `pairs` apart, as in GPT-NeoX. A work item is some consecutive tokens.
    """
    # Pair `n` has the columns `n * spread` and `n * spread + reach`.
    spread = 2 if job.interleaved else 1
    reach = 1 if job.interleaved else job.pairs

    buffers = _buffers(scratch, job.dim)
    cos_sin = buffers  # rows 0 and 1
    sides = buffers.row(2)  # 1 for a pair's first column, -1 for its second, and 0 for a column that is not rotated
    table_row = buffers.row(3)
    x = buffers.row(4)
    result = buffers.row(5)
    for column in range(0, job.dim, GRANULE):
        sides.after(column).store(zeros(1, GRANULE))
    for pair in range(job.pairs):
        sides[pair * spread] = 1.0
        sides[pair * spread + reach] = -1.0

    format = job.x.layout.format
    in_halves = 2 * job.pairs == job.dim and not job.interleaved
    halves_are_plain = in_halves and is_plain(job.x, format, job.pairs) and is_plain(job.out, format, job.pairs)
    first, stop = item_rows(job.share, item)
    for token in range(first, stop):
        position = token if job.positions.data.is_null else read_index(job.positions, token, 0)
        for which in range(2):
            table = job.cos if which == _COS else job.sin
            if halves_are_plain:
                read_row(table, position, 0, job.pairs, cos_sin.row(which))
            else:  # the general loop needs each pair's number under both of its columns
                read_row(table, position, 0, job.pairs, table_row)
                for pair in range(job.pairs):
                    cos_sin[which, pair * spread] = table_row[pair]
                    cos_sin[which, pair * spread + reach] = table_row[pair]
        for row in range(token * job.heads, (token + 1) * job.heads):
            if halves_are_plain:
                source = locate(job.x, row, 0)
                switch(format, FLOATS, _rotate_halves, source, cos_sin, job.pairs, locate(job.out, row, 0))
                continue
            read_row(job.x, row, 0, job.dim, x)
            for column in range(0, job.dim, GRANULE):
                own = x.after(column).load(GRANULE)
                side = sides.after(column).load(GRANULE)
                # These two loads may run into the buffers on either side of `x`. `side` discards all such lanes.
                before = x.after(column - reach).load(GRANULE)
                after = x.after(column + reach).load(GRANULE)
                rotated = _rotated(own, where(side > 0.0, -after, before), cos_sin.after(column))
                result.after(column).store(where(side.equals(0.0), own, rotated))
            write_row(job.out, row, 0, job.dim, result)


def norm_launches(x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> list[Launch]:
    shape = x.shape
    plan = plan_rows(shape)
    job = Norm.pack(share=plan.share, x=rows_of(x), weight=rows_of(weight), out=rows_of(out), eps=eps)
    scratch = _scratch_bytes(_NORM_BUFFERS, shape[-1])
    return [launch(normalise.address(), job, (x, weight, out), plan.items, plan.threads, scratch=scratch)]


def add_launches(x: np.ndarray, y: np.ndarray, scale: float, out: np.ndarray) -> list[Launch]:
    if x.shape == y.shape and x.flags.c_contiguous and y.flags.c_contiguous and out.flags.c_contiguous:
        # As one long row, the arrays are plain in all but their last part, whatever their shape.
        x, y, out = x.reshape(-1), y.reshape(-1), out.reshape(-1)
    *leading, columns = x.shape
    row_parts = -(-columns // _ADD_COLUMNS)
    part_columns = min(columns, _ADD_COLUMNS)
    plan = plan_rows((*leading, row_parts, part_columns))
    job = Sum.pack(
        share=plan.share,
        row_parts=row_parts,
        columns=columns,
        x=rows_of(x),
        y=rows_of(y, x.shape),
        scale=scale,
        out=rows_of(out),
    )
    scratch = _scratch_bytes(_ADD_BUFFERS, part_columns)
    return [launch(add_rows.address(), job, (x, y, out), plan.items, plan.threads, scratch=scratch)]


def rope_launch(
    x: np.ndarray, cos: np.ndarray, sin: np.ndarray, positions: np.ndarray | None, interleaved: bool, out: np.ndarray
) -> Launch:
    *tokens, heads, dim = x.shape
    plan = plan_rows((*tokens, heads * dim))
    job = Rotation.pack(
        share=plan.share,
        x=rows_of(x),
        out=rows_of(out),
        heads=heads,
        dim=dim,
        cos=rows_of(cos),
        sin=rows_of(sin),
        pairs=cos.shape[1],
        interleaved=interleaved,
        positions=NO_ROWS if positions is None else rows_of(positions[..., None]),
    )
    scratch = _scratch_bytes(_ROPE_BUFFERS, dim)
    return launch(rotate.address(), job, (x, cos, sin, positions, out), plan.items, plan.threads, scratch=scratch)
