"""Kernels: compiled on first use, and kept on disk as object code."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from octavo import formats
from octavo.cpu.runtime.lock import LOCK, stop_if_retired
from octavo.cpu.simd import host
from octavo.cpu.simd.emit import Native
from octavo.cpu.simd.target import Target
from octavo.interrupts import deferred

# Entered round each compilation, with the kernel's name, so that a command can show progress.
while_compiling: ContextVar[Callable[[str], AbstractContextManager]] = ContextVar(
    "while_compiling", default=nullcontext
)

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _hash_sources() -> bytes:
    digest = hashlib.sha256()
    for path in [Path(formats.__file__), *sorted(Path(__file__).parents[1].rglob("*.py"))]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


# Taken at import: a process must not file its code under sources that were edited after it started.
_SOURCES = _hash_sources()


@cache
def _toolchain() -> str:
    return repr((sys.version, [metadata.version(name) for name in ("numba", "llvmlite")]))


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("OCTAVO_CACHE_DIR") or os.path.join(caches, "octavo")))


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(path, entry[_CHECKSUM_BYTES:]):
            return entry[_CHECKSUM_BYTES:]
    return None


def _write(path: Path, code: bytes) -> None:
    """Renaming is atomic, so racing processes need no lock. Where nothing can be written, run uncached."""
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)


class Kernel:
    """A decorator for `function(arguments, item, scratch, *constants)`, which does one work item of a launch.

    `arguments` is a record and `scratch` is the running thread's own memory. A check returns a status
    other than 0 to stop the launches that follow it.
    """

    def __init__(self, function: Callable[..., int | None]) -> None:
        self.name = function.__name__
        self._native = Native(function, inline=True)
        self._addresses: dict[Hashable, int] = {}

    def address(self, *constants: Hashable) -> int:
        """Where this variant's machine code is, for the active target."""
        variant = host.active_target().name, constants
        if variant not in self._addresses:
            with LOCK, deferred:  # Numba and LLVM cannot recover from an exception at just any point
                stop_if_retired()
                if variant not in self._addresses:
                    self._addresses[variant] = self._load(host.active_target(), constants)
        return self._addresses[variant]

    def assembly(self, target: Target, *constants: Hashable) -> str:
        """This variant's assembly, for any target."""
        from octavo.cpu.simd import llvm

        return llvm.assembly(self._compile(target, constants), target)

    def _compile(self, target: Target, constants: tuple[Hashable, ...]) -> Any:
        with deferred.firmly():
            from octavo.cpu.simd import bridge

        return bridge.compile_kernel(self._native, constants, target)

    def _load(self, target: Target, constants: tuple[Hashable, ...]) -> int:
        from octavo.cpu.simd import llvm

        module = self._native.function.__module__
        identity = repr((_SOURCES, _toolchain(), llvm.triple(target), target, module, constants))
        path = cache_folder() / f"{self.name}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.o"
        cached = module.startswith("octavo.cpu.")  # the hash covers no other source
        code = _read(path) if cached else None
        if code is None:
            deferred.check()
            with while_compiling.get()(self.name):
                code = llvm.object_code(self._compile(target, constants), target)
            if cached:
                _write(path, code)
        return llvm.load(code)
