"""Moving tokens between callers' arrays and strided pages, by slot: `page * page_size + place`."""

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

_ITEM_TOKENS = 128
_WORK_PER_BYTE = 4


class Moving(Record):
    paged: Strided
    layer: int
    page_size: int
    heads: int
    dim: int
    flat: Rows  # [tokens, heads, dim]
    tokens: int
    slots: Rows  # a row each
    reading: int


class Copying(Record):
    pool: Rows
    page_rows: int
    row_bytes: int
    part_bytes: int  # an item is one part of one row, in every pair of pages
    sources: Rows
    destinations: Rows
    pairs: int


@native
def _place(job: Moving, slot: int) -> View:
    spacing = job.paged.spacing
    page, token = slot // job.page_size, slot % job.page_size
    return job.paged.data.after(
        job.layer * spacing.layer_stride + page * spacing.page_stride + token * spacing.token_stride
    )


@outlined
def _prefetch_token(job: Moving, token: int) -> None:
    """A page that interleaves its tokens is not filled in order, so fetch each token's share of its bytes."""
    spacing = job.paged.spacing
    slot = read_index(job.slots, token, 0)
    row_bytes = job.dim * spacing.element_bytes
    if slot >= 0 and spacing.token_stride < row_bytes:
        share = _place(job, slot).after(slot % job.page_size * (row_bytes - spacing.token_stride))
        for head in range(job.heads):
            prefetch_row(job.flat, token * job.heads + head, job.dim)
            for offset in range(0, row_bytes, CACHE_LINE):
                share.after(head * spacing.head_stride + offset).prefetch()


@outlined
def _move_token(job: Moving, token: int, place: View, spare: View) -> None:
    spacing, size = job.paged.spacing, job.paged.spacing.element_bytes
    flat_stride = job.flat.layout.column_stride if job.reading else size
    run = spacing.chunk if spacing.dim_stride == flat_stride == size else 1
    for head in range(job.heads):
        index, chunk = token * job.heads + head, place.after(head * spacing.head_stride)
        row = (
            locate(job.flat, index, 0)
            if job.reading
            else stored_row(job.flat, index, job.dim, job.dim, spacing.format, spare)
        )
        if run * size == PIECE_BYTES == spacing.chunk * size and not job.reading:  # too short for the loops below
            for offset in range(0, job.dim * size, PIECE_BYTES):
                chunk.after(offset // PIECE_BYTES * spacing.chunk_stride).copy_block(row.after(offset), PIECE_BYTES)
            continue
        for first in range(0, job.dim, spacing.chunk):
            for column in range(0, spacing.chunk, run):
                paged, flat = chunk.after(column * spacing.dim_stride), row.after((first + column) * flat_stride)
                copy_bytes(flat if job.reading else paged, paged if job.reading else flat, run * size)
            chunk = chunk.after(spacing.chunk_stride)


@unrolled
def _by_size() -> tuple[Format, ...]:
    return F16, F32  # nothing is decoded, so F16 serves for bf16 too


@native
def _write_transposed(element: Format, job: Moving, token: int, count: int, place: View, scratch: View) -> None:
    """Write tokens with neighbouring slots, where a page holds each dimension's tokens together."""
    spacing, rows = job.paged.spacing, scratch.cast(I64)
    dims = rows.after(_ITEM_TOKENS)
    spare = scratch.after((_ITEM_TOKENS + MAX_HEAD_DIM) * I64.bytes).with_stride(MAX_HEAD_DIM * F32.bytes + CACHE_LINE)
    fill_steps(dims, job.dim, element.bytes)
    for head in range(job.heads):
        for number in range(count):
            index = (token + number) * job.heads + head
            rows[number] = stored_row(job.flat, index, job.dim, job.dim, spacing.format, spare.row(number)).address
        panel = place.after(head * spacing.head_stride).cast(element).with_stride(spacing.dim_stride // element.bytes)
        pack(panel, 0, dims, rows, job.dim, count, SUMMED_RUNS, scratch)


@Kernel
def move_slots(job: Moving, item: int, scratch: View) -> None:
    spacing, size = job.paged.spacing, job.paged.spacing.element_bytes
    transposed = spacing.runs == SUMMED_RUNS and spacing.token_stride == size and spacing.chunk == job.dim
    transposed &= spacing.dim_stride % size == 0 and size > 1 and job.dim <= MAX_HEAD_DIM and not job.reading
    token, stop = item * _ITEM_TOKENS, min((item + 1) * _ITEM_TOKENS, job.tokens)
    while token < stop:
        slot, count = read_index(job.slots, token, 0), 1
        if slot >= 0 and transposed:
            most = min(stop - token, job.page_size - slot % job.page_size)
            while count < most and read_index(job.slots, token + count, 0) == slot + count:
                count += 1
        for ahead in range(token + GRANULE, min(token + GRANULE + count, job.tokens)):
            _prefetch_token(job, ahead)
        if count >= GRANULE:
            switch(size // F32.bytes, _by_size(), _write_transposed, job, token, count, _place(job, slot), scratch)
        elif slot >= 0:
            for number in range(count):
                _move_token(job, token + number, _place(job, slot + number), scratch)
        token += count


def move_launches(
    parts: Sequence[Paged], layer: int, arrays: Sequence[np.ndarray], slots: np.ndarray, reading: bool
) -> list[Launch]:
    """Negative slots are skipped, and the rest must be in range."""
    launches, slot_rows, items = [], rows_of(slots[..., None]), -(-slots.size // _ITEM_TOKENS)
    for part, flat in zip(parts, arrays, strict=False):
        job = Moving.pack(part.record, layer, *part[2:5], rows_of(flat), slots.size, slot_rows, reading)
        launches.append(
            launch(move_slots.address(), job, (part, flat, slots), items, threads_for(flat.nbytes * _WORK_PER_BYTE))
        )
    return launches


@Kernel
def copy_page_parts(job: Copying, item: int, scratch: View) -> None:
    parts = (job.row_bytes + job.part_bytes - 1) // job.part_bytes
    row, first = item // parts, item % parts * job.part_bytes
    for pair in range(job.pairs):
        source = locate(job.pool, read_index(job.sources, 0, pair) * job.page_rows + row, 0)
        destination = locate(job.pool, read_index(job.destinations, 0, pair) * job.page_rows + row, 0)
        copy_bytes(destination.after(first), source.after(first), min(job.part_bytes, job.row_bytes - first))


def copy_launch(pool: np.ndarray, sources: np.ndarray, destinations: np.ndarray) -> Launch:
    """Copy pages along the pool's first axis, pair after pair."""
    part_bytes, run, outer = 8192, 1, 1
    pool = pool.transpose(0, *sorted(range(1, pool.ndim), key=lambda axis: -pool.strides[axis]))
    while outer < pool.ndim and pool.strides[-outer] == run * pool.itemsize:
        run, outer = run * pool.shape[-outer], outer + 1
    rows = pool.reshape((*pool.shape[: pool.ndim - outer + 1], run), copy=False)
    page_rows, row_bytes = int(np.prod(rows.shape[1:-1])), run * pool.itemsize
    job = Copying.pack(
        rows_of(rows), page_rows, row_bytes, part_bytes, rows_of(sources), rows_of(destinations), len(sources)
    )
    items, work = page_rows * -(-row_bytes // part_bytes), len(sources) * page_rows * row_bytes * _WORK_PER_BYTE
    return launch(copy_page_parts.address(), job, (pool, sources, destinations), items, threads_for(work))
