"""Checking that indices are in range, each time that a call runs."""

from collections.abc import Callable

import numpy as np

from octavo.cpu.rowwise.rows import Rows, read_index, rows_of
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Launch, check_launch
from octavo.cpu.simd import Record, View
from octavo.devices import Operand

_UNBOUNDED = 1 << 62


class Bounds(Record):
    indices: Rows
    count: int
    least: int
    stop: int


@Kernel
def check_indices(job: Bounds, item: int, scratch: View) -> int:
    """The status is one more than the first row that is out of bounds."""
    for row in range(job.count):
        index = read_index(job.indices, row, 0)
        if index < job.least or index >= job.stop:
            return row + 1
    return 0


def bounds_checks(indices: Operand, least: int | None, stop: int, complaint: Callable[[int, int], str]) -> list[Launch]:
    """Check that `least <= indices < stop`, unless they are on a GPU.

    `complaint` gets the first that is not: its place and its value.
    """
    if not isinstance(indices, np.ndarray):
        return []
    job = Bounds.pack(rows_of(indices[..., None]), indices.size, -_UNBOUNDED if least is None else least, stop)

    def explain(status: int) -> Exception:
        return ValueError(complaint(status - 1, int(indices.flat[status - 1])))

    return [check_launch(check_indices.address(), job, indices, explain)]
