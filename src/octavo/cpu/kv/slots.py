"""Moving tokens between callers' arrays and strided pages, and copying whole pages.

A token's *slot* is `page * page_size + its place in the page`, as in vLLM's slot mapping.
"""

import math
from collections.abc import Sequence

import numpy as np

from octavo.cpu.gemm.panel_copy import SUMMED_RUNS, fill_steps, pack
from octavo.cpu.kv.pages import MAX_HEAD_DIM, Strided
from octavo.cpu.kv.strided import Paged
from octavo.cpu.rowwise.rows import Rows, copy_bytes, locate, prefetch_row, read_index, rows_of, stored_row
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Launch, launch, threads_for
from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import GRANULE, Record, View, native, outlined, switch, unrolled
from octavo.cpu.simd.shuffles import PIECE_BYTES
from octavo.formats import F16, F32, I64, Format

_ITEM_TOKENS = 128  # how many tokens one work item moves
_ITEM_BYTES = 8192  # how much of each page one work item copies
_WORK_PER_BYTE = 4

# A transposing write keeps in scratch an address for each token, an offset for each dimension, and then a row for each
# token that has to be converted.
_CONVERTED_ROWS_AT = (_ITEM_TOKENS + MAX_HEAD_DIM) * I64.bytes
_CONVERTED_ROW_BYTES = MAX_HEAD_DIM * F32.bytes + CACHE_LINE
_TRANSPOSING_SCRATCH = _CONVERTED_ROWS_AT + _ITEM_TOKENS * _CONVERTED_ROW_BYTES


class SlotMove(Record):
    paged: Strided  # the keys' pages, or the values'
    layer: int
    page_size: int
    heads: int
    dim: int
    flat: Rows  # the caller's array, [tokens, heads, dim]
    tokens: int
    slots: Rows  # [tokens, 1]
    reading: int  # whether tokens go from the pages to `flat`


class PageCopy(Record):
    pool: Rows  # [pages, page_rows, row], where a row is as much of a page as is contiguous
    page_rows: int
    row_bytes: int
    sources: Rows
    destinations: Rows
    pairs: int


@native
def _slot_address(job: SlotMove, slot: int) -> View:
    """Return where the slot's first head starts."""
    spacing = job.paged.spacing
    page = slot // job.page_size
    token = slot % job.page_size
    return job.paged.data.after(
        job.layer * spacing.layer_stride + page * spacing.page_stride + token * spacing.token_stride
    )


@outlined
def _prefetch_token(job: SlotMove, token: int) -> None:
    """Prefetch for a token whose page interleaves its tokens, since such a page is not filled in the order of memory.

    Each token fetches an equal, contiguous share of the page, so that a page's tokens together fetch all of it.
    """
    spacing = job.paged.spacing
    slot = read_index(job.slots, token, 0)
    row_bytes = job.dim * spacing.element_bytes
    if slot >= 0 and spacing.token_stride < row_bytes:
        share = _slot_address(job, slot).after(slot % job.page_size * (row_bytes - spacing.token_stride))
        for head in range(job.heads):
            prefetch_row(job.flat, token * job.heads + head, job.dim)
            for offset in range(0, row_bytes, CACHE_LINE):
                share.after(head * spacing.head_stride + offset).prefetch()


@outlined
def _move_token(job: SlotMove, token: int, place: View, spare: View) -> None:
    """Move every head of one token to or from `place`. `spare` is room for one converted row."""
    spacing = job.paged.spacing
    size = spacing.element_bytes
    flat_stride = job.flat.layout.column_stride if job.reading else size
    run = spacing.chunk if spacing.dim_stride == flat_stride == size else 1  # elements that are contiguous in both
    for head in range(job.heads):
        index = token * job.heads + head
        chunk = place.after(head * spacing.head_stride)
        if job.reading:
            row = locate(job.flat, index, 0)
        else:
            row = stored_row(job.flat, index, job.dim, job.dim, spacing.format, spare)
        # In vLLM's layout a chunk of a key is a single vector, which is too short for the general loops to pay.
        if run * size == PIECE_BYTES == spacing.chunk * size and not job.reading:
            for offset in range(0, job.dim * size, PIECE_BYTES):
                chunk.after(offset // PIECE_BYTES * spacing.chunk_stride).copy_block(row.after(offset), PIECE_BYTES)
            continue
        for first in range(0, job.dim, spacing.chunk):
            for column in range(0, spacing.chunk, run):
                paged = chunk.after(column * spacing.dim_stride)
                flat = row.after((first + column) * flat_stride)
                copy_bytes(flat if job.reading else paged, paged if job.reading else flat, run * size)
            chunk = chunk.after(spacing.chunk_stride)


@unrolled
def _formats_by_size() -> tuple[Format, ...]:
    """Return a format of two bytes and one of four. A transposition decodes nothing, so F16 serves for bf16 too."""
    return F16, F32


@native
def _write_transposed(element: Format, job: SlotMove, token: int, count: int, place: View, scratch: View) -> None:
    """Write `count` tokens that have consecutive slots, to a page that holds each dimension's tokens together."""
    spacing = job.paged.spacing
    row_addresses = scratch.cast(I64)
    dim_offsets = row_addresses.after(_ITEM_TOKENS)
    spare = scratch.after(_CONVERTED_ROWS_AT).with_stride(_CONVERTED_ROW_BYTES)
    fill_steps(dim_offsets, job.dim, element.bytes)
    for head in range(job.heads):
        for number in range(count):
            index = (token + number) * job.heads + head
            row = stored_row(job.flat, index, job.dim, job.dim, spacing.format, spare.row(number))
            row_addresses[number] = row.address
        panel = place.after(head * spacing.head_stride).cast(element).with_stride(spacing.dim_stride // element.bytes)
        pack(panel, 0, dim_offsets, row_addresses, job.dim, count, SUMMED_RUNS, scratch)


@Kernel
def move_slots(job: SlotMove, item: int, scratch: View) -> None:
    """Write tokens [tokens, heads, dim] to their slots in strided pages, or read them from there.

    A write converts the tokens to the pages' format. Negative slots are skipped. A work item is `_ITEM_TOKENS`
    consecutive tokens, with all their heads.
    """
    spacing = job.paged.spacing
    size = spacing.element_bytes
    holds_columns = spacing.runs == SUMMED_RUNS and spacing.token_stride == size and spacing.chunk == job.dim
    fits_shuffles = spacing.dim_stride % size == 0 and size > 1 and job.dim <= MAX_HEAD_DIM
    can_transpose = holds_columns and fits_shuffles and not job.reading
    token = item * _ITEM_TOKENS
    stop = min(token + _ITEM_TOKENS, job.tokens)
    while token < stop:
        slot = read_index(job.slots, token, 0)
        count = 1  # how many tokens from this one on have consecutive slots in one page
        if slot >= 0 and can_transpose:
            most = min(stop - token, job.page_size - slot % job.page_size)
            while count < most and read_index(job.slots, token + count, 0) == slot + count:
                count += 1
        for ahead in range(token + GRANULE, min(token + GRANULE + count, job.tokens)):
            _prefetch_token(job, ahead)
        if count >= GRANULE:
            place = _slot_address(job, slot)
            switch(size // F32.bytes, _formats_by_size(), _write_transposed, job, token, count, place, scratch)
        elif slot >= 0:
            for number in range(count):
                _move_token(job, token + number, _slot_address(job, slot + number), scratch)
        token += count


def move_launches(
    parts: Sequence[Paged], layer: int, arrays: Sequence[np.ndarray], slots: np.ndarray, reading: bool
) -> list[Launch]:
    """Make a launch of `move_slots` for each part of the pages. Slots must be negative or in range."""
    slot_rows = rows_of(slots[..., None])
    items = -(-slots.size // _ITEM_TOKENS)
    launches = []
    for part, flat in zip(parts, arrays, strict=False):
        job = SlotMove.pack(
            paged=part.record,
            layer=layer,
            page_size=part.page_size,
            heads=part.heads,
            dim=part.dim,
            flat=rows_of(flat),
            tokens=slots.size,
            slots=slot_rows,
            reading=reading,
        )
        threads = threads_for(flat.nbytes * _WORK_PER_BYTE)
        # `_move_token` needs one padded row, and no element is wider than an int64.
        scratch = max(_TRANSPOSING_SCRATCH, (part.dim + GRANULE) * I64.bytes)
        launches.append(launch(move_slots.address(), job, (part, flat, slots), items, threads, scratch=scratch))
    return launches


@Kernel
def copy_page_parts(job: PageCopy, item: int, scratch: View) -> None:
    """Copy each source page of the pool over its destination page.

    A work item is `_ITEM_BYTES` of one row of a page, in every pair in turn. Pairs therefore take effect in order,
    even where one reads a page that an earlier one wrote.
    """
    row_parts = (job.row_bytes + _ITEM_BYTES - 1) // _ITEM_BYTES
    row = item // row_parts
    first = item % row_parts * _ITEM_BYTES
    for pair in range(job.pairs):
        source = locate(job.pool, read_index(job.sources, 0, pair) * job.page_rows + row, 0)
        destination = locate(job.pool, read_index(job.destinations, 0, pair) * job.page_rows + row, 0)
        copy_bytes(destination.after(first), source.after(first), min(_ITEM_BYTES, job.row_bytes - first))


def _as_contiguous_rows(pool: np.ndarray) -> np.ndarray:
    """Return a view [pages, ..., row] of the pool, whose last axis is as much of a page as is contiguous."""
    by_stride = sorted(range(1, pool.ndim), key=lambda axis: -pool.strides[axis])
    pool = pool.transpose(0, *by_stride)
    outer_axes = pool.ndim
    row_length = 1
    while outer_axes > 1 and pool.strides[outer_axes - 1] == row_length * pool.itemsize:
        outer_axes -= 1
        row_length *= pool.shape[outer_axes]
    return pool.reshape((*pool.shape[:outer_axes], row_length), copy=False)


def copy_launch(pool: np.ndarray, sources: np.ndarray, destinations: np.ndarray) -> Launch:
    """Make a launch that copies pages along the pool's first axis, pair after pair."""
    rows = _as_contiguous_rows(pool)
    page_rows = math.prod(rows.shape[1:-1])
    row_bytes = rows.shape[-1] * rows.itemsize
    job = PageCopy.pack(
        pool=rows_of(rows),
        page_rows=page_rows,
        row_bytes=row_bytes,
        sources=rows_of(sources),
        destinations=rows_of(destinations),
        pairs=len(sources),
    )
    items = page_rows * -(-row_bytes // _ITEM_BYTES)
    threads = threads_for(len(sources) * page_rows * row_bytes * _WORK_PER_BYTE)
    return launch(copy_page_parts.address(), job, (pool, sources, destinations), items, threads, scratch=0)
