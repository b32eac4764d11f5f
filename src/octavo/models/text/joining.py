"""Adding text to tokens, so that the result is the tokens of the joined text.

Encoding two texts apart gives other tokens than encoding them together: "Fran" and "ce" are not "France". Only the
tokens near the seam can change. So a tail of the old tokens is turned back into text, and encoded again with the new.
"""

import re
from collections.abc import Callable, Iterator, Sequence

from octavo.models.text.tokenizer import Tokenizer

_FIRST_TAIL = 64  # tokens; it doubles until the change at the seam stays in its second half
_END_OF_WORD = re.compile(r"\w\W")


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many leading tokens are the same in both."""
    differences = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _tails(tokenizer: Tokenizer, tokens: list[int]) -> Iterator[tuple[str, str, int]]:
    """Ever longer ends of the tokens, back to the last special one, since no merge crosses that.

    Each is the special token's text if it gets that far, the text after it, and how many of the last tokens that
    text must give again. A tail that starts in the midst of a word or a character is trusted only in its second half.
    """
    size = _FIRST_TAIL
    while len(tokens) > size and tokenizer.special_texts.keys().isdisjoint(tokens[-size:]):
        # Some tokenizers cut a number into threes from its start, so only a word's end is sure to bring them in step.
        if _END_OF_WORD.search(tokenizer.spelling.text_of(tokens[-size : -size // 2])):
            yield "", tokenizer.spelling.text_of(tokens[-size:]), size // 2
        size *= 2
    start = len(tokens)
    while start and tokens[start - 1] not in tokenizer.special_texts:
        start -= 1
    special = tokenizer.special_texts[tokens[start - 1]] if start else ""
    text, count = tokenizer.spelling.text_of(tokens[start:]), len(tokens) - start + bool(special)
    yield special, text.removeprefix(" "), count  # in case that space is the tokenizer's own
    yield special, text, count


def join(
    tokenizer: Tokenizer, tokens: list[int], escape: Callable[[str], str], extend: Callable[[str], str]
) -> list[int]:
    """The tokens of the longer text that `extend` makes, given the end of the old text.

    `escape` is what was done to the old text before it was encoded. `extend` must do the same.
    """
    for special, tail, trusted in _tails(tokenizer, tokens):
        before = tokenizer.encode(special + escape(tail), add_special_tokens=False)
        if len(before) < trusted or before[len(before) - trusted :] != tokens[len(tokens) - trusted :]:
            continue
        if trusted == len(tokens) != len(before):  # the whole text must give the same tokens, and no more
            continue
        after = tokenizer.encode(special + extend(tail), add_special_tokens=False)
        unchanged = common_length(before, after)
        if len(before) - unchanged <= trusted:
            return tokens[: len(tokens) - len(before) + unchanged] + after[unchanged:]
    # The tokenizer has lost some of the text, as to an unknown token, so the old tokens stay as they are.
    return tokens + tokenizer.encode_continuation(extend(""))
