"""Linear layers and gated MLPs, as a chain of launches that hand their results on through the workspace.

| Stage | Reads | Writes | Runs |
| --- | --- | --- | --- |
| 1. Pack | The caller's rows | *inputs* | Always; again before stage 3 if the gate needs another encoding |
| 2. Up GEMM | *inputs* | *spare*, as fp32 rows | If the gate and up weights differ in format |
| 3. Gate GEMM | *inputs*, and any ups in *spare* | *hidden* | In a gated MLP |
| 4. Requantise | *hidden* | *spare* | If a gated MLP's output weights need one scale for each depth block |
| 5. Output GEMM | The last activations written | The caller's rows | Always |

The workspace holds the regions *inputs*, *hidden* and *spare*, in that order.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from octavo.cpu.gemm.activation_stripes import DEPTH_BLOCK
from octavo.cpu.gemm.stripes import PANEL_COLUMNS
from octavo.cpu.linear.activations import (
    Activations,
    RowSlice,
    encoding_for,
    needs_block_scales,
    packed_row_bytes,
    packing_launch,
    plain_f32_encoding,
)
from octavo.cpu.linear.epilogue import paired_gate_epilogue, separate_gate_epilogue, store_epilogue
from octavo.cpu.linear.panels import Panels
from octavo.cpu.linear.projection import Routing, gemm_launch
from octavo.cpu.rowwise.rows import rows_of
from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import Launch
from octavo.cpu.runtime.memory import Workspace, workspace
from octavo.cpu.simd import host
from octavo.formats import F32

_CHUNK_ROWS = 960  # longer inputs are done in chunks, which bounds the workspace


class Gating(NamedTuple):
    """The first half of a gated MLP: `activation(gate(x)) * up(x)`."""

    activation: str
    gate: Panels  # holds the up weights too, unless `separate_up` does
    separate_up: Panels | None  # the up weights, if their format differs from the gate's


class Chain:
    """A layer's weights by stage: it computes `output(x)` or, with `gating`, `output(gating(x))`.

    Making one reads only the weights' sizes and formats, so it can describe a layer on any device.
    """

    def __init__(self, output: Panels, gating: Gating | None = None) -> None:
        self.output = output
        self.gating = gating
        self.device = output.device
        self.inputs = output.inputs if gating is None else gating.gate.inputs

        # The gate's epilogue sees only part of a depth block, so a block's scale has to wait for a launch of its own.
        self._requantises = gating is not None and needs_block_scales(output.format)
        has_separate_up = gating is not None and gating.separate_up is not None

        # The bytes that each row takes in each region of the workspace.
        self._input_bytes = packed_row_bytes(self.inputs)
        self._hidden_bytes = 0 if gating is None else packed_row_bytes(output.inputs)
        spare_bytes = self._hidden_bytes if has_separate_up or self._requantises else 0
        self.row_bytes = self._input_bytes + self._hidden_bytes + spare_bytes

        self._last_call: tuple[tuple, list[Launch]] = (), []

    @property
    def weights(self) -> list[Panels]:
        """Each GEMM's weights, in the order in which they run."""
        if self.gating is None:
            return [self.output]
        if self.gating.separate_up is None:
            return [self.gating.gate, self.output]
        return [self.gating.separate_up, self.gating.gate, self.output]

    def cached_launches(
        self, build: Callable[..., list[Launch]], space: Workspace, arrays: tuple, arguments: tuple
    ) -> list[Launch]:
        """Return `build(self, space, *arguments)`, reusing the last call's launches if nothing has changed.

        Building them takes as long as a small GEMM. `arguments` hold the addresses of `arrays`. Only the launches that
        are returned keep those arrays alive, so that a layer does not hold on to its last input.
        """
        key = arguments, space.address, host.active_target().name, thread_count()
        last_key, built = self._last_call  # read together, as another thread may replace them
        if key != last_key:
            built = build(self, space, *arguments)
            self._last_call = key, built
        if not built:
            return []
        return [Launch(built[0].code, (self, space, arrays), None, built[0].scratch), *built[1:]]

    def stages(
        self, source: bytes, destination: bytes, rows: int, space: Workspace, routing: Routing | None = None
    ) -> list[Launch]:
        """The launches that take `rows` rows from one packed `RowSlice` to another, through the start of `space`."""
        if self.gating is None:
            activations = _activations_for(self.output, space.address, rows)
            result = [self._pack_inputs(source, activations, rows, routing)]
        else:
            result, activations = self._gating_stages(self.gating, source, rows, space, routing)
        result.append(gemm_launch(activations, rows, self.output, store_epilogue(self.output, destination), routing))
        return result

    def _pack_inputs(self, source: bytes, inputs: bytes, rows: int, routing: Routing | None) -> Launch:
        return packing_launch(source, inputs, rows, self.inputs, 0 if routing is None else routing.tokens)

    def _gating_stages(
        self, gating: Gating, source: bytes, rows: int, space: Workspace, routing: Routing | None
    ) -> tuple[list[Launch], bytes]:
        """Stages 1 to 4, and the packed `Activations` that they leave for the output GEMM."""
        hidden_offset = rows * self._input_bytes
        spare_offset = hidden_offset + rows * self._hidden_bytes
        hidden_address = space.address + hidden_offset
        spare_address = space.address + spare_offset

        inputs = _activations_for(gating.gate, space.address, rows)
        if self._requantises:
            hidden = Activations.pack(data=hidden_address, rows=rows, encoding=plain_f32_encoding(host.active_target()))
        else:
            hidden = _activations_for(self.output, hidden_address, rows)

        up = gating.separate_up
        if up is None:
            result = [self._pack_inputs(source, inputs, rows, routing)]
            epilogue = paired_gate_epilogue(gating.gate, gating.activation, hidden)
        else:
            up_inputs = _activations_for(up, space.address, rows)
            ups_stride = up.count * PANEL_COLUMNS
            ups = float_rows(space, spare_offset, rows, ups_stride)
            result = [
                self._pack_inputs(source, up_inputs, rows, routing),
                gemm_launch(up_inputs, rows, up, store_epilogue(up, ups), routing),
            ]
            if inputs != up_inputs:
                result.append(self._pack_inputs(source, inputs, rows, routing))
            epilogue = separate_gate_epilogue(gating.gate, gating.activation, hidden, spare_address, ups_stride)
        result.append(gemm_launch(inputs, rows, gating.gate, epilogue, routing))
        if not self._requantises:
            return result, hidden

        # Both regions are [depth block][row][DEPTH_BLOCK], so they can be converted as a matrix one block wide.
        flat_rows = rows * self._hidden_bytes // (DEPTH_BLOCK * F32.bytes)
        flat_floats = float_rows(space, hidden_offset, flat_rows, DEPTH_BLOCK)
        flat_bytes = _activations_for(self.output, spare_address, flat_rows)
        result.append(packing_launch(flat_floats, flat_bytes, flat_rows, DEPTH_BLOCK))
        return result, _activations_for(self.output, spare_address, rows)


def _activations_for(weights: Panels, address: int, rows: int) -> bytes:
    """Packed `Activations` at `address`, in the encoding that the GEMM with these weights reads."""
    return Activations.pack(data=address, rows=rows, encoding=encoding_for(weights.format, host.active_target()))


def float_rows(space: Workspace, offset: int, rows: int, columns: int) -> bytes:
    """A packed `RowSlice` of contiguous fp32 [rows, columns], `offset` bytes into the workspace."""
    memory = space.memory[offset : offset + rows * columns * F32.bytes]
    return RowSlice.pack(array=rows_of(memory.view(np.float32).reshape(rows, columns)), first=0)


def _in_chunks(chain: Chain, space: Workspace, x: bytes, out: bytes, tokens: int) -> list[Launch]:
    result = []
    for first in range(0, tokens, _CHUNK_ROWS):
        source = RowSlice.pack(array=x, first=first)
        destination = RowSlice.pack(array=out, first=first)
        result += chain.stages(source, destination, min(_CHUNK_ROWS, tokens - first), space)
    return result


def launches(x: np.ndarray, out: np.ndarray, chain: Chain) -> list[Launch]:
    """The launches that apply a dense layer to `x` [..., inputs], and write `out` [..., outputs]."""
    tokens = x.size // x.shape[-1]
    space = workspace(min(tokens, _CHUNK_ROWS) * chain.row_bytes)
    return chain.cached_launches(_in_chunks, space, (x, out), (rows_of(x), rows_of(out), tokens))
