"""The kernels of one attention call: plan, attend, merge."""

from typing import Any, NamedTuple

import torch

from octavo.devices import DeviceArray
from octavo.gpu.attention.kernel import Results, attend
from octavo.gpu.attention.merging import merge_pieces
from octavo.gpu.attention.variants import NARROW_ROWS, Case, variant_for
from octavo.gpu.batches import MOST_SLOTS, DeviceBatch, make_plan, most_partials
from octavo.gpu.launch import DeviceLaunch, Memo, chip_of, start
from octavo.gpu.pages import Paged, Spacing
from octavo.gpu.rows import rows_of
from octavo.scoring import Scoring


class Layer(NamedTuple):
    """The pages that a call reads."""

    keys: Paged
    values: Paged
    tail: tuple[Spacing, Spacing] | None = None
    tail_offset: int = 0  # in bytes, of this layer in a sequence's open page

    @property
    def heads(self) -> int:
        return self.keys.heads

    @property
    def key_dim(self) -> int:
        return self.keys.dim

    @property
    def value_dim(self) -> int:
        return self.values.dim


def _values_in_keys(keys: Paged, values: Paged) -> bool:
    k, v = keys.memory.data, values.memory.data
    return k.data_ptr() == v.data_ptr() and k.stride() == v.stride() and k.dtype == v.dtype and values.dim <= keys.dim


def _biases(scoring: Scoring, rows: tuple[int, ...], sequences: int) -> tuple:
    mask: Any = scoring.mask
    slopes: Any = scoring.slopes
    sinks: Any = scoring.sinks
    return (
        None if mask is None else rows_of(mask.tensor, (*rows, mask.shape[-1])),
        None if slopes is None else rows_of(slopes.tensor[..., None], (sequences, rows[-1], 1)),
        None if sinks is None else rows_of(sinks.tensor[:, None]),
    )


def fill(
    launch: DeviceLaunch,
    queries: DeviceArray,
    out: DeviceArray,
    lse: DeviceArray | None,
    layer: Layer,
    batch: DeviceBatch,
    scoring: Scoring,
) -> DeviceLaunch:
    keys, values = layer.keys, layer.values
    heads, group, sequences = keys.heads, queries.shape[-2] // keys.heads, len(batch.vectors.lengths)
    tokens = queries.size // (heads * group * keys.dim)
    # The likely most new tokens of one sequence. It chooses a tile, and any choice gives the right result.
    most_tokens = tokens // sequences if batch.vectors.counts is None else max(tokens - sequences, 0) + 1
    biases, chip = _biases(scoring, queries.shape[:-1], sequences), chip_of(launch.device)
    case = Case(
        *(heads, group, (keys.dim, values.dim), keys.page_size * (batch.columns != 1), (keys.spacing, values.spacing)),
        *(layer.tail, _values_in_keys(keys, values), queries.tensor.dtype),
        *((keys.memory.data.dtype, values.memory.data.dtype), most_tokens * group > NARROW_ROWS),
        *(scoring.biased, bool(scoring.softcap), scoring.slopes is not None),
        0 if scoring.mask is None else scoring.mask.dtype.itemsize,
    )
    variant, tiling = variant_for(case, chip)
    slots = min(batch.columns * keys.page_size * bool(keys.page_count), scoring.mask_keys, MOST_SLOTS)
    room = max(1, chip.processors * tiling.resident // heads)
    if batch.vectors.counts is None:
        tiles = sequences * -(-most_tokens * group // tiling.rows)
    else:
        tiles = min(tokens * group // tiling.rows + sequences + 1, tokens * -(-group // tiling.rows))
    if sequences == 1 and tiles > most_partials(room):
        room = 0
    partials, mergers = most_partials(room), max(1, min(most_tokens * group, tiling.rows) // 4)

    merging_warps = 4 if room > 16 * sequences else 1  # most programs find nothing to do, so small ones end sooner
    arrays = rows_of(queries.tensor), rows_of(out.tensor)

    def work(memo: Memo) -> None:
        plan = make_plan(memo, batch.vectors, tokens, slots, scoring.left + scoring.right, room, group, tiling.rows)
        partial_rows = partials * heads * tiling.rows
        scratch = plan.new_empty(partial_rows * (values.dim + 1), dtype=torch.float32)
        results = Results(None if lse is None else lse.tensor, scratch[partial_rows:], scratch)
        table, row_stride = batch.contiguous_table()
        start(
            attend,
            ((tiles + partials) * heads,),
            *(*arrays, results, *biases),
            *(keys.memory, values.memory, table, plan, sequences, row_stride, keys.page_count, layer.tail_offset),
            *(scoring.left, scoring.right, scoring.query_offset, scoring.scale, scoring.softcap, variant),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            maxnreg=tiling.registers,
        )
        if partials:
            merging = arrays[1], results, plan, sequences, variant, 2048 * merging_warps
            start(merge_pieces, (partials * heads, mergers), *merging, num_warps=merging_warps)

    return launch.doing(work)
