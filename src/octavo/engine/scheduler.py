"""Which tokens to run next. Nothing here touches a tensor."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from octavo.cache.kv_cache import KVCache

STEP_TOKENS = 512  # bounds the activations, and is many enough that reading the weights costs little
MOST_RUNNING = 64  # bounds the logits


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt's, then the generated ones
    prompt_length: int
    max_length: int
    sequence: int = -1
    cached: int = 0  # how many of the tokens are in the cache
    finish_reason: str | None = None


class Scheduler:
    """Starts requests in order, each once the cache has room for its longest outcome."""

    def __init__(self, cache: KVCache, requests: Iterable[Request]) -> None:
        self._cache, self._waiting, self._running = cache, deque(requests), list[Request]()

    def schedule(self) -> list[tuple[Request, int]]:
        """The next step's requests, each with a count of new tokens; or nothing, once all have finished."""
        self._retire([request for request in self._running if request.finish_reason])
        # With nothing running there is nothing to wait for, and the cache itself reports if it fills.
        while self._waiting and (not self._running or self._has_room(self._waiting[0])):
            request = self._waiting.popleft()
            request.sequence = self._cache.new_sequence()
            self._running.append(request)
        batch, room = [], STEP_TOKENS
        for request in self._running:
            if count := min(room, len(request.tokens) - request.cached):
                batch.append((request, count))
                room -= count
        return batch

    def close(self) -> None:
        self._retire(self._running.copy())

    def _retire(self, requests: list[Request]) -> None:
        for request in requests:
            self._running.remove(request)
            self._cache.free(request.sequence)

    def _has_room(self, newcomer: Request) -> bool:
        size, requests = self._cache.page_size, [*self._running, newcomer]
        pages_to_come = sum(-request.cached // size - -request.max_length // size for request in requests)
        return len(requests) <= MOST_RUNNING and pages_to_come <= self._cache.free_pages
