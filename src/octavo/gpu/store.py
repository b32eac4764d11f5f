"""A KV cache's memory on a GPU, and what the cache does to it: writing, reading, saving and restoring."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from octavo.arrays import MOVED_DTYPES, as_numpy, like
from octavo.devices import DeviceArray, torch_dtype
from octavo.formats import INT8, Format, QuantisedKV
from octavo.gpu import quantising, slots
from octavo.gpu.attention.launches import LayerPages
from octavo.gpu.launch import DeviceLaunch, Memo, allocate, run
from octavo.gpu.pages import paged
from octavo.gpu.steps import DeviceStep, slots_of
from octavo.snapshots import Side

_MOST_INT8_PAGE_SIZE = 256  # a page is quantised in one tile


def _to_host(tensor: torch.Tensor) -> np.ndarray:
    return as_numpy(tensor.cpu(), "a page", MOVED_DTYPES)


def _to_device(array: Any, beside: torch.Tensor) -> torch.Tensor:
    """Copy a host array to the device that `beside` is on."""
    return like(beside, np.array(array)).to(beside.device)


def _unpacked_ranges(ranges: torch.Tensor | None) -> torch.Tensor | None:
    """View int32 ranges [page, head, n] as f16 [page, head, scale or minimum, n]."""
    return None if ranges is None else ranges.view(torch.float16).unflatten(2, (-1, 2)).transpose(2, 3)


class DeviceStore:
    """The GPU's counterpart of `HostStore`. Its methods know a sequence by its page table, length and tail.

    Pages are [layer, page, head, token, dim]. In an int8 cache the values' codes are [layer, page, head, dim, token]
    instead, as the tensor cores want them, and a sequence's open page is a *tail* of f16, which is
    [layer, head, token, key and value].
    """

    def __init__(self, shape: Any, formats: Sequence[Format], values_in_keys: bool, device: str) -> None:
        self.shape = shape
        self.formats = formats
        self.values_in_keys = values_in_keys
        self.device = device
        self.page_count = shape.pages
        self.heads = shape.heads
        self.key_dim = shape.key_dim
        self.value_dim = shape.value_dim
        self.page_size = shape.page_size
        self.quantised = formats[0] is INT8
        if any(isinstance(each, QuantisedKV) for each in formats) and tuple(formats) != (INT8, INT8):
            raise ValueError("on a GPU, dtype must be 'int8' for both keys and values, or floats for both")
        if self.quantised and self.page_size > _MOST_INT8_PAGE_SIZE:
            raise ValueError(
                f"page_size must be at most {_MOST_INT8_PAGE_SIZE} with dtype 'int8', not {self.page_size}"
            )
        self.tokens_per_group = self.page_size if self.quantised else 0  # how many are quantised together
        # The dtypes in which the keys and the values are read.
        self.dtypes = [torch.float16 if self.quantised else torch_dtype(each.dtype) for each in formats[:2]]
        self._tail_shape = shape.layers, self.heads, self.page_size, self.key_dim + self.value_dim
        self._tensors: list[torch.Tensor] = []
        self.layers = self._allocate_int8_layers() if self.quantised else self._allocate_float_layers()

    def _allocate_pages(self, dtype: torch.dtype, *inner: int) -> torch.Tensor:
        """Allocate a tensor [layer, page, head, *inner], which `page` will then count as a part of each page."""
        tensor = self._empty((self.shape.layers, self.page_count, self.heads, *inner), dtype)
        self._tensors.append(tensor)
        return tensor

    def _allocate_float_layers(self) -> list[LayerPages]:
        key_dtype, value_dtype = self.dtypes
        keys = self._allocate_pages(key_dtype, self.page_size, self.key_dim)
        if self.values_in_keys:
            values = keys[..., : self.value_dim]
        else:
            values = self._allocate_pages(value_dtype, self.page_size, self.value_dim)
        return [LayerPages(paged(k, "PHND"), paged(v, "PHND")) for k, v in zip(keys, values, strict=True)]

    def _allocate_int8_layers(self) -> list[LayerPages]:
        keys = self._allocate_pages(torch.uint8, self.page_size, self.key_dim)
        values = self._allocate_pages(torch.uint8, self.value_dim, self.page_size)
        key_ranges = self._allocate_pages(torch.int32, self.key_dim)
        value_ranges = self._allocate_pages(torch.int32, self.page_size)
        tail = torch.empty(self._tail_shape, dtype=torch.float16, device="meta")  # only its strides are needed
        tail_keys, tail_values = self._keys_and_values(tail)
        tail_spacings = paged(tail_keys, "PHND").spacing, paged(tail_values, "PHND").spacing
        return [
            LayerPages(
                keys=paged(keys[layer], "PHND", key_ranges[layer]),
                values=paged(values[layer], "PHDN", value_ranges[layer]),
                tail=tail_spacings,
                tail_offset=layer * tail[0].nbytes,
            )
            for layer in range(self.shape.layers)
        ]

    def page(self, number: int) -> list[torch.Tensor]:
        """Return views of one page's bytes in every layer."""
        return [tensor[:, number].view(torch.uint8) for tensor in self._tensors]

    def new_step(self, tokens: int, sequences: int, pages: int, sharded: bool = False) -> DeviceStep:
        return DeviceStep(self.device, self.page_size, self.quantised, tokens, sequences, pages, sharded)

    def new_tail(self, original: torch.Tensor | None = None) -> torch.Tensor:
        """Allocate an open page of an int8 cache, as a copy of `original` if that is given."""
        tail = self._empty(self._tail_shape, torch.float16)
        return tail if original is None else tail.copy_(original)

    def reopen(self, layer: int, table: np.ndarray, position: int, tail: torch.Tensor) -> None:
        """Dequantise the full page that holds this position into `tail`, so that it can be written again."""
        tokens = self.read(layer, table[position // self.page_size :], self.page_size, None)
        for half, part in zip(self._keys_and_values(tail[layer]), tokens, strict=True):
            half.copy_(part.tensor.transpose(0, 1))

    def write(self, layer: int, k: DeviceArray, v: DeviceArray, step: DeviceStep) -> DeviceLaunch:
        """Make a launch that writes the step's new keys and values, [tokens, heads, dim]."""
        pages = self.layers[layer]

        def work(_: Memo) -> None:
            if self.quantised:
                quantising.write(pages.keys, pages.values, pages.tail_offset, step.runs, k.tensor, v.tensor)
            else:
                parts = (pages.keys,) if self.values_in_keys else (pages.keys, pages.values)
                slots.move(parts, (k.tensor, v.tensor), step.slots[: len(k)], reading=False)

        return DeviceLaunch(self.device).doing(work)

    def read(self, layer: int, table: np.ndarray, length: int, tail: torch.Tensor | None) -> list[DeviceArray]:
        """Return the keys and the values as floats, each [length, heads, dim]."""
        dims = self.key_dim, self.value_dim
        launch = DeviceLaunch(self.device)
        tokens = [self._empty((length, self.heads, dim), dtype) for dim, dtype in zip(dims, self.dtypes, strict=True)]
        keys, values = self.layers[layer].keys, self.layers[layer].values
        full_pages, open_tokens = divmod(length, self.page_size)
        if self.quantised and full_pages:
            pages = launch.indices(table[:full_pages])
            run([launch.doing(lambda _: quantising.read(keys, values, pages, *tokens))])
        elif not self.quantised and length:
            places = launch.indices(slots_of(table, np.arange(length), self.page_size))
            run([launch.doing(lambda _: slots.move((keys, values), tokens, places, reading=True))])
        if tail is not None and open_tokens:
            for part, half in zip(tokens, self._keys_and_values(tail[layer, :, :open_tokens]), strict=True):
                part[-open_tokens:] = half.transpose(0, 1)
        return [DeviceArray(part, self.device) for part in tokens]

    def snapshot(self, layer: int, table: np.ndarray, length: int, tail: torch.Tensor | None) -> list[Side]:
        """Return the keys and the values as they are stored, without dequantising them."""
        open_tokens = length % self.page_size if self.quantised else 0
        sides = []
        pages = self._page_numbers(table, length - open_tokens)
        for side, (tokens, ranges) in enumerate(self._by_token(layer)):
            body = _to_host(tokens[pages].flatten(0, 1)[: length - open_tokens])
            if ranges is None:
                sides.append(Side(body))
            else:
                if tail is None:
                    open_part = tokens[0, :0].half()  # no tokens, in the right shape
                else:
                    open_part = self._keys_and_values(tail[layer])[side].transpose(0, 1)[:open_tokens]
                sides.append(Side(body, _to_host(open_part), _to_host(ranges[pages])))
        return sides

    def restore(self, layer: int, table: np.ndarray, sides: list[Side], tail: torch.Tensor | None) -> None:
        """Write what `snapshot` returned to these pages and this tail."""
        pages = self._page_numbers(table, len(sides[0].body))
        for number, ((tokens, ranges), side) in enumerate(zip(self._by_token(layer), sides, strict=True)):
            whole = np.pad(side.body, [(0, -len(side.body) % self.page_size), (0, 0), (0, 0)])
            tokens[pages] = _to_device(whole, tokens).view(len(pages), *tokens.shape[1:])
            if ranges is not None:
                ranges[pages] = _to_device(side.ranges, ranges)
            if tail is not None:
                open_part = _to_device(side.open, tail)
                self._keys_and_values(tail[layer])[number][:, : len(open_part)] = open_part.transpose(0, 1)

    def _page_numbers(self, table: np.ndarray, tokens: int) -> torch.Tensor:
        """Return the pages that hold a sequence's first `tokens` tokens, as an index on the device."""
        return _to_device(table[: -(-tokens // self.page_size)].astype(np.int64), self._tensors[0])

    def _by_token(self, layer: int) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        """Yield views of a layer's keys and then its values, in the order of axes that a snapshot has.

        Each is the tokens [page, token, head, dim], and the f16 ranges [page, head, scale or minimum, n] or None.
        """
        keys, values = self.layers[layer].keys.memory, self.layers[layer].values.memory
        yield keys.data.transpose(1, 2), _unpacked_ranges(keys.ranges)
        value_tokens = values.data.permute(0, 3, 1, 2) if self.quantised else values.data.transpose(1, 2)
        yield value_tokens, _unpacked_ranges(values.ranges)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return allocate(shape, dtype, self.device)

    def _keys_and_values(self, tail: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return tail[..., : self.key_dim], tail[..., self.key_dim :]
