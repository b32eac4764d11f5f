"""Reading GGUF files. The gguf package's reader takes seconds over a vocabulary, and maps the whole file."""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from octavo.errors import ModelError
from octavo.formats import GGML_TYPES, Format, Quantised
from octavo.models.loading.open_file import FileSpan, OpenFile

_NUMBERS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))  # by their type's id
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MOST_AXES = 4


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # the outermost axis first
    stored: Format
    offset: int

    @property
    def nbytes(self) -> int:
        count, stored = math.prod(self.shape), self.stored
        return count // stored.block * stored.ggml_bytes if isinstance(stored, Quantised) else count * stored.bytes


class _Header:
    """Reads a header's values in order. Going past the end of the file raises `struct.error`."""

    def __init__(self, contents: mmap.mmap) -> None:
        self._contents, self.at = contents, 0

    def numbers(self, code: str, count: int = 1) -> tuple:
        numbers = struct.unpack_from(f"<{count}{code}", self._contents, self.at)
        self.at += count * struct.calcsize(code)
        return numbers

    def strings(self, count: int) -> list[str]:
        contents, at, strings = self._contents, self.at, []
        for _ in range(count):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(contents, at)[0]
            if at > len(contents):
                raise struct.error
            strings.append(contents[start:at].decode())
        self.at = at
        return strings

    def value(self) -> Any:
        [kind] = self.numbers("I")
        element, count = kind, 1
        if kind == _ARRAY:
            [element] = self.numbers("I")
            [count] = self.numbers("Q")
        if element != _STRING and element not in _NUMBERS:
            raise ValueError(f"a setting has the unknown type {element}")
        values = self.strings(count) if element == _STRING else list(self.numbers(_NUMBERS[element], count))
        return values if kind == _ARRAY else values[0]

    def entry(self, name: str) -> TensorInfo:
        [axes] = self.numbers("I")
        if not 1 <= axes <= _MOST_AXES:
            raise ValueError(f"{name} has {axes:,} axes")
        shape = self.numbers("Q", axes)[::-1]
        [kind] = self.numbers("I")
        [offset] = self.numbers("Q")
        if kind not in GGML_TYPES:
            import gguf

            known = {member.value: member.name for member in gguf.GGMLQuantizationType}
            supported = ", ".join(element.name.upper() for element in GGML_TYPES.values())
            raise ValueError(f"{name} has the type {known.get(kind, kind)}, but Octavo supports only {supported}")
        if shape[-1] % (block := getattr(GGML_TYPES[kind], "block", 1)):
            raise ValueError(f"{name} has rows of {shape[-1]:,}, which its type's blocks of {block} do not divide")
        return TensorInfo(shape, GGML_TYPES[kind], offset)


class GgufFile:
    def __init__(self, path: Path, name: str) -> None:
        self._path, self.name = path, name
        self._open_file = OpenFile(path)
        try:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
                self._read_header(_Header(contents), len(contents))
        except (struct.error, OverflowError):
            raise ModelError(f"cannot read {name}: it ends inside its header, so it is truncated or corrupt") from None
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {name}: {error}") from error

    def _read_header(self, header: _Header, size: int) -> None:
        if bytes(header.numbers("B", 4)) != b"GGUF":
            raise ValueError("it is not a GGUF file")
        [version] = header.numbers("I")
        tensors, settings = header.numbers("Q", 2)
        if version not in (2, 3):
            raise ValueError(f"it is GGUF version {version:,}, but Octavo reads little-endian versions 2 and 3")
        self.settings: dict[str, Any] = {header.strings(1)[0]: header.value() for _ in range(settings)}
        self.entries = {(name := header.strings(1)[0]): header.entry(name) for _ in range(tensors)}
        if len(self.settings) < settings or len(self.entries) < tensors:
            raise ValueError("it names a key or a tensor twice")
        if self.settings.get("split.count", 1) not in (0, 1):
            raise ValueError("it is one part of a split model; join the parts with llama-gguf-split --merge")
        alignment = self.settings.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
        self._data = header.at + -header.at % alignment
        for name, entry in self.entries.items():
            if self._data + entry.offset + entry.nbytes > size:
                raise ValueError(f"it ends before {name} does, so it is truncated or corrupt")

    def extent(self, name: str) -> FileSpan:
        entry = self.entries[name]
        return FileSpan(self._open_file, self._data + entry.offset, entry.nbytes)

    def read(self, name: str) -> np.ndarray:
        """A tensor's numbers, or its rows of blocks. It is read and not mapped, so it takes no memory once packed."""
        shape, stored, offset = entry = self.entries[name]
        try:
            flat = np.fromfile(self._path, np.uint8, entry.nbytes, offset=self._data + offset)
            return flat.view(stored.dtype).reshape(*shape[:-1], entry.nbytes // math.prod(shape[:-1]) // stored.bytes)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {name} of {self.name}: {error}") from error
