"""From one row's scores for a block of keys to its weights."""

from octavo.cpu.attention.arguments import BLOCK, Options
from octavo.cpu.attention.state import LOWEST, NEGATIVE_INFINITY, REFERENCE
from octavo.cpu.rowwise.rows import read_row
from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import GRANULE, Record, View, fma, iota, maximum, native, outlined, unrolled, where
from octavo.cpu.simd.dots import Dot
from octavo.cpu.simd.math import softmax_weight, tanh

# The reference moves only when a logit passes it by this much. That is rare, so few blocks need a row's maximum.
_HEADROOM = 8.0
PREFETCHED_BYTES = 8 * CACHE_LINE  # by each row: about what memory delivers while the row is weighed


class Row(Record):
    index: int  # among all the call's rows
    position: int
    first_key: int
    stop_key: int
    slope: float


@outlined
def bias(options: Options, row: Row, start: int, count: int, padding: int, scores: View, spare: View) -> None:
    """Scale, cap, slope and mask the scores of `count` keys from `start` on. The mask has `padding` columns first."""
    masked = not options.mask.data.is_null
    if masked:
        read_row(options.mask, row.index, padding + start, count, spare)
    for column in range(0, count, GRANULE):
        logits = scores.after(column).load(GRANULE) * options.scale
        if options.softcap:
            logits = tanh(logits * (1.0 / options.softcap)) * options.softcap
        if row.slope:
            logits = fma(abs(iota(GRANULE).to_floats() + (start + column - row.position)), -row.slope, logits)
        if masked:
            mask = spare.after(column).load(GRANULE)
            logits = where(mask < LOWEST, mask, logits + mask)  # chosen, not added, to hide a NaN
        scores.after(column).store(logits)


@native
def hide_outside(scores: View, first: int, stop: int) -> None:
    for column in range(0, BLOCK, GRANULE):
        keys = iota(GRANULE) + column
        visible = where(keys < stop, scores.after(column).load(GRANULE), NEGATIVE_INFINITY)
        scores.after(column).store(where(keys < first, NEGATIVE_INFINITY, visible))


@outlined
def _raise_reference(state: View, reference: float, scale: float) -> None:
    if state.load(GRANULE).sum() != 0:
        factor = softmax_weight(state[REFERENCE] - reference, scale)
        for column in range(0, state.stride, GRANULE):
            state.after(column).store(state.after(column).load(GRANULE) * factor)
    state[REFERENCE] = reference


@unrolled
def _exponentiate(dot: Dot, scores: View, weights: View, state: View, scale: float, upcoming: View) -> None:
    for offset in range(0, PREFETCHED_BYTES, CACHE_LINE):
        upcoming.after(offset).prefetch()
    sums, reference = state.load(GRANULE), state[REFERENCE]
    for column in range(0, BLOCK, 2 * GRANULE):  # two at a time, to hide the polynomial's latency
        granules = softmax_weight(scores.after(column).with_stride(GRANULE).load_rows(2, GRANULE) - reference, scale)
        dot.store_left(weights.after(column).with_stride(GRANULE), granules)
        sums += granules.row(0) + granules.row(1)
    state.store(sums)


@native
def weigh(dot: Dot, scores: View, weights: View, state: View, scale: float, upcoming: View) -> None:
    """Store exp((scores - reference) * scale), and add it to the state's sums. `weights` may overlay `scores`."""
    highest = scores.load(BLOCK).fold(maximum)
    if ((highest - state[REFERENCE]) * scale > _HEADROOM).any():
        _raise_reference(state, highest.max(), scale)
    _exponentiate(dot, scores, weights, state, scale, upcoming)
