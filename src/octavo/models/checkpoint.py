"""A model's tensors, from safetensors files. Pickled checkpoints are never opened, since they can run code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from octavo.errors import ModelError
from octavo.formats import Format, Quantised, named_format
from octavo.ggml import dequantise, holds_blocks
from octavo.models.source import Source

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error


class Matrix(NamedTuple):
    array: np.ndarray  # numbers, or the blocks of `stored`
    stored: Format  # the type to hold it in

    @property
    def numbers(self) -> np.ndarray:
        if isinstance(self.stored, Quantised) and holds_blocks(self.array):
            return dequantise(self.array, self.stored)
        return self.array

    def held_as(self, stored: Format | None) -> "Matrix":
        return self if stored in (None, self.stored) else Matrix(self.numbers, stored or self.stored)


class Checkpoint:
    """Tensors, by the names that transformers saves them under."""

    interleaved_rope = False
    mixes_types = False  # on purpose, so that each matrix should keep its own

    def matrix(self, name: str, *shape: int) -> Matrix:
        raise NotImplementedError

    def experts(self, layer: int, count: int, inner: int, hidden: int) -> list[Matrix]:
        """The stacked gate, up and down weights."""
        raise NotImplementedError

    def vector(self, name: str, size: int) -> np.ndarray:
        return self.matrix(name, size).numbers

    def finish(self) -> None:
        """Raise if a tensor that would change the arithmetic has not been asked for."""


class Safetensors(Checkpoint):
    def __init__(self, source: Source) -> None:
        self._name = source.name
        shards = {_WHOLE: None} if source.find(_WHOLE) else self._shards(source)
        self._files: dict[str, Path] = {}
        for path in map(source.path, shards):
            with _opened(path) as file:
                self._files |= dict.fromkeys(file.keys(), path)

    @staticmethod
    def _shards(source: Source) -> dict[str, None]:
        files = source.settings(_INDEX).get("weight_map")
        if not isinstance(files, dict):
            raise ModelError(f"{source.name} has neither {_WHOLE} nor a weight_map in {_INDEX}")
        return dict.fromkeys(map(str, files.values()))

    def experts(self, layer: int, count: int, inner: int, hidden: int) -> list[Matrix]:
        prefix = f"model.layers.{layer}.block_sparse_moe"
        both, stored = self.matrix(f"{prefix}.input_linear.weight", count, 2 * inner, hidden)
        down = self.matrix(f"{prefix}.output_linear.weight", count, hidden, inner)
        return [Matrix(both[:, :inner], stored), Matrix(both[:, inner:], stored), down]

    def matrix(self, name: str, *shape: int) -> Matrix:
        if name not in self._files:
            raise ModelError(f"{self._name} has no tensor {name}")
        # Opened afresh each time, as the pages of a mapping that stayed open would count as a second copy.
        with _opened(self._files[name]) as file:
            header = file.get_slice(name)
            if header.get_dtype() not in ("F32", "F16", "BF16"):
                raise ModelError(f"{name} of {self._name} is {header.get_dtype()}, not F32, F16 or BF16")
            if (found := tuple(header.get_shape())) != shape:
                raise ModelError(f"{name} of {self._name} has shape {found}, but config.json implies {shape}")
            return Matrix(file.get_tensor(name), named_format(header.get_dtype(), name))
