"""One sequence's way through the engine, and the answer that it writes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from octavo.engine.held import Held
from octavo.engine.sampling import Sampling, log_probabilities
from octavo.errors import ModelError
from octavo.models.tokenizer import TextStream, Tokenizer


@dataclass(frozen=True)
class Completion:
    """One answer: its new tokens, their text, and why it ended."""

    text: str
    token_ids: list[int]  # the new tokens, with those that ended them
    finish_reason: str  # "stop" or "length"; or, for a stream, "cancelled"
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which did not have to be computed
    logprobs: list[float] | None = None  # of each new token
    top_logprobs: list[dict[int, float]] | None = None  # of the likeliest ids in each place


class Answer:
    """It chooses each next token, and spells the text in `pieces`, none of which a stop string can take back."""

    def __init__(
        self,
        sampling: Sampling,
        generator: np.random.Generator,
        tokenizer: Tokenizer,
        stop_tokens: frozenset[int],
        agreed: Callable[[int], int] = int,
    ) -> None:
        """`agreed` turns its own choice into the one that every rank takes."""
        self._agreed = agreed
        self._sampling, self._generator, self._tokenizer = sampling, generator, tokenizer
        self._stop_tokens = stop_tokens | tokenizer.special_ids(sampling.stop)  # which never show in the text
        self._text: TextStream | None = None
        self._seen, self._withheld = set[int](), ""
        self.pieces, self.logprobs = list[str](), list[tuple[float, dict[int, float]]]()

    def add(self, logits: np.ndarray, tokens: list[int], last: bool) -> bool:
        """Append a token to `tokens`, and say whether it stops the answer."""
        sampling = self._sampling
        if not self._text:
            self._text, self._seen = TextStream(self._tokenizer, tokens), set(tokens if self._penalises else ())
        token = self._agreed(sampling.choose(logits, self._seen, self._generator))
        if sampling.logprobs is not None:
            self.logprobs.append(log_probabilities(logits, token, sampling.logprobs))
        if self._penalises:
            self._seen.add(token)
        tokens.append(token)
        stopped = token in self._stop_tokens
        return self.spell([] if stopped else [token], last or stopped) or stopped

    def spell(self, token_ids: list[int], last: bool) -> bool:
        """Whether the text has met a stop string."""
        assert self._text
        text = self._withheld + self._text.add(token_ids, last)
        found = [place for stop in self._sampling.stop if (place := text.find(stop)) >= 0]
        end = min(found) if found else len(text) if last else self._start_of_possible_stop(text)
        self._withheld = text[end:]
        if end:
            self.pieces.append(text[:end])
        return bool(found)

    def scores(self) -> tuple[list[float] | None, list[dict[int, float]] | None]:
        if self._sampling.logprobs is None:
            return None, None
        return [own for own, _ in self.logprobs], [best for _, best in self.logprobs]

    @property
    def _penalises(self) -> bool:
        return self._sampling.repetition_penalty != 1

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text) if self._sampling.stop else 0):
            if any(stop.startswith(text[start:]) for stop in self._sampling.stop):
                return start
        return len(text)


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt's, then the generated ones
    prompt_length: int
    max_length: int
    answer: Answer | None = None  # or None, if the prompt is only to be read
    prefix: Held | None = None  # that the prompt starts with
    shares: bool = True  # whether it takes pages from earlier prompts, and leaves its own for later ones
    siblings: list["Request"] = field(default_factory=list)  # other samples, which fork from it at the prompt's end
    logits: np.ndarray | None = None  # to fill in, for the prompt's last tokens
    on_read: Callable[[int], None] | None = None  # gets its sequence, once the prompt is in it
    sequence: int = -1
    cached: int = 0  # how many of the tokens are in the cache
    reused: int = 0  # and how many were there when it first started
    steps: int = 0  # that it has taken part in
    finish_reason: str | None = None
    error: Exception | None = None

    def finish(self, reason: str, error: Exception | None = None) -> None:
        if not self.finish_reason:
            self.error, self.finish_reason = error, reason

    def logits_wanted(self, count: int) -> int:
        """After how many of its next `count` tokens, which are the last of them."""
        to_come = len(self.tokens) - self.cached - count
        wanted = 1 if self.answer else 0 if self.logits is None else len(self.logits)
        return min(max(wanted - to_come, 0), count)

    def take(self, logits: np.ndarray) -> None:
        """Those that it wanted, once the step's tokens are cached."""
        if self.logits is not None and len(logits):
            stop = len(self.logits) - (self.prompt_length - self.cached)
            self.logits[stop - len(logits) : stop] = logits
        if self.answer and len(logits):
            last = len(self.tokens) + 1 == self.max_length
            try:
                if (stopped := self.answer.add(logits[0], self.tokens, last)) or last:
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
        text, new = "".join(self.answer.pieces), self.tokens[self.prompt_length :]
        return Completion(text, new, str(self.finish_reason), self.reused, *self.answer.scores())
