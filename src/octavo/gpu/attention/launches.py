"""The three kernels of an attention call: one plans the KV splits, one attends to each, and one merges them."""

from typing import Any, NamedTuple

import torch

from octavo.devices import DeviceArray
from octavo.gpu.attention.kernel import Results, attend_kv_split
from octavo.gpu.attention.merging import merge_kv_splits
from octavo.gpu.attention.variants import NARROW_ROWS, Case, variant_for
from octavo.gpu.batches import DeviceBatch, make_plan, most_partials
from octavo.gpu.launch import DeviceLaunch, Memo, chip_of, start
from octavo.gpu.pages import Paged, Spacing
from octavo.gpu.rows import rows_of
from octavo.scoring import Scoring

_MERGED_PER_WARP = 2048  # how many elements of the partial results a warp loads together


class LayerPages(NamedTuple):
    """The pages that a call reads."""

    keys: Paged
    values: Paged
    tail: tuple[Spacing, Spacing] | None = None  # in an int8 cache, the spacings of an open page's keys and values
    tail_offset: int = 0  # where this layer starts in a sequence's open page, in bytes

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
    """Whether the values are the first columns of the keys, as in MLA."""
    k, v = keys.memory.data, values.memory.data
    return k.data_ptr() == v.data_ptr() and k.stride() == v.stride() and k.dtype == v.dtype and values.dim <= keys.dim


def _biases(scoring: Scoring, rows: tuple[int, ...], sequences: int) -> tuple:
    """Return the kernel's `mask`, `slopes` and `sinks`. `rows` is the queries' shape without its last axis."""
    mask: Any = scoring.mask
    slopes: Any = scoring.slopes
    sinks: Any = scoring.sinks
    return (
        None if mask is None else rows_of(mask.tensor, (*rows, mask.shape[-1])),
        None if slopes is None else rows_of(slopes.tensor[..., None], (sequences, rows[-1], 1)),
        None if sinks is None else rows_of(sinks.tensor[:, None]),
    )


def _case(queries: DeviceArray, layer: LayerPages, batch: DeviceBatch, scoring: Scoring, most_tokens: int) -> Case:
    keys, values = layer.keys, layer.values
    group = queries.shape[-2] // layer.heads
    return Case(
        heads=keys.heads,
        group=group,
        key_dim=keys.dim,
        value_dim=values.dim,
        page_size=0 if batch.columns == 1 else keys.page_size,
        key_spacing=keys.spacing,
        value_spacing=values.spacing,
        tail=layer.tail,
        values_in_keys=_values_in_keys(keys, values),
        query_type=queries.tensor.dtype,
        key_type=keys.memory.data.dtype,
        value_type=values.memory.data.dtype,
        many_rows=most_tokens * group > NARROW_ROWS,
        biased=scoring.biased,
        capped=bool(scoring.softcap),
        sloped=scoring.slopes is not None,
        mask_bytes=0 if scoring.mask is None else scoring.mask.dtype.itemsize,
        sharded=batch.table.shards is not None,
    )


def _most_tiles(batch: DeviceBatch, tokens: int, group: int, rows: int) -> int:
    """Return the most query tiles of `rows` rows that one KV head can have, however the tokens are shared out."""
    sequences = len(batch.vectors.lengths)
    if batch.vectors.counts is None:
        return sequences * -(-tokens // sequences * group // rows)
    return min(tokens * group // rows + sequences + 1, tokens * -(-group // rows))


def fill(
    launch: DeviceLaunch,
    queries: DeviceArray,
    out: DeviceArray,
    lse: DeviceArray | None,
    layer: LayerPages,
    batch: DeviceBatch,
    scoring: Scoring,
) -> DeviceLaunch:
    """Give `launch` its work. The grids follow from shapes alone, so some programs find nothing to do."""
    keys, values = layer.keys, layer.values
    chip = chip_of(launch.device)
    heads = keys.heads
    group = queries.shape[-2] // heads
    sequences = len(batch.vectors.lengths)
    tokens = queries.size // (heads * group * keys.dim)
    slots = min(batch.columns * keys.page_size if keys.page_count else 0, scoring.mask_keys)

    # This guess at the most new tokens of one sequence only chooses a tiling, and any tiling gives the right result.
    most_tokens = tokens // sequences if batch.vectors.counts is None else max(tokens - sequences, 0) + 1
    variant, tiling = variant_for(_case(queries, layer, batch, scoring, most_tokens), chip)
    tiles = _most_tiles(batch, tokens, group, tiling.rows)
    room = max(1, chip.processors * tiling.resident // heads)  # how many items can run at once
    if sequences == 1 and tiles > most_partials(room):  # a long prompt has work enough without splitting
        room = 0
    partials = most_partials(room)

    mergers = max(1, min(most_tokens * group, tiling.rows) // 4)  # programs for each partial
    merging_warps = 4 if room > 16 * sequences else 1  # small programs end sooner, unless tiles have many splits
    query_rows = rows_of(queries.tensor)
    out_rows = rows_of(out.tensor)
    mask, slopes, sinks = _biases(scoring, queries.shape[:-1], sequences)

    def work(memo: Memo) -> None:
        plan = make_plan(memo, batch.vectors, tokens, slots, scoring.left + scoring.right, room, group, tiling.rows)
        partial_rows = partials * heads * tiling.rows
        scratch = plan.new_empty(partial_rows * (values.dim + 1), dtype=torch.float32)  # the LSEs, then the outputs
        results = Results(
            lse=None if lse is None else lse.tensor, partials=scratch[partial_rows:], partial_lses=scratch
        )
        table, row_stride = batch.contiguous_table()
        start(
            attend_kv_split,
            ((tiles + partials) * heads,),
            query_rows,
            out_rows,
            results,
            mask,
            slopes,
            sinks,
            keys.memory,
            values.memory,
            table,
            plan,
            sequences,
            row_stride,
            keys.page_count,
            layer.tail_offset,
            scoring.left,
            scoring.right,
            scoring.query_offset,
            scoring.scale,
            scoring.softcap,
            variant,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            maxnreg=tiling.registers,
        )
        if partials:
            grid = partials * heads, mergers
            elements = _MERGED_PER_WARP * merging_warps
            start(merge_kv_splits, grid, out_rows, results, plan, sequences, variant, elements, num_warps=merging_warps)

    return launch.doing(work)
