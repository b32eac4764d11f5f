"""A layer's tokens as they are stored, in a form that is the same for every device and packing."""

from typing import NamedTuple

import numpy as np


class Side(NamedTuple):
    """The keys, or the values. Tokens are [tokens, heads, dim]."""

    body: np.ndarray  # numbers, or a byte for each code; in a quantised cache, only the tokens that have been sealed
    open: np.ndarray | None = None  # in a quantised cache, the rest
    # For codes, f16 [groups of tokens, heads, step or minimum, n]. Keys have `dim` ranges, and values one a token.
    ranges: np.ndarray | None = None

    @property
    def coded(self) -> bool:
        return self.ranges is not None
