"""Moving tokens between callers' tensors and pages, and copying whole pages.

A token's *slot* is `page * page_size + its place in the page`, as in vLLM's slot mapping. The host cannot check
indices that are on the GPU, so the kernels skip any that is out of range.
"""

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

_TILE = 2048  # how many elements one program moves
_MOST_COLUMNS = 512
_PAIRS_AT_ONCE = tl.constexpr(1024)
_MOST_COPIERS = 1024  # the most programs that share out the pairs of a copy


@triton.jit(do_not_specialize=["tokens", "page_count", "page_size"])
def _move_slots(
    k: Rows,
    keys: Memory,
    v: Rows,  # `v` and `values` are None if only keys are moved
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
    """Write `k` and `v` [tokens, HEADS, dim] to their slots or, if `READING`, read them from there.

    A program is `WIDTH` columns of `TOKENS` tokens, for one head.
    """
    head = tl.program_id(0) % HEADS
    token = tl.program_id(0) // HEADS * TOKENS + tl.arange(0, TOKENS)
    slot = tl.load(locate(slots, token), token < tokens, -1).to(tl.int64)
    page = (slot // page_size)[:, None]
    places = slot % page_size
    dims = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    exists = (slot >= 0)[:, None] & (page < page_count)
    _move_part(k, keys, KEYS, page, head, places, dims, token, tokens, exists, HEADS, READING)
    if v is not None:
        _move_part(v, values, VALUES, page, head, places, dims, token, tokens, exists, HEADS, READING)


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
    """Move one tile of the keys, or of the values."""
    in_pages = slots_at(memory, SPACING, page, head, places, dims)
    in_rows = cells(flat, token.to(tl.int64) * HEADS + head, dims)
    columns = (dims < SPACING.dim)[None, :]
    if READING:
        missing = float("nan") if in_pages.dtype.element_ty.is_floating() else 0
        tl.store(in_rows, tl.load(in_pages, exists & columns, missing), (token < tokens)[:, None] & columns)
    else:
        put(in_pages, tl.load(in_rows, exists & columns), exists & columns)


def move(parts: Sequence[Paged], tensors: Sequence[torch.Tensor], slots: torch.Tensor, reading: bool) -> None:
    """Move tokens between the pages and `tensors` [..., heads, dim]. `parts` are keys and values, or keys alone.

    A slot that does not exist reads as NaN, or as 0 in integers.
    """
    keys = parts[0]
    dim = max(part.dim for part in parts)
    tokens = slots.numel()
    width = min(triton.next_power_of_2(dim), _MOST_COLUMNS)
    program_tokens = min(_TILE // width, 128)
    grid = triton.cdiv(tokens, program_tokens) * keys.heads, triton.cdiv(dim, width)
    has_values = len(parts) > 1
    start(
        _move_slots,
        grid,
        rows_of(tensors[0]),
        keys.memory,
        rows_of(tensors[1]) if has_values else None,
        parts[1].memory if has_values else None,
        rows_of(slots[..., None]),
        tokens,
        keys.page_count,
        keys.page_size,
        keys.spacing,
        parts[-1].spacing,
        keys.heads,
        program_tokens,
        width,
        reading,
    )


def move_launch(parts: Sequence[Paged], arrays: Sequence[DeviceArray], slots: Operand, reading: bool) -> DeviceLaunch:
    launch = DeviceLaunch(arrays[0].device)
    tensors = [array.tensor for array in arrays]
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
    """Write each new token's slot at the end of its sequence, or -1 if it has none. A program is one token."""
    plan = open_plan(plan_memory, sequences)
    token = tl.program_id(0)
    sequence = owner_of(token, plan.first_token, sequences)
    length = tl.load(plan.length + sequence)
    stop = tl.load(plan.first_token + sequence + 1)
    fits = stop - tl.load(plan.first_token + sequence) <= length - tl.load(plan.start + sequence)
    position = length - stop + token
    page = sequence
    if table.pages is not None:
        page = tl.load(pages_of(table, sequence, row_stride) + position // page_size, fits, -1)
    slot = page.to(tl.int64) * page_size + position % page_size
    tl.store(slots + token, tl.where(fits & (page >= 0) & (page < page_count), slot, -1))


def append(memo: Memo, parts: Sequence[Paged], tensors: Sequence[torch.Tensor], batch: DeviceBatch) -> None:
    """Store each sequence's new tokens at its end."""
    keys = parts[0]
    sequences = len(batch.vectors.lengths)
    tokens = tensors[0].shape[:-2].numel()
    plan = make_plan(memo, batch.vectors, tokens, batch.columns * keys.page_size)
    slots = plan.new_empty(tokens, dtype=torch.int64)
    table, row_stride = batch.contiguous_table()
    start(
        _list_slots, (tokens,), slots, table, plan, sequences, row_stride, keys.page_count, keys.page_size, num_warps=1
    )
    move(parts, tensors, slots, reading=False)


@triton.jit(do_not_specialize=["pairs"])
def _find_dependencies(dependent: tl.tensor, sources: tl.tensor, destinations: tl.tensor, pairs: tl.int32) -> None:
    """Set `dependent` to 1 if a pair writes a page that another uses, so that order matters. A program is one pair."""
    own = tl.load(destinations + tl.program_id(0))
    for first in range(0, pairs, _PAIRS_AT_ONCE):
        others = first + tl.arange(0, _PAIRS_AT_ONCE)
        real = (others < pairs) & (others != tl.program_id(0))
        uses = real & ((tl.load(sources + others, real) == own) | (tl.load(destinations + others, real) == own))
        tl.store(dependent, 1, tl.max(uses.to(tl.int32), 0) != 0)


@triton.jit(do_not_specialize=["pairs", "page_count"])
def _copy_pages(
    first_page: Rows,
    page_stride: tl.int64,
    elements: tl.int64,
    dependent: tl.tensor,
    sources: tl.tensor,
    destinations: tl.tensor,
    pairs: tl.int32,
    page_count: tl.int64,
    TILE: tl.constexpr,
) -> None:
    """Copy each source page over its destination page. `first_page` has a row for each element of page 0.

    A program is `TILE` elements of a page, in some of the pairs. If the pairs are dependent, the first program for
    those elements takes all the pairs in order, and the others do nothing.
    """
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    copier = tl.program_id(1)
    pointers = locate(first_page, index)
    in_order = tl.load(dependent) != 0
    stop = tl.where(in_order & (copier > 0), 0, pairs)
    step = tl.where(in_order, 1, tl.num_programs(1))
    for pair in range(copier, stop, step):
        source = tl.load(sources + pair).to(tl.int64)
        destination = tl.load(destinations + pair).to(tl.int64)
        if (tl.minimum(source, destination) >= 0) & (tl.maximum(source, destination) < page_count):
            page = tl.load(pointers + source * page_stride, index < elements)
            tl.store(pointers + destination * page_stride, page, index < elements)


def copy_launch(
    device: str, pools: Sequence[DeviceArray], sources: Operand, destinations: Operand, page_count: int
) -> DeviceLaunch:
    """Make a launch that copies pages along each pool's first axis, as if pair after pair."""
    launch = DeviceLaunch(device)
    count = len(sources)
    source_pages = launch.indices(sources)
    destination_pages = launch.indices(destinations)

    def work(_: Memo) -> None:
        dependent = source_pages.new_zeros(1, dtype=torch.int32)
        pairs = dependent, source_pages.contiguous(), destination_pages.contiguous(), count  # both kernels take these
        start(_find_dependencies, (count,), *pairs)
        for array in pools:
            pool = array.tensor
            by_stride = sorted(range(pool.ndim - 1), key=pool[0].stride, reverse=True)
            page = pool[0].permute(by_stride)  # its elements are now in the order of memory
            grid = triton.cdiv(page.numel(), _TILE), min(count, _MOST_COPIERS)
            start(_copy_pages, grid, rows_of(page[..., None]), pool.stride(0), page.numel(), *pairs, page_count, _TILE)

    return launch.doing(work)
