"""Large calls split evenly over 64 threads. Their items are weighed, and dealt out as threads come free."""

import heapq
from types import SimpleNamespace

import numpy as np
import pytest

from octavo.bench.cases import RAGGED_LENGTHS, AttentionCase, MlpCase, MoeCase
from octavo.compat.addresses import view_of
from octavo.cpu.attention.arguments import Attention, Piece, Plan
from octavo.cpu.linear.panels import Weights
from octavo.cpu.linear.projection import Projection, Run, _first_panel, project
from octavo.cpu.runtime import pool
from octavo.cpu.runtime.launch import Header
from octavo.execution import dispatch
from octavo.formats import F16, I64, INT8

THREADS = 64


def fields(record, words):
    return SimpleNamespace(**{name: words[record.words(name)[0] :] for name in record._fields})


def words_at(address, count):
    return view_of(int(address), "", I64.dtype, (int(count),))


def launches_of(call):
    """It has run, so their plans have been made."""
    dispatch.enter(recording := dispatch.Recording())
    call()
    dispatch.leave()
    [op] = recording.ops
    pool.run(op.launches)
    for launch in op.launches:
        header = fields(Header, words := np.frombuffer(launch.code, np.int64))
        items, threads = words_at(header.planned[0], 2) if header.planned[0] else (header.items[0], header.threads[0])
        yield header.function[0], int(items), min(threads, THREADS), words[Header.size // 8 :]


def finish_time(works, threads):
    clocks = [0] * threads
    for work in works:
        heapq.heapreplace(clocks, clocks[0] + work)
    return max(clocks)


def attention_balance(case):
    *_, (_, items, threads, words) = launches_of(case.calls(1)[0])
    plan = fields(Plan, fields(Attention, words).plan)
    firsts = words_at(plan.first_pieces[0], items + 1)
    works = words_at(plan.pieces[0], firsts[-1] * Piece.size // 8)[Piece.words("work")[0] :: Piece.size // 8]
    return works.sum() / THREADS / finish_time(np.add.reduceat(works, firsts[:-1]), threads)


def layer_balance(case):
    total = longest = 0
    for function, items, threads, words in launches_of(case.calls(1)[0]):
        if function == project.address(case.stored):
            job = fields(Projection, words)
            weights, groups, size = fields(Weights, job.weights), job.panel_groups[0], job.item_rows[0]
            outline = SimpleNamespace(panel_groups=groups, weights=SimpleNamespace(count=weights.count[0]))
            panels = np.diff([_first_panel.function(outline, group) for group in range(groups + 1)])
            if job.runs[0]:
                works = np.outer(panels, words_at(job.runs[0], items // groups * 3)[Run.words("rows")[0] :: 3])
            else:
                works = np.outer(np.minimum(case.tokens - size * np.arange(items // groups), size), panels)
            total += works.sum() * weights.depth[0]
            longest += finish_time(works.ravel(), threads) * weights.depth[0]
    return total / THREADS / longest


CASES = [
    AttentionCase(F16, (32768,), dim=16),
    AttentionCase(INT8, (131072,), 1, 8, 1, 64),
    AttentionCase(F16, RAGGED_LENGTHS, dim=16),
    AttentionCase(F16, (100,) * 300, dim=16),
    AttentionCase(F16, (2048,), 2048, dim=16),
    AttentionCase(F16, (20_000,), 16, dim=16),
    *(MlpCase(F16, tokens, 4096, 2048) for tokens in (1, 30, 512)),
    MlpCase(F16, 200, 5120, 1536),
    *(MoeCase(F16, tokens, experts=16) for tokens in (1, 30, 512)),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_thread_has_much_more_than_its_share(case, use_threads):
    use_threads(THREADS)
    assert (attention_balance if isinstance(case, AttentionCase) else layer_balance)(case) >= 0.85


def test_few_tokens_are_split_no_finer_than_a_panel(use_threads):
    use_threads(THREADS)
    assert layer_balance(MlpCase(F16, 1, 5120, 1536)) >= 0.7  # 48 panels, and then 80
