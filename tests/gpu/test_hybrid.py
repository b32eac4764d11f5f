"""KTransformers' tasks, in the order of a CUDA stream."""

from pathlib import Path

import pytest
import torch
from support.gpu import HAS_GPU, needs_gpu
from support.plain_torch import assert_near, attend
from support.processes import python

from octavo.compat import ktransformers
from octavo.compat.ktransformers import kvcache

pytestmark = pytest.mark.gpu


def current_stream():
    return torch.cuda.current_stream().cuda_stream if HAS_GPU else 0


class Offloaded:
    """Attention on the CPU, for queries that come from the GPU and a result that goes back there."""

    def __init__(self):
        kinds = kvcache.AnchorType.FIXED, kvcache.ggml_type.FP16, kvcache.RetrievalType.LAYER
        self.cache = kvcache.KVCache(kvcache.KVCacheConfig(1, 2, 2, 16, 64, 1, *kinds, 1, 1, 0, 1, 1, 2))
        self.infer, self.q, self.tokens = (
            ktransformers.CPUInfer(2),
            torch.zeros(1, 2, 16).half(),
            torch.randn(50, 2, 16).half(),
        )
        host = {"device": "cpu", "pin_memory": HAS_GPU}
        self.host_q, self.host_out = torch.zeros(2, 1, 2, 16, dtype=torch.float16, **host)
        table, self.lengths = torch.zeros(2, 1, dtype=torch.int32, **host)
        self.infer.submit(self.cache.update_kvcache_fp16(*[self.tokens.cpu()] * 2, 0, table, 1, 1, self.lengths, 50))
        self.infer.sync()
        self.lengths += 50
        lse = torch.zeros(2, **host)
        self.task = self.cache.attn(self.host_q, self.host_out, lse, 0, 0, 1, 1, 1, table, self.lengths, -1, 0, 0)

    def __call__(self):
        if HAS_GPU:
            torch.cuda._sleep(50_000_000)
        self.host_q.copy_(self.q, non_blocking=True)
        self.infer.submit_with_cuda_stream(current_stream(), self.task)
        self.infer.sync_with_cuda_stream(current_stream())
        return self.host_out.to(self.q.device, non_blocking=True)

    def assert_right(self, out):
        assert_near(out, attend(self.q, self.tokens, self.tokens)[0], 2e-3)


def test_a_task_runs_between_the_streams_copies():
    offloaded = Offloaded()
    for _ in range(3):
        offloaded.q.normal_()
        out = offloaded()
        assert not (HAS_GPU and torch.cuda.current_stream().query())  # the caller has not waited
        offloaded.assert_right(out)


@needs_gpu
def test_a_cuda_graph_runs_the_task_at_each_replay():
    offloaded = Offloaded()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = offloaded()
    for _ in range(3):
        offloaded.q.normal_()
        graph.replay()
        offloaded.assert_right(out)


@needs_gpu
def test_the_example():
    assert "on cuda:0" in python(Path(__file__).parents[2] / "examples/hybrid.py").stdout


def test_a_failed_task_releases_the_stream_and_raises_on_the_caller():
    offloaded = Offloaded()
    offloaded.lengths += 50
    with pytest.raises(ValueError, match=r"lengths\[0\] is 100"):
        offloaded().cpu()
        offloaded.infer.sync()
    with pytest.raises(TypeError, match="task must"):
        offloaded.infer.submit_with_cuda_stream(current_stream(), print)
