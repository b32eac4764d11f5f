"""Keep the recent tokens on the GPU and the long past on the CPU. Without a GPU, both parts are on the CPU."""

import torch

import octavo

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS, KV_HEADS, DIM, MOST_RECENT = 8, 2, 64, 128

recent = octavo.KVCache(1, KV_HEADS, DIM, capacity=MOST_RECENT, device=DEVICE)
past = octavo.KVCache(1, KV_HEADS, DIM, capacity=1 << 20)
near, far, on_cpu = recent.new_sequence(), past.new_sequence(), octavo.Stream()


def move_to_the_past(k, v):
    """Returns a step of one token, the last, so that a single query can attend to the whole past with it."""
    for part in slice(-1), slice(-1, None):
        step = past.extend([far], [len(k[part])])
        past.write(0, k[part], v[part], step)
    return step


def decode(q, k, v, past_step):
    with on_cpu:  # the CPU starts on the past while this thread drives the GPU
        far_state = octavo.attention(q.cpu(), past, 0, past_step, return_lse=True)
    step = recent.extend([near], [1])
    recent.write(0, k, v, step)
    near_state = octavo.attention(q, recent, 0, step, return_lse=True)
    on_cpu.synchronize()
    outputs, lses = ([own, other.to(DEVICE)] for own, other in zip(near_state, far_state, strict=True))
    return octavo.merge_states(outputs, lses)[0]


prompt, total = 4000, 4000 + MOST_RECENT + 8
queries, (keys, values) = torch.randn(total, HEADS, DIM).half(), torch.randn(2, total, KV_HEADS, DIM).half()
past_step = move_to_the_past(keys[:prompt], values[:prompt])
for token in range(prompt, total):
    if recent.length(near) == MOST_RECENT:
        past_step = move_to_the_past(*(torch.as_tensor(part).cpu() for part in recent.read(0, near)))
        recent.truncate(near, 0)
    out = decode(*(x[token : token + 1].to(DEVICE) for x in (queries, keys, values)), past_step)

whole = (x.float().transpose(0, 1) for x in (queries[-1:], keys, values))
expected = torch.nn.functional.scaled_dot_product_attention(*whole, enable_gqa=True).transpose(0, 1)
torch.testing.assert_close(out.cpu().float(), expected, atol=1e-3, rtol=0)
print(f"{recent.length(near)} tokens on {recent.device} and {past.length(far):,} on the CPU give the right result")
