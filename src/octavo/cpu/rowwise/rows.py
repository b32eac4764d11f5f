"""Reading and writing callers' arrays, of any float format and any strides, a row at a time as fp32.

An array's format is a run-time value here, so that it does not multiply the number of kernels to compile.
"""

from functools import lru_cache
from typing import Annotated

import numpy as np

from octavo.arrays import row_axes
from octavo.cpu.runtime.memory import CACHE_LINE, address_of
from octavo.cpu.simd import GRANULE, Bytes, Record, View, native, outlined, switch, unrolled, zeros
from octavo.formats import F32, FLOATS, I32, I64, MASKS, Format

_FORMAT_NUMBERS = {element.dtype: number for number, element in enumerate(MASKS)}
_MOST_AXES = 8  # counted after evenly strided neighbours have been joined into one


class Axis(Record):
    count: int  # 0 marks the outermost axis, which ends the list
    stride: int  # in bytes


class Layout(Record):
    format: int  # an index into MASKS; or -1, for elements that are never decoded
    element_bytes: int
    column_stride: int  # in bytes
    axes: Annotated[Axis, _MOST_AXES - 1]  # all but the last axis of the array, the innermost first


class Rows(Record):
    """A strided array, seen as rows along its last axis. The rows are numbered in C order."""

    data: Bytes
    layout: Layout


NO_ROWS = bytes(Rows.size)  # stands for an optional array that is absent; its `data` is null


def format_number(dtype: np.dtype) -> int:
    """Return the number by which kernels know this format at run time, as in `Layout.format`."""
    return _FORMAT_NUMBERS.get(dtype, -1)


@unrolled
def number_of(element: Format) -> int:
    return format_number(element.dtype)


@lru_cache(maxsize=1024)
def _layout(dtype: np.dtype, own_shape: tuple[int, ...], strides: tuple[int, ...], shape: tuple[int, ...]) -> bytes:
    column_stride, axes = row_axes(own_shape, strides, shape)
    if len(axes) >= _MOST_AXES:
        raise ValueError(f"an array of shape {shape} has over {_MOST_AXES} unevenly strided axes; copy it first")
    return Layout.pack(
        format=format_number(dtype),
        element_bytes=dtype.itemsize,
        column_stride=column_stride,
        axes=b"".join(Axis.pack(count=count, stride=stride) for count, stride in axes),
    )


def rows_of(array: np.ndarray, shape: tuple[int, ...] = ()) -> bytes:
    """Pack a `Rows` for the array, which is broadcast to `shape` if that is given."""
    own_shape = array.shape
    return Rows.pack(data=address_of(array), layout=_layout(array.dtype, own_shape, array.strides, shape or own_shape))


@native
def locate(rows: Rows, index: int, column: int) -> View:
    """Return where this column of row `index` lies."""
    axis = rows.layout.axes[0]
    offset = column * rows.layout.column_stride
    while axis.count:
        offset += index % axis.count * axis.stride
        index //= axis.count
        axis = axis[1]  # the next element of `axes`
    return rows.data.after(offset + index * axis.stride)


@native
def _decode(element: Format, source: View, stride: int, count: int, row: View) -> None:
    """Convert `count` elements, which lie `stride` bytes apart, into fp32 in `row`."""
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
    """Convert `count` fp32 numbers from `row` into elements that lie `stride` bytes apart."""
    if stride == element.bytes and count >= GRANULE:
        for column in range(0, count, GRANULE):
            first = min(column, count - GRANULE)
            destination.cast(element).after(first).store(row.after(first).load(GRANULE))
    else:
        for column in range(count):
            destination.after(column * stride).cast(element)[0] = row[column]


@outlined
def read_row(rows: Rows, index: int, first: int, count: int, row: View) -> None:
    """Read `count` columns of row `index`, from column `first` on, into `row`. Zeros pad them to whole granules."""
    switch(rows.layout.format, MASKS, _decode, locate(rows, index, first), rows.layout.column_stride, count, row)


@outlined
def write_row(rows: Rows, index: int, first: int, count: int, row: View) -> None:
    """Write `count` fp32 numbers from `row` to row `index`, from column `first` on."""
    switch(rows.layout.format, FLOATS, _encode, locate(rows, index, first), rows.layout.column_stride, count, row)


@outlined
def prefetch_row(rows: Rows, index: int, count: int) -> None:
    """Prefetch the first `count` columns of a contiguous row. Any index is safe."""
    start = locate(rows, index, 0)
    for offset in range(0, count * min(rows.layout.column_stride, F32.bytes), CACHE_LINE):
        start.after(offset).prefetch()


@native
def is_plain(rows: Rows, format: int, count: int) -> bool:
    """Whether `count` columns are whole, contiguous granules of this format, which a kernel can use where they lie."""
    layout = rows.layout
    return layout.format == format and layout.column_stride == layout.element_bytes and not count % GRANULE


@native
def read_number(rows: Rows, index: int, spare: View) -> float:
    """Return the first element of a row. `spare` is room for one granule of fp32."""
    read_row(rows, index, 0, 1, spare)
    return spare[0]


@native
def read_index(rows: Rows, index: int, column: int) -> int:
    """Return one element of an int32 or int64 array."""
    stored = locate(rows, index, column)
    return stored.cast(I64)[0] if rows.layout.element_bytes == I64.bytes else stored.cast(I32)[0]


@native
def write_index(rows: Rows, index: int, column: int, number: int) -> None:
    """Set one element of an int32 or int64 array."""
    stored = locate(rows, index, column)
    if rows.layout.element_bytes == I64.bytes:
        stored.cast(I64)[0] = number
    else:
        stored.cast(I32)[0] = number


@native
def copy_bytes(destination: View, source: View, count: int) -> None:
    """Copy exactly `count` bytes: in blocks of 64, then in blocks of 16, and then one at a time."""
    for offset in range(0, count & -64, 64):
        destination.after(offset).copy_block(source.after(offset), 64)
    for offset in range(count & -64, count & -16, 16):
        destination.after(offset).copy_block(source.after(offset), 16)
    for offset in range(count & -16, count):
        destination.after(offset).copy_element(source.after(offset))


@native
def _encode_in_place(element: Format, row: View, count: int) -> None:
    """Overwrite a row of fp32 with the same numbers in `element`, which is never wider."""
    for column in range(0, count, GRANULE):
        row.cast(element).after(column).store(row.after(column).load(GRANULE))


@outlined
def _copy_row(rows: Rows, index: int, count: int, padded: int, format: int, spare: View) -> None:
    """Copy a row into `spare`, in the form that `stored_row` promises."""
    if rows.layout.format != format:
        read_row(rows, index, 0, count, spare.cast(F32))
        switch(format, FLOATS, _encode_in_place, spare.cast(F32), count)
        return
    source = locate(rows, index, 0)
    size = rows.layout.element_bytes
    stride = rows.layout.column_stride
    run = count if stride == size else 1  # how many elements are contiguous
    for column in range(0, count, run):
        copy_bytes(spare.after(column * size), source.after(column * stride), run * size)
    for offset in range(count * size, padded * size):
        spare[offset] = 0


@native
def stored_row(rows: Rows, index: int, count: int, padded: int, format: int, spare: View) -> View:
    """Return a row's `count` elements as contiguous bytes in the format numbered `format`, padded with zeros.

    `padded` is the length with the padding, which is less than a granule. If the caller's row has that form already it
    is returned where it lies, and otherwise it is copied into `spare`. Bits change only if the format does.
    """
    layout = rows.layout
    if layout.format == format and layout.column_stride == layout.element_bytes and count == padded:
        return locate(rows, index, 0)
    _copy_row(rows, index, count, padded, format, spare)
    return spare
