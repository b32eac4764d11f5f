"""One row's online-softmax state, and the merge that joins two of them.

A state is a row of floats, and a view's stride is the length of its states:

| Columns | Contents |
| --- | --- |
| The first granule | Partial sums of the weights, one in each lane |
| `ROW_MAX` | The logit that the weights are relative to. It may lag the true maximum: see `softmax.py`. |
| From `VALUES` on | The accumulator: the weighted sum of the values |
"""

import math

import numpy as np

from octavo.cpu.rowwise.rows import Rows, write_row
from octavo.cpu.simd import GRANULE, View, fma, native, outlined, zeros
from octavo.cpu.simd.math import log, softmax_weight

ROW_MAX = GRANULE
VALUES = 2 * GRANULE
LOWEST = float(np.finfo(np.float32).min)  # finite, so that subtracting it from a masked score gives no NaN
NEGATIVE_INFINITY = -math.inf


@outlined
def clear(state: View) -> None:
    """Make a state stand for no keys."""
    for column in range(0, state.stride, GRANULE):
        state.after(column).store(zeros(1, GRANULE))
    state[ROW_MAX] = LOWEST


@native
def set_logit(state: View, logit: float) -> None:
    """Make a cleared state stand for one key with this logit and a value of zero, which is what a sink is."""
    state[0] = 1.0
    state[ROW_MAX] = logit


@outlined
def merge(total: View, part: View) -> None:
    """Add the state `part` into `total`. Merging an empty state, or into one, changes no bits."""
    row_max = max(total[ROW_MAX], part[ROW_MAX])
    total_factor = softmax_weight(total[ROW_MAX] - row_max, 1.0)
    part_factor = softmax_weight(part[ROW_MAX] - row_max, 1.0)
    for column in range(0, total.stride, GRANULE):
        merged = fma(part.after(column).load(GRANULE), part_factor, total.after(column).load(GRANULE) * total_factor)
        total.after(column).store(merged)
    total[ROW_MAX] = row_max


@outlined
def finish(state: View, out: Rows, lse: View, index: int, value_dim: int) -> None:
    """Normalise the accumulator in place, and write row `index` of `out` and, unless it is null, of `lse`."""
    denominator = state.load(GRANULE).sum()
    values = state.after(VALUES)
    if denominator != 0:
        for column in range(0, value_dim, GRANULE):
            values.after(column).store(values.after(column).load(GRANULE) / denominator)
    write_row(out, index, 0, value_dim, values)
    if not lse.is_null:
        lse[index] = state[ROW_MAX] + log(denominator)
