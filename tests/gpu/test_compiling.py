"""The kernels compile for real GPUs, fit them, and use their tensor cores. This needs no GPU."""

import json
from pathlib import Path

import pytest
from support.processes import python

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
# To save time, only the calls with the largest tiles are compiled for the older GPU.
WIDEST = "decode MLA", "prefill f16", "prefill int8", "prefill biased", "prefill 1024"


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_every_variant(architecture, pytestconfig):
    pytest.importorskip("triton")
    program = Path(__file__).parents[1] / "support/compile_only.py"
    names = WIDEST if architecture == 80 and pytestconfig.getoption("hypothesis_profile") != "thorough" else ()
    settings = {"OCTAVO_BACKEND": "triton", "TRITON_INTERPRET": "0", "GLOO_SOCKET_IFNAME": "lo"}
    finished = python("-P", program, architecture, *names, **settings)
    assert finished.returncode == 0, finished.stderr
    kernels = json.loads(finished.stdout)
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_BYTES[architecture]
    instructions = {kernel["call"]: kernel["instruction"] for kernel in kernels if kernel["name"] == "attend_kv_split"}
    assert len(instructions) == (len(names) or 26)
    for call, instruction in instructions.items():
        is_wide = call.startswith("prefill") and not call.endswith(("MLA", "1024")) and architecture == 90
        if call.endswith("f32"):
            assert instruction is None, call
        else:
            assert instruction == ("wgmma" if is_wide else "mma.sync"), call
