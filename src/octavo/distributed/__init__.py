"""A KV cache whose pages are spread over the ranks of a torch.distributed group."""

from octavo.distributed.sharded_cache import ShardedKVCache

__all__ = ["ShardedKVCache"]
