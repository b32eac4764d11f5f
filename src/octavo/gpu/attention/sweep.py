"""Attention's inner loop: an online softmax of one query tile over a range of keys, a block at a time."""

from typing import NamedTuple

import triton
import triton.language as tl

from octavo.gpu.numbers import INFINITY, LOG2_E, LOWEST, invalidate, is_finite, multiply, to_terms
from octavo.gpu.pages import Memory, read_tile


class QueryTile(NamedTuple):
    """What the loop knows of each row of the tile. Keys are numbered by slot, so they count any left padding."""

    queries: tl.tuple  # the result of `to_terms` for the main part of the head's dimension, and for the rest
    scale: tl.tensor  # turns the products of QK into logits
    first_key: tl.tensor  # the row sees the keys from this one up to `stop_key`
    stop_key: tl.tensor
    position: tl.tensor
    softcap: tl.tensor
    slope: tl.tensor  # ALiBi's
    mask: tl.tensor  # a pointer to the row's mask
    mask_stride: tl.tensor
    ranks: tl.tensor  # in a sharded cache, the keys are those of one page in this many, from column `phase` on
    phase: tl.tensor


class KvSource(NamedTuple):
    """Where the loop finds one KV head of one sequence."""

    k: Memory
    v: Memory
    head: tl.tensor
    pages: tl.tensor  # the sequence's row of the table or, if it has only one page, that page
    last_page: tl.tensor  # page numbers are clamped to this, so that a bad one reads nothing outside the pool


class SoftmaxState(NamedTuple):
    row_max: tl.tensor  # each row's highest logit so far
    row_sum: tl.tensor  # the sum of each row's weights, which are relative to `row_max`
    accumulator: tl.tensor  # [rows, value_width], the values summed with those weights


@triton.jit
def _look_up_pages(
    source: KvSource, start: tl.tensor, stop: tl.tensor, PAGE: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """Return the page of the block at `start` or, if a block can span pages, a column with each key's page."""
    if PAGE == 0:
        page = source.pages
    elif PAGE % KEYS == 0:
        page = tl.load(source.pages + start // PAGE, start < stop, 0)
    else:
        columns = (start + tl.arange(0, KEYS)) // PAGE
        page = tl.load(source.pages + columns, columns < tl.cdiv(stop, PAGE), 0)[:, None]
    return page


@triton.jit
def _places_in_pages(start: tl.tensor, PAGE: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """Return each key's place in its page. Each case is written so that the compiler can see the alignment."""
    if PAGE == 0:
        places = start // KEYS * KEYS + tl.arange(0, KEYS)
    elif PAGE % KEYS == 0:
        places = start // KEYS % (PAGE // KEYS) * KEYS + tl.arange(0, KEYS)
    elif KEYS % PAGE == 0:
        places = tl.arange(0, KEYS) % PAGE
    else:
        places = (start // KEYS * KEYS + tl.arange(0, KEYS)) % PAGE
    return places


@triton.jit
def _apply_biases(
    logits: tl.tensor, tile: QueryTile, start: tl.tensor, stop: tl.tensor, VARIANT: tl.constexpr
) -> tl.tensor:
    """Apply the soft cap, ALiBi and the mask to a block's logits [rows, keys], as far as the variant has them."""
    offsets = tl.arange(0, logits.shape[1])
    present = (start + offsets < stop)[None, :]
    if VARIANT.sharded:  # biases depend on a key's position in the whole sequence
        offsets += (start + offsets) // VARIANT.body.page_size * (tile.ranks - 1) * VARIANT.body.page_size
        offsets += tile.phase * VARIANT.body.page_size
    if VARIANT.capped:
        x = logits * (1 / tile.softcap)
        # The exponential form of tanh cancels near 0, where the series does not.
        series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
        logits = tile.softcap * tl.where(tl.abs(x) < 0.2, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
    if VARIANT.sloped:
        distance = (tile.position - start).to(tl.float32)[:, None] - offsets.to(tl.float32)[None, :]
        logits -= tile.slope[:, None] * tl.abs(distance)
    if VARIANT.masked:
        mask = tl.load(tile.mask[:, None] + (start + offsets).to(tl.int64)[None, :] * tile.mask_stride, present, 0)
        if tile.mask.dtype.element_ty == tl.int1:
            logits = tl.where(mask, logits, -INFINITY)
        else:
            mask = mask.to(tl.float32)
            logits = tl.where(mask < LOWEST, mask, logits + mask)  # -inf replaces the logit, and so hides a NaN
    return logits


@triton.jit
def sweep(
    state: SoftmaxState,
    tile: QueryTile,
    source: KvSource,
    first: tl.tensor,
    stop: tl.tensor,
    VARIANT: tl.constexpr,
    LAYOUT: tl.constexpr,
    NAN_SAFE: tl.constexpr,
) -> SoftmaxState:
    """Fold the keys from `first`, which starts a block, up to `stop` into the softmax's state, and return that.

    The quick form has two weaknesses. On tensor cores a weight of 0 does not hide a NaN in a value, and scaling and
    subtracting in one fused multiply-add loses precision in huge logits. `NAN_SAFE` guards against both, slowly.
    """
    KEYS: tl.constexpr = max(VARIANT.keys // 2, 16) if NAN_SAFE else VARIANT.keys
    PAGE: tl.constexpr = LAYOUT.page_size
    MAIN: tl.constexpr = VARIANT.main_width
    row_max, row_sum, accumulator = state
    # Every row sees the keys between these two, so blocks that lie there need no causal or window mask.
    shared_first = tl.max(tile.first_key, 0)
    shared_stop = tl.min(tile.stop_key, 0)
    # Looking up a page one block early lets every stage of the pipeline hold keys, rather than page numbers.
    upcoming = _look_up_pages(source, first, stop, PAGE, KEYS)
    for start in tl.range(first, stop, KEYS, num_stages=1 if NAN_SAFE else None):
        page = tl.minimum(upcoming.to(tl.uint32), source.last_page.to(tl.uint32))
        upcoming = _look_up_pages(source, start + KEYS, stop, PAGE, KEYS)
        keys = start + tl.arange(0, KEYS)
        places = _places_in_pages(start, PAGE, KEYS)
        present = stop - start

        k = read_tile(source.k, LAYOUT.keys, page, source.head, places, present, 0, MAIN, VARIANT.heads, 0)
        logits = multiply(tile.queries[0], tl.trans(k), tl.zeros((VARIANT.rows, KEYS), tl.float32))
        if VARIANT.rest_width:
            rest = read_tile(
                source.k, LAYOUT.keys, page, source.head, places, present, MAIN, VARIANT.rest_width, VARIANT.heads, 0
            )
            logits = multiply(tile.queries[1], tl.trans(rest), logits)

        if VARIANT.biased or NAN_SAFE:
            logits = _apply_biases(logits * tile.scale[:, None], tile, start, stop, VARIANT)
        if NAN_SAFE or (start < shared_first) | (start + KEYS > shared_stop):
            visible = (keys[None, :] >= tile.first_key[:, None]) & (keys[None, :] < tile.stop_key[:, None])
            logits = tl.where(visible, logits, -INFINITY)
        if VARIANT.biased or NAN_SAFE:
            new_max = tl.maximum(row_max, tl.max(logits, 1))
            weights = tl.exp2((logits - new_max[:, None]) * VARIANT.unit)
        else:
            new_max = tl.maximum(row_max, tl.max(logits, 1) * tile.scale)
            weights = tl.exp2(logits * tile.scale[:, None] - new_max[:, None])
        rescale = tl.exp2((row_max - new_max) * VARIANT.unit)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(weights, 1)

        if VARIANT.values_in_keys:
            v = k
        else:
            v = read_tile(
                source.v, LAYOUT.values, page, source.head, places, present, 0, VARIANT.value_width, VARIANT.heads, PAGE
            )
        if NAN_SAFE:  # a value that is not finite becomes 0, and a NaN weight tells just the rows that see it
            finite = is_finite(v)
            weights = invalidate(weights, (tl.min(finite.to(tl.int32), 1) == 0)[None, :] & (logits > -INFINITY))
            v = tl.where(finite, v, tl.zeros_like(v))
        accumulator = multiply(to_terms(weights, v.dtype, VARIANT.exact_values), v, accumulator * rescale[:, None])
    return SoftmaxState(row_max, row_sum, accumulator)
