"""A layer's cached tokens exactly as they are stored, in a layout that is the same for every device."""

from typing import NamedTuple

import numpy as np


class Side(NamedTuple):
    """The keys, or the values, of some consecutive tokens."""

    # [tokens, heads, dim], as floats or with a byte for each code. A quantised cache puts only whole groups here.
    body: np.ndarray
    # In a quantised cache, the floats [tokens, heads, dim] of the last group, which is still filling.
    open: np.ndarray | None = None
    # If `body` holds codes, f16 [groups of tokens, heads, scale or minimum, n]. A number is `code * scale + minimum`.
    # Keys have a scale and a minimum for each dimension, and values have them for each token of the group.
    ranges: np.ndarray | None = None

    @property
    def quantised(self) -> bool:
        return self.ranges is not None
