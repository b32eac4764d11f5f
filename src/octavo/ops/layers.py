"""Layers that own packed weights."""

from typing import Any, Self

from octavo.arrays import Array, as_operand, output
from octavo.cpu.linear.chain import Chain, launches
from octavo.devices import CPU
from octavo.execution.dispatch import submit, submit_to_device
from octavo.ops import results
from octavo.ops.weights import checked, pack, pack_gated
from octavo.tracing import handle_for, methods_untraced, traced_as_op


def layer_input(x: Array, chain: Chain) -> Any:
    first = chain.layers[0]
    rows = as_operand(x, "x", first.device)
    if rows.shape[-1:] != (first.inputs,):
        raise ValueError(f"x has shape {rows.shape}, but its last axis must be the layer's {first.inputs} inputs")
    return rows


def _apply(name: str, x: Array, out: Array | None, chain: Chain, activation: str = "") -> Array:
    rows = layer_input(x, chain)
    result, returned = output(out, x, (*rows.shape[:-1], chain.layers[-1].outputs), rows, (rows,))
    if rows.device == CPU:
        submit(name, launches(rows, result, chain), allocated=out is None)
    else:
        from octavo.gpu.layers import launch

        layers: Any = chain.layers
        gated = layers[0] if activation else None
        submit_to_device(name, launch(rows, result, layers[-1], gated, activation), allocated=out is None)
    return returned


class PackedLayer:
    def _hold(self, chain: Chain) -> None:
        self._chain, self.outputs, self.handle = chain, chain.layers[-1].outputs, handle_for(self)

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # it never changes


@methods_untraced
class Linear(PackedLayer):
    """`x @ weight.T + bias`, for a weight [out, in]. It keeps a packed copy, in `dtype` if that is given.

    With a quantised `dtype`, such as "q4_k", the weight may be bytes [out, row] as GGUF stores them.
    """

    def __init__(self, weight: Array, bias: Array | None = None, *, dtype: Any = None) -> None:
        self.weights = pack(checked("weight", weight, bias, dtype))
        self._hold(Chain([self.weights]))

    @traced_as_op(results.of_layer)
    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        """[..., in] to [..., out], in the dtype of `x`."""
        return _apply("Linear", x, out, self._chain)


@methods_untraced
class MLP(PackedLayer):
    """`down(activation(gate(x)) * up(x))`, for weights like `Linear`'s. `dtype` may name a type for each of the three.

    `activation` is "silu", "gelu", "gelu_tanh" or "relu".
    """

    def __init__(
        self,
        gate: Array,
        up: Array,
        down: Array,
        activation: str = "silu",
        dtype: Any = None,
        *,
        gate_bias: Array | None = None,
        up_bias: Array | None = None,
        down_bias: Array | None = None,
    ) -> None:
        self.weights = pack_gated((gate, up, down), (gate_bias, up_bias, down_bias), activation, dtype, "out, in")
        self.activation = activation
        self._hold(Chain(self.weights, activation))

    @traced_as_op(results.of_layer)
    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        """[..., in] to [..., out], in the dtype of `x`."""
        return _apply("MLP", x, out, self._chain, self.activation)
