"""Retrieval's first launch: decide what each sequence does, and lay out the batch that attention will read."""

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
    Retrieval,
    Search,
    choice_of,
    listed_pages,
    scoring_heads,
)
from octavo.formats import F32, I32

_SHARE_SLACK = 1 - 1e-6  # so that a share which fp32 has rounded up gains no page


@native
def _size_up(job: Retrieval, entry: Entry, search: Search) -> None:
    policy, size = job.policy, job.pages.geometry.page_size
    pages, search.full_pages = (entry.length + size - 1) // size, entry.length // size
    search.window = max(search.full_pages - policy.local_pages, 0)
    if policy.picks < 0:
        search.window = min(search.window, max(entry.length - entry.tokens, 0) // size)
    search.first = min(policy.first_pages, search.window)
    budget, rest = math.ceil(pages * _SHARE_SLACK * policy.share) + policy.pages, search.window - search.first
    search.picks = min(policy.picks if policy.picks >= 0 else max(budget - (pages - rest), 0), rest)
    search.candidates = min(search.picks + math.ceil((policy.candidates - 1) * budget), rest)
    search.stride = (pages + ITEM_COLUMNS + GRANULE) & -GRANULE


@native
def _decide(job: Retrieval, entry: Entry, search: Search) -> None:
    """Fill in the sequence's choice, all but its columns."""
    policy = job.policy
    own, source = choice_of(entry, policy.slot), choice_of(entry, policy.source_slot)
    age = entry.whole_length - source.length
    known = source.length > 0 and age >= 0 and source.head_groups == policy.head_groups
    if entry.tokens > policy.most_queries or search.first + search.picks == search.window:
        own.length = own.count = own.window = 0
    elif policy.may_choose and not (known and 0 < age < policy.token_step):
        if age or not known:
            own.turn, own.warm = 1 - own.turn, 1 if known else 0
        search.fresh, own.length = 1, entry.whole_length
        own.count, own.window = search.first + search.picks, search.window
    elif known:
        own.length, own.count, own.window = source.length, source.count, source.window
    else:
        own.length = own.count = own.window = 0
    own.head_groups, own.used_at = policy.head_groups, entry.length


@native
def _items(columns: int) -> int:
    return (columns + ITEM_COLUMNS - 1) // ITEM_COLUMNS


@Kernel
def plan_retrieval(job: Retrieval, item: int, scratch: View) -> int:
    fault = keys_fault(job.batch, job.tokens, job.layer, job.mask_keys)
    if fault:
        return fault
    batch, sequences, head_groups = Batch.at(job.narrowed), Batch.at(job.batch).sequences, job.policy.head_groups
    copy_bytes(job.narrowed, job.batch, Batch.size)
    batch.entries = batch[1].memory
    room, first_items, work = job.room, job.first_items.with_stride(sequences + 1), 0
    first_items[ESTIMATING, 0] = first_items[RESCORING, 0] = 0
    for sequence in range(sequences):
        entry, search = entry_of(job.narrowed, sequence), Search.at(job.searches)[sequence]
        copy_bytes(entry.memory, entry_of(job.batch, sequence).memory, Entry.size)
        _size_up(job, entry, search)
        search.fresh = 0
        if entry.tokens:
            _decide(job, entry, search)
            choice = choice_of(entry, job.policy.slot)
            if choice.length:
                entry.length -= (choice.window - choice.count) * job.pages.geometry.page_size
                entry.head_pages, tables = search.stride if head_groups > 1 else 0, head_groups * search.stride
                entry.table, entry.columns = room.cast(I32), room.cast(I32).after(tables)
                search.scores = room.cast(F32).after(2 * tables)
                room = room.after((2 * tables + entry.tokens * job.query_heads * search.stride) * F32.bytes)
        listed = search.fresh * listed_pages(search)
        estimating, rescoring = search.fresh * _items(search.full_pages), _items(listed) * scoring_heads(job)
        first_items[ESTIMATING, sequence + 1] = first_items[ESTIMATING, sequence] + estimating
        first_items[RESCORING, sequence + 1] = first_items[RESCORING, sequence] + rescoring
        work += listed * job.query_heads * job.pages.geometry.key_dim * GRANULE
    for stage in range(RESCORING + 2):
        extent = Extent.at(job.extents)[stage]
        extent.items = first_items[stage, sequences] if stage <= RESCORING else sequences * head_groups
        extent.threads = min(job.threads, 1 + work // WORK_PER_THREAD)
    return 0
