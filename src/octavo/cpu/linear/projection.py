"""The kernels of layers: packing a left operand, and multiplying it by panels of weights."""

from collections.abc import Callable
from typing import Any

from octavo.cpu.gemm.activation_stripes import DEPTH_BLOCK, LEFT_ROW_BYTES, LEFT_STRIPE_BYTES, store_left_stripes
from octavo.cpu.gemm.microkernel import cell, dot_for, multiply
from octavo.cpu.gemm.quantised_weights import multiply_groups, stripe_at
from octavo.cpu.gemm.stripes import PANEL_COLUMNS, STRIPE
from octavo.cpu.linear.panels import Weights
from octavo.cpu.rowwise.rows import Rows, read_row, write_row
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import Extent
from octavo.cpu.simd import GRANULE, Bytes, Floats, Int64s, Record, Tile, View, math, native, switch, unrolled, zeros
from octavo.cpu.simd.emit import target
from octavo.formats import BF16, F32, I32, U8, Format, Quantised

ACTIVATIONS = {"silu": math.silu, "gelu": math.gelu, "gelu_tanh": math.gelu_tanh, "relu": math.relu}
# A left operand suits weights of these formats. U8 stands for the quantised ones, and I32 for those among them
# whose sums stay integers over a block of depth.
LEFT_KINDS = (F32, BF16, U8, I32)
_BY_BLOCK = LEFT_KINDS.index(I32)

PACK_ITEM_ROWS = 16


@unrolled
def left_kind(stored: Format) -> Format:
    if isinstance(stored, Quantised):
        return I32 if stored.factor_bits else U8
    return BF16 if stored is BF16 else F32


class Left(Record):
    """A product's left operand, as [depth block][row][DEPTH_BLOCK]."""

    data: Bytes
    rows: int
    kind: int  # an index into LEFT_KINDS
    whole_bytes: int  # whether the weights' codes are
    zero: int  # the code that stands for zero

    def block(self, kind: Format, row: int, k: int) -> View:
        """`k` starts a stripe."""
        if kind in (U8, I32):
            blocks = self.data.with_stride(LEFT_ROW_BYTES)
            return blocks.at(k // DEPTH_BLOCK * self.rows + row, k % DEPTH_BLOCK // STRIPE * LEFT_STRIPE_BYTES)
        blocks = self.data.cast(dot_for(kind).left).with_stride(DEPTH_BLOCK)
        return blocks.at(k // DEPTH_BLOCK * self.rows + row, k % DEPTH_BLOCK)


class Run(Record):
    """Rows that share an expert."""

    expert: int
    first_row: int
    rows: int


class Packing(Record):
    source: Rows
    first_row: int
    inputs: int
    left: Left
    tokens: Int64s  # for each row, its row of the source or -1; or null if those are the same


class Projection(Record):
    left: Left
    weights: Weights
    runs: Bytes  # or null, for runs of `item_rows` with one expert
    extent: Bytes  # of the launch, if there are `runs`
    item_rows: int
    panel_groups: int  # items that share the same run
    activation: int  # an index into ACTIVATIONS, to gate the sums into `hidden`; or -1, to write them to `out`
    hidden: Left
    ups: Floats  # [row, panel, column], if the up projection has been done apart; or null
    out: Rows
    first_row: int


@unrolled
def _store_stripe(kind: Format, left: Left, row: Any, k: Any, numbers: View) -> None:
    if kind is U8:
        store_left_stripes(left.block(kind, row, k), numbers, 1, left.whole_bytes, left.zero)
    else:
        dot_for(kind).store_left(left.block(kind, row, k), numbers.load(STRIPE))


@unrolled
def _kinds_by_stripe() -> tuple[Format, ...]:
    return LEFT_KINDS[:-1]


@unrolled
def _store_block(left: Left, row: Any, k: Any, numbers: View) -> None:
    store_left_stripes(left.block(I32, row, k), numbers, DEPTH_BLOCK // STRIPE, left.whole_bytes, left.zero)


@Kernel
def pack_left(job: Packing, item: int, scratch: View) -> None:
    numbers = scratch.cast(F32)
    for row in range(item * PACK_ITEM_ROWS, min((item + 1) * PACK_ITEM_ROWS, job.left.rows)):
        token = row if job.tokens.is_null else job.tokens[row]
        for k in range(0, job.inputs if token >= 0 else 0, DEPTH_BLOCK):
            count = min(DEPTH_BLOCK, job.inputs - k)
            read_row(job.source, job.first_row + token, k, count, numbers)
            if job.left.kind == _BY_BLOCK:
                _store_block(job.left, row, k, numbers)
                continue
            for column in range(0, count, STRIPE):
                stripe = numbers.after(column)
                switch(job.left.kind, _kinds_by_stripe(), _store_stripe, job.left, row, k + column, stripe)


@unrolled
def _gate(activation: Callable[[Tile], Tile], gates: View, ups: View) -> None:
    for column in range(0, STRIPE, GRANULE):
        gates.after(column).store(activation(gates.after(column).load(GRANULE)) * ups.after(column).load(GRANULE))


@unrolled
def _activations() -> tuple:
    return tuple(ACTIVATIONS.values())


@native
def _deliver(job: Projection, panel: int, row: int, sums: View) -> None:
    first = panel * PANEL_COLUMNS
    sums.store(sums.load(PANEL_COLUMNS) + job.weights.bias.after(first).load(PANEL_COLUMNS))
    if job.activation < 0:
        write_row(job.out, job.first_row + row, first, min(PANEL_COLUMNS, job.weights.outputs - first), sums)
        return
    ups, start, width = sums.after(STRIPE), panel * STRIPE, STRIPE
    if not job.ups.is_null:
        ups, start, width = job.ups.after(row * job.weights.count * PANEL_COLUMNS + first), first, PANEL_COLUMNS
    for column in range(0, width, STRIPE):
        switch(job.activation, _activations(), _gate, sums.after(column), ups.after(column))
        switch(job.hidden.kind, _kinds_by_stripe(), _store_stripe, job.hidden, row, start + column, sums.after(column))


@native
def _first_panel(job: Projection, group: int) -> int:
    """Groups shrink steadily: long ones read faster, and short ones let the threads finish together."""
    groups = job.panel_groups
    return job.weights.count * group * (2 * groups - group) // (groups * groups)


@unrolled
def _block_start(turn: Any, blocks: Any) -> Any:
    """With two read streams, blocks are taken from each half of a panel in turn, so that both run on unbroken."""
    return (turn // 2 + turn % 2 * ((blocks + 1) // 2) if target().read_streams == 2 else turn) * DEPTH_BLOCK


@unrolled
def _later_block(weights: Weights, panel: View, turn: Any, blocks: Any) -> tuple[View, Any]:
    """The panel, and the start in it, of a turn that may be past this panel's last."""
    return panel.after(turn // blocks * weights.panel_bytes), _block_start(turn % blocks, blocks)


@unrolled
def _typed(stored: Format, panel: View) -> View:
    return panel.cast(stored).with_stride(PANEL_COLUMNS * stored.interleave)


@unrolled
def _upcoming(stored: Format, weights: Weights, panel: View, turn: Any, blocks: Any) -> tuple[View, ...]:
    """For each stream, its part of a block to come: the last part of the next block, and so on."""
    streams, parts = target().read_streams, []
    for ahead in range(1, streams + 1):
        later, k = _later_block(weights, panel, turn + ahead, blocks)
        k += (streams - ahead) * DEPTH_BLOCK // streams
        block = stripe_at(stored, later, k) if isinstance(stored, Quantised) else cell(_typed(stored, later), k, 0)
        parts.append(block.cast(U8).with_stride(DEPTH_BLOCK // streams * PANEL_COLUMNS * stored.bytes))
    return tuple(parts)


@native
def _add_floats(stored: Format, job: Projection, sums: View, panel: View, run: Run, blocks: int) -> None:
    for turn in range(blocks):
        k = _block_start(turn, blocks)
        left, depth = job.left.block(left_kind(stored), run.first_row, k), min(DEPTH_BLOCK, job.weights.depth - k)
        upcoming = _upcoming(stored, job.weights, panel, turn, blocks)
        multiply(sums, left, cell(_typed(stored, panel), k, 0), run.rows, depth, PANEL_COLUMNS, turn > 0, upcoming)


@native
def _add_codes(stored: Quantised, job: Projection, sums: View, panel: View, run: Run, blocks: int) -> None:
    for row in range(run.rows):
        sums.row(row).store(zeros(1, PANEL_COLUMNS))
    for turn in range(blocks):
        k, upcoming = _block_start(turn, blocks), _upcoming(stored, job.weights, panel, turn, blocks)
        left, stop = job.left.block(U8, run.first_row, k), min(k + DEPTH_BLOCK, job.weights.depth)
        multiply_groups(stored, sums, left, panel, k, stop, run.rows, upcoming)


@unrolled
def _sum_panel(stored: Format, *arguments: Any) -> None:
    if isinstance(stored, Quantised):
        _add_codes(stored, *arguments)
    else:
        _add_floats(stored, *arguments)


@Kernel
def project(job: Projection, item: int, scratch: View, stored: Format) -> None:
    weights, number, group = job.weights, item // job.panel_groups, item % job.panel_groups
    run, sums = Run.at(scratch), scratch.cast(F32).with_stride(PANEL_COLUMNS).row(1)
    if job.runs.is_null:
        run.expert, run.first_row = 0, number * job.item_rows
        run.rows = min(job.item_rows, job.left.rows - run.first_row)
    else:
        runs = Extent.at(job.extent).items // job.panel_groups
        run, group = Run.at(job.runs)[item % runs], item // runs  # every run's long groups before any short one
    for panel in range(_first_panel(job, group), _first_panel(job, group + 1)):
        memory = weights.panels.after((run.expert * weights.count + panel) * weights.panel_bytes)
        _sum_panel(stored, job, sums, memory, run, (weights.depth + DEPTH_BLOCK - 1) // DEPTH_BLOCK)
        for row in range(run.rows):
            _deliver(job, panel, run.first_row + row, sums.row(row))
