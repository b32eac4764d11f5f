"""Reply: one answer, as it is written."""

from collections.abc import Callable, Iterator
from typing import Self

from octavo.engine.loop import Loop
from octavo.engine.request import Completion, Request
from octavo.tracing import methods_untraced

OnStep = Callable[[Request], None] | None


def follow(loop: Loop, request: Request, on_step: OnStep = None) -> Iterator[None]:
    """Take steps, and yield after each one that the request takes part in, and once it has finished."""
    steps_seen = 0

    def has_news() -> bool:
        return request.steps != steps_seen or bool(request.finish_reason)

    finished = False
    while not finished:
        loop.wait(has_news)
        finished = bool(request.finish_reason)  # before the steps are read, as another thread may be taking one
        if request.steps != steps_seen:
            steps_seen = request.steps
            if on_step:
                on_step(request)
        yield


@methods_untraced
class Reply(Iterator[str]):
    """The pieces of an answer's text. It is under way from when it is made until it ends, is closed or is dropped."""

    def __init__(self, loop: Loop, request: Request, on_step: OnStep) -> None:
        assert request.answer
        self._loop, self._request = loop, request
        self._steps = follow(loop, request, on_step)
        self._pieces = request.answer.pieces  # which grows with each step, whoever takes it
        self._taken = 0
        self._closed = False
        request.is_awaited = False
        loop.submit([request])

    def __next__(self) -> str:
        try:
            self._request.is_awaited = True
            while self._taken == len(self._pieces):
                next(self._steps)
        except StopIteration:
            self._request.raise_error()
            raise
        except BaseException:
            self.close()
            raise
        finally:
            self._request.is_awaited = False
        if self._closed:
            raise StopIteration
        self._taken += 1
        return self._pieces[self._taken - 1]

    @property
    def completion(self) -> Completion | None:
        """The whole answer, once it has ended or been cancelled."""
        return self._request.completion() if self._request.finish_reason else None

    def close(self) -> None:
        """Cancel the answer. Any thread may do so, even while another waits for a piece."""
        self._closed = True
        self._loop.cancel([self._request])

    def __del__(self) -> None:
        if hasattr(self, "_request"):  # unless a signal's exception came before it was set
            self._loop.abandon([self._request])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
