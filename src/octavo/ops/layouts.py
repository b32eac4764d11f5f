"""Checking pages that the caller owns, and the tables that point into them."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from octavo.arguments import whole_number
from octavo.arrays import FLOAT_DTYPES, Array, as_operand, check_shape
from octavo.cpu.kv.strided import paged
from octavo.cpu.kv.tables import TableBatch
from octavo.devices import CPU, Operand
from octavo.execution.dispatch import indices

# The axes of the keys and of the values.
LAYOUTS = {"NHD": ("PNHD", "PNHD"), "HND": ("PHND", "PHND"), "vllm": ("PHCND", "PHDN")}
_AXIS_NAMES = {"P": "pages", "N": "page_size", "H": "kv_heads", "D": "dim", "C": "chunks"}
_MOST_PAGES = (1 << 31) - 1

Indices = Array | Sequence


def caller_pages(
    given: Sequence[Array], layout: str, most_dims: int, dtypes: Collection[np.dtype] = FLOAT_DTYPES, device: str = ""
) -> tuple[list[Any], list[Any]]:
    """The keys and the values, or the keys alone: as operands, and as their device's `Paged`."""
    if layout not in list(LAYOUTS):
        raise ValueError(f"layout must be one of {', '.join(map(repr, LAYOUTS))}, not {layout!r}")
    arrays, parts = list[Any](), list[Any]()
    for name, pages, axes in zip(("k_pages", "v_pages"), given, LAYOUTS[layout], strict=False):
        arrays.append(array := as_operand(pages, name, device, dtypes))
        device = array.device
        if array.ndim != len(axes) or 0 in array.shape[1:] or len(array) > _MOST_PAGES:
            wanted = ", ".join(_AXIS_NAMES[axis] for axis in axes)
            raise ValueError(f"{name} has shape {array.shape}, but in layout {layout!r} must be [{wanted}]")
        if device == CPU:
            parts.append(paged(array, axes, are_keys=not parts))
        else:
            from octavo.gpu import pages as gpu

            parts.append(gpu.paged(array.tensor, axes))
        whole_number(parts[-1].dim, f"the dim of {name}", 1, most_dims)
    if parts[0][1:4] != parts[-1][1:4]:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise ValueError(f"k_pages and v_pages have shapes {shapes}, which differ in pages, page_size or kv_heads")
    return arrays, parts


def table_batch(
    tokens: Operand,
    name: str,
    pages: Any,
    page_table: Indices | None,
    lengths: Indices,
    query_lengths: Indices | None = None,
    starts: Indices | None = None,
    active: Indices | None = None,
    writing: bool = False,
) -> Any:
    """A `TableBatch` on the CPU, and a `Batch` on a GPU.

    `tokens`, called `name`, is [tokens, heads, dim] or [sequences, tokens, heads, dim].
    """
    device = tokens.device
    lengths = indices(lengths, "lengths", "sequences", device=device)
    sequences, count, vectors = len(lengths), math.prod(tokens.shape[:-2]), []
    for vector_name, given in ("query_lengths", query_lengths), ("starts", starts), ("active", active):
        vectors.append(vector := None if given is None else indices(given, vector_name, device=device))
        if vector is not None:
            check_shape(vector, vector_name, lengths.shape, "that of lengths")
    even = query_lengths is None
    packed = tokens.ndim == 3 and not (even and count % sequences if sequences else count)
    if not packed and not (tokens.ndim == 4 and even and len(tokens) == sequences):
        raise ValueError(
            f"{name} has shape {tokens.shape}, but must be [tokens, heads, dim] with query_lengths, "
            f"or else have the same number of tokens for each of the {sequences} sequences"
        )
    table = None if page_table is None else indices(page_table, "page_table", "sequences", "pages", device=device)
    if table is not None and len(table) != sequences:
        raise ValueError(f"page_table has {len(table)} rows, but there are {sequences} lengths")
    if table is None and sequences > pages.page_count:
        raise ValueError(f"there are {sequences} lengths, but the dense cache holds {pages.page_count} sequences")
    if device == CPU:
        return TableBatch(count, pages.page_count, pages.page_size, table, (lengths, *vectors), writing)
    from octavo.ops import on_gpu

    return on_gpu.table_batch(device, count, pages, table, (lengths, *vectors), writing)
