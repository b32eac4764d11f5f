"""Every target compiles to its own instructions, without spills, and the right target is chosen."""

import re

import pytest

from octavo.cpu.attention.kernel import attend_splits
from octavo.cpu.gemm.microkernel import TILE_ROWS
from octavo.cpu.kv.pages import PageFormat
from octavo.cpu.linear import projection
from octavo.cpu.runtime import claim
from octavo.cpu.simd import host, llvm
from octavo.cpu.simd.arm import NEON, NEON_DOT
from octavo.cpu.simd.target import GENERIC
from octavo.cpu.simd.x86 import AVX2, AVX512_BASE, AVX512_BF16, AVX512_VNNI
from octavo.formats import BF16, F16, INT4, INT8, QUANTISED

TYPES = {element.name: element for element in QUANTISED}


@pytest.mark.parametrize(
    ("other", "kernel", "constants", "instructions"),
    [
        (AVX512_BF16, attend_splits, [PageFormat(BF16, BF16)], [r"vdpbf16ps.*zmm", r"vcvtneps2bf16.*zmm"]),
        (AVX512_BF16, projection.project, [BF16], [r"vdpbf16ps.*zmm"]),
        (AVX512_BF16, attend_splits, [PageFormat(BF16, BF16, strided=True, along=True)], [r"vdpbf16ps.*zmm"]),
        (NEON, attend_splits, [PageFormat(F16, F16, strided=True, along=True)], [r"fmla\s+v\d+\.4s"]),
        (AVX512_VNNI, projection.project, [TYPES["iq4_xs"]], [r"vpdpbusd.*zmm", r"vpshufb.*zmm"]),
        (AVX512_BASE, projection.project, [TYPES["q8_0"]], [r"vpmaddubsw.*zmm"]),
        (AVX2, projection.project, [TYPES["q6_k"]], [r"vpmaddubsw.*ymm"]),
        (NEON_DOT, projection.project, [TYPES["iq4_nl"]], [r"sdot\s+v", r"tbl\s+v"]),
        (NEON, projection.project, [TYPES["q4_k"]], [r"sm(ul|la)l2?\s+v\d+\.8h"]),
        (AVX512_BASE, attend_splits, [PageFormat(F16, BF16)], [r"vfmadd231ps.*zmm", r"vcvtph2ps.*zmm"]),
        (AVX2, projection.project, [F16], [r"vfmadd231ps.*ymm", r"vcvtph2ps.*ymm", "prefetch"]),
        (NEON, attend_splits, [PageFormat(F16, BF16)], [r"fmla\s+v\d+\.4s", r"fcvtl\s+v\d+\.4s", "prfm"]),
        (AVX512_VNNI, attend_splits, [PageFormat(INT8, INT4)], [r"vpdpwssd.*zmm", r"vpdpbusd.*zmm"]),
        (NEON_DOT, attend_splits, [PageFormat(INT8, INT4)], [r"mla\s+v\d+\.4s", r"sdot\s+v"]),
        (NEON, claim.serve, [], ["yield"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_every_target_compiles_to_its_own_instructions(other, kernel, constants, instructions):
    assembly = kernel.assembly(other, *constants)
    assert [pattern for pattern in instructions if not re.search(pattern, assembly)] == []


@pytest.fixture
def cpu_like(monkeypatch):
    def pretend(target, setting=""):
        monkeypatch.setattr(llvm, "host_architecture", lambda: target.architecture)
        monkeypatch.setattr(llvm, "host_features", lambda: set(target.features))
        monkeypatch.setattr(host, "runnable_targets", runnable_targets)
        monkeypatch.setenv("OCTAVO_TARGET", setting)
        return host.active_target.__wrapped__()

    runnable_targets = host.runnable_targets.__wrapped__
    return pretend


def test_the_fastest_target_is_chosen(cpu_like):
    assert [cpu_like(target) for target in host.TARGETS] == list(host.TARGETS)


def test_a_target_can_be_forced(cpu_like):
    chosen = [cpu_like(AVX512_VNNI, setting) for setting in ("avx512", " AVX2 ", "generic")]
    assert chosen == [AVX512_VNNI, AVX2, GENERIC]


@pytest.mark.parametrize("setting", ["avx512", "neon", "sse"])
def test_a_target_that_would_crash_is_refused(cpu_like, setting):
    with pytest.raises(ValueError, match=r"OCTAVO_TARGET.*avx2, generic"):
        cpu_like(AVX2, setting)


@pytest.mark.parametrize("stored", [F16, BF16], ids=lambda stored: stored.name)
@pytest.mark.parametrize("other", [AVX512_BF16, AVX2, NEON], ids=lambda other: other.name)
def test_no_tile_spills_from_its_registers(other, stored):
    # Attention on strided pages multiplies both packed panels and panels that lie in place.
    assembly = attend_splits.assembly(other, PageFormat(stored, stored, strided=True))
    products = "".join(re.findall(r"^_ZN\w*microkernel8multiply.*?^\.Lfunc_end", assembly, re.DOTALL | re.MULTILINE))
    blocks = re.split(r"\n(?:\.LBB|(?:#|//) %bb|\t(?:j|b\.|cb))", products)
    loops = [block for block in blocks if re.search("prefetch|prfm", block)]  # the microkernel's inner loops prefetch
    assert len(loops) >= 2 * TILE_ROWS
    assert [loop for loop in loops if re.search(r"mm\d+, -?\d*\(%rsp\)|st[rp]\s+q", loop)] == []
