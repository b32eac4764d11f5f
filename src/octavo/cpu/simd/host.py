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
    """The targets that this CPU can run, the fastest first."""
    with deferred.firmly():
        from octavo.cpu.simd import llvm

    architecture = llvm.host_architecture()
    features = llvm.host_features()
    return tuple(
        target
        for target in TARGETS
        if target.architecture in ("", architecture) and features.issuperset(target.features)
    )


@cache
def active_target() -> Target:
    """The fastest target that runs here, among those that `OCTAVO_TARGET` allows."""
    wanted = os.environ.get("OCTAVO_TARGET", "").strip().lower()
    for target in runnable_targets():
        family, _, _ = target.name.partition("-")  # so "avx512" allows every AVX-512 target
        if wanted in ("", target.name, family):
            return target
    names = ", ".join(target.name for target in runnable_targets())
    raise ValueError(f"OCTAVO_TARGET is {wanted!r}, but this CPU runs only these targets: {names}")
