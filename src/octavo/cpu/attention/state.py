"""A row's softmax state, and the one merge that joins two of them.

A state is a row of floats: a granule of partial sums of the weights, the reference logit that the weights
are relative to, and the weighted sum of values. A view's stride is the length of its states.
"""

import math

import numpy as np

from octavo.cpu.rowwise.rows import Rows, write_row
from octavo.cpu.simd import GRANULE, View, fma, native, outlined, zeros
from octavo.cpu.simd.math import log, softmax_weight

REFERENCE = GRANULE
VALUES = 2 * GRANULE
LOWEST = float(np.finfo(np.float32).min)  # finite, so that subtracting it from a masked score gives no NaN
NEGATIVE_INFINITY = -math.inf


@outlined
def clear(state: View) -> None:
    for column in range(0, state.stride, GRANULE):
        state.after(column).store(zeros(1, GRANULE))
    state[REFERENCE] = LOWEST


@native
def set_logit(state: View, logit: float) -> None:
    """Make a cleared state stand for one key, whose value is whatever follows."""
    state[0], state[REFERENCE] = 1.0, logit


@outlined
def merge(total: View, part: View) -> None:
    """Add `part` into `total`. Merging an empty state, or into one, changes no bits."""
    reference = max(total[REFERENCE], part[REFERENCE])
    kept, added = softmax_weight(total[REFERENCE] - reference, 1.0), softmax_weight(part[REFERENCE] - reference, 1.0)
    for column in range(0, total.stride, GRANULE):
        merged = fma(part.after(column).load(GRANULE), added, total.after(column).load(GRANULE) * kept)
        total.after(column).store(merged)
    total[REFERENCE] = reference


@outlined
def finish(state: View, out: Rows, lse: View, index: int, value_dim: int) -> None:
    """Write row `index` of `out` and, unless it is null, of `lse`."""
    weight, values = state.load(GRANULE).sum(), state.after(VALUES)
    if weight != 0:
        for column in range(0, value_dim, GRANULE):
            values.after(column).store(values.after(column).load(GRANULE) / weight)
    write_row(out, index, 0, value_dim, values)
    if not lse.is_null:
        lse[index] = state[REFERENCE] + log(weight)
