"""What one sequence remembers between sparse calls: its last choices, and what its prompt found important."""

from typing import NamedTuple

import numpy as np

from octavo.cpu.runtime.memory import address_of, reserve, round_up
from octavo.cpu.simd import GRANULE
from octavo.cpu.sparse.arguments import MOST_RECALLED, Choice, Recalled, Slots
from octavo.formats import I32, I64

_HEADER = Choice.size // I64.bytes
_LENGTH, _HEAD_GROUPS, _COUNT, _PRIOR_AT = Choice.words("length", "head_groups", "count", "known")
_LAST_CALL = Choice.words("head_groups", "count", "window", "used_at")
_PRIOR = Choice.words("known", "query_heads", "anchor_rows", "anchors", "shortlists", "shortlisted")
_RECALL_WORDS = 2 * MOST_RECALLED * Recalled.size // I32.bytes  # of a head_group


class Prior(NamedTuple):
    """For a sequence's first `known` columns."""

    known: int
    anchor_rows: np.ndarray | None = None
    anchors: np.ndarray | None = None  # [rows, query heads, depth]
    shortlisted: np.ndarray | None = None  # [columns, head_groups]


def dynamic_anchors(keys: np.ndarray, importance: np.ndarray, count: int) -> np.ndarray:
    """The mean of each page's most important keys, for each query head.

    `keys` is [pages, tokens, KV heads, dim], and `importance` [pages, tokens, query heads].
    """
    (pages, _, kv_heads, dim), heads = keys.shape, importance.shape[2]
    best, anchors = np.argsort(-importance, 1, kind="stable")[:, :count], np.zeros((pages, heads, dim), np.float32)
    for rank in range(best.shape[1]):
        anchors += keys[np.arange(pages)[:, None], best[:, rank], np.arange(heads) // (heads // kv_heads)]
    limit = np.finfo(np.float16).max
    return np.pad(
        (anchors / best.shape[1]).clip(-limit, limit).astype(np.float16), [(0, 0), (0, 0), (0, -dim % GRANULE)]
    )


class Choices:
    def __init__(self) -> None:
        self.holder = np.zeros(1, np.int64)
        self.priors: dict[int, Prior] = {}
        self._headers, self._columns = np.zeros((0, _HEADER), np.int64), np.zeros((0, 0), np.int32)
        self._memories: list[np.ndarray] = []  # a queued call may be reading an earlier one

    def make_room(self, slots: int, head_groups: int, pages: int) -> None:
        """Only what is used takes memory."""
        self._reserve(slots, head_groups * (pages + _RECALL_WORDS))

    def forked(self) -> "Choices":
        child = Choices()
        child.priors = self.priors.copy()
        if self._headers[:, _LENGTH].any():
            child._reserve(*self._columns.shape)
            used = (self._headers[:, _HEAD_GROUPS] * (self._headers[:, _COUNT] + _RECALL_WORDS)).max()
            child._headers[:], child._columns[:, :used] = self._headers, self._columns[:, :used]
        return child

    def _reserve(self, slots: int, columns: int) -> None:
        if self._columns.shape[1] < columns:
            slot_bytes = round_up(Choice.size + columns * I32.bytes, I64.bytes)
            self._memories.append(memory := reserve(Slots.size + slots * slot_bytes, huge_pages=False))
            memory[: Slots.size].view(np.int64)[0], rows = slot_bytes, memory[Slots.size :].reshape(slots, slot_bytes)
            self._headers, self._columns = rows.view(np.int64)[:, :_HEADER], rows[:, Choice.size :].view(np.int32)
            for slot, prior in self.priors.items():
                self.set_prior(slot, prior)
            self.holder[0] = address_of(memory)

    def set_prior(self, slot: int, prior: Prior) -> None:
        self.priors[slot] = prior
        if len(self._headers):
            rows, anchors, listed = (0 if array is None else address_of(array) for array in prior[1:])
            heads, head_groups = (0 if array is None else array.shape[1] for array in prior[2:])
            self._headers[slot, _PRIOR] = prior.known, heads, rows, anchors, head_groups, listed

    def forget(self, slot: int | slice = slice(None)) -> None:
        if len(self._headers):
            self._headers[slot, :_PRIOR_AT] = 0

    def truncate(self, full_pages: int) -> None:
        self.forget()
        for slot, prior in self.priors.items():
            self.set_prior(slot, prior._replace(known=min(prior.known, full_pages)))

    def attended(self, slot: int, page_size: int) -> np.ndarray | None:
        """[head_groups, pages]: the columns of the slot's last call, if there has been one."""
        head_groups, count, window, used_at = self._headers[slot, _LAST_CALL] if len(self._headers) else [0] * 4
        if not used_at:
            return None
        listed = self._columns[slot, head_groups * _RECALL_WORDS :][: head_groups * count].reshape(head_groups, count)
        return np.hstack(
            [listed, np.tile(np.arange(window, -(-used_at // page_size), dtype=np.int32), (head_groups, 1))]
        )
