"""LLM: a model, its cache, and the loop that schedules, runs and samples."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from octavo.arrays import finite_number, whole_number
from octavo.cache.kv_cache import KVCache, page_format
from octavo.cache.sparse import Sparse, checked_sparse
from octavo.engine.prefix import Prefix, digest_of
from octavo.engine.prefixes import PrefixCache
from octavo.engine.prompts import Encoder, Messages, Prompt, as_list, checked_messages, is_chat
from octavo.engine.runner import IMPORTANT_QUERIES, Runner
from octavo.engine.sampling import sample
from octavo.engine.scheduler import Request, Scheduler
from octavo.formats import FLOATS, QUANTISED, named_format
from octavo.ggml import QUANTISABLE
from octavo.models.decoder import Decoder
from octavo.models.fingerprint import Fingerprinting
from octavo.models.loading import open_model
from octavo.models.tokenizer import TextStream, Tokenizer

_WEIGHTS = (*FLOATS, *(element for element in QUANTISED if element.name in QUANTISABLE))
_LEAST_DEFAULT_CAPACITY = 1 << 16
_DEFAULT_REUSED_BYTES = 1 << 30

OnStep = Callable[[Request], None] | None


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # the new tokens, with the stop token if one ended them
    finish_reason: str  # "stop" or "length"
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which did not have to be computed


class LLM:
    """A Llama or Granite model, from a hub name, a folder of safetensors or a GGUF file.

    `weights` and `kv` are the types of the matrices and of the cache; both default to the checkpoint's,
    though the cache is f16 where the weights are quantised.
    `capacity` is the cache's size in tokens: by default the model's context or 65,536, whichever is more.
    `sparse` applies to generated tokens. `reuse` is how many tokens of earlier prompts to keep: 1 GiB's by default.
    """

    def __init__(
        self,
        model: str | os.PathLike,
        weights: Any = None,
        kv: Any = None,
        *,
        sparse: Sparse | None = None,
        capacity: int | None = None,
        reuse: int | None = None,
    ) -> None:
        if weights is not None:
            named_format(weights, "weights", _WEIGHTS)
        if kv is not None:
            page_format(kv, "kv")
        self.sparse = None if sparse is None else replace(checked_sparse(sparse), max_queries=1)
        reuse = None if reuse is None else whole_number(reuse, "reuse", 0)
        config, checkpoint, load_tokenizer = open_model(model)
        self.config, self.decoder = config, Decoder(config, sampled := Fingerprinting(checkpoint), weights)
        own = self.decoder.dtype if any(self.decoder.dtype == element.name for element in FLOATS) else "f16"
        self.cache = KVCache(
            config.layers,
            config.kv_heads,
            config.head_dim,
            max(config.context, _LEAST_DEFAULT_CAPACITY) if capacity is None else capacity,
            own if kv is None else kv,
            model_id=sampled.fingerprint(config),
        )
        in_default = max(_DEFAULT_REUSED_BYTES // self.cache.page_nbytes, 1) * self.cache.page_size
        self._prefixes = PrefixCache(self.cache, in_default if reuse is None else reuse)
        self._tokenizer = cache(load_tokenizer)
        self._encoder = Encoder(config, self.cache.capacity, self._tokenizer)
        self._runner = Runner(self.decoder, self._prefixes, self.sparse)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_tokens: int = 64,
        temperature: float = 0,
        *,
        seed: int | None = None,
        prefix: Prefix | None = None,
    ) -> list[Completion]:
        """Continue each prompt: a text, which gets no chat template, or a list of token ids.

        A bare text or list of ids is one prompt. `temperature` 0 takes the likeliest token.
        Each prompt goes on from `prefix`, if that is given.
        """
        requests = [self._request(prompt, max_tokens, prefix) for prompt in as_list(prompts)]
        for _ in self._run(requests, temperature, seed):
            pass
        return [self._completion(request) for request in requests]

    def chat(
        self, messages: Messages, max_tokens: int = 64, temperature: float = 0, *, seed: int | None = None
    ) -> Completion:
        """Reply to `[{"role": "user", "content": "..."}, ...]`, through the model's chat template."""
        return self.generate([checked_messages(messages)], max_tokens, temperature, seed=seed)[0]

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        temperature: float = 0,
        *,
        seed: int | None = None,
        prefix: Prefix | None = None,
        on_step: OnStep = None,
    ) -> Generator[str, None, None]:
        """The text of one completion, piece by piece. Closing the stream cancels it.

        `prompt` may also be chat messages. `on_step` is told of the request's progress after each step.
        """
        request = self._request(prompt, max_tokens, prefix)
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

    def prefill(self, prompt: Prompt, *, on_step: OnStep = None) -> Prefix:
        """Read a text, token ids or chat messages once, for prompts to go on from. The last message stays open."""
        tokens = self._encoder.opening(prompt)
        request = Request(tokens, len(tokens), len(tokens))
        last: Any = prompt[-1] if is_chat(prompt) else {"role": "", "content": prompt}
        with closing(self._scheduler([request])) as scheduler:
            while batch := scheduler.schedule():
                self._forward(batch)
                if on_step:
                    on_step(request)
            digest = digest_of(last["content"]) if isinstance(last["content"], str) else ""
            return Prefix(self._prefixes, self.cache.fork(request.sequence), tokens, last["role"], digest)

    def load(self, path: str | os.PathLike) -> Prefix:
        """What `Prefix.save` wrote, with the same model and `kv`."""
        return Prefix.load(self._prefixes, path, self.config.context, self.config.vocabulary)

    def forget(self) -> None:
        """Give up the pages that have been kept from earlier prompts."""
        self._prefixes.clear()

    def logits(self, token_ids: Sequence[int] | np.ndarray, last: int | None = None) -> np.ndarray:
        """Float32 [tokens, vocabulary]: the next token's logits after each token, or after each of the `last`."""
        tokens = self._encoder.whole(token_ids)
        skipped = 0 if last is None else len(tokens) - whole_number(last, "last", 0, len(tokens))
        logits = np.empty((len(tokens) - skipped, self.config.vocabulary), np.float32)
        request = Request(tokens, len(tokens), len(tokens), shares=False)
        with closing(self._scheduler([request])) as scheduler:
            while batch := scheduler.schedule():
                hidden, stop = self._forward(batch), request.cached - skipped
                if stop > 0:
                    self._runner.logits(hidden[-stop:], logits[:stop][-len(hidden) :])
        return logits

    def _request(self, prompt: Any, max_tokens: int, prefix: Prefix | None) -> Request:
        if prefix is None:
            tokens = self._encoder.whole(prompt)
        elif isinstance(prefix, Prefix):
            prefix.sequence_in(self._prefixes)
            tokens = self._encoder.after(prefix, prompt)
        else:
            raise TypeError(f"prefix must come from prefill or load, not be a {type(prefix).__name__}")
        # The last token to be generated is never run, so it needs no room.
        wanted, room = whole_number(max_tokens, "max_tokens", 1), min(self.config.context, self.cache.capacity) + 1
        # A prefix's pages may have come from a file, so they serve no prompt that did not ask for them.
        return Request(tokens, len(tokens), min(len(tokens) + wanted, room), prefix, shares=prefix is None)

    def _scheduler(self, requests: list[Request]) -> Scheduler:
        # A last step of one token would be sparse.
        last_chunk = 1 if not self.sparse else IMPORTANT_QUERIES if self.sparse.needs_importance else 2
        return Scheduler(self._prefixes, requests, last_chunk, not self.sparse and not self.cache.formats.quantised)

    def _run(self, requests: list[Request], temperature: float, seed: int | None) -> Generator[None, None, None]:
        """Checks the settings at once, and then takes one step each time that it is advanced."""
        temperature = finite_number(temperature, "temperature", 0)
        root = np.random.default_rng(None if seed is None else whole_number(seed, "seed", 0))
        generators = dict(zip(requests, root.spawn(len(requests)), strict=True))

        def steps() -> Generator[None, None, None]:
            with closing(self._scheduler(requests)) as scheduler:
                while batch := scheduler.schedule():
                    hidden, last_rows = self._forward(batch), np.cumsum([count for _, count in batch]) - 1
                    ready = {r: row for (r, _), row in zip(batch, last_rows, strict=True) if r.cached == len(r.tokens)}
                    for request, logits in zip(ready, self._runner.logits(hidden[list(ready.values())]), strict=True):
                        self._append(request, sample(logits, temperature, generators[request]))
                    yield

        return steps()

    def _forward(self, batch: list[tuple[Request, int]]) -> np.ndarray:
        token_ids = [token for each, count in batch for token in each.tokens[each.cached : each.cached + count]]
        ending = [each.sequence for each, count in batch if each.cached + count == each.prompt_length < each.max_length]
        hidden = self._runner.forward([each.sequence for each, _ in batch], [n for _, n in batch], token_ids, ending)
        for request, count in batch:  # only now, so that an interrupted step leaves no page for reuse
            request.cached += count
        return hidden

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
        return Completion(text, request.tokens[first:], str(request.finish_reason), request.reused)
