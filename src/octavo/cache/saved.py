"""Saving one sequence to a safetensors file, and reading it back.

docs/saving.md defines the format. It does not depend on how any device lays out its pages.
"""

import json
import math
import os
import re
import stat
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from octavo.backends.interface import StoreLike, Tail
from octavo.cache.layer_groups import Windows, first_kept
from octavo.cpu.runtime.memory import round_up
from octavo.errors import BadCacheFile
from octavo.formats import BF16, F16, F32, I32, INT4, U8, Format, QuantisedKV
from octavo.interrupts import deferred
from octavo.snapshots import Side

FORMAT = "octavo.sequence"
# Only a cache with windows writes the second version, so that other files still open in an older Octavo.
_PLAIN_VERSION = "1"
_WINDOWED_VERSION = "2"
_CHECKSUMS = "checksums"
_CHUNK_TOKENS = 2048  # are copied at a time, so that the memory needed does not grow with the sequence
_HEADER_SIZE = struct.Struct("<Q")  # a safetensors file starts with the length of its JSON header
_U32 = np.dtype(np.uint32)
_TYPE_NAMES = {F32.dtype: "F32", F16.dtype: "F16", BF16.dtype: "BF16", U8.dtype: "U8", I32.dtype: "I32", _U32: "U32"}

Extras = Mapping[str, np.ndarray]  # a caller's own tensors
Notes = Mapping[str, str]  # a caller's own metadata


class _TensorSpec(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]


class _SideSpec(NamedTuple):
    """The keys or the values of a store."""

    name: str
    element: Format
    dim: int


class Chunk(NamedTuple):
    """Some consecutive tokens of one layer. `start` and `stop` count from the layer's first saved token."""

    layer: int
    start: int
    stop: int
    table: np.ndarray  # begins with the page of token `start`
    tail: Tail | None  # only a layer's last chunk can have one


class Tokens(NamedTuple):
    """Where a sequence's tokens are in a store."""

    store: StoreLike
    tables: Sequence[np.ndarray]  # a page table for each layer
    length: int
    tail_of: Callable[[int], Tail | None]  # takes a layer
    windows: Windows = ()

    def chunks(self) -> Iterator[Chunk]:
        page_size = self.store.shape.page_size
        chunk_tokens = round_up(_CHUNK_TOKENS, page_size)
        for layer, first in enumerate(_first_saved_tokens(self.store, self.length, self.windows)):
            for start in range(first, self.length, chunk_tokens):
                stop = min(start + chunk_tokens, self.length)
                tail = self.tail_of(layer) if stop == self.length else None
                yield Chunk(layer, start - first, stop - first, self.tables[layer][start // page_size :], tail)


def _first_saved_tokens(store: StoreLike, length: int, windows: Windows) -> list[int]:
    """Each layer's first saved token. A layer with a sliding window leaves out the earlier ones."""
    return [first_kept(length, window, store.shape.page_size) for window in windows or [None] * store.shape.layers]


def _side_specs(store: StoreLike) -> tuple[_SideSpec, _SideSpec]:
    keys = _SideSpec("keys", store.formats[0], store.shape.key_dim)
    values = _SideSpec("values", store.formats[1], store.shape.value_dim)
    return keys, values


def _description(store: StoreLike, model_id: str, windows: Windows) -> dict[str, str]:
    """The metadata on which a file and a cache must agree."""
    keys, values = _side_specs(store)
    facts = {
        "model_id": model_id,
        "layers": store.shape.layers,
        "kv_heads": store.shape.heads,
        "head_dim": keys.dim,
        "value_dim": values.dim,
        "values_in_keys": int(store.values_in_keys),
        "key_dtype": keys.element.name,
        "value_dtype": values.element.name,
        "sealed_tokens": store.tokens_per_group,
    }
    if windows:
        facts["windows"] = " ".join(str(window or 0) for window in windows)
        facts["page_size"] = store.shape.page_size
    return {name: str(fact) for name, fact in facts.items()}


def _layout(store: StoreLike, length: int, windows: Windows) -> dict[str, _TensorSpec]:
    """The tensors that hold a sequence of this length, by name."""
    heads, group_size = store.shape.heads, store.tokens_per_group
    keys, values = _side_specs(store)
    layout = {}
    for side in [keys] if store.values_in_keys else [keys, values]:
        has_codes = isinstance(side.element, QuantisedKV)
        stored_dim = -(-side.dim // 2) if side.element is INT4 else side.dim
        for layer, first in enumerate(_first_saved_tokens(store, length, windows)):
            name = f"{layer}.{side.name}"
            tokens = length - first
            groups, tail_tokens = divmod(tokens, group_size) if group_size else (0, 0)
            layout[name] = _TensorSpec(side.element.dtype, (tokens - tail_tokens, heads, stored_dim))
            if group_size:
                tail_dtype = F16.dtype if has_codes else side.element.dtype
                layout[f"{name}.open"] = _TensorSpec(tail_dtype, (tail_tokens, heads, side.dim))
            if has_codes:
                # Keys have a scale and a minimum for each dimension, and values for each token.
                ranges = side.dim if side is keys else group_size
                layout[f"{name}.ranges"] = _TensorSpec(F16.dtype, (groups, heads, 2, ranges))
    return layout


def _bytes_of(array: np.ndarray) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _checksums(metadata: Mapping[str, str], of_tensors: Mapping[str, int]) -> np.ndarray:
    """The CRC-32 of the metadata, followed by those of the tensors in order of name."""
    of_metadata = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    return np.array([of_metadata, *(of_tensors[name] for name in sorted(of_tensors))], _U32)


@contextmanager
def _replacing(path: str | os.PathLike) -> Iterator[BinaryIO]:
    """A new file, which takes the place of the old one only once it is whole and on the disk."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {path}, which is not a regular file")
    try:
        handle, draft = tempfile.mkstemp(".partial", f"{target.name[:50]}.", target.parent)
        try:
            with open(handle, "wb") as file:
                yield file
                file.flush()
                os.fsync(handle)
            os.replace(draft, target)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _header(metadata: Mapping[str, str], layout: Mapping[str, _TensorSpec]) -> tuple[bytes, dict[str, int]]:
    """A safetensors file's header, and where in the file each tensor starts."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    starts = {}
    end = 0
    # With the widest dtypes first, every tensor is aligned without padding.
    for name in sorted(layout, key=lambda name: -layout[name].dtype.itemsize):
        dtype, shape = layout[name]
        starts[name] = end
        end += math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": [starts[name], end]}
    text = json.dumps(entries).encode()
    text = text.ljust(round_up(len(text), 8))
    header = _HEADER_SIZE.pack(len(text)) + text
    return header, {name: len(header) + start for name, start in starts.items()}


def save(path: str | os.PathLike, tokens: Tokens, model_id: str, extras: Extras, notes: Notes) -> None:
    """Write the file a chunk at a time. The safetensors library's writer would need every tensor in memory at once."""
    store = tokens.store
    version = _WINDOWED_VERSION if tokens.windows else _PLAIN_VERSION
    metadata = {"format": FORMAT, "version": version, "length": str(tokens.length), **notes}
    metadata |= _description(store, model_id, tokens.windows)
    layout = _layout(store, tokens.length, tokens.windows)
    layout |= {name: _TensorSpec(array.dtype, array.shape) for name, array in extras.items()}
    crcs = dict.fromkeys(layout, 0)
    layout[_CHECKSUMS] = _TensorSpec(_U32, (len(layout) + 1,))
    header, positions = _header(metadata, layout)

    def append(name: str, rows: np.ndarray | None) -> None:
        """Write a tensor's next rows, if the file has that tensor."""
        if rows is None or name not in layout:
            return
        data = _bytes_of(rows)
        file.seek(positions[name])
        positions[name] += file.write(data)
        if name in crcs:
            crcs[name] = zlib.crc32(data, crcs[name])

    with _replacing(path) as file:
        file.write(header)
        for chunk in tokens.chunks():
            sides = store.snapshot(chunk.layer, chunk.table, chunk.stop - chunk.start, chunk.tail)
            for spec, side in zip(_side_specs(store), sides, strict=False):
                name = f"{chunk.layer}.{spec.name}"
                append(name, _pack_nibbles(side.body) if spec.element is INT4 else side.body)
                append(f"{name}.open", side.open)
                append(f"{name}.ranges", side.ranges)
        for name, array in extras.items():
            append(name, array)
        append(_CHECKSUMS, _checksums(metadata, crcs))


def _pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """Put two 4-bit codes in each byte, the first in the low half."""
    packed = codes[..., ::2].copy()
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return packed


def _unpack_nibbles(packed: np.ndarray, dim: int) -> np.ndarray:
    wide = packed.astype("<u2")
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)[..., :dim]


class SavedFile:
    """An open file whose metadata and shapes suit the store. Its tensors' checksums are checked as they are read."""

    def __init__(self, path: str | os.PathLike, file: Any, store: StoreLike, model_id: str, windows: Windows) -> None:
        self._path = path
        self._file = file
        self._store = store
        self._windows = windows
        self.notes: dict[str, str] = file.metadata() or {}
        self._check_format()
        self._names = sorted(set(file.keys()) - {_CHECKSUMS})
        self._expected_crcs = self._read_whole(_CHECKSUMS, _U32, (len(self._names) + 1,))
        metadata_is_intact = self._expected_crcs[0] == _checksums(self.notes, {})[0]
        if not metadata_is_intact or not re.fullmatch("[0-9]{1,18}", self.notes.get("length", "")):
            raise self.refusal("is corrupt: its description does not match its checksum")
        self._check_description(model_id)
        self.length = int(self.notes["length"])
        self._layout = _layout(store, self.length, windows)
        for name, spec in self._layout.items():
            self._check_entry(name, spec.dtype, spec.shape)

    @property
    def checksums(self) -> list[int]:
        return self._expected_crcs.tolist()

    def refusal(self, problem: str) -> BadCacheFile:
        """An error that names the file. `problem` continues the sentence."""
        return BadCacheFile(f"{self._path} {problem}")

    def extra(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray | None:
        """One of the `extras` that were saved, checked, or None if the file has no such tensor."""
        if name not in self._names:
            return None
        array = self._read_whole(name, dtype, shape)
        self._check_crc(name, zlib.crc32(_bytes_of(array)))
        return array

    def verify(self) -> None:
        """Read all the tokens and check their checksums, without writing to any page."""
        no_tables = [np.empty(0)] * self._store.shape.layers
        for _ in self._read_chunks(Tokens(self._store, no_tables, self.length, lambda _layer: None, self._windows)):
            pass

    def restore(self, tokens: Tokens) -> None:
        """Read the tokens into their pages. If the file is corrupt, this raises only after writing to them."""
        for chunk, sides in self._read_chunks(tokens):
            deferred.check()  # a long load may be interrupted between chunks
            self._store.restore(chunk.layer, chunk.table, sides, chunk.tail)

    def _check_format(self) -> None:
        if self.notes.get("format") != FORMAT:
            raise self.refusal("is not a sequence that Octavo saved")
        version = self.notes.get("version")
        if version not in (_PLAIN_VERSION, _WINDOWED_VERSION):
            raise self.refusal(
                f"has format version {version!r}, but this Octavo reads only up to {_WINDOWED_VERSION}; upgrade it"
            )

    def _check_description(self, model_id: str) -> None:
        expected: dict[str, str | None] = {**_description(self._store, model_id, self._windows)}
        expected.setdefault("windows", None)  # a cache without windows refuses a file with them
        for name, own in expected.items():
            saved = self.notes.get(name)
            if saved != own:
                other = "another model" if name == "model_id" else "another kind of cache"
                problem = f"is from {other}: its {name} is {saved!r}, but this cache's is {own!r}"
                if name == "model_id" and "digest" in self.notes and "checkpoint_id" not in self.notes:
                    problem += ". Or the older Octavo that saved it misread this model's RoPE, so its keys are wrong"
                raise self.refusal(problem)

    def _read_chunks(self, tokens: Tokens) -> Iterator[tuple[Chunk, list[Side]]]:
        """Each chunk with its keys and values. The checksums are compared once the last chunk has been taken."""
        store = self._store
        group_size = store.tokens_per_group or 1
        crcs = dict.fromkeys(self._layout, 0)

        def read(name: str, start: int, stop: int) -> Any:
            """Rows `start` to `stop` of a tensor, as far as it has them, or None if the file has no such tensor."""
            if name not in self._layout:
                return None
            dtype, (rows, *inner) = self._layout[name]
            stop = min(stop, rows)
            part = self._file.get_slice(name)[start:stop] if start < stop else np.empty((0, *inner), dtype)
            crcs[name] = zlib.crc32(_bytes_of(part), crcs[name])
            return part

        for chunk in tokens.chunks():
            sides: list[Side] = []
            for spec in _side_specs(store):
                name = f"{chunk.layer}.{spec.name}"
                if spec.name == "values" and store.values_in_keys:
                    body = sides[0].body[..., : spec.dim]
                else:
                    body = read(name, chunk.start, chunk.stop)
                if spec.element is INT4:
                    body = _unpack_nibbles(body, spec.dim)
                tail_tokens = read(f"{name}.open", 0, chunk.stop % group_size)
                ranges = read(f"{name}.ranges", chunk.start // group_size, chunk.stop // group_size)
                sides.append(Side(body, tail_tokens, ranges))
            yield chunk, sides
        for name, crc in crcs.items():
            self._check_crc(name, crc)

    def _check_entry(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        entry = self._file.get_slice(name)
        if (entry.get_dtype(), tuple(entry.get_shape())) != (_TYPE_NAMES[dtype], shape):
            raise self.refusal(f"is corrupt: its tensor {name} should be {dtype} of shape {shape}")

    def _read_whole(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        self._check_entry(name, dtype, shape)
        return self._file.get_tensor(name)

    def _check_crc(self, name: str, crc: int) -> None:
        if crc != self._expected_crcs[1 + self._names.index(name)]:
            raise self.refusal(f"is corrupt: its tensor {name} does not match its checksum")


@contextmanager
def opened(path: str | os.PathLike, store: StoreLike, model_id: str, windows: Windows = ()) -> Iterator[SavedFile]:
    """Open a file for this store. Whatever the safetensors library refuses becomes a `BadCacheFile`."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise BadCacheFile(f"{path} is not a regular file")
    try:
        with safe_open(path, "numpy") as file:
            yield SavedFile(path, file, store, model_id, windows)
    except SafetensorError as error:
        raise BadCacheFile(f"{path} is truncated, corrupt or not a saved sequence: {error}") from error
