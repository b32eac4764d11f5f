"""What the attention kernel is compiled for, and the tile sizes that suit it."""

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


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # programs on one processor


def _key_widths(dim: int) -> tuple[int, int]:
    whole = tile_width(dim)
    rest = tile_width(dim - whole // 2)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def _tiling(case: Case, chip: Chip, key_width: int, value_width: int, values_in_keys: bool) -> Tiling:
    """The largest blocks that leave shared memory for two programs on a processor, or else for one."""
    key_bytes, value_bytes = (dtype.itemsize for dtype in case.stored_types)
    query_bytes = key_width * max(key_bytes, case.query_type.itemsize)
    rows, warps = NARROW_ROWS, 8 if value_width > 512 else 2 if case.tail and value_width <= 128 else 4
    if case.many_rows and max(key_bytes, value_bytes) <= 2 and 64 * query_bytes <= chip.shared_bytes // 3:
        rows, warps = (64, 4) if value_width <= 256 else (32, 8)
    token_bytes = key_width * key_bytes + value_width * value_bytes * (not values_in_keys) + rows * case.mask_bytes
    most_keys = 32 if max(key_bytes, value_bytes) > 2 else 64
    for programs, keys, stages in (2, 64, 3), (2, 32, 3), (1, 64, 3), (1, 32, 3), (1, 16, 3), (1, 16, 2), (0, 16, 1):
        # Hopper's wide products read shared memory while the next loads are issued, so they need one more buffer.
        buffers = stages if rows == 64 and chip.generation >= 9 else max(stages - 1, 1)
        needed = keys * token_bytes * (buffers + 2 * bool(case.tail)) + rows * (query_bytes + (rows < 64) * 4 * keys)
        if keys <= most_keys and not (case.tail and case.page_size % keys) and programs * needed <= chip.shared_bytes:
            break
    by_registers = 12 // warps if rows == NARROW_ROWS and warps == 4 else 8 // warps
    return Tiling(rows, keys, warps, stages, max(1, min(by_registers, chip.shared_bytes // needed)))


@cache
def variant_for(case: Case, chip: Chip) -> tuple[Variant, Tiling]:
    (main_width, rest_width), value_width = _key_widths(case.dims[0]), tile_width(case.dims[1])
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
        unit=LOG2_E.value if case.biased else 1.0,
    )
    return variant, tiling
