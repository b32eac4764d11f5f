"""LLM: a model and its cache, and the requests that callers make of them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from octavo.arguments import whole_number
from octavo.cache.capacity import capacity_that_fits
from octavo.cache.kv_cache import KVCache, page_format
from octavo.cache.sparse import Sparse, checked_sparse
from octavo.distributed import ShardedKVCache
from octavo.engine.answer import Answer, Stops
from octavo.engine.loop import Loop
from octavo.engine.prefix import ModelIdentity, Prefix
from octavo.engine.prefixes import PrefixCache
from octavo.engine.prompts import Encoder, Messages, Prompt, as_list, checked_messages
from octavo.engine.reply import OnStep, Reply, follow
from octavo.engine.request import Completion, Request, SharedStart
from octavo.engine.runner import Runner
from octavo.engine.sampling import Generators, Sampling
from octavo.engine.scheduler import Scheduler
from octavo.errors import OctavoError
from octavo.models.loading.fingerprint import Fingerprinting
from octavo.models.loading.opening import open_model
from octavo.models.loading.packing import pack_model, weights_format
from octavo.models.text.joining import common_length
from octavo.models.text.tokenizer import Tokenizer
from octavo.tracing import methods_untraced

_LEAST_DEFAULT_CAPACITY = 1 << 16
_DEFAULT_REUSED_BYTES = 1 << 30
_MOST_SAMPLES = 1024
GROUP_TIMEOUT = 600  # seconds; one rank may still be loading the model, or compiling, when the others are ready


@contextmanager
def _naming_prompt(number: int, count: int) -> Iterator[None]:
    """Where a call has several prompts, an error says which of them caused it."""
    try:
        yield
    except (OctavoError, TypeError, ValueError) as error:
        if count > 1:
            error.args = (f"prompts[{number}]: {error}",)
        raise


@methods_untraced
class LLM:
    """A model, from a hub name, a folder of safetensors or a GGUF file. docs/models.md lists those that run.

    `weights` and `kv` are the types of the matrices and of the cache; both default to the checkpoint's,
    though the cache is f16 where the weights are quantised.
    `capacity` is the cache's size in tokens: by default the model's context or 65,536, whichever is more,
    or less if the address space is limited.
    `sparse` applies to generated tokens. `reuse` is how many tokens of earlier prompts to keep: 1 GiB's by default.
    With a torch.distributed `group`, its ranks share the cache, and each must make the same calls from one thread.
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
        group: Any = None,
    ) -> None:
        stored = weights_format(weights)
        if kv is not None:
            page_format(kv, "kv")
        self.sparse = None if sparse is None else replace(checked_sparse(sparse), max_queries=1)
        reuse = None if reuse is None else whole_number(reuse, "reuse", 0)
        capacity = None if capacity is None else whole_number(capacity, "capacity", 1)
        opened = open_model(model)
        self.config = config = opened.config
        self._identity = ModelIdentity(opened)
        sampled = Fingerprinting(opened.checkpoint)
        with np.errstate(under="ignore"):  # a tiny weight may round to zero
            self.decoder, self.vocabulary, default_kv = pack_model(opened.family, config, sampled, stored)
        kv = default_kv if kv is None else kv
        if capacity is None:
            wanted = max(config.context, _LEAST_DEFAULT_CAPACITY)
            capacity = capacity_that_fits(wanted, config.layers * config.kv_heads * config.head_dim, page_format(kv))
        new_cache: Any = KVCache if group is None else partial(ShardedKVCache, group=group, timeout=GROUP_TIMEOUT)
        self.cache: KVCache = new_cache(
            config.layers,
            config.kv_heads,
            config.head_dim,
            capacity,
            kv,
            window=config.windows,
            model_id=sampled.fingerprint(config),
        )
        self._ranks = self.cache.ranks if isinstance(self.cache, ShardedKVCache) else None
        default_reuse = max(_DEFAULT_REUSED_BYTES // self.cache.page_nbytes, 1) * self.cache.page_size
        self._prefixes = PrefixCache(self.cache, default_reuse if reuse is None else reuse)
        self._encoder = Encoder(os.fspath(model), config, self.cache.capacity, opened.tokenizer)
        runner = Runner(self.decoder, self.vocabulary.head, self.cache, self.sparse)
        self._is_exact = not (sparse or self.cache.formats.quantised)  # see `Scheduler`
        self._last_chunk = runner.last_chunk
        scheduler = Scheduler(self._prefixes, self._last_chunk, self._is_exact)
        self._loop = Loop(scheduler, runner, self.vocabulary, self._ranks)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._encoder.tokenizer

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_tokens: int = 64,
        temperature: float = 0,
        *,
        n: int = 1,
        prefix: Prefix | None = None,
        **sampling: Any,
    ) -> list[Completion]:
        """Continue each prompt `n` times: a text, which gets no chat template, or a list of token ids.

        A bare text or list of ids is one prompt. Each goes on from `prefix`, if that is given. `temperature` 0 takes
        the likeliest token. `sampling` is any of top_k, top_p, min_p, repetition_penalty, seed, stop and logprobs.
        """
        settings = Sampling.of(temperature=temperature, **sampling)
        leaders = self._requests(as_list(prompts), max_tokens, n, prefix, settings)
        return [request.completion() for request in self._complete(leaders)]

    def chat(self, messages: Messages, max_tokens: int = 64, temperature: float = 0, **sampling: Any) -> Completion:
        """Reply to `[{"role": "user", "content": "..."}, ...]`, through the model's chat template."""
        settings = Sampling.of(temperature=temperature, **sampling)
        [request] = self._complete(self._requests([checked_messages(messages)], max_tokens, 1, None, settings))
        return request.completion()

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        temperature: float = 0,
        *,
        prefix: Prefix | None = None,
        on_step: OnStep = None,
        **sampling: Any,
    ) -> Reply:
        """Start one completion, whose text the `Reply` yields piece by piece. Closing the stream cancels it.

        `prompt` may also be chat messages. `on_step` is told of the request's progress after each step.
        """
        [request] = self._requests([prompt], max_tokens, 1, prefix, Sampling.of(temperature=temperature, **sampling))
        return Reply(self._loop, request, on_step)

    def prefill(self, prompt: Prompt, *, on_step: OnStep = None) -> Prefix:
        """Read a text, token ids or chat messages once, for prompts to go on from. The last message stays open."""
        opening, made = self._encoder.opening(prompt), list[Prefix]()

        def hold(sequence: int) -> None:
            made.append(
                Prefix(self._prefixes, self._identity, self._prefixes.deferred_frees.ref_to_fork(sequence), opening)
            )

        self._complete([Request(opening.token_ids, len(opening.token_ids), on_read=hold)], on_step)
        return made.pop()

    def load(self, path: str | os.PathLike) -> Prefix:
        """Open a file that `Prefix.save` wrote with the same model and `kv`."""
        self._loop.tidy_up()
        return Prefix.load(self._prefixes, self._identity, path)

    def forget(self) -> None:
        """Give up the pages that have been kept from earlier prompts."""
        self._loop.tidy_up()
        self._prefixes.clear()

    def logits(self, token_ids: Sequence[int] | np.ndarray, last: int | None = None) -> np.ndarray:
        """Float32 [tokens, vocabulary]: the next token's logits after each token, or after each of the `last`."""
        tokens = self._encoder.whole(token_ids)
        rows = len(tokens) if last is None else whole_number(last, "last", 0, len(tokens))
        logits = np.empty((rows, self.config.vocabulary), np.float32)
        self._complete([Request(tokens, len(tokens), shares=False, logits=logits)])
        return logits

    def _requests(self, prompts: list, max_tokens: int, n: int, prefix: Any, sampling: Sampling) -> list[Request]:
        """Check and encode a call's prompts. Each gives one request, whose siblings are its other samples."""
        if not isinstance(prefix, Prefix | None):
            raise TypeError(f"prefix must come from prefill or load, not be a {type(prefix).__name__}")
        max_tokens = whole_number(max_tokens, "max_tokens", 1)
        n = whole_number(n, "n", 1, _MOST_SAMPLES)
        # The last token to be generated is never run, so it needs no room.
        longest = min(self.config.context, self.cache.capacity) + 1
        generators = Generators(sampling.seed)
        stops = Stops(self.tokenizer, sampling.stop)
        agreed = self._ranks.first if self._ranks else int  # ranks with other CPUs or seeds would choose other tokens
        leaders = []
        for number, prompt in enumerate(prompts):
            with _naming_prompt(number, len(prompts)):
                tokens = self._encoder.whole(prompt) if prefix is None else self._encoder.after(prefix.opening, prompt)
            start = None if prefix is None else self._usable_start(prefix, prompt, tokens)
            max_length = min(len(tokens) + max_tokens, longest)
            answers = [
                Answer(tokens, sampling, each, self.tokenizer, stops, agreed) for each in generators.of(tokens, n)
            ]
            # A prefix's pages may have come from a file, so they serve no prompt that did not ask for them.
            leader, *siblings = (Request(tokens, max_length, each, start, shares=prefix is None) for each in answers)
            leader.siblings = siblings
            leaders.append(leader)
        return leaders

    def _usable_start(self, prefix: Prefix, prompt: Prompt, tokens: list[int]) -> SharedStart:
        """The cached part of a prefix that serves a prompt. `tokens` are those of the two together."""
        ref = prefix.sequence_in(self._prefixes)
        if not (prefix.digest and isinstance(prompt, str)):
            return SharedStart(ref, len(prefix))
        common = min(common_length(prefix.opening.token_ids, tokens), len(tokens) - 1)
        shortest = self.cache.shortest(ref.sequence)
        if common < shortest:  # a sliding window has given up pages that the changed tokens would read
            return SharedStart(ref, 0)
        if self._is_exact:
            return SharedStart(ref, common)
        # The last page is read again, so that it is cut into the chunks that the joined text would have had.
        common = min(common, max(len(tokens) - self._last_chunk, 0))
        return SharedStart(ref, max(common - common % self.cache.page_size, shortest))

    def _complete(self, leaders: list[Request], on_step: OnStep = None) -> list[Request]:
        """Run the requests to their ends, and return them with their siblings."""
        by_prompt = [[leader, *leader.siblings] for leader in leaders]
        requests = [request for samples in by_prompt for request in samples]
        try:
            self._loop.submit(leaders)
            for number, samples in enumerate(by_prompt):
                for request in samples:
                    for _ in follow(self._loop, request, on_step):
                        pass
                    with _naming_prompt(number, len(leaders)):
                        request.raise_error()
        finally:
            self._loop.cancel(requests)
        return requests
