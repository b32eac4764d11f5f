"""How much of each query head's attention each key gets.

This launch follows attention's own. It computes the scores again, and normalises them with attention's LSE.
"""

import numpy as np

from octavo.cpu.attention.arguments import BLOCK, SPAN, AttentionJob, QueryTile
from octavo.cpu.attention.kernel import finish_scores, reader_of, scratch_bytes
from octavo.cpu.attention.scratch import BAND_ROWS, Scratch, as_left_operand, clear_keys, find_keys, lay_out
from octavo.cpu.attention.softmax import Row
from octavo.cpu.attention.state import NEGATIVE_INFINITY
from octavo.cpu.kv.batches import entry_of
from octavo.cpu.kv.pages import AnyPages, PageFormat
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Launch, launch
from octavo.cpu.runtime.memory import CACHE_LINE, address_of, round_up
from octavo.cpu.simd import GRANULE, Floats, Record, View, native
from octavo.cpu.simd.math import softmax_weight

# No planner lists this kernel's query tiles, so a thread keeps its current one in front of its `Scratch`.
_SCRATCH_AT = round_up(QueryTile.size, CACHE_LINE)


class AttentionMass(Record):
    """A *bucket* is a run of keys whose weights are added together: one key, or one page."""

    call: AttentionJob
    out: Floats  # [sequence][query head][bucket], which starts as zeros
    buckets: int
    bucket_keys: int  # 1, or whole granules
    parts: int  # how many work items share one head's keys
    part_keys: int  # whole blocks and whole buckets, so that no two items write one sum


@native
def _add_row(job: AttentionMass, scratch: Scratch, row: Row, scores: View, sums: View) -> None:
    """Add one row's weights for the current block to its head's sums."""
    start = scratch.band.start
    lse = job.call.lse[row.index]
    if lse == NEGATIVE_INFINITY:  # the row sees no key
        return
    finish_scores(job.call, scratch, row, scores)
    for key in range(start, min(start + BLOCK, row.stop_key), GRANULE):
        weights = softmax_weight(scores.after(key - start).load(GRANULE) * scratch.scale - lse, 1.0)
        if job.bucket_keys == 1:
            sums.after(key).store(sums.after(key).load(GRANULE) + weights)
        else:
            sums[key // job.bucket_keys] += weights.sum()


@native
def _add_tile(job: AttentionMass, tile: QueryTile, scratch: Scratch, formats: PageFormat, first_key: int) -> None:
    """Add the weights that a tile of one band gives to one part of the keys, which starts at `first_key`."""
    call = job.call
    query_heads = call.heads * call.group
    scratch.is_prefetched = 0
    clear_keys(scratch.following)
    find_keys(call, scratch.current, tile, first_key, first_key + job.part_keys)
    lay_out(call, tile, scratch, formats)
    rows = Row.at(scratch.rows)
    queries = as_left_operand(scratch.queries, scratch.query_stride, formats.keys)
    scores = scratch.scores.with_stride(BLOCK)
    stop_key = min(rows[tile.rows - 1].stop_key, scratch.current.stop_key)
    scratch.current.stop_key = stop_key
    band = scratch.band
    band.heads = 1
    band.head = 0
    band.rows = tile.rows
    band.nan_safe = 0
    reader_of(formats).begin(call, scratch)
    for start in range(max(first_key, rows[0].first_key & -BLOCK), stop_key, BLOCK):
        band.start = start
        band.stop = min(start + BLOCK, stop_key)
        reader_of(formats).open_block(call, scratch, start)
        reader_of(formats).multiply_keys(call, scratch, formats, band, queries, scores)
        for number in range(tile.rows):
            head = tile.sequence * query_heads + rows[number].index % query_heads
            _add_row(job, scratch, rows[number], scores.row(number), job.out.after(head * job.buckets))


@Kernel
def sum_attention_mass(job: AttentionMass, item: int, memory: View, formats: PageFormat) -> None:
    """Add `exp(logit - lse)`, over each sequence's queries and each bucket's keys, to `job.out`.

    It reads the same queries and pages as `attend_splits`. One work item is one part of the keys of one KV head of
    one sequence, for all of that head's rows.
    """
    call = job.call
    tile = QueryTile.at(memory)
    tile.sequence = item // job.parts // call.heads
    tile.first_head = item // job.parts % call.heads
    tile.heads = 1
    entry = entry_of(call.batch, tile.sequence)
    first_key = item % job.parts * job.part_keys
    if first_key >= entry.length:
        return
    tile.first_key = 0
    tile.stop_key = entry.length
    rows = entry.tokens * call.group
    for first_row in range(0, rows, BAND_ROWS):
        tile.first_row = first_row
        tile.rows = min(BAND_ROWS, rows - first_row)
        _add_tile(job, tile, Scratch.at(memory.after(_SCRATCH_AT)), formats, first_key)


def attention_mass_launch(call: bytes, pages: AnyPages, sums: np.ndarray, bucket_keys: int) -> Launch:
    """The launch to follow those of `call`, a packed `AttentionJob` that writes its LSE.

    `sums` is float32 [sequences, query heads, buckets] of zeros, with room for whole granules of keys.
    """
    sequences, query_heads, buckets = sums.shape
    part_keys = round_up(SPAN, bucket_keys)
    parts = -(-buckets * bucket_keys // part_keys)
    job = AttentionMass.pack(
        call=call, out=address_of(sums), buckets=buckets, bucket_keys=bucket_keys, parts=parts, part_keys=part_keys
    )
    items = sequences * pages.heads * parts
    function = sum_attention_mass.address(pages.formats_for(query_heads // pages.heads))
    scratch = _SCRATCH_AT + scratch_bytes(BAND_ROWS, pages.key_dim, pages.value_dim)
    return launch(function, job, sums, items, items, scratch=scratch)
