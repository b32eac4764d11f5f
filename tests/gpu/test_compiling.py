"""The kernels compile for real GPUs, fit them, and use their tensor cores. This needs no GPU."""

import json
from pathlib import Path

import pytest
from support.processes import python

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_every_variant(architecture):
    pytest.importorskip("triton")
    program = Path(__file__).parents[1] / "support/compile_only.py"
    finished = python("-P", program, architecture, OCTAVO_BACKEND="triton", TRITON_INTERPRET="0")
    assert finished.returncode == 0, finished.stderr
    kernels = json.loads(finished.stdout)
    assert max(shared for *_, shared in kernels) <= SHARED_BYTES[architecture]
    instructions = {call: instruction for call, kernel, instruction, _ in kernels if kernel == "attend"}
    assert len(instructions) == 25
    for call, instruction in instructions.items():
        is_wide = call.startswith("prefill") and not call.endswith(("MLA", "1024")) and architecture == 90
        assert instruction == (None if call.endswith("f32") else "wgmma" if is_wide else "mma.sync"), call
