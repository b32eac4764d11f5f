"""How much of each query head's attention every key gets, once attention has found the softmax's denominators."""

import numpy as np

from octavo.cpu.attention.arguments import BLOCK, SPAN, Attention, Unit
from octavo.cpu.attention.kernel import finish_scores, reader_of
from octavo.cpu.attention.scratch import BAND_ROWS, Desk, find_place, lay_out, overlay
from octavo.cpu.attention.softmax import Row
from octavo.cpu.attention.state import NEGATIVE_INFINITY
from octavo.cpu.kv.batches import entry_of
from octavo.cpu.kv.pages import AnyPages, PageFormat
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Launch, launch
from octavo.cpu.runtime.memory import CACHE_LINE, address_of, round_up
from octavo.cpu.simd import GRANULE, Floats, Record, View, native
from octavo.cpu.simd.math import softmax_weight


class Masses(Record):
    call: Attention
    out: Floats  # [sequence][query head][bucket], zeroed
    buckets: int
    bucket_keys: int  # 1, or whole granules
    parts: int  # of each head's keys, which are an item each
    part_keys: int


@native
def _add_row(job: Masses, desk: Desk, row: Row, scores: View, masses: View) -> None:
    start, lse = desk.band.start, job.call.lse[row.index]
    finish_scores(job.call, desk, row, scores)
    for key in range(start, min(start + BLOCK, row.stop_key) if lse != NEGATIVE_INFINITY else 0, GRANULE):
        weights = softmax_weight(scores.after(key - start).load(GRANULE) * desk.scale - lse, 1.0)
        if job.bucket_keys == 1:
            masses.after(key).store(masses.after(key).load(GRANULE) + weights)
        else:
            masses[key // job.bucket_keys] += weights.sum()


@Kernel
def sum_masses(job: Masses, item: int, scratch: View, formats: PageFormat) -> None:
    call, unit, part = job.call, Unit.at(scratch), item % job.parts
    unit.sequence, unit.first_head, unit.heads = item // job.parts // call.heads, item // job.parts % call.heads, 1
    entry, query_heads = entry_of(call.batch, unit.sequence), call.heads * call.group
    for first_row in range(0, entry.tokens * call.group if part * job.part_keys < entry.length else 0, BAND_ROWS):
        unit.first_row, unit.rows = first_row, min(BAND_ROWS, entry.tokens * call.group - first_row)
        unit.first_key, unit.stop_key, desk = 0, entry.length, Desk.at(scratch.after(2 * CACHE_LINE))
        desk.is_fetched = desk.following.stop_key = desk.following.start = 0
        find_place(call, desk.here, unit, part * job.part_keys, (part + 1) * job.part_keys)
        lay_out(call, unit, desk, formats)
        rows, band, scores = Row.at(desk.rows), desk.band, desk.scores.with_stride(BLOCK)
        stop_key = desk.here.stop_key = min(rows[unit.rows - 1].stop_key, desk.here.stop_key)
        band.heads, band.head, band.rows, band.nan_safe = 1, 0, unit.rows, 0
        reader_of(formats).begin(call, desk)
        for start in range(max(part * job.part_keys, rows[0].first_key & -BLOCK), stop_key, BLOCK):
            band.start, band.stop = start, min(start + BLOCK, stop_key)
            reader_of(formats).open_block(call, desk, start)
            queries = overlay(desk.queries, desk.query_stride, formats.keys)
            reader_of(formats).multiply_keys(call, desk, formats, band, queries, scores)
            for number in range(unit.rows):
                head = unit.sequence * query_heads + rows[number].index % query_heads
                _add_row(job, desk, rows[number], scores.row(number), job.out.after(head * job.buckets))


def masses_launch(call: bytes, pages: AnyPages, masses: np.ndarray, bucket_keys: int) -> Launch:
    """It follows the launches of `call`, which must write its LSE. `masses` has room for whole granules of keys."""
    (sequences, heads, buckets), part_keys = masses.shape, round_up(SPAN, bucket_keys)
    parts = -(-buckets * bucket_keys // part_keys)
    job = Masses.pack(call, address_of(masses), buckets, bucket_keys, parts, part_keys)
    items = sequences * pages.heads * parts
    return launch(sum_masses.address(pages.formats_for(heads // pages.heads)), job, masses, items, items)
