"""Attention over pages that the caller owns, and moving tokens in and out of them. docs/pages.md has the layouts."""

from collections.abc import Sequence
from typing import Any

from octavo.arrays import (
    FLOAT_DTYPES,
    MOVED_DTYPES,
    Array,
    any_overlap,
    as_operand,
    as_operands,
    check_shape,
    check_target,
    check_writable,
    output,
    overlap,
)
from octavo.backends import backend_for
from octavo.backends.cpu import ONLY_LAYER
from octavo.backends.interface import PoolLike
from octavo.cpu.kv.pages import MAX_HEAD_DIM
from octavo.cpu.rowwise.bounds import bounds_checks
from octavo.cpu.rowwise.row_kernels import MAX_COLUMNS
from octavo.cpu.runtime.launch import Launch
from octavo.devices import CPU, Operand
from octavo.execution.dispatch import indices
from octavo.ops import results
from octavo.ops.attention_options import AttentionOptions, checked_call
from octavo.ops.layouts import Indices, checked_pools, checked_tables
from octavo.tracing import traced_as_op


@traced_as_op(results.of_paged_attention)
def paged_attention(
    q: Array,
    k_pages: Array,
    v_pages: Array,
    page_table: Indices | None,
    lengths: Indices,
    layout: str = "NHD",
    *,
    query_lengths: Indices | None = None,
    starts: Indices | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    mask: Array | None = None,
    query_offset: int = 0,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """Like `attention`, on the caller's pages. `lengths` [sequences] include the new tokens.

    `page_table` is [sequences, pages], or None if sequence `n` has page `n` alone. `q` is [tokens, q_heads, dim],
    shared out by `query_lengths` or else equally, or [sequences, tokens, q_heads, dim]. `starts` skips left padding.
    """
    queries = as_operand(q, "q")
    backend = backend_for(queries.device)
    pool_arrays, (keys, values) = checked_pools((k_pages, v_pages), layout, MAX_HEAD_DIM, device=queries.device)
    batch = backend.table_batch(checked_tables(queries, "q", keys, page_table, lengths, query_lengths, starts))
    pages = backend.pages_of(keys, values)
    options = AttentionOptions(scale, causal, window, softcap, alibi_slopes, sinks, mask, query_offset)
    call, returned = checked_call(q, queries, pages, batch, options, out, return_lse, pool_arrays)
    backend.submit_attention(call, pages, ONLY_LAYER, batch)
    return returned


def _checked_write(
    k: Array, v: Array | None, k_pages: Array, v_pages: Array | None, layout: str
) -> tuple[list[Operand], list[PoolLike], list[Operand]]:
    """Check the arrays of a write. Returns the pools as operands, their descriptions, and the tokens for each."""
    if (v is None) != (v_pages is None):
        raise ValueError("v and v_pages must both be given, or both be None")
    given = (k_pages,) if v is None else (k_pages, v_pages)
    pool_arrays, pools = checked_pools(given, layout, MAX_COLUMNS, MOVED_DTYPES)
    tokens: list[Operand] = []
    for name, source, pool_array, pool in zip("kv", (k, v), pool_arrays, pools, strict=False):
        # Floats are converted to the pool's dtype. Integers are only copied, so their dtype must match.
        dtypes = FLOAT_DTYPES if pool_array.dtype in FLOAT_DTYPES else [pool_array.dtype]
        tokens.append(as_operand(source, name, pool_array.device, dtypes))
        check_shape(tokens[-1], name, (*tokens[0].shape[:-2], pool.heads, pool.dim), "[tokens, kv_heads, dim]")
    advice = "if the values lie in the keys, pass None for them"
    check_target(pool_arrays[0], "k_pages", (*tokens, *pool_arrays[1:]), advice)
    if v is not None:
        check_target(pool_arrays[1], "v_pages", tokens, advice)
    return pool_arrays, pools, tokens


def _slot_checks(slots: Operand, pool: PoolLike, least: int | None) -> list[Launch]:
    """Launches that check that each slot is in the pool. With `least` of None, negative slots are allowed."""
    count = pool.page_count * pool.page_size
    return bounds_checks(
        slots, least, count, lambda at, slot: f"slots[{at}] is {slot:,}, but there are {count:,} slots"
    )


@traced_as_op(writes=("k_pages", "v_pages"))
def write_slots(
    k: Array, v: Array | None, k_pages: Array, v_pages: Array | None, slots: Indices, layout: str = "NHD"
) -> None:
    """Store token `n` of [tokens, kv_heads, dim] in `slots[n]`, which is `page * page_size + offset`, or -1 to skip."""
    pool_arrays, pools, tokens = _checked_write(k, v, k_pages, v_pages, layout)
    backend = backend_for(tokens[0].device)
    slot_numbers = indices(slots, "slots", device=backend.device)
    check_shape(slot_numbers, "slots", tokens[0].shape[:-2], "[tokens]")
    if any(overlap(slot_numbers, array) for array in pool_arrays):
        raise ValueError("slots overlaps the pages")
    checks = _slot_checks(slot_numbers, pools[0], least=None)
    backend.move_slots("write_slots", pools, tokens, slot_numbers, checks, reading=False, allocated=False)


@traced_as_op(writes=("k_pages", "v_pages"))
def append_tokens(
    k: Array,
    v: Array | None,
    k_pages: Array,
    v_pages: Array | None,
    page_table: Indices | None,
    lengths: Indices,
    layout: str = "NHD",
    *,
    query_lengths: Indices | None = None,
    starts: Indices | None = None,
    active: Indices | None = None,
) -> None:
    """Store each sequence's new tokens at its end. The arguments are those of `paged_attention`.

    A sequence whose `active` is 0 is left as it is, though its tokens still take up rows of `k` and `v`.
    """
    _, pools, tokens = _checked_write(k, v, k_pages, v_pages, layout)
    backend = backend_for(tokens[0].device)
    tables = checked_tables(tokens[0], "k", pools[0], page_table, lengths, query_lengths, starts, active, writing=True)
    backend.append_tokens(pools, tokens, backend.table_batch(tables))


@traced_as_op(results.of_slots)
def read_slots(
    k_pages: Array, v_pages: Array, slots: Indices, layout: str = "NHD", *, out: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Copy out the keys and the values in these slots, each as [tokens, kv_heads, dim]."""
    pool_arrays, pools = checked_pools((k_pages, v_pages), layout, MAX_COLUMNS, MOVED_DTYPES)
    backend = backend_for(pool_arrays[0].device)
    slot_numbers = indices(slots, "slots", "tokens", device=backend.device)
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError("out must be a pair, for the keys and the values")
    tokens: list[Operand] = []
    returned = []
    for given, pool_array, pool in zip(out or (None, None), pool_arrays, pools, strict=True):
        shape = len(slot_numbers), pool.heads, pool.dim
        operand, array = output(given, k_pages, shape, pool_array, (), (slot_numbers, *pool_arrays, *tokens))
        tokens.append(operand)
        returned.append(array)
    checks = _slot_checks(slot_numbers, pools[0], least=0)
    backend.move_slots("read_slots", pools, tokens, slot_numbers, checks, reading=True, allocated=out is None)
    return returned[0], returned[1]


@traced_as_op(writes=("pools",))
def copy_pages(pools: Sequence[Array], sources: Indices, destinations: Indices) -> None:
    """In each array of `pools`, whose first axis is pages, copy page `sources[n]` to `destinations[n]`, in order."""
    if not isinstance(pools, list | tuple):
        raise TypeError("pools must be a list of arrays, such as [k_pages, v_pages]")
    arrays = [pool if pool.ndim else pool[None] for pool in as_operands(pools, "pools", MOVED_DTYPES)]
    device = arrays[0].device if arrays else CPU
    source_pages = indices(sources, "sources", "pairs", device=device)
    destination_pages = indices(destinations, "destinations", "pairs", device=device)
    check_shape(destination_pages, "destinations", source_pages.shape, "that of sources")
    for array in arrays:
        check_writable(array, "one of pools")
        if overlap(array, source_pages) or overlap(array, destination_pages):
            raise ValueError("one of pools overlaps sources or destinations")
    if any_overlap(arrays):
        raise ValueError("two of pools overlap, so their pages would be copied twice")
    count = min(map(len, arrays), default=0)

    def check(pages: Operand, name: str) -> list[Launch]:
        return bounds_checks(
            pages, 0, count, lambda at, page: f"{name}[{at}] is {page:,}, but there are {count:,} pages"
        )

    checks = check(source_pages, "sources") + check(destination_pages, "destinations")
    non_empty = [array for array in arrays if array.size]
    backend_for(device).copy_pages(non_empty, source_pages, destination_pages, count, checks)
