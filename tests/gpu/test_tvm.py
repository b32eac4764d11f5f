"""TVM's vLLM operators, on torch's tensors and through TVM's function registry."""

import pytest
import torch
from support.gpu import DEVICE
from support.plain_torch import assert_near, attend

from octavo.compat import tvm as adapter

pytestmark = pytest.mark.gpu


def registered(name):
    ffi = pytest.importorskip("tvm_ffi")
    adapter.register(DEVICE)
    function = ffi.get_global_func(f"tvm.contrib.vllm.{name}")
    return lambda *arguments: function(*(ffi.from_dlpack(x) if torch.is_tensor(x) else x for x in arguments))


@pytest.mark.parametrize("find", [vars(adapter).get, registered], ids=["plain", "registered"])
def test_allocating_writing_copying_reading_and_attending(find):
    options = {} if find is registered else {"device": DEVICE}
    caches = find("allocate_kv_cache")(64, 1, 2, 16, 3, **options)
    (k, v), (q, out) = torch.randn(2, 20, 2, 64).half(), torch.randn(2, 1, 4, 64).half()
    find("reshape_and_cache")(k, v, *caches, torch.arange(20))
    find("copy_blocks")(caches, torch.tensor([1, 2]))
    read = torch.from_dlpack(find("reconstruct_from_cache")(*caches, torch.arange(32, 36))[1])
    assert torch.equal(read, v[16:]) and read.device == v.device
    where = torch.tensor([[0, 2]]).int(), torch.tensor([20]).int(), 16, torch.tensor([20], device="cpu")
    find("single_query_cached_kv_attention_v1")(q, *caches, *where, out)
    assert_near(out, attend(q, k, v)[0], 0.001)
