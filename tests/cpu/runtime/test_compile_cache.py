"""Kernels' object code is cached on disk, and is never stale or damaged when it is loaded."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.processes import output_of

import octavo

# The status that this kernel returns is a literal in its source, so a test can edit that and notice stale code.
PROGRAM = """
    import ctypes, sys
    import numpy as np
    from octavo.cpu.rowwise.bounds import Bounds, check_indices, rows_of
    indices = np.full((1, 1), 5)
    job = Bounds.pack(indices=rows_of(indices), count=1, least=0, stop=5)
    status = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(check_indices.address())(job, 0, 0)
    print(status, "compiled" if "numba" in sys.modules else "loaded")
"""


@pytest.fixture
def start(tmp_path):
    return lambda **settings: output_of(PROGRAM, **{"OCTAVO_CACHE_DIR": str(tmp_path / "kernels"), **settings})


def test_a_later_process_compiles_nothing(start):
    assert [start(), start()] == ["1 compiled", "1 loaded"]


def test_edited_source_is_compiled_afresh(start, tmp_path):
    copy = shutil.copytree(Path(octavo.__file__).parent, tmp_path / "source/octavo")
    assert start(PYTHONPATH=str(copy.parent)) == "1 compiled"
    kernels, helper = copy / "cpu/rowwise/bounds.py", copy / "cpu/simd/view.py"
    kernels.write_text(kernels.read_text().replace("return row + 1", "return row + 70"))
    assert start(PYTHONPATH=str(copy.parent)) == "70 compiled"
    helper.write_text(helper.read_text() + "\n")
    assert start(PYTHONPATH=str(copy.parent)) == "70 compiled"


def test_each_target_has_its_own_entries(start):
    if start(OCTAVO_TARGET="generic") and len(octavo.cpu.simd.host.runnable_targets()) > 1:
        assert start(OCTAVO_TARGET="") == "1 compiled"
    assert start(OCTAVO_TARGET="generic") == "1 loaded"


def test_a_damaged_entry_is_replaced(start, tmp_path):
    start()
    [entry] = (tmp_path / "kernels").iterdir()
    whole = entry.read_bytes()
    for damaged in whole[: len(whole) // 2], whole[:-1] + bytes([whole[-1] ^ 1]):
        entry.write_bytes(damaged)
        assert start() == "1 compiled"
    assert start() == "1 loaded"


def test_processes_may_race_to_fill_it(start, tmp_path):
    with ThreadPoolExecutor(4) as starters:
        assert {output[0] for output in starters.map(lambda _: start(), range(4))} == {"1"}
    assert len(list((tmp_path / "kernels").iterdir())) == 1
    assert start() == "1 loaded"


def test_it_runs_where_nothing_can_be_written(start, tmp_path):
    (tmp_path / "kernels").touch()
    assert start() == "1 compiled"


def test_importing_is_light():
    heavy = "{'numba', 'llvmlite.binding', 'torch', 'triton', 'transformers', 'huggingface_hub'}"
    assert output_of(f"import sys, octavo; print({heavy} & set(sys.modules))") == "set()"


def test_a_kernel_loads_when_free_address_space_is_in_pieces_far_apart():
    program = """
        import mmap, numpy as np, octavo
        from octavo.cpu.simd import llvm

        def load_beside_a_distant_gap(code, load=llvm.load):
            plugs = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(20000)]
            with mmap.mmap(-1, mmap.PAGESIZE):
                wall = octavo.KVCache(1, 8, 128, 1 << 24)
            return load(code)

        llvm.load, pages = load_beside_a_distant_gap, np.ones((1, 4, 2, 8), np.float32)
        print(octavo.paged_attention(pages[0, :1], pages, pages, None, [3]).sum())
    """
    assert output_of(program) == "16.0"
