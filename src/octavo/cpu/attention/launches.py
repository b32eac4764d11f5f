"""The launches of one attention call."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from octavo.cpu.attention.arguments import MOST_QUERY_TILE_ROWS, AttentionJob, KvSplit, Plan, QueryTile, ScoreOptions
from octavo.cpu.attention.attention_mass import attention_mass_launch
from octavo.cpu.attention.kernel import attend_splits, scratch_bytes
from octavo.cpu.attention.plan import plan_attention
from octavo.cpu.attention.scratch import BAND_ROWS
from octavo.cpu.kv.batches import AnyBatch
from octavo.cpu.kv.pages import AnyPages
from octavo.cpu.rowwise.rows import NO_ROWS, rows_of
from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import Launch, check_launch, planned_launch
from octavo.cpu.runtime.memory import CACHE_LINE, address_of, round_up, workspace
from octavo.formats import F32, I64
from octavo.scoring import Scoring

_PARTIAL_BYTES = 64 << 20  # tiles are not split beyond this, so memory never grows with queries times keys
_SPARE_SPLITS_PER_THREAD = 64
_TILES_PER_THREAD = 4  # tiles shrink, down to one band, until a call has this many


def _pack_options(scoring: Scoring, row_shape: tuple[int, ...] = (), sequences: int = 0) -> bytes:
    """`row_shape` is the shape of the queries, less their last axis. Only a mask and slopes need the last two."""
    mask: Any = scoring.mask
    slopes: Any = scoring.slopes
    sinks: Any = scoring.sinks
    return ScoreOptions.pack(
        scale=scoring.scale,
        softcap=scoring.softcap,
        biased=scoring.biased,
        left=scoring.left,
        right=scoring.right,
        query_offset=scoring.query_offset,
        mask_keys=scoring.mask_keys,
        mask=NO_ROWS if mask is None else rows_of(mask, (*row_shape, mask.shape[-1])),
        slopes=NO_ROWS if slopes is None else rows_of(slopes[..., None], (sequences, row_shape[-1], 1)),
        sinks=NO_ROWS if sinks is None else rows_of(sinks[:, None]),
    )


_pack_options_without_arrays: Any = lru_cache(maxsize=64)(_pack_options)


class _Sizes(NamedTuple):
    """What follows from a call's shapes. Offsets are in bytes from the workspace's start, where its `Extent` is."""

    threads: int
    tile_rows: int
    spare_splits: int
    tiles_at: int
    splits_at: int
    first_splits_at: int
    partials_at: int
    workspace_bytes: int
    scratch_bytes: int


@lru_cache(maxsize=256)
def _sizes(rows: int, heads_of_sequences: int, threads: int, key_dim: int, value_dim: int) -> _Sizes:
    wanted_rows = min(MOST_QUERY_TILE_ROWS, rows // (_TILES_PER_THREAD * threads))
    tile_rows = BAND_ROWS * max(1, wanted_rows // BAND_ROWS)
    most_tiles = rows // tile_rows + heads_of_sequences  # each head of each sequence may end in a short tile
    spare_splits = _SPARE_SPLITS_PER_THREAD * threads
    most_splits = most_tiles + spare_splits
    splits_at = CACHE_LINE + most_tiles * QueryTile.size
    first_splits_at = splits_at + most_splits * KvSplit.size
    partials_at = round_up(first_splits_at + (most_splits + 1) * I64.bytes, CACHE_LINE)
    return _Sizes(
        threads=threads,
        tile_rows=tile_rows,
        spare_splits=spare_splits,
        tiles_at=CACHE_LINE,
        splits_at=splits_at,
        first_splits_at=first_splits_at,
        partials_at=partials_at,
        workspace_bytes=partials_at + _PARTIAL_BYTES,
        scratch_bytes=scratch_bytes(min(rows, MOST_QUERY_TILE_ROWS), key_dim, value_dim),
    )


@lru_cache(maxsize=256)
def _pack_plan(start: int, sizes: _Sizes) -> bytes:
    """A `Plan` for the workspace at the address `start`."""
    return Plan.pack(
        extent=start,
        tiles=start + sizes.tiles_at,
        splits=start + sizes.splits_at,
        first_splits=start + sizes.first_splits_at,
        spare_splits=sizes.spare_splits,
        partials=start + sizes.partials_at,
        partial_floats=_PARTIAL_BYTES // F32.bytes,
        tile_rows=sizes.tile_rows,
        threads=sizes.threads,
    )


def launches(
    queries: np.ndarray,
    out: np.ndarray,
    lse: np.ndarray | None,
    pages: AnyPages,
    batch: AnyBatch,
    layer: int,
    scoring: Scoring,
    attention_mass: tuple[np.ndarray, int] | None = None,
) -> list[Launch]:
    """Attend `queries` [..., query heads, key_dim] to one layer of the batch's pages, and write `out` and `lse`.

    `attention_mass` asks for sums of the softmax's weights too. It is an array for them, and how many keys share each
    sum, as `attention_mass_launch` takes them.
    """
    query_heads = queries.shape[-2]
    rows = queries.size // pages.key_dim
    heads = max(pages.heads, batch.head_groups)  # query heads that have selected different pages cannot share a tile
    sizes = _sizes(rows, batch.most_sequences * heads, thread_count(), pages.key_dim, pages.value_dim)
    space = workspace(sizes.workspace_bytes)
    if scoring.mask is None and scoring.slopes is None and scoring.sinks is None:
        options = _pack_options_without_arrays(scoring)
    else:
        options = _pack_options(scoring, queries.shape[:-1], batch.most_sequences)
    call = AttentionJob.pack(
        queries=rows_of(queries),
        out=rows_of(out),
        lse=0 if lse is None else address_of(lse),
        tokens=rows // query_heads,
        heads=heads,
        group=query_heads // heads,
        tables_by_head=batch.head_groups > 1,
        layer=layer,
        pages=pages.record,
        batch=batch.address,
        options=options,
        plan=_pack_plan(space.address, sizes),
    )
    arrays = queries, out, lse, pages, batch, scoring, space
    formats = pages.formats_for(query_heads // pages.heads)
    result = [
        *batch.launches,
        check_launch(
            plan_attention.address(), call, arrays, partial(batch.explain, layer), scratch=sizes.scratch_bytes
        ),
        planned_launch(attend_splits.address(formats), call, arrays, space.address, scratch=sizes.scratch_bytes),
    ]
    if attention_mass is not None:
        sums, bucket_keys = attention_mass
        result.append(attention_mass_launch(call, pages, sums, bucket_keys))
    return result
