"""Random weights in ggml's types, and their values according to the gguf package."""

import gguf
import numpy as np

from octavo.bench.cases import random_matrices
from octavo.formats import QUANTISED

TYPES = {element.name: element for element in QUANTISED}


def values_of(blocks, name):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])


def random_blocks(name, *shape, seed=0):
    return random_matrices(np.random.default_rng([seed, *shape]), TYPES[name], *shape)
