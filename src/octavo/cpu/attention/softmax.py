"""One step of the online softmax: from one row's scores for a block of keys to its weights."""

from octavo.cpu.attention.arguments import BLOCK, ScoreOptions
from octavo.cpu.attention.state import LOWEST, NEGATIVE_INFINITY, ROW_MAX
from octavo.cpu.rowwise.rows import read_row
from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import GRANULE, Record, View, fma, iota, maximum, native, outlined, unrolled, where
from octavo.cpu.simd.dots import Dot
from octavo.cpu.simd.math import softmax_weight, tanh

# A state's `row_max` rises only when a logit passes it by this much. That is rare, so few blocks have to find their
# maximum across the lanes and rescale the accumulator.
_HEADROOM = 8.0
PREFETCHED_BYTES = 8 * CACHE_LINE  # by each row: about what memory delivers while the row is exponentiated


class Row(Record):
    """What the softmax needs to know of one query head of one token."""

    index: int  # among all the call's rows: token * query heads + query head
    position: int  # in the whole sequence
    first_key: int  # the range of keys that it sees
    stop_key: int
    slope: float  # ALiBi's, or 0


@outlined
def bias(options: ScoreOptions, row: Row, start: int, count: int, padding: int, scores: View, spare: View) -> None:
    """Apply the scale, soft cap, ALiBi slope and mask, in place, to the scores of `count` keys from position `start`.

    The mask has `padding` columns before position 0. `spare` is room for a block of floats.
    """
    masked = not options.mask.data.is_null
    if masked:
        read_row(options.mask, row.index, padding + start, count, spare)
    for column in range(0, count, GRANULE):
        logits = scores.after(column).load(GRANULE) * options.scale
        if options.softcap:
            logits = tanh(logits * (1.0 / options.softcap)) * options.softcap
        if row.slope:
            distances = abs(iota(GRANULE).to_floats() + (start + column - row.position))
            logits = fma(distances, -row.slope, logits)
        if masked:
            mask = spare.after(column).load(GRANULE)
            # A mask of -inf replaces the logit. Adding it would leave a hidden key's NaN in place.
            logits = where(mask < LOWEST, mask, logits + mask)
        scores.after(column).store(logits)


@native
def hide_outside(scores: View, first: int, stop: int) -> None:
    """Set a block's scores to -inf, except in the columns from `first` to `stop`."""
    for column in range(0, BLOCK, GRANULE):
        keys = iota(GRANULE) + column
        visible = where(keys < stop, scores.after(column).load(GRANULE), NEGATIVE_INFINITY)
        scores.after(column).store(where(keys < first, NEGATIVE_INFINITY, visible))


@outlined
def _raise_row_max(state: View, row_max: float, scale: float) -> None:
    """Rescale a state's sums and accumulator, so that they are relative to a higher `row_max`."""
    if state.load(GRANULE).sum() != 0:
        factor = softmax_weight(state[ROW_MAX] - row_max, scale)
        for column in range(0, state.stride, GRANULE):
            state.after(column).store(state.after(column).load(GRANULE) * factor)
    state[ROW_MAX] = row_max


@unrolled
def _exponentiate(dot: Dot, scores: View, weights: View, state: View, scale: float, upcoming: View) -> None:
    for offset in range(0, PREFETCHED_BYTES, CACHE_LINE):
        upcoming.after(offset).prefetch()
    sums = state.load(GRANULE)
    row_max = state[ROW_MAX]
    for column in range(0, BLOCK, 2 * GRANULE):  # two granules at a time, to hide the polynomial's latency
        granules = softmax_weight(scores.after(column).with_stride(GRANULE).load_rows(2, GRANULE) - row_max, scale)
        dot.store_lhs(weights.after(column).with_stride(GRANULE), granules)
        sums += granules.row(0) + granules.row(1)
    state.store(sums)


@native
def weigh(dot: Dot, scores: View, weights: View, state: View, scale: float, upcoming: View) -> None:
    """Store a block's weights, exp((scores - row_max) * scale), and add them to the state's sums.

    The weights are stored as `dot` wants its left operand, and may overlay `scores`. The first `PREFETCHED_BYTES` of
    `upcoming` are prefetched meanwhile.
    """
    highest = scores.load(BLOCK).fold(maximum)
    if ((highest - state[ROW_MAX]) * scale > _HEADROOM).any():
        _raise_row_max(state, highest.max(), scale)
    _exponentiate(dot, scores, weights, state, scale, upcoming)
