"""The kernels that move a batch's new tokens between callers' arrays and sheets."""

from collections.abc import Callable

from octavo.cpu.gemm.microkernel import cell
from octavo.cpu.gemm.panel_copy import COLUMN_RUNS, NO_RUNS, SUMMED_RUNS, fill_steps, pack
from octavo.cpu.kv.batches import Batch, Entry, entry_of
from octavo.cpu.kv.pages import (
    BODY,
    MAX_HEAD_DIM,
    SHEET_TOKENS,
    TAIL,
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
from octavo.cpu.kv.quantising import dequantise_sheet, quantise_sheet
from octavo.cpu.rowwise.rows import Rows, number_of, prefetch_row, stored_row, write_row
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.memory import CACHE_LINE, round_up
from octavo.cpu.simd import Bytes, Record, View, native, unrolled
from octavo.formats import F32, I64

_HEADS_TOGETHER = 8  # a run's rows for this many heads fit in the L2 cache


class Transfer(Record):
    pages: Pages
    batch: Bytes
    layer: int
    keys: Rows  # the caller's array, [tokens, heads, key_dim]
    values: Rows  # the caller's array, [tokens, heads, value_dim]
    raw: int  # whether the caller's arrays hold codes wherever the pages do
    item_tokens: int  # how many of the batch's new tokens each work item covers
    quantises_open: int  # whether to quantise a sheet into its page at every write, and not only when it fills


class SheetRun(Record):
    """Consecutive new tokens of one sequence that share a sheet."""

    entry: Bytes  # the sequence's `Entry`
    position: int  # the first token's position in the sequence
    slot: int  # the first token's place in the sheet
    tokens: int
    first_row: int  # the row of the first token's first head, in the caller's arrays


# A thread's scratch starts with a `SheetRun`. The offsets below count from its end, where these follow in turn:
# 1. An address for each token and an offset for each dimension, which `pack` reads.
# 2. A row for each token that has to be converted. Reading and quantising use these first two parts as spare room.
# 3. An open sheet, for tokens that are quantised or dequantised without passing through a tail.
_RUN_BYTES = round_up(SheetRun.size, CACHE_LINE)
_CONVERTED_ROWS_AT = (SHEET_TOKENS + MAX_HEAD_DIM) * I64.bytes
_OPEN_SHEET_AT = _CONVERTED_ROWS_AT + SHEET_TOKENS * (MAX_HEAD_DIM * F32.bytes + CACHE_LINE)
TRANSFER_SCRATCH = _RUN_BYTES + _OPEN_SHEET_AT + 2 * SHEET_TOKENS * MAX_HEAD_DIM * F32.bytes


@native
def _list_rows(
    job: Transfer, rows: Rows, first: int, count: int, dim: int, padded: int, panel: View, scratch: View
) -> tuple[View, View]:
    """Return the two tables that `pack` needs: the address of each token's row, and the offset of each dimension.

    The rows are one head's, from row `first` on. Any that is not in the panel's format, contiguous and `padded`
    elements long is first copied into scratch.
    """
    tokens = scratch.cast(I64)
    dims = tokens.after(SHEET_TOKENS)
    spare = scratch.after(_CONVERTED_ROWS_AT).with_stride(dim * F32.bytes + CACHE_LINE)
    fill_steps(dims, padded, panel.format.bytes)
    for token in range(count):
        index = first + token * job.pages.geometry.heads
        tokens[token] = stored_row(rows, index, dim, padded, number_of(panel.format), spare.row(token)).address
    return tokens, dims


@native
def _store(formats: PageFormat, job: Transfer, run: SheetRun, kind: int, sheet: View, head: int, scratch: View) -> None:
    """Copy one head of a run from the caller's arrays into a sheet of floats."""
    pages = job.pages
    geometry = pages.geometry
    slot = run.slot
    count = run.tokens
    row = run.first_row + head
    keys = key_panel(pages, formats, sheet)
    values = value_panel(pages, formats, kind, sheet)

    # Stores wait for their cache lines as loads do, so a long run prefetches the next panel while it fills this one.
    # `sheet` has a stride of 0, and so stands for nothing to prefetch.
    is_long = 2 * count > geometry.sheet_tokens
    next_sheet = body_sheet(pages, Entry.at(run.entry), job.layer, min(head + 1, geometry.heads - 1), run.position)
    after_keys = value_bytes(pages, kind, sheet) if is_long else sheet
    after_values = key_bytes(pages, BODY, next_sheet) if is_long else sheet

    tokens, dims = _list_rows(job, job.keys, row, count, geometry.key_dim, geometry.key_depth, keys, scratch)
    pack(cell(keys, 0, slot), 0, dims, tokens, geometry.key_depth, count, SUMMED_RUNS, after_keys)

    # The value panel interleaves neighbouring tokens. Those before the first whole group go an element at a time.
    width = geometry.value_width
    leading = min(count, -slot % values.format.interleave)
    tokens, dims = _list_rows(job, job.values, row, count, geometry.value_dim, width, values, scratch)
    pack(cell(values, slot, 0), 0, tokens, dims, leading, width, NO_RUNS, sheet)
    rest = cell(values, slot + leading, 0)
    pack(rest, 0, tokens.after(leading), dims, count - leading, width, COLUMN_RUNS, after_values)


@native
def _load(formats: PageFormat, job: Transfer, run: SheetRun, kind: int, sheet: View, head: int, scratch: View) -> None:
    """Copy one head of a run from a sheet of floats into the caller's arrays."""
    geometry = job.pages.geometry
    numbers = scratch.cast(F32)
    keys = key_panel(job.pages, formats, sheet)
    values = value_panel(job.pages, formats, kind, sheet)
    for token in range(run.tokens):
        row = run.first_row + token * geometry.heads + head
        for k in range(geometry.key_dim):
            numbers[k] = cell(keys, k, run.slot + token)[0]
        write_row(job.keys, row, 0, geometry.key_dim, numbers)
        for column in range(geometry.value_dim):
            numbers[column] = cell(values, run.slot + token, column)[0]
        write_row(job.values, row, 0, geometry.value_dim, numbers)


@native
def _write_floats(formats: PageFormat, job: Transfer, run: SheetRun, head: int, scratch: View) -> None:
    sheet = body_sheet(job.pages, Entry.at(run.entry), job.layer, head, run.position)
    _store(formats, job, run, BODY, sheet, head, scratch)


@native
def _read_floats(formats: PageFormat, job: Transfer, run: SheetRun, head: int, scratch: View) -> None:
    sheet = body_sheet(job.pages, Entry.at(run.entry), job.layer, head, run.position)
    _load(formats, job, run, BODY, sheet, head, scratch)


@native
def _write_quantised(formats: PageFormat, job: Transfer, run: SheetRun, head: int, scratch: View) -> None:
    """Write one head of a run to an open sheet, and quantise that into the page if the run fills it.

    Even a whole sheet of new tokens is rounded into an open sheet first, so that the codes do not depend on how a
    prompt was chunked.
    """
    pages = job.pages
    entry = Entry.at(run.entry)
    fills_sheet = run.slot + run.tokens == pages.geometry.sheet_tokens
    if run.slot > 0:
        open_sheet = tail_sheet(pages, entry.earlier_tail, job.layer, head)
    elif fills_sheet:
        open_sheet = scratch.after(_OPEN_SHEET_AT)
    else:
        open_sheet = tail_sheet(pages, entry.tail, job.layer, head)
    _store(formats.open, job, run, TAIL, open_sheet, head, scratch)
    if fills_sheet or job.quantises_open:
        sheet = body_sheet(pages, entry, job.layer, head, run.position)
        quantise_sheet(formats, pages, sheet, open_sheet, job.raw != 0, scratch.cast(F32))


@native
def _read_quantised(formats: PageFormat, job: Transfer, run: SheetRun, head: int, scratch: View) -> None:
    kind, sheet = find_sheet(job.pages, Entry.at(run.entry), job.layer, head, run.position)
    if kind == BODY:
        open_sheet = scratch.after(_OPEN_SHEET_AT)
        dequantise_sheet(formats, job.pages, open_sheet, sheet, job.raw != 0)
    else:
        open_sheet = sheet
    _load(formats.open, job, run, TAIL, open_sheet, head, scratch)


@unrolled
def _writer(formats: PageFormat) -> Callable:
    return _write_quantised if formats.quantised else _write_floats


@unrolled
def _reader(formats: PageFormat) -> Callable:
    return _read_quantised if formats.quantised else _read_floats


@native
def _move_run(job: Transfer, run: SheetRun, scratch: View, formats: PageFormat, move: Callable) -> None:
    """Call `move` for each head of a run."""
    geometry = job.pages.geometry
    for first_head in range(0, geometry.heads, _HEADS_TOGETHER):
        heads = min(_HEADS_TOGETHER, geometry.heads - first_head)
        # One head's rows lie too far apart for the hardware to prefetch them.
        for token in range(run.tokens):
            for head in range(first_head, first_head + heads):
                prefetch_row(job.keys, run.first_row + token * geometry.heads + head, geometry.key_dim)
                prefetch_row(job.values, run.first_row + token * geometry.heads + head, geometry.value_dim)
        for head in range(first_head, first_head + heads):
            move(formats, job, run, head, scratch)


@native
def _move_item(job: Transfer, item: int, scratch: View, formats: PageFormat, move: Callable) -> None:
    """Move every run that starts among this item's tokens. A run is moved whole, so no two threads share a sheet."""
    run = SheetRun.at(scratch)
    first = item * job.item_tokens
    sheet_tokens = job.pages.geometry.sheet_tokens
    for sequence in range(Batch.at(job.batch).sequences):
        entry = entry_of(job.batch, sequence)
        end = entry.first_token + entry.tokens
        for token in range(max(first, entry.first_token), min(first + job.item_tokens, end)):
            position = entry.length - end + token
            if token == entry.first_token or position % sheet_tokens == 0:
                run.entry = entry.memory
                run.position = position
                run.slot = position % sheet_tokens
                run.tokens = min(end - token, sheet_tokens - run.slot)
                run.first_row = token * job.pages.geometry.heads
                _move_run(job, run, scratch.after(_RUN_BYTES), formats, move)


@Kernel
def write_tokens(job: Transfer, item: int, scratch: View, formats: PageFormat) -> None:
    """Write the batch's new keys and values, [tokens, heads, dim], to the ends of their sequences' sheets.

    A work item is the runs that start among `item_tokens` consecutive tokens of the batch, with all their heads.
    """
    _move_item(job, item, scratch, formats, _writer(formats))


@Kernel
def read_tokens(job: Transfer, item: int, scratch: View, formats: PageFormat) -> None:
    """Read the batch's new tokens into keys and values [tokens, heads, dim]. Work items are as in `write_tokens`."""
    _move_item(job, item, scratch, formats, _reader(formats))


@Kernel
def dequantise_into_tail(job: Transfer, head: int, scratch: View, formats: PageFormat) -> None:
    """For the batch's only sequence, dequantise the sheet at position `length` into the tail. A work item is a head."""
    pages = job.pages
    entry = entry_of(job.batch, 0)
    sheet = body_sheet(pages, entry, job.layer, head, entry.length)
    dequantise_sheet(formats, pages, tail_sheet(pages, entry.tail, job.layer, head), sheet, False)
