"""One answer as it is written: choosing each token, spelling it, and watching for what stops it."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from octavo.engine.sampling import Sampling, log_probabilities
from octavo.models.text.spelling import TextStream
from octavo.models.text.tokenizer import Tokenizer

_FIRST_SURROGATE = 0xD800


class Stops:
    """The tokens and the strings that end a call's answers.

    A special token has no text, yet a stop string may spell one, as in "\\n<|im_start|>". Each such token gets a
    marker: a lone surrogate, which no decoded text holds. It stands for the token in stop strings and in answers.
    """

    def __init__(self, tokenizer: Tokenizer, strings: Sequence[str]) -> None:
        self.tokens = tokenizer.endings.stop_tokens
        strings = [*strings, *tokenizer.endings.stop_strings]
        together = "".join(strings)
        spelt = sorted((text for text in tokenizer.special_ids if text in together), key=len, reverse=True)
        markers = {text: chr(_FIRST_SURROGATE + number) for number, text in enumerate(spelt)}
        self.markers = {tokenizer.special_ids[text]: marker for text, marker in markers.items()}
        self._deletions = dict.fromkeys(map(ord, markers.values()))
        if spelt:
            special = re.compile("|".join(map(re.escape, spelt)))
            strings += [special.sub(lambda match: markers[match[0]], text) for text in strings]
        self._strings = set(strings)
        self._longest = max(map(len, strings), default=0)

    def first_match(self, text: str) -> int | None:
        return min((place for stop in self._strings if (place := text.find(stop)) >= 0), default=None)

    def start_of_possible_match(self, text: str) -> int:
        """Where the end of the text begins a stop string; or else its length."""
        for start in range(max(len(text) - self._longest, 0), len(text)):
            end = text[start:]
            if any(stop.startswith(end) for stop in self._strings):
                return start
        return len(text)

    def without_markers(self, text: str) -> str:
        return text.translate(self._deletions) if self._deletions else text


class Answer:
    """It chooses each next token, and spells the text in `pieces`, none of which a stop string can take back."""

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        generator: np.random.Generator,
        tokenizer: Tokenizer,
        stops: Stops,
        agreed: Callable[[int], int] = int,
    ) -> None:
        """`agreed` turns its own choice into the one that every rank takes."""
        self._prompt, self._sampling, self._generator = prompt, sampling, generator
        self._stops, self._agreed = stops, agreed
        self._suppressed = tokenizer.endings.suppressed_tokens
        self._text = TextStream(tokenizer.spelling, prompt)
        self._withheld = ""  # text that may turn out to start a stop string
        self._penalised: set[int] = set()
        self.token_ids: list[int] = []
        self.pieces: list[str] = []
        self._logprobs: list[tuple[float, dict[int, float]]] = []

    def add(self, logits: np.ndarray, last: bool) -> bool:
        """Choose one more token, and say whether it stops the answer. `last` means that there is room for no more."""
        sampling = self._sampling
        if sampling.repetition_penalty != 1:
            self._penalised.update(self.token_ids[-1:] or self._prompt)
        token = self._agreed(sampling.choose(self._without_suppressed(logits), self._penalised, self._generator))
        if sampling.logprobs is not None:
            self._logprobs.append(log_probabilities(logits, token, sampling.logprobs))
        self.token_ids.append(token)
        is_stop = token in self._stops.tokens
        marker = self._stops.markers.get(token, "")
        text = self._text.add([] if is_stop else [token], last=last or is_stop or bool(marker))
        return self._show(text + marker, last or is_stop) or is_stop

    def flush(self) -> bool:
        """End it early, with whatever text was held back. The result is whether that meets a stop string."""
        return self._show(self._text.add([], last=True), last=True)

    def scores(self) -> tuple[list[float] | None, list[dict[int, float]] | None]:
        if self._sampling.logprobs is None:
            return None, None
        return [own for own, _ in self._logprobs], [best for _, best in self._logprobs]

    def _without_suppressed(self, logits: np.ndarray) -> np.ndarray:
        if not self._suppressed:
            return logits
        allowed = logits.copy()  # other samples share the row
        allowed[[token for token in self._suppressed if token < len(logits)]] = -np.inf
        return allowed

    def _show(self, new_text: str, last: bool) -> bool:
        """Add a piece, and say whether the text has met a stop string."""
        text = self._withheld + new_text
        match = self._stops.first_match(text)
        if match is not None:
            end = match
        elif last:
            end = len(text)
        else:
            end = self._stops.start_of_possible_match(text)
        self._withheld = text[end:]
        if piece := self._stops.without_markers(text[:end]):
            self.pieces.append(piece)
        return match is not None
