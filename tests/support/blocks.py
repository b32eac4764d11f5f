"""Random weights in ggml's types, and their values according to the gguf package."""

import gguf
import numpy as np

from octavo.formats import QUANTISED

TYPES = {element.name: element for element in QUANTISED}
# Where a block keeps its f16 numbers, if not at its start.
_HALVES_AT = {"q2_k": 80, "q3_k": 108, "q6_k": 208}


def values_of(blocks, name):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])


def random_blocks(name, *shape, seed=0):
    """Any bits at all, but for scales that bring the weights to about `shape[-1] ** -0.5`."""
    element, generator, at = TYPES[name], np.random.default_rng([seed, *shape]), _HALVES_AT.get(name, 0)
    blocks = generator.integers(256, size=(*shape[:-1], shape[-1] // element.block, element.ggml_bytes), dtype=np.uint8)
    halves = blocks[..., at : at + 2 + 2 * element.has_minimum].view(np.float16)
    halves[:] = generator.uniform(-1, 1, halves.shape)
    halves[:] = halves * (shape[-1] ** -0.5 / values_of(blocks, name).std())
    return blocks.reshape(*shape[:-1], -1)
