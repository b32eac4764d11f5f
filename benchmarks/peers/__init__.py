"""Other libraries' kernels, called on Octavo's cases.

A peer is a module with some of the functions `attention(case)`, `mlp(case)` and `moe(case)`. Each yields a `Variant`
for every way of calling the library that may be the fastest, and nothing for a case that the library cannot run.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from octavo.arrays import like
from octavo.bench.cases import AttentionCase, Case
from octavo.bench.timing import Call
from octavo.cpu.runtime.cores import thread_count

torch.set_num_threads(thread_count())
torch.set_grad_enabled(False)


class Variant(NamedTuple):
    name: str
    calls: list[Call]  # one for each copy of the data
    result: Callable[[], torch.Tensor]  # runs the first call, and returns its output in the order of Octavo's


def tensor(array: np.ndarray) -> torch.Tensor:
    """Return a torch tensor on the same memory, for bf16 too."""
    return like(torch.empty(0), array)


def tensors(case: Case) -> list[torch.Tensor]:
    return [tensor(array) for array in case.data()]


def by_sequence(case: AttentionCase) -> list[list[torch.Tensor]]:
    """Return q, k and v for each sequence, as [heads, tokens, dim]."""
    q, k, v = tensors(case)
    parts = zip(q.split(case.queries), k.split(case.lengths), v.split(case.lengths), strict=True)
    return [[part.transpose(0, 1).contiguous() for part in sequence] for sequence in parts]


def within_window(case: AttentionCase) -> list[tuple]:
    """Return (q, k, v, mask) for each sequence, leaving out the keys that are before every query's window.

    The mask is additive, [queries, keys], and is None if every query sees every key.
    """
    results = []
    masks = None if case.mask is None else tensor(case.mask)[:, 0].split(case.queries)
    for number, (length, (q, k, v)) in enumerate(zip(case.lengths, by_sequence(case), strict=True)):
        ages = torch.arange(length - case.queries, length)[:, None] - torch.arange(length)
        seen = (ages >= 0) & (ages < (case.window or length)) & (masks[number][:, :length] if masks else True)
        kept = slice(-(case.window or length) - case.queries + 1, None)
        bias = None if seen[:, kept].all() else torch.where(seen[:, kept], 0.0, -torch.inf)
        results.append((q, k[:, kept].contiguous(), v[:, kept].contiguous(), bias))
    return results


def page_counts(case: AttentionCase, page_size: int) -> list[int]:
    return [-(-length // page_size) for length in case.lengths]
