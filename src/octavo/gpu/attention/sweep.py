"""The inner loop: one tile of rows, against a run of keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from octavo.gpu.numbers import INFINITY, LOG2_E, LOWEST, invalidate, is_finite, multiply, split
from octavo.gpu.pages import Memory, read_tile


class Tile(NamedTuple):
    """What the loop knows of each row. Keys are numbered by slot, so they count any left padding."""

    queries: tl.tuple  # a `split` for each part of the keys
    scale: tl.tensor  # from products to logits
    first_key: tl.tensor
    stop_key: tl.tensor
    position: tl.tensor
    softcap: tl.tensor
    slope: tl.tensor
    mask: tl.tensor  # pointers
    mask_stride: tl.tensor
    ranks: tl.tensor  # in a sharded cache, the keys are those of one page in this many, from column `phase` on
    phase: tl.tensor


class Source(NamedTuple):
    k: Memory
    v: Memory
    head: tl.tensor
    pages: tl.tensor  # the sequence's row of the table or, if it has only one page, that page
    last_page: tl.tensor


class State(NamedTuple):
    reference: tl.tensor  # the highest logit so far
    total: tl.tensor  # of the weights
    sums: tl.tensor


@triton.jit
def _look_up(source: Source, start: tl.tensor, stop: tl.tensor, PAGE: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """A block's page, or a column with each key's."""
    if PAGE == 0:
        page = source.pages
    elif PAGE % KEYS == 0:
        page = tl.load(source.pages + start // PAGE, start < stop, 0)
    else:
        columns = (start + tl.arange(0, KEYS)) // PAGE
        page = tl.load(source.pages + columns, columns < tl.cdiv(stop, PAGE), 0)[:, None]
    return page


@triton.jit
def _places(start: tl.tensor, PAGE: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """Of a block's keys in their pages, in forms whose alignment the compiler can see."""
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
def _bias(logits: tl.tensor, tile: Tile, start: tl.tensor, stop: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    steps = tl.arange(0, logits.shape[1])
    present = (start + steps < stop)[None, :]
    if VARIANT.sharded:
        steps += (start + steps) // VARIANT.body.page_size * (tile.ranks - 1) * VARIANT.body.page_size
        steps += tile.phase * VARIANT.body.page_size
    if VARIANT.capped:
        x = logits * (1 / tile.softcap)
        # The exponential form of tanh cancels near 0, where the series does not.
        series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
        logits = tile.softcap * tl.where(tl.abs(x) < 0.2, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
    if VARIANT.sloped:
        distance = (tile.position - start).to(tl.float32)[:, None] - steps.to(tl.float32)[None, :]
        logits -= tile.slope[:, None] * tl.abs(distance)
    if VARIANT.masked:
        mask = tl.load(tile.mask[:, None] + (start + steps).to(tl.int64)[None, :] * tile.mask_stride, present, 0)
        if tile.mask.dtype.element_ty == tl.int1:
            logits = tl.where(mask, logits, -INFINITY)
        else:
            mask = mask.to(tl.float32)
            logits = tl.where(mask < LOWEST, mask, logits + mask)  # chosen, not added, to hide a NaN
    return logits


@triton.jit
def sweep(
    state: State,
    tile: Tile,
    source: Source,
    first: tl.tensor,
    stop: tl.tensor,
    VARIANT: tl.constexpr,
    LAYOUT: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> State:
    """Add the keys from `first`, which starts a block, to `stop`.

    A weight of 0 does not hide a NaN from the tensor cores, and a fused multiply and subtract blurs huge logits.
    `CAREFUL` guards against both, slowly.
    """
    KEYS: tl.constexpr = max(VARIANT.keys // 2, 16) if CAREFUL else VARIANT.keys
    PAGE: tl.constexpr = LAYOUT.page_size
    MAIN: tl.constexpr = VARIANT.main_width
    reference, total, sums = state
    shared_first, shared_stop = tl.max(tile.first_key, 0), tl.min(tile.stop_key, 0)
    # Looking up a page one block early lets every stage of the pipeline hold keys, rather than page numbers.
    upcoming = _look_up(source, first, stop, PAGE, KEYS)
    for start in tl.range(first, stop, KEYS, num_stages=1 if CAREFUL else None):
        page = tl.minimum(upcoming.to(tl.uint32), source.last_page.to(tl.uint32))
        upcoming = _look_up(source, start + KEYS, stop, PAGE, KEYS)
        keys, block = start + tl.arange(0, KEYS), (page, source.head, _places(start, PAGE, KEYS), stop - start)

        k = read_tile(source.k, LAYOUT.keys, *block, 0, MAIN, VARIANT.heads, 0)
        logits = multiply(tile.queries[0], tl.trans(k), tl.zeros((VARIANT.rows, KEYS), tl.float32))
        if VARIANT.rest_width:
            rest = read_tile(source.k, LAYOUT.keys, *block, MAIN, VARIANT.rest_width, VARIANT.heads, 0)
            logits = multiply(tile.queries[1], tl.trans(rest), logits)

        if VARIANT.biased or CAREFUL:
            logits = _bias(logits * tile.scale[:, None], tile, start, stop, VARIANT)
        if CAREFUL or (start < shared_first) | (start + KEYS > shared_stop):
            visible = (keys[None, :] >= tile.first_key[:, None]) & (keys[None, :] < tile.stop_key[:, None])
            logits = tl.where(visible, logits, -INFINITY)
        if VARIANT.biased or CAREFUL:
            highest = tl.maximum(reference, tl.max(logits, 1))
            weights = tl.exp2((logits - highest[:, None]) * VARIANT.unit)
        else:
            highest = tl.maximum(reference, tl.max(logits, 1) * tile.scale)
            weights = tl.exp2(logits * tile.scale[:, None] - highest[:, None])
        decay = tl.exp2((reference - highest) * VARIANT.unit)
        reference, total = highest, total * decay + tl.sum(weights, 1)

        if VARIANT.values_in_keys:
            v = k
        else:
            v = read_tile(source.v, LAYOUT.values, *block, 0, VARIANT.value_width, VARIANT.heads, PAGE)
        if CAREFUL:
            finite = is_finite(v)
            weights = invalidate(weights, (tl.min(finite.to(tl.int32), 1) == 0)[None, :] & (logits > -INFINITY))
            v = tl.where(finite, v, tl.zeros_like(v))
        sums = multiply(split(weights, v.dtype, VARIANT.exact_values), v, sums * decay[:, None])
    return State(reference, total, sums)
