"""What ends a model's answers, and the names that give such tokens away when a model's files do not list them."""

from collections.abc import Callable
from typing import NamedTuple

# llama.cpp knows these names too. The first are unmistakable, so they end an answer whatever type a file gives them.
ENDS_OF_TURNS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# These count only as control tokens. In Qwen's and Gemma's vocabularies, "</s>" is an HTML tag.
_ENDS_IF_SPECIAL = (
    *("</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]"),
    # Those that end a fill-in-the-middle completion: padding, and the start of another file or repository.
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
)


class Endings(NamedTuple):
    """What a model's authors have said about its answers, whatever the sampling settings are."""

    stop_tokens: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    suppressed_tokens: tuple[int, ...] = ()  # which are never chosen


def ends_by_name(special_id: Callable[[str], int | None]) -> set[int]:
    """`special_id` looks up a control token by its text."""
    found = {name: token for name in (*ENDS_OF_TURNS, *_ENDS_IF_SPECIAL) if (token := special_id(name)) is not None}
    if {"<|return|>", "<|call|>"} <= found.keys() or {"<|calls|>", "<|flush|>"} <= found.keys():
        found.pop("<|end|>", None)  # in these formats it ends one message of a turn that has several
    return set(found.values())
