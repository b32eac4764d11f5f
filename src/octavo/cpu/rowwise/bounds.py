"""Checking that a caller's indices are in range. A kernel does it, so that each replay of a graph checks them too."""

from collections.abc import Callable

import numpy as np

from octavo.cpu.rowwise.rows import Rows, read_index, rows_of
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Launch, check_launch
from octavo.cpu.simd import Record, View
from octavo.devices import Operand

_UNBOUNDED = 1 << 62


class Bounds(Record):
    indices: Rows  # [count, 1]
    count: int
    least: int
    stop: int


@Kernel
def check_indices(job: Bounds, item: int, scratch: View) -> int:
    """Return one more than the place of the first index that is out of range, or 0. It is a single work item."""
    for row in range(job.count):
        index = read_index(job.indices, row, 0)
        if index < job.least or index >= job.stop:
            return row + 1
    return 0


def bounds_checks(indices: Operand, least: int | None, stop: int, complaint: Callable[[int, int], str]) -> list[Launch]:
    """Make a launch that checks `least <= indices < stop`, or none if the indices are on a GPU.

    `complaint` words the error, given the place and the value of the first index that is out of range.
    """
    if not isinstance(indices, np.ndarray):
        return []
    job = Bounds.pack(
        indices=rows_of(indices[..., None]),
        count=indices.size,
        least=-_UNBOUNDED if least is None else least,
        stop=stop,
    )

    def explain(status: int) -> Exception:
        place = status - 1
        return ValueError(complaint(place, int(indices.flat[place])))

    return [check_launch(check_indices.address(), job, indices, explain)]
