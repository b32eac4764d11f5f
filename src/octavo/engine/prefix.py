"""Prefix: a text that has been read once, for prompts to go on from."""

import hashlib
import os
from typing import Self

import numpy as np

from octavo.engine.held import Held
from octavo.engine.prefixes import PrefixCache
from octavo.formats import I32

_TOKENS = "token_ids"


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Prefix:
    """`LLM.prefill` and `LLM.load` make it. It holds its pages until it is closed or dropped."""

    def __init__(self, owner: PrefixCache, sequence: int, token_ids: list[int], role: str, digest: str) -> None:
        self._owner, self._token_ids = owner, token_ids
        self._held: Held | None = Held(sequence, owner.abandoned)
        self.role = role  # of the chat message that it stops in; or "", for plain text
        self.digest = digest  # SHA-256 of its text, or of that message's; or "", for token ids

    def __len__(self) -> int:
        return len(self._token_ids)

    @property
    def token_ids(self) -> list[int]:
        """A copy of its tokens."""
        return self._token_ids.copy()

    def save(self, path: str | os.PathLike) -> None:
        """Write it to a file, for `LLM.load`."""
        extras, notes = {_TOKENS: np.array(self._token_ids, I32.dtype)}, {"role": self.role, "digest": self.digest}
        held = self.held_in(self._owner)
        self._owner.cache.save_with(held.sequence, path, extras, notes)

    def close(self) -> None:
        """Give up its pages."""
        self._held = None
        self._owner.abandoned.free()

    def held_in(self, owner: PrefixCache) -> Held:
        if owner is not self._owner:
            raise ValueError("prefix belongs to another LLM; save it, and load it into this one")
        if not self._held:
            raise ValueError("prefix has been closed")
        return self._held

    @classmethod
    def load(cls, owner: PrefixCache, path: str | os.PathLike, context: int, vocabulary: int) -> Self:
        cache = owner.cache
        with cache.opened(path) as file:
            token_ids = file.extra(_TOKENS, I32.dtype, (file.length,))
            if token_ids is None:
                raise file.refusal("has no tokens, as it was saved by a KVCache and not by an LLM")
            if not 0 < file.length <= context or token_ids.min() < 0 or token_ids.max() >= vocabulary:
                raise file.refusal(f"has {file.length:,} tokens that do not fit this model's context or vocabulary")
            if cache.free_pages < cache.pages_to_restore(file) <= cache.capacity // cache.page_size:
                file.verify()  # before anything is given up for it
                owner.make_room(lambda: cache.pages_to_restore(file))
            role, digest = (file.notes.get(name, "") for name in ("role", "digest"))
            return cls(owner, cache.restore(file), token_ids.tolist(), role, digest)
