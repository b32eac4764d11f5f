"""Which tokens to run next. Nothing here touches a tensor."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from octavo.engine.prefix import Prefix
from octavo.engine.prefixes import PrefixCache

STEP_TOKENS = 512  # bounds the activations, and is many enough that reading the weights costs little
MOST_RUNNING = 64  # bounds the logits


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt's, then the generated ones
    prompt_length: int
    max_length: int
    prefix: Prefix | None = None  # that the prompt starts with
    shares: bool = True  # whether it takes pages from earlier prompts, and leaves its own for later ones
    sequence: int = -1
    cached: int = 0  # how many of the tokens are in the cache
    reused: int = 0  # and how many were there when it started
    finish_reason: str | None = None


class Scheduler:
    """Starts requests in order, each once the cache has room for its longest outcome.

    Prompts are cut at the ends of pages, so a quantised page has the same codes however it was scheduled. A prompt's
    last step has at least `last_chunk` tokens. Generated tokens are kept for reuse if decoding them is `exact`.
    """

    def __init__(self, prefixes: PrefixCache, requests: Iterable[Request], last_chunk: int, exact: bool) -> None:
        self._prefixes, self._cache, self._last_chunk, self._exact = prefixes, prefixes.cache, last_chunk, exact
        self._waiting, self._running = deque(requests), list[Request]()
        self._reading: list[Request] = []  # whose prompts will be shared once they have been read

    def schedule(self) -> list[tuple[Request, int]]:
        """The next step's requests, each with a count of new tokens; or nothing, once all have finished."""
        for request in [request for request in self._reading if request.cached >= request.prompt_length]:
            self._reading.remove(request)
            self._prefixes.keep(self._cache.fork(request.sequence), request.tokens[: request.prompt_length])
        self._retire([request for request in self._running if request.finish_reason])
        batch, room, number = [], STEP_TOKENS, 0
        while room and (number < len(self._running) or self._start_next()):
            request, number = self._running[number], number + 1
            if count := self._chunk(request, room):
                batch.append((request, count))
                room -= count
        return batch

    def close(self) -> None:
        self._retire(self._running.copy())

    def _chunk(self, request: Request, room: int) -> int:
        if (remaining := len(request.tokens) - request.cached) <= room:
            return remaining
        stop = min(request.cached + room, len(request.tokens) - self._last_chunk)
        count = stop - stop % self._cache.page_size - request.cached
        return count if count > 1 else 0  # one token would count as a decode

    def _start_next(self) -> bool:
        if not self._waiting or len(self._running) == MOST_RUNNING:
            return False
        request = self._waiting[0]
        reusable = request.tokens[: max(len(request.tokens) - self._last_chunk, 0) * request.shares]
        if request.prefix:
            request.sequence = self._cache.fork(request.prefix.sequence_in(self._prefixes))
        else:
            request.sequence = self._prefixes.start(reusable)
        request.reused = request.cached = self._cache.length(request.sequence)
        more = request.cached + self._cache.page_size
        coming = len(reusable) >= more and any(other.tokens[:more] == reusable[:more] for other in self._reading)
        # With nothing running there is nothing to wait for, and the cache itself reports if it fills.
        if self._running and (coming or not self._has_room(request)):
            self._cache.free(request.sequence)
            return False
        self._running.append(self._waiting.popleft())
        if request.shares and self._prefixes.enabled:
            self._reading.append(request)
        return True

    def _retire(self, requests: list[Request]) -> None:
        for request in requests:
            self._running.remove(request)
            valid = request.cached if self._exact else min(request.cached, request.prompt_length)
            self._prefixes.keep(request.sequence, request.tokens[: valid * request.shares])

    def _has_room(self, newcomer: Request) -> bool:
        size, requests = self._cache.page_size, [*self._running, newcomer]
        # A prefix's last page is copied when a request adds to it.
        return self._prefixes.make_room(
            sum(-each.cached // size - -each.max_length // size + bool(each.prefix) for each in requests)
        )
