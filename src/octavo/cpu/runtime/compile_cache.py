"""`Kernel`: a native entry point that is compiled on first use, and kept on disk as object code."""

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

# This function gets a kernel's name, and its result is entered round the compilation, so a command can show progress.
while_compiling: ContextVar[Callable[[str], AbstractContextManager]] = ContextVar(
    "while_compiling", default=nullcontext
)

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _hash_sources() -> bytes:
    """Hash every file that kernels are built from: `formats.py` and all of `octavo.cpu`."""
    digest = hashlib.sha256()
    for path in [Path(formats.__file__), *sorted(Path(__file__).parents[1].rglob("*.py"))]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


# The hash is taken at import, as a process must not file its code under sources that were edited after it started.
_SOURCES = _hash_sources()


@cache
def _toolchain() -> str:
    """The versions of Python and the compilers, read without importing Numba."""
    return repr((sys.version, [metadata.version(name) for name in ("numba", "llvmlite")]))


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("OCTAVO_CACHE_DIR") or os.path.join(caches, "octavo")))


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    """Return the object code of a cache entry, or None if the entry is missing or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(path, code) else None


def _write(path: Path, code: bytes) -> None:
    """Store a cache entry, or do nothing if the folder cannot be written.

    The entry appears by an atomic rename, so processes that race to write it need no lock.
    """
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)


class Kernel:
    """Decorates `function(arguments, item, scratch, *constants)`, which does one work item of a launch.

    `arguments` must be annotated with its `Record` class. `item` is the work item's number, and `scratch` is a view of
    the running thread's private memory. Each set of `constants` is compiled as a variant of its own, and is cached
    under its `repr`. A kernel that is a check returns a status other than 0 to stop the launches that follow it.
    """

    def __init__(self, function: Callable[..., int | None]) -> None:
        self.name = function.__name__
        self._native = Native(function, inline=True)
        self._addresses: dict[Hashable, int] = {}

    def address(self, *constants: Hashable) -> int:
        """The address of this variant's machine code for the active target, compiled or loaded on first use."""
        variant = host.active_target().name, constants
        if variant not in self._addresses:
            with LOCK, deferred:  # Numba and LLVM cannot recover from an exception at just any point
                stop_if_retired()
                if variant not in self._addresses:
                    self._addresses[variant] = self._load(host.active_target(), constants)
        return self._addresses[variant]

    def assembly(self, target: Target, *constants: Hashable) -> str:
        """Compile this variant for any target, whether or not this CPU runs it, and return its assembly."""
        from octavo.cpu.simd import llvm

        return llvm.assembly(self._compile(target, constants), target)

    def _compile(self, target: Target, constants: tuple[Hashable, ...]) -> Any:
        """Return the variant as an optimised LLVM module."""
        with deferred.firmly():
            from octavo.cpu.simd import bridge

        return bridge.compile_kernel(self._native, constants, target)

    def _load(self, target: Target, constants: tuple[Hashable, ...]) -> int:
        """Load the variant from the cache, compiling it if it is not there, and return its address."""
        from octavo.cpu.simd import llvm

        module = self._native.function.__module__ or ""  # a function that `exec` defined may have none
        identity = repr((_SOURCES, _toolchain(), llvm.triple(target), target, module, constants))
        path = cache_folder() / f"{self.name}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.o"
        is_cacheable = module.startswith("octavo.cpu.")  # `_SOURCES` covers no other kernels' source
        code = _read(path) if is_cacheable else None
        if code is None:
            deferred.check()
            with while_compiling.get()(self.name):
                code = llvm.object_code(self._compile(target, constants), target)
            if is_cacheable:
                _write(path, code)
        return llvm.load(code)
