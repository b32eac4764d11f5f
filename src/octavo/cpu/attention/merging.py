"""Merging finished (output, LSE) states. The weights of a *run* of rows are worked out together."""

from collections.abc import Sequence

import numpy as np

from octavo.cpu.attention.state import LOWEST, NEGATIVE_INFINITY
from octavo.cpu.row_launches import Share, item_rows, row_launch, streamed
from octavo.cpu.rows import Rows, is_plain, locate, read_row, rows_of, write_row
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Launch
from octavo.cpu.runtime.memory import address_of
from octavo.cpu.simd import GRANULE, Floats, Record, Tile, View, fma, full, maximum, native, switch, zeros
from octavo.cpu.simd.math import log, softmax_weight
from octavo.formats import F32, FLOATS, Format

_RUN_FLOATS = 4096  # whose sums stay in the L1 cache


class Merging(Record):
    """Followed by two `Rows` for each state: its output and its LSE."""

    share: Share  # whose rows are runs
    runs: int  # in each row of an LSE
    run_rows: int  # at most a granule
    heads: int  # the length of that row
    width: int
    states: int
    out: Rows
    lse: Floats


@native
def _logits(job: Merging, state: int, token: int, first: int, count: int, spare: View) -> Tile:
    read_row(Rows.at(job[1].memory)[2 * state + 1], token, first, count, spare)
    return spare.load(GRANULE)


@native
def _add_share(element: Format, sums: View, output: View, share: float, width: int, out: View) -> None:
    for column in range(0, width, GRANULE):
        out.cast(element).after(column).prefetch()
        part = streamed(element, output, column).load(GRANULE)
        sums.after(column).store(fma(part, share, sums.after(column).load(GRANULE)))


@native
def _merge_run(job: Merging, token: int, first: int, count: int, scratch: View) -> None:
    width, first_row, logits = job.width, token * job.heads + first, scratch.cast(F32).with_stride(GRANULE)
    shares, part = logits.row(1), logits.row(2).with_stride((width + GRANULE - 1) & -GRANULE)
    sums, highest, totals = part.row(1), full(LOWEST, GRANULE), zeros(1, GRANULE)
    for state in range(job.states):
        highest = maximum(_logits(job, state, token, first, count, logits), highest)
    for state in range(job.states):
        totals += softmax_weight(_logits(job, state, token, first, count, logits) - highest, 1.0)
    for column in range(0, count * sums.stride, GRANULE):
        sums.after(column).store(zeros(1, GRANULE))
    for state in range(job.states):
        output = Rows.at(job[1].memory)[2 * state]
        shares.store(softmax_weight(_logits(job, state, token, first, count, logits) - highest, 1.0) / totals)
        for number in range(count):
            if logits[number] == NEGATIVE_INFINITY:  # an empty state's output may hold anything
                continue
            out = locate(job.out, first_row + number, 0)
            if is_plain(output, output.layout.format, width):
                row = locate(output, first_row + number, 0)
                switch(output.layout.format, FLOATS, _add_share, sums.row(number), row, shares[number], width, out)
            else:
                read_row(output, first_row + number, 0, width, part)
                _add_share(F32, sums.row(number), part, shares[number], width, out)
    logits.store(highest)
    shares.store(totals)
    for number in range(count):
        write_row(job.out, first_row + number, 0, width, sums.row(number))
        job.lse[first_row + number] = logits[number] + log(shares[number])


@Kernel
def merge_rows(job: Merging, item: int, scratch: View) -> None:
    start, stop = item_rows(job.share, item)
    for run in range(start, stop):
        first = run % job.runs * job.run_rows
        _merge_run(job, run // job.runs, first, min(job.run_rows, job.heads - first), scratch)


def launches(
    outputs: Sequence[np.ndarray], lses: Sequence[np.ndarray], out: np.ndarray, lse: np.ndarray
) -> list[Launch]:
    (*tokens, heads), width = lse.shape or (1,), out.shape[-1]
    run_rows = max(min(GRANULE, _RUN_FLOATS // width, heads), 1)
    runs, pairs = -(-heads // run_rows), zip(outputs, map(np.atleast_1d, lses), strict=True)
    fields = runs, run_rows, heads, width, len(outputs), rows_of(out), address_of(lse)
    shape, sources = (*tokens, runs, run_rows * width), b"".join(rows_of(array) for pair in pairs for array in pair)
    return [row_launch(merge_rows, Merging, shape, fields, (outputs, lses, out, lse), sources)]
