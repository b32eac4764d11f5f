"""One sequence in a safetensors file. docs/saving.md defines the format, which no device's packing shows in."""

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

from octavo.cache.layer_groups import first_kept
from octavo.cpu.runtime.memory import round_up
from octavo.errors import BadCacheFile
from octavo.formats import BF16, F16, F32, I32, INT4, U8, QuantisedKV
from octavo.interrupts import deferred
from octavo.snapshots import Side

FORMAT = "octavo.sequence"
_VERSIONS = "1", "2"  # the second only for caches with windows, so that other files open in any Octavo
_CHECKSUMS = "checksums"
_CHUNK_TOKENS = 2048  # move at once, so that memory does not grow with the sequence
_TYPE_NAMES = {F32.dtype: "F32", F16.dtype: "F16", BF16.dtype: "BF16", U8.dtype: "U8", I32.dtype: "I32"}
_TYPE_NAMES[np.dtype(np.uint32)] = "U32"
_SIDES = "keys", "values"
_SUFFIXES = "", ".open", ".ranges"  # of the fields of a `Side`

Layout = dict[str, tuple[np.dtype, tuple[int, ...]]]
Extras = Mapping[str, np.ndarray]
Notes = Mapping[str, str]
Windows = tuple[int | None, ...]


class Tokens(NamedTuple):
    """Where a sequence lies in a `HostStore` or a `DeviceStore`."""

    store: Any
    tables: Sequence[np.ndarray]  # for each layer
    length: int
    tail_of: Callable[[int], Any]  # in a layer
    windows: Windows = ()

    def chunks(self) -> Iterator[tuple[int, int, int, np.ndarray, Any]]:
        """A layer, a start and a stop among its saved tokens, and the table and tail of those."""
        shape = self.store.shape
        size = round_up(_CHUNK_TOKENS, shape.page_size)
        for layer, first in enumerate(_firsts(self.store, self.length, self.windows)):
            for start in range(first, self.length, size):
                stop = min(start + size, self.length)
                tail = self.tail_of(layer) if stop == self.length else None
                yield layer, start - first, stop - first, self.tables[layer][start // shape.page_size :], tail


def _firsts(store: Any, length: int, windows: Windows) -> list[int]:
    """Each layer's first saved token."""
    return [first_kept(length, window, store.shape.page_size) for window in windows or [None] * store.shape.layers]


def _description(store: Any, model_id: str, windows: Windows) -> dict[str, str]:
    """What a file and a cache must agree on."""
    shape, (keys, values, *_) = store.shape, store.formats
    facts = {"model_id": model_id, "layers": shape.layers, "kv_heads": shape.heads, "head_dim": shape.key_dim}
    facts |= {"value_dim": shape.value_dim, "values_in_keys": int(store.values_in_keys)}
    facts |= {"key_dtype": keys.name, "value_dtype": values.name, "sealed_tokens": store.tokens_per_group}
    if windows:
        facts |= {"windows": " ".join(str(window or 0) for window in windows), "page_size": shape.page_size}
    return {name: str(fact) for name, fact in facts.items()}


def _layout(store: Any, length: int, windows: Windows) -> Layout:
    (_, _, heads, *dims, _), group, layout = store.shape, store.tokens_per_group, Layout()
    for side, element, dim in zip(_SIDES[: 2 - store.values_in_keys], store.formats, dims, strict=False):
        for layer, first in enumerate(_firsts(store, length, windows)):
            name, (groups, over) = f"{layer}.{side}", divmod(length - first, group) if group else (0, 0)
            layout[name] = element.dtype, (length - first - over, heads, -(-dim // 2) if element is INT4 else dim)
            if group:
                layout[f"{name}.open"] = (
                    F16.dtype if isinstance(element, QuantisedKV) else element.dtype,
                    (over, heads, dim),
                )
            if isinstance(element, QuantisedKV):
                layout[f"{name}.ranges"] = F16.dtype, (groups, heads, 2, dim if side == "keys" else group)
    return layout


def _bytes_of(array: np.ndarray) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _checksums(metadata: Mapping[str, str], of_tensors: Mapping[str, int]) -> np.ndarray:
    of_metadata = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    return np.array([of_metadata, *(of_tensors[name] for name in sorted(of_tensors))], np.uint32)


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


def save(
    path: str | os.PathLike,
    tokens: Tokens,
    model_id: str,
    extras: Extras,
    notes: Notes,
) -> None:
    """The library's own writer would need every tensor in memory at once."""
    store = tokens.store
    metadata = {"format": FORMAT, "version": _VERSIONS[bool(tokens.windows)], "length": str(tokens.length), **notes}
    metadata |= _description(store, model_id, tokens.windows)
    layout = _layout(store, tokens.length, tokens.windows)
    layout |= {name: (array.dtype, array.shape) for name, array in extras.items()}
    sums = dict.fromkeys(layout, 0)
    layout[_CHECKSUMS] = np.dtype(np.uint32), (len(layout) + 1,)
    header, offsets, end = dict[str, Any](__metadata__=metadata), {}, 0
    for name, (dtype, shape) in sorted(layout.items(), key=lambda entry: -entry[1][0].itemsize):  # for alignment
        offsets[name], end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": [offsets[name], end]}
    text = json.dumps(header).encode()
    text = text.ljust(round_up(len(text), 8))

    def append(name: str, array: np.ndarray) -> None:
        file.seek(8 + len(text) + offsets[name])
        offsets[name] += file.write(data := _bytes_of(array))
        if name in sums:
            sums[name] = zlib.crc32(data, sums[name])

    with _replacing(path) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for layer, start, stop, table, tail in tokens.chunks():
            sides = store.snapshot(layer, table, stop - start, tail)
            for name, element, side in zip(_SIDES, store.formats, sides, strict=False):
                parts = side._replace(body=_pack_nibbles(side.body)) if element is INT4 else side
                for suffix, part in zip(_SUFFIXES, parts, strict=True):
                    if f"{layer}.{name}{suffix}" in layout:
                        append(f"{layer}.{name}{suffix}", part)
        for name, array in extras.items():
            append(name, array)
        append(_CHECKSUMS, _checksums(metadata, sums))


def _pack_nibbles(codes: np.ndarray) -> np.ndarray:
    packed = codes[..., ::2].copy()
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return packed


def _unpack_nibbles(packed: np.ndarray, dim: int) -> np.ndarray:
    wide = packed.astype("<u2")
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)[..., :dim]


class SavedFile:
    """A file whose description suits the store. Its contents are checked as they are read."""

    def __init__(self, path: str | os.PathLike, file: Any, store: Any, model_id: str, windows: Windows) -> None:
        self._path, self._file, self._store, self._windows = path, file, store, windows
        self.notes: dict[str, str] = file.metadata() or {}
        if self.notes.get("format") != FORMAT:
            raise self.refusal("is not a sequence that Octavo saved")
        if (version := self.notes.get("version")) not in _VERSIONS:
            raise self.refusal(
                f"has format version {version!r}, but this Octavo reads only up to {_VERSIONS[-1]}; upgrade it"
            )
        self._names = sorted(set(file.keys()) - {_CHECKSUMS})
        self._expected = self._whole(_CHECKSUMS, np.dtype(np.uint32), (len(self._names) + 1,))
        if self._expected[0] != _checksums(self.notes, {})[0] or not re.fullmatch(
            "[0-9]{1,18}", self.notes.get("length", "")
        ):
            raise self.refusal("is corrupt: its description does not match its checksum")
        for name, own in (_description(store, model_id, windows) | ({} if windows else {"windows": None})).items():
            if (saved := self.notes.get(name)) != own:
                other = "another model" if name == "model_id" else "another kind of cache"
                problem = f"is from {other}: its {name} is {saved!r}, but this cache's is {own!r}"
                if name == "model_id" and "digest" in self.notes and "checkpoint_id" not in self.notes:
                    problem += ". Or the older Octavo that saved it misread this model's RoPE, so its keys are wrong"
                raise self.refusal(problem)
        self.length = int(self.notes["length"])
        self._layout = _layout(store, self.length, windows)
        for name, expected in self._layout.items():
            self._check_entry(name, *expected)

    @property
    def checksums(self) -> list[int]:
        return self._expected.tolist()

    def refusal(self, problem: str) -> BadCacheFile:
        return BadCacheFile(f"{self._path} {problem}")

    def extra(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray | None:
        if name not in self._names:
            return None
        array = self._whole(name, dtype, shape)
        self._verify(name, zlib.crc32(_bytes_of(array)))
        return array

    def verify(self) -> None:
        nowhere = [np.empty(0)] * self._store.shape.layers
        for _ in self._chunks(Tokens(self._store, nowhere, self.length, lambda _: None, self._windows)):
            pass

    def restore(self, tokens: Tokens) -> None:
        """If the file is corrupt, this raises once some of the pages have been written."""
        for layer, table, sides, tail in self._chunks(tokens):
            deferred.check()
            self._store.restore(layer, table, sides, tail)

    def _chunks(self, tokens: Tokens) -> Iterator[tuple[int, np.ndarray, list[Side], Any]]:
        store, sums = self._store, dict.fromkeys(self._layout, 0)

        def read(name: str, start: int, stop: int) -> Any:
            if name not in self._layout:
                return None
            dtype, (rows, *inner) = self._layout[name]
            stop = min(stop, rows)
            part = self._file.get_slice(name)[start:stop] if start < stop else np.empty((0, *inner), dtype)
            sums[name] = zlib.crc32(_bytes_of(part), sums[name])
            return part

        for layer, start, stop, table, tail in tokens.chunks():
            group, sides = store.tokens_per_group or 1, list[Side]()
            for side, element, dim in zip(_SIDES, store.formats, store.shape[3:5], strict=False):
                body = (
                    sides[0].body[..., :dim] if sides and store.values_in_keys else read(f"{layer}.{side}", start, stop)
                )
                opened = read(f"{layer}.{side}.open", 0, stop % group)
                ranges = read(f"{layer}.{side}.ranges", start // group, stop // group)
                sides.append(Side(_unpack_nibbles(body, dim) if element is INT4 else body, opened, ranges))
            yield layer, table, sides, tail
        for name, found in sums.items():
            self._verify(name, found)

    def _check_entry(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        entry = self._file.get_slice(name)
        if (entry.get_dtype(), tuple(entry.get_shape())) != (_TYPE_NAMES[dtype], shape):
            raise self.refusal(f"is corrupt: its tensor {name} should be {dtype} of shape {shape}")

    def _whole(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        self._check_entry(name, dtype, shape)
        return self._file.get_tensor(name)

    def _verify(self, name: str, found: int) -> None:
        if found != self._expected[1 + self._names.index(name)]:
            raise self.refusal(f"is corrupt: its tensor {name} does not match its checksum")


@contextmanager
def opened(path: str | os.PathLike, store: Any, model_id: str, windows: Windows = ()) -> Iterator[SavedFile]:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise BadCacheFile(f"{path} is not a regular file")
    try:
        with safe_open(path, "numpy") as file:
            yield SavedFile(path, file, store, model_id, windows)
    except SafetensorError as error:
        raise BadCacheFile(f"{path} is truncated, corrupt or not a saved sequence: {error}") from error
