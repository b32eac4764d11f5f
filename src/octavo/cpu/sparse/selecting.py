"""Top-k selection: from each query head's scores to a head group's best pages."""

import math

from octavo.cpu.kv.batches import Entry, entry_of
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.simd import GRANULE, Record, Tile, View, fma, full, iota, maximum, native, unrolled, where, zeros
from octavo.cpu.simd.emit import INT32
from octavo.cpu.simd.math import rough_exp
from octavo.cpu.sparse.arguments import Choice, Selection, SequencePlan, choice_of, chosen_columns
from octavo.cpu.sparse.recall import promote, remember
from octavo.formats import F32, I32

_LOWEST_RANK = -(1 << 31)
_HIGHEST_RANK = (1 << 31) - 1


class Round(Record):
    """The arguments of one launch of `select_pages`."""

    job: Selection
    rescored: int  # whether the scores are the candidates', from their sketches, rather than every page's estimates
    final: int  # whether it selects the picks, rather than the candidates


@native
def _exponentiate(scores: View, count: int) -> float:
    """Replace scores with `exp(score - highest)`, and return the sum. The last granule's padding counts for nothing."""
    for place in range(count, (count + GRANULE - 1) & -GRANULE):
        scores[place] = -math.inf
    highest = full(-math.inf, GRANULE)
    for place in range(0, count, GRANULE):
        highest = maximum(scores.after(place).load(GRANULE), highest)
    row_max = highest.max()
    total = zeros(1, GRANULE)
    for place in range(0, count, GRANULE):
        weights = rough_exp(scores.after(place).load(GRANULE), row_max)
        scores.after(place).store(weights)
        total += weights
    return total.sum()


@native
def _add_up(job: Selection, entry: Entry, plan: SequencePlan, head_group: int, count: int, normalised: bool) -> View:
    """Add up the first `count` scores of a head group's queries or, if `normalised`, their softmaxes.

    The sums, which are returned, overwrite the scores of its first query.
    """
    group = job.query_heads // job.policy.head_groups
    sums = plan.scores.after(head_group * group * plan.stride)
    for row in range(entry.tokens * group):
        scores = sums.after((row // group * job.query_heads + row % group) * plan.stride)
        factor = 1.0 / _exponentiate(scores, count) if normalised else 1.0
        for place in range(0, count, GRANULE):
            so_far = sums.after(place).load(GRANULE) if row else zeros(1, GRANULE)
            sums.after(place).store(fma(scores.after(place).load(GRANULE), factor, so_far))
    return sums


@unrolled
def _ranks(numbers: Tile) -> Tile:
    """Integers that are ordered as the floats are. A NaN has one too, so a selection is always of real pages."""
    bits = numbers.reinterpret(INT32)
    return where(bits < 0, bits ^ _HIGHEST_RANK, bits)


@native
def _count_above(ranks: View, count: int, threshold: int) -> int:
    counts = iota(GRANULE) * 0
    for place in range(0, count, GRANULE):
        counts = where(ranks.after(place).load(GRANULE) > threshold, counts + 1, counts)
    return counts.sum()


@native
def _keep_best(columns: View, ranks: View, count: int, kept: int) -> None:
    """Move the `kept` best of `count` columns to the front, without changing their order. Ties go to the earliest."""
    for place in range(count, count + GRANULE):
        ranks[place] = _LOWEST_RANK
    # Bisect for the lowest threshold that at most `kept` ranks are above.
    low = _LOWEST_RANK
    high = _HIGHEST_RANK
    while low < high:
        middle = (low + high) >> 1
        if _count_above(ranks, count, middle) <= kept:
            high = middle
        else:
            low = middle + 1
    ties = kept - _count_above(ranks, count, low)  # how many that equal the threshold are still wanted
    taken = 0
    for place in range(count):  # every column is copied, since a branch on its rank could not be predicted
        tied = ranks[place] == low and ties > 0
        columns[taken] = columns[place]
        taken += 1 if (ranks[place] > low) | tied else 0
        ties -= 1 if tied else 0


@native
def _demote_unlisted(job: Selection, choice: Choice, head_group: int, columns: View, ranks: View, count: int) -> None:
    """Give the lowest rank to the prompt's pages that are not on the head group's shortlist, if it has one."""
    if choice.shortlisted.is_null or choice.shortlists != job.policy.head_groups:
        return
    for place in range(count):
        if columns[place] < choice.known and not choice.shortlisted[columns[place] * choice.shortlists + head_group]:
            ranks[place] = _LOWEST_RANK


@native
def _choose(this_round: Round, entry: Entry, plan: SequencePlan, head_group: int, columns: View, spare: View) -> None:
    """Leave in `columns` the first pages, the best of the contenders, and the window's full pages.

    The contenders are the candidates if those have been rescored, and otherwise all the pages between the other two
    parts. `spare` is room for a float for each.
    """
    job = this_round.job
    contenders = plan.candidates if this_round.rescored else plan.window - plan.first
    kept = plan.picks if this_round.final else plan.candidates
    window_pages = plan.full_pages - plan.window
    scored = plan.first + contenders + window_pages
    if not this_round.rescored:
        for column in range(scored):
            columns[column] = column
    normalised = job.policy.normalised != 0 or this_round.rescored != 0
    sums = _add_up(job, entry, plan, head_group, scored, normalised).after(plan.first)
    contending_columns = columns.after(plan.first)
    choice = choice_of(entry, job.policy.slot)
    if job.policy.recalls and this_round.rescored:
        remember(choice, plan, head_group, contending_columns, sums, spare)

    ranks = sums.cast(I32)
    for place in range(0, contenders, GRANULE):
        ranks.after(place).store(_ranks(sums.after(place).load(GRANULE)))
    if job.policy.recalls and not this_round.final:
        promote(choice, plan, head_group, ranks)
    _demote_unlisted(job, choice_of(entry, job.layer), head_group, contending_columns, ranks, contenders)
    _keep_best(contending_columns, ranks, contenders, kept)
    for number in range(window_pages):
        columns[plan.first + kept + number] = plan.window + number


@Kernel
def select_pages(this_round: Round, item: int, scratch: View) -> None:
    """Select a head group's best pages from `plan.scores`, and list them in the selected batch's `columns`.

    The final round also records them in the sequence's `Choice`, appends the window, and writes the page table that
    attention will read. One work item is one head group of one sequence. It uses no scratch, as its arrays grow with
    the context and so lie in the workspace.
    """
    job = this_round.job
    sequence = item // job.policy.head_groups
    head_group = item % job.policy.head_groups
    entry = entry_of(job.batch, sequence)
    selected = entry_of(job.selected, sequence)
    plan = SequencePlan.at(job.plans)[sequence]
    if selected.columns.is_null:  # the sequence is dense
        return
    columns = selected.columns.after(head_group * plan.stride)
    table = selected.table.after(head_group * plan.stride)
    if plan.fresh:
        _choose(this_round, entry, plan, head_group, columns, table.cast(F32))  # the table is not yet in use
    if not this_round.final:
        return

    own = choice_of(entry, job.policy.slot)
    chosen = columns if plan.fresh else chosen_columns(choice_of(entry, job.policy.source_slot), head_group)
    remembered = chosen_columns(own, head_group)
    for place in range(own.count):
        column = chosen[place]
        remembered[place] = column
        columns[place] = column
    page_size = job.pages.geometry.page_size
    for place in range((selected.length + page_size - 1) // page_size):
        if place >= own.count:
            columns[place] = own.window + place - own.count
        table[place] = entry.table[columns[place]]
