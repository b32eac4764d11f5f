"""Large layers split evenly over 64 threads."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.balance import THREADS, fields, finish_time, launches_of, words_at

from octavo.bench.cases import MlpCase, MoeCase
from octavo.cpu.linear.panels import Weights
from octavo.cpu.linear.projection import Projection, Run, _first_panel, project
from octavo.formats import F16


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
    *(MlpCase(F16, tokens, 4096, 2048) for tokens in (1, 30, 512)),
    MlpCase(F16, 200, 5120, 1536),
    *(MoeCase(F16, tokens, experts=16) for tokens in (1, 30, 512)),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_thread_has_much_more_than_its_share(case, use_threads):
    use_threads(THREADS)
    assert layer_balance(case) >= 0.85


def test_few_tokens_are_split_no_finer_than_a_panel(use_threads):
    use_threads(THREADS)
    assert layer_balance(MlpCase(F16, 1, 5120, 1536)) >= 0.7  # 48 panels, and then 80
