"""Sharing an array's rows out among work items."""

import math
from typing import Any

from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import Launch, launch, threads_for
from octavo.cpu.simd import Record, View, native, unrolled
from octavo.formats import U8, Format

_ITEM_ELEMENTS = 1 << 14  # at least
_ITEMS_PER_THREAD = 8  # at most, as long runs of memory read faster
_WORK_PER_ELEMENT = 8
_BYTES_AHEAD = 2048  # of prefetches


class Share(Record):
    rows: int
    columns: int
    item_rows: int


@native
def item_rows(share: Share, item: int) -> tuple[int, int]:
    return item * share.item_rows, min((item + 1) * share.item_rows, share.rows)


@unrolled
def streamed(element: Format, row: View, column: Any) -> View:
    """A granule of a row, with what lies some way after it on its way."""
    granule = row.cast(element).after(column)
    granule.cast(U8).after(_BYTES_AHEAD).prefetch()
    return granule


def row_launch(
    kernel: Kernel, record: type[Record], shape: tuple[int, ...], fields: tuple, arrays: object, trailer: bytes = b""
) -> Launch:
    """A launch over the rows of an array of this shape. `fields` are those of `record` after its `Share`."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    per_item = 1 + max(_ITEM_ELEMENTS // (columns or 1), rows // (_ITEMS_PER_THREAD * thread_count()))
    threads = threads_for(rows * columns * _WORK_PER_ELEMENT)
    share, items = Share.pack(rows, columns, per_item), -(-rows // per_item)
    return launch(kernel.address(), record.pack(share, *fields) + trailer, arrays, items, threads)
