"""Pages in any layout that strides can describe, and reading a tile of them."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octavo.gpu.codes import decode
from octavo.gpu.numbers import Constants

_VECTOR_BYTES = 16


@dataclass(frozen=True, eq=False)
class Spacing(Constants):
    """One head's part of a page, in elements.

    Dimension `d` is at `d // chunk * chunk_stride + d % chunk * dim_stride`.
    """

    dim: int
    chunk: int
    token_stride: int
    chunk_stride: int
    dim_stride: int
    alignment: int  # divides the strides of pages and heads
    token_run: int  # this many tokens are read as one vector, so they are masked together
    interleaved: bool  # a chunk is one vector, and the next token's follows it
    wide: bool  # offsets may need 64 bits


class Memory(NamedTuple):
    """What a kernel gets of a `Paged` at run time."""

    data: torch.Tensor
    page_stride: int
    head_stride: int
    scales: torch.Tensor | None  # for codes: [page, head, the axis that their product sums over]


class Paged(NamedTuple):
    """The keys, or the values, of one layer."""

    memory: Memory
    page_count: int
    page_size: int
    heads: int
    dim: int
    spacing: Spacing


_spacing = cache(Spacing)


@lru_cache(maxsize=256)
def _describe(axes: str, shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> tuple:
    count = {"C": 1, **dict(zip(axes, shape, strict=True))}
    stride = {"C": 0, **{axis: stride * (count[axis] > 1) for axis, stride in zip(axes, strides, strict=True)}}
    vector, dim = _VECTOR_BYTES // size, count["C"] * count["D"]
    alignment = math.gcd(vector, stride["P"], stride["H"])
    spacing = _spacing(
        *(dim, count["D"], stride["N"], stride["C"], stride["D"], alignment),
        token_run=math.gcd(vector, count["N"]) if stride["N"] == 1 else 1,
        interleaved=count["C"] > 1 and stride["D"] == 1 and count["D"] == stride["N"] == alignment == vector,
        wide=sum(count[axis] * stride[axis] for axis in "NCD") >= 1 << 30,
    )
    return stride["P"], stride["H"], count["P"], count["N"], count["H"], dim, spacing


def paged(tensor: torch.Tensor, axes: str, scales: torch.Tensor | None = None) -> Paged:
    """`axes` has a letter for each axis: Page, Head, tokeN, Chunk of the dimension, and Dimension."""
    page_stride, head_stride, *rest = _describe(axes, tensor.shape, tensor.stride(), tensor.element_size())
    return Paged(Memory(tensor, page_stride, head_stride, scales), *rest)


@triton.jit
def _page_offset(memory: Memory, SPACING: tl.constexpr, page: tl.tensor, head: tl.tensor) -> tl.tensor:
    # Triton itself notices only multiples of 16, and vector loads need it to see less.
    page_stride, head_stride = memory.page_stride // SPACING.alignment, memory.head_stride // SPACING.alignment
    return (page.to(tl.int64) * page_stride + head.to(tl.int64) * head_stride) * SPACING.alignment


@triton.jit
def slots_at(
    memory: Memory, SPACING: tl.constexpr, page: tl.tensor, head: tl.tensor, places: tl.tensor, dims: tl.tensor
) -> tl.tensor:
    """Pointers [places, dims]. `page` is one for all the places, or a column with one for each."""
    if SPACING.wide:
        places, dims = places.to(tl.int64), dims.to(tl.int64)
    if SPACING.chunk == SPACING.dim:
        columns = dims * SPACING.dim_stride
    else:
        columns = dims // SPACING.chunk * SPACING.chunk_stride + dims % SPACING.chunk * SPACING.dim_stride
    offsets = (places * SPACING.token_stride)[:, None] + columns[None, :]
    return memory.data + _page_offset(memory, SPACING, page, head) + offsets


@triton.jit
def _read_interleaved(
    memory: Memory,
    SPACING: tl.constexpr,
    page: tl.tensor,
    head: tl.tensor,
    places: tl.tensor,
    present: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Read in the order of memory. Going along a token's dimensions would take a quarter of each cache line."""
    TOKENS: tl.constexpr = places.shape[0]
    CHUNK: tl.constexpr = SPACING.chunk
    offsets = _page_offset(memory, SPACING, page, head) + places[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    offsets = tl.max_contiguous(tl.multiple_of(offsets.reshape(TOKENS * CHUNK), CHUNK), CHUNK)
    chunks = FIRST // CHUNK + tl.arange(0, WIDTH // CHUNK)
    mask = (chunks < SPACING.dim // CHUNK)[:, None] & (tl.arange(0, TOKENS * CHUNK) < present * CHUNK)[None, :]
    tile = tl.load(memory.data + offsets[None, :] + (chunks.to(tl.int64) * SPACING.chunk_stride)[:, None], mask, 0.0)
    return tile.reshape(WIDTH // CHUNK, TOKENS, CHUNK).permute(1, 0, 2).reshape(TOKENS, WIDTH)


@triton.jit
def read_tile(
    memory: Memory,
    SPACING: tl.constexpr,
    page: tl.tensor,
    head: tl.tensor,
    places: tl.tensor,
    present: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    SCALED_TOKENS: tl.constexpr,
) -> tl.tensor:
    """[places, WIDTH], from dimension `FIRST` on. Only the first `present` places need to exist.

    Values' codes have a scale for each of a page's `SCALED_TOKENS`. That is 0 for keys', which have one a dimension.
    """
    dims = FIRST + tl.arange(0, WIDTH)
    pointers, mask = slots_at(memory, SPACING, page, head, places, dims), (dims < SPACING.dim)[None, :]
    if memory.scales is not None:  # a page of codes is always full
        sheet = page.to(tl.int64) * HEADS + head
        if SCALED_TOKENS:
            scales = tl.load(memory.scales + sheet * SCALED_TOKENS + places)[:, None]
        else:
            scales = tl.load(memory.scales + sheet * SPACING.dim + dims, dims < SPACING.dim, 0)[None, :]
        tile = decode(tl.load(pointers, mask, 0), scales)
    elif SPACING.interleaved:
        tile = _read_interleaved(memory, SPACING, page, head, places, present, FIRST, WIDTH)
    else:
        present = tl.cdiv(present, SPACING.token_run) * SPACING.token_run
        tile = tl.load(pointers, mask & (tl.arange(0, places.shape[0]) < present)[:, None], 0.0)
    return tile
