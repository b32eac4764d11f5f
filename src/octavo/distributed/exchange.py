"""Attention's one collective: every rank sends its (output, LSE) state to all the others."""

import math
import sys
from functools import lru_cache, partial
from typing import Any

from octavo.arrays import as_operand
from octavo.backends.interface import AnyBackend
from octavo.devices import Operand
from octavo.distributed.ranks import Ranks, digest_of
from octavo.execution.dispatch import refuse_in_capture
from octavo.formats import F32
from octavo.scoring import Scoring

_HEADER_FLOATS = 16  # an int64 digest, padded to a cache line
_KEPT_SHAPES = 2


class Exchange:
    """The buffers for outputs of one shape, which all the layers use in turn.

    Each rank sends one float32 packet: a header, its output, its LSE, and padding to a whole cache line. Attention
    writes to `own_output` and `own_lse`. After the exchange, `outputs` and `lses` hold every rank's state.
    """

    def __init__(self, ranks: Ranks, backend: AnyBackend, shape: tuple[int, ...]) -> None:
        self.rank = ranks.rank
        self._ranks = ranks
        self._backend = backend
        self._shape = shape
        torch = sys.modules["torch"]
        state_floats = math.prod(shape) + math.prod(shape[:-1])
        packet_floats = _HEADER_FLOATS + -(-state_floats // _HEADER_FLOATS) * _HEADER_FLOATS
        self.packet_bytes = packet_floats * F32.bytes
        with torch.inference_mode(False):  # tensors that are made in inference mode can be changed only in that mode
            buffers = torch.zeros((2, ranks.size, packet_floats), dtype=torch.float32, device=ranks.device)
            self._outgoing, self._incoming = buffers
            self._own_digest, self._digests = buffers.view(torch.int64)[..., 0]
        self.own_output, self.own_lse = self._state_in(self._outgoing[0])
        states = [self._state_in(packet) for packet in self._incoming]
        self.outputs = [output for output, _ in states]
        self.lses = [lse for _, lse in states]

    def submit(self, layer: int, scoring: Scoring) -> None:
        """Submit the exchange as an op. It fails unless all the ranks have the same layer, shape and options."""
        options = [each if isinstance(each, int | float | None) else each.shape for each in scoring]
        self._backend.call_python("exchange", partial(self.swap, digest_of(layer, self._shape, options)))

    def swap(self, digest: int) -> None:
        """Exchange the packets now, and check that every rank sent this digest."""
        self._own_digest.fill_(digest ^ self._ranks.agreed)
        self._ranks.swap(self._outgoing, self._incoming)
        self._ranks.check_digests("attention", self._digests.tolist())

    def _state_in(self, packet: Any) -> tuple[Operand, Operand]:
        """Views of the output and the LSE in a packet."""
        lse_start = _HEADER_FLOATS + math.prod(self._shape)
        output = packet[_HEADER_FLOATS:lse_start].view(self._shape)
        lse = packet[lse_start : lse_start + math.prod(self._shape[:-1])].view(self._shape[:-1])
        return as_operand(output, "", self._backend.device), as_operand(lse, "", self._backend.device)


class Exchanges:
    """Keeps the `Exchange` for each of the most recent shapes of output."""

    def __init__(self, ranks: Ranks, backend: AnyBackend) -> None:
        self._backend = backend
        self._of_shape = lru_cache(_KEPT_SHAPES)(partial(Exchange, ranks, backend))

    def of(self, shape: tuple[int, ...]) -> Exchange:
        if not self._backend.captures_python:  # a CUDA graph could not stop to check the time-out or the digests
            refuse_in_capture("attention over a sharded cache on a GPU")
        return self._of_shape(shape)
