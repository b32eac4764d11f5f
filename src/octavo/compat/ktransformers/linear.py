"""KTransformers' `linear` namespace."""

from dataclasses import dataclass

import octavo
from octavo.arrays import Array
from octavo.compat.ktransformers.weights import Layer, weight_of
from octavo.tracing import methods_untraced


@dataclass
class LinearConfig:
    input_size: int
    output_size: int
    stride: int  # this and `group_max_len` tune KTransformers' own kernels, and are ignored
    group_max_len: int
    proj: int | Array
    proj_type: int
    hidden_type: int


@methods_untraced
class Linear(Layer):
    def __init__(self, config: LinearConfig) -> None:
        weight, dtype = weight_of(config, "proj", config.output_size, config.input_size)
        super().__init__(octavo.Linear(weight, dtype=dtype), config.input_size, config.output_size, config.hidden_type)
