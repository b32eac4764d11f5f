"""A tokenizer, from the vocabulary in a GGUF file, read as llama.cpp reads it."""

import re
from enum import IntEnum
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from octavo.arguments import whole_number
from octavo.errors import ModelError
from octavo.models.loading.gguf_file import GgufFile
from octavo.models.settings import Settings, supported
from octavo.models.text.endings import ENDS_OF_TURNS, Endings, ends_by_name
from octavo.models.text.tokenizer import ChatFormat, Tokenizer, special_tokens


class _Type(IntEnum):
    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_SENTENCEPIECE_IDS = {"bos": 1, "eos": 2}  # unless the file has others
_DEFINING_KEYS = "model", "pre", "tokens", "merges", "scores", "token_type"
_ENDS = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"  # each has a key such as `eos_token_id`
# Keys that llama.cpp uses only for other kinds of vocabulary, for pairs of texts, or to tidy decoded text.
_IGNORED = (
    *("add_space_prefix", "remove_extra_whitespaces", "precompiled_charsmap", "clean_spaces", "token_type_count"),
    *("add_sep_token", "add_padding_token", "add_unknown_token", "add_mask_token"),
)
_SPACE = "\u2581"
# The file only names how text is split before merging.
_LONE_DIGITS = "smollm", "refact", "starcoder"
_LLAMA_3 = "llama-bpe", "llama3", "llama-v3"
_QWEN = "qwen2", "deepseek-r1-qwen"
_SPLITTINGS = "gpt-2", *_LONE_DIGITS, *_LLAMA_3, *_QWEN
_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORDS = dict.fromkeys(_LLAMA_3, _LLAMA_3_WORDS) | dict.fromkeys(_QWEN, _LLAMA_3_WORDS.replace("{1,3}", ""))


def _byte_level(keys: Settings, numbers: dict[str, int]) -> tokenizers.Tokenizer:
    splitting = keys.get("pre")
    if splitting not in _SPLITTINGS:
        raise ValueError(f"it splits text as {splitting!r}, but Octavo supports only {', '.join(_SPLITTINGS)}")
    keys.expect("metaspace.prepend_scheme", "never")
    merges = [tuple(merge.split(" ")) for merge in keys.get("merges", ())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges, ignore_merges=splitting in _LLAMA_3))
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitting in _LONE_DIGITS else []
    steps += [pre_tokenizers.Split(tokenizers.Regex(_WORDS[splitting]), "isolated")] if splitting in _WORDS else []
    steps += [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting not in _WORDS)]
    if keys.get("normalizer.nfc", splitting in _QWEN):
        core.normalizer = normalizers.NFC()
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return core


def _sentencepiece(keys: Settings, numbers: dict[str, int], types: list[int]) -> tokenizers.Tokenizer:
    """It joins whichever neighbours make the token with the highest score, so each cut of a token is a merge."""
    keys.ignore(["metaspace.prepend_scheme"])  # `add_space_prefix` decides
    scores = keys.get("scores") or [0] * len(types)
    # Text never merges into a control token, so that a message cannot spell one.
    made = [token for token, number in numbers.items() if types[number] in (_Type.NORMAL, _Type.USER_DEFINED)]
    made.sort(key=lambda token: -scores[numbers[token]])
    cuts = ((token[:at], token[at:]) for token in made for at in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in numbers and right in numbers]
    unknown = next((token for token, number in numbers.items() if types[number] == _Type.UNKNOWN), None)
    core = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges, unk_token=unknown, byte_fallback=True))
    prefix = int(keys.get("add_space_prefix", True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE * prefix), normalizers.Replace(" ", _SPACE)])
    steps = decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", prefix, 0)
    core.decoder = decoders.Sequence(list(steps))
    return core


def _named_ids(keys: Settings, kind: str, count: int) -> dict[str, int]:
    """Such as "bos". As in llama.cpp, one that is not in the vocabulary counts as absent."""
    named = dict(_SENTENCEPIECE_IDS) if kind == "llama" else {}
    for key in list(keys.unread()):
        if key.endswith("_token_id") and 0 <= (number := whole_number(keys.get(key), keys.prefix + key, -1)) < count:
            named[key.removesuffix("_token_id")] = number
    return {name: number for name, number in named.items() if number < count}


def _token_types(keys: Settings, tokens: list[str], numbers: dict[str, int], named: dict[str, int]) -> list[int]:
    """Converters often give the wrong type to a token that starts a text or ends a turn."""
    types = list(keys.get("token_type") or [_Type.NORMAL] * len(tokens))
    if len(types) < len(tokens):
        raise ValueError(f"it has {len(tokens):,} tokens but {len(types):,} token types")
    controls = [numbers[text] for text in ENDS_OF_TURNS if text in numbers]
    if numbers.get("</s>") == _SENTENCEPIECE_IDS["eos"]:  # elsewhere in a vocabulary it is an HTML tag
        controls.append(numbers["</s>"])
    for number in controls + [named[name] for name in ("bos", "eos") if name in named]:
        # An ordinary word or a byte is still needed as text, even if it is the one that ends an answer.
        if re.fullmatch(r"<.+>|\[.+\]", tokens[number]) and types[number] != _Type.BYTE:
            types[number] = _Type.CONTROL
    return types


def _build(file: GgufFile, keys: Settings) -> Tokenizer:
    kind, tokens = supported(keys.prefix + "model", keys.get("model"), ["gpt2", "llama"]), keys.require("tokens")
    numbers = {token: number for number, token in enumerate(tokens)}
    named = _named_ids(keys, kind, len(tokens))
    types = _token_types(keys, tokens, numbers, named)
    core = _byte_level(keys, numbers) if kind == "gpt2" else _sentencepiece(keys, numbers, types)
    core.add_tokens(
        [
            tokenizers.AddedToken(token, special=role != _Type.USER_DEFINED, normalized=False)
            for token, role in zip(tokens, types, strict=False)
            if role in (_Type.UNKNOWN, _Type.CONTROL, _Type.USER_DEFINED)
        ]
    )

    adds_bos = keys.get("add_bos_token", kind == "llama" or keys.get("pre") in _LLAMA_3) and "bos" in named
    adds_eos = keys.get("add_eos_token") and "eos" in named
    marks = {name: tokens[named[name]] for name in ("bos", "eos") if name in named}
    core.post_processor = processors.TemplateProcessing(
        ("bos " if adds_bos else "") + "$A" + (" eos" if adds_eos else ""),
        special_tokens=[{"id": name, "ids": [named[name]], "tokens": [text]} for name, text in marks.items()],
    )
    for_template = {f"{name}_token": text for name, text in marks.items()}
    chat = ChatFormat(file.settings.get("tokenizer.chat_template"), for_template, named["bos"] if adds_bos else None)

    stops = {named[name] for name in _ENDS if name in named} | ends_by_name(special_tokens(core).get)
    stops.update(keys.get("eos_token_ids", ()))  # as Ollama lists them
    suppressed = tuple(whole_number(token, "suppress_tokens", 0) for token in keys.get("suppress_tokens", ()))

    definition = [keys.get(name) for name in _DEFINING_KEYS]
    for name in "normalizer.nfc", "normalizer.lowercase", "normalizer.strip_accents":
        if name in keys.unread():
            keys.expect(name, False)
    keys.ignore(_IGNORED)
    keys.refuse_unread()
    unused = [number for number, role in enumerate(types) if role == _Type.UNUSED]
    byte_tokens = {number for number, role in enumerate(types) if role == _Type.BYTE}
    endings = Endings(frozenset(stops), (), suppressed)
    return Tokenizer(file.name, core, chat, endings, lambda: definition, unused, byte_tokens)


def gguf_tokenizer(file: GgufFile) -> Tokenizer | None:
    """None if the file has no vocabulary."""
    keys = Settings.under("tokenizer.ggml.", file.settings)
    if keys.get("model", "none") in ("none", "no_vocab") and keys.get("tokens") is None:
        return None
    try:
        return _build(file, keys)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"cannot use the tokenizer of {file.name}: {error}") from error
