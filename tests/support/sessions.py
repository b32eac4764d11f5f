"""One series of calls, for any kind of cache. Results are NumPy arrays, by name."""

import numpy as np

import octavo
from support.gpu import HAS_GPU, on_device, to_numpy
from support.numbers import normal

HEADS, KV_HEADS, DIM, LAYERS = 4, 2, 32, 2


def new_cache(rank, capacity=4096, **options):
    """Sharded, unless `rank` is None."""
    kind = octavo.KVCache if rank is None else octavo.distributed.ShardedKVCache
    return kind(LAYERS, KV_HEADS, DIM, capacity, **options)


def _placed(cache, value):
    return on_device(value) if HAS_GPU and cache.device != "cpu" and isinstance(value, np.ndarray) else value


def append(cache, sequences, counts, **options):
    step = cache.extend(sequences, counts, **options)
    for layer in range(LAYERS):
        k, v = (_placed(cache, normal(sum(counts), KV_HEADS, DIM, seed=2 * layer + side)) for side in range(2))
        cache.write(layer, k, None if cache.values_in_keys else v, step)
    return step


def option_sets(tokens, sequences):
    slopes, sinks = 2.0 ** -np.arange(2, 2 + HEADS, dtype=np.float32), normal(HEADS, scale=3)
    return {
        "plain": {},
        "window, ALiBi, sinks": {"window": 70, "alibi_slopes": slopes, "sinks": sinks},
        "mask, cap": {"mask": normal(tokens, 1, 1024) > -0.5, "softcap": 2.0, "scale": 0.3},
        "ALiBi by sequence": {"alibi_slopes": np.abs(normal(sequences, HEADS)) / 50, "causal": False},
        "both sides, offset": {"causal": False, "window": (9, 80), "query_offset": -20},
        "own key": {"window": 1},
    }


def attend(cache, step, layer=1, **options):
    q, options = normal(step.tokens, HEADS, DIM, seed=9), {name: _placed(cache, x) for name, x in options.items()}
    return [to_numpy(x) for x in octavo.attention(_placed(cache, q), cache, layer, step, return_lse=True, **options)]


def session(rank, options, scale=1, kinds=None):
    """Prompts in chunks, decode, a fork and a cut, with sequences too short to reach every rank."""
    cache, results = new_cache(rank, **options), {}
    a, b, c = (cache.new_sequence() for _ in range(3))

    def run(name, sequences, counts):
        step = append(cache, sequences, counts)
        for kind, shaping in list(option_sets(sum(counts), len(counts)).items())[:kinds]:
            results[name, kind] = attend(cache, step, **shaping)

    run("prompts", [a, b, c], [300 // scale, 5, 0])
    run("chunks", [c, a, b], [64 // scale, 333 // scale, 1])
    d = cache.fork(a)
    cache.truncate(a, max(250 // scale, cache.shortest(a)))
    cache.free(b)
    run("decode", [a, c, d], [1, 1, 1])
    for sequence, name in zip((a, c, d), "acd", strict=True):
        results["read", name] = [to_numpy(x) for x in cache.read(0, sequence)]
    return results
