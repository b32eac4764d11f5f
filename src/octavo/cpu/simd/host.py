"""Which targets this machine can run, and which of them is in use."""

import os
from functools import cache

from octavo.cpu.simd.arm import NEON, NEON_DOT
from octavo.cpu.simd.target import GENERIC, Target
from octavo.cpu.simd.x86 import AVX2, AVX512_BASE, AVX512_BF16, AVX512_VNNI
from octavo.interrupts import deferred

TARGETS = (AVX512_BF16, AVX512_VNNI, AVX512_BASE, AVX2, NEON_DOT, NEON, GENERIC)  # the fastest first


@cache
def runnable_targets() -> tuple[Target, ...]:
    with deferred.firmly():
        from octavo.cpu.simd import llvm

    architecture, features = llvm.host_architecture(), llvm.host_features()
    return tuple(t for t in TARGETS if t.architecture in ("", architecture) and features.issuperset(t.features))


@cache
def active_target() -> Target:
    """The fastest target that runs here, among those that `OCTAVO_TARGET` allows."""
    wanted = os.environ.get("OCTAVO_TARGET", "").strip().lower()
    for target in runnable_targets():
        if wanted in ("", target.name, target.name.partition("-")[0]):
            return target
    names = ", ".join(target.name for target in runnable_targets())
    raise ValueError(f"OCTAVO_TARGET is {wanted!r}, but this CPU runs only these targets: {names}")
