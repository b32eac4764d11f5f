"""One split-KV flash attention kernel for decode, prefill and mixed batches, on every layout and format."""
