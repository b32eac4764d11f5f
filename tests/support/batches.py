"""Caches that have been filled, with a step that is ready for attention."""

import numpy as np

import octavo
from octavo import reference
from support.numbers import guarded, normal


def scrambled_cache(layers, kv_heads, dim, capacity, dtype, fill=0xFF, **options):
    """A cache whose pages are handed out in no order, and hold NaNs until they are written."""
    cache = octavo.KVCache(layers, kv_heads, dim, capacity, dtype, **options)
    for page in range(cache.free_pages):
        for part in cache.store.page(page):
            part[...] = fill
    holders = [cache.new_sequence() for _ in range(cache.free_pages)]
    cache.extend(holders, [1] * len(holders))
    for holder in holders:
        cache.free(holder)
    for group in cache._manager.groups:
        np.random.default_rng(0).shuffle(group.allocator._released)
    return cache


class Batch:
    """Sequences with these keys and values, of which the last `counts` tokens are the step's."""

    def __init__(self, keys, values, counts, dtype="f32", **options):
        self.keys, self.values, self.counts = keys, values, counts
        (_, kv_heads, dim), capacity = keys[0].shape, sum(len(k) + 192 for k in keys)
        self.cache = scrambled_cache(2, kv_heads, dim, capacity, dtype, value_dim=values[0].shape[2], **options)
        self.sequences = [self.cache.new_sequence() for _ in keys]
        earlier = [len(k) - count for k, count in zip(keys, counts, strict=True)]
        self._append(earlier, [slice(n) for n in earlier])
        self.step = self._append(counts, [slice(n, None) for n in earlier])

    def _append(self, counts, parts):
        """Write this part of each sequence's keys and values to layer 1, and return the step."""
        step = self.cache.extend(self.sequences, counts)
        k = np.concatenate([keys[part] for keys, part in zip(self.keys, parts, strict=True)])
        v = np.concatenate([values[part] for values, part in zip(self.values, parts, strict=True)])
        self.cache.write(1, guarded(k), guarded(v), step)
        return step

    @classmethod
    def random(cls, lengths, counts, dtype="f32", kv_heads=2, dim=32, value_dim=None, **options):
        key_dtype, value_dtype = dtype if isinstance(dtype, tuple) else (dtype, dtype)
        keys = [normal(n, kv_heads, dim, dtype=key_dtype, seed=2 * s) for s, n in enumerate(lengths)]
        values = [
            normal(n, kv_heads, value_dim or dim, dtype=value_dtype, seed=2 * s + 1) for s, n in enumerate(lengths)
        ]
        return cls(keys, values, counts, dtype, **options)

    def queries(self, heads, dtype="f32", scale=1):
        return normal(self.step.tokens, heads, self.cache.head_dim, dtype=dtype, seed=99, scale=scale)

    def attend(self, q, **options):
        return octavo.attention(q, self.cache, 1, self.step, return_lse=True, **options)

    def expected(self, q, **options):
        """The reference's output and LSE, computed one sequence at a time."""
        results = []
        starts = np.cumsum([0, *self.counts])
        for number, (k, v) in enumerate(zip(self.keys, self.values, strict=True)):
            rows, own = slice(starts[number], starts[number + 1]), dict(options)
            if (mask := options.get("mask")) is not None:
                own["mask"] = np.broadcast_to(mask, (*q.shape[:2], mask.shape[-1]))[rows]
            if np.ndim(options.get("alibi_slopes")) == 2:
                own["alibi_slopes"] = options["alibi_slopes"][number]
            results.append(reference.attention(q[rows], k, v, **own))
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]
