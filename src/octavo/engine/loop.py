"""The loop that schedules, runs and samples.

It has no thread of its own. Whichever caller is waiting takes the next step for every request, so requests from
several threads, or from several open streams, share their steps.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from itertools import pairwise
from queue import SimpleQueue

import numpy as np

from octavo.cpu.runtime.lock import LOCK, lock_if_idle
from octavo.distributed.ranks import Ranks
from octavo.engine.request import Request
from octavo.engine.runner import Runner
from octavo.engine.scheduler import Schedule, Scheduler
from octavo.errors import CacheFull
from octavo.execution.dispatch import eagerly
from octavo.interrupts import deferred
from octavo.models.decoder import Vocabulary


class Loop:
    def __init__(self, scheduler: Scheduler, runner: Runner, vocabulary: Vocabulary, ranks: Ranks | None) -> None:
        self._scheduler, self._runner, self._vocabulary = scheduler, runner, vocabulary
        self._ranks = ranks  # of a sharded cache
        self._turn = threading.Lock()  # held by the thread that is taking a step
        self._untidy = False  # whether cancelled requests may still hold pages
        # Each waiting thread has a queue, which gets an item after every turn. Unlike notifying a condition, adding
        # to such a queue is safe anywhere, even inside the garbage collector.
        self._bells: set[SimpleQueue] = set()
        _loops.add(self)

    def submit(self, requests: Iterable[Request]) -> None:
        self._scheduler.waiting.extend(requests)

    def wait(self, ready: Callable[[], object]) -> None:
        """Take steps, or let another thread take them, until `ready()`."""
        self._bells.add(bell := SimpleQueue[None]())
        try:
            while not ready():
                if not self._take_turn(self._step) or not bell.empty():
                    bell.get()
        finally:
            self._bells.discard(bell)
            self.tidy_up()

    def cancel(self, requests: Iterable[Request]) -> None:
        """It never waits. If a step or an op is under way, their pages are freed by that step or the next."""
        with deferred:
            self.abandon(requests)
            self.tidy_up()

    def abandon(self, requests: Iterable[Request]) -> None:
        """Cancel them, and leave their pages for the next call. It takes no lock, so a finaliser may call it."""
        for request in requests:
            request.finish("cancelled")
        self._untidy = True

    def tidy_up(self) -> None:
        """Free the pages of cancelled requests, if that needs no wait."""
        while self._untidy:
            with lock_if_idle() as is_locked:
                if not (is_locked and self._take_turn(self._tidy)):
                    return

    def recover_from_fork(self) -> None:
        """In a forked child, the thread that was taking a step is gone, so that step's requests start again."""
        if self._turn.locked():
            self._turn = threading.Lock()
            self._scheduler.preempt(self._scheduler.running)

    def _take_turn(self, action: Callable[[], None]) -> bool:
        """Do the action unless another thread has the turn, and say whether it was done."""
        with deferred:
            if not self._turn.acquire(blocking=False):
                return False
            try:
                action()
            finally:
                self._turn.release()
                for bell in self._bells.copy():
                    bell.put(None)
        return True

    def _tidy(self) -> None:
        self._untidy = False
        with LOCK:
            self._scheduler.tidy()

    @eagerly()  # even inside a stream or a capture, since it reads its results
    @np.errstate(all="ignore")  # the step serves every caller, so one's settings must not raise in another's sampling
    def _step(self) -> None:
        with LOCK:
            batch = self._scheduler.schedule()
        try:
            if batch:
                self._run(batch)
        except CacheFull:
            pass  # another thread has loaded a prefix into the room, so nothing has changed
        except BaseException:
            with LOCK:  # their last tokens may be half written
                self._scheduler.preempt(self._scheduler.running)
            raise
        self._tidy()

    def _run(self, batch: Schedule) -> None:
        token_ids: list[int] = []
        wanted: list[int] = []  # the tokens that need logits
        ending: list[int] = []  # the requests whose prompts end in this step
        rows = [0]  # where each request's logits start
        for place, (request, count) in enumerate(batch):
            token_ids += request.tokens(request.cached, request.cached + count)
            wanted += range(len(token_ids) - request.logits_wanted(count), len(token_ids))
            rows.append(len(wanted))
            if request.answer and request.cached + count == request.prompt_length:
                ending.append(place)
        sequences = [request.sequence for request, _ in batch]
        counts = [count for _, count in batch]
        if self._ranks:
            self._ranks.note(token_ids)
        embedded = self._vocabulary.embed(np.array(token_ids))
        logits = self._vocabulary.capped(self._runner.forward(sequences, counts, embedded, wanted, ending=ending))
        for (request, count), (start, stop) in zip(batch, pairwise(rows), strict=True):
            request.cached += count  # only now, so that an interrupted step leaves no page for reuse
            if request.siblings and stop > start:
                with LOCK:  # so that no fork finds a sample waiting without its first token
                    for sibling in self._scheduler.branch(request):
                        sibling.take(logits[start:stop])
            request.take(logits[start:stop])


def _after_fork() -> None:
    for loop in _loops:
        loop.recover_from_fork()


_loops: weakref.WeakSet[Loop] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
