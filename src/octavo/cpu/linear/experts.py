"""Mixtures of experts: top-k routing, and running the chosen experts as a grouped GEMM.

A *choice* is one token's use of one expert, so each token has `top_k` of them. A call has three parts:

1. `sort_choices` gives each choice a row, so that each expert's rows are consecutive.
2. The stages of a gated MLP (`chain.py`) run on those rows, and leave an fp32 result for each.
3. `mix` adds up each token's results, times their routing weights.
"""

import math

import numpy as np

from octavo.cpu.linear.activations import RowSlice
from octavo.cpu.linear.chain import Chain, float_rows
from octavo.cpu.linear.projection import MOST_GROUP_ROWS, Routing, RowGroup, item_count
from octavo.cpu.rowwise.row_launches import Share, item_rows, plan_rows
from octavo.cpu.rowwise.rows import NO_ROWS, Rows, read_index, read_row, rows_of, write_index, write_row
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import Extent, Launch, launch
from octavo.cpu.runtime.memory import CACHE_LINE, Workspace, round_up, workspace
from octavo.cpu.simd import GRANULE, Bytes, Floats, Int64s, Record, View, fma, zeros
from octavo.cpu.simd.math import exp
from octavo.formats import F32, I64

# A thread's scratch bounds both of these.
MAX_EXPERTS = 1 << 16
MAX_OUTPUTS = 1 << 18

_CHUNK_BYTES = 128 << 20  # bounds the workspace. The more tokens a chunk has, the fewer times each expert is read.
_LOWEST = float(np.finfo(np.float32).min)

# Where `choose_experts` keeps its second and third arrays in scratch, in floats. The logits come first.
_RANKS_OFFSET = MAX_EXPERTS
_CHOSEN_OFFSET = 2 * MAX_EXPERTS


class Sorting(Record):
    ids: Rows  # [tokens, top_k]
    first_token: int
    tokens: int
    top_k: int
    experts: int
    threads: int  # for the GEMMs' launches
    panel_groups: int  # how many of a GEMM's work items share each row group
    # The kernel writes the rest.
    extent: Bytes  # the `Extent` of each GEMM's launch
    row_groups: Bytes
    tokens_of_rows: Int64s  # counted from `first_token`; -1 for the rows that skipped choices leave unused
    rows_of_choices: Int64s  # [tokens, top_k]; -1 for a skipped choice


class Mixing(Record):
    share: Share  # of the output's rows
    first_token: int
    top_k: int
    rows_of_choices: Int64s
    results: Floats  # [row, width]
    width: int  # the outputs, rounded up to whole granules
    weights: Rows  # [tokens, top_k]
    addend: Rows  # null if there is none
    out: Rows


class Choosing(Record):
    share: Share  # of the logits' rows
    logits: Rows  # [tokens, experts]
    top_k: int
    normalise: int  # whether the softmax is over the chosen experts alone
    ids: Rows  # [tokens, top_k]
    weights: Rows  # [tokens, top_k]


@Kernel
def sort_choices(job: Sorting, item: int, scratch: View) -> None:
    """Counting-sort the choices `ids` [tokens, top_k] by expert, and plan the GEMMs. One work item does it all."""
    choices = job.tokens * job.top_k

    # Count each expert's choices. Until the last loop, `rows_of_choices` holds each choice's expert.
    counts = scratch.cast(I64)
    for expert in range(job.experts):
        counts[expert] = 0
    for choice in range(choices):
        expert = read_index(job.ids, job.first_token + choice // job.top_k, choice % job.top_k)
        if expert >= job.experts:  # the ids have been checked, but the array may have changed since
            expert = -1
        job.rows_of_choices[choice] = expert
        job.tokens_of_rows[choice] = -1
        if expert >= 0:
            counts[expert] = counts[expert] + 1

    # Cut each expert's rows into groups of nearly equal size. Its next free row then takes the place of its count.
    next_rows = counts
    group_count = 0
    row = 0
    for expert in range(job.experts):
        ungrouped = counts[expert]
        next_rows[expert] = row
        for groups_to_make in range((ungrouped + MOST_GROUP_ROWS - 1) // MOST_GROUP_ROWS, 0, -1):
            group = RowGroup.at(job.row_groups)[group_count]
            group.expert = expert
            group.first_row = row
            group.rows = ungrouped // groups_to_make
            group_count += 1
            row += group.rows
            ungrouped -= group.rows

    for choice in range(choices):
        expert = job.rows_of_choices[choice]
        if expert >= 0:
            row = next_rows[expert]
            next_rows[expert] = row + 1
            job.rows_of_choices[choice] = row
            job.tokens_of_rows[row] = choice // job.top_k

    extent = Extent.at(job.extent)
    extent.items = group_count * job.panel_groups
    extent.threads = job.threads


@Kernel
def mix(job: Mixing, item: int, scratch: View) -> None:
    """Set each token's row of `out` to its addend plus its experts' results times their weights.

    One work item is a range of tokens. A sum runs in the order of the token's own choices, so its bits do not depend
    on the other tokens.
    """
    sums = scratch.cast(F32)
    weights = sums.after(job.width)
    first, stop = item_rows(job.share, item)
    for token in range(first, stop):
        for column in range(0, job.width, GRANULE):
            sums.after(column).store(zeros(1, GRANULE))
        if not job.addend.data.is_null:
            read_row(job.addend, job.first_token + token, 0, job.share.columns, sums)
        read_row(job.weights, job.first_token + token, 0, job.top_k, weights)
        for choice in range(job.top_k):
            row = job.rows_of_choices[token * job.top_k + choice]
            if row >= 0:
                for column in range(0, job.width, GRANULE):
                    result = job.results.after(row * job.width + column).load(GRANULE)
                    sums.after(column).store(fma(result, weights[choice], sums.after(column).load(GRANULE)))
        write_row(job.out, job.first_token + token, 0, job.share.columns, sums)


@Kernel
def choose_experts(job: Choosing, item: int, scratch: View) -> None:
    """Write the ids of each token's `top_k` highest logits [tokens, experts], best first, and their softmax weights.

    One work item is a range of tokens. Among equal logits, the lowest id wins.
    """
    experts = job.share.columns
    logits = scratch.cast(F32)
    ranks = logits.after(_RANKS_OFFSET)
    chosen = logits.after(_CHOSEN_OFFSET)
    first, stop = item_rows(job.share, item)
    for token in range(first, stop):
        read_row(job.logits, token, 0, experts, logits)
        # NaN ranks first, so that it shows in the weights. A rank of minus infinity marks an expert already chosen.
        for expert in range(experts):
            ranks[expert] = math.inf if logits[expert] != logits[expert] else max(logits[expert], _LOWEST)
        for choice in range(job.top_k):
            best = 0
            for expert in range(1, experts):
                best = expert if ranks[expert] > ranks[best] else best
            ranks[best] = -math.inf
            chosen[choice] = logits[best]
            write_index(job.ids, token, choice, best)

        highest = chosen[0]
        softmax_logits = chosen if job.normalise else logits
        total = 0.0
        for number in range(job.top_k if job.normalise else experts):
            total += exp(softmax_logits[number] - highest)
        for choice in range(job.top_k):
            chosen[choice] = exp(chosen[choice] - highest) / total
        write_row(job.weights, token, 0, job.top_k, chosen)


def choosing_launch(logits: np.ndarray, normalise: bool, ids: np.ndarray, weights: np.ndarray) -> Launch:
    """The launch that routes `logits` [..., experts], and writes `ids` and `weights`, both [..., top_k]."""
    top_k = ids.shape[-1]
    plan = plan_rows(logits.shape)
    job = Choosing.pack(
        share=plan.share,
        logits=rows_of(logits),
        top_k=top_k,
        normalise=normalise,
        ids=rows_of(ids),
        weights=rows_of(weights),
    )
    scratch = (_CHOSEN_OFFSET + top_k) * F32.bytes
    return launch(choose_experts.address(), job, (logits, ids, weights), plan.items, plan.threads, scratch=scratch)


def _in_chunks(
    chain: Chain,
    space: Workspace,
    tokens: int,
    chunk_tokens: int,
    top_k: int,
    x: bytes,
    ids: bytes,
    weights: bytes,
    addend: bytes,
    out: bytes,
) -> list[Launch]:
    """The launches for each chunk of tokens in turn. The last five arguments are packed `Rows`."""
    down = chain.output
    threads = thread_count()
    work = top_k * (chunk_tokens + 2) * down.inputs * down.outputs
    fewest_row_groups = min(top_k, down.experts)
    panel_groups = -(-item_count(work, threads) // fewest_row_groups)

    # The chain uses the start of the workspace, and these follow it. `launches` has made room for them.
    most_rows = chunk_tokens * top_k
    width = round_up(down.outputs, GRANULE)
    results_offset = most_rows * chain.row_bytes
    results = space.address + results_offset
    extent = results + most_rows * width * F32.bytes
    tokens_of_rows = extent + CACHE_LINE
    rows_of_choices = tokens_of_rows + most_rows * I64.bytes
    row_groups = rows_of_choices + most_rows * I64.bytes

    routing = Routing(tokens=tokens_of_rows, row_groups=row_groups, extent=extent, panel_groups=panel_groups)
    destination = float_rows(space, results_offset, most_rows, width)
    mixing_scratch = (width + round_up(top_k, GRANULE)) * F32.bytes
    result = []
    for first in range(0, tokens, chunk_tokens):
        count = min(chunk_tokens, tokens - first)
        sorting = Sorting.pack(
            ids=ids,
            first_token=first,
            tokens=count,
            top_k=top_k,
            experts=down.experts,
            threads=threads,
            panel_groups=panel_groups,
            extent=extent,
            row_groups=row_groups,
            tokens_of_rows=tokens_of_rows,
            rows_of_choices=rows_of_choices,
        )
        result.append(launch(sort_choices.address(), sorting, None, 1, 1, scratch=down.experts * I64.bytes))
        result += chain.stages(RowSlice.pack(array=x, first=first), destination, count * top_k, space, routing)
        plan = plan_rows((count, down.outputs))
        mixing = Mixing.pack(
            share=plan.share,
            first_token=first,
            top_k=top_k,
            rows_of_choices=rows_of_choices,
            results=results,
            width=width,
            weights=weights,
            addend=addend,
            out=out,
        )
        result.append(launch(mix.address(), mixing, None, plan.items, plan.threads, scratch=mixing_scratch))
    return result


def launches(
    x: np.ndarray, ids: np.ndarray, weights: np.ndarray, addend: np.ndarray | None, out: np.ndarray, chain: Chain
) -> list[Launch]:
    """The launches that apply a mixture of experts to `x`. Negative ids are skipped, and the rest must be in range."""
    down = chain.output
    tokens = x.size // x.shape[-1]
    top_k = ids.shape[-1]
    if not tokens:
        return []

    # Each row has its part of the chain's regions, a result, and an entry in each of the two tables.
    row_bytes = chain.row_bytes + round_up(down.outputs, GRANULE) * F32.bytes + 2 * I64.bytes
    most_chunk_tokens = max(1, _CHUNK_BYTES // (row_bytes * top_k))
    chunks = -(-tokens // most_chunk_tokens)
    chunk_tokens = -(-tokens // chunks)
    most_rows = chunk_tokens * top_k
    most_row_groups = down.experts + most_rows // MOST_GROUP_ROWS
    space = workspace(most_rows * row_bytes + CACHE_LINE + most_row_groups * RowGroup.size)

    addend_rows = NO_ROWS if addend is None else rows_of(addend)
    arguments = tokens, chunk_tokens, top_k, rows_of(x), rows_of(ids), rows_of(weights), addend_rows, rows_of(out)
    return chain.cached_launches(_in_chunks, space, (x, ids, weights, addend, out), arguments)
