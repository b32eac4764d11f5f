"""The launches that move a batch's new tokens between callers' arrays and pages of any layout.

A first launch *admits* the batch: it checks it and does the bookkeeping. The tokens are then moved by the kernels of
`sheet_transfer.py` if the pages are sheets, and by those of `slots.py` if they are strided.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from octavo.cpu.kv import slots
from octavo.cpu.kv.batches import AnyBatch, Batch, batch_fault, entry_of
from octavo.cpu.kv.pages import SHEET_TOKENS, AnyPages
from octavo.cpu.kv.sheet_transfer import TRANSFER_SCRATCH, Transfer, dequantise_into_tail, read_tokens, write_tokens
from octavo.cpu.kv.strided import Paged, StridedPages
from octavo.cpu.rowwise.rows import NO_ROWS, rows_of
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Launch, check_launch, launch, threads_for
from octavo.cpu.runtime.memory import address_of
from octavo.cpu.simd import Bytes, Int64s, Record, View
from octavo.formats import I64

_WORK_PER_ELEMENT = 16
_LEAST_ITEM_TOKENS = 2
# A lone token costs as much as this many tokens of a long run, as each number of its key lies in another cache line.
_LONE_TOKEN_COST = 16


class Admission(Record):
    batch: Bytes
    layer: int
    rows: int  # how many tokens the caller's arrays have
    writing: int
    page_size: int
    slots: Int64s  # room for each row's slot; or null
    versions: Int64s  # this layer's column of the pages' counts of writes, [page, layer]; or null
    layers: int  # the stride of that column


@Kernel
def admit(job: Admission, item: int, scratch: View) -> int:
    """Check the batch, record that its tokens are written, and list their slots. It is a single work item.

    Nothing after the check can fail, so the tokens may count as written before they have been moved. Rows that belong
    to no sequence get the slot -1.
    """
    batch = Batch.at(job.batch)
    fault = batch_fault(batch, job.rows, job.writing != 0)
    if fault:
        return fault
    if not job.slots.is_null:
        for row in range(job.rows):
            job.slots[row] = -1
    for sequence in range(batch.sequences):
        entry = entry_of(job.batch, sequence)
        old_length = entry.length - entry.tokens
        # If earlier tokens have not been written in this layer, a gap remains and the count must stay where it is.
        if job.writing and not entry.written.is_null and entry.written[job.layer] >= old_length:
            entry.written[job.layer] = entry.length
        if entry.tokens and not job.versions.is_null:
            for column in range(old_length // job.page_size, (entry.length - 1) // job.page_size + 1):
                job.versions[entry.table[column] * job.layers] += 1
        if not job.slots.is_null:
            for token in range(entry.tokens):
                position = entry.start + old_length + token
                page = entry.table[position // job.page_size]
                job.slots[entry.first_token + token] = page * job.page_size + position % job.page_size
    return 0


def admission(
    batch: AnyBatch,
    layer: int,
    rows: int,
    writing: bool,
    page_size: int = 0,
    row_slots: np.ndarray | None = None,
    versions: np.ndarray | None = None,
) -> list[Launch]:
    """Make the launches that fill the batch in and admit it.

    If `row_slots` is given it gets each row's slot, and if `versions` is given it counts the writes to pages. Either
    needs `page_size`.
    """
    job = Admission.pack(
        batch=batch.address,
        layer=layer,
        rows=rows,
        writing=writing,
        page_size=page_size,
        slots=0 if row_slots is None else address_of(row_slots),
        versions=0 if versions is None else address_of(versions) + layer * I64.bytes,
        layers=0 if versions is None else versions.shape[1],
    )
    check = check_launch(admit.address(), job, (batch, row_slots, versions), partial(batch.explain, layer))
    return [*batch.launches, check]


def strided_launches(
    parts: Sequence[Paged],
    batch: AnyBatch,
    layer: int,
    arrays: Sequence[np.ndarray],
    writing: bool,
    versions: np.ndarray | None = None,
) -> list[Launch]:
    """Like `launches`, for strided pages. `parts` are the keys and the values, or the keys alone."""
    rows = math.prod(arrays[0].shape[:-2])
    row_slots = np.empty(rows, np.int64)
    checks = admission(batch, layer, rows, writing, parts[0].page_size, row_slots, versions)
    return checks + slots.move_launches(parts, layer, arrays, row_slots, reading=not writing)


def launches(
    pages: AnyPages,
    batch: AnyBatch,
    layer: int,
    arrays: Sequence[np.ndarray],
    writing: bool,
    raw: bool = False,
    quantises_open: bool = False,
) -> list[Launch]:
    """Make the launches that write the batch's new tokens from `arrays`, or read the tokens into them.

    `arrays` are the keys and the values, each [..., heads, dim]. The last two options are for quantised pages. With
    `raw` the arrays hold codes. With `quantises_open` a sheet is quantised into its page even if it is not full yet.
    """
    versions = pages.versions if writing else None
    if isinstance(pages, StridedPages):
        return strided_launches(pages.parts, batch, layer, arrays, writing, versions)
    keys, values = arrays
    rows = math.prod(keys.shape[:-2])
    mean_tokens = rows // max(batch.most_sequences, 1)
    item_tokens = min(max(mean_tokens, _LEAST_ITEM_TOKENS), SHEET_TOKENS)
    job = Transfer.pack(
        pages=pages.record,
        batch=batch.address,
        layer=layer,
        keys=rows_of(keys),
        values=rows_of(values),
        raw=raw,
        item_tokens=item_tokens,
        quantises_open=quantises_open,
    )
    function = (write_tokens if writing else read_tokens).address(pages.formats)
    items = -(-rows // item_tokens)
    work = max(rows, batch.most_sequences * _LONE_TOKEN_COST) * pages.heads * pages.key_dim * _WORK_PER_ELEMENT
    moving = launch(function, job, (pages, batch, arrays), items, threads_for(work), scratch=TRANSFER_SCRATCH)
    return [*admission(batch, layer, rows, writing, pages.page_size, versions=versions), moving]


def dequantise_launch(pages: AnyPages, batch: AnyBatch, layer: int) -> Launch:
    """Make a launch that dequantises the sheet in which the batch's only sequence ends, into that sequence's tail."""
    job = Transfer.pack(
        pages=pages.record,
        batch=batch.address,
        layer=layer,
        keys=NO_ROWS,
        values=NO_ROWS,
        raw=False,
        item_tokens=0,
        quantises_open=False,
    )
    return launch(dequantise_into_tail.address(pages.formats), job, (pages, batch), pages.heads, 1, scratch=0)
