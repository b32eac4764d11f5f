"""Linear layers and gated MLPs, which own a packed copy of their weights."""

from typing import Any, Self

from octavo.arrays import Array, as_operand, output
from octavo.backends import backend_for
from octavo.cpu.linear.chain import Chain
from octavo.ops import results
from octavo.ops.weights import checked, pack, pack_gated
from octavo.tracing import handle_for, methods_untraced, traced_as_op


def layer_input(x: Array, chain: Chain) -> Any:
    """`x` as an operand, once it is known to be on the layer's device and to have the layer's width."""
    rows = as_operand(x, "x", chain.device)
    if rows.shape[-1:] != (chain.inputs,):
        raise ValueError(f"x has shape {rows.shape}, but its last axis must be the layer's {chain.inputs} inputs")
    return rows


def _apply(name: str, x: Array, out: Array | None, chain: Chain) -> Array:
    rows = layer_input(x, chain)
    result, returned = output(out, x, (*rows.shape[:-1], chain.output.outputs), rows, (rows,))
    backend_for(chain.device).apply_layer(name, rows, result, chain, out is None)
    return returned


class PackedLayer:
    """What `Linear`, `MLP` and `MoE` share: their packed weights, and a handle by which torch.compile finds them."""

    def _hold(self, chain: Chain) -> None:
        self._chain = chain
        self.outputs = chain.output.outputs
        self.handle = handle_for(self)

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # a layer never changes


@methods_untraced
class Linear(PackedLayer):
    """A linear layer, `x @ weight.T + bias`, for a weight [out, in] and an optional bias [out].

    The layer keeps its own packed copy of the weight, in `dtype` if that is given. With a quantised `dtype`, such as
    "q4_k", the weight may be uint8 [out, bytes of a row], as a GGUF file stores it.
    """

    def __init__(self, weight: Array, bias: Array | None = None, *, dtype: Any = None) -> None:
        self.weights = pack(checked("weight", weight, bias, dtype))
        self._hold(Chain(self.weights))

    @traced_as_op(results.of_layer)
    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        """Apply the layer to `x` [..., in]. The result is [..., out], in the dtype of `x`."""
        return _apply("Linear", x, out, self._chain)


@methods_untraced
class MLP(PackedLayer):
    """A gated MLP, `down(activation(gate(x)) * up(x))`.

    `gate` and `up` are [intermediate, in] and `down` is [out, intermediate], each in any form that `Linear` takes.
    `activation` is "silu", "gelu", "gelu_tanh" or "relu". `dtype` is one type for all three weights or, on the CPU,
    a tuple with a type for each.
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
        chain = pack_gated(
            gate, up, down, activation, dtype, "out, in", gate_bias=gate_bias, up_bias=up_bias, down_bias=down_bias
        )
        self.weights = chain.weights
        self.activation = activation
        self._hold(chain)

    @traced_as_op(results.of_layer)
    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        """Apply the MLP to `x` [..., in]. The result is [..., out], in the dtype of `x`."""
        return _apply("MLP", x, out, self._chain)
