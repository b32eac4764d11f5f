"""Mixtures of experts. A *choice* is one token's use of one expert, and choices are sorted into rows by expert."""

import math

import numpy as np

from octavo.cpu.linear.chain import ITEM_ROWS, Chain, Routing, item_count
from octavo.cpu.linear.projection import Run
from octavo.cpu.rowwise.row_launches import Share, item_rows, row_launch
from octavo.cpu.rowwise.rows import NO_ROWS, Rows, read_index, read_row, rows_of, write_index, write_row
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import Extent, Launch, launch
from octavo.cpu.runtime.memory import CACHE_LINE, Workspace, round_up, workspace
from octavo.cpu.simd import GRANULE, Bytes, Floats, Int64s, Record, View, fma, zeros
from octavo.cpu.simd.math import exp
from octavo.formats import F32, I64

MAX_EXPERTS = 1 << 16  # bounded by a thread's scratch, like the next
MAX_OUTPUTS = 1 << 18
_CHUNK_BYTES = 128 << 20  # bounds the workspace. The more tokens a chunk has, the fewer times each expert is read.
_LOWEST = float(np.finfo(np.float32).min)


class Sorting(Record):
    ids: Rows  # [tokens, choices]
    first_token: int
    tokens: int
    choices: int
    experts: int
    threads: int
    panel_groups: int
    extent: Bytes
    runs: Bytes
    tokens_of_rows: Int64s  # this and the next are -1 where a choice is skipped
    rows_of_choices: Int64s


class Mixing(Record):
    share: Share
    first_token: int
    choices: int
    rows_of_choices: Int64s
    results: Floats
    width: int  # of a row of the results
    weights: Rows
    addend: Rows  # may be null
    out: Rows


class Choosing(Record):
    share: Share
    logits: Rows
    choices: int
    normalise: int
    ids: Rows
    weights: Rows


@Kernel
def sort_choices(job: Sorting, item: int, scratch: View) -> None:
    counts, choices = scratch.cast(I64), job.tokens * job.choices
    for expert in range(job.experts):
        counts[expert] = 0
    for choice in range(choices):
        expert = read_index(job.ids, job.first_token + choice // job.choices, choice % job.choices)
        expert = expert if expert < job.experts else -1  # checked already, but the array may have changed since
        job.rows_of_choices[choice], job.tokens_of_rows[choice] = expert, -1
        if expert >= 0:
            counts[expert] = counts[expert] + 1
    runs, row = 0, 0
    for expert in range(job.experts):
        count, counts[expert] = counts[expert], row  # from here on, its next free row
        for remaining in range((count + ITEM_ROWS - 1) // ITEM_ROWS, 0, -1):
            run = Run.at(job.runs)[runs]
            run.expert, run.first_row, run.rows = expert, row, count // remaining
            runs, row, count = runs + 1, row + run.rows, count - run.rows
    for choice in range(choices):
        expert = job.rows_of_choices[choice]
        if expert >= 0:
            row = counts[expert]
            job.rows_of_choices[choice], job.tokens_of_rows[row], counts[expert] = row, choice // job.choices, row + 1
    extent = Extent.at(job.extent)
    extent.items, extent.threads = runs * job.panel_groups, job.threads


@Kernel
def mix(job: Mixing, item: int, scratch: View) -> None:
    """Sums in the order of a token's choices, so its bits do not depend on the other tokens."""
    sums, weights = scratch.cast(F32), scratch.cast(F32).after(job.width)
    first, stop = item_rows(job.share, item)
    for token in range(first, stop):
        for column in range(0, job.width, GRANULE):
            sums.after(column).store(zeros(1, GRANULE))
        if not job.addend.data.is_null:
            read_row(job.addend, job.first_token + token, 0, job.share.columns, sums)
        read_row(job.weights, job.first_token + token, 0, job.choices, weights)
        for choice in range(job.choices):
            row = job.rows_of_choices[token * job.choices + choice]
            for column in range(0, job.width if row >= 0 else 0, GRANULE):
                result = job.results.after(row * job.width + column).load(GRANULE)
                sums.after(column).store(fma(result, weights[choice], sums.after(column).load(GRANULE)))
        write_row(job.out, job.first_token + token, 0, job.share.columns, sums)


@Kernel
def choose_experts(job: Choosing, item: int, scratch: View) -> None:
    logits, experts = scratch.cast(F32), job.share.columns
    ranks, chosen = logits.after(MAX_EXPERTS), logits.after(2 * MAX_EXPERTS)
    first, stop = item_rows(job.share, item)
    for token in range(first, stop):
        read_row(job.logits, token, 0, experts, logits)
        for expert in range(experts):  # NaN ranks first, so that it shows in the weights
            ranks[expert] = math.inf if logits[expert] != logits[expert] else max(logits[expert], _LOWEST)
        for choice in range(job.choices):
            best = 0
            for expert in range(1, experts):
                best = expert if ranks[expert] > ranks[best] else best
            ranks[best], chosen[choice] = -math.inf, logits[best]
            write_index(job.ids, token, choice, best)
        highest, summed, total = chosen[0], chosen if job.normalise else logits, 0.0
        for number in range(job.choices if job.normalise else experts):
            total += exp(summed[number] - highest)
        for choice in range(job.choices):
            chosen[choice] = exp(chosen[choice] - highest) / total
        write_row(job.weights, token, 0, job.choices, chosen)


def choosing_launch(logits: np.ndarray, normalise: bool, ids: np.ndarray, weights: np.ndarray) -> Launch:
    fields = rows_of(logits), ids.shape[-1], normalise, rows_of(ids), rows_of(weights)
    return row_launch(choose_experts, Choosing, logits.shape, fields, (logits, ids, weights))


def _in_chunks(
    chain: Chain, space: Workspace, tokens: int, chunk: int, choices: int, x: bytes, ids: bytes, *mixed: bytes
) -> list[Launch]:
    """`mixed` are the weights, the addend and the output."""
    last, most_rows, threads = chain.layers[-1], chunk * choices, thread_count()
    width = round_up(last.outputs, GRANULE)
    work = choices * (chunk + 2) * last.inputs * last.outputs
    panel_groups = -(-item_count(work, threads) // min(choices, last.experts))
    results_at = most_rows * chain.row_bytes
    results = space.memory[results_at:][: most_rows * width * F32.bytes].view(np.float32).reshape(most_rows, width)
    extent = space.address + results_at + results.nbytes
    tokens_of_rows, rows_of_choices, runs = (extent + CACHE_LINE + n * most_rows * I64.bytes for n in range(3))
    routing, result = Routing(tokens_of_rows, runs, extent, panel_groups), list[Launch]()
    for first in range(0, tokens, max(chunk, 1)):
        count = min(chunk, tokens - first)
        sorting = Sorting.pack(
            *(ids, first, count, choices, last.experts, threads, panel_groups),
            *(extent, runs, tokens_of_rows, rows_of_choices),
        )
        mixing = first, choices, rows_of_choices, space.address + results_at, width, *mixed
        result += [
            launch(sort_choices.address(), sorting, None, 1, 1),
            *chain.launches((x, first), (rows_of(results), 0), count * choices, space.memory, routing),
            row_launch(mix, Mixing, (count, last.outputs), mixing, None),
        ]
    return result


def launches(
    x: np.ndarray, ids: np.ndarray, weights: np.ndarray, addend: np.ndarray | None, out: np.ndarray, chain: Chain
) -> list[Launch]:
    """Negative ids are skipped, and the rest must be in range."""
    last, tokens, choices = chain.layers[-1], x.size // x.shape[-1], ids.shape[-1]
    row_bytes = chain.row_bytes + round_up(last.outputs, GRANULE) * F32.bytes + 2 * I64.bytes
    chunks = -(-tokens // max(1, _CHUNK_BYTES // (row_bytes * choices)))
    chunk, arrays = -(-tokens // max(chunks, 1)), (x, ids, weights, addend, out)
    runs = last.experts + chunk * choices // ITEM_ROWS
    space = workspace(chunk * choices * row_bytes + CACHE_LINE + runs * Run.size)
    packed = [NO_ROWS if array is None else rows_of(array) for array in arrays]
    return chain.remembered(_in_chunks, space, arrays, tokens, chunk, choices, *packed)
