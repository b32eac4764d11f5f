"""Page selection's first launch: decide what each sequence does, and lay out the batch that attention will read."""

import math

from octavo.cpu.kv.batches import Batch, Entry, entry_of, keys_fault
from octavo.cpu.rowwise.rows import copy_bytes
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import WORK_PER_THREAD, Extent
from octavo.cpu.simd import GRANULE, View, native
from octavo.cpu.sparse.arguments import (
    ESTIMATING,
    ITEM_COLUMNS,
    RESCORING,
    SELECTING,
    Choice,
    Selection,
    SequencePlan,
    choice_of,
    rescored_pages,
    scoring_heads,
)
from octavo.formats import F32, I32

# A row of scores has up to this many columns beyond its pages, as kernels write whole items and whole granules.
ROW_PADDING = ITEM_COLUMNS + GRANULE
_SHARE_SLACK = 1 - 1e-6  # so that a share which fp32 has rounded up gains no page


@native
def _count_pages(job: Selection, entry: Entry, plan: SequencePlan) -> None:
    """Divide a sequence's budget between its first pages, its picks and its window."""
    policy = job.policy
    page_size = job.pages.geometry.page_size
    pages = (entry.length + page_size - 1) // page_size
    plan.full_pages = entry.length // page_size
    plan.window = max(plan.full_pages - policy.local_pages, 0)
    if policy.picks < 0:  # under a budget, the window also covers every page that holds a new token
        plan.window = min(plan.window, max(entry.length - entry.tokens, 0) // page_size)
    plan.first = min(policy.first_pages, plan.window)
    budget = math.ceil(pages * _SHARE_SLACK * policy.share) + policy.pages
    optional = plan.window - plan.first
    wanted = policy.picks if policy.picks >= 0 else max(budget - (pages - optional), 0)
    plan.picks = min(wanted, optional)
    plan.candidates = min(plan.picks + math.ceil((policy.candidates - 1) * budget), optional)
    plan.stride = (pages + ROW_PADDING) & -GRANULE


@native
def _make_dense(choice: Choice) -> None:
    choice.length = 0
    choice.count = 0
    choice.window = 0


@native
def _decide(job: Selection, entry: Entry, plan: SequencePlan) -> None:
    """Decide whether a sequence is dense, chooses afresh or reuses a choice, and fill in its `Choice`'s header."""
    policy = job.policy
    own = choice_of(entry, policy.slot)
    source = choice_of(entry, policy.source_slot)  # which may be the same one
    age = entry.whole_length - source.length
    usable = source.length > 0 and age >= 0 and source.head_groups == policy.head_groups
    picks_everything = plan.first + plan.picks == plan.window
    if entry.tokens > policy.most_queries or picks_everything:
        _make_dense(own)
    elif policy.may_choose and not (usable and 0 < age < policy.token_step):
        # A choice that is made again at the same length keeps its turn, and so recalls the same pages as before.
        if age or not usable:
            own.turn = 1 - own.turn
            own.warm = 1 if usable else 0
        plan.fresh = 1
        own.length = entry.whole_length
        own.count = plan.first + plan.picks
        own.window = plan.window
    elif usable:
        own.length = source.length
        own.count = source.count
        own.window = source.window
    else:
        _make_dense(own)
    own.head_groups = policy.head_groups
    own.used_at = entry.length


@native
def _shorten(job: Selection, entry: Entry, plan: SequencePlan, choice: Choice, room: View) -> View:
    """Make an entry of the selected batch stand for a choice's pages. Returns what is left of `room`.

    The entry's tables, its columns and the plan's scores are carved from `room`, and later launches fill them.
    """
    head_groups = job.policy.head_groups
    table_entries = head_groups * plan.stride
    entry.length -= (choice.window - choice.count) * job.pages.geometry.page_size
    entry.head_pages = plan.stride if head_groups > 1 else 0
    entry.table = room.cast(I32)
    entry.columns = room.cast(I32).after(table_entries)
    scores = room.after(2 * table_entries * I32.bytes)
    plan.scores = scores.cast(F32)
    return scores.after(entry.tokens * job.query_heads * plan.stride * F32.bytes)


@native
def _items(columns: int) -> int:
    return (columns + ITEM_COLUMNS - 1) // ITEM_COLUMNS


@native
def _set_extent(job: Selection, stage: int, items: int, work: int) -> None:
    extent = Extent.at(job.extents)[stage]
    extent.items = items
    extent.threads = min(job.threads, 1 + work // WORK_PER_THREAD)


@Kernel
def plan_selection(job: Selection, item: int, scratch: View) -> int:
    """Check the batch, copy it to `job.selected` and plan each sequence. Returns a fault's status, or 0.

    It is one work item, and uses no scratch. A dense sequence's entry stays as it was, with no `columns`.
    """
    fault = keys_fault(job.batch, job.tokens, job.layer, job.mask_keys)
    if fault:
        return fault
    sequences = Batch.at(job.batch).sequences
    copy_bytes(job.selected, job.batch, Batch.size)
    Batch.at(job.selected).entries = job.selected.after(Batch.size)
    first_items = job.first_items.with_stride(sequences + 1)
    first_items[ESTIMATING, 0] = 0
    first_items[RESCORING, 0] = 0
    room = job.room
    work = 0
    for sequence in range(sequences):
        entry = entry_of(job.selected, sequence)
        plan = SequencePlan.at(job.plans)[sequence]
        copy_bytes(entry.memory, entry_of(job.batch, sequence).memory, Entry.size)
        _count_pages(job, entry, plan)
        plan.fresh = 0
        if entry.tokens:
            _decide(job, entry, plan)
            choice = choice_of(entry, job.policy.slot)
            if choice.length:
                room = _shorten(job, entry, plan, choice, room)
        estimated = plan.full_pages if plan.fresh else 0
        rescored = rescored_pages(plan) if plan.fresh else 0
        first_items[ESTIMATING, sequence + 1] = first_items[ESTIMATING, sequence] + _items(estimated)
        first_items[RESCORING, sequence + 1] = first_items[RESCORING, sequence] + _items(rescored) * scoring_heads(job)
        work += rescored * job.query_heads * job.pages.geometry.key_dim * GRANULE
    _set_extent(job, ESTIMATING, first_items[ESTIMATING, sequences], work)
    _set_extent(job, RESCORING, first_items[RESCORING, sequences], work)
    _set_extent(job, SELECTING, sequences * job.policy.head_groups, work)
    return 0
