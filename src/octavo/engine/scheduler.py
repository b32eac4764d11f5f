"""Which tokens to run next. Nothing here touches a tensor."""

from collections import deque
from collections.abc import Iterable, Iterator

from octavo.engine.prefixes import PrefixCache
from octavo.engine.request import Request, SharedStart
from octavo.errors import CacheFull

STEP_TOKENS = 512  # bounds the activations, and is many enough that reading the weights costs little
MOST_RUNNING = 64  # in one step, which bounds the logits

Schedule = list[tuple[Request, int]]  # a step's requests, with each one's count of new tokens


def _is_reading(request: Request) -> bool:
    return request.cached < request.prompt_length


class Scheduler:
    """Starts requests in order, as the cache has room. If it fills, the latest are preempted and recomputed.

    Requests that a caller is waiting for come before streams that nobody is reading.

    Prompts are cut at the ends of pages, so a quantised page has the same codes however it was scheduled. A prompt's
    last step has at least `last_chunk` tokens. Decoding is `exact` if it gives the bits that reading a prompt would:
    only then are generated tokens kept for reuse, and read again in chunks.
    """

    def __init__(self, prefixes: PrefixCache, last_chunk: int, exact: bool) -> None:
        self._prefixes, self._cache = prefixes, prefixes.cache
        self._last_chunk, self._exact = last_chunk, exact
        self.waiting = deque[Request]()
        self.running: list[Request] = []
        self._reading: list[Request] = []  # whose prompts will be shared once they have been read
        self._blocked: Request | None = None  # which cannot start until another has read its prompt or left
        self._lacks_room = False  # whether it is for want of pages

    def schedule(self) -> Schedule:
        """The next step, for which the cache has room."""
        self.tidy()
        while (batch := self._plan()) and not self._has_room(batch):
            if len(self.running) > 1:
                unread = [request for request in self.running if not request.is_awaited]
                self.preempt((unread or self.running)[-1:])
            elif not (self._prefixes.clear() or self._drop_read_prompts()):
                self._end_for_want_of_room(self.running[0])
                self.tidy()
        return batch

    def tidy(self) -> None:
        """Share the prompts that have been read, and let go of the requests that have finished."""
        for request in [request for request in self._reading if not _is_reading(request)]:
            self._reading.remove(request)
            self._blocked = None
            self._prefixes.keep(self._cache.fork(request.sequence), request.prompt)
        for request in [request for request in self.running if request.finish_reason]:
            self._retire(request)
            request.prefix = None
        self._drop_cancelled()
        self._prefixes.deferred_frees.free()

    def branch(self, request: Request) -> list[Request]:
        """Queue the other samples of a prompt that has just been read. Each forks its pages once there is room."""
        siblings, request.siblings = request.siblings, []
        read_prompt = SharedStart(self._prefixes.deferred_frees.ref_to_fork(request.sequence), request.cached)
        for sibling in siblings:
            sibling.read_prompt = read_prompt
            sibling.cached = sibling.reused = request.cached
        self.waiting.extendleft(reversed(siblings))
        return siblings

    def preempt(self, requests: Iterable[Request]) -> None:
        """Give up their pages, and return them to the front of the queue."""
        for request in reversed(list(requests)):
            self._retire(request)
            self.waiting.appendleft(request)
            self._blocked, self._lacks_room = request, True

    def _plan(self) -> Schedule:
        awaited, unread = list[Request](), list[Request]()
        for request in self.running:
            (awaited if request.is_awaited else unread).append(request)
        batch, room = Schedule(), STEP_TOKENS
        # Every answer that fits in the step keeps a token of it, so a long prompt never halts one.
        kept = min(sum(not _is_reading(request) for request in unread), MOST_RUNNING - 1)
        for candidates, spare in (self._awaited_in_turn(awaited, unread), kept), (self._unread_in_turn(unread), 0):
            while room > spare and len(batch) < MOST_RUNNING and (next_one := next(candidates, None)):
                if count := self._chunk(next_one, room - spare):
                    batch.append((next_one, count))
                    room -= count
        return batch

    def _awaited_in_turn(self, awaited: list[Request], unread: list[Request]) -> Iterator[Request]:
        """Answers, then prompts, then newcomers. A newcomer may take the pages of streams in `unread`."""
        yield from sorted(awaited, key=_is_reading)
        for _ in range(MOST_RUNNING - len(awaited)):
            request = self._first_waiting(awaited_only=True)
            if not request:
                return
            while not self._start(request):
                # One that has run before waits its turn, or two streams that are read by turns would evict each other.
                if request.steps or not (unread and self._lacks_room):
                    return
                self.waiting.popleft()
                self.preempt([unread.pop()])
                self.waiting.appendleft(request)
            yield request

    def _unread_in_turn(self, unread: list[Request]) -> Iterator[Request]:
        yield from sorted(unread, key=_is_reading)
        while len(self.running) < MOST_RUNNING and (request := self._first_waiting()) and self._start(request):
            yield request

    def _first_waiting(self, awaited_only: bool = False) -> Request | None:
        """It is left at the front of the queue, to which other threads may be appending."""
        self._drop_cancelled()
        if awaited_only and self.waiting and not self.waiting[0].is_awaited:
            queued = [self.waiting.popleft() for _ in range(len(self.waiting))]
            queued.sort(key=lambda request: not request.is_awaited)
            self.waiting.extendleft(reversed(queued))
            self._drop_cancelled()
            if self.waiting and not self.waiting[0].is_awaited:
                return None
        return self.waiting[0] if self.waiting else None

    def _known(self, request: Request) -> int:
        """How many of its tokens may be read in chunks."""
        return request.length if self._exact else request.prompt_length

    def _chunk(self, request: Request, room: int) -> int:
        """How many of its tokens to run in a step that has room for this many."""
        if (remaining := self._known(request) - request.cached) <= room:
            return max(remaining, 1)
        stop = min(request.cached + room, self._known(request) - self._last_chunk)
        count = stop - stop % self._cache.page_size - request.cached
        return count if count > 1 else 0  # one token would count as a decode

    def _start(self, request: Request) -> bool:
        """Start the request at the front of the queue, if it can be. With nothing running, it always can."""
        if self.running and request is self._blocked:
            return False
        reusable = request.tokens(0, max(self._known(request) - self._last_chunk, 0) if request.shares else 0)
        if start := request.read_prompt or request.prefix:
            request.sequence = self._cache.fork(start.ref.sequence)
            self._cache.truncate(request.sequence, start.length)
        else:
            request.sequence = self._prefixes.start(reusable)
        request.cached = self._cache.length(request.sequence)
        more = request.cached + self._cache.page_size
        # If a running request is reading the same next page, waiting for that saves computing it twice.
        coming = len(reusable) >= more and any(other.prompt[:more] == reusable[:more] for other in self._reading)
        if self.running and (
            coming or not self._has_room([self._expected_growth(each) for each in (*self.running, request)])
        ):
            self._cache.free(request.sequence)
            self._blocked, self._lacks_room = request, not coming
            return False
        request.reused = request.reused if request.steps else request.cached
        self.running.append(self.waiting.popleft())
        if request.shares and self._prefixes.enabled and not request.read_prompt:
            self._reading.append(request)
        request.read_prompt = None
        return True

    def _drop_cancelled(self) -> None:
        while self.waiting and self.waiting[0].finish_reason:
            request = self.waiting.popleft()
            request.prefix = request.read_prompt = None

    def _drop_read_prompts(self) -> bool:
        """Whether any waiting sample held its prompt's pages. Those samples will read the prompt again."""
        holders = [request for request in list(self.waiting) if request.read_prompt]
        for request in holders:
            request.read_prompt = None
        return bool(holders)

    def _expected_growth(self, request: Request) -> tuple[Request, int]:
        """Its tokens and a page more, so that a newcomer is not preempted at once."""
        return request, min(request.length + self._cache.page_size, request.max_length) - request.cached

    def _has_room(self, batch: Schedule) -> bool:
        sequences, counts = [request.sequence for request, _ in batch], [count for _, count in batch]
        return self._prefixes.make_room(lambda: self._cache.pages_needed(sequences, counts))

    def _retire(self, request: Request) -> None:
        """Stop running it, and hand its pages to the prefix cache."""
        self.running.remove(request)
        self._reading = [other for other in self._reading if other is not request]
        self._blocked = None
        valid = min(request.cached, self._known(request)) if request.shares else 0
        self._prefixes.keep(request.sequence, request.tokens(0, valid))

    def _end_for_want_of_room(self, request: Request) -> None:
        if request.answer and request.generated:
            request.finish("stop" if request.answer.flush() else "length")
        else:
            cause = f"open prefixes leave too little of the cache's {self._cache.capacity:,} tokens"
            request.finish("error", CacheFull(f"the prompt has {request.prompt_length:,} tokens, but {cause}"))
