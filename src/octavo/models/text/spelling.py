"""From token ids to text: the bytes that each token stands for, and a stream of whole characters."""

import codecs
import re
from collections.abc import Collection, Iterable, Sequence

import tokenizers

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_SPACE = "\u2581"  # as SentencePiece writes it
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2 writes a printable byte as itself, and the others in order as the characters from U+0100."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Spelling:
    """Each token's own bytes.

    The library's decoder works on whole lists, so streaming with it would decode tokens again and again. It also
    reads an added token's accents as if they were byte-level escapes.
    """

    def __init__(self, core: tokenizers.Tokenizer, silent: Collection[int], byte_tokens: Collection[int]) -> None:
        """The `silent` tokens have no text. `byte_tokens` are like "<0x0A>", in a decoder that does not know it."""
        self._core, self._byte_tokens = core, byte_tokens
        self._added = set(core.get_added_tokens_decoder())
        self._known = dict.fromkeys(silent, b"")
        self.is_byte_level = self._after_a_word("\u0120") == " "
        self._has_byte_fallback = self._decode(["<0x41>"]) == "A"
        word = _SPACE + "a"
        # SentencePiece puts a space before a text's first word, and decoding takes it off again.
        self.strips_first_space = self._after_a_word(word).startswith(" ") and not self._decode([word]).startswith(" ")

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._work_out(token)
        return self._known[token]

    def text_of(self, tokens: Iterable[int]) -> str:
        """With any first space left on."""
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def _work_out(self, token: int) -> bytes:
        written = self._core.id_to_token(token)
        if written is None:  # a model may have spare rows beyond its tokenizer's tokens
            return b""
        if (self._has_byte_fallback or token in self._byte_tokens) and (byte := _BYTE_TOKEN.fullmatch(written)):
            return bytes.fromhex(byte[1])
        if not self.is_byte_level:
            return self._after_a_word(written).encode()
        # An added token is plain text, unless it shares its id with one of the 256 bytes.
        is_plain = token in self._added and written not in _ALPHABET
        if is_plain or not all(character in _ALPHABET for character in written):
            return written.encode()
        return bytes(_ALPHABET[character] for character in written)

    def _after_a_word(self, written: str) -> str:
        return self._decode(["a", written]).removeprefix(self._decode(["a"]))

    def _decode(self, written: list[str]) -> str:
        return self._core.decoder.decode(written) if self._core.decoder else " ".join(written)


class TextStream:
    """The text that each new token adds to a prompt's, in whole characters."""

    def __init__(self, spelling: Spelling, prompt: Sequence[int]) -> None:
        self._spelling = spelling
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        # A prompt of token ids may stop inside a character, which the answer then finishes.
        self._characters.decode(b"".join(map(spelling.bytes_of, prompt[-_LONGEST_CHARACTER:])))
        self._strips_space = spelling.strips_first_space and not any(map(spelling.bytes_of, reversed(prompt)))

    def add(self, token_ids: Sequence[int], last: bool) -> str:
        """With `last`, the bytes of an unfinished character come out as U+FFFD."""
        text = self._characters.decode(b"".join(map(self._spelling.bytes_of, token_ids)), final=last)
        if text and self._strips_space:
            self._strips_space = False
            return text.removeprefix(" ")
        return text
