"""The mixture-of-experts layer, and top-k routing."""

from typing import Any

import numpy as np

from octavo.arguments import whole_number
from octavo.arrays import INDEX_DTYPES, REAL_DTYPES, Array, as_numpy, as_operand, check_shape, like, output
from octavo.cpu.linear import experts
from octavo.cpu.rowwise.bounds import bounds_checks
from octavo.devices import CPU
from octavo.execution.dispatch import indices, submit
from octavo.ops import results
from octavo.ops.layers import PackedLayer, layer_input
from octavo.ops.weights import pack_gated
from octavo.tracing import methods_untraced, traced_as_op


@methods_untraced
class MoE(PackedLayer):
    """A mixture of experts, each of which is a gated MLP without biases. It runs only on the CPU.

    Each weight is the experts' matrices stacked, [experts, out, in]. `activation` and `dtype` are as for `MLP`.
    """

    def __init__(self, gate: Array, up: Array, down: Array, activation: str = "silu", dtype: Any = None) -> None:
        device = as_operand(gate, "gate", dtypes=[*REAL_DTYPES, np.dtype(np.uint8)]).device
        if device != CPU:
            raise ValueError(f"gate is on {device}, but MoE runs only on the CPU")
        chain = pack_gated(gate, up, down, activation, dtype, "experts, out, in")
        self.weights = chain.weights
        self.experts = whole_number(len(gate), "the number of experts", 1, experts.MAX_EXPERTS)
        whole_number(chain.output.outputs, "the outputs of down", 1, experts.MAX_OUTPUTS)
        self._hold(chain)

    @traced_as_op(results.of_layer)
    def __call__(
        self, x: Array, expert_ids: Array, weights: Array, *, add: Array | None = None, out: Array | None = None
    ) -> Array:
        """For each token of `x` [..., in], add up its experts' results times their weights, giving [..., out].

        `expert_ids` and `weights` are both [..., choices], as `route` returns them. A negative id is skipped.
        If `add` [..., out] is given, such as a shared expert's result, it is added to the sum.
        """
        rows = layer_input(x, self._chain)
        ids = indices(expert_ids, "expert_ids")
        shares = as_numpy(weights, "weights", REAL_DTYPES)
        shape = (*rows.shape[:-1], self.outputs)
        top_k = whole_number(ids.shape[-1] if ids.ndim else 0, "the last axis of expert_ids", 1, experts.MAX_EXPERTS)
        check_shape(ids, "expert_ids", (*rows.shape[:-1], top_k), "[tokens, choices]")
        check_shape(shares, "weights", ids.shape, "that of expert_ids")
        addend = None if add is None else as_numpy(add, "add")
        if addend is not None:
            check_shape(addend, "add", shape)
        result, returned = output(out, x, shape, rows, [rows] if addend is None else [rows, addend], (ids, shares))

        def complaint(at: int, expert: int) -> str:
            return f"expert_ids: token {at // top_k} chooses {expert:,}, but there are {self.experts:,} experts"

        checks = bounds_checks(ids, None, self.experts, complaint)
        submit("MoE", checks + experts.launches(rows, ids, shares, addend, result, self._chain), allocated=out is None)
        return returned


@traced_as_op(results.of_route)
def route(
    logits: Array, choices: int, *, normalise: bool = True, out: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Top-k routing: pick the `choices` highest of each token's logits [..., experts].

    Returns the experts' int64 ids, best first, and their float32 weights, both [..., choices]. The weights are a
    softmax over the chosen experts or, with `normalise=False`, over all of them. `out` is a pair of arrays to fill.
    """
    rows = as_numpy(logits, "logits")
    count = whole_number(rows.shape[-1] if rows.ndim else 0, "the last axis of logits", 1, experts.MAX_EXPERTS)
    shape = (*rows.shape[:-1], whole_number(choices, "choices", 1, count))
    if out is None:
        ids = np.empty(shape, np.int64)
        weights = np.empty(shape, np.float32)
    elif isinstance(out, tuple | list) and len(out) == 2:
        ids = as_numpy(out[0], "out", INDEX_DTYPES)
        weights = as_numpy(out[1], "out")
        # These calls only check that each array has the right shape, is writable and overlaps no other.
        output(ids, None, shape, ids, (), [rows])
        output(weights, None, shape, weights, (), [rows, ids])
    else:
        raise TypeError("out must be a pair, for the ids and the weights")
    submit("route", [experts.choosing_launch(rows, bool(normalise), ids, weights)], allocated=out is None)
    return (like(logits, ids), like(logits, weights)) if out is None else (out[0], out[1])
