"""Choosing a device, refusing mixed ones, and importing torch and Triton only when they are needed."""

import numpy as np
import pytest
import torch
from support.gpu import HAS_GPU, needs_gpu
from support.numbers import normal
from support.processes import output_of, python

import octavo
from octavo.devices import DeviceArray


def elsewhere(*shape, dtype=torch.float32):
    """A tensor on a GPU or, without one, an array that claims to be there, which is enough for a call to refuse."""
    tensor = torch.zeros(shape, dtype=dtype)
    return tensor.cuda() if HAS_GPU else DeviceArray(tensor, "cuda:0")


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x, k: octavo.paged_attention(x, k, elsewhere(*k.shape), None, [1]), "v_pages"),
        (lambda x, k: octavo.paged_attention(x, k, k, None, elsewhere(1, dtype=torch.int32)), "lengths"),
        (lambda x, k: octavo.paged_attention(x, k, k, None, [1], mask=elsewhere(4)), "mask"),
        (lambda x, k: octavo.write_slots(elsewhere(*x.shape), None, k, None, [0]), "k"),
        (lambda x, k: octavo.copy_pages([k, elsewhere(1)], [0], [0]), "pools"),
        (lambda x, k: octavo.merge_states([x, elsewhere(*x.shape)], [x[..., 0]] * 2), "outputs"),
        (lambda x, k: octavo.add(x, x, out=elsewhere(*x.shape)), "out"),
        (lambda x, k: octavo.Linear(x[0])(elsewhere(8)), "x"),
        (lambda x, k: (c := octavo.KVCache(1, 2, 8, 64)).write(0, elsewhere(0, 2, 8), x, c.extend([], [])), "k"),
    ],
)
def test_mixed_devices_are_named(call, name):
    with pytest.raises(ValueError, match=f"^{name} is on cuda:0, but the call's other arguments are on cpu"):
        call(normal(1, 2, 8), normal(1, 4, 2, 8))


@needs_gpu
@pytest.mark.gpu
def test_data_on_the_cpu_is_not_moved_to_the_gpu():
    with pytest.raises(ValueError, match="y is on cpu, but the call's other arguments are on cuda:0"):
        octavo.add(elsewhere(3), torch.zeros(3, device="cpu"))


@pytest.mark.parametrize(("options", "message"), [({"device": "mps"}, "device must be"), ({"dtype": "int2"}, "int4")])
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        octavo.KVCache(1, 1, 8, 64, **options)


@pytest.mark.parametrize(
    ("setup", "device", "environment", "message"),
    [
        ("sys.modules['triton'] = None", "cuda", {}, "a GPU needs triton, which is not installed"),
        ("sys.modules['torch'] = None", "cpu", {"OCTAVO_BACKEND": "triton"}, "needs torch"),
        ("", "cuda:99", {}, "but torch finds"),
        ("", "cpu", {"OCTAVO_BACKEND": "triton"}, "TRITON_INTERPRET=1 go together"),
        ("", "cpu", {"OCTAVO_BACKEND": "cuda"}, "OCTAVO_BACKEND must be"),
    ],
)
def test_what_is_missing_is_named(setup, device, environment, message):
    pytest.importorskip("triton")
    program = f"import sys, octavo\n{setup}\noctavo.KVCache(1, 1, 8, 64, device={device!r})"
    assert message in python("-c", program, TRITON_INTERPRET="0", **environment).stderr.splitlines()[-1]


def test_nothing_for_the_cpu_imports_torch_or_triton():
    program = """
        import sys, numpy as np, octavo, octavo.compat.ktransformers, octavo.compat.flash_attn, octavo.compat.ascend
        octavo.KVCache(1, 1, 8, 64, device="cpu").new_step(1, 1)
        print({"torch", "triton"} & set(sys.modules))
    """
    assert output_of(program) == "set()"


def test_an_array_on_a_gpu_never_shows_numpy_its_memory():
    array = DeviceArray(torch.zeros(3), "cuda:0")
    assert not any(hasattr(array, name) for name in ("__array__", "__array_interface__", "__dlpack__"))
    assert octavo.arrays.overlap(array, array[2:]) and not octavo.arrays.overlap(array, np.zeros(3))
