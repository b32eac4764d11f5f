"""Sharing an array's rows out among work items."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import SCRATCH_BYTES, Launch, launch, threads_for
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


@lru_cache(maxsize=1024)
def _plan_rows(shape: tuple[int, ...], available_threads: int) -> RowPlan:
    rows = math.prod(shape[:-1])
    columns = shape[-1]
    per_item = 1 + max(_LEAST_ITEM_ELEMENTS // max(columns, 1), rows // (_MOST_ITEMS_PER_THREAD * available_threads))
    return RowPlan(
        share=Share.pack(rows=rows, columns=columns, item_rows=per_item),
        items=-(-rows // per_item),
        threads=threads_for(rows * columns * _WORK_PER_ELEMENT),
    )


def plan_rows(shape: tuple[int, ...]) -> RowPlan:
    """Cut an array of this shape into work items. Its rows lie along the last axis."""
    return _plan_rows(shape, thread_count())


def row_launch(
    kernel: Kernel,
    record: type[Record],
    shape: tuple[int, ...],
    fields: tuple | dict[str, Any],
    arrays: object,
    trailer: bytes = b"",
    *,
    scratch: int = SCRATCH_BYTES,
) -> Launch:
    """Make a launch over the rows of an array of this shape.

    `record` starts with a `share`, and `fields` are its other fields, by name or in order. `trailer` follows it.
    """
    plan = plan_rows(shape)
    if isinstance(fields, tuple):
        fields = dict(zip(list(record.__annotations__)[1:], fields, strict=True))
    job = record.pack(share=plan.share, **fields) + trailer
    return launch(kernel.address(), job, arrays, plan.items, plan.threads, scratch=scratch)
