"""What the attention kernel is compiled for, and the tile sizes that suit it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from octavo.gpu.launch import Chip
from octavo.gpu.numbers import LOG2_E, Constants, tile_width
from octavo.gpu.pages import Spacing

NARROW_ROWS = 16  # the fewest that tensor cores take


@dataclass(frozen=True, eq=False)
class Layout(Constants):
    page_size: int  # or 0 if each sequence has one page, so that dense caches of every length share a kernel
    keys: Spacing
    values: Spacing


@dataclass(frozen=True, eq=False)
class Variant(Constants):
    heads: int  # of keys
    group: int
    key_dim: int
    value_dim: int
    body: Layout
    tail: Layout | None  # of the open pages of an int8 cache
    rows: int
    keys: int  # in a block
    main_width: int  # keys are read in two parts, so that 576 dimensions cost 512 + 64 and not 1,024
    rest_width: int
    value_width: int
    values_in_keys: bool  # the main part serves as the values
    exact_keys: bool  # fp32 queries are not rounded for these products
    exact_values: bool
    biased: bool  # scores need more than a positive scale
    capped: bool
    sloped: bool
    masked: bool
    sharded: bool
    unit: float  # takes logits to base 2, which they are in already unless they are biased


class Case(NamedTuple):
    heads: int
    group: int
    dims: tuple[int, int]
    page_size: int  # as in a `Layout`
    spacings: tuple[Spacing, Spacing]
    tail: tuple[Spacing, Spacing] | None
    values_in_keys: bool
    query_type: torch.dtype
    stored_types: tuple[torch.dtype, torch.dtype]
    many_rows: bool  # a sequence may have more than a narrow tile's
    biased: bool
    capped: bool
    sloped: bool
    mask_bytes: int  # of an element; or 0
    sharded: bool = False


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # programs on one processor
    registers: int | None = None  # a cap for each thread, to make room for those programs


def _key_widths(dim: int) -> tuple[int, int]:
    whole = tile_width(dim)
    rest = tile_width(dim - whole // 2)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def _shared_bytes(case: Case, chip: Chip, widths: tuple[int, int], rows: int, keys: int, stages: int) -> int:
    """About what Triton will need. `widths` are those of the keys and of the values that are read."""
    key_bytes, value_bytes = (dtype.itemsize for dtype in case.stored_types)
    block = keys * (widths[0] * key_bytes + widths[1] * value_bytes + rows * case.mask_bytes)
    queries = rows * widths[0] * max(key_bytes, case.query_type.itemsize)
    if rows >= 64 and chip.generation >= 9:  # the product reads shared memory itself, so codes are decoded into it
        return block * (stages + bool(case.tail)) + queries
    return block * (max(stages - 1, 1) + bool(case.tail)) + queries + rows * keys * 4


def _choices(case: Case, chip: Chip, key_width: int, value_width: int) -> Iterator[Tiling]:
    """The best first, as measured on an H100."""
    is_half = all(dtype.itemsize <= 2 for dtype in case.stored_types)
    if case.many_rows and is_half and 3 * 64 * key_width * case.query_type.itemsize <= chip.shared_bytes:
        rows, warps, most_resident = (64, 4, 2) if value_width <= 256 else (32, 8, 1)
        if chip.generation >= 9 and not case.biased:
            if value_width == 256:
                yield Tiling(128, 64, 8, 2, 1)
            elif value_width < 256 and (case.spacings[0].interleaved or (value_width <= 64 and case.page_size % 64)):
                yield Tiling(128, 64, 8, 2 if value_width > 64 else 3, 2, 128)  # more rows share the addressing
    elif case.tail:  # decoding codes is work for the processor, and few warps waste the least of that
        rows, warps = NARROW_ROWS, min(max(value_width // 64, 1), 8)
        most_resident = 8 // warps
    else:
        rows, (warps, most_resident) = NARROW_ROWS, (4, 3) if value_width <= 512 else (8, 1)
        if is_half and case.spacings[0].interleaved and case.page_size == 16 and value_width <= 128:
            yield Tiling(rows, 16, 2, 4, 6)  # a block is a page, and so is read in order
        elif is_half and value_width <= 64:
            yield Tiling(rows, 64, warps, 4, 4)
    for resident in range(most_resident, 0, -1):
        for keys in (64, 32) if is_half else (32,):
            yield Tiling(rows, keys, warps, 3, resident)
    for stages in 3, 2, 1:
        yield Tiling(rows, 16, warps, stages, 1)


def _tiling(case: Case, chip: Chip, key_width: int, value_width: int, values_in_keys: bool) -> Tiling:
    widths = key_width, 0 if values_in_keys else value_width
    for tiling in _choices(case, chip, key_width, value_width):
        needed = tiling.resident * _shared_bytes(case, chip, widths, tiling.rows, tiling.keys, tiling.stages)
        if needed <= chip.shared_bytes and not (case.tail and case.page_size % tiling.keys):
            break
    return tiling


@cache
def variant_for(case: Case, chip: Chip) -> tuple[Variant, Tiling]:
    (main_width, rest_width), value_width = _key_widths(case.dims[0]), tile_width(case.dims[1])
    if case.many_rows:
        # Triton 3.6's assembler, ptxas 12.8, can give Hopper's product a wrong address for narrower values
        # that reuse the shared memory of the keys' second part.
        value_width = max(value_width, 64)
    values_in_keys = case.values_in_keys and value_width == main_width
    tiling = _tiling(case, chip, main_width + rest_width, value_width, values_in_keys)
    exact = [case.query_type == torch.float32 and dtype == torch.float16 for dtype in case.stored_types]
    variant = Variant(
        heads=case.heads,
        group=case.group,
        key_dim=case.dims[0],
        value_dim=case.dims[1],
        body=Layout(case.page_size, *case.spacings),
        tail=case.tail and Layout(0, *case.tail),
        rows=tiling.rows,
        keys=tiling.keys,
        main_width=main_width,
        rest_width=rest_width,
        value_width=value_width,
        values_in_keys=values_in_keys,
        exact_keys=exact[0],
        exact_values=exact[1],
        biased=case.biased,
        capped=case.capped,
        sloped=case.sloped,
        masked=bool(case.mask_bytes),
        sharded=case.sharded,
        unit=LOG2_E.value if case.biased else 1.0,
    )
    return variant, tiling
