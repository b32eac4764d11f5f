"""From each query head's scores to a head_group's best pages."""

import math

from octavo.cpu.kv.batches import Entry, entry_of
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.simd import GRANULE, Record, Tile, View, fma, full, iota, maximum, native, unrolled, where, zeros
from octavo.cpu.simd.emit import INT32
from octavo.cpu.simd.math import rough_exp
from octavo.cpu.sparse.arguments import Choice, Retrieval, Search, choice_of, chosen_columns
from octavo.cpu.sparse.recall import promote, remember
from octavo.formats import F32, I32

_LEAST, _MOST = -(1 << 31), (1 << 31) - 1


class Narrowing(Record):
    search: Retrieval
    rescored: int  # the scores are those of the candidates, rather than of every page
    final: int


@native
def _as_weights(scores: View, count: int) -> float:
    """Exponentiate in place, and return the sum. Whatever pads the last granule counts for nothing."""
    for place in range(count, (count + GRANULE - 1) & -GRANULE):
        scores[place] = -math.inf
    highest, total = full(-math.inf, GRANULE), zeros(1, GRANULE)
    for place in range(0, count, GRANULE):
        highest = maximum(scores.after(place).load(GRANULE), highest)
    top = highest.max()
    for place in range(0, count, GRANULE):
        weights = rough_exp(scores.after(place).load(GRANULE), top)
        scores.after(place).store(weights)
        total += weights
    return total.sum()


@native
def _add_up(job: Retrieval, entry: Entry, search: Search, head_group: int, count: int, normalised: bool) -> View:
    """The head_group's scores, in the place of its first query's."""
    group = job.query_heads // job.policy.head_groups
    sums = search.scores.after(head_group * group * search.stride)
    for row in range(entry.tokens * group):
        scores = sums.after((row // group * job.query_heads + row % group) * search.stride)
        factor = 1.0 / _as_weights(scores, count) if normalised else 1.0
        for place in range(0, count, GRANULE):
            so_far = sums.after(place).load(GRANULE) if row else zeros(1, GRANULE)
            sums.after(place).store(fma(scores.after(place).load(GRANULE), factor, so_far))
    return sums


@unrolled
def _ranks(numbers: Tile) -> Tile:
    """Integers in the same order. A NaN has one too, so every choice is of real pages."""
    bits = numbers.reinterpret(INT32)
    return where(bits < 0, bits ^ _MOST, bits)


@native
def _count_above(ranks: View, count: int, threshold: int) -> int:
    counts = iota(GRANULE) * 0
    for place in range(0, count, GRANULE):
        counts = where(ranks.after(place).load(GRANULE) > threshold, counts + 1, counts)
    return counts.sum()


@native
def _keep_best(columns: View, ranks: View, count: int, kept: int) -> None:
    """Move the best columns to the front, in their order. Ties go to the earliest."""
    for place in range(count, count + GRANULE):
        ranks[place] = _LEAST
    low, high = _LEAST, _MOST  # the least threshold that at most `kept` are above
    while low < high:
        middle = (low + high) >> 1
        low, high = (low, middle) if _count_above(ranks, count, middle) <= kept else (middle + 1, high)
    ties, taken = kept - _count_above(ranks, count, low), 0
    for place in range(count):
        tied = ranks[place] == low and ties > 0
        columns[taken] = columns[place]
        taken, ties = taken + ((ranks[place] > low) | tied), ties - tied


@native
def _demote_unlisted(job: Retrieval, choice: Choice, head_group: int, columns: View, ranks: View, count: int) -> None:
    usable = not choice.shortlisted.is_null and choice.shortlists == job.policy.head_groups
    for place in range(count if usable else 0):
        if columns[place] < choice.known and not choice.shortlisted[columns[place] * choice.shortlists + head_group]:
            ranks[place] = _LEAST


@native
def _choose(narrowing: Narrowing, entry: Entry, search: Search, head_group: int, columns: View, spare: View) -> None:
    """Leave in `columns` the first pages, the best of the rest, and the window's full pages."""
    job, recent = narrowing.search, search.full_pages - search.window
    rest = search.candidates if narrowing.rescored else search.window - search.first
    kept, count = search.picks if narrowing.final else search.candidates, search.first + rest + recent
    for column in range(0 if narrowing.rescored else count):
        columns[column] = column
    normalised = job.policy.normalised != 0 or narrowing.rescored != 0
    sums = _add_up(job, entry, search, head_group, count, normalised).after(search.first)
    choice = choice_of(entry, job.policy.slot)
    if job.policy.recalls and narrowing.rescored:
        remember(choice, search, head_group, columns.after(search.first), sums, spare)
    for place in range(0, rest, GRANULE):
        sums.cast(I32).after(place).store(_ranks(sums.after(place).load(GRANULE)))
    if job.policy.recalls and not narrowing.final:
        promote(choice, search, head_group, sums.cast(I32))
    _demote_unlisted(job, choice_of(entry, job.layer), head_group, columns.after(search.first), sums.cast(I32), rest)
    _keep_best(columns.after(search.first), sums.cast(I32), rest, kept)
    for number in range(recent):
        columns[search.first + kept + number] = search.window + number


@Kernel
def narrow_pages(narrowing: Narrowing, item: int, scratch: View) -> None:
    job = narrowing.search
    sequence, head_group, size = (
        item // job.policy.head_groups,
        item % job.policy.head_groups,
        job.pages.geometry.page_size,
    )
    entry, narrowed = entry_of(job.batch, sequence), entry_of(job.narrowed, sequence)
    search = Search.at(job.searches)[sequence]
    if narrowed.columns.is_null:
        return
    columns, table = (
        narrowed.columns.after(head_group * search.stride),
        narrowed.table.after(head_group * search.stride),
    )
    if search.fresh:
        _choose(narrowing, entry, search, head_group, columns, table.cast(F32))
    if narrowing.final:
        own = choice_of(entry, job.policy.slot)
        chosen = columns if search.fresh else chosen_columns(choice_of(entry, job.policy.source_slot), head_group)
        for place in range(own.count):
            chosen_columns(own, head_group)[place] = columns[place] = chosen[place]
        for place in range((narrowed.length + size - 1) // size):
            columns[place] = columns[place] if place < own.count else own.window + place - own.count
            table[place] = entry.table[columns[place]]
