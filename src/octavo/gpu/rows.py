"""Callers' tensors, of any strides, seen as rows along their last axis. The rows are numbered in C order."""

from functools import lru_cache
from typing import TypeAlias

import torch
import triton
import triton.language as tl

from octavo.arrays import row_axes

# A flat tuple: (tensor, column stride, count and stride of each inner axis from the innermost out, outermost stride).
# It cannot be nested, as Triton 3.6 loses the constants in nested arguments.
Rows: TypeAlias = tl.tuple


@lru_cache(maxsize=1024)
def _layout(own_shape: tuple[int, ...], strides: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    column_stride, axes = row_axes(own_shape, strides, shape)
    *inner, (_, outermost) = axes or [[0, 0]]
    return column_stride, *(number for axis in inner for number in axis), outermost


def rows_of(tensor: torch.Tensor, shape: tuple[int, ...] = ()) -> Rows:
    """Describe the tensor as `Rows`, broadcast to `shape` if that is given."""
    return tensor, *_layout(tensor.shape, tensor.stride(), shape or tensor.shape)


@triton.jit
def locate(rows: Rows, index: tl.tensor) -> tl.tensor:
    """Return pointers to the first elements of these rows."""
    pointers = rows[0]
    for axis in tl.static_range(2, len(rows) - 1, 2):
        pointers += (index % rows[axis]).to(tl.int64) * rows[axis + 1]
        index //= rows[axis]
    return pointers + index.to(tl.int64) * rows[len(rows) - 1]


@triton.jit
def column_offsets(rows: Rows, columns: tl.tensor) -> tl.tensor:
    return columns.to(tl.int64) * rows[1]


@triton.jit
def cells(rows: Rows, index: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Return pointers [rows, columns] to these columns of these rows."""
    return locate(rows, index)[:, None] + column_offsets(rows, columns)[None, :]


@triton.jit
def row_cells(rows: Rows, index: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Return pointers [columns] to these columns of one row."""
    return locate(rows, index) + column_offsets(rows, columns)
