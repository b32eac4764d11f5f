"""Which tokens to run next. Nothing here touches a tensor."""

from collections import deque
from collections.abc import Iterable

from octavo.engine.prefixes import PrefixCache
from octavo.engine.request import Request
from octavo.errors import CacheFull

STEP_TOKENS = 512  # bounds the activations, and is many enough that reading the weights costs little
MOST_RUNNING = 64  # bounds the logits

Batch = list[tuple[Request, int]]  # with each one's count of new tokens


class Scheduler:
    """Starts requests in order, as the cache has room. If it fills, the latest go back to wait, and start again later.

    Prompts are cut at the ends of pages, so a quantised page has the same codes however it was scheduled. A prompt's
    last step has at least `last_chunk` tokens. Decoding is `exact` if it gives the bits that reading a prompt would:
    only then are generated tokens kept for reuse, and read again in chunks.
    """

    def __init__(self, prefixes: PrefixCache, last_chunk: int, exact: bool) -> None:
        self._prefixes, self._cache, self._last_chunk, self._exact = prefixes, prefixes.cache, last_chunk, exact
        self.waiting, self.running = deque[Request](), list[Request]()
        self._reading: list[Request] = []  # whose prompts will be shared once they have been read
        self._blocked: Request | None = None  # which cannot start until another has read its prompt or left

    def schedule(self) -> Batch:
        """The next step, for which the cache has room."""
        self.tidy()
        while (batch := self._plan()) and not self._has_room(batch):
            if len(self.running) > 1:
                self.put_back(self.running[-1:])
            elif not self._prefixes.clear():
                self._end_for_want_of_room(self.running[0])
                self.tidy()
        return batch

    def tidy(self) -> None:
        """Share the prompts that have been read, and let go of the requests that have finished."""
        for request in [request for request in self._reading if request.cached >= request.prompt_length]:
            self._reading.remove(request)
            self._blocked = None
            self._prefixes.keep(self._cache.fork(request.sequence), request.tokens[: request.prompt_length])
        for request in [request for request in self.running if request.finish_reason]:
            self._retire(request)
            request.prefix = None
        self._drop_cancelled()
        self._prefixes.abandoned.free()

    def branch(self, request: Request) -> list[Request]:
        """Start the other samples of a prompt that has just been read, on its pages."""
        siblings, request.siblings = request.siblings, []
        for sibling in siblings:
            sibling.sequence, sibling.tokens = self._cache.fork(request.sequence), request.tokens.copy()
            sibling.cached = sibling.reused = request.cached
            self.running.append(sibling)
        return siblings

    def put_back(self, requests: Iterable[Request]) -> None:
        for request in reversed(list(requests)):
            self._retire(request)
            self.waiting.appendleft(request)
            self._blocked = request

    def _plan(self) -> Batch:
        """Answers come before prompts, so a long prompt never halts them."""
        batch, room = Batch(), STEP_TOKENS
        ahead = deque(sorted(self.running[:MOST_RUNNING], key=lambda request: request.cached < request.prompt_length))
        while room and (request := ahead.popleft() if ahead else self._start_next()):
            if count := self._chunk(request, room):
                batch.append((request, count))
                room -= count
        return batch

    def _known(self, request: Request) -> int:
        """How many of its tokens may be read in chunks."""
        return len(request.tokens) if self._exact else request.prompt_length

    def _chunk(self, request: Request, room: int) -> int:
        if (remaining := self._known(request) - request.cached) <= room:
            return max(remaining, 1)
        stop = min(request.cached + room, self._known(request) - self._last_chunk)
        count = stop - stop % self._cache.page_size - request.cached
        return count if count > 1 else 0  # one token would count as a decode

    def _start_next(self) -> Request | None:
        self._drop_cancelled()
        # With nothing running there is nothing to wait for.
        if not self.waiting or len(self.running) >= MOST_RUNNING or (self.running and self.waiting[0] is self._blocked):
            return None
        request = self.waiting[0]
        reusable = request.tokens[: max(self._known(request) - self._last_chunk, 0) * request.shares]
        request.sequence = (
            self._cache.fork(request.prefix.sequence) if request.prefix else self._prefixes.start(reusable)
        )
        request.cached = self._cache.length(request.sequence)
        more = request.cached + self._cache.page_size
        coming = len(reusable) >= more and any(other.tokens[:more] == reusable[:more] for other in self._reading)
        if self.running and (coming or not self._has_room([self._outlook(each) for each in (*self.running, request)])):
            self._cache.free(request.sequence)
            self._blocked = request
            return None
        request.reused = request.reused if request.steps else request.cached
        self.running.append(self.waiting.popleft())
        if request.shares and self._prefixes.enabled:
            self._reading.append(request)
        return request

    def _drop_cancelled(self) -> None:
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft().prefix = None

    def _outlook(self, request: Request) -> tuple[Request, int]:
        """Its tokens and a page more, so that a newcomer is not put back at once."""
        return request, min(len(request.tokens) + self._cache.page_size, request.max_length) - request.cached

    def _has_room(self, batch: Batch) -> bool:
        sequences, counts = [request.sequence for request, _ in batch], [count for _, count in batch]
        return self._prefixes.make_room(lambda: self._cache.pages_needed(sequences, counts))

    def _retire(self, request: Request) -> None:
        self.running.remove(request)
        self._reading, self._blocked = [other for other in self._reading if other is not request], None
        valid = min(request.cached, self._known(request))
        self._prefixes.keep(request.sequence, request.tokens[: valid * request.shares])

    def _end_for_want_of_room(self, request: Request) -> None:
        if request.answer and len(request.tokens) > request.prompt_length:
            request.finish("stop" if request.answer.spell([], last=True) else "length")
        else:
            cause = f"open prefixes leave too little of the cache's {self._cache.capacity:,} tokens"
            request.finish("error", CacheFull(f"the prompt has {request.prompt_length:,} tokens, but {cause}"))
