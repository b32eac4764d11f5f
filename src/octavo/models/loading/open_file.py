"""A model's file, held open so that it can be read again long after the model has loaded."""

import os
import weakref
from pathlib import Path
from typing import NamedTuple

from octavo.errors import ModelError


class OpenFile:
    """It stays readable if the file is moved, deleted or replaced, and notices if it is overwritten in place."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error}") from error
        weakref.finalize(self, os.close, self._descriptor)
        self._opened_as = os.fstat(self._descriptor)
        self.size = self._opened_as.st_size

    def read(self, offset: int, size: int) -> bytes:
        contents = os.pread(self._descriptor, size, offset)
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (self.size, self._opened_as.st_mtime_ns):
            raise ModelError(f"{self._path} has changed since the model was loaded; load the model again")
        return contents


class FileSpan(NamedTuple):
    """Where a tensor's bytes lie."""

    file: OpenFile
    offset: int
    size: int
