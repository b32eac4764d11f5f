"""Mixtures of experts, and choosing among them."""

from typing import Any

import numpy as np

from octavo.arguments import whole_number
from octavo.arrays import INDEX_DTYPES, REAL_DTYPES, Array, as_numpy, as_operand, check_shape, like, output
from octavo.cpu.linear import experts
from octavo.cpu.linear.chain import Chain
from octavo.cpu.rowwise.bounds import bounds_checks
from octavo.devices import CPU
from octavo.execution.dispatch import indices, submit
from octavo.ops import results
from octavo.ops.layers import PackedLayer, layer_input
from octavo.ops.weights import pack_gated
from octavo.tracing import methods_untraced, traced_as_op


@methods_untraced
class MoE(PackedLayer):
    """Gated MLPs whose weights are stacked, [experts, out, in]. The arguments are otherwise those of `MLP`."""

    def __init__(self, gate: Array, up: Array, down: Array, activation: str = "silu", dtype: Any = None) -> None:
        if (device := as_operand(gate, "gate", dtypes=[*REAL_DTYPES, np.dtype(np.uint8)]).device) != CPU:
            raise ValueError(f"gate is on {device}, but MoE runs only on the CPU")
        self.weights = layers = pack_gated((gate, up, down), (None,) * 3, activation, dtype, "experts, out, in")
        self.experts = whole_number(len(gate), "the number of experts", 1, experts.MAX_EXPERTS)
        whole_number(layers[-1].outputs, "the outputs of down", 1, experts.MAX_OUTPUTS)
        self._hold(Chain(layers, activation))

    @traced_as_op(results.of_layer)
    def __call__(
        self, x: Array, expert_ids: Array, weights: Array, *, add: Array | None = None, out: Array | None = None
    ) -> Array:
        """For each token of `x` [..., in], the sum of its experts' results times their weights, both [..., choices].

        A negative id is skipped. `add` [..., out] joins the sum.
        """
        rows, ids = layer_input(x, self._chain), indices(expert_ids, "expert_ids")
        shape, shares = (*rows.shape[:-1], self.outputs), as_numpy(weights, "weights", REAL_DTYPES)
        choices = whole_number(ids.shape[-1] if ids.ndim else 0, "the last axis of expert_ids", 1, experts.MAX_EXPERTS)
        check_shape(ids, "expert_ids", (*rows.shape[:-1], choices), "[tokens, choices]")
        check_shape(shares, "weights", ids.shape, "that of expert_ids")
        addend = None if add is None else as_numpy(add, "add")
        if addend is not None:
            check_shape(addend, "add", shape)
        result, returned = output(out, x, shape, rows, [rows] if addend is None else [rows, addend], (ids, shares))

        def complaint(at: int, expert: int) -> str:
            return f"expert_ids: token {at // choices} chooses {expert:,}, but there are {self.experts:,} experts"

        checks = bounds_checks(ids, None, self.experts, complaint)
        submit("MoE", checks + experts.launches(rows, ids, shares, addend, result, self._chain), allocated=out is None)
        return returned


@traced_as_op(results.of_route)
def route(
    logits: Array, choices: int, *, normalise: bool = True, out: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """The likeliest experts by a router's logits [..., experts], and their float32 weights, each [..., choices].

    The weights are a softmax over the chosen experts or, without `normalise`, over all of them.
    """
    rows = as_numpy(logits, "logits")
    count = whole_number(rows.shape[-1] if rows.ndim else 0, "the last axis of logits", 1, experts.MAX_EXPERTS)
    shape = (*rows.shape[:-1], whole_number(choices, "choices", 1, count))
    if out is None:
        ids, weights = np.empty(shape, np.int64), np.empty(shape, np.float32)
    elif isinstance(out, tuple | list) and len(out) == 2:
        ids, weights = as_numpy(out[0], "out", INDEX_DTYPES), as_numpy(out[1], "out")
        output(ids, None, shape, ids, (), [rows])
        output(weights, None, shape, weights, (), [rows, ids])
    else:
        raise TypeError("out must be a pair, for the ids and the weights")
    submit("route", [experts.choosing_launch(rows, bool(normalise), ids, weights)], allocated=out is None)
    return (like(logits, ids), like(logits, weights)) if out is None else (out[0], out[1])
