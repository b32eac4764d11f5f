"""From the forms that a prompt may take to checked token ids."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from octavo.arguments import whole_number
from octavo.engine.prefix import Prefix
from octavo.errors import ModelError
from octavo.models.config import Config
from octavo.models.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, str]]
Prompt = str | Sequence[int] | np.ndarray | Messages

_MOST_CHARACTERS_PER_TOKEN = 128  # of the context; a longer text is refused without being tokenised


def as_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes) or not np.iterable(prompts):
        return [prompts]
    listed = list(prompts)
    bare_ids = listed and not any(isinstance(prompt, str | list | tuple) or np.ndim(prompt) for prompt in listed)
    return [listed] if bare_ids else listed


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
    def __init__(self, config: Config, capacity: int, tokenizer: Callable[[], Tokenizer]) -> None:
        self._config, self._capacity, self._tokenizer = config, capacity, tokenizer

    def whole(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._tokenizer().encode(self._bounded(prompt))
        elif is_chat(prompt):
            text = self._tokenizer().render_chat(checked_messages(prompt))
            prompt = self._tokenizer().encode(self._bounded(text), add_special_tokens=False)
        return self._checked(prompt, 0)

    def opening(self, prompt: Any) -> list[int]:
        """Like `whole`, but a chat stops in its last message."""
        if not is_chat(prompt):
            return self.whole(prompt)
        *earlier, last = checked_messages(prompt)
        before, _ = self._cut_chat(earlier, last, last["content"], "")
        return self._checked(self._tokenizer().encode(self._bounded(before), add_special_tokens=False), 0)

    def after(self, prefix: Prefix, prompt: Any) -> list[int]:
        """The prefix's tokens and then the prompt's. After a chat, a text ends its last message."""
        if is_chat(prompt):
            raise TypeError("after a prefix, a prompt must be a text or token ids; give the messages to prefill")
        if isinstance(prompt, str):
            if prefix.role:
                _, prompt = self._cut_chat([], {"role": prefix.role}, "", prompt)
            prompt = self._tokenizer().encode_continuation(self._bounded(prompt))
        return prefix.token_ids + self._checked(prompt, len(prefix))

    def _cut_chat(self, earlier: Messages, last: Mapping[str, str], before: str, after: str) -> list[str]:
        """A chat's text on each side of a place in its last message."""
        place = str(secrets.randbits(128))
        parts = self._tokenizer().render_chat([*earlier, {**last, "content": before + place + after}]).split(place)
        if len(parts) != 2:
            raise ModelError("the chat template does not give the last message once, so a prefix cannot stop in it")
        return parts

    def _bounded(self, text: str) -> str:
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * self._config.context:
            raise ValueError(
                f"the prompt has {len(text):,} characters, too many for the context of {self._config.context:,} tokens"
            )
        return text

    def _checked(self, tokens: Any, earlier: int) -> list[int]:
        if not isinstance(tokens, list | tuple | range) and not np.ndim(tokens):
            raise TypeError(f"a prompt must be a text or a list of token ids, not {type(tokens).__name__}")
        if not len(tokens):
            raise ValueError("the prompt is empty")
        for limit, name in (self._config.context, "the model's context"), (self._capacity, "the cache's capacity"):
            if earlier + len(tokens) > limit:
                raise ValueError(f"the prompt has {earlier + len(tokens):,} tokens, but {name} is {limit:,}")
        return [whole_number(token, "a token id", 0, self._config.vocabulary - 1) for token in tokens]
