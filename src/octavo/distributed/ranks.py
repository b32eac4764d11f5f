"""The only code that talks to other ranks."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from octavo.devices import torch_device
from octavo.errors import OctavoError, RankError

_POLLING_SECONDS = 0.005  # poll this long before sleeping, as waking takes about as long as a small collective
_PROBLEM_BYTES = 240
_MESSAGE = np.dtype([("digest", "<i8"), ("number", "<i8"), ("problem", f"S{_PROBLEM_BYTES}")])


def digest_of(*facts: object) -> int:
    """A signed 64-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), "little", signed=True)


def _stop_gloo_preempting() -> None:
    """Stop gloo's threads from preempting each other, by giving them the batch scheduling policy.

    With no idle core, such preemption stalls one collective in five for 3 ms.
    """
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            if "gloo" in (thread / "comm").read_text() and os.sched_getscheduler(int(thread.name)) == os.SCHED_OTHER:
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


class Ranks:
    """A process group, with collectives that notice when the ranks' calls have diverged.

    Diverged ranks must never pair one call's data with another's. So every message starts with a digest of what it is
    for, and a message of a new size is sent only after an *agreement*: a fixed-size collective that compares digests.
    """

    def __init__(self, group: Any, timeout: float, device: str) -> None:
        try:
            import torch.distributed
        except ImportError as error:
            raise OctavoError("a sharded cache needs torch; install Octavo's extra 'distributed'") from error
        if group is None and not torch.distributed.is_initialized():
            raise ValueError("there is no process group; call torch.distributed.init_process_group first")
        self._torch = torch
        self._group = torch.distributed.group.WORLD if group is None else group
        if not isinstance(self._group, torch.distributed.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that this process belongs to, not {group!r}")
        self.rank: int = self._group.rank()
        self.size: int = self._group.size()
        self.device = torch_device(device)
        backends = torch.distributed.get_backend_config(self._group)
        if f"{self.device.type}:" not in backends:
            raise ValueError(f"group's backend ({backends}) cannot send from {self.device}; use gloo or NCCL to suit")
        self.timeout = timeout
        self._lost = ""  # once a collective has failed, the message with which every later one fails
        self._noted = 0  # the digest of the facts that have been noted since the last agreement
        self.agreed = 0  # the digest of the last agreement
        _stop_gloo_preempting()

    def note(self, *facts: object) -> None:
        """Add facts to those that the next agreement compares, without communicating now."""
        self._noted = digest_of(self._noted, facts)

    def swap(self, outgoing: Any, incoming: Any) -> None:
        """All-gather on tensors [ranks, n]: rank `r`'s `outgoing[0]` becomes `incoming[r]` on every rank.

        It is done as an all-to-all, because gloo's all-gather goes round a ring and so waits for the network once for
        each rank.
        """
        if self._lost:
            raise RankError(self._lost)
        outgoing[1:] = outgoing[0]
        timeout = timedelta(seconds=self.timeout)
        try:
            work = self._group.all_to_all_single(incoming, outgoing, [], [], timeout)
            started = time.monotonic()
            while not work.is_completed() and time.monotonic() < started + _POLLING_SECONDS:
                os.sched_yield()
            work.wait(timeout)
        except RuntimeError as error:
            self._lost = (
                f"rank {self.rank} has lost the other ranks: one has died, or has been silent for "
                f"{self.timeout:g} seconds. The cache cannot be used again"
            )
            raise RankError(self._lost) from error

    def gathered(self, own: Any) -> Any:
        """Every rank's `own` tensor, stacked along a new first axis. The ranks must have agreed on its shape."""
        row = own.contiguous().flatten().view(self._torch.uint8)
        outgoing, incoming = self._torch.empty((2, self.size, len(row)), dtype=row.dtype, device=self.device)
        outgoing[0] = row
        self.swap(outgoing, incoming)
        return incoming.view(own.dtype).view(self.size, *own.shape).to(own.device)

    def agree(self, call: str, *facts: object, number: int = 0, problem: str = "") -> int:
        """Raise on every rank unless all have the same facts and none has a problem. Returns rank 0's `number`."""
        digest = digest_of(call, facts, self._noted)
        self._noted = 0
        own = np.array([(digest, number, problem.encode(errors="replace"))], _MESSAGE).view(np.uint8)
        messages = self.gathered(self._torch.from_numpy(own)).numpy().view(_MESSAGE)[:, 0]
        for rank, text in enumerate(messages["problem"].tolist()):
            if text:
                raise RankError(f"{call} failed on rank {rank}: {text.decode(errors='ignore')}")
        self.check_digests(call, messages["digest"].tolist())
        self.agreed = digest
        return int(messages["number"][0])

    def first(self, number: int) -> int:
        """Broadcast rank 0's `number` to every rank."""
        return self.agree("a choice", number=number)

    @contextmanager
    def agreeing(self, call: str) -> Iterator[list]:
        """Agree on the facts that the block adds to the list. If the block raises, every rank gets its error."""
        facts: list = []
        try:
            yield facts
        except RankError:
            raise
        except Exception as error:
            with suppress(RankError):
                self.agree(call, problem=f"{type(error).__name__}: {error}")
            raise
        self.agree(call, *facts)

    def check_digests(self, call: str, digests: list[int]) -> None:
        for rank, digest in enumerate(digests):
            if digest != digests[0]:
                raise RankError(
                    f"ranks 0 and {rank} differ in {call}: "
                    "every rank must make the same calls, in the same order, with the same arguments"
                )
