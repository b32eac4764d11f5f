"""Between text and token ids."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers

from octavo.errors import ModelError
from octavo.interrupts import import_whole
from octavo.models.text.endings import Endings
from octavo.models.text.spelling import Spelling

_LONG_TEXT = 1 << 14  # characters; other threads run while a longer text is encoded
_COUNTED_CHUNK = 1 << 16  # characters
_MOST_TOKENS_PER_CUT = 128  # that cutting a text may add: the longest token's characters, each on its own


class ChatFormat(NamedTuple):
    template: str | None
    named_tokens: Mapping[str, str]  # that the template may use, such as `bos_token`
    first_token: int | None = None  # that must start a chat, even if the template does not spell it


def special_tokens(core: tokenizers.Tokenizer) -> dict[str, int]:
    return {token.content: number for number, token in core.get_added_tokens_decoder().items() if token.special}


def _first_characters_of(texts: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of any of the texts, even where they overlap."""
    branches = [
        f"{re.escape(first)}(?={'|'.join(re.escape(text[1:]) for text in alike)})"
        for first, alike in groupby(sorted(texts), lambda text: text[0])
    ]
    return re.compile("|".join(branches) or "(?!)")


class Tokenizer:
    def __init__(
        self,
        name: str,
        core: tokenizers.Tokenizer,
        chat: ChatFormat,
        endings: Endings,
        definition: Callable[[], Any],
        unused_tokens: Collection[int] = (),
        byte_tokens: Collection[int] = (),
    ) -> None:
        """`definition` gives the tokenizer as its files define it, in a form that JSON can hold."""
        self._name, self._core, self._chat, self._definition = name, core, chat, definition
        self.endings = endings
        core.no_truncation()
        core.no_padding()
        self.special_ids = special_tokens(core)
        self.special_texts = {number: text for text, number in self.special_ids.items()}
        self.spelling = Spelling(core, [*self.special_texts, *unused_tokens], byte_tokens)
        self._prepare_escapes()
        # The tokens that go before and after a plain text, such as BOS.
        probe = core.encode("a")
        self.opening = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else probe.ids
        self.closing = probe.ids[len(self.opening) + probe.sequence_ids.count(0) :]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:  # which the library would report as a wrong type
            raise ValueError(f"the text has a lone surrogate at character {error.start:,}") from None
        if len(text) > _LONG_TEXT:  # only the library's calls for batches release the GIL
            return self._core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return self._core.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_chat(self, rendered: str) -> list[int]:
        """Encode what `render_chat` gave."""
        tokens, first = self.encode(rendered, add_special_tokens=False), self._chat.first_token
        return tokens if first is None or self.has_its_bos(tokens, is_chat=True) else [first, *tokens]

    def has_its_bos(self, tokens: list[int], is_chat: bool) -> bool:
        """Whether the tokens of a chat or of a plain text start with whatever this tokenizer puts first."""
        if is_chat:
            return self._chat.first_token is None or tokens[:1] == [self._chat.first_token]
        return tokens[: len(self.opening)] == self.opening

    def encode_continuation(self, text: str) -> list[int]:
        """For text that follows other tokens, so that it does not get the space which some models start with."""
        for lead in "\n", "a":
            alone, joined = (self.encode(each, add_special_tokens=False) for each in (lead, lead + text))
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return self.encode(text, add_special_tokens=False)

    def surely_exceeds(self, text: str, most_tokens: int) -> bool:
        """Whether a text has too many tokens by far. It counts in chunks, and stops as soon as it knows."""
        if len(text) <= max(_COUNTED_CHUNK, most_tokens):
            return False
        count = 0
        for start in range(0, len(text), _COUNTED_CHUNK):
            count += len(self.encode(text[start : start + _COUNTED_CHUNK], False)) - _MOST_TOKENS_PER_CUT
            if count > most_tokens:
                return True
        return False

    def decode(self, token_ids: Sequence[int]) -> str:
        """The tokens' text, without the special ones."""
        text = self.spelling.text_of(map(int, token_ids))
        return text.removeprefix(" ") if self.spelling.strips_first_space else text

    def identity(self, with_template: bool) -> str:
        """A hash for saved files, which no change of Octavo's or of the library's may alter."""
        parts = [self._definition(), self._chat.template if with_template else None]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]

    @property
    def has_chat_template(self) -> bool:
        return bool(self._chat.template)

    def render_chat(self, messages: Sequence[Mapping[str, str]]) -> str:
        """A conversation, up to the start of the reply, for `encode_chat`. No message can spell a special token."""
        if not self.has_chat_template:
            raise ModelError(f"{self._name} has no chat template; give it plain text with generate")
        escaped = [{key: self.escape(text) for key, text in message.items()} for message in messages]
        given = {"messages": escaped, "add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**self._chat.named_tokens, **given})
        except Exception as error:  # a template can raise anything
            raise ModelError(f"the chat template of {self._name} failed: {error}") from error

    def escape(self, text: str) -> str:
        """The text, changed so that `encode` takes any special token that it spells for plain text."""
        return self._special_starts.sub(lambda match: self._escapes[match[0]], text)

    def _prepare_escapes(self) -> None:
        """Special tokens are matched before a text is normalised. So an escape breaks one up, and normalising mends it.

        Most get a random mark after their first character. One of a single character is replaced by a mark of its own.
        """
        core, mark = self._core, str(secrets.randbits(128))
        for token in core.get_added_tokens_decoder().values():
            if token.special and token.normalized:
                flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
                core.add_tokens([tokenizers.AddedToken(token.content, special=True, normalized=False, **flags)])
        lone = {text: str(secrets.randbits(128)) for text in self.special_ids if len(text) == 1}
        self._escapes = {text[0]: text[0] + mark for text in self.special_ids} | lone
        self._special_starts = _first_characters_of(self.special_ids)
        steps = [normalizers.Replace(mark, ""), *(normalizers.Replace(own, text) for text, own in lone.items())]
        core.normalizer = normalizers.Sequence(steps if core.normalizer is None else [*steps, core.normalizer])

    @cached_property
    def _template(self) -> Any:
        return import_whole("octavo.models.text.chat_template").compile_template(str(self._chat.template))
