"""The launches of one attention call."""

from functools import lru_cache, partial
from typing import Any

import numpy as np

from octavo.cpu.attention.arguments import MOST_UNIT_ROWS, Attention, Options, Piece, Plan, Unit
from octavo.cpu.attention.attention_mass import masses_launch
from octavo.cpu.attention.kernel import attend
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

_PARTIAL_BYTES = 64 << 20  # units are not split beyond this, so memory never grows with queries times keys
_SPARE_PIECES_PER_THREAD = 64


def _pack_options(scoring: Scoring, rows: tuple[int, ...] = (), sequences: int = 0) -> bytes:
    """`rows` is the shape of the queries, less their last axis."""
    arrays: tuple[Any, ...] = scoring.mask, scoring.slopes, scoring.sinks
    mask, slopes, sinks = arrays
    return Options.pack(
        *(scoring.scale, scoring.softcap, scoring.biased, scoring.left, scoring.right, scoring.query_offset),
        scoring.mask_keys,
        NO_ROWS if mask is None else rows_of(mask, (*rows, mask.shape[-1])),
        NO_ROWS if slopes is None else rows_of(slopes[..., None], (sequences, rows[-1], 1)),
        NO_ROWS if sinks is None else rows_of(sinks[:, None]),
    )


_pack_numbers: Any = lru_cache(maxsize=64)(_pack_options)


@lru_cache(maxsize=256)
def _plan_offsets(rows: int, heads_of_sequences: int, threads: int) -> tuple[int, int, int, int]:
    """The rows in a unit, and where the pieces, the items and the partial states start in the workspace."""
    unit_rows = BAND_ROWS * max(1, min(MOST_UNIT_ROWS, rows // (4 * threads)) // BAND_ROWS)
    units = rows // unit_rows + heads_of_sequences
    pieces_at = CACHE_LINE + units * Unit.size
    pieces = units + _SPARE_PIECES_PER_THREAD * threads
    items_at = pieces_at + pieces * Piece.size
    return unit_rows, pieces_at, items_at, round_up(items_at + (pieces + 1) * I64.bytes, CACHE_LINE)


def launches(
    queries: np.ndarray,
    out: np.ndarray,
    lse: np.ndarray | None,
    pages: AnyPages,
    batch: AnyBatch,
    layer: int,
    scoring: Scoring,
    masses: tuple[np.ndarray, int] | None = None,
) -> list[Launch]:
    """`masses` is an array for the sums of the softmax's weights, and how many keys share each."""
    heads, rows, threads = queries.shape[-2], queries.size // pages.key_dim, thread_count()
    unit_heads = max(pages.heads, batch.head_groups)
    unit_rows, pieces_at, items_at, partials_at = _plan_offsets(rows, batch.most_sequences * unit_heads, threads)
    space = workspace(partials_at + _PARTIAL_BYTES)
    start = space.address
    plan = Plan.pack(
        start,
        start + CACHE_LINE,
        start + pieces_at,
        start + items_at,
        _SPARE_PIECES_PER_THREAD * threads,
        start + partials_at,
        _PARTIAL_BYTES // F32.bytes,
        unit_rows,
        threads,
    )
    if scoring.mask is scoring.slopes is scoring.sinks is None:
        options = _pack_numbers(scoring)
    else:
        options = _pack_options(scoring, queries.shape[:-1], batch.most_sequences)
    lse_address = 0 if lse is None else address_of(lse)
    call = Attention.pack(
        *(rows_of(queries), rows_of(out), lse_address, rows // heads, unit_heads, heads // unit_heads),
        *(batch.head_groups > 1, layer, pages.record, batch.address, options, plan),
    )
    arrays = queries, out, lse, pages, batch, scoring, space
    return [
        *batch.launches,
        check_launch(plan_attention.address(), call, arrays, partial(batch.explain, layer)),
        planned_launch(attend.address(pages.formats_for(heads // pages.heads)), call, arrays, start),
        *([masses_launch(call, pages, *masses)] if masses else []),
    ]
