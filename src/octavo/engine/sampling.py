"""Choosing a token from logits."""

import math
import zlib
from collections import Counter
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Self

import numpy as np

from octavo.arguments import finite_number, whole_number
from octavo.errors import ModelError

_MOST_LOGPROBS = 1024
_MOST_STOPS = _LONGEST_STOP = 1024


def _checked_stops(stop: object) -> tuple[str, ...]:
    if stop is None:
        return ()
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(text, str) for text in stops):
        raise TypeError("stop must be a text or a list of texts")
    if len(stops) > _MOST_STOPS or not all(0 < len(text) <= _LONGEST_STOP for text in stops):
        raise ValueError(f"stop must be at most {_MOST_STOPS:,} texts, each of 1 to {_LONGEST_STOP:,} characters")
    return tuple(stops)


@dataclass(frozen=True)
class Sampling:
    """The settings of generation, checked. The first five apply in this order, as they do in transformers."""

    _: KW_ONLY
    repetition_penalty: float = 1
    temperature: float = 0
    top_k: int | None = None
    top_p: float = 1
    min_p: float = 0
    seed: int | None = None
    stop: Any = ()  # a text, a list of texts or None, which all become a tuple
    logprobs: int | None = None

    @classmethod
    def of(cls, **settings: Any) -> Self:
        """For a caller's keywords, of which one may be misspelt."""
        known = [each.name for each in fields(cls)]
        if unknown := [name for name in settings if name not in known]:
            raise TypeError(f"there is no setting {unknown[0]!r}; the sampling settings are {', '.join(known)}")
        return cls(**settings)

    def __post_init__(self) -> None:
        values = vars(self)
        for name, least in ("repetition_penalty", 1e-6), ("temperature", 0), ("top_p", 0), ("min_p", 0):
            values[name] = finite_number(values[name], name, least)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if self.min_p > 1:
            raise ValueError(f"min_p must be from 0 to 1, not {self.min_p}")
        for name, bounds in ("top_k", (0,)), ("seed", (0, (1 << 64) - 1)), ("logprobs", (0, _MOST_LOGPROBS)):
            values[name] = None if values[name] is None else whole_number(values[name], name, *bounds)
        values["stop"] = _checked_stops(self.stop)

    def choose(self, logits: np.ndarray, seen: Collection[int], generator: np.random.Generator) -> int:
        """Choose the next token. `seen` are the tokens that the repetition penalty applies to."""
        best = int(logits.argmax())  # the first NaN, if there is one
        if not math.isfinite(logits[best]):
            raise ModelError("the logits are not finite: the weights are damaged, or the keys or values overflow f16")
        if seen:
            logits = logits.astype(np.float64)
            penalised = np.fromiter(seen, np.intp, len(seen))
            logits[penalised] *= self.repetition_penalty ** -np.sign(logits[penalised])
        if not self.temperature:
            return int(logits.argmax()) if seen else best
        candidates, weights = self.weights(logits)
        cumulative = weights.cumsum(dtype=np.float64)
        place = int(cumulative.searchsorted(generator.random() * cumulative[-1], side="right"))
        return place if candidates is None else int(candidates[place])

    def weights(self, logits: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """The tokens that may be chosen, or None for all, and their odds against the likeliest."""
        candidates = None
        if self.top_k and self.top_k < len(logits):
            candidates = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            logits = logits[candidates]
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max()) * min(1 / self.temperature, 1e30))
        if self.top_p == 1 and not self.min_p:
            return candidates, weights
        is_kept = weights >= self.min_p
        if self.top_p < 1:
            is_kept &= _nucleus(weights, self.top_p)
        kept = np.flatnonzero(is_kept)
        return kept if candidates is None else candidates[kept], weights[kept]


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """A mask of the fewest tokens that make up this share of the weights. Of tied ones, the first are taken."""
    total = weights.sum(dtype=np.float64)
    # Those below this bound cannot add up to the share that is cut, so they need no sorting.
    likely = np.sort(weights[weights >= (1 - share) * total / len(weights)])[::-1]
    count = min(int(likely.cumsum(dtype=np.float64).searchsorted(share * total)) + 1, len(likely))
    least = likely[count - 1]
    is_kept = weights >= least
    if spare := np.count_nonzero(is_kept) - count:
        is_kept[np.flatnonzero(weights == least)[-spare:]] = False
    return is_kept


class Generators:
    """The random generators of one call. They follow from the prompt alone, so batch mates change no draw."""

    def __init__(self, seed: int | None) -> None:
        self._entropy = np.random.SeedSequence(seed).entropy
        self._samples_made = Counter[int]()  # by the prompt's checksum, so that repeats of a prompt differ

    def of(self, prompt: list[int], samples: int) -> list[np.random.Generator]:
        checksum = zlib.crc32(np.array(prompt, "<i4").data)
        first = self._samples_made[checksum]
        self._samples_made[checksum] += samples
        keys = [(checksum, number) for number in range(first, first + samples)]
        return [np.random.default_rng(np.random.SeedSequence(self._entropy, spawn_key=key)) for key in keys]


def log_probabilities(logits: np.ndarray, token: int, count: int) -> tuple[float, dict[int, float]]:
    """The log-probabilities of this token and of the `count` likeliest, before any sampling setting applies."""
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum(dtype=np.float64))
    best = np.argpartition(-shifted, min(count, len(logits)) - 1)[:count] if count else np.empty(0, np.intp)
    best = best[np.lexsort((best, -shifted[best]))]
    return float(shifted[token]), dict(zip(best.tolist(), shifted[best].tolist(), strict=True))
