"""One sequence's way through the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from octavo.engine.answer import Answer
from octavo.engine.sequence_refs import SequenceRef
from octavo.errors import ModelError


@dataclass(frozen=True)
class Completion:
    """One answer: its new tokens, their text, and why it ended."""

    text: str
    token_ids: list[int]  # the new tokens, with those that ended them
    finish_reason: str  # "stop" or "length"; or, for a stream, "cancelled"
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which did not have to be computed
    logprobs: list[float] | None = None  # of each new token
    top_logprobs: list[dict[int, float]] | None = None  # of the likeliest ids in each place


class SharedStart(NamedTuple):
    """The first `length` tokens of a held sequence, which are also the first of a request."""

    ref: SequenceRef
    length: int


@dataclass(eq=False)
class Request:
    prompt: list[int]  # which all its samples share
    max_length: int
    answer: Answer | None = None  # or None, if the prompt is only to be read
    prefix: SharedStart | None = None  # from the caller's `Prefix`
    shares: bool = True  # whether it takes pages from earlier prompts, and leaves its own for later ones
    siblings: list["Request"] = field(default_factory=list)  # other samples, which fork from it at the prompt's end
    read_prompt: SharedStart | None = None  # for such a sample to start from, until it does or the pages are needed
    logits: np.ndarray | None = None  # to fill in, for the prompt's last tokens
    on_read: Callable[[int], None] | None = None  # gets its sequence, once the prompt is in it
    is_awaited: bool = True  # false for a stream, while nobody is asking for its next piece
    sequence: int = -1
    cached: int = 0  # how many of the tokens are in the cache
    reused: int = 0  # and how many were there when it first started
    steps: int = 0  # that it has taken part in
    finish_reason: str | None = None
    error: Exception | None = None

    @property
    def prompt_length(self) -> int:
        return len(self.prompt)

    @property
    def generated(self) -> list[int]:
        return self.answer.token_ids if self.answer else []

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.generated)

    def tokens(self, start: int, stop: int) -> list[int]:
        """A slice of the prompt's tokens followed by the generated ones."""
        prompt = self.prompt
        return prompt[start:stop] + self.generated[max(start - len(prompt), 0) : max(stop - len(prompt), 0)]

    def finish(self, reason: str, error: Exception | None = None) -> None:
        """It only sets fields, so any thread may call it at any moment."""
        if not self.finish_reason:
            self.error, self.finish_reason = error, reason

    def raise_error(self) -> None:
        """Raise the error that ended it, if there was one, and only once."""
        if self.error:
            try:
                raise self.error
            finally:
                self.error = None  # a cycle through its traceback would hold the caller's prefix

    def logits_wanted(self, count: int) -> int:
        """How many of its next `count` tokens need logits. They are the last of those."""
        to_come = self.length - self.cached - count
        wanted = 1 if self.answer else 0 if self.logits is None else len(self.logits)
        return min(max(wanted - to_come, 0), count)

    def take(self, logits: np.ndarray) -> None:
        """Consume this request's rows of logits from the step that has just run."""
        if self.logits is not None and len(logits):
            stop = len(self.logits) - (self.prompt_length - self.cached)
            self.logits[stop - len(logits) : stop] = logits
        if self.answer and len(logits):
            last = self.length + 1 == self.max_length
            try:
                if (stopped := self.answer.add(logits[0], last)) or last:
                    self.finish("stop" if stopped else "length")
            except ModelError as error:
                self.finish("error", error)
        elif not self.answer and self.cached == self.prompt_length:
            if self.on_read:
                self.on_read(self.sequence)
            self.finish("length")
        self.steps += 1

    def completion(self) -> Completion:
        assert self.answer
        text = "".join(self.answer.pieces)
        return Completion(text, self.generated.copy(), str(self.finish_reason), self.reused, *self.answer.scores())
