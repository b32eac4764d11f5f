"""Capture one decode step, and replay it while sequences grow, join and leave."""

import numpy as np

import octavo

LAYERS, HEADS, DIM, MOST_SEQUENCES = 4, 4, 64, 8
random = np.random.default_rng(0)

cache = octavo.KVCache(LAYERS, HEADS, DIM, capacity=4096)
step = cache.new_step(max_tokens=MOST_SEQUENCES, max_sequences=MOST_SEQUENCES)
q, k, v, out = np.zeros((4, MOST_SEQUENCES, HEADS, DIM), np.float32)

with octavo.Graph() as graph:
    for layer in range(LAYERS):
        cache.write(layer, k, v, step)
        octavo.attention(q, cache, layer, step, out=out)

sequences = [cache.new_sequence(), cache.new_sequence()]
for token in range(100):
    if token == 30:
        sequences.append(cache.fork(sequences[0]))
    if token == 60:
        cache.free(sequences.pop(1))
    cache.extend(sequences, [1] * len(sequences), out=step)
    for array in q, k, v:
        random.standard_normal(out=array, dtype=np.float32)  # in place, since the graph reads these arrays
    graph.replay()

assert np.array_equal(out, octavo.attention(q, cache, LAYERS - 1, step))
print("Lengths:", [cache.length(sequence) for sequence in sequences])
