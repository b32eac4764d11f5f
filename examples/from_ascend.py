"""Capture Ascend's paged attention, update its lengths, and replay it."""

import torch

from octavo.compat import ascend as torch_npu  # was: import torch_npu
from octavo.compat.ascend import npu  # was: torch.npu

query = torch.randn(1, 8, 64).half()
table = torch.tensor([[1, 0]]).int()
key_cache, value_cache = torch.randn(2, 2, 64, 2, 64).half()  # [blocks, block_size, kv_heads, dim]
out = torch.empty_like(query)


def attend(length, out):
    options = {"value_cache": value_cache, "num_heads": 8, "num_kv_heads": 2, "scale_value": 64**-0.5}
    return torch_npu.atb._npu_paged_attention_v2(query, key_cache, table, [length], out=out, **options)


graph = npu.NPUGraph()
event = npu.ExternalEvent()  # holds each replay back until its update is done
update_stream = npu.Stream()
with npu.graph(graph):
    stream = npu.current_stream()
    event.wait(stream)
    event.reset(stream)
    npu.graph_task_group_begin(stream)
    attend(128, out)
    handle = npu.graph_task_group_end(stream)

with npu.stream(update_stream):
    npu.graph_task_update_begin(update_stream, handle)
    attend(70, out)
    npu.graph_task_update_end(update_stream)
    event.record(update_stream)

graph.replay()
assert torch.equal(out, attend(70, torch.empty_like(out)))
print("The replay used the new length")
