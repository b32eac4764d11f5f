"""Between text and token ids."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import tokenizers
from tokenizers import normalizers

from octavo.errors import ModelError
from octavo.models.source import Source

_TEMPLATE_FILE = "chat_template.jinja"
_UNFINISHED_CHARACTER = "\ufffd"
_CONTEXT_TOKENS = range(16, 20)  # one of which starts at a whole character


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


class Tokenizer:
    def __init__(self, name: str, core: tokenizers.Tokenizer, settings: dict[str, Any], template: Any) -> None:
        """`settings` has the special tokens that a chat template may name, such as `bos_token`."""
        self._name, self._core, self._settings, self._template_text = name, core, settings, template
        self._core.no_truncation()
        self._core.no_padding()
        # Special tokens are matched before text is normalised. So one with this mark inside it stays plain
        # text, and normalising then takes the mark out.
        self._mark = str(secrets.randbits(128))
        steps = [normalizers.Replace(self._mark, ""), self._core.normalizer]
        self._core.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        added = self._core.get_added_tokens_decoder()
        self._special = special = {token.content: number for number, token in added.items() if token.special}
        self._special_start = re.compile(f"(?={'|'.join(map(re.escape, special)) or '(?!)'})(.)", re.DOTALL)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        text.encode()  # names a lone surrogate, which the library would report as a wrong type
        return self._core.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_continuation(self, text: str) -> list[int]:
        """For text that follows other tokens, so that it does not get the space which some models start with."""
        for lead in "\n", "a":
            alone, joined = (self.encode(each, add_special_tokens=False) for each in (lead, lead + text))
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return self.encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._core.decode(token_ids, skip_special_tokens=True)

    def special_ids(self, texts: Sequence[str]) -> set[int]:
        """Of those texts that spell a special token."""
        return {self._special[text] for text in texts if text in self._special}

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template_text)

    def render_chat(self, messages: Sequence[Mapping[str, str]]) -> str:
        """A conversation, up to the start of the reply, for `encode`. No message can spell a special token."""
        marked = [
            {key: self._special_start.sub(rf"\g<1>{self._mark}", text) for key, text in message.items()}
            for message in messages
        ]
        names = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token") and token
        }
        if not self.has_chat_template:
            raise ModelError(f"{self._name} has no chat template; give it plain text with generate")
        try:
            return self._template.render(messages=marked, add_generation_prompt=True, tools=None, **names)
        except Exception as error:  # a template can raise anything
            raise ModelError(f"the chat template of {self._name} failed: {error}") from error

    @cached_property
    def _template(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        # The settings and helpers that templates are written for.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        text: Any = self._template_text
        if isinstance(text, list):
            text = {entry["name"]: entry["template"] for entry in text}["default"]
        return sandbox.from_string(text)


def read_tokenizer(source: Source) -> Tokenizer:
    definition = source.text("tokenizer.json")
    try:
        core = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"tokenizer.json of {source.name} is damaged: {error}") from error
    settings = source.settings("special_tokens_map.json") | source.settings("tokenizer_config.json")
    template = source.text(_TEMPLATE_FILE) if source.find(_TEMPLATE_FILE) else settings.get("chat_template")
    return Tokenizer(source.name, core, settings, template)


class TextStream:
    """The text that each new token adds to a prompt's, in whole characters."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        # A token's text depends on those before it, so the last that were shown are decoded again with it.
        self._pending = list[int]()
        for count in *_CONTEXT_TOKENS, len(prompt):
            self._shown = list(prompt[-count:])
            if tokenizer.decode(self._shown)[:1] not in ("", _UNFINISHED_CHARACTER):
                break

    def add(self, token_ids: Sequence[int], last: bool) -> str:
        self._pending += token_ids
        before, after = map(self._tokenizer.decode, (self._shown, self._shown + self._pending))
        if len(after) <= len(before) or (after.endswith(_UNFINISHED_CHARACTER) and not last):
            return ""
        self._shown, self._pending = self._pending, []
        return after[len(before) :]
