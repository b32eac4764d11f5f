"""Telling models apart, whatever their files are called and whichever type their weights are held in.

Saved caches carry the result, so a model's fingerprint may never change.
"""

import hashlib

import numpy as np

from octavo.models.checkpoint import Checkpoint, Matrix
from octavo.models.config import Config

_SAMPLED_ROWS = 16  # training changes nearly every weight, and hashing them all would slow each start


class Fingerprinting(Checkpoint):
    """Another checkpoint, whose tensors it samples as they are read."""

    def __init__(self, inner: Checkpoint) -> None:
        self._inner, self._samples = inner, dict[str, bytes]()
        self.interleaved_rope, self.mixes_types = inner.interleaved_rope, inner.mixes_types
        self.whole_gains = inner.whole_gains

    def matrix(self, name: str, *shape: int) -> Matrix:
        return self._sampled(name, self._inner.matrix(name, *shape))

    def experts(self, layer: int, count: int, inner: int, hidden: int) -> list[Matrix]:
        stacks = self._inner.experts(layer, count, inner, hidden)
        return [self._sampled(f"experts.{layer}.{number}", stack) for number, stack in enumerate(stacks)]

    def finish(self) -> None:
        self._inner.finish()

    def fingerprint(self, config: Config) -> str:
        numbers = [config.heads, config.choices, config.norm_eps, config.attention_scale or 0, config.embedding_scale]
        numbers += [config.residual_scale]
        for rope in config.ropes:
            numbers += list(np.log(rope.frequencies[[0, len(rope.frequencies) // 2, -1]]))
            numbers += [rope.magnitude, np.log(rope.frequencies).sum()] if rope.kind == "yarn" else []
        # Settings that most models lack count only where they are present.
        numbers += [each for each in (*config.windows, config.attention_softcap, not config.normalise_choices) if each]
        digest = hashlib.sha256(" ".join([config.activation, *(f"{number + 0:.6g}" for number in numbers)]).encode())
        for name in sorted(self._samples):
            digest.update(self._samples[name])
        return digest.hexdigest()[:32]

    def _sampled(self, name: str, matrix: Matrix) -> Matrix:
        stack = matrix.array[(None,) * (3 - matrix.array.ndim)]
        rows = np.arange(_SAMPLED_ROWS) * (len(stack) * stack.shape[1] - 1) // (_SAMPLED_ROWS - 1)
        self._samples[name] = hashlib.sha256(stack[np.divmod(rows, stack.shape[1])].tobytes()).digest()
        return matrix
