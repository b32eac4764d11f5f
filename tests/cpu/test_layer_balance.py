"""Large layers split evenly over 64 threads."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.balance import THREADS, fields, finish_time, launches_of, words_at

from octavo.bench.cases import MlpCase, MoeCase
from octavo.cpu.linear.panels import PanelWeights
from octavo.cpu.linear.projection import Projection, RowGroup, _first_panel, project
from octavo.formats import F16, I64


def dense_works(job, items, tokens, panels):
    """Rows times panels for each item of a dense layer, whose items take each row group's panel groups in turn."""
    group_rows = job.group_rows[0]
    first_rows = group_rows * np.arange(items // len(panels))
    return np.outer(np.minimum(tokens - first_rows, group_rows), panels).ravel()


def routed_works(job, items, panels):
    """The same for a mixture of experts, whose items take each panel group's row groups in turn."""
    words = RowGroup.size // I64.bytes
    row_groups = words_at(job.routed_groups[0], items // len(panels) * words).reshape(-1, words)
    [rows] = RowGroup.words("rows")
    return np.outer(panels, row_groups[:, rows]).ravel()


def layer_balance(case):
    """The share of the GEMMs' time for which the average thread is busy."""
    total = longest = 0
    for function, items, threads, words in launches_of(case.calls(1)[0]):
        if function != project.address(case.stored):
            continue
        job = fields(Projection, words)
        weights = fields(PanelWeights, job.weights)
        groups = job.panel_groups[0]
        outline = SimpleNamespace(panel_groups=groups, weights=SimpleNamespace(count=weights.count[0]))
        panels = np.diff([_first_panel.function(outline, group) for group in range(groups + 1)])
        is_routed = job.routed_groups[0] != 0
        works = routed_works(job, items, panels) if is_routed else dense_works(job, items, case.tokens, panels)
        total += works.sum() * weights.depth[0]
        longest += finish_time(works, threads) * weights.depth[0]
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
