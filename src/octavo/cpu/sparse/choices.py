"""What one sequence remembers between sparse calls: its last choices of pages, and what its prompt found important."""

from typing import NamedTuple

import numpy as np

from octavo.cpu.runtime.memory import address_of, reserve, round_up
from octavo.cpu.simd import GRANULE
from octavo.cpu.sparse.arguments import MOST_RECALLED, Choice, Recalled, Slots
from octavo.formats import I32, I64

# A `Choice` as NumPy sees it. Every field is an integer or an address.
_HEADER = np.dtype([(name, np.int64) for name in Choice.__annotations__])
_WRITTEN_BY_CALLS = "length", "head_groups", "count", "window", "used_at", "turn", "warm"
_RECALL_WORDS = 2 * MOST_RECALLED * Recalled.size // I32.bytes  # the int32s that a head group's two lists take up


class Prior(NamedTuple):
    """What a prompt's importance says about the sequence's first `known` columns."""

    known: int
    anchor_rows: np.ndarray | None = None  # int32 [columns]: each one's row of `anchors`, or -1
    anchors: np.ndarray | None = None  # f16 [rows, query heads, depth]
    shortlisted: np.ndarray | None = None  # bool [columns, head groups]


def dynamic_anchors(keys: np.ndarray, importance: np.ndarray, count: int) -> np.ndarray:
    """The mean of each page's `count` most important keys, for each query head.

    `keys` is [pages, tokens, KV heads, dim], and `importance` is [pages, tokens, query heads]. The result is
    f16 [pages, query heads, depth], where `depth` is `dim` padded with zeros to whole granules.
    """
    pages, _, kv_heads, dim = keys.shape
    query_heads = importance.shape[2]
    best_tokens = np.argsort(-importance, 1, kind="stable")[:, :count]  # [pages, rank, query heads]
    taken = best_tokens.shape[1]
    page_numbers = np.arange(pages)[:, None]
    kv_head_numbers = np.arange(query_heads) // (query_heads // kv_heads)
    sums = np.zeros((pages, query_heads, dim), np.float32)
    for rank in range(taken):
        sums += keys[page_numbers, best_tokens[:, rank], kv_head_numbers]
    limit = np.finfo(np.float16).max
    anchors = (sums / taken).clip(-limit, limit).astype(np.float16)
    return np.pad(anchors, [(0, 0), (0, 0), (0, -dim % GRANULE)])


def _address_or_null(array: np.ndarray | None) -> int:
    return 0 if array is None else address_of(array)


class Choices:
    """The memory behind a sequence's `Choice` records, which the kernels read and write: one *slot* for each layer."""

    def __init__(self) -> None:
        self.holder = np.zeros(1, np.int64)  # a `Holder`
        self.priors: dict[int, Prior] = {}  # by slot; this keeps alive the arrays that the headers point to
        self._headers = np.zeros(0, _HEADER)  # [slots]
        self._bodies = np.zeros((0, 0), np.int32)  # [slots, words]: the recalled pages, and then the columns
        self._memories: list[np.ndarray] = []  # outgrown ones are kept, as a queued call may be reading them

    def make_room(self, slots: int, head_groups: int, pages: int) -> None:
        """Reserve room for choices of up to `pages` columns. Only what is used takes memory."""
        self._reserve(slots, head_groups * (pages + _RECALL_WORDS))

    def forked(self) -> "Choices":
        """A copy, for a fork of the sequence."""
        child = Choices()
        child.priors = self.priors.copy()
        headers = self._headers
        if headers["length"].any():
            slots, words = self._bodies.shape
            child._reserve(slots, words)
            used = (headers["head_groups"] * (headers["count"] + _RECALL_WORDS)).max()
            child._headers[:] = headers
            child._bodies[:, :used] = self._bodies[:, :used]
        return child

    def _reserve(self, slots: int, words: int) -> None:
        """If the slots are too small, move to larger ones. That keeps the priors and drops the choices."""
        if self._bodies.shape[1] >= words:
            return
        slot_bytes = round_up(Choice.size + words * I32.bytes, I64.bytes)
        memory = reserve(Slots.size + slots * slot_bytes, huge_pages=False)
        self._memories.append(memory)
        memory[: Slots.size] = np.frombuffer(Slots.pack(slot_bytes=slot_bytes), np.uint8)
        rows = memory[Slots.size :].reshape(slots, slot_bytes)
        self._headers = rows[:, : Choice.size].view(_HEADER)[:, 0]
        self._bodies = rows[:, Choice.size :].view(np.int32)
        for slot, prior in self.priors.items():
            self.set_prior(slot, prior)
        self.holder[0] = address_of(memory)

    def set_prior(self, slot: int, prior: Prior) -> None:
        self.priors[slot] = prior
        if not len(self._headers):
            return
        header = self._headers[slot]
        header["known"] = prior.known
        header["query_heads"] = 0 if prior.anchors is None else prior.anchors.shape[1]
        header["anchor_rows"] = _address_or_null(prior.anchor_rows)
        header["anchors"] = _address_or_null(prior.anchors)
        header["shortlists"] = 0 if prior.shortlisted is None else prior.shortlisted.shape[1]
        header["shortlisted"] = _address_or_null(prior.shortlisted)

    def forget(self, slot: int | slice = slice(None)) -> None:
        """Drop one slot's choice, or by default all of them. The priors stay."""
        if len(self._headers):
            for name in _WRITTEN_BY_CALLS:
                self._headers[name][slot] = 0

    def truncate(self, full_pages: int) -> None:
        """Follow a cut that leaves the sequence with this many full pages."""
        self.forget()
        for slot, prior in self.priors.items():
            self.set_prior(slot, prior._replace(known=min(prior.known, full_pages)))

    def attended(self, slot: int, page_size: int) -> np.ndarray | None:
        """The columns that the slot's last call attended to, as [head groups, pages]; or None if there was no call."""
        if not len(self._headers) or not self._headers[slot]["used_at"]:
            return None
        header = self._headers[slot]
        head_groups = header["head_groups"]
        count = header["count"]
        start = head_groups * _RECALL_WORDS
        chosen = self._bodies[slot, start : start + head_groups * count].reshape(head_groups, count)
        window = np.arange(header["window"], -(-header["used_at"] // page_size), dtype=np.int32)
        return np.hstack([chosen, np.tile(window, (head_groups, 1))])
