"""`Backlog`: how a cache waits for the ops that streams have queued on it."""

from collections.abc import Callable, Hashable

from octavo.execution.destinations import destination


class Backlog:
    """The work that streams still have to do on one cache. It must finish before the cache's pages change hands."""

    def __init__(self) -> None:
        self._waits: dict[Hashable, Callable[[], None]] = {}  # by stream
        # Whether a graph's replay is queued. A replay reads its step when it runs, whereas a queued op has a copy.
        self.follows_steps = False

    def add(self, stream: Hashable, wait: Callable[[], None], follows_steps: bool) -> None:
        """Note the latest op that `stream` has queued on the cache. `wait()` returns once that op has finished."""
        self._waits[stream] = wait
        self.follows_steps |= follows_steps

    def wait(self) -> None:
        """Wait for every stream's queued work. Never call this with `LOCK` held, as a stream's task may need it."""
        for stream, wait in self._waits.copy().items():
            wait()
            if self._waits.get(stream) is wait:  # the stream has queued nothing more meanwhile
                self._waits.pop(stream, None)
        if not self._waits:
            self.follows_steps = False

    def wait_if_eager(self) -> None:
        """Wait for the queued work if the caller's next op would run at once, and so overtake it."""
        if self._waits and destination() is None:
            self.wait()
