"""Checking pages that the caller owns, and the tables that point into them."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from octavo.arguments import whole_number
from octavo.arrays import FLOAT_DTYPES, Array, as_operand, check_shape
from octavo.backends import backend_for
from octavo.backends.interface import CallerTables, OperandT, PageGrid, PoolLike
from octavo.devices import Operand
from octavo.execution.dispatch import indices

# For each layout, the axes of the keys and then those of the values. vLLM's keys split the dimension into chunks.
LAYOUTS = {"NHD": ("PNHD", "PNHD"), "HND": ("PHND", "PHND"), "vllm": ("PHCND", "PHDN")}
_AXIS_NAMES = {"P": "pages", "N": "page_size", "H": "kv_heads", "D": "dim", "C": "chunks"}
_MOST_PAGES = (1 << 31) - 1

Indices = Array | Sequence


def checked_pools(
    given: Sequence[Array], layout: str, max_dim: int, dtypes: Collection[np.dtype] = FLOAT_DTYPES, device: str = ""
) -> tuple[list[Operand], list[PoolLike]]:
    """Check the caller's key pages and, if they are given, its value pages.

    Returns them as operands, and as their backend describes them. `device` is the call's, if that is known yet.
    """
    if layout not in list(LAYOUTS):  # a list, so that an unhashable layout gets this error too
        raise ValueError(f"layout must be one of {', '.join(map(repr, LAYOUTS))}, not {layout!r}")
    arrays: list[Operand] = []
    pools: list[PoolLike] = []
    for name, pages, axes in zip(("k_pages", "v_pages"), given, LAYOUTS[layout], strict=False):
        array = as_operand(pages, name, device, dtypes)
        device = array.device
        if array.ndim != len(axes) or 0 in array.shape[1:] or len(array) > _MOST_PAGES:
            wanted = ", ".join(_AXIS_NAMES[axis] for axis in axes)
            raise ValueError(f"{name} has shape {array.shape}, but in layout {layout!r} must be [{wanted}]")
        pool = backend_for(device).describe_pool(array, axes, are_keys=name == "k_pages")
        whole_number(pool.dim, f"the dim of {name}", 1, max_dim)
        arrays.append(array)
        pools.append(pool)
    keys, values = pools[0], pools[-1]
    if keys.page_count != values.page_count or keys.page_size != values.page_size or keys.heads != values.heads:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise ValueError(f"k_pages and v_pages have shapes {shapes}, which differ in pages, page_size or kv_heads")
    return arrays, pools


def checked_tables(
    tokens: OperandT,
    name: str,
    pages: PageGrid,
    page_table: Indices | None,
    lengths: Indices,
    query_lengths: Indices | None = None,
    starts: Indices | None = None,
    active: Indices | None = None,
    writing: bool = False,
) -> CallerTables[OperandT]:
    """Check the shapes of a page table and of the vectors that go with it.

    `tokens`, which errors call `name`, is [tokens, heads, dim] or [sequences, tokens, heads, dim].
    """
    device = tokens.device
    ends = indices(lengths, "lengths", "sequences", device=device)
    sequences = len(ends)
    counts = None if query_lengths is None else _per_sequence(query_lengths, "query_lengths", sequences, device)
    firsts = None if starts is None else _per_sequence(starts, "starts", sequences, device)
    flags = None if active is None else _per_sequence(active, "active", sequences, device)

    token_count = math.prod(tokens.shape[:-2])
    if tokens.ndim != 3:
        shape_fits = tokens.ndim == 4 and counts is None and len(tokens) == sequences
    elif sequences == 0:
        shape_fits = token_count == 0
    else:
        shape_fits = counts is not None or token_count % sequences == 0
    if not shape_fits:
        raise ValueError(
            f"{name} has shape {tokens.shape}, but must be [tokens, heads, dim] with query_lengths, "
            f"or else have the same number of tokens for each of the {sequences} sequences"
        )

    table = None
    if page_table is not None:
        table = indices(page_table, "page_table", "sequences", "pages", device=device)
        if len(table) != sequences:
            raise ValueError(f"page_table has {len(table)} rows, but there are {sequences} lengths")
    elif sequences > pages.page_count:
        raise ValueError(f"there are {sequences} lengths, but the dense cache holds {pages.page_count} sequences")
    return CallerTables(
        tokens=token_count,
        page_count=pages.page_count,
        page_size=pages.page_size,
        page_table=table,
        lengths=ends,
        query_lengths=counts,
        starts=firsts,
        active=flags,
        writing=writing,
    )


def _per_sequence(given: Indices, name: str, sequences: int, device: str) -> Array:
    vector = indices(given, name, device=device)
    check_shape(vector, name, (sequences,), "that of lengths")
    return vector
