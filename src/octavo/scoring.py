"""Attention's options once they have been checked, as every device's kernels take them."""

from typing import NamedTuple

from octavo.devices import Operand

UNBOUNDED = 1 << 40  # stands for a side of a window that has no limit
_SMALLEST_PLAIN_SCALE = 1e-20  # a smaller scale could not be folded into the softmax's exponent


class Shard(NamedTuple):
    """Says that a page table lists only one rank's pages: columns `phase`, `phase + ranks`, ... of the whole table."""

    whole_length: int  # the sequence's tokens on all the ranks
    ranks: int
    phase: int


class Scoring(NamedTuple):
    """How the products of queries and keys become scores. The defaults are plain causal attention."""

    scale: float
    softcap: float = 0.0  # 0 for no cap
    left: int = UNBOUNDED  # how many keys a query sees before its own position
    right: int = 0  # how many keys it sees after its own position
    query_offset: int = 0  # is added to each query's position
    mask: Operand | None = None  # broadcasts to [..., q_heads, keys]
    slopes: Operand | None = None  # ALiBi's, [q_heads] or [sequences, q_heads]
    sinks: Operand | None = None  # [q_heads]

    @property
    def biased(self) -> bool:
        """Whether the scores need more work than multiplying by a positive scale."""
        has_arrays = self.mask is not None or self.slopes is not None
        return has_arrays or bool(self.softcap) or self.scale < _SMALLEST_PLAIN_SCALE

    @property
    def mask_keys(self) -> int:
        """How many keys the mask covers."""
        return UNBOUNDED if self.mask is None or self.mask.shape[-1] == 1 else self.mask.shape[-1]

    @property
    def allows_page_selection(self) -> bool:
        """Whether every query sees all the earlier pages, which sparse decode assumes when it selects among them."""
        return self.left == UNBOUNDED and self.query_offset >= 0
