"""Merging attention states, each an output and its LSE: those of a query tile's KV splits, and callers' own."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from octavo.devices import DeviceArray
from octavo.gpu.attention.kernel import Results, locate_item, row_index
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
    stride: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    dim: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> None:
    """Merge `count` rows of the partial results, from row `first` and `stride` apart, into row `index` of `out`."""
    row_max = tl.full((), LOWEST, tl.float32)
    row_sum = 0.0
    accumulator = tl.zeros(dims.shape, tl.float32)
    for done in range(0, count, AT_ONCE):
        parts = done + tl.arange(0, AT_ONCE)
        rows = first + parts.to(tl.int64) * stride
        lses = tl.load(results.partial_lses + rows, parts < count, -INFINITY).to(tl.float32)
        pointers = results.partials + rows[:, None] * dim + dims[None, :]
        outputs = tl.load(pointers, (parts < count)[:, None] & (dims < dim)[None, :], 0.0).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(lses, 0))
        weights = tl.exp(lses - new_max)
        rescale = tl.exp(row_max - new_max)
        outputs = tl.where((lses == -INFINITY)[:, None], 0.0, outputs)  # an empty state's output may hold anything
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(weights, 0)
        accumulator = accumulator * rescale + tl.sum(weights[:, None] * outputs, 0)
    put(row_cells(out, index, dims), tl.where(row_sum == 0, 0.0, accumulator / row_sum), dims < dim)
    if results.lse is not None:
        tl.store(results.lse + index, row_max + tl.log(row_sum))


@triton.jit(do_not_specialize=["sequences"])
def merge_kv_splits(
    out: Rows, results: Results, plan_memory: tl.tensor, sequences: tl.int32, VARIANT: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Merge the partial results [partial, head, row, value_dim] of every tile that was split, into `out`.

    The grid's first axis has each partial for each KV head, and its second has several programs for each of those. All
    the programs of a tile's partials share out that tile's rows. `TILE` elements are loaded together.
    """
    plan = open_plan(plan_memory, sequences)
    mergers = tl.num_programs(1)
    partial = tl.program_id(0) // VARIANT.heads
    head = tl.program_id(0) % VARIANT.heads
    sequence = owner_of(partial, plan.first_partial, sequences)
    if sequence > sequences:
        return
    number = partial - tl.load(plan.first_partial + sequence)
    kv_split, kv_splits, first_row, rows = locate_item(plan, sequence, number, VARIANT)
    first = ((partial - kv_split) * VARIANT.heads + head) * VARIANT.rows  # the first row of the tile's first partial
    dims = tl.arange(0, VARIANT.value_width)
    merger = kv_split * mergers + tl.program_id(1)
    for row in range(merger, tl.minimum(rows - first_row, VARIANT.rows), kv_splits * mergers):
        index = row_index(plan, sequence, head, first_row + row, VARIANT)
        stride = VARIANT.heads * VARIANT.rows
        _merge_row(
            out, results, index, first + row, stride, kv_splits, dims, VARIANT.value_dim, TILE // VARIANT.value_width
        )


@triton.jit(do_not_specialize=["states"])
def _merge_stacked(out: Rows, results: Results, states: tl.int32, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Merge outputs [states, rows, DIM] by their LSEs [states, rows]. A program is `WIDTH` columns of one row."""
    row = tl.program_id(0)
    dims = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    _merge_row(out, results, row, row, tl.num_programs(0), states, dims, DIM, 2)


def launch(
    outputs: Sequence[DeviceArray], lses: Sequence[DeviceArray], out: DeviceArray, lse: DeviceArray
) -> DeviceLaunch:
    """Make a launch of `merge_states`."""
    dim = out.shape[-1]
    width = min(triton.next_power_of_2(dim), 512)

    def work(_: Memo) -> None:
        results = Results(
            lse=lse.tensor,
            partials=torch.stack([part.tensor for part in outputs]).contiguous(),
            partial_lses=torch.stack([part.tensor for part in lses]).contiguous(),
        )
        grid = lse.size, triton.cdiv(dim, width)
        start(_merge_stacked, grid, rows_of(out.tensor), results, len(outputs), dim, width, num_warps=1)

    return DeviceLaunch(out.device).doing(work)
