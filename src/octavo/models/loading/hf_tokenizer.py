"""A tokenizer, from tokenizer.json and the files round it, read as transformers and vLLM read them."""

import json
from functools import partial
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers, processors

from octavo.arguments import whole_number
from octavo.errors import ModelError
from octavo.models.loading.open_file import OpenFile
from octavo.models.loading.source import Source
from octavo.models.text.endings import ENDS_OF_TURNS, Endings, ends_by_name
from octavo.models.text.tokenizer import ChatFormat, Tokenizer, special_tokens

_DEFINITION, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_SPACE = "\u2581"

Json = dict[str, Any]


def _content(token: Any) -> Any:
    """A file gives a token as its text, or as an object with its text and flags."""
    return token.get("content") if isinstance(token, dict) else token


def _read_settings(source: Source) -> Json:
    """tokenizer_config.json, with what older models keep in two more files."""
    settings = source.settings(_SETTINGS)
    # transformers 5, which writes `backend`, saves neither file, so the hub need not be asked for them.
    if "added_tokens_decoder" in settings or ("backend" in settings and not source.is_folder):
        return settings
    settings |= source.settings("special_tokens_map.json")
    settings["older_added_tokens"] = source.settings("added_tokens.json")
    return settings


def _named_tokens(settings: Json) -> dict[str, str]:
    """Such as `eos_token`."""
    extra = settings.get("extra_special_tokens")
    candidates = {**settings, **(extra if isinstance(extra, dict) else {})}
    named = {name: _content(token) for name, token in candidates.items() if name.endswith("_token")}
    return {name: text for name, text in named.items() if text and isinstance(text, str)}


def _add_tokens(core: tokenizers.Tokenizer, settings: Json, named: dict[str, str]) -> None:
    """The settings may add tokens that tokenizer.json lacks, and make special those that it has."""
    listed = [
        _content(token)
        for name in ("additional_special_tokens", "extra_special_tokens")
        if isinstance(settings.get(name), list)
        for token in settings[name]
    ]
    known = {token.content: token for token in core.get_added_tokens_decoder().values()}
    numbered = {
        int(number): AddedToken(text, special=text in (*named.values(), *listed))
        for text, number in settings.get("older_added_tokens", {}).items()
        if text not in known
    }
    for number, token in (settings.get("added_tokens_decoder") or {}).items():
        numbered[int(number)] = AddedToken(token["content"], **{flag: token[flag] for flag in _FLAGS if flag in token})
    core.add_tokens([token for _, token in sorted(numbered.items()) if known.get(token.content) != token])
    for number, token in numbered.items():
        if token.content not in known and core.token_to_id(token.content) != number:
            raise ValueError(f"its added token {token.content!r} cannot have the id {number:,} in {_DEFINITION}")

    known = {token.content: token for token in core.get_added_tokens_decoder().values()}
    core.add_tokens([AddedToken(text, special=True) for text in [*named.values(), *listed] if text not in known])
    for text in *named.values(), *ENDS_OF_TURNS:
        if text in known and not known[text].special:
            known[text].special = True
            core.add_tokens([known[text]])


def _add_first_token(core: tokenizers.Tokenizer, text: str) -> None:
    """`add_bos_token`, for a tokenizer.json whose own post-processor does not add it."""
    number = core.token_to_id(text)
    if core.encode("a").ids[:1] != [number]:
        first = processors.TemplateProcessing(
            "bos $A", special_tokens=[{"id": "bos", "ids": [number], "tokens": [text]}]
        )
        core.post_processor = processors.Sequence([core.post_processor, first]) if core.post_processor else first


def _follow_llama_settings(core: tokenizers.Tokenizer, settings: Json) -> None:
    """For Llama's SentencePiece tokenizer, the settings and not tokenizer.json say which words get a leading space."""
    if not getattr(core.model, "byte_fallback", False):
        return
    has_space = settings.get("add_prefix_space") is not False
    scheme = "never" if not has_space else "always" if settings.get("legacy") else "first"
    core.normalizer = None
    core.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(has_space), 0)])


def _template(source: Source, settings: Json, config: Json) -> str | None:
    template = source.text(_TEMPLATE) if source.find(_TEMPLATE) else settings.get("chat_template")
    if not template and "vision_config" in config:  # the processor of a model that sees images may have it
        template = source.settings("chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template


def _token_ids(fields: Json, name: str) -> list[int]:
    """A field that holds one id, a list of them, or none."""
    given = fields.get(name)
    return [] if given is None else [whole_number(token, name, 0) for token in np.ravel(given)]


def _endings(core: tokenizers.Tokenizer, named: dict[str, str], config: Json, generation: Json) -> Endings:
    special = special_tokens(core)
    in_config = _token_ids(config, "eos_token_id") + _token_ids(config.get("text_config") or {}, "eos_token_id")
    stops = set(_token_ids(generation, "eos_token_id"))
    # A fine-tune's config.json may still have another vocabulary's id, which generation_config.json corrects.
    stops |= set(in_config).intersection(special.values()) if stops else set(in_config)
    stops |= ends_by_name(special.get)
    if "eos_token" in named:
        stops.add(special[named["eos_token"]])
    if generation.get("eos_token_id") == []:  # which says outright that no token ends an answer
        stops = set()
    strings = generation.get("stop_strings") or ()
    strings = (strings,) if isinstance(strings, str) else tuple(strings)
    if not all(text and isinstance(text, str) for text in strings):
        raise ValueError("stop_strings must be texts")
    return Endings(frozenset(stops), strings, tuple(_token_ids(generation, "suppress_tokens")))


def _definition(file: OpenFile, added: dict[int, AddedToken]) -> Any:
    return [json.loads(file.read(0, file.size)), {str(number): token.content for number, token in added.items()}]


def _build(source: Source, core: tokenizers.Tokenizer) -> Tokenizer:
    settings, config = _read_settings(source), source.settings("config.json")
    named = _named_tokens(settings)
    if config.get("model_type") == "llama" and str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
        _follow_llama_settings(core, settings)
    _add_tokens(core, settings, named)
    if settings.get("add_bos_token") and "bos_token" in named:
        _add_first_token(core, named["bos_token"])
    core.encode_special_tokens = bool(settings.get("split_special_tokens"))
    chat = ChatFormat(_template(source, settings, config), named)
    endings = _endings(core, named, config, source.settings("generation_config.json"))
    definition = partial(_definition, OpenFile(source.path(_DEFINITION)), core.get_added_tokens_decoder())
    return Tokenizer(source.name, core, chat, endings, definition)


def read_tokenizer(source: Source) -> Tokenizer | None:
    """None if the model has no tokenizer of any kind."""
    if not source.find(_DEFINITION) and not source.find(_SETTINGS):
        return None
    text = source.text(_DEFINITION)
    try:
        core = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{_DEFINITION} of {source.name} is damaged: {error}") from error
    try:
        return _build(source, core)
    except ModelError:
        raise
    except Exception as error:  # any setting may be of any type
        raise ModelError(f"cannot use the tokenizer of {source.name}: {error}") from error
