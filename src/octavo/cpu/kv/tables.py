"""Batches made from callers' lengths and page tables.

A caller may change those arrays between replays of a graph, so a kernel checks and copies them each time the call runs.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from octavo.cpu.kv.batches import MAX_TOKENS, AnyBatch, Batch, Entry
from octavo.cpu.rowwise.rows import NO_ROWS, Rows, read_index, rows_of
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import check_launch
from octavo.cpu.runtime.memory import address_of
from octavo.cpu.simd import Bytes, Int32s, Record, View, native
from octavo.formats import I32, I64

# The statuses with which `gather_entries` fails.
_BAD_LENGTH, _BAD_START, _BAD_COUNT, _BAD_TOTAL, _BAD_PAGE = range(1, 6)
_MESSAGES = {
    _BAD_LENGTH: "lengths[{sequence}] is {value:,}, but must be from 0 to {detail:,}, which is what its pages can hold",
    _BAD_START: "starts[{sequence}] is {value:,}, but must be from 0 to the sequence's length, {detail:,}",
    _BAD_COUNT: "sequence {sequence} has {value:,} new tokens, but can have from 0 to {detail:,}",
    _BAD_TOTAL: "query_lengths add up to {value:,}, but there are {detail:,} tokens",
    _BAD_PAGE: "page_table[{sequence}, {detail}] is {value:,}, which is not one of the {pages:,} pages",
}


class Outcome(Record):
    """What `gather_entries` leaves: a batch or, if it fails, the numbers for the error message."""

    batch: Batch
    sequence: int
    value: int  # the number that is out of range
    detail: int  # the bound that it breaks or, for a page, its column in the table


_BATCH_AT = Outcome.words("batch")[0] * I64.bytes


class Tables(Record):
    outcome: Bytes  # room for an `Outcome`
    entries: Bytes  # room for an `Entry` for each sequence
    copies: Int32s  # room for a copy of the page table, [sequences, columns]
    sequences: int
    tokens: int
    columns: int
    pages: int
    page_size: int
    most_tokens: int  # the most that one sequence can hold
    writing: int
    lengths: Rows
    table: Rows  # null if sequence `n` has page `n` alone
    counts: Rows  # each sequence's new tokens; null if the sequences have equal shares of the tokens
    starts: Rows  # each sequence's left padding; null if there is none
    active: Rows  # 0 for a sequence that is to be skipped; null if none is


@native
def _fail(job: Tables, status: int, sequence: int, value: int, detail: int) -> int:
    outcome = Outcome.at(job.outcome)
    outcome.sequence = sequence
    outcome.value = value
    outcome.detail = detail
    return status


@native
def _read_or(rows: Rows, row: int, column: int, default: int) -> int:
    """Read an index from an optional array."""
    return default if rows.data.is_null else read_index(rows, row, column)


@Kernel
def gather_entries(job: Tables, item: int, scratch: View) -> int:
    """Check a caller's vectors [sequences] and page table [sequences, columns], and build a `Batch` from them.

    Only the columns that hold tokens are checked and copied. The whole batch is a single work item.
    """
    tokens = 0
    for sequence in range(job.sequences):
        count = _read_or(job.counts, 0, sequence, job.tokens // job.sequences)
        if count < 0 or count > job.tokens:
            return _fail(job, _BAD_COUNT, sequence, count, job.tokens)
        entry = Entry.at(job.entries)[sequence]
        entry.first_token = tokens
        tokens += count

        if _read_or(job.active, 0, sequence, 1):
            length = read_index(job.lengths, 0, sequence)
            start = _read_or(job.starts, 0, sequence, 0)
        else:  # the sequence keeps its rows of the call's arrays, but has no tokens
            count = start = length = 0
        if length < 0 or length > job.most_tokens:
            return _fail(job, _BAD_LENGTH, sequence, length, job.most_tokens)
        if start < 0 or start > length:
            return _fail(job, _BAD_START, sequence, start, length)
        if job.writing and count > length - start:
            return _fail(job, _BAD_COUNT, sequence, count, length - start)
        entry.length = length - start
        entry.whole_length = length - start
        entry.tokens = count
        entry.start = start

        entry.table = job.copies.after(sequence * job.columns)
        if start < length:
            for column in range(start // job.page_size, (length - 1) // job.page_size + 1):
                page = _read_or(job.table, sequence, column, sequence)
                if page < 0 or page >= job.pages:
                    return _fail(job, _BAD_PAGE, sequence, page, column)
                entry.table[column] = page
    if tokens != job.tokens:
        return _fail(job, _BAD_TOTAL, 0, tokens, job.tokens)

    batch = Outcome.at(job.outcome).batch
    batch.entries = job.entries
    batch.sequences = job.sequences
    batch.tokens = tokens
    batch.fault = 0
    return 0


def _explain(memory: np.ndarray, pages: int, status: int) -> Exception:
    outcome = memory[: Outcome.size].view(np.int64)
    sequence, value, detail = outcome[Outcome.words("sequence", "value", "detail")]
    return ValueError(_MESSAGES[status].format(sequence=sequence, value=value, detail=detail, pages=pages))


class TableBatch(AnyBatch):
    """A batch that its own launch fills in from a caller's arrays.

    `vectors` are the lengths, the counts of new tokens, the starts and the active flags. The last three may be None.
    """

    def __init__(
        self,
        tokens: int,
        pages: int,
        page_size: int,
        table: np.ndarray | None,
        vectors: Sequence[np.ndarray | None],
        writing: bool,
    ) -> None:
        lengths, counts, starts, active = vectors
        assert lengths is not None
        sequences = len(lengths)
        columns = 1 if table is None else table.shape[1]
        # One allocation holds the `Outcome`, then the entries, and then the copy of the table.
        copies_at = Outcome.size + sequences * Entry.size
        memory = np.zeros(copies_at + sequences * columns * I32.bytes, np.uint8)
        address = address_of(memory)
        job = Tables.pack(
            outcome=address,
            entries=address + Outcome.size,
            copies=address + copies_at,
            sequences=sequences,
            tokens=tokens,
            columns=columns,
            pages=pages,
            page_size=page_size,
            most_tokens=min(columns * page_size, MAX_TOKENS),
            writing=writing,
            lengths=rows_of(lengths),
            table=NO_ROWS if table is None else rows_of(table),
            counts=NO_ROWS if counts is None else rows_of(counts),
            starts=NO_ROWS if starts is None else rows_of(starts),
            active=NO_ROWS if active is None else rows_of(active),
        )
        explain = partial(_explain, memory, pages)
        self.address = address + _BATCH_AT
        self.most_sequences = sequences
        self.launches = [check_launch(gather_entries.address(), job, (memory, table, vectors), explain)]
