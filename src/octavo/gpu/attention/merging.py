"""Merging (output, LSE) states: those of a tile's pieces, and callers'."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from octavo.devices import DeviceArray
from octavo.gpu.attention.kernel import Results, index_of, piece_of
from octavo.gpu.batches import open_plan, owner_of
from octavo.gpu.launch import DeviceLaunch, Memo, start
from octavo.gpu.numbers import INFINITY, LOWEST, put
from octavo.gpu.rows import Rows, row_cells, rows_of


@triton.jit
def _merge_row(
    out: Rows,
    results: Results,
    index: tl.tensor,
    first: tl.tensor,
    spacing: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    dim: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> None:
    """Merge `count` rows of the partial results, `spacing` apart, into row `index` of the output."""
    reference, total, sums = tl.full((), LOWEST, tl.float32), 0.0, tl.zeros(dims.shape, tl.float32)
    for done in range(0, count, AT_ONCE):
        parts = done + tl.arange(0, AT_ONCE)
        rows = first + parts.to(tl.int64) * spacing
        lses = tl.load(results.partial_lses + rows, parts < count, -INFINITY).to(tl.float32)
        pointers = results.partials + rows[:, None] * dim + dims[None, :]
        outputs = tl.load(pointers, (parts < count)[:, None] & (dims < dim)[None, :], 0.0).to(tl.float32)
        highest = tl.maximum(reference, tl.max(lses, 0))
        weights, decay = tl.exp(lses - highest), tl.exp(reference - highest)
        outputs = tl.where((lses == -INFINITY)[:, None], 0.0, outputs)  # an empty state's may hold anything
        reference, total = highest, total * decay + tl.sum(weights, 0)
        sums = sums * decay + tl.sum(weights[:, None] * outputs, 0)
    put(row_cells(out, index, dims), tl.where(total == 0, 0.0, sums / total), dims < dim)
    if results.lse is not None:
        tl.store(results.lse + index, reference + tl.log(total))


@triton.jit(do_not_specialize=["sequences"])
def merge_pieces(
    out: Rows, results: Results, plan_memory: tl.tensor, sequences: tl.int32, VARIANT: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Each piece brings the programs along the grid's second axis, and they share out its tile's rows.

    `TILE` elements are merged together.
    """
    plan, mergers = open_plan(plan_memory, sequences), tl.num_programs(1)
    partial, head = tl.program_id(0) // VARIANT.heads, tl.program_id(0) % VARIANT.heads
    sequence = owner_of(partial, plan.first_partial, sequences)
    if sequence > sequences:
        return
    piece, pieces, first_row, rows = piece_of(plan, sequence, partial - tl.load(plan.first_partial + sequence), VARIANT)
    first, dims = ((partial - piece) * VARIANT.heads + head) * VARIANT.rows, tl.arange(0, VARIANT.value_width)
    for row in range(piece * mergers + tl.program_id(1), tl.minimum(rows - first_row, VARIANT.rows), pieces * mergers):
        index, spacing = index_of(plan, sequence, head, first_row + row, VARIANT), VARIANT.heads * VARIANT.rows
        _merge_row(
            out, results, index, first + row, spacing, pieces, dims, VARIANT.value_dim, TILE // VARIANT.value_width
        )


@triton.jit(do_not_specialize=["states"])
def _merge_stacked(out: Rows, results: Results, states: tl.int32, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    row, dims = tl.program_id(0), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    _merge_row(out, results, row, row, tl.num_programs(0), states, dims, DIM, 2)


def launch(
    outputs: Sequence[DeviceArray], lses: Sequence[DeviceArray], out: DeviceArray, lse: DeviceArray
) -> DeviceLaunch:
    dim = out.shape[-1]
    width = min(triton.next_power_of_2(dim), 512)

    def work(_: Memo) -> None:
        stacks = (torch.stack([part.tensor for part in parts]).contiguous() for parts in (outputs, lses))
        results, grid = Results(lse.tensor, *stacks), (lse.size, triton.cdiv(dim, width))
        start(_merge_stacked, grid, rows_of(out.tensor), results, len(outputs), dim, width, num_warps=1)

    return DeviceLaunch(out.device).doing(work)
