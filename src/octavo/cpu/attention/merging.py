"""`merge_states`: joining finished (output, LSE) pairs, which attention computed over disjoint sets of keys.

A *run* is up to a granule of neighbouring rows, whose LSEs fill one tile and so are weighed together.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from octavo.cpu.attention.state import LOWEST
from octavo.cpu.rowwise.row_launches import cut_into_items, streamed
from octavo.cpu.rowwise.rows import Rows, is_plain, locate, read_row, rows_of, write_row
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import Launch, launch
from octavo.cpu.runtime.memory import address_of
from octavo.cpu.simd import (
    GRANULE,
    Bytes,
    Floats,
    Record,
    View,
    fma,
    full,
    maximum,
    native,
    switch,
    unrolled,
    where,
    zeros,
)
from octavo.cpu.simd.math import log, softmax_weight
from octavo.formats import F32, FLOATS, Format

MAX_STATES = 1 << 15  # bounded by a thread's scratch


class InputState(Record):
    """One of the states to merge."""

    output: Rows  # [tokens, heads, width]
    lse: Rows  # [tokens, heads]


class Merging(Record):
    """The kernel's arguments. A `InputState` for each state follows them."""

    runs: int  # in all
    item_runs: int  # in each work item
    token_runs: int  # in each token's heads
    heads: int  # the LSEs' last axis; all the axes before it count as tokens
    width: int
    states: int
    out: Rows
    lse: Floats


class _Term(Record):
    """A state's row, and its share of the result."""

    row: Bytes
    share: float


class _Offsets(NamedTuple):
    """The layout of scratch, in bytes. It starts with a granule of shares for each state."""

    spare: int  # room for the terms, or for one row as floats, or for two granules
    sums: int  # a second row of floats, for when `spare` holds the first


@unrolled
def _offsets(states: Any, width: Any) -> _Offsets:
    spare = states * GRANULE * F32.bytes
    return _Offsets(spare=spare, sums=spare + (width // GRANULE + 1) * GRANULE * F32.bytes)


@lru_cache(maxsize=64)
def scratch_bytes(states: int, width: int) -> int:
    offsets = _offsets(states, width)
    row_bytes = offsets.sums - offsets.spare
    return max(offsets.spare + states * _Term.size, offsets.sums + row_bytes)


@native
def _source(job: Merging, state: int) -> InputState:
    return InputState.at(job.memory.after(Merging.size))[state]


@native
def _weigh_run(job: Merging, token: int, first: int, count: int, shares: View, spare: View) -> None:
    """For `count` heads from `first` on, write the merged LSE, and each state's shares to its row of `shares`.

    An empty state's share is negative, which tells the caller to skip it, as its output may hold anything.
    """
    highest = full(LOWEST, GRANULE)
    for state in range(job.states):
        read_row(_source(job, state).lse, token, first, count, shares.row(state))
        highest = maximum(shares.row(state).load(GRANULE), highest)
    totals = zeros(1, GRANULE)
    for state in range(job.states):
        totals += softmax_weight(shares.row(state).load(GRANULE) - highest, 1.0)
    for state in range(job.states):
        logits = shares.row(state).load(GRANULE)
        shares.row(state).store(where(logits < LOWEST, -1.0, softmax_weight(logits - highest, 1.0) / totals))
    spare.store(highest)
    spare.after(GRANULE).store(totals)
    for number in range(count):
        job.lse[token * job.heads + first + number] = spare[number] + log(spare[GRANULE + number])


@native
def _add_terms(element: Format, terms: _Term, count: int, width: int, out: View) -> None:
    for column in range(0, width, GRANULE):
        sums = zeros(1, GRANULE)
        for number in range(count):
            sums = fma(streamed(element, terms[number].row, column).load(GRANULE), terms[number].share, sums)
        streamed(element, out, column).store(sums)


@native
def _merge_plain(job: Merging, row: int, shares: View, terms: _Term) -> None:
    """Merge one row where it lies, when every array has one format and whole, contiguous granules."""
    count = 0
    for state in range(job.states):
        terms[count].row = locate(_source(job, state).output, row, 0)
        terms[count].share = shares[state, 0]
        count += 0 if shares[state, 0] < 0 else 1  # the next term overwrites an empty state's
    switch(job.out.layout.format, FLOATS, _add_terms, terms, count, job.width, locate(job.out, row, 0))


@native
def _merge_through_floats(job: Merging, row: int, shares: View, part: View, sums: View) -> None:
    """Merge one row of any formats and strides. `part` and `sums` are each room for a row of floats."""
    for column in range(0, job.width, GRANULE):
        sums.after(column).store(zeros(1, GRANULE))
    for state in range(job.states):
        if shares[state, 0] < 0:
            continue
        read_row(_source(job, state).output, row, 0, job.width, part)
        for column in range(0, job.width, GRANULE):
            own = sums.after(column)
            own.store(fma(part.after(column).load(GRANULE), shares[state, 0], own.load(GRANULE)))
    write_row(job.out, row, 0, job.width, sums)


@Kernel
def merge_rows(job: Merging, item: int, scratch: View) -> None:
    """Compute `lse = log(sum(exp(lses)))` and `out = sum(exp(lses - lse) * outputs)`, summing over the states.

    Outputs are [tokens, heads, width] and LSEs [tokens, heads], in any float formats and with any strides. One work
    item is `job.item_runs` consecutive runs.
    """
    offsets = _offsets(job.states, job.width)
    shares = scratch.cast(F32).with_stride(GRANULE)
    spare = scratch.after(offsets.spare).cast(F32)
    sums = scratch.after(offsets.sums).cast(F32)
    out_format = job.out.layout.format
    plain = is_plain(job.out, out_format, job.width)
    for state in range(job.states):
        plain = plain and is_plain(_source(job, state).output, out_format, job.width)
    for run in range(item * job.item_runs, min((item + 1) * job.item_runs, job.runs)):
        token = run // job.token_runs
        first = run % job.token_runs * GRANULE
        count = min(GRANULE, job.heads - first)
        _weigh_run(job, token, first, count, shares, spare)
        for number in range(count):
            row = token * job.heads + first + number
            if plain:
                _merge_plain(job, row, shares.after(number), _Term.at(spare))
            else:
                _merge_through_floats(job, row, shares.after(number), spare, sums)


def launches(
    outputs: Sequence[np.ndarray], lses: Sequence[np.ndarray], out: np.ndarray, lse: np.ndarray
) -> list[Launch]:
    """Merge `outputs` [..., width] and their `lses` [...] into `out`, and into `lse`, which is contiguous float32."""
    heads = lse.shape[-1] if lse.ndim else 1
    width = out.shape[-1]
    token_runs = -(-heads // GRANULE)
    runs = math.prod(lse.shape[:-1]) * token_runs
    item_runs, items, threads = cut_into_items(runs, min(heads, GRANULE) * width, thread_count())
    job = Merging.pack(
        runs=runs,
        item_runs=item_runs,
        token_runs=token_runs,
        heads=heads,
        width=width,
        states=len(outputs),
        out=rows_of(out),
        lse=address_of(lse),
    )
    sources = b"".join(
        InputState.pack(output=rows_of(output), lse=rows_of(np.atleast_1d(logits)))
        for output, logits in zip(outputs, lses, strict=True)
    )
    scratch = scratch_bytes(len(outputs), width)
    return [launch(merge_rows.address(), job + sources, (outputs, lses, out, lse), items, threads, scratch=scratch)]
