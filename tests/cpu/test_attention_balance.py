"""Large attention calls split evenly over 64 threads."""

import numpy as np
import pytest
from support.balance import THREADS, fields, finish_time, launches_of, words_at

from octavo.bench.cases import RAGGED_LENGTHS, AttentionCase
from octavo.cpu.attention.arguments import Attention, Piece, Plan
from octavo.formats import F16, INT8


def attention_balance(case):
    *_, (_, items, threads, words) = launches_of(case.calls(1)[0])
    plan = fields(Plan, fields(Attention, words).plan)
    firsts = words_at(plan.first_pieces[0], items + 1)
    works = words_at(plan.pieces[0], firsts[-1] * Piece.size // 8)[Piece.words("work")[0] :: Piece.size // 8]
    return works.sum() / THREADS / finish_time(np.add.reduceat(works, firsts[:-1]), threads)


CASES = [
    AttentionCase(F16, (32768,), dim=16),
    AttentionCase(INT8, (131072,), 1, 8, 1, 64),
    AttentionCase(F16, RAGGED_LENGTHS, dim=16),
    AttentionCase(F16, (100,) * 300, dim=16),
    AttentionCase(F16, (2048,), 2048, dim=16),
    AttentionCase(F16, (20_000,), 16, dim=16),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_thread_has_much_more_than_its_share(case, use_threads):
    use_threads(THREADS)
    assert attention_balance(case) >= 0.85
