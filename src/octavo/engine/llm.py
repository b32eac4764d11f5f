"""LLM: a model, its cache, and the loop that schedules, runs and samples."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from octavo.arrays import finite_number, whole_number
from octavo.cache.kv_cache import KVCache
from octavo.engine.runner import Runner
from octavo.engine.sampling import sample
from octavo.engine.scheduler import Request, Scheduler
from octavo.formats import FLOATS, QUANTISED, named_format
from octavo.ggml import QUANTISABLE
from octavo.models.decoder import Decoder
from octavo.models.loading import open_model
from octavo.models.tokenizer import TextStream, Tokenizer

Messages = Sequence[Mapping[str, str]]
Prompt = str | Sequence[int] | np.ndarray | Messages

_WEIGHTS = (*FLOATS, *(element for element in QUANTISED if element.name in QUANTISABLE))
_LEAST_DEFAULT_CAPACITY = 1 << 16
_MOST_CHARACTERS_PER_TOKEN = 128  # of the context; a longer text is refused without being tokenised


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # the new tokens, with the stop token if one ended them
    finish_reason: str  # "stop" or "length"


def _as_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes) or not np.iterable(prompts):
        return [prompts]
    listed = list(prompts)
    bare_ids = listed and not any(isinstance(prompt, str | list | tuple) or np.ndim(prompt) for prompt in listed)
    return [listed] if bare_ids else listed


class LLM:
    """A Llama or Granite model, from a hub name, a folder of safetensors or a GGUF file.

    `weights` and `kv` are the types of the matrices and of the cache; both default to the checkpoint's,
    though the cache is f16 where the weights are quantised.
    `capacity` is the cache's size in tokens: by default the model's context or 65,536, whichever is more.
    """

    def __init__(
        self, model: str | os.PathLike, weights: Any = None, kv: Any = None, *, capacity: int | None = None
    ) -> None:
        if weights is not None:
            named_format(weights, "weights", _WEIGHTS)
        for member in kv if isinstance(kv, tuple | list) else [] if kv is None else [kv]:
            named_format(member, "kv")
        config, checkpoint, self._load_tokenizer = open_model(model)
        self.config, self.decoder = config, Decoder(config, checkpoint, weights)
        own = self.decoder.dtype if any(self.decoder.dtype == element.name for element in FLOATS) else "f16"
        self.cache = KVCache(
            config.layers,
            config.kv_heads,
            config.head_dim,
            max(config.context, _LEAST_DEFAULT_CAPACITY) if capacity is None else capacity,
            own if kv is None else kv,
        )
        self._runner = Runner(self.decoder, self.cache)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._load_tokenizer()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_tokens: int = 64,
        temperature: float = 0,
        *,
        seed: int | None = None,
    ) -> list[Completion]:
        """Continue each prompt: a text, which gets no chat template, or a list of token ids.

        A bare text or list of ids is one prompt. `temperature` 0 takes the likeliest token.
        """
        requests = [self._request(prompt, max_tokens) for prompt in _as_list(prompts)]
        for _ in self._run(requests, temperature, seed):
            pass
        return [self._completion(request) for request in requests]

    def chat(
        self, messages: Messages, max_tokens: int = 64, temperature: float = 0, *, seed: int | None = None
    ) -> Completion:
        """Reply to `[{"role": "user", "content": "..."}, ...]`, through the model's chat template."""
        return self.generate([self._encode_chat(messages)], max_tokens, temperature, seed=seed)[0]

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        temperature: float = 0,
        *,
        seed: int | None = None,
        on_step: Callable[[Request], None] | None = None,
    ) -> Generator[str, None, None]:
        """The text of one completion, piece by piece. Closing the stream cancels it.

        `prompt` may also be chat messages. `on_step` is told of the request's progress after each step.
        """
        request = self._request(prompt, max_tokens)
        steps, text = self._run([request], temperature, seed), TextStream(self.tokenizer, request.tokens)

        def pieces() -> Generator[str, None, None]:
            with closing(steps):
                for _ in steps:
                    if on_step:
                        on_step(request)
                    new = self._spoken(request, max(request.cached, request.prompt_length))
                    if request.cached >= request.prompt_length and (
                        piece := text.add(new, bool(request.finish_reason))
                    ):
                        yield piece

        return pieces()

    def logits(self, token_ids: Sequence[int] | np.ndarray, last: int | None = None) -> np.ndarray:
        """Float32 [tokens, vocabulary]: the next token's logits after each token, or after each of the `last`."""
        tokens = self._token_ids(token_ids)
        skipped = 0 if last is None else len(tokens) - whole_number(last, "last", 0, len(tokens))
        logits = np.empty((len(tokens) - skipped, self.config.vocabulary), np.float32)
        request = Request(tokens, len(tokens), len(tokens))
        with closing(Scheduler(self.cache, [request])) as scheduler:
            while batch := scheduler.schedule():
                hidden, stop = self._forward(batch), request.cached - skipped
                if stop > 0:
                    self._runner.logits(hidden[-stop:], logits[:stop][-len(hidden) :])
        return logits

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * self.config.context:
            raise ValueError(
                f"the prompt has {len(text):,} characters, too many for the context of {self.config.context:,} tokens"
            )
        return self.tokenizer.encode(text, add_special_tokens)

    def _encode_chat(self, messages: Any) -> list[int]:
        def well_formed(message: Any) -> bool:
            texts = isinstance(message, Mapping) and all(isinstance(text, str) for text in message.values())
            return texts and "role" in message and "content" in message

        if not (isinstance(messages, list | tuple) and messages and all(map(well_formed, messages))):
            raise TypeError('messages must be a list such as [{"role": "user", "content": "Hello"}], with text values')
        return self._encode(self.tokenizer.render_chat(messages), add_special_tokens=False)

    def _token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._encode(prompt, add_special_tokens=True)
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            prompt = self._encode_chat(prompt)
        elif not isinstance(prompt, list | tuple | range) and not np.ndim(prompt):
            raise TypeError(f"a prompt must be a text or a list of token ids, not {type(prompt).__name__}")
        if not len(prompt):
            raise ValueError("the prompt is empty")
        for limit, name in (self.config.context, "the model's context"), (self.cache.capacity, "the cache's capacity"):
            if len(prompt) > limit:
                raise ValueError(f"the prompt has {len(prompt):,} tokens, but {name} is {limit:,}")
        return [whole_number(token, "a token id", 0, self.config.vocabulary - 1) for token in prompt]

    def _request(self, prompt: Any, max_tokens: int) -> Request:
        tokens, wanted = self._token_ids(prompt), whole_number(max_tokens, "max_tokens", 1)
        # The last token to be generated is never run, so it needs no room.
        room = min(self.config.context, self.cache.capacity) + 1
        return Request(tokens, len(tokens), min(len(tokens) + wanted, room))

    def _run(self, requests: list[Request], temperature: float, seed: int | None) -> Generator[None, None, None]:
        """Checks the settings at once, and then takes one step each time that it is advanced."""
        temperature = finite_number(temperature, "temperature", 0)
        root = np.random.default_rng(None if seed is None else whole_number(seed, "seed", 0))
        generators = dict(zip(requests, root.spawn(len(requests)), strict=True))

        def steps() -> Generator[None, None, None]:
            with closing(Scheduler(self.cache, requests)) as scheduler:
                while batch := scheduler.schedule():
                    hidden, last_rows = self._forward(batch), np.cumsum([count for _, count in batch]) - 1
                    ready = {r: row for (r, _), row in zip(batch, last_rows, strict=True) if r.cached == len(r.tokens)}
                    for request, logits in zip(ready, self._runner.logits(hidden[list(ready.values())]), strict=True):
                        self._append(request, sample(logits, temperature, generators[request]))
                    yield

        return steps()

    def _forward(self, batch: list[tuple[Request, int]]) -> np.ndarray:
        token_ids: list[int] = []
        for request, count in batch:
            token_ids += request.tokens[request.cached : request.cached + count]
            request.cached += count
        return self._runner.forward([request.sequence for request, _ in batch], [n for _, n in batch], token_ids)

    def _append(self, request: Request, token: int) -> None:
        request.tokens.append(token)
        if token in self.config.stop_tokens:
            request.finish_reason = "stop"
        elif len(request.tokens) == request.max_length:
            request.finish_reason = "length"

    @staticmethod
    def _spoken(request: Request, first: int) -> list[int]:
        """The request's tokens from `first` on, less the stop token."""
        return request.tokens[first : -1 if request.finish_reason == "stop" else None]

    def _completion(self, request: Request) -> Completion:
        first = request.prompt_length
        text = TextStream(self.tokenizer, request.tokens[:first]).add(self._spoken(request, first), last=True)
        return Completion(text, request.tokens[first:], str(request.finish_reason))
