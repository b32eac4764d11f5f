"""Attention's options once they have been checked, as every device's kernels take them."""

from typing import NamedTuple

from octavo.devices import Operand

UNBOUNDED = 1 << 40  # a side of a window
_SMALLEST_PLAIN_SCALE = 1e-20  # a smaller one could not be folded into the exponent


class Shard(NamedTuple):
    """A table has one in `ranks` of a longer sequence's pages, from column `phase` on."""

    whole_length: int
    ranks: int
    phase: int


class Scoring(NamedTuple):
    scale: float
    softcap: float = 0.0
    left: int = UNBOUNDED  # how many keys a query sees on each side of its position
    right: int = 0
    query_offset: int = 0
    mask: Operand | None = None
    slopes: Operand | None = None
    sinks: Operand | None = None

    @property
    def biased(self) -> bool:
        """Whether scores need more than a positive scale."""
        arrays = self.mask is not None or self.slopes is not None
        return arrays or bool(self.softcap) or self.scale < _SMALLEST_PLAIN_SCALE

    @property
    def mask_keys(self) -> int:
        """How many keys the mask covers."""
        return UNBOUNDED if self.mask is None or self.mask.shape[-1] == 1 else self.mask.shape[-1]
