"""A KVCache's memory on a GPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from octavo.arrays import MOVED_DTYPES, as_numpy, like
from octavo.devices import DeviceArray, torch_dtype
from octavo.formats import INT8, Format, QuantisedKV
from octavo.gpu import quantising, slots
from octavo.gpu.attention.launches import Layer
from octavo.gpu.launch import DeviceLaunch, Memo, allocate, run
from octavo.gpu.pages import paged
from octavo.gpu.steps import DeviceStep, slots_of
from octavo.snapshots import Side

_MOST_INT8_PAGE_SIZE = 256  # a page is quantised in one tile


def _to_host(tensor: torch.Tensor) -> np.ndarray:
    return as_numpy(tensor.cpu(), "a page", MOVED_DTYPES)


def _to_device(array: Any, beside: torch.Tensor) -> torch.Tensor:
    return like(beside, np.array(array)).to(beside.device)


class DeviceStore:
    """Pages are [layer, page, head, token, dim]. Codes of values are transposed, as the tensor cores want them."""

    def __init__(self, shape: Any, formats: Sequence[Format], values_in_keys: bool, device: str) -> None:
        self.shape, self.formats, self.values_in_keys = shape, formats, values_in_keys
        layers, self.page_count, self.heads, self.key_dim, self.value_dim, self.page_size = shape
        self.device, self.quantised = device, formats[0] is INT8
        if any(isinstance(each, QuantisedKV) for each in formats) and tuple(formats) != (INT8, INT8):
            raise ValueError("on a GPU, dtype must be 'int8' for both keys and values, or floats for both")
        self.tokens_per_group = self.page_size * self.quantised
        if self.quantised and self.page_size > _MOST_INT8_PAGE_SIZE:
            raise ValueError(
                f"page_size must be at most {_MOST_INT8_PAGE_SIZE} with dtype 'int8', not {self.page_size}"
            )
        self.dtypes = [torch.float16 if self.quantised else torch_dtype(each.dtype) for each in formats[:2]]
        self._tail_shape = layers, self.heads, self.page_size, self.key_dim + self.value_dim
        self._tensors = list[torch.Tensor]()

        def part(dtype: torch.dtype, *inner: int) -> torch.Tensor:
            self._tensors.append(self._empty((layers, self.page_count, self.heads, *inner), dtype))
            return self._tensors[-1]

        keys = part(torch_dtype(formats[0].dtype), self.page_size, self.key_dim)
        if self.quantised:
            values = part(torch.uint8, self.value_dim, self.page_size)
            key_scales, value_scales = part(torch.int32, self.key_dim), part(torch.int32, self.page_size)
            tail = torch.empty(self._tail_shape, dtype=torch.float16, device="meta")
            spacings: Any = tuple(paged(half, "PHND").spacing for half in self._halves(tail))
            self.layers = [
                Layer(
                    paged(keys[n], "PHND", key_scales[n]), paged(values[n], "PHDN", value_scales[n]), spacings, offset
                )
                for n, offset in enumerate(range(0, tail.nbytes, tail[0].nbytes))
            ]
        else:
            inner = self.page_size, self.value_dim
            values = keys[..., : self.value_dim] if values_in_keys else part(self.dtypes[1], *inner)
            self.layers = [Layer(paged(k, "PHND"), paged(v, "PHND")) for k, v in zip(keys, values, strict=True)]

    def page(self, number: int) -> list[torch.Tensor]:
        """The bytes of one page in every layer."""
        return [tensor[:, number].view(torch.uint8) for tensor in self._tensors]

    def new_step(self, tokens: int, sequences: int, pages: int, sharded: bool = False) -> DeviceStep:
        return DeviceStep(self.device, self.page_size, self.quantised, tokens, sequences, pages, sharded)

    def new_tail(self, original: torch.Tensor | None = None) -> torch.Tensor:
        """Room for an open page of an int8 cache."""
        tail = self._empty(self._tail_shape, torch.float16)
        return tail if original is None else tail.copy_(original)

    def reopen(self, layer: int, table: np.ndarray, position: int, tail: torch.Tensor) -> None:
        """Decode the full page that holds this position into `tail`."""
        tokens = self.read(layer, table[position // self.page_size :], self.page_size, None)
        for half, part in zip(self._halves(tail[layer]), tokens, strict=True):
            half.copy_(part.tensor.transpose(0, 1))

    def write(self, layer: int, k: DeviceArray, v: DeviceArray, step: DeviceStep) -> DeviceLaunch:
        keys, values, _, tail_offset = self.layers[layer]

        def work(_: Memo) -> None:
            if self.quantised:
                quantising.write(keys, values, tail_offset, step.runs, k.tensor, v.tensor)
            else:
                parts = (keys, values)[: len(self._tensors)]
                slots.move(parts, (k.tensor, v.tensor), step.slots[: len(k)], reading=False)

        return DeviceLaunch(self.device).doing(work)

    def read(self, layer: int, table: np.ndarray, length: int, tail: torch.Tensor | None) -> list[DeviceArray]:
        dims, launch = (self.key_dim, self.value_dim), DeviceLaunch(self.device)
        tokens = [self._empty((length, self.heads, dim), dtype) for dim, dtype in zip(dims, self.dtypes, strict=True)]
        (keys, values, *_), (full, over) = self.layers[layer], divmod(length, self.page_size)
        if self.quantised and full:
            pages = launch.indices(table[:full])
            run([launch.doing(lambda _: quantising.read(keys, values, pages, *tokens))])
        elif not self.quantised and length:
            places = launch.indices(slots_of(table, np.arange(length), self.page_size))
            run([launch.doing(lambda _: slots.move((keys, values), tokens, places, reading=True))])
        if tail is not None and over:
            for part, half in zip(tokens, self._halves(tail[layer, :, :over]), strict=True):
                part[-over:] = half.transpose(0, 1)
        return [DeviceArray(part, self.device) for part in tokens]

    def snapshot(self, layer: int, table: np.ndarray, length: int, tail: torch.Tensor | None) -> list[Side]:
        """The keys and the values, as they are stored."""
        over, sides = length % self.page_size * self.quantised, []
        pages = self._page_numbers(table, length - over)
        for side, (tokens, scales) in enumerate(self._by_token(layer)):
            body = _to_host(tokens[pages].flatten(0, 1)[: length - over])
            if scales is None:
                sides.append(Side(body))
            else:
                opened = (
                    tokens[0, :0].half() if tail is None else self._halves(tail[layer])[side].transpose(0, 1)[:over]
                )
                sides.append(Side(body, _to_host(opened), _to_host(scales[pages])))
        return sides

    def restore(self, layer: int, table: np.ndarray, sides: list[Side], tail: torch.Tensor | None) -> None:
        """The reverse of `snapshot`."""
        pages = self._page_numbers(table, len(sides[0].body))
        for number, ((tokens, scales), side) in enumerate(zip(self._by_token(layer), sides, strict=True)):
            whole = np.pad(side.body, [(0, -len(side.body) % self.page_size), (0, 0), (0, 0)])
            tokens[pages] = _to_device(whole, tokens).view(len(pages), *tokens.shape[1:])
            if scales is not None:
                scales[pages] = _to_device(side.ranges, scales)
            if tail is not None:
                opened = _to_device(side.open, tail)
                self._halves(tail[layer])[number][:, : len(opened)] = opened.transpose(0, 1)

    def _page_numbers(self, table: np.ndarray, tokens: int) -> torch.Tensor:
        return _to_device(table[: -(-tokens // self.page_size)].astype(np.int64), self._tensors[0])

    def _by_token(self, layer: int) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        """For each side, views [page, token, head, dim] and, of its scales, [page, head, step or minimum, n]."""
        for side, part in enumerate(self.layers[layer][:2]):
            data, scales = part.memory.data, part.memory.scales
            tokens = data.permute(0, 3, 1, 2) if self.quantised and side else data.transpose(1, 2)
            yield tokens, None if scales is None else scales.view(torch.float16).unflatten(2, (-1, 2)).transpose(2, 3)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return allocate(shape, dtype, self.device)

    def _halves(self, tail: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return tail[..., : self.key_dim], tail[..., self.key_dim :]
