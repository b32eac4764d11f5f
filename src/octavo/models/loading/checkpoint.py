"""A model's tensors, from safetensors files. Pickled checkpoints are never opened, since they can run code."""

import json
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
from octavo.models.config import Config
from octavo.models.loading.open_file import FileSpan, OpenFile
from octavo.models.loading.source import Source

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ROUTER = "block_sparse_moe.router.layer"  # the one name that every family's router goes by here
_IN_DECODER = "model.", "lm_head."  # other tensors belong to other heads, or to a vision tower
# Unread tensors that change no logit: a vision tower, and frequencies that transformers also computes afresh.
_IGNORED = re.compile(r"^model\.(vision_tower|multi_modal_projector)\.|rotary_emb\.inv_freq$")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")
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
        """The same matrix, to be converted to another type when it is packed. None keeps its own."""
        return self if stored is None or stored is self.stored else Matrix(self.numbers, stored)


class Checkpoint:
    """Tensors, by the names that transformers saves them under."""

    interleaved_rope = False  # whether the queries' and keys' rows are stored in RoPE's pairs
    mixes_types = False  # whether its matrices differ in type on purpose, so that each should keep its own
    has_norm_offsets = False  # whether what a family adds to its norms' weights, as Gemma does, has been added already

    def has(self, name: str) -> bool:
        raise NotImplementedError

    def has_bias(self, name: str, in_config: bool) -> bool:
        """Whether a layer adds the bias of this name. `in_config` is what the model's settings say."""
        return in_config

    def matrix(self, name: str, *shape: int) -> Matrix:
        raise NotImplementedError

    def experts(self, layer: int, count: int, inner: int, hidden: int) -> list[Matrix]:
        """The stacked gate, up and down weights."""
        raise NotImplementedError

    def vector(self, name: str, size: int) -> np.ndarray:
        return self.matrix(name, size).numbers

    def finish(self) -> None:
        """Raise if a tensor that would change the arithmetic has not been asked for."""
        raise NotImplementedError

    def extents(self) -> dict[str, FileSpan]:
        """Where each tensor that has been read lies, by its name."""
        raise NotImplementedError


def _shard_names(source: Source, named: str | None) -> list[str]:
    if named is None:
        # A repository whose index is on the disk needs no request to learn that it is sharded.
        is_whole = source.is_on_disk(_WHOLE) or (not source.is_on_disk(_INDEX) and source.find(_WHOLE))
        named = _WHOLE if is_whole else _INDEX
    if not isinstance(named, str) or not named.endswith((".safetensors", ".safetensors.index.json")):
        raise ModelError(f"transformers_weights of {source.name} is {named!r}, but Octavo reads only safetensors")
    if named.endswith(".safetensors"):
        return [named]
    files = source.settings(named).get("weight_map")
    if not isinstance(files, dict):
        raise ModelError(f"{source.name} has neither {_WHOLE} nor a weight_map in {named}")
    return list(dict.fromkeys(map(str, files.values())))


def _extents_in(file: OpenFile) -> dict[str, FileSpan]:
    """The library does not tell where a tensor lies, so this reads a header that the library has already checked."""
    size = int.from_bytes(file.read(0, 8), "little")
    header = json.loads(file.read(8, size))
    header.pop("__metadata__", None)
    spans = {name: entry["data_offsets"] for name, entry in header.items()}
    return {name: FileSpan(file, 8 + size + start, stop - start) for name, (start, stop) in spans.items()}


class Safetensors(Checkpoint):
    def __init__(self, source: Source, config: Config, named: str | None) -> None:
        """`named` is the file of weights, or their index, if config.json names one."""
        self._name, self._layers = source.name, config.layers
        self._shards = {path: OpenFile(path) for path in map(source.path, _shard_names(source, named))}
        self._files: dict[str, tuple[Path, str]] = {}  # with the name that the tensor has there
        self._read: set[str] = set()
        for path in self._shards:
            with _opened(path) as file:
                for own in list(file.keys()):
                    name = _OTHER_ROUTERS.sub(ROUTER, own.replace("language_model.", ""))
                    if name in self._files:
                        raise ModelError(f"{self._name} has the tensor {name} twice")
                    self._files[name] = path, own
        if config.tied_embeddings and EMBEDDINGS not in self._files and HEAD in self._files:
            self._files[EMBEDDINGS] = self._files.pop(HEAD)  # a tied pair may be saved under either name

    def has(self, name: str) -> bool:
        return name in self._files

    def finish(self) -> None:
        for name in sorted(self._files.keys() - self._read):
            layer = _LAYER.match(name)
            is_cut_off = layer and int(layer[1]) >= self._layers  # by a num_hidden_layers that is less than the file's
            if name.startswith(_IN_DECODER) and not is_cut_off and not _IGNORED.search(name):
                raise ModelError(f"cannot run {self._name}: its config.json gives no use for its tensor {name}")

    def extents(self) -> dict[str, FileSpan]:
        by_shard = {path: _extents_in(file) for path, file in self._shards.items()}
        return {name: by_shard[path][own] for name, (path, own) in self._files.items() if name in self._read}

    def experts(self, layer: int, count: int, inner: int, hidden: int) -> list[Matrix]:
        prefix = f"model.layers.{layer}."
        for joint, last in _STACKED_EXPERTS:
            if prefix + joint in self._files:
                both, stored = self.matrix(prefix + joint, count, 2 * inner, hidden)
                down = self.matrix(prefix + last, count, hidden, inner)
                return [Matrix(both[:, :inner], stored), Matrix(both[:, inner:], stored), down]
        names = _MIXTRAL_EXPERT if prefix + _MIXTRAL_EXPERT[0].format(0) in self._files else _QWEN_EXPERT
        stacks = []
        for name, shape in zip(names, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True):
            each = [self.matrix(prefix + name.format(expert), *shape) for expert in range(count)]
            stacks.append(Matrix(np.stack([matrix.array for matrix in each]), each[0].stored))
        return stacks

    def matrix(self, name: str, *shape: int) -> Matrix:
        if name not in self._files:
            raise ModelError(f"{self._name} has no tensor {name}")
        self._read.add(name)
        # Opened afresh each time, as the pages of a mapping that stayed open would count as a second copy.
        path, name = self._files[name]
        with _opened(path) as file:
            header = file.get_slice(name)
            if header.get_dtype() not in ("F32", "F16", "BF16"):
                raise ModelError(f"{name} of {self._name} is {header.get_dtype()}, not F32, F16 or BF16")
            if (found := tuple(header.get_shape())) != shape:
                raise ModelError(f"{name} of {self._name} has shape {found}, but config.json implies {shape}")
            return Matrix(file.get_tensor(name), named_format(header.get_dtype(), name))
