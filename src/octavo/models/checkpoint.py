"""A model's tensors, from safetensors files. Pickled checkpoints are never opened, since they can run code."""

import re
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
ROUTER = "block_sparse_moe.router.layer"
_OTHER_ROUTERS = re.compile(r"(mlp|block_sparse_moe)\.(gate|router)(?=\.weight)")
# After a layer's prefix: the gate and up weights together, and the down weights; or the three of each expert.
_STACKED_EXPERTS = [
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    *((f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj") for block in ("block_sparse_moe", "mlp")),
]
_MIXTRAL_EXPERT = [f"block_sparse_moe.experts.{{}}.{part}.weight" for part in ("w1", "w3", "w2")]
_QWEN_EXPERT = [f"mlp.experts.{{}}.{part}_proj.weight" for part in ("gate", "up", "down")]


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
    whole_gains = False  # whether the one that Gemma adds to a norm's gains has been added already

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
        self._files: dict[str, tuple[Path, str]] = {}  # with the name that it has there
        for path in map(source.path, shards):
            with _opened(path) as file:
                for own in list(file.keys()):
                    self._files[_OTHER_ROUTERS.sub(ROUTER, own.replace("language_model.", ""))] = path, own

    @staticmethod
    def _shards(source: Source) -> dict[str, None]:
        files = source.settings(_INDEX).get("weight_map")
        if not isinstance(files, dict):
            raise ModelError(f"{source.name} has neither {_WHOLE} nor a weight_map in {_INDEX}")
        return dict.fromkeys(map(str, files.values()))

    def experts(self, layer: int, count: int, inner: int, hidden: int) -> list[Matrix]:
        prefix = f"model.layers.{layer}."
        for joint, last in _STACKED_EXPERTS:
            if prefix + joint in self._files:
                both, stored = self.matrix(prefix + joint, count, 2 * inner, hidden)
                down = self.matrix(prefix + last, count, hidden, inner)
                return [Matrix(both[:, :inner], stored), Matrix(both[:, inner:], stored), down]
        names, stacks = _MIXTRAL_EXPERT if prefix + _MIXTRAL_EXPERT[0].format(0) in self._files else _QWEN_EXPERT, []
        for name, shape in zip(names, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True):
            each = [self.matrix(prefix + name.format(expert), *shape) for expert in range(count)]
            stacks.append(Matrix(np.stack([matrix.array for matrix in each]), each[0].stored))
        return stacks

    def matrix(self, name: str, *shape: int) -> Matrix:
        if name not in self._files:
            raise ModelError(f"{self._name} has no tensor {name}")
        # Opened afresh each time, as the pages of a mapping that stayed open would count as a second copy.
        path, name = self._files[name]
        with _opened(path) as file:
            header = file.get_slice(name)
            if header.get_dtype() not in ("F32", "F16", "BF16"):
                raise ModelError(f"{name} of {self._name} is {header.get_dtype()}, not F32, F16 or BF16")
            if (found := tuple(header.get_shape())) != shape:
                raise ModelError(f"{name} of {self._name} has shape {found}, but config.json implies {shape}")
            return Matrix(file.get_tensor(name), named_format(header.get_dtype(), name))
