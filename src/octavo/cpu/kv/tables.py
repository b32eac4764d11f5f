"""Batches from callers' lengths and page tables, which are checked and copied each time that the call runs."""

from functools import partial

import numpy as np

from octavo.cpu.kv.batches import MAX_TOKENS, AnyBatch, Batch, Entry
from octavo.cpu.rowwise.rows import NO_ROWS, Rows, read_index, rows_of
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import check_launch
from octavo.cpu.runtime.memory import address_of
from octavo.cpu.simd import Bytes, Int32s, Int64s, Record, View, native
from octavo.formats import I32, I64

_LENGTH, _START, _COUNT, _TOTAL, _PAGE = range(1, 6)
_COMPLAINTS = {
    _LENGTH: "lengths[{0}] is {1:,}, but must be from 0 to {2:,}, which is what its pages can hold",
    _START: "starts[{0}] is {1:,}, but must be from 0 to the sequence's length, {2:,}",
    _COUNT: "sequence {0} has {1:,} new tokens, but can have from 0 to {2:,}",
    _TOTAL: "query_lengths add up to {1:,}, but there are {2:,} tokens",
    _PAGE: "page_table[{0}, {2}] is {1:,}, which is not one of the {pages:,} pages",
}
_FINDING_BYTES = 3 * I64.bytes


class Tables(Record):
    finding: Int64s  # the three numbers of a complaint
    batch: Bytes  # followed by room for its entries
    copies: Int32s
    sequences: int
    tokens: int
    columns: int
    pages: int
    page_size: int
    most_tokens: int  # of a sequence
    writing: int
    lengths: Rows
    table: Rows  # null if sequence `n` has page `n` alone
    counts: Rows  # null if the sequences have equal shares of the tokens
    starts: Rows  # this and the next may be null
    active: Rows


@native
def _complain(job: Tables, fault: int, sequence: int, value: int, bound: int) -> int:
    job.finding[0], job.finding[1], job.finding[2] = sequence, value, bound
    return fault


@native
def _read_or(rows: Rows, row: int, column: int, default: int) -> int:
    return default if rows.data.is_null else read_index(rows, row, column)


@Kernel
def gather_entries(job: Tables, item: int, scratch: View) -> int:
    batch, tokens = Batch.at(job.batch), 0
    for sequence in range(job.sequences):
        count, length = _read_or(job.counts, 0, sequence, job.tokens // job.sequences), 0
        if count < 0 or count > job.tokens:
            return _complain(job, _COUNT, sequence, count, job.tokens)
        entry, start = Entry.at(batch[1].memory)[sequence], _read_or(job.starts, 0, sequence, 0)
        entry.first_token, tokens = tokens, tokens + count
        if _read_or(job.active, 0, sequence, 1):
            length = read_index(job.lengths, 0, sequence)
        else:
            count = start = 0
        if length < 0 or length > job.most_tokens:
            return _complain(job, _LENGTH, sequence, length, job.most_tokens)
        if start < 0 or start > length:
            return _complain(job, _START, sequence, start, length)
        if job.writing and count > length - start:
            return _complain(job, _COUNT, sequence, count, length - start)
        entry.length = entry.whole_length = length - start
        entry.tokens, entry.start = count, start
        entry.table = job.copies.after(sequence * job.columns)
        stop_column = (length - 1) // job.page_size + 1 if start < length else 0
        for column in range(start // job.page_size, stop_column):
            page = _read_or(job.table, sequence, column, sequence)
            if page < 0 or page >= job.pages:
                return _complain(job, _PAGE, sequence, page, column)
            entry.table[column] = page
    if tokens != job.tokens:
        return _complain(job, _TOTAL, 0, tokens, job.tokens)
    batch.entries, batch.sequences, batch.tokens, batch.fault = batch[1].memory, job.sequences, tokens, 0
    return 0


def _explain(memory: np.ndarray, pages: int, status: int) -> Exception:
    return ValueError(_COMPLAINTS[status].format(*memory[:_FINDING_BYTES].view(np.int64), pages=pages))


class TableBatch(AnyBatch):
    """`vectors` are the lengths, then the counts of new tokens, the starts and the active flags, or None for each."""

    def __init__(
        self,
        tokens: int,
        pages: int,
        page_size: int,
        table: np.ndarray | None,
        vectors: tuple[np.ndarray, *tuple[np.ndarray | None, ...]],
        writing: bool,
    ) -> None:
        self.most_sequences = sequences = len(vectors[0])
        columns = 1 if table is None else table.shape[1]
        copies_at = _FINDING_BYTES + Batch.size + sequences * Entry.size
        memory = np.zeros(copies_at + sequences * columns * I32.bytes, np.uint8)
        start = address_of(memory)
        self.address = start + _FINDING_BYTES
        job = Tables.pack(
            *(start, self.address, start + copies_at, sequences, tokens, columns, pages, page_size),
            *(min(columns * page_size, MAX_TOKENS), writing),
            *[NO_ROWS if array is None else rows_of(array) for array in (vectors[0], table, *vectors[1:])],
        )
        explain = partial(_explain, memory, pages)
        self.launches = [check_launch(gather_entries.address(), job, (memory, table, vectors), explain)]
