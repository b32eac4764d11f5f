"""Keep the recent tokens on the GPU and the long past on the CPU. Without a GPU, both parts are on the CPU."""

import torch

import octavo

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS, KV_HEADS, DIM, MOST_RECENT = 8, 2, 64, 128

recent = octavo.KVCache(1, KV_HEADS, DIM, capacity=MOST_RECENT, device=DEVICE)
past = octavo.KVCache(1, KV_HEADS, DIM, capacity=1 << 20)
recent_sequence = recent.new_sequence()
past_sequence = past.new_sequence()
on_cpu = octavo.Stream()


def move_to_the_past(k, v):
    """Append tokens to the CPU's cache, and return a step with which one query can attend to all of that cache.

    A step needs a query for each of its tokens, so the last token gets a step of its own.
    """
    for part in slice(-1), slice(-1, None):
        step = past.extend([past_sequence], [len(k[part])])
        past.write(0, k[part], v[part], step)
    return step


def decode(q, k, v, past_step):
    with on_cpu:  # the CPU starts on the past while this thread drives the GPU
        past_out, past_lse = octavo.attention(q.cpu(), past, 0, past_step, return_lse=True)
    step = recent.extend([recent_sequence], [1])
    recent.write(0, k, v, step)
    recent_out, recent_lse = octavo.attention(q, recent, 0, step, return_lse=True)
    on_cpu.synchronize()
    out, _ = octavo.merge_states([recent_out, past_out.to(DEVICE)], [recent_lse, past_lse.to(DEVICE)])
    return out


prompt = 4000
total = prompt + MOST_RECENT + 8
queries = torch.randn(total, HEADS, DIM).half()
keys, values = torch.randn(2, total, KV_HEADS, DIM).half()
past_step = move_to_the_past(keys[:prompt], values[:prompt])
for token in range(prompt, total):
    if recent.length(recent_sequence) == MOST_RECENT:
        k, v = (torch.as_tensor(part).cpu() for part in recent.read(0, recent_sequence))
        past_step = move_to_the_past(k, v)
        recent.truncate(recent_sequence, 0)
    q, k, v = (x[token : token + 1].to(DEVICE) for x in (queries, keys, values))
    out = decode(q, k, v, past_step)

whole = (x.float().transpose(0, 1) for x in (queries[-1:], keys, values))
expected = torch.nn.functional.scaled_dot_product_attention(*whole, enable_gqa=True).transpose(0, 1)
torch.testing.assert_close(out.cpu().float(), expected, atol=1e-3, rtol=0)
near, far = recent.length(recent_sequence), past.length(past_sequence)
print(f"{near} tokens on {recent.device} and {far:,} on the CPU give the right result")
