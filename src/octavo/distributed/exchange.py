"""Attention's one collective: every rank sends its (output, LSE) state to all the others."""

import math
import sys
from functools import lru_cache, partial
from typing import Any

from octavo.arrays import as_operand
from octavo.cpu.runtime.pool import python_launch
from octavo.devices import CPU, INTERPRETER
from octavo.distributed.ranks import Ranks, digest_of
from octavo.execution.dispatch import refuse_in_capture, submit, submit_to_device
from octavo.formats import F32
from octavo.scoring import Scoring

_HEADER_FLOATS = 16  # a digest, padded to a cache line
_KEPT_SHAPES = 2


class Exchange:
    """The buffers for states of one shape. Layers take turns in them."""

    def __init__(self, ranks: Ranks, device: str, shape: tuple[int, ...]) -> None:
        self.rank, self._ranks, self._device, self._shape = ranks.rank, ranks, device, shape
        torch, numbers, rows = sys.modules["torch"], math.prod(shape), math.prod(shape[:-1])
        size = _HEADER_FLOATS + -(-(numbers + rows) // _HEADER_FLOATS) * _HEADER_FLOATS
        self.packet_bytes = size * F32.bytes
        with torch.inference_mode(False):  # or else they could be changed only in that mode
            buffers = torch.zeros((2, ranks.size, size), dtype=torch.float32, device=ranks.device)
            self._outgoing, self._incoming = buffers
            self._own_digest, self._digests = buffers.view(torch.int64)[..., 0]
        states = [packet[_HEADER_FLOATS:] for packet in (self._outgoing[0], *self._incoming)]
        self.own_output, *self.outputs = (as_operand(each[:numbers].view(shape), "", device) for each in states)
        self.own_lse, *self.lses = (as_operand(each[numbers:][:rows].view(shape[:-1]), "", device) for each in states)

    def submit(self, layer: int, scoring: Scoring) -> None:
        options = [each if isinstance(each, int | float | None) else each.shape for each in scoring]
        swap = partial(self.swap, digest_of(layer, self._shape, options))
        if self._device == CPU:
            submit("exchange", [python_launch(swap)])
        else:
            from octavo.gpu.launch import DeviceLaunch

            submit_to_device("exchange", DeviceLaunch(self._device).doing(lambda _: swap()))

    def swap(self, digest: int) -> None:
        self._own_digest.fill_(digest ^ self._ranks.agreed)
        self._ranks.swap(self._outgoing, self._incoming)
        self._ranks.check_digests("attention", self._digests.tolist())


class Exchanges:
    def __init__(self, ranks: Ranks, device: str) -> None:
        self._device, self._of_shape = device, lru_cache(_KEPT_SHAPES)(partial(Exchange, ranks, device))

    def of(self, shape: tuple[int, ...]) -> Any:
        if self._device not in (CPU, INTERPRETER):  # a CUDA graph could not stop for the time-out or the digests
            refuse_in_capture("attention over a sharded cache on a GPU")
        return self._of_shape(shape)
