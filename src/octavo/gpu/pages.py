"""Pages in any layout that strides can describe, and reading a tile of keys or values from them."""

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
    """The strides within one head's part of a page, in elements. Kernels are compiled for them.

    The head's dimension may be cut into chunks, as in vLLM's layout. Dimension `d` is then at
    `d // chunk * chunk_stride + d % chunk * dim_stride`.
    """

    dim: int
    chunk: int
    token_stride: int
    chunk_stride: int
    dim_stride: int
    alignment: int  # a number of elements that divides the strides of both pages and heads
    token_run: int  # this many tokens are read as one vector, so they are masked together
    interleaved: bool  # whether a chunk is one vector, with the next token's chunk straight after it
    wide: bool  # whether offsets within a page may need 64 bits


class Memory(NamedTuple):
    """The part of a `Paged` that a kernel gets at run time."""

    data: torch.Tensor
    page_stride: int
    head_stride: int
    ranges: torch.Tensor | None  # in an int8 cache: [page, head, dim] for keys, and [page, head, token] for values


class Paged(NamedTuple):
    """The paged keys, or the paged values, of one layer."""

    memory: Memory
    page_count: int
    page_size: int
    heads: int
    dim: int
    spacing: Spacing


_spacing = cache(Spacing)  # `Constants` compare by identity, so equal spacings must be one object


class _Description(NamedTuple):
    """All of a `Paged` that follows from a tensor's shape and strides."""

    page_stride: int
    head_stride: int
    page_count: int
    page_size: int
    heads: int
    dim: int
    spacing: Spacing


@lru_cache(maxsize=256)
def _describe(axes: str, shape: tuple[int, ...], strides: tuple[int, ...], element_bytes: int) -> _Description:
    count = {"C": 1, **dict(zip(axes, shape, strict=True))}
    stride = {"C": 0}
    for axis, axis_stride in zip(axes, strides, strict=True):
        stride[axis] = axis_stride if count[axis] > 1 else 0  # an axis of one element may have any stride
    vector = _VECTOR_BYTES // element_bytes
    dim = count["C"] * count["D"]
    alignment = math.gcd(vector, stride["P"], stride["H"])
    spacing = _spacing(
        dim=dim,
        chunk=count["D"],
        token_stride=stride["N"],
        chunk_stride=stride["C"],
        dim_stride=stride["D"],
        alignment=alignment,
        token_run=math.gcd(vector, count["N"]) if stride["N"] == 1 else 1,
        interleaved=count["C"] > 1 and stride["D"] == 1 and count["D"] == stride["N"] == alignment == vector,
        wide=sum(count[axis] * stride[axis] for axis in "NCD") >= 1 << 30,
    )
    return _Description(
        page_stride=stride["P"],
        head_stride=stride["H"],
        page_count=count["P"],
        page_size=count["N"],
        heads=count["H"],
        dim=dim,
        spacing=spacing,
    )


def paged(tensor: torch.Tensor, axes: str, ranges: torch.Tensor | None = None) -> Paged:
    """Describe a tensor of pages.

    `axes` has a letter for each of its axes: P for the page, H for the head, N for the token, C for the chunk of the
    dimension, and D for the dimension within a chunk. C may be left out.
    """
    layout = _describe(axes, tensor.shape, tensor.stride(), tensor.element_size())
    memory = Memory(tensor, layout.page_stride, layout.head_stride, ranges)
    return Paged(memory, layout.page_count, layout.page_size, layout.heads, layout.dim, layout.spacing)


@triton.jit
def _page_offset(memory: Memory, SPACING: tl.constexpr, page: tl.tensor, head: tl.tensor) -> tl.tensor:
    # Triton notices only that an argument is a multiple of 16. Dividing and multiplying again shows it a smaller
    # alignment, which is enough for vector loads.
    page_stride = memory.page_stride // SPACING.alignment
    head_stride = memory.head_stride // SPACING.alignment
    return (page.to(tl.int64) * page_stride + head.to(tl.int64) * head_stride) * SPACING.alignment


@triton.jit
def slots_at(
    memory: Memory, SPACING: tl.constexpr, page: tl.tensor, head: tl.tensor, places: tl.tensor, dims: tl.tensor
) -> tl.tensor:
    """Return pointers [places, dims] into one head. `page` is a scalar, or a column with a page for each place."""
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
    """Read a tile in the order of memory, and then rearrange it.

    Going along each token's dimensions would use only a quarter of each cache line at a time.
    """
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
    TOKEN_RANGES: tl.constexpr,
) -> tl.tensor:
    """Read a tile [places, WIDTH] of one head from dimension `FIRST` on, dequantising it if it is int8.

    Only the first `present` places need to exist. `TOKEN_RANGES` is the page size for values, which have a range for
    each token, and 0 for keys, which have one for each dimension.
    """
    dims = FIRST + tl.arange(0, WIDTH)
    pointers = slots_at(memory, SPACING, page, head, places, dims)
    mask = (dims < SPACING.dim)[None, :]
    if memory.ranges is not None:  # a page of codes is always full
        page_head = page.to(tl.int64) * HEADS + head
        if TOKEN_RANGES:
            ranges = tl.load(memory.ranges + page_head * TOKEN_RANGES + places)[:, None]
        else:
            ranges = tl.load(memory.ranges + page_head * SPACING.dim + dims, dims < SPACING.dim, 0)[None, :]
        tile = decode(tl.load(pointers, mask, 0), ranges)
    elif SPACING.interleaved:
        tile = _read_interleaved(memory, SPACING, page, head, places, present, FIRST, WIDTH)
    else:
        present = tl.cdiv(present, SPACING.token_run) * SPACING.token_run
        tile = tl.load(pointers, mask & (tl.arange(0, places.shape[0]) < present)[:, None], 0.0)
    return tile
