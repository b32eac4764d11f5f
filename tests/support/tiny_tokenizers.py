"""Small tokenizers with merges, of each kind that models use, and putting one in a model's folder."""

import json
from pydoc_data.topics import topics

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors, trainers

from support.tiny_model import SPECIAL_TOKENS

VOCABULARY = 700
_TEXT = [topics["naming"], "France.\n\n" * 99, "crème 你好 123456 " * 50]
_LLAMA_3_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def byte_level():
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    words = pre_tokenizers.Split(tokenizers.Regex(_LLAMA_3_WORDS), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.normalizer, core.decoder = normalizers.NFC(), decoders.ByteLevel()
    options = {"special_tokens": SPECIAL_TOKENS, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    core.train_from_iterator(_TEXT, trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False, **options))
    return core


def sentencepiece(space_after_special_tokens=True):
    """As Llama 2's, in either of the two forms that it is published in."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=reserved, show_progress=False)
    trained.train_from_iterator(_TEXT[:2], trainer)
    model = json.loads(trained.to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    core = tokenizers.Tokenizer(tokenizers.models.BPE(model["vocab"], merges, byte_fallback=True))
    core.add_special_tokens(SPECIAL_TOKENS)
    if space_after_special_tokens:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    core.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 0)])
    return core


KINDS = {"byte level": byte_level, "sentencepiece": sentencepiece, "metaspace": lambda: sentencepiece(False)}


def use_tokenizer(folder, core):
    core.save(str(folder / "tokenizer.json"))
    return folder
