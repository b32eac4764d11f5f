"""Moving tokens between callers' tensors and pages, by slot: `page * page_size + place`. Bad indices are skipped."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from octavo.devices import DeviceArray, Operand
from octavo.gpu.batches import DeviceBatch, Table, make_plan, open_plan, owner_of, pages_of
from octavo.gpu.launch import DeviceLaunch, Memo, start
from octavo.gpu.numbers import put
from octavo.gpu.pages import Memory, Paged, slots_at
from octavo.gpu.rows import Rows, cells, locate, rows_of

_TILE = 2048  # elements that one program moves
_MOST_COLUMNS = 512
_PAIRS_AT_ONCE = tl.constexpr(1024)
_MOST_COPIERS = 1024


@triton.jit(do_not_specialize=["tokens", "page_count", "page_size"])
def _move(
    k: Rows,
    keys: Memory,
    v: Rows,  # this and the next may be None
    values: Memory,
    slots: Rows,
    tokens: tl.int32,
    page_count: tl.int32,
    page_size: tl.int64,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    READING: tl.constexpr,
) -> None:
    head, token = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * TOKENS + tl.arange(0, TOKENS)
    slot = tl.load(locate(slots, token), token < tokens, -1).to(tl.int64)
    page, places, dims = (slot // page_size)[:, None], slot % page_size, tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    exists = (slot >= 0)[:, None] & (page < page_count)
    where = page, head, places, dims, token, tokens, exists
    _move_part(k, keys, KEYS, *where, HEADS, READING)
    if v is not None:
        _move_part(v, values, VALUES, *where, HEADS, READING)


@triton.jit
def _move_part(
    flat: Rows,
    memory: Memory,
    SPACING: tl.constexpr,
    page: tl.tensor,
    head: tl.tensor,
    places: tl.tensor,
    dims: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    exists: tl.tensor,
    HEADS: tl.constexpr,
    READING: tl.constexpr,
) -> None:
    in_pages, in_rows = (
        slots_at(memory, SPACING, page, head, places, dims),
        cells(flat, token.to(tl.int64) * HEADS + head, dims),
    )
    columns = (dims < SPACING.dim)[None, :]
    if READING:
        missing = float("nan") if in_pages.dtype.element_ty.is_floating() else 0
        tl.store(in_rows, tl.load(in_pages, exists & columns, missing), (token < tokens)[:, None] & columns)
    else:
        put(in_pages, tl.load(in_rows, exists & columns), exists & columns)


def move(parts: Sequence[Paged], tensors: Sequence[torch.Tensor], slots: torch.Tensor, reading: bool) -> None:
    """Between the pages and `tensors` [..., heads, dim]. A slot that does not exist reads as NaN, or as 0."""
    keys, dim, tokens = parts[0], max(part.dim for part in parts), slots.numel()
    width = min(triton.next_power_of_2(dim), _MOST_COLUMNS)
    together = min(_TILE // width, 128)
    grid = triton.cdiv(tokens, together) * keys.heads, triton.cdiv(dim, width)
    second = (rows_of(tensors[1]), parts[1].memory) if len(parts) > 1 else (None, None)
    start(
        _move,
        grid,
        *(rows_of(tensors[0]), keys.memory, *second, rows_of(slots[..., None])),
        *(tokens, keys.page_count, keys.page_size, keys.spacing, parts[-1].spacing),
        *(keys.heads, together, width, reading),
    )


def move_launch(parts: Sequence[Paged], arrays: Sequence[DeviceArray], slots: Operand, reading: bool) -> DeviceLaunch:
    launch, tensors = DeviceLaunch(arrays[0].device), [array.tensor for array in arrays]
    places = launch.indices(slots)
    return launch.doing(lambda _: move(parts, tensors, places, reading))


@triton.jit(do_not_specialize=["sequences", "row_stride", "page_count", "page_size"])
def _list_slots(
    slots: tl.tensor,
    table: Table,
    plan_memory: tl.tensor,
    sequences: tl.int32,
    row_stride: tl.int64,
    page_count: tl.int32,
    page_size: tl.int64,
) -> None:
    plan, token = open_plan(plan_memory, sequences), tl.program_id(0)
    sequence = owner_of(token, plan.first_token, sequences)
    length, stop = tl.load(plan.length + sequence), tl.load(plan.first_token + sequence + 1)
    fits = stop - tl.load(plan.first_token + sequence) <= length - tl.load(plan.start + sequence)
    position, page = length - stop + token, sequence
    if table.pages is not None:
        page = tl.load(pages_of(table, sequence, row_stride) + position // page_size, fits, -1)
    slot = page.to(tl.int64) * page_size + position % page_size
    tl.store(slots + token, tl.where(fits & (page >= 0) & (page < page_count), slot, -1))


def append(memo: Memo, parts: Sequence[Paged], tensors: Sequence[torch.Tensor], batch: DeviceBatch) -> None:
    """Store each sequence's new tokens at its end."""
    keys, tokens = parts[0], tensors[0].shape[:-2].numel()
    plan = make_plan(memo, batch.vectors, tokens, batch.columns * keys.page_size)
    slots, (table, row_stride) = plan.new_empty(tokens, dtype=torch.int64), batch.contiguous_table()
    numbers = len(batch.vectors.lengths), row_stride, keys.page_count, keys.page_size
    start(_list_slots, (tokens,), slots, table, plan, *numbers, num_warps=1)
    move(parts, tensors, slots, reading=False)


@triton.jit(do_not_specialize=["pairs"])
def _find_tangles(tangled: tl.tensor, sources: tl.tensor, destinations: tl.tensor, pairs: tl.int32) -> None:
    """Whether the order of the pairs matters, because one writes a page that another uses."""
    own = tl.load(destinations + tl.program_id(0))
    for first in range(0, pairs, _PAIRS_AT_ONCE):
        others = first + tl.arange(0, _PAIRS_AT_ONCE)
        real = (others < pairs) & (others != tl.program_id(0))
        uses = real & ((tl.load(sources + others, real) == own) | (tl.load(destinations + others, real) == own))
        tl.store(tangled, 1, tl.max(uses.to(tl.int32), 0) != 0)


@triton.jit(do_not_specialize=["pairs", "page_count"])
def _copy(
    first_page: Rows,
    page_stride: tl.int64,
    elements: tl.int64,
    tangled: tl.tensor,
    sources: tl.tensor,
    destinations: tl.tensor,
    pairs: tl.int32,
    page_count: tl.int64,
    TILE: tl.constexpr,
) -> None:
    """A program has one part of a page, in some of the pairs or, if they are tangled, in all of them in order."""
    index, copier = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), tl.program_id(1)
    pointers, in_order = locate(first_page, index), tl.load(tangled) != 0
    for pair in range(copier, tl.where(in_order & (copier > 0), 0, pairs), tl.where(in_order, 1, tl.num_programs(1))):
        source, destination = tl.load(sources + pair).to(tl.int64), tl.load(destinations + pair).to(tl.int64)
        if (tl.minimum(source, destination) >= 0) & (tl.maximum(source, destination) < page_count):
            page = tl.load(pointers + source * page_stride, index < elements)
            tl.store(pointers + destination * page_stride, page, index < elements)


def copy_launch(
    device: str, pools: Sequence[DeviceArray], sources: Operand, destinations: Operand, page_count: int
) -> DeviceLaunch:
    """Copy pages along each pool's first axis, as if pair after pair."""
    launch, count = DeviceLaunch(device), len(sources)
    froms, tos = launch.indices(sources), launch.indices(destinations)

    def work(_: Memo) -> None:
        pairs = froms.new_zeros(1, dtype=torch.int32), froms.contiguous(), tos.contiguous(), count
        start(_find_tangles, (count,), *pairs)
        for pool in (each.tensor for each in pools):
            page = pool[0].permute(sorted(range(pool.ndim - 1), key=pool[0].stride, reverse=True))
            grid = triton.cdiv(page.numel(), _TILE), min(count, _MOST_COPIERS)
            start(_copy, grid, rows_of(page[..., None]), pool.stride(0), page.numel(), *pairs, page_count, _TILE)

    return launch.doing(work)
