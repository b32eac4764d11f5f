"""Telling models apart, whatever their files are called and whichever type their weights are held in.

Saved caches carry these hashes, so neither may ever change for a model that Octavo runs correctly.
"""

import hashlib
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from octavo.cpu.runtime.cores import thread_count
from octavo.models.config import Config
from octavo.models.loading.checkpoint import HEAD, Checkpoint, Matrix
from octavo.models.loading.open_file import FileSpan

_SAMPLED_ROWS = 16
_BLOCK_BYTES = 1 << 20  # have one checksum, and stay in a core's cache between being read and being summed
_TASK_BYTES = 32 * _BLOCK_BYTES


class Fingerprinting(Checkpoint):
    """Wraps a checkpoint, and samples a few rows of each tensor as it is read. That costs a start nothing."""

    def __init__(self, inner: Checkpoint) -> None:
        self._inner, self._samples = inner, dict[str, bytes]()
        self.interleaved_rope, self.mixes_types = inner.interleaved_rope, inner.mixes_types
        self.has_norm_offsets = inner.has_norm_offsets

    def has(self, name: str) -> bool:
        return self._inner.has(name)

    def has_bias(self, name: str, in_config: bool) -> bool:
        return self._inner.has_bias(name, in_config)

    def matrix(self, name: str, *shape: int) -> Matrix:
        return self._sampled(name, self._inner.matrix(name, *shape))

    def experts(self, layer: int, count: int, inner: int, hidden: int) -> list[Matrix]:
        stacks = self._inner.experts(layer, count, inner, hidden)
        return [self._sampled(f"experts.{layer}.{number}", stack) for number, stack in enumerate(stacks)]

    def finish(self) -> None:
        self._inner.finish()

    def fingerprint(self, config: Config) -> str:
        """A hash of the samples and the main settings. It is the `model_id` of every saved file."""
        numbers = [config.heads, config.experts.top_k if config.experts else 0, config.norm_eps]
        numbers += [config.attention_scale or 0, config.embedding_scale, config.residual_scale]
        for rope in config.ropes:
            numbers += list(np.log(rope.frequencies[[0, len(rope.frequencies) // 2, -1]]))
            if rope.kind == "yarn" or rope.magnitude != 1:
                numbers += [rope.magnitude, np.log(rope.frequencies).sum()]
        # Settings that most models lack count only where they are present.
        numbers += [each for each in (*config.windows, config.attention_softcap) if each]
        if config.experts and not config.experts.normalise:
            numbers.append(1)
        digest = hashlib.sha256(" ".join([config.activation, *(f"{number + 0:.6g}" for number in numbers)]).encode())
        for name in sorted(self._samples):
            if not (name == HEAD and config.tied_embeddings):
                digest.update(self._samples[name])
        return digest.hexdigest()[:32]

    def _sampled(self, name: str, matrix: Matrix) -> Matrix:
        stack = matrix.array[(None,) * (3 - matrix.array.ndim)]
        rows = np.arange(_SAMPLED_ROWS) * (len(stack) * stack.shape[1] - 1) // (_SAMPLED_ROWS - 1)
        self._samples[name] = hashlib.sha256(stack[np.divmod(rows, stack.shape[1])].tobytes()).digest()
        return matrix


def _pieces(extent: FileSpan, size: int) -> list[FileSpan]:
    starts = range(0, extent.size, size)
    return [FileSpan(extent.file, extent.offset + start, min(size, extent.size - start)) for start in starts]


def _checksums(extent: FileSpan) -> bytes:
    blocks = (block.file.read(block.offset, block.size) for block in _pieces(extent, _BLOCK_BYTES))
    return b"".join(struct.pack("<I", zlib.crc32(block)) for block in blocks)


def checkpoint_id(config: Config, checkpoint: Checkpoint) -> str:
    """A hash of every byte of the tensors that were loaded, and of the settings that the fingerprint only samples.

    It reads the files again. Each block gets a CRC-32, which is several times as fast as SHA-256. That tells models
    apart, though not from a deliberate forgery.
    """
    digest = hashlib.sha256(repr(config.windows).encode())
    for rope in config.ropes:
        digest.update(rope.frequencies.astype("<f4").tobytes())
    extents = checkpoint.extents()
    tasks = [task for name in sorted(extents) for task in _pieces(extents[name], _TASK_BYTES)]
    with ThreadPoolExecutor(thread_count()) as threads:
        for checksums in threads.map(_checksums, tasks):
            digest.update(checksums)
    return digest.hexdigest()[:32]
