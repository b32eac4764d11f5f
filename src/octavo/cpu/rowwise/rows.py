"""Callers' arrays, of any float format and any strides, read and written a row at a time as fp32.

The format is a run-time value here, so that it does not multiply the kernels' compiled variants.
"""

from functools import lru_cache
from typing import Annotated

import numpy as np

from octavo.arrays import row_axes
from octavo.cpu.runtime.memory import CACHE_LINE, address_of
from octavo.cpu.simd import GRANULE, Bytes, Record, View, native, outlined, switch, unrolled, zeros
from octavo.formats import F32, FLOATS, I32, I64, MASKS, Format

_FORMAT_NUMBERS = {element.dtype: number for number, element in enumerate(MASKS)}
_MOST_AXES = 8  # that cannot be joined with a neighbour


class Axis(Record):
    count: int  # or 0 for the outermost
    stride: int  # in bytes


class Layout(Record):
    format: int  # an index into MASKS; or -1, for elements that are never decoded
    element_bytes: int
    column_stride: int
    axes: Annotated[Axis, _MOST_AXES - 1]  # the innermost first; rows are numbered in C order over them


class Rows(Record):
    data: Bytes
    layout: Layout


NO_ROWS = bytes(Rows.size)


def format_number(dtype: np.dtype) -> int:
    return _FORMAT_NUMBERS.get(dtype, -1)


@unrolled
def number_of(element: Format) -> int:
    return format_number(element.dtype)


@lru_cache(maxsize=1024)
def _layout(dtype: np.dtype, own: tuple[int, ...], strides: tuple[int, ...], shape: tuple[int, ...]) -> bytes:
    column_stride, axes = row_axes(own, strides, shape)
    if len(axes) >= _MOST_AXES:
        raise ValueError(f"an array of shape {shape} has over {_MOST_AXES} unevenly strided axes; copy it first")
    return Layout.pack(format_number(dtype), dtype.itemsize, column_stride, b"".join(Axis.pack(*axis) for axis in axes))


def rows_of(array: np.ndarray, shape: tuple[int, ...] = ()) -> bytes:
    """A packed `Rows`, whose rows lie along the last axis of the array, broadcast to `shape` if that is given."""
    own = array.shape
    return Rows.pack(address_of(array), _layout(array.dtype, own, array.strides, shape or own))


@native
def locate(rows: Rows, index: int, column: int) -> View:
    axis, offset = rows.layout.axes, column * rows.layout.column_stride
    while axis.count:
        offset += index % axis.count * axis.stride
        index, axis = index // axis.count, axis[1]
    return rows.data.after(offset + index * axis.stride)


@native
def _decode(element: Format, source: View, stride: int, count: int, row: View) -> None:
    if count % GRANULE:
        row.after(count & -GRANULE).store(zeros(1, GRANULE))
    if stride == element.bytes and count >= GRANULE:
        for column in range(0, count, GRANULE):
            first = min(column, count - GRANULE)  # the last granule overlaps the one before, if it has to
            row.after(first).store(source.cast(element).after(first).load(GRANULE))
    else:
        for column in range(count):
            row[column] = source.after(column * stride).cast(element)[0]


@native
def _encode(element: Format, destination: View, stride: int, count: int, row: View) -> None:
    if stride == element.bytes and count >= GRANULE:
        for column in range(0, count, GRANULE):
            first = min(column, count - GRANULE)
            destination.cast(element).after(first).store(row.after(first).load(GRANULE))
    else:
        for column in range(count):
            destination.after(column * stride).cast(element)[0] = row[column]


@outlined
def read_row(rows: Rows, index: int, first: int, count: int, row: View) -> None:
    """Put `count` columns of a row, from column `first` on, in `row`. Zeros pad them to whole granules."""
    switch(rows.layout.format, MASKS, _decode, locate(rows, index, first), rows.layout.column_stride, count, row)


@outlined
def write_row(rows: Rows, index: int, first: int, count: int, row: View) -> None:
    switch(rows.layout.format, FLOATS, _encode, locate(rows, index, first), rows.layout.column_stride, count, row)


@outlined
def prefetch_row(rows: Rows, index: int, count: int) -> None:
    """Start to fetch a contiguous row's first `count` columns. Any index is safe."""
    start = locate(rows, index, 0)
    for offset in range(0, count * min(rows.layout.column_stride, F32.bytes), CACHE_LINE):
        start.after(offset).prefetch()


@native
def is_plain(rows: Rows, format: int, count: int) -> bool:
    """Whether `count` columns are whole, contiguous granules of this format, which a kernel can work on in place."""
    layout = rows.layout
    return layout.format == format and layout.column_stride == layout.element_bytes and not count % GRANULE


@native
def read_number(rows: Rows, index: int, spare: View) -> float:
    """The first element of a row. `spare` is room for one granule."""
    read_row(rows, index, 0, 1, spare)
    return spare[0]


@native
def read_index(rows: Rows, index: int, column: int) -> int:
    """One element of an int32 or int64 array."""
    stored = locate(rows, index, column)
    return stored.cast(I64)[0] if rows.layout.element_bytes == I64.bytes else stored.cast(I32)[0]


@native
def write_index(rows: Rows, index: int, column: int, number: int) -> None:
    stored = locate(rows, index, column)
    if rows.layout.element_bytes == I64.bytes:
        stored.cast(I64)[0] = number
    else:
        stored.cast(I32)[0] = number


@native
def copy_bytes(destination: View, source: View, count: int) -> None:
    for offset in range(0, count & -64, 64):
        destination.after(offset).copy_block(source.after(offset), 64)
    for offset in range(count & -64, count & -16, 16):
        destination.after(offset).copy_block(source.after(offset), 16)
    for offset in range(count & -16, count):
        destination.after(offset).copy_element(source.after(offset))


@native
def _encode_in_place(element: Format, row: View, count: int) -> None:
    for column in range(0, count, GRANULE):
        row.cast(element).after(column).store(row.after(column).load(GRANULE))


@outlined
def _copy_row(rows: Rows, index: int, count: int, padded: int, format: int, spare: View) -> None:
    if rows.layout.format != format:
        read_row(rows, index, 0, count, spare.cast(F32))
        switch(format, FLOATS, _encode_in_place, spare.cast(F32), count)
        return
    source, size, stride = locate(rows, index, 0), rows.layout.element_bytes, rows.layout.column_stride
    run = count if stride == size else 1
    for column in range(0, count, run):
        copy_bytes(spare.after(column * size), source.after(column * stride), run * size)
    for offset in range(count * size, padded * size):
        spare[offset] = 0


@native
def stored_row(rows: Rows, index: int, count: int, padded: int, format: int, spare: View) -> View:
    """A row's bytes, contiguous, in the format with this number, and padded with zeros by less than a granule.

    They are the caller's own if those will do, or else in `spare`. Bits change only if the format does.
    """
    layout = rows.layout
    if layout.format == format and layout.column_stride == layout.element_bytes and count == padded:
        return locate(rows, index, 0)
    _copy_row(rows, index, count, padded, format, spare)
    return spare
