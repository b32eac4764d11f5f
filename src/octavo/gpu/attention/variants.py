"""The constants that the attention kernel is compiled for, and the choice of tile sizes that suit them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from octavo.gpu.launch import Chip
from octavo.gpu.numbers import LOG2_E, Constants, tile_width
from octavo.gpu.pages import Spacing

NARROW_ROWS = 16  # the fewest rows that tensor cores take


@dataclass(frozen=True, eq=False)
class Layout(Constants):
    page_size: int  # or 0 if each sequence has one page, so that dense caches of every length share a kernel
    keys: Spacing
    values: Spacing


@dataclass(frozen=True, eq=False)
class Variant(Constants):
    """Everything that one compiled attention kernel is specialised on."""

    heads: int  # KV heads
    group: int  # query heads for each KV head
    key_dim: int
    value_dim: int
    body: Layout  # the layout of the pages
    tail: Layout | None  # the layout of an int8 cache's open pages
    rows: int  # the rows in a query tile
    keys: int  # the keys in a block
    main_width: int  # keys are read in two parts, so that 576 dimensions cost 512 + 64 and not 1,024
    rest_width: int
    value_width: int
    values_in_keys: bool  # whether the keys' main part serves as the values
    exact_keys: bool  # whether QK takes two f16 terms for each fp32 query, so as not to round it
    exact_values: bool  # whether PV does the same for the weights
    biased: bool  # whether the logits need more than a positive scale
    capped: bool  # whether there is a soft cap
    sloped: bool  # whether there are ALiBi slopes
    masked: bool
    sharded: bool
    unit: float  # the factor that takes logits to base 2; unless they are biased, the scale has done that already


class Case(NamedTuple):
    """The facts about a call that decide its `Variant` and its `Tiling`."""

    heads: int
    group: int
    key_dim: int
    value_dim: int
    page_size: int  # as in a `Layout`
    key_spacing: Spacing
    value_spacing: Spacing
    tail: tuple[Spacing, Spacing] | None
    values_in_keys: bool
    query_type: torch.dtype
    key_type: torch.dtype
    value_type: torch.dtype
    many_rows: bool  # whether a sequence may have more than `NARROW_ROWS` rows
    biased: bool
    capped: bool
    sloped: bool
    mask_bytes: int  # the size of an element of the mask; or 0 if there is no mask
    sharded: bool = False


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int  # the depth of the software pipeline
    resident: int  # how many programs run on one multiprocessor at once
    registers: int | None = None  # a cap for each thread, to make room for those programs


def _key_widths(dim: int) -> tuple[int, int]:
    """Return the widths of the keys' main part and of the rest. The rest is 0 if two parts would save nothing."""
    whole = tile_width(dim)
    rest = tile_width(dim - whole // 2)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def _shared_bytes(case: Case, chip: Chip, key_width: int, value_width: int, tiling: Tiling) -> int:
    """Estimate the shared memory that Triton will give one program. `value_width` is 0 if no values are read."""
    rows, keys = tiling.rows, tiling.keys
    key_bytes = case.key_type.itemsize
    block = keys * (key_width * key_bytes + value_width * case.value_type.itemsize + rows * case.mask_bytes)
    queries = rows * key_width * max(key_bytes, case.query_type.itemsize)
    dequantised_blocks = 1 if case.tail else 0
    if rows >= 64 and chip.generation >= 9:  # wgmma reads shared memory itself, so codes are dequantised into it
        return block * (tiling.stages + dequantised_blocks) + queries
    return block * (max(tiling.stages - 1, 1) + dequantised_blocks) + queries + rows * keys * 4


def _choices(case: Case, chip: Chip, key_width: int, value_width: int) -> Iterator[Tiling]:
    """Yield the tilings to try, the fastest first, as measured on an H100."""
    is_half = case.key_type.itemsize <= 2 and case.value_type.itemsize <= 2
    if case.many_rows and is_half and 3 * 64 * key_width * case.query_type.itemsize <= chip.shared_bytes:
        rows, warps, most_resident = (64, 4, 2) if value_width <= 256 else (32, 8, 1)
        if chip.generation >= 9 and not case.biased:
            if value_width == 256:
                yield Tiling(rows=128, keys=64, warps=8, stages=2, resident=1)
            elif value_width < 256 and (case.key_spacing.interleaved or (value_width <= 64 and case.page_size % 64)):
                # These keys' addresses cost much to work out, so more rows share that cost.
                stages = 2 if value_width > 64 else 3
                yield Tiling(rows=128, keys=64, warps=8, stages=stages, resident=2, registers=128)
    elif case.tail:  # dequantising makes decode compute-bound, and few warps waste the least arithmetic
        rows = NARROW_ROWS
        warps = min(max(value_width // 64, 1), 8)
        most_resident = 8 // warps
    else:
        rows = NARROW_ROWS
        warps, most_resident = (4, 3) if value_width <= 512 else (8, 1)
        if is_half and case.key_spacing.interleaved and case.page_size == 16 and value_width <= 128:
            yield Tiling(rows, keys=16, warps=2, stages=4, resident=6)  # a block is a page, and so is read in order
        elif is_half and value_width <= 64:
            yield Tiling(rows, keys=64, warps=warps, stages=4, resident=4)
    for resident in range(most_resident, 0, -1):
        for keys in (64, 32) if is_half else (32,):
            yield Tiling(rows, keys, warps, stages=3, resident=resident)
    for stages in 3, 2, 1:
        yield Tiling(rows, keys=16, warps=warps, stages=stages, resident=1)


def _tiling(case: Case, chip: Chip, key_width: int, value_width: int, values_in_keys: bool) -> Tiling:
    """Return the first tiling that fits shared memory and keeps each block within one int8 page, or else the last."""
    read_value_width = 0 if values_in_keys else value_width
    for tiling in _choices(case, chip, key_width, value_width):
        needed = tiling.resident * _shared_bytes(case, chip, key_width, read_value_width, tiling)
        spans_int8_pages = case.tail is not None and case.page_size % tiling.keys != 0
        if needed <= chip.shared_bytes and not spans_int8_pages:
            break
    return tiling


@cache
def variant_for(case: Case, chip: Chip) -> tuple[Variant, Tiling]:
    main_width, rest_width = _key_widths(case.key_dim)
    value_width = tile_width(case.value_dim)
    if case.many_rows:
        # Triton 3.6's assembler, ptxas 12.8, can give Hopper's product a wrong address for narrower values
        # that reuse the shared memory of the keys' second part.
        value_width = max(value_width, 64)
    values_in_keys = case.values_in_keys and value_width == main_width
    tiling = _tiling(case, chip, main_width + rest_width, value_width, values_in_keys)
    fp32_queries = case.query_type == torch.float32
    variant = Variant(
        heads=case.heads,
        group=case.group,
        key_dim=case.key_dim,
        value_dim=case.value_dim,
        body=Layout(case.page_size, case.key_spacing, case.value_spacing),
        tail=None if case.tail is None else Layout(0, *case.tail),
        rows=tiling.rows,
        keys=tiling.keys,
        main_width=main_width,
        rest_width=rest_width,
        value_width=value_width,
        values_in_keys=values_in_keys,
        exact_keys=fp32_queries and case.key_type == torch.float16,
        exact_values=fp32_queries and case.value_type == torch.float16,
        biased=case.biased,
        capped=case.capped,
        sloped=case.sloped,
        masked=bool(case.mask_bytes),
        sharded=case.sharded,
        unit=LOG2_E.value if case.biased else 1.0,
    )
    return variant, tiling
