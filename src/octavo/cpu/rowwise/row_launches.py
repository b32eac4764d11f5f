"""Sharing an array's rows out among work items."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import threads_for
from octavo.cpu.simd import Record, View, native, unrolled
from octavo.formats import U8, Format

_LEAST_ITEM_ELEMENTS = 1 << 14
_MOST_ITEMS_PER_THREAD = 8  # few large items are better than many small ones, as long runs of memory read faster
_WORK_PER_ELEMENT = 8
_PREFETCH_DISTANCE = 2048  # in bytes


class Share(Record):
    """How an array [rows, columns] is cut into work items of consecutive rows."""

    rows: int
    columns: int
    item_rows: int


class RowPlan(NamedTuple):
    """What a launch over an array's rows needs: a packed `Share` for its kernel, and its extent."""

    share: bytes
    items: int
    threads: int


@native
def item_rows(share: Share, item: int) -> tuple[int, int]:
    """Return the item's first row, and the row after its last."""
    return item * share.item_rows, min((item + 1) * share.item_rows, share.rows)


@unrolled
def streamed(element: Format, row: View, column: Any) -> View:
    """Return a view of the row from `column` on, and prefetch the memory that lies some way further on."""
    granule = row.cast(element).after(column)
    granule.cast(U8).after(_PREFETCH_DISTANCE).prefetch()
    return granule


def cut_into_items(rows: int, columns: int, available_threads: int) -> tuple[int, int, int]:
    """Return the rows in each work item, the count of items, and how many threads are worth waking."""
    per_item = 1 + max(_LEAST_ITEM_ELEMENTS // max(columns, 1), rows // (_MOST_ITEMS_PER_THREAD * available_threads))
    return per_item, -(-rows // per_item), threads_for(rows * columns * _WORK_PER_ELEMENT)


@lru_cache(maxsize=1024)
def _plan_rows(shape: tuple[int, ...], available_threads: int) -> RowPlan:
    rows = math.prod(shape[:-1])
    per_item, items, threads = cut_into_items(rows, shape[-1], available_threads)
    return RowPlan(Share.pack(rows=rows, columns=shape[-1], item_rows=per_item), items, threads)


def plan_rows(shape: tuple[int, ...]) -> RowPlan:
    """Cut an array of this shape into work items. Its rows lie along the last axis."""
    return _plan_rows(shape, thread_count())
