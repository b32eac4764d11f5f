"""Sending the tests' calls through Triton: to a GPU if there is one, or else to the interpreter."""

import ctypes
import os
from functools import partialmethod, wraps

import numpy as np
import pytest
import torch
from numpy.lib.array_utils import byte_bounds
from torch.utils._pytree import tree_leaves, tree_map

import octavo
from octavo import devices
from octavo.arrays import INDEX_DTYPES, as_numpy, like

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")

_OPS = "attention paged_attention merge_states write_slots read_slots append_tokens copy_pages rms_norm add rope"
_ALIGNMENT = 256


def on_device(array):
    return like(torch.empty(0), np.array(array)).to(DEVICE)


def unseen(values, dtype=torch.int32):
    """Indices that the host cannot check. The interpreter has to be told to treat them so."""
    tensor = torch.as_tensor(values, dtype=dtype, device=DEVICE)
    return tensor if HAS_GPU else devices.DeviceArray(tensor, devices.INTERPRETER)


def to_numpy(tensor):
    if not isinstance(tensor, torch.Tensor):
        return tensor
    return as_numpy(tensor.cpu(), "tensor", [devices.DeviceArray(tensor, "").dtype])


def _regions(arrays):
    """The runs of bytes that the arrays lie in. Those that overlap must still do so on the GPU."""
    regions = []
    for start, stop in sorted(map(byte_bounds, arrays)):
        if regions and start < regions[-1][1]:
            regions[-1][1] = max(regions[-1][1], stop)
        else:
            regions.append([start, stop])
    return [np.ctypeslib.as_array((ctypes.c_uint8 * (stop - start)).from_address(start)) for start, stop in regions]


def _mirrored(function):
    """Call it on GPU copies of its NumPy arguments, with their strides and alignment, and copy everything back."""

    @wraps(function)
    def call(*arguments, **keywords):
        leaves = tree_leaves((arguments, keywords))
        arrays = {id(x): x for x in leaves if isinstance(x, np.ndarray) and x.dtype not in INDEX_DTYPES}
        copies, tensors = [], {}
        for region in _regions([array for array in arrays.values() if array.size]):
            copy = torch.empty(len(region) + _ALIGNMENT, dtype=torch.uint8, device=DEVICE)
            copies.append(
                (region, copy[region.ctypes.data % _ALIGNMENT :][: len(region)].copy_(torch.from_numpy(region)))
            )
        for key, array in arrays.items():
            tensors[key] = on_device(array[..., :0] if array.size and array.ndim else array)
            for region, copy in copies:
                if array.size and 0 <= (offset := array.ctypes.data - region.ctypes.data) < len(region):
                    strides = [stride // array.itemsize for stride in array.strides]
                    first = copy[offset : offset + array.itemsize].view(tensors[key].dtype)
                    tensors[key] = first.as_strided(array.shape, strides)
        moved, moved_keywords = tree_map(lambda x: tensors.get(id(x), x), (arguments, keywords))
        try:
            result = function(*moved, **moved_keywords)
        finally:
            for region, copy in copies:
                region[:] = copy.cpu().numpy()
        originals = {id(tensors[key]): array for key, array in arrays.items()}
        if any("float" in str(getattr(x, "dtype", "")) for x in leaves if not isinstance(x, np.ndarray)):
            return result
        return tree_map(lambda x: originals[id(x)] if id(x) in originals else to_numpy(x), result)

    return call


def _hasten_interpreter(monkeypatch):
    """It patches Triton's language again at every call inside a kernel, which takes nine tenths of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", lambda *arguments: patched.clear() or launch(*arguments))


def use_triton(monkeypatch):
    """New tensors and caches are on `DEVICE`, and calls on NumPy arrays are computed there."""
    pytest.importorskip("triton")
    if not HAS_GPU:
        _hasten_interpreter(monkeypatch)
        monkeypatch.setenv("OCTAVO_BACKEND", "triton")
        devices.host_device.cache_clear()
        yield
        devices.host_device.cache_clear()
        return
    for name in _OPS.split():
        monkeypatch.setattr(octavo, name, _mirrored(getattr(octavo, name)))
    methods = {
        octavo.KVCache: ("write", "read"),
        **dict.fromkeys([octavo.Linear, octavo.MLP], ("__init__", "__call__")),
    }
    for owner, names in methods.items():
        for name in names:
            monkeypatch.setattr(owner, name, _mirrored(getattr(owner, name)))
    monkeypatch.setattr(octavo.KVCache, "__init__", partialmethod(octavo.KVCache.__init__, device=DEVICE))
    with torch.device(DEVICE):
        yield
