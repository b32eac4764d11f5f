"""The GEMM's epilogue: what happens to a panel's fp32 sums while they are still in the L1 cache.

Every epilogue adds the bias. Its kind then says where the sums go:

| Kind | Result |
| --- | --- |
| STORE | The sums are written to the rows of an array, in that array's format. |
| GATE_PAIRED | A panel is 32 gates and then their 32 ups. `activation(gate) * up` is packed for the next GEMM. |
| GATE_SEPARATE | The same, but a panel is 64 gates, and an earlier GEMM has stored the ups. |

The kind is a run-time value, so that epilogues do not multiply the GEMM's compiled variants. To fuse something else,
add a kind, a record of its operands in `Epilogue`, a branch in `apply_epilogue` and a function that packs it.
"""

from collections.abc import Callable
from typing import Any

from octavo.cpu.gemm.stripes import PANEL_COLUMNS, STRIPE
from octavo.cpu.linear.activations import Activations, RowSlice, store_stripe
from octavo.cpu.linear.panels import Panels
from octavo.cpu.rowwise.rows import write_row
from octavo.cpu.simd import GRANULE, Floats, Record, Tile, View, math, native, switch, unrolled

ACTIVATION_FUNCTIONS = {"silu": math.silu, "gelu": math.gelu, "gelu_tanh": math.gelu_tanh, "relu": math.relu}

STORE, GATE_PAIRED, GATE_SEPARATE = range(3)


class StoreRows(Record):
    destination: RowSlice
    columns: int  # of the destination; the last panel may have more


class Gate(Record):
    function: int  # an index into ACTIVATION_FUNCTIONS
    hidden: Activations  # where the gated values go
    ups: Floats  # [row, ups_stride], for GATE_SEPARATE
    ups_stride: int


class Epilogue(Record):
    kind: int
    bias: Floats  # [panel, column]; zeros for a layer that has no bias
    store: StoreRows  # for STORE
    gate: Gate  # for GATE_PAIRED and GATE_SEPARATE


_UNUSED_STORE = bytes(StoreRows.size)
_UNUSED_GATE = bytes(Gate.size)
_FUNCTION_NUMBERS = {name: number for number, name in enumerate(ACTIVATION_FUNCTIONS)}


def store_epilogue(weights: Panels, destination: bytes) -> bytes:
    """A packed `Epilogue` that writes the results of `weights` to a packed `RowSlice`."""
    store = StoreRows.pack(destination=destination, columns=weights.outputs)
    return Epilogue.pack(kind=STORE, bias=weights.bias_address, store=store, gate=_UNUSED_GATE)


def paired_gate_epilogue(gate_up: Panels, function: str, hidden: bytes) -> bytes:
    """A packed `Epilogue` for panels that hold both gates and ups. `hidden` is a packed `Activations`."""
    gate = Gate.pack(function=_FUNCTION_NUMBERS[function], hidden=hidden, ups=0, ups_stride=0)
    return Epilogue.pack(kind=GATE_PAIRED, bias=gate_up.bias_address, store=_UNUSED_STORE, gate=gate)


def separate_gate_epilogue(gates: Panels, function: str, hidden: bytes, ups: int, ups_stride: int) -> bytes:
    """A packed `Epilogue` for panels of gates alone. `ups` is the address of fp32 rows, `ups_stride` floats apart."""
    gate = Gate.pack(function=_FUNCTION_NUMBERS[function], hidden=hidden, ups=ups, ups_stride=ups_stride)
    return Epilogue.pack(kind=GATE_SEPARATE, bias=gates.bias_address, store=_UNUSED_STORE, gate=gate)


@unrolled
def _gate_stripe(function_number: Any, gates: View, ups: View) -> None:
    """Replace 32 gates with `function(gate) * up`."""

    def apply(function: Callable[[Tile], Tile]) -> None:
        for column in range(0, STRIPE, GRANULE):
            own = gates.after(column)
            own.store(function(own.load(GRANULE)) * ups.after(column).load(GRANULE))

    switch(function_number, tuple(ACTIVATION_FUNCTIONS.values()), apply)


@native
def apply_epilogue(epilogue: Epilogue, panel: int, row: int, sums: View) -> None:
    """Finish the 64 `sums` of one row and one panel, which may be overwritten."""
    first_column = panel * PANEL_COLUMNS
    sums.store(sums.load(PANEL_COLUMNS) + epilogue.bias.after(first_column).load(PANEL_COLUMNS))
    if epilogue.kind == STORE:
        destination = epilogue.store.destination
        count = min(PANEL_COLUMNS, epilogue.store.columns - first_column)
        write_row(destination.array, destination.first + row, first_column, count, sums)
        return
    gate = epilogue.gate
    if epilogue.kind == GATE_PAIRED:
        gate_count = STRIPE
        ups = sums.after(STRIPE)
    else:
        gate_count = PANEL_COLUMNS
        ups = gate.ups.after(row * gate.ups_stride + first_column)
    for column in range(0, gate_count, STRIPE):
        _gate_stripe(gate.function, sums.after(column), ups.after(column))
        store_stripe(gate.hidden, row, panel * gate_count + column, sums.after(column))
