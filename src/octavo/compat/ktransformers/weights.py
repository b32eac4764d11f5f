"""What KTransformers' layers share: reading weights from a config, and running a layer as a task."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from octavo.arguments import whole_number
from octavo.arrays import Array
from octavo.compat.addresses import array_at
from octavo.compat.ktransformers.tasks import Task
from octavo.formats import FLOATS, GGML_TYPES, WEIGHTS, Format, Quantised
from octavo.tracing import methods_untraced


def format_of(ggml_type: int, name: str, choices: Sequence[Format] = FLOATS) -> Format:
    """The format with this number in ggml's enumeration of types. It must be one of `choices`."""
    if GGML_TYPES.get(ggml_type) not in choices:
        names = ", ".join(f"{each.name.upper()} ({number})" for number, each in GGML_TYPES.items() if each in choices)
        raise ValueError(f"{name} is {ggml_type!r}, but the supported ggml types are {names}")
    return GGML_TYPES[ggml_type]


def weight_of(config: Any, part: str, *shape: int) -> tuple[np.ndarray, str]:
    """A view of one of a config's weights, and the name of its dtype.

    For a `part` of "gate", the config's fields are `gate_proj` and `gate_type`. `shape` counts weights, so the view of
    a quantised matrix has a different last axis, of bytes.
    """
    name = part if part == "proj" else f"{part}_proj"
    type_name = f"{part}_type"
    stored = format_of(getattr(config, type_name), type_name, WEIGHTS)
    *outer, inputs = (whole_number(size, f"a size of {name}", 1) for size in shape)
    if isinstance(stored, Quantised):
        if inputs % stored.block:
            raise ValueError(
                f"{name} has {inputs:,} inputs, which {stored.name}'s blocks of {stored.block} do not divide"
            )
        inputs = inputs // stored.block * stored.ggml_bytes
    return array_at(getattr(config, name), name, stored.dtype, *outer, inputs), stored.name


def gated_weights(config: Any, *experts: int) -> tuple[tuple[np.ndarray, ...], tuple[str, ...]]:
    """The gate, up and down weights, and their dtypes' names. For a MoE, `experts` is the size of a first axis."""
    sizes = config.intermediate_size, config.hidden_size
    shapes = {"gate": sizes, "up": sizes, "down": sizes[::-1]}
    weights, names = zip(*(weight_of(config, part, *experts, *shape) for part, shape in shapes.items()), strict=True)
    return weights, names


@methods_untraced
class Layer:
    """One of Octavo's layers behind KTransformers' interface of tasks."""

    def __init__(self, layer: Callable[..., Any], inputs: int, outputs: int, hidden_type: int) -> None:
        self._layer = layer
        self._inputs = inputs
        self._outputs = outputs
        self._dtype = format_of(hidden_type, "hidden_type").dtype

    def forward(self, qlen: int, input: int | Array, output: int | Array) -> Task:
        tokens = whole_number(qlen, "qlen", 0)
        x = array_at(input, "input", self._dtype, tokens, self._inputs)
        return Task(partial(self._layer, x, out=array_at(output, "output", self._dtype, tokens, self._outputs)))

    def warm_up(self) -> Task:
        """A task that compiles or loads the kernels."""
        return Task(partial(self._layer, np.zeros((1, self._inputs), self._dtype)))
