"""Pages that Octavo lays out in the CPU's memory, and what their owner does to them outside of a step."""

from typing import Any

import numpy as np

from octavo.cpu.gemm.kv_codes import RANGE_BYTES
from octavo.cpu.kv import transfer
from octavo.cpu.kv.batches import Member, PackedBatch
from octavo.cpu.kv.pages import PageFormat, SheetPages, StoreShape, fits_sheets, tokens_per_sheet
from octavo.cpu.kv.strided import RowPages
from octavo.cpu.runtime.pool import run
from octavo.formats import F16, F32, U8, QuantisedKV
from octavo.snapshots import Side


class HostStore:
    def __init__(self, shape: StoreShape, formats: PageFormat, values_in_keys: bool = False) -> None:
        self.shape, self.formats, self.values_in_keys = shape, formats, values_in_keys
        # With values in keys, a sheet could serve only one of the two products, as they sum over different axes.
        in_rows = values_in_keys or not fits_sheets(shape.page_size)
        self.pages: Any = RowPages(shape, formats, values_in_keys) if in_rows else SheetPages(shape, formats)
        self.tokens_per_group: int = tokens_per_sheet(shape.page_size) * formats.quantised  # are quantised together

    def page(self, number: int) -> list[np.ndarray]:
        """The bytes of one page in every layer."""
        return self.pages.page(number)

    def new_tail(self, original: np.ndarray | None = None) -> np.ndarray:
        """Room for an open sheet."""
        return np.zeros(self.pages.tail_shape, np.uint8) if original is None else original.copy()

    def reopen(self, layer: int, table: np.ndarray, position: int, tail: np.ndarray) -> None:
        """Decode the sealed sheet that holds this position into `tail`."""
        batch = PackedBatch([Member(-1, position, 0, table, tail=tail)])
        run([transfer.reopening(self.pages, batch, layer)])

    def read(self, layer: int, table: np.ndarray, length: int, tail: np.ndarray | None) -> list[np.ndarray]:
        dtypes = [element.dtype for element in self.formats.open[:2]]
        return self._read(layer, Member(-1, length, length, table, tail=tail), dtypes, raw=False)

    def snapshot(self, layer: int, table: np.ndarray, length: int, tail: np.ndarray | None) -> list[Side]:
        """The keys and the values, as they are stored."""
        if not self.tokens_per_group:
            return [Side(tokens) for tokens in self.read(layer, table, length, None)]
        sealed, sides = length - length % self.tokens_per_group, []
        dtypes = [F32.dtype if isinstance(each, QuantisedKV) else each.dtype for each in self.formats[:2]]
        body = self._read(layer, Member(-1, sealed, sealed, table), dtypes, raw=True)
        rest = Member(-1, length, length - sealed, table, tail=tail)
        for side, opened in enumerate(self._read(layer, rest, [each.dtype for each in self.formats.open[:2]], False)):
            if isinstance(self.formats[side], QuantisedKV):
                memory, places = self._ranges(layer, table, sealed, side)
                ranges = memory[places][..., : self.shape.key_dim if side == 0 else None]
                sides.append(Side(body[side].astype(U8.dtype), opened, ranges))
            else:
                sides.append(Side(body[side], opened))
        return sides

    def restore(self, layer: int, table: np.ndarray, sides: list[Side], tail: np.ndarray | None) -> None:
        """The reverse of `snapshot`."""
        sealed, body = len(sides[0].body), [side.body.astype(F32.dtype) if side.coded else side.body for side in sides]
        run(transfer.launches(self.pages, PackedBatch([Member(-1, sealed, sealed, table)]), layer, body, True, True))
        for number, side in enumerate(sides):
            if side.ranges is not None:
                memory, places = self._ranges(layer, table, sealed, number)
                memory[places] = np.pad(side.ranges, [(0, 0)] * 3 + [(0, memory.shape[-1] - side.ranges.shape[-1])])
        if tail is not None:
            rest: Any = [side.open for side in sides]
            member = Member(-1, sealed + len(rest[0]), len(rest[0]), table, tail=tail)
            run(transfer.launches(self.pages, PackedBatch([member]), layer, rest, True, seals_open=True))

    def _read(self, layer: int, member: Member, dtypes: list[np.dtype], raw: bool) -> list[np.ndarray]:
        dims = self.shape.key_dim, self.shape.value_dim
        k, v = (
            np.empty((member.tokens, self.shape.heads, dim), dtype) for dim, dtype in zip(dims, dtypes, strict=True)
        )
        run(transfer.launches(self.pages, PackedBatch([member]), layer, (k, v), False, raw))
        if self.values_in_keys:
            v[:] = k[..., : dims[1]]
        return [k, v]

    def _ranges(self, layer: int, table: np.ndarray, tokens: int, side: int) -> tuple[np.ndarray, tuple]:
        """A view of one side's ranges, and the index that takes [sheets, heads, 2, depth] from it."""
        pages, per_page = self.pages, self.shape.page_size // self.tokens_per_group
        depth = (pages.key_depth, self.tokens_per_group)[side]
        sheets = pages.memory[layer].reshape(*pages.memory.shape[1:4], per_page, -1)
        ranges = sheets[..., side * pages.key_bytes :][..., : depth * RANGE_BYTES].view(F16.dtype)
        columns, in_page = np.divmod(np.arange(tokens // self.tokens_per_group), per_page)
        shelves, places = np.divmod(table[columns], pages.shelf_pages)
        return ranges.reshape(*ranges.shape[:-1], 2, depth), (shelves, slice(None), places, in_page)
