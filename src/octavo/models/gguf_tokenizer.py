"""A tokenizer, from the vocabulary in a GGUF file."""

from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from octavo.errors import ModelError
from octavo.models.gguf_file import GgufFile
from octavo.models.tokenizer import Tokenizer

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # kinds of token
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


def _byte_level(fields: dict[str, Any], numbers: dict[str, int]) -> tokenizers.Tokenizer:
    splitting = fields.get("pre")
    if splitting not in _SPLITTINGS:
        raise ValueError(f"it splits text as {splitting!r}, but Octavo supports only {', '.join(_SPLITTINGS)}")
    merges, is_llama_3 = [tuple(merge.split(" ")) for merge in fields.get("merges", ())], splitting in _LLAMA_3
    core = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges, ignore_merges=is_llama_3))
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitting in _LONE_DIGITS else []
    steps += [pre_tokenizers.Split(tokenizers.Regex(_WORDS[splitting]), "isolated")] if splitting in _WORDS else []
    steps += [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting not in _WORDS)]
    if splitting in _QWEN:
        core.normalizer = normalizers.NFC()
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return core


def _sentencepiece(fields: dict[str, Any], numbers: dict[str, int]) -> tokenizers.Tokenizer:
    """It joins whichever neighbours make the token with the highest score, so each cut of a token is a merge."""
    ranked = sorted(numbers, key=lambda token: -fields["scores"][numbers[token]])
    cuts = ((token[:at], token[at:]) for token in ranked for at in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in numbers and right in numbers]
    core = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges, byte_fallback=True))
    prefix = int(fields.get("add_space_prefix", True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE * prefix), normalizers.Replace(" ", _SPACE)])
    steps = decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", prefix, 0)
    core.decoder = decoders.Sequence(list(steps))
    return core


def _build(name: str, fields: dict[str, Any], template: Any) -> Tokenizer:
    builders, kind, tokens = {"gpt2": _byte_level, "llama": _sentencepiece}, fields["model"], fields["tokens"]
    if kind not in builders:
        raise ValueError(f"it is of the kind {kind!r}, but Octavo supports only {' and '.join(builders)}")
    core = builders[kind](fields, {token: number for number, token in enumerate(tokens)})
    core.add_tokens(
        [
            tokenizers.AddedToken(token, special=role != _USER_DEFINED, normalized=False)
            for token, role in zip(tokens, fields.get("token_type", ()), strict=False)
            if role in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    marks = {mark: fields[f"{mark}_token_id"] for mark in ("bos", "eos") if f"{mark}_token_id" in fields}
    if fields.get("add_bos_token", kind == "llama" or fields.get("pre") in _LLAMA_3) and "bos" in marks:
        start = {"id": "start", "ids": [marks["bos"]], "tokens": [tokens[marks["bos"]]]}
        core.post_processor = processors.TemplateProcessing("start $A", special_tokens=[start])
    return Tokenizer(name, core, {f"{mark}_token": tokens[number] for mark, number in marks.items()}, template)


def gguf_tokenizer(file: GgufFile) -> Tokenizer:
    prefix = "tokenizer.ggml."
    fields = {key.removeprefix(prefix): value for key, value in file.settings.items() if key.startswith(prefix)}
    try:
        return _build(file.name, fields, file.settings.get("tokenizer.chat_template"))
    except KeyError as error:
        raise ModelError(f"the tokenizer of {file.name} has no {prefix}{error.args[0]}") from None
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"cannot use the tokenizer of {file.name}: {error}") from error
