"""A GGUF file's tensors, under the names that transformers gives them."""

import re

import numpy as np

from octavo.errors import ModelError
from octavo.models.families import GGUF_ARCHITECTURES
from octavo.models.loading.checkpoint import ROUTER, Checkpoint, Matrix
from octavo.models.loading.gguf_file import GgufFile
from octavo.models.loading.open_file import FileSpan
from octavo.models.rope import GGUF_DIVISORS

_TENSORS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    ROUTER: "ffn_gate_inp",
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


class GgufCheckpoint(Checkpoint):
    mixes_types = has_norm_offsets = True

    def __init__(self, file: GgufFile) -> None:
        self._file, self._unread = file, set(file.entries)
        # An unknown architecture is refused when the keys are read, before any layer is.
        architecture = GGUF_ARCHITECTURES.get(str(file.settings.get("general.architecture")))
        self.interleaved_rope = bool(architecture and architecture.interleaved_rope)
        self._names = {**_TENSORS, **(architecture.tensor_names if architecture else {})}

    def rope_divisors(self) -> np.ndarray | None:
        return self._read(GGUF_DIVISORS).numbers if GGUF_DIVISORS in self._file.entries else None

    def has(self, name: str) -> bool:
        return self._own_name(name) in self._file.entries

    def has_bias(self, name: str, in_config: bool) -> bool:
        """No key says which biases there are. As in llama.cpp, each one that the file has is added."""
        return self.has(name)

    def matrix(self, name: str, *shape: int) -> Matrix:
        return self._read(self._own_name(name), shape)

    def experts(self, layer: int, count: int, inner: int, hidden: int) -> list[Matrix]:
        shapes = {"gate": (count, inner, hidden), "up": (count, inner, hidden), "down": (count, hidden, inner)}
        return [self._read(f"blk.{layer}.ffn_{part}_exps.weight", shape) for part, shape in shapes.items()]

    def finish(self) -> None:
        if self._unread:
            raise ModelError(f"cannot run {self._file.name}: Octavo has no use for its tensor {min(self._unread)}")

    def extents(self) -> dict[str, FileSpan]:
        return {name: self._file.extent(name) for name in self._file.entries}

    def _own_name(self, name: str) -> str:
        layer, part, kind = re.findall(r"^(?:model\.layers\.(\d+)\.)?(.*)\.(\w+)$", name)[0]
        return f"blk.{layer}.{self._names[part]}.{kind}" if layer else f"{self._names[part]}.{kind}"

    def _read(self, name: str, shape: tuple[int, ...] = ()) -> Matrix:
        entry = self._file.entries.get(name)
        if entry is None:
            raise ModelError(f"{self._file.name} has no tensor {name}")
        if shape and entry.shape != shape:
            raise ModelError(f"{name} of {self._file.name} has shape {entry.shape}, but its settings imply {shape}")
        self._unread.discard(name)
        return Matrix(self._file.read(name), entry.stored)
