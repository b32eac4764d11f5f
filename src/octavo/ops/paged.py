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
from octavo.cpu.kv import transfer
from octavo.cpu.kv.pages import MAX_HEAD_DIM
from octavo.cpu.kv.slots import copy_launch, move_launches
from octavo.cpu.kv.strided import StridedPages
from octavo.cpu.rowwise.bounds import bounds_checks
from octavo.cpu.rowwise.row_kernels import MAX_COLUMNS
from octavo.cpu.runtime.launch import Launch
from octavo.devices import CPU, Operand
from octavo.execution.dispatch import indices, submit, submit_to_device
from octavo.ops import results
from octavo.ops.attending import Options, attend
from octavo.ops.layouts import Indices, caller_pages, table_batch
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
    """Like `attention`, on the caller's pages. `lengths` [sequences] count the new tokens.

    `page_table` is [sequences, pages], or None if sequence `n` has page `n` alone. `q` is [tokens, q_heads, dim],
    shared out by `query_lengths` or else equally, or [sequences, tokens, q_heads, dim]. `starts` skips left padding.
    """
    queries = as_operand(q, "q")
    arrays, parts = caller_pages((k_pages, v_pages), layout, MAX_HEAD_DIM, device=queries.device)
    batch = table_batch(queries, "q", parts[0], page_table, lengths, query_lengths, starts)
    options = Options(scale, causal, window, softcap, alibi_slopes, sinks, mask, query_offset, return_lse, out)
    if queries.device == CPU:
        return attend(q, queries, StridedPages(*parts), 0, batch, options, kept=arrays)
    from octavo.gpu.attention.launches import Layer

    return attend(q, queries, Layer(*parts), 0, batch, options, kept=arrays)


def _to_write(k: Array, v: Array | None, k_pages: Array, v_pages: Array | None, layout: str) -> tuple[list, list, list]:
    """The pools, their pages, and the tokens for them."""
    if (v is None) != (v_pages is None):
        raise ValueError("v and v_pages must both be given, or both be None")
    pools, parts = caller_pages((k_pages,) if v is None else (k_pages, v_pages), layout, MAX_COLUMNS, MOVED_DTYPES)
    arrays: list[Operand] = []
    for name, tokens, pool, part in zip("kv", (k, v), pools, parts, strict=False):
        arrays.append(
            as_operand(tokens, name, pool.device, FLOAT_DTYPES if pool.dtype in FLOAT_DTYPES else [pool.dtype])
        )
        check_shape(arrays[-1], name, (*arrays[0].shape[:-2], part.heads, part.dim), "[tokens, kv_heads, dim]")
    for name, pool, others in zip(("k_pages", "v_pages"), pools, (pools[1:], ()), strict=False):
        check_target(pool, name, (*arrays, *others), "if the values lie in the keys, pass None for them")
    return pools, parts, arrays


def _move_slots(name: str, parts: list, arrays: list, slots: Any, reading: bool, allocated: bool = False) -> None:
    count = parts[0].page_count * parts[0].page_size
    checks = bounds_checks(
        slots, 0 if reading else None, count, lambda at, slot: f"slots[{at}] is {slot:,}, but there are {count:,} slots"
    )
    if arrays[0].device == CPU:
        submit(name, [*checks, *move_launches(parts, 0, arrays, slots, reading)], allocated=allocated)
    else:
        from octavo.gpu.slots import move_launch

        submit_to_device(name, move_launch(parts, arrays, slots, reading), checks, allocated=allocated)


@traced_as_op(writes=("k_pages", "v_pages"))
def write_slots(
    k: Array, v: Array | None, k_pages: Array, v_pages: Array | None, slots: Indices, layout: str = "NHD"
) -> None:
    """Store token `n` of [tokens, kv_heads, dim] in `slots[n]`, which is `page * page_size + place`, or -1 to skip."""
    pools, parts, arrays = _to_write(k, v, k_pages, v_pages, layout)
    places = indices(slots, "slots", device=pools[0].device)
    check_shape(places, "slots", arrays[0].shape[:-2], "[tokens]")
    if any(overlap(places, pool) for pool in pools):
        raise ValueError("slots overlaps the pages")
    _move_slots("write_slots", parts, arrays, places, reading=False)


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
    _, parts, arrays = _to_write(k, v, k_pages, v_pages, layout)
    batch = table_batch(arrays[0], "k", parts[0], page_table, lengths, query_lengths, starts, active, writing=True)
    if arrays[0].device == CPU:
        submit("append_tokens", transfer.strided_launches(parts, batch, 0, arrays, writing=True))
    else:
        from octavo.ops import on_gpu

        on_gpu.append_tokens(parts, arrays, batch)


@traced_as_op(results.of_slots)
def read_slots(
    k_pages: Array, v_pages: Array, slots: Indices, layout: str = "NHD", *, out: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """The keys and values in these slots, as [tokens, kv_heads, dim]."""
    pools, parts = caller_pages((k_pages, v_pages), layout, MAX_COLUMNS, MOVED_DTYPES)
    places = indices(slots, "slots", "tokens", device=pools[0].device)
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError("out must be a pair, for the keys and the values")
    kept, returned = [places, *pools], []
    for given, pool, part in zip(out or (None, None), pools, parts, strict=True):
        array, result = output(given, k_pages, (len(places), part.heads, part.dim), pool, (), kept)
        kept.append(array)
        returned.append(result)
    _move_slots("read_slots", parts, kept[-2:], places, reading=True, allocated=out is None)
    return returned[0], returned[1]


@traced_as_op(writes=("pools",))
def copy_pages(pools: Sequence[Array], sources: Indices, destinations: Indices) -> None:
    """In each array of `pools`, whose first axis is pages, copy page `sources[n]` to `destinations[n]`, in order."""
    if not isinstance(pools, list | tuple):
        raise TypeError("pools must be a list of arrays, such as [k_pages, v_pages]")
    arrays = [pool if pool.ndim else pool[None] for pool in as_operands(pools, "pools", MOVED_DTYPES)]
    device = arrays[0].device if arrays else CPU
    froms = indices(sources, "sources", "pairs", device=device)
    tos = indices(destinations, "destinations", "pairs", device=device)
    check_shape(tos, "destinations", froms.shape, "that of sources")
    for array in arrays:
        check_writable(array, "one of pools")
        if overlap(array, froms) or overlap(array, tos):
            raise ValueError("one of pools overlaps sources or destinations")
    if any_overlap(arrays):
        raise ValueError("two of pools overlap, so their pages would be copied twice")
    count = min(map(len, arrays), default=0)

    def check(pages: Operand, name: str) -> list[Launch]:
        return bounds_checks(
            pages, 0, count, lambda at, page: f"{name}[{at}] is {page:,}, but there are {count:,} pages"
        )

    checks, filled = check(froms, "sources") + check(tos, "destinations"), [array for array in arrays if array.size]
    if device == CPU:
        submit("copy_pages", [*checks, *(copy_launch(array, froms, tos) for array in filled)])
    else:
        from octavo.gpu import slots

        submit_to_device("copy_pages", slots.copy_launch(device, filled, froms, tos, count), checks)
