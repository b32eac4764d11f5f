"""Large attention calls split evenly over 64 threads."""

import numpy as np
import pytest
from support.balance import THREADS, fields, finish_time, launches_of, words_at

from octavo.bench.cases import RAGGED_LENGTHS, AttentionCase
from octavo.cpu.attention.arguments import AttentionJob, KvSplit, Plan
from octavo.formats import F16, I64, INT8


def attention_balance(case):
    """The share of the call's time for which the threads are busy, going by the planner's estimates of work."""
    *_, kernel_launch = launches_of(case.calls(1)[0])
    _, items, threads, arguments = kernel_launch
    plan = fields(Plan, fields(AttentionJob, arguments).plan)
    first_splits = words_at(plan.first_splits[0], items + 1)
    split_words = KvSplit.size // I64.bytes
    splits = words_at(plan.splits[0], first_splits[-1] * split_words).reshape(-1, split_words)
    [work_word] = KvSplit.words("work")
    split_works = splits[:, work_word]
    item_works = np.add.reduceat(split_works, first_splits[:-1])
    return split_works.sum() / THREADS / finish_time(item_works, threads)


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
