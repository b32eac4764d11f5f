"""The paged KV cache.

`kv_cache.py` is the public class. `manager.py` keeps its sequences, `layer_groups.py` their page tables and
`allocator.py` the reference counts. A `Step` describes one forward pass's new tokens to the kernels.
"""
