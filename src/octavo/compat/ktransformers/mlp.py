"""KTransformers' `mlp` namespace."""

from dataclasses import dataclass

import octavo
from octavo.arrays import Array
from octavo.compat.ktransformers.weights import Layer, gated_weights
from octavo.tracing import methods_untraced


@dataclass
class MLPConfig:
    hidden_size: int
    intermediate_size: int
    stride: int  # this and `group_max_len` tune KTransformers' own kernels, and are ignored
    group_max_len: int
    gate_proj: int | Array
    up_proj: int | Array
    down_proj: int | Array
    gate_type: int
    up_type: int
    down_type: int
    hidden_type: int


@methods_untraced
class MLP(Layer):
    def __init__(self, config: MLPConfig) -> None:
        (gate, up, down), dtypes = gated_weights(config)
        layer = octavo.MLP(gate, up, down, dtype=dtypes)
        super().__init__(layer, config.hidden_size, config.hidden_size, config.hidden_type)
