"""Normalisation."""

from dataclasses import dataclass

import numpy as np

from octavo.ops.rowwise import rms_norm


@dataclass
class RmsNorm:
    weight: np.ndarray  # fp32 [size]
    eps: float

    def __call__(self, x: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Normalise the last axis. `out` may be `x`."""
        return rms_norm(x, self.weight, self.eps, out=out)
