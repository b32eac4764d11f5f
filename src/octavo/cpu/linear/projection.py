"""The GEMM of every layer: packed activations times panels of weights, followed by an epilogue."""

from typing import Any, NamedTuple

from octavo.cpu.gemm.activation_stripes import DEPTH_BLOCK
from octavo.cpu.gemm.microkernel import TILE_ROWS, cell, multiply
from octavo.cpu.gemm.quantised_weights import multiply_groups
from octavo.cpu.gemm.stripes import PANEL_COLUMNS
from octavo.cpu.gemm.weight_decoding import STASH_BYTES, stripe_at
from octavo.cpu.linear.activations import Activations
from octavo.cpu.linear.epilogue import Epilogue, apply_epilogue
from octavo.cpu.linear.panels import Panels, PanelWeights
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import Extent, Launch, launch, planned_launch, threads_for
from octavo.cpu.runtime.memory import round_up
from octavo.cpu.simd import Bytes, Record, View, native, unrolled, zeros
from octavo.cpu.simd.emit import target
from octavo.formats import F32, U8, Format, Quantised

MOST_GROUP_ROWS = 240
_LEAST_GROUP_ROWS = 48  # with fewer, an item would be bound by reading the weights again
_ITEMS_PER_THREAD = 4
_ITEM_WORK = 2 << 20  # multiply-adds; an item starts with nothing prefetched, so a shorter one wastes much of its time

# A thread's scratch holds the item's `RowGroup`, its fp32 sums [rows, 64], and then the quantised microkernel's stash.
_SUM_ROW_BYTES = PANEL_COLUMNS * F32.bytes
_SUMS_OFFSET = _SUM_ROW_BYTES  # far more than a `RowGroup` needs, to keep the sums aligned


class RowGroup(Record):
    """Consecutive rows of the activations that one work item multiplies by one expert's weights."""

    expert: int  # 0 in a dense layer
    first_row: int
    rows: int


class Routing(NamedTuple):
    """How a mixture's rows are shared among its experts. The addresses are of what an earlier launch writes."""

    tokens: int  # the address of each row's token
    row_groups: int  # the address of the `RowGroup`s
    extent: int  # the address of the `Extent` of each GEMM's launch
    panel_groups: int  # how many work items share each row group


class Projection(Record):
    activations: Activations
    weights: PanelWeights
    epilogue: Epilogue
    panel_groups: int  # how many work items share each row group
    group_rows: int  # in a dense layer, the rows of each group but the last
    routed_groups: Bytes  # in a mixture of experts, the `RowGroup`s; null in a dense layer
    extent: Bytes  # in a mixture of experts, this launch's `Extent`


@native
def _first_panel(job: Projection, group: int) -> int:
    """Where a panel group starts. Groups shrink steadily: long ones read faster, and short ones even out the finish."""
    groups = job.panel_groups
    return job.weights.count * group * (2 * groups - group) // (groups * groups)


@unrolled
def _block_start(turn: Any, blocks: Any) -> Any:
    """The first `k` of the depth block that is multiplied at this turn, among a panel's `blocks`.

    With two read streams, blocks are taken alternately from each half of the panel, so that both run on unbroken.
    """
    if target().read_streams == 2:
        return (turn // 2 + turn % 2 * ((blocks + 1) // 2)) * DEPTH_BLOCK
    return turn * DEPTH_BLOCK


@unrolled
def _float_block(stored: Format, panel: View, k: Any) -> View:
    """A panel of floats from `k` on, as the microkernel takes it."""
    return cell(panel.cast(stored).with_stride(PANEL_COLUMNS * stored.interleave), k, 0)


@unrolled
def _upcoming(stored: Format, weights: PanelWeights, panel: View, turn: Any, blocks: Any) -> tuple[View, ...]:
    """The bytes that each read stream prefetches during this turn. They may lie in the next panel.

    One stream takes the next turn's block. Of two, one takes that block's second half, and the other the first half of
    the block after it.
    """
    streams = target().read_streams
    parts = []
    for ahead in range(1, streams + 1):
        later_turn = turn + ahead
        later_panel = panel.after(later_turn // blocks * weights.panel_bytes)
        k = _block_start(later_turn % blocks, blocks) + (streams - ahead) * DEPTH_BLOCK // streams
        if isinstance(stored, Quantised):
            start = stripe_at(stored, later_panel, k)
        else:
            start = _float_block(stored, later_panel, k)
        parts.append(start.cast(U8).with_stride(DEPTH_BLOCK // streams * PANEL_COLUMNS * stored.bytes))
    return tuple(parts)


@native
def _multiply_floats(stored: Format, job: Projection, sums: View, panel: View, group: RowGroup, blocks: int) -> None:
    for turn in range(blocks):
        k = _block_start(turn, blocks)
        lhs = job.activations.lhs_for(stored, group.first_row, k)
        depth = min(DEPTH_BLOCK, job.weights.depth - k)
        upcoming = _upcoming(stored, job.weights, panel, turn, blocks)
        multiply(sums, lhs, _float_block(stored, panel, k), group.rows, depth, PANEL_COLUMNS, turn > 0, upcoming)


@native
def _multiply_codes(stored: Quantised, job: Projection, sums: View, panel: View, group: RowGroup, blocks: int) -> None:
    for row in range(group.rows):
        sums.row(row).store(zeros(1, PANEL_COLUMNS))
    for turn in range(blocks):
        k = _block_start(turn, blocks)
        upcoming = _upcoming(stored, job.weights, panel, turn, blocks)
        lhs = job.activations.lhs_for(stored, group.first_row, k)
        stop = min(k + DEPTH_BLOCK, job.weights.depth)
        multiply_groups(stored, sums, lhs, panel, k, stop, group.rows, upcoming)


@unrolled
def _multiply_panel(stored: Format, job: Projection, sums: View, panel: View, group: RowGroup, blocks: Any) -> None:
    """Set `sums` [rows, 64] to the group's activations times one whole panel, a depth block at a time."""
    if isinstance(stored, Quantised):
        _multiply_codes(stored, job, sums, panel, group, blocks)
    else:
        _multiply_floats(stored, job, sums, panel, group, blocks)


@Kernel
def project(job: Projection, item: int, scratch: View, stored: Format) -> None:
    """Compute `epilogue(activations @ weights.T)`, for `Activations` [rows, depth] and `Panels` of the format `stored`.

    One work item is one group of up to 240 rows times one group of consecutive panels, over the whole depth. No sum is
    split between items, so the number of threads changes no bit.
    """
    weights = job.weights
    sums = scratch.after(_SUMS_OFFSET).cast(F32).with_stride(PANEL_COLUMNS)
    if job.routed_groups.is_null:
        group = RowGroup.at(scratch)
        group.expert = 0
        group.first_row = item // job.panel_groups * job.group_rows
        group.rows = min(job.group_rows, job.activations.rows - group.first_row)
        panel_group = item % job.panel_groups
    else:
        # Every row group's long panel groups are handed out before any short one.
        row_groups = Extent.at(job.extent).items // job.panel_groups
        group = RowGroup.at(job.routed_groups)[item % row_groups]
        panel_group = item // row_groups
    for panel in range(_first_panel(job, panel_group), _first_panel(job, panel_group + 1)):
        memory = weights.panels.after((group.expert * weights.count + panel) * weights.panel_bytes)
        _multiply_panel(stored, job, sums, memory, group, (weights.depth + DEPTH_BLOCK - 1) // DEPTH_BLOCK)
        for row in range(group.rows):
            apply_epilogue(job.epilogue, panel, group.first_row + row, sums.row(row))


def item_count(work: int, threads: int) -> int:
    """How many items to cut `work` multiply-adds into, where reading a weight counts as two. A thread gets 2 to 6."""
    return threads * min(max(work // (threads * _ITEM_WORK), 2), 6)


def _scratch_bytes(group_rows: int) -> int:
    return _SUMS_OFFSET + group_rows * _SUM_ROW_BYTES + STASH_BYTES


def gemm_launch(activations: bytes, rows: int, weights: Panels, epilogue: bytes, routing: Routing | None) -> Launch:
    """A launch of `project`, for packed `Activations` of `rows` rows and a packed `Epilogue`."""
    function = project.address(weights.format)
    if routing is not None:
        job = Projection.pack(
            activations=activations,
            weights=weights.record,
            epilogue=epilogue,
            panel_groups=routing.panel_groups,
            group_rows=0,
            routed_groups=routing.row_groups,
            extent=routing.extent,
        )
        return planned_launch(function, job, None, routing.extent, scratch=_scratch_bytes(MOST_GROUP_ROWS))

    work = weights.count * weights.depth * PANEL_COLUMNS * (rows + 2)
    threads = threads_for(work)
    busy_threads = min(threads, thread_count())
    fewest_groups = -(-rows // MOST_GROUP_ROWS)
    # A layer with too few panels to go round the threads has its rows cut finer instead.
    groups_for_balance = min(-(-_ITEMS_PER_THREAD * busy_threads // weights.count), rows // _LEAST_GROUP_ROWS)
    group_rows = round_up(-(-rows // max(fewest_groups, groups_for_balance)), TILE_ROWS)
    row_groups = -(-rows // group_rows)
    panel_groups = item_count(work, busy_threads)
    job = Projection.pack(
        activations=activations,
        weights=weights.record,
        epilogue=epilogue,
        panel_groups=panel_groups,
        group_rows=group_rows,
        routed_groups=0,
        extent=0,
    )
    return launch(function, job, None, row_groups * panel_groups, threads, scratch=_scratch_bytes(group_rows))
