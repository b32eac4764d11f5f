"""Linear layers and gated MLPs: a chain of products whose left operands are packed in the workspace."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from octavo.cpu.gemm.activation_stripes import DEPTH_BLOCK
from octavo.cpu.gemm.microkernel import TILE_ROWS
from octavo.cpu.gemm.quantised_weights import zero_code
from octavo.cpu.gemm.stripes import PANEL_COLUMNS
from octavo.cpu.linear.panels import Panels
from octavo.cpu.linear.projection import (
    ACTIVATIONS,
    LEFT_KINDS,
    PACK_ITEM_ROWS,
    Left,
    Packing,
    Projection,
    left_kind,
    pack_left,
    project,
)
from octavo.cpu.rowwise.rows import NO_ROWS, rows_of
from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import Launch, launch, planned_launch, threads_for
from octavo.cpu.runtime.memory import Workspace, address_of, round_up, workspace
from octavo.cpu.simd import host
from octavo.formats import F32, I32, Format, Quantised

ITEM_ROWS = 240
_LEAST_ITEM_ROWS = 48  # fewer would be bound by reading the weights again
_ITEMS_PER_THREAD = 4
_ITEM_WORK = 2 << 20  # an item starts with nothing prefetched, so a shorter one wastes much of its time
_CHUNK_ROWS = 960  # bounds the workspace


class Routing(NamedTuple):
    """Addresses of what an earlier launch writes, to share rows out among experts."""

    tokens: int
    runs: int
    extent: int
    panel_groups: int


class Chain:
    """`layers` is a lone layer; or the gates beside their ups, and the last; or the ups, the gates and the last."""

    def __init__(self, layers: Sequence[Panels], activation: str = "") -> None:
        self.layers, first, last = layers, layers[0], layers[-1]
        self._activation = list(ACTIVATIONS).index(activation) if activation else -1
        # Gating gives a stripe at a time, so a scale that spans several has to wait for a launch of its own.
        self._packs_hidden = len(layers) > 1 and left_kind(last.format) is I32
        widths = first.inputs, last.inputs * (len(layers) > 1), first.outputs * (len(layers) > 2 or self._packs_hidden)
        self._left_bytes, self._hidden_bytes, spare = (round_up(width, DEPTH_BLOCK) * F32.bytes for width in widths)
        self.row_bytes = self._left_bytes + self._hidden_bytes + spare  # of the workspace
        self._last: tuple[tuple, list[Launch]] = (), []

    def remembered(
        self, build: Callable[..., list[Launch]], space: Workspace, arrays: tuple, *facts: object
    ) -> list[Launch]:
        """`build(self, space, *facts)`, which is kept for the next call: it takes as long as a small product.

        `facts` hold the addresses of `arrays`, which only the launches that are returned keep alive.
        """
        key, (known, built) = (facts, space.address, host.active_target().name, thread_count()), self._last
        if key != known:
            self._last = _, built = key, build(self, space, *facts)
        return [Launch(built[0].code, (self, space, arrays), None), *built[1:]] if built else []

    def launches(
        self,
        source: tuple[bytes, int],
        destination: tuple[bytes, int],
        rows: int,
        memory: np.ndarray,
        routing: Routing | None = None,
    ) -> list[Launch]:
        """`source` and `destination` are each a packed `Rows` and the first row to use."""
        *early, last = self.layers
        start, result, left = address_of(memory), list[Launch](), b""
        hidden = Left.pack(start + rows * self._left_bytes, rows, *_kind(F32 if self._packs_hidden else last.format))
        ups_at = rows * (self._left_bytes + self._hidden_bytes)
        for number, layer in enumerate(early or [last]):
            if left != (left := Left.pack(start, rows, *_kind(layer.format))):
                result.append(_packing(source, rows, layer.inputs, left, routing.tokens if routing else 0))
            if number == len(early) - 1:
                gating = self._activation, hidden, start + ups_at if number else 0, NO_ROWS, 0
                result.append(_projection(layer, rows, left, gating, routing))
            elif early:
                ups = memory[ups_at:][: rows * layer.count * PANEL_COLUMNS * F32.bytes].view(np.float32)
                to_ups = -1, hidden, 0, rows_of(ups.reshape(rows, -1)), 0
                result.append(_projection(layer, rows, left, to_ups, routing))
        if self._packs_hidden:  # each row of each block of depth counts as a row
            blocks = memory[rows * self._left_bytes : ups_at].view(np.float32).reshape(-1, DEPTH_BLOCK)
            flat, hidden = (Left.pack(start + ups_at, count, *_kind(last.format)) for count in (len(blocks), rows))
            result.append(_packing((rows_of(blocks), 0), len(blocks), DEPTH_BLOCK, flat, 0))
        result.append(_projection(last, rows, hidden if early else left, (-1, hidden, 0, *destination), routing))
        return result


def _kind(stored: Format) -> tuple[int, int, int]:
    """The fields of a `Left` that follow from the weights' format."""
    codes = (stored.signed, zero_code(stored, host.active_target())) if isinstance(stored, Quantised) else (0, 0)
    return LEFT_KINDS.index(left_kind(stored)), *codes


def item_count(work: int, threads: int) -> int:
    """For this many multiply-adds, with reading a weight counted as two."""
    return threads * min(max(work // (threads * _ITEM_WORK), 2), 6)


def _packing(source: tuple[bytes, int], rows: int, inputs: int, left: bytes, tokens: int) -> Launch:
    job, items = Packing.pack(*source, inputs, left, tokens), -(-rows // PACK_ITEM_ROWS)
    return launch(pack_left.address(), job, None, items, threads_for(8 * rows * inputs))


def _projection(weights: Panels, rows: int, left: bytes, destination: tuple, routing: Routing | None) -> Launch:
    function = project.address(weights.format)
    if routing:
        job = Projection.pack(left, weights.record, routing.runs, routing.extent, 0, routing.panel_groups, *destination)
        return planned_launch(function, job, None, routing.extent)
    threads = threads_for(work := weights.count * weights.depth * PANEL_COLUMNS * (rows + 2))
    busy = min(threads, thread_count())
    for_balance = min(-(-_ITEMS_PER_THREAD * busy // weights.count), rows // _LEAST_ITEM_ROWS)  # if panels are few
    item_rows = round_up(-(-rows // max(-(-rows // ITEM_ROWS), for_balance)), TILE_ROWS)
    row_groups, panel_groups = -(-rows // item_rows), item_count(work, busy)
    job = Projection.pack(left, weights.record, 0, 0, item_rows, panel_groups, *destination)
    return launch(function, job, None, row_groups * panel_groups, threads)


def _in_chunks(chain: Chain, space: Workspace, source: bytes, destination: bytes, tokens: int) -> list[Launch]:
    result = []
    for first in range(0, tokens, _CHUNK_ROWS):
        result += chain.launches((source, first), (destination, first), min(_CHUNK_ROWS, tokens - first), space.memory)
    return result


def launches(x: np.ndarray, out: np.ndarray, chain: Chain) -> list[Launch]:
    tokens = x.size // x.shape[-1]
    space = workspace(min(tokens, _CHUNK_ROWS) * chain.row_bytes)
    return chain.remembered(_in_chunks, space, (x, out), rows_of(x), rows_of(out), tokens)
