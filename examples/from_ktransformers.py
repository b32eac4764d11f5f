"""Fill a KTransformers cache and attend to it, passing tensors by address."""

import torch

from octavo.compat import ktransformers as cpuinfer_ext  # was: import cpuinfer_ext

LAYERS, KV_HEADS, HEADS, DIM, BLOCK_LEN, BLOCKS, TOKENS = 1, 2, 8, 64, 128, 8, 1000
kvcache = cpuinfer_ext.kvcache
queue = cpuinfer_ext.CPUInfer(48)
config = kvcache.KVCacheConfig(
    LAYERS,  # layer_num
    KV_HEADS,  # kv_head_num
    HEADS,  # q_head_num
    DIM,  # head_dim
    BLOCK_LEN,  # block_len
    1,  # anchor_num
    kvcache.AnchorType.FIXED,  # anchor_type
    kvcache.ggml_type.FP16,  # kv_type
    kvcache.RetrievalType.LAYER,  # retrieval_type
    1,  # layer_step
    1,  # token_step
    0,  # layer_offset
    BLOCKS,  # max_block_num
    1,  # max_batch_size
    48,  # max_thread_num
)
cache = kvcache.KVCache(config)

q = torch.randn(HEADS, DIM).half()
k, v = torch.randn(2, TOKENS, KV_HEADS, DIM).half()
out = torch.empty_like(q)
lse = torch.empty(HEADS)
table = torch.arange(BLOCKS).int()
before = torch.tensor([0]).int()  # the sequence's length before the update
after = torch.tensor([TOKENS]).int()

queue.submit(
    cache.update_kvcache_fp16(k.data_ptr(), v.data_ptr(), 0, table.data_ptr(), 1, BLOCKS, before.data_ptr(), TOKENS)
)
addresses = q.data_ptr(), out.data_ptr(), lse.data_ptr()
# One query of one sequence, in layer 0. The three -1s ask for every block, which is dense attention.
queue.submit(cache.attn(*addresses, 0, 0, 1, 1, BLOCKS, table.data_ptr(), after.data_ptr(), -1, -1, -1))
queue.sync()

by_head = q.view(KV_HEADS, -1, DIM), k.transpose(0, 1), v.transpose(0, 1)
error = (out - torch.nn.functional.scaled_dot_product_attention(*by_head).view_as(q)).abs().max()
assert error < 1e-3
print(f"The largest difference from torch is {error:.1e}")
