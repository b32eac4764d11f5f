"""From the forms that a prompt may take to checked token ids."""

import secrets
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from octavo.arguments import whole_number
from octavo.engine.prefix import Opening, digest_of
from octavo.errors import ModelError
from octavo.models.config import Config
from octavo.models.text.joining import join
from octavo.models.text.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, str]]
Prompt = str | Sequence[int] | np.ndarray | Messages

_MOST_CHARACTERS_PER_TOKEN = 128  # of the context; a longer text is refused without being tokenised
_NOT_SEQUENCES = Mapping, Set, bytes, bytearray, memoryview  # iterating over one would give keys, or no token ids


def _wrong_form(prompt: Any) -> TypeError:
    forms = 'a text, a list of token ids or a list of messages such as [{"role": "user", "content": "Hello"}]'
    hint = ""
    if isinstance(prompt, Mapping):
        fields = [name for name in ("input_ids", "prompt_token_ids", "prompt") if name in prompt]
        hint = f'; give its ["{fields[0]}"]' if fields else "; put a message in a list" if "role" in prompt else ""
    return TypeError(f"a prompt must be {forms}, not {type(prompt).__name__}{hint}")


def as_list(prompts: Any) -> list[Any]:
    """The prompts of a call, which may have been given one prompt alone."""
    if isinstance(prompts, (str, *_NOT_SEQUENCES)) or not np.iterable(prompts):
        return [prompts]
    is_flat = isinstance(prompts, range) or getattr(prompts, "ndim", None) == 1
    listed: Any = prompts if is_flat else list(prompts)  # token ids are counted before they are copied
    if not len(listed):
        return []
    first = next(iter(listed))
    is_one_prompt = isinstance(first, Mapping) or not (isinstance(first, str | list | tuple) or np.ndim(first))
    return [listed] if is_one_prompt else list(listed)


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def checked_messages(messages: Any) -> Messages:
    def well_formed(message: Any) -> bool:
        texts = isinstance(message, Mapping) and all(isinstance(text, str) for text in message.values())
        return texts and "role" in message and "content" in message

    if not (isinstance(messages, list | tuple) and messages and all(map(well_formed, messages))):
        raise TypeError('messages must be a list such as [{"role": "user", "content": "Hello"}], with text values')
    return messages


class Encoder:
    def __init__(self, name: str, config: Config, capacity: int, tokenizer: Tokenizer | None) -> None:
        self._name, self._config, self._tokenizer = name, config, tokenizer
        self._most_tokens = min(config.context, capacity)
        self._limit = "the model's context" if config.context <= capacity else "the cache's capacity"

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ModelError(f"{self._name} has no tokenizer: neither tokenizer.json nor a GGUF file's vocabulary")
        return self._tokenizer

    def whole(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(self._bounded(prompt))
        elif is_chat(prompt):
            prompt = self.tokenizer.encode_chat(self._bounded(self._render(checked_messages(prompt))))
        return self._checked(prompt)

    def opening(self, prompt: Any) -> Opening:
        """Like `whole`, but a chat stops in its last message."""
        if not is_chat(prompt):
            return Opening(self.whole(prompt), digest_of(prompt) if isinstance(prompt, str) else "")
        *earlier, last = checked_messages(prompt)
        before, _ = self._cut_chat([*earlier, last], last["content"], "")
        tokens = self._checked(self.tokenizer.encode_chat(self._bounded(before)))
        return Opening(tokens, digest_of(last["content"]), (*map(dict, earlier), {**last, "content": ""}))

    def after(self, opening: Opening, prompt: Any) -> list[int]:
        """A prefix's tokens and then a prompt's. Where both are texts, those are the tokens of the joined text.

        After a chat, a text ends its last message.
        """
        tokens = opening.token_ids
        if is_chat(prompt):
            raise TypeError("after a prefix, a prompt must be a text or token ids; give the messages to prefill")
        if not isinstance(prompt, str):
            return tokens + self._checked(prompt, len(tokens))
        tokenizer, text = self.tokenizer, self._bounded(prompt)
        if opening.messages:

            def to_the_reply(tail: str) -> str:
                return self._cut_chat(opening.messages, "", tail + text)[1]

            return self._checked(join(tokenizer, tokens, tokenizer.escape, to_the_reply))
        if not opening.digest:
            return tokens + self._checked(tokenizer.encode_continuation(text), len(tokens))
        own = tokens[len(tokenizer.opening) :]
        if tokenizer.closing and own[-len(tokenizer.closing) :] == tokenizer.closing:  # an older file may lack its EOS
            own = own[: -len(tokenizer.closing)]
        return self._checked(
            tokenizer.opening + join(tokenizer, own, str, lambda tail: tail + text) + tokenizer.closing
        )

    def _render(self, messages: Messages) -> str:
        self._check_characters(sum(len(text) for message in messages for text in message.values()))
        return self.tokenizer.render_chat(messages)

    def _cut_chat(self, messages: Messages, before: str, after: str) -> list[str]:
        """A chat's text on each side of a place in its last message, whose content is `before` and `after` that."""
        place = str(secrets.randbits(128))
        parts = self._render([*messages[:-1], {**messages[-1], "content": before + place + after}]).split(place)
        if len(parts) != 2:
            raise ModelError("the chat template does not give the last message once, so a prefix cannot stop in it")
        return parts

    def _check_characters(self, count: int) -> None:
        if count > _MOST_CHARACTERS_PER_TOKEN * self._config.context:
            raise ValueError(
                f"the prompt has {count:,} characters, too many for the context of {self._config.context:,} tokens"
            )

    def _bounded(self, text: str) -> str:
        """Encoding takes about 200 bytes a character, so a text that is far too long is refused before that."""
        self._check_characters(len(text))
        if self.tokenizer.surely_exceeds(text, self._most_tokens):
            raise ValueError(
                f"the prompt has {len(text):,} characters, which make too many tokens: "
                f"{self._limit} is {self._most_tokens:,}"
            )
        return text

    def _checked(self, tokens: Any, earlier: int = 0) -> list[int]:
        if isinstance(tokens, _NOT_SEQUENCES) or not (isinstance(tokens, list | tuple | range) or np.ndim(tokens)):
            raise _wrong_form(tokens)
        if not len(tokens):
            raise ValueError("the prompt is empty")
        if (count := earlier + len(tokens)) > self._most_tokens:
            raise ValueError(f"the prompt has {count:,} tokens, but {self._limit} is {self._most_tokens:,}")
        return [whole_number(token, "a token id", 0, self._config.vocabulary - 1) for token in tokens]
