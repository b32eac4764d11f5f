"""Moving a batch's new tokens between callers' arrays and pages."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from octavo.cpu.gemm.microkernel import cell
from octavo.cpu.gemm.panel_copy import COLUMN_RUNS, NO_RUNS, SUMMED_RUNS, fill_steps, pack
from octavo.cpu.kv import slots
from octavo.cpu.kv.batches import AnyBatch, Batch, Entry, batch_fault, entry_of
from octavo.cpu.kv.pages import (
    BODY,
    MAX_HEAD_DIM,
    SHEET_TOKENS,
    TAIL,
    AnyPages,
    PageFormat,
    Pages,
    body_sheet,
    find_sheet,
    key_bytes,
    key_panel,
    tail_sheet,
    value_bytes,
    value_panel,
)
from octavo.cpu.kv.quantising import seal, unseal
from octavo.cpu.kv.strided import Paged, StridedPages
from octavo.cpu.rowwise.rows import NO_ROWS, Rows, number_of, prefetch_row, rows_of, stored_row, write_row
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Launch, check_launch, launch, threads_for
from octavo.cpu.runtime.memory import CACHE_LINE, address_of
from octavo.cpu.simd import Bytes, Int64s, Record, View, native, unrolled
from octavo.formats import F32, I64

_HEADS_TOGETHER = 8  # whose rows fit in the L2 cache
_WORK_PER_ELEMENT = 16
_LEAST_ITEM_TOKENS = 2
_LONE_TOKEN_COST = 16  # in tokens of a long run, as each number of its key lies in another cache line
_OPEN_SHEET_AT = 1 << 20  # in the scratch, after what listing rows needs


class Admission(Record):
    batch: Bytes
    layer: int
    rows: int
    writing: int
    page_size: int
    slots: Int64s  # to fill in, one for each row; or null
    versions: Int64s  # of the first page in this layer; or null
    layers: int


class Transfer(Record):
    pages: Pages
    batch: Bytes
    layer: int
    keys: Rows
    values: Rows
    raw: int  # the rows hold codes, where the pages do
    item_tokens: int
    seals_open: int  # a sheet's codes are kept current while it is open too


class Run(Record):
    """New tokens of one sequence that share a sheet."""

    entry: Bytes
    position: int
    slot: int
    tokens: int
    first_row: int


@Kernel
def admit(job: Admission, item: int, scratch: View) -> int:
    """Check the batch. Nothing after that can fail, so its tokens count as written from here on."""
    batch = Batch.at(job.batch)
    if batch_fault(batch, job.rows, job.writing != 0):
        return batch_fault(batch, job.rows, job.writing != 0)
    for row in range(0 if job.slots.is_null else job.rows):
        job.slots[row] = -1
    for sequence in range(batch.sequences):
        entry = entry_of(job.batch, sequence)
        old = entry.length - entry.tokens
        if job.writing and not entry.written.is_null and entry.written[job.layer] >= old:  # else a gap remains
            entry.written[job.layer] = entry.length
        if entry.tokens and not job.versions.is_null:
            for column in range(old // job.page_size, (entry.length - 1) // job.page_size + 1):
                job.versions[entry.table[column] * job.layers] += 1
        for token in range(0 if job.slots.is_null else entry.tokens):
            place = entry.start + old + token
            job.slots[entry.first_token + token] = (
                entry.table[place // job.page_size] * job.page_size + place % job.page_size
            )
    return 0


@native
def _list_rows(
    job: Transfer, rows: Rows, first: int, count: int, dim: int, padded: int, panel: View, scratch: View
) -> tuple[View, View]:
    """For `pack`: the addresses of one head's rows in the panel's format, and the offsets of their dimensions."""
    tokens = scratch.cast(I64)
    dims = tokens.after(SHEET_TOKENS)
    spare = scratch.after((SHEET_TOKENS + MAX_HEAD_DIM) * I64.bytes).with_stride(dim * F32.bytes + CACHE_LINE)
    fill_steps(dims, padded, panel.format.bytes)
    for token in range(count):
        index = first + token * job.pages.geometry.heads
        tokens[token] = stored_row(rows, index, dim, padded, number_of(panel.format), spare.row(token)).address
    return tokens, dims


@native
def _store(formats: PageFormat, job: Transfer, run: Run, kind: int, sheet: View, head: int, scratch: View) -> None:
    pages, geometry, slot, count, row = job.pages, job.pages.geometry, run.slot, run.tokens, run.first_row + head
    keys, values = key_panel(pages, formats, sheet), value_panel(pages, formats, kind, sheet)
    # Stores wait for their cache lines as loads do, so each panel of a long run prefetches the next.
    long = 2 * count > geometry.sheet_tokens
    next_sheet = body_sheet(pages, Entry.at(run.entry), job.layer, min(head + 1, geometry.heads - 1), run.position)
    own_values, next_keys = value_bytes(pages, kind, sheet), key_bytes(pages, BODY, next_sheet)

    tokens, dims = _list_rows(job, job.keys, row, count, geometry.key_dim, geometry.key_depth, keys, scratch)
    pack(cell(keys, 0, slot), 0, dims, tokens, geometry.key_depth, count, SUMMED_RUNS, own_values if long else sheet)

    width, alone = geometry.value_width, min(count, -slot % values.format.interleave)
    tokens, dims = _list_rows(job, job.values, row, count, geometry.value_dim, width, values, scratch)
    pack(cell(values, slot, 0), 0, tokens, dims, alone, width, NO_RUNS, sheet)  # up to the first whole group
    rest, upcoming = cell(values, slot + alone, 0), next_keys if long else sheet
    pack(rest, 0, tokens.after(alone), dims, count - alone, width, COLUMN_RUNS, upcoming)


@native
def _load(formats: PageFormat, job: Transfer, run: Run, kind: int, sheet: View, head: int, scratch: View) -> None:
    geometry, numbers = job.pages.geometry, scratch.cast(F32)
    keys, values = key_panel(job.pages, formats, sheet), value_panel(job.pages, formats, kind, sheet)
    for token in range(run.tokens):
        row = run.first_row + token * geometry.heads + head
        for k in range(geometry.key_dim):
            numbers[k] = cell(keys, k, run.slot + token)[0]
        write_row(job.keys, row, 0, geometry.key_dim, numbers)
        for column in range(geometry.value_dim):
            numbers[column] = cell(values, run.slot + token, column)[0]
        write_row(job.values, row, 0, geometry.value_dim, numbers)


@native
def _write_floats(formats: PageFormat, job: Transfer, run: Run, head: int, scratch: View) -> None:
    sheet = body_sheet(job.pages, Entry.at(run.entry), job.layer, head, run.position)
    _store(formats, job, run, BODY, sheet, head, scratch)


@native
def _read_floats(formats: PageFormat, job: Transfer, run: Run, head: int, scratch: View) -> None:
    sheet = body_sheet(job.pages, Entry.at(run.entry), job.layer, head, run.position)
    _load(formats, job, run, BODY, sheet, head, scratch)


@native
def _write_codes(formats: PageFormat, job: Transfer, run: Run, head: int, scratch: View) -> None:
    """Tokens always pass through the open form, so the codes do not depend on the chunks that they come in."""
    pages, entry, opened = job.pages, Entry.at(run.entry), scratch.after(_OPEN_SHEET_AT)
    fills = run.slot + run.tokens == pages.geometry.sheet_tokens
    if run.slot or not fills:
        opened = tail_sheet(pages, entry.earlier_tail if run.slot else entry.tail, job.layer, head)
    _store(formats.open, job, run, TAIL, opened, head, scratch)
    if fills or job.seals_open:
        sheet = body_sheet(pages, entry, job.layer, head, run.position)
        seal(formats, pages, sheet, opened, job.raw != 0, scratch.cast(F32))


@native
def _read_codes(formats: PageFormat, job: Transfer, run: Run, head: int, scratch: View) -> None:
    kind, sheet = find_sheet(job.pages, Entry.at(run.entry), job.layer, head, run.position)
    if kind == BODY:
        unseal(formats, job.pages, scratch.after(_OPEN_SHEET_AT), sheet, job.raw != 0)
    _load(formats.open, job, run, TAIL, scratch.after(_OPEN_SHEET_AT) if kind == BODY else sheet, head, scratch)


@unrolled
def _writer(formats: PageFormat) -> Callable:
    return _write_codes if formats.quantised else _write_floats


@unrolled
def _reader(formats: PageFormat) -> Callable:
    return _read_codes if formats.quantised else _read_floats


@native
def _move_run(job: Transfer, run: Run, scratch: View, formats: PageFormat, move: Callable) -> None:
    geometry = job.pages.geometry
    for first_head in range(0, geometry.heads, _HEADS_TOGETHER):
        heads = min(_HEADS_TOGETHER, geometry.heads - first_head)
        for token in range(run.tokens):  # one head's rows lie too far apart for the hardware to prefetch them
            for head in range(first_head, first_head + heads):
                prefetch_row(job.keys, run.first_row + token * geometry.heads + head, geometry.key_dim)
                prefetch_row(job.values, run.first_row + token * geometry.heads + head, geometry.value_dim)
        for head in range(first_head, first_head + heads):
            move(formats, job, run, head, scratch)


@native
def _each_sheet(job: Transfer, item: int, scratch: View, formats: PageFormat, move: Callable) -> None:
    """An item takes the runs that start among its share of the batch's tokens."""
    run, first, size = Run.at(scratch), item * job.item_tokens, job.pages.geometry.sheet_tokens
    for sequence in range(Batch.at(job.batch).sequences):
        entry = entry_of(job.batch, sequence)
        end = entry.first_token + entry.tokens
        for token in range(max(first, entry.first_token), min(first + job.item_tokens, end)):
            position = entry.length - end + token
            if token == entry.first_token or position % size == 0:
                run.entry, run.position, run.slot = entry.memory, position, position % size
                run.tokens, run.first_row = min(end - token, size - run.slot), token * job.pages.geometry.heads
                _move_run(job, run, scratch.after(CACHE_LINE), formats, move)


@Kernel
def write_tokens(job: Transfer, item: int, scratch: View, formats: PageFormat) -> None:
    _each_sheet(job, item, scratch, formats, _writer(formats))


@Kernel
def read_tokens(job: Transfer, item: int, scratch: View, formats: PageFormat) -> None:
    _each_sheet(job, item, scratch, formats, _reader(formats))


@Kernel
def reopen_sheet(job: Transfer, head: int, scratch: View, formats: PageFormat) -> None:
    pages, entry = job.pages, entry_of(job.batch, 0)
    sheet = body_sheet(pages, entry, job.layer, head, entry.length)
    unseal(formats, pages, tail_sheet(pages, entry.tail, job.layer, head), sheet, False)


def admission(
    batch: AnyBatch,
    layer: int,
    rows: int,
    writing: bool,
    page_size: int = 0,
    places: np.ndarray | None = None,
    versions: np.ndarray | None = None,
) -> list[Launch]:
    counted = (0, 0) if versions is None else (address_of(versions) + layer * I64.bytes, versions.shape[1])
    to_fill = 0 if places is None else address_of(places)
    job = Admission.pack(batch.address, layer, rows, writing, page_size, to_fill, *counted)
    check = check_launch(admit.address(), job, (batch, places, versions), partial(batch.explain, layer))
    return [*batch.launches, check]


def strided_launches(
    parts: Sequence[Paged],
    batch: AnyBatch,
    layer: int,
    arrays: Sequence[np.ndarray],
    writing: bool,
    versions: np.ndarray | None = None,
) -> list[Launch]:
    places = np.empty(math.prod(arrays[0].shape[:-2]), np.int64)
    checks = admission(batch, layer, len(places), writing, parts[0].page_size, places, versions)
    return checks + slots.move_launches(parts, layer, arrays, places, not writing)


def launches(
    pages: AnyPages,
    batch: AnyBatch,
    layer: int,
    arrays: Sequence[np.ndarray],
    writing: bool,
    raw: bool = False,
    seals_open: bool = False,
) -> list[Launch]:
    """Write the batch's new tokens from `arrays`, or read them into those: keys and values [..., heads, dim]."""
    versions = pages.versions if writing else None
    if isinstance(pages, StridedPages):
        return strided_launches(pages.parts, batch, layer, arrays, writing, versions)
    (keys, values), rows = arrays, math.prod(arrays[0].shape[:-2])
    size = min(max(rows // max(batch.most_sequences, 1), _LEAST_ITEM_TOKENS), SHEET_TOKENS)
    job = Transfer.pack(pages.record, batch.address, layer, rows_of(keys), rows_of(values), raw, size, seals_open)
    work = max(rows, batch.most_sequences * _LONE_TOKEN_COST) * pages.heads * pages.key_dim * _WORK_PER_ELEMENT
    function = (write_tokens if writing else read_tokens).address(pages.formats)
    moving = launch(function, job, (pages, batch, arrays), -(-rows // size), threads_for(work))
    return [*admission(batch, layer, rows, writing, pages.page_size, None, versions), moving]


def reopening(pages: AnyPages, batch: AnyBatch, layer: int) -> Launch:
    """Decode into the tail of the batch's one sequence the sealed sheet at its length."""
    job = Transfer.pack(pages.record, batch.address, layer, NO_ROWS, NO_ROWS, False, 0, False)
    return launch(reopen_sheet.address(pages.formats), job, (pages, batch), pages.heads, 1)
