"""Merging finished (output, LSE) states. The weights of a *run*, a granule of rows, are worked out together."""

from collections.abc import Sequence

import numpy as np

from octavo.cpu.attention.state import LOWEST
from octavo.cpu.rowwise.row_launches import Share, item_rows, row_launch, streamed
from octavo.cpu.rowwise.rows import Rows, is_plain, locate, read_row, rows_of, write_row
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Launch
from octavo.cpu.runtime.memory import address_of
from octavo.cpu.simd import GRANULE, Bytes, Floats, Record, View, fma, full, maximum, native, switch, where, zeros
from octavo.cpu.simd.math import log, softmax_weight
from octavo.formats import F32, FLOATS, U8, Format

MAX_STATES = 1 << 15  # bounded by a thread's scratch


class Merging(Record):
    """Followed by two `Rows` for each state: its output and its LSE."""

    share: Share  # whose rows are runs
    runs: int  # in each row of an LSE
    heads: int  # the length of that row
    width: int
    states: int
    out: Rows
    lse: Floats


class _Term(Record):
    row: Bytes
    share: float


@native
def _output(job: Merging, state: int) -> Rows:
    return Rows.at(job[1].memory)[2 * state]


@native
def _weigh_run(job: Merging, token: int, first: int, count: int, shares: View) -> None:
    """Fill a row of `shares` for each state, and the LSE. An empty state's is negative: its output may be anything."""
    highest, totals = full(LOWEST, GRANULE), zeros(1, GRANULE)
    for state in range(job.states):
        read_row(_output(job, state)[1], token, first, count, shares.row(state))
        highest = maximum(shares.row(state).load(GRANULE), highest)
    for state in range(job.states):
        totals += softmax_weight(shares.row(state).load(GRANULE) - highest, 1.0)
    for state in range(job.states):
        logits = shares.row(state).load(GRANULE)
        shares.row(state).store(where(logits < LOWEST, -1.0, softmax_weight(logits - highest, 1.0) / totals))
    spare = shares.row(job.states)
    spare.store(highest)
    spare.row(1).store(totals)
    for number in range(count):
        job.lse[token * job.heads + first + number] = spare[number] + log(spare[1, number])


@native
def _add_terms(element: Format, terms: _Term, count: int, width: int, out: View) -> None:
    for column in range(0, width, GRANULE):
        sums = zeros(1, GRANULE)
        for number in range(count):
            sums = fma(streamed(element, terms[number].row, column).load(GRANULE), terms[number].share, sums)
        streamed(element, out, column).store(sums)


@native
def _merge_plain(job: Merging, row: int, shares: View, terms: _Term) -> None:
    count = 0
    for state in range(job.states):
        terms[count].row, terms[count].share = locate(_output(job, state), row, 0), shares[state, 0]
        count += 0 if shares[state, 0] < 0 else 1
    switch(job.out.layout.format, FLOATS, _add_terms, terms, count, job.width, locate(job.out, row, 0))


@native
def _merge_through_floats(job: Merging, row: int, shares: View, spare: View) -> None:
    part, sums = spare, spare.after(job.width + GRANULE & -GRANULE)
    for column in range(0, job.width, GRANULE):
        sums.after(column).store(zeros(1, GRANULE))
    for state in range(job.states):
        read_row(_output(job, state), row, 0, job.width, part)
        for column in range(0, 0 if shares[state, 0] < 0 else job.width, GRANULE):
            own = sums.after(column)
            own.store(fma(part.after(column).load(GRANULE), shares[state, 0], own.load(GRANULE)))
    write_row(job.out, row, 0, job.width, sums)


@Kernel
def merge_rows(job: Merging, item: int, scratch: View) -> None:
    shares, format = scratch.cast(F32).with_stride(GRANULE), job.out.layout.format
    spare, plain = shares.row(job.states), is_plain(job.out, format, job.width)
    for state in range(job.states):
        plain = plain and is_plain(_output(job, state), format, job.width)
    start, stop = item_rows(job.share, item)
    for run in range(start, stop):
        token, first = run // job.runs, run % job.runs * GRANULE
        count = min(GRANULE, job.heads - first)
        _weigh_run(job, token, first, count, shares)
        for number in range(count):
            if plain:
                _merge_plain(job, token * job.heads + first + number, shares.after(number), _Term.at(spare.cast(U8)))
            else:
                _merge_through_floats(job, token * job.heads + first + number, shares.after(number), spare)


def launches(
    outputs: Sequence[np.ndarray], lses: Sequence[np.ndarray], out: np.ndarray, lse: np.ndarray
) -> list[Launch]:
    (*tokens, heads), width = lse.shape or (1,), out.shape[-1]
    runs, pairs = -(-heads // GRANULE), zip(outputs, map(np.atleast_1d, lses), strict=True)
    fields = runs, heads, width, len(outputs), rows_of(out), address_of(lse)
    sources = b"".join(rows_of(array) for pair in pairs for array in pair)
    shape = *tokens, runs, min(heads, GRANULE) * width
    return [row_launch(merge_rows, Merging, shape, fields, (outputs, lses, out, lse), sources)]
