"""Prefix: a text that has been read once, for prompts to go on from."""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from octavo.cache.saved import SavedFile
from octavo.cpu.runtime.lock import lock_if_idle
from octavo.engine.prefixes import PrefixCache
from octavo.engine.sequence_refs import SequenceRef
from octavo.formats import I32
from octavo.interrupts import deferred
from octavo.models.loading.fingerprint import checkpoint_id
from octavo.models.loading.opening import Model

_TOKENS = "token_ids"


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Opening(NamedTuple):
    """The tokens of a prefix, and what they were made from."""

    token_ids: list[int]
    digest: str = ""  # SHA-256 of its text, or of its last message's; or "", for token ids
    messages: tuple[Mapping[str, str], ...] = ()  # of a chat; the last, which stays open, without its content


class ModelIdentity:
    """What a saved prefix says of its model, beyond the cache's `model_id`. Only saving and loading pay for it."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def notes(self, is_chat: bool) -> dict[str, str]:
        tokenizer = self.model.tokenizer
        tokenizer_id = tokenizer.identity(with_template=is_chat) if tokenizer else ""
        return {"checkpoint_id": self._checkpoint_id, "tokenizer_id": tokenizer_id}

    def check(self, file: SavedFile) -> None:
        """Files from before these notes were written have only their `model_id` to go by."""
        if "checkpoint_id" not in file.notes:
            return
        own = self.notes(is_chat=bool(file.notes.get("role")))
        if file.notes["checkpoint_id"] != own["checkpoint_id"]:
            raise file.refusal("is from another model: some of its weights or settings differ from this one's")
        if file.notes.get("tokenizer_id") != own["tokenizer_id"]:
            raise file.refusal("is from another model: its tokenizer or chat template differs from this one's")

    @cached_property
    def _checkpoint_id(self) -> str:
        return checkpoint_id(self.model.config, self.model.checkpoint)


def _opening_in(file: SavedFile, model: Model) -> Opening:
    token_ids = file.extra(_TOKENS, I32.dtype, (file.length,))
    if token_ids is None:
        raise file.refusal("has no tokens, as it was saved by a KVCache and not by an LLM")
    if not 0 < file.length <= model.config.context or token_ids.min() < 0 or token_ids.max() >= model.config.vocabulary:
        raise file.refusal(f"has {file.length:,} tokens that do not fit this model's context or vocabulary")
    opening = Opening(token_ids.tolist(), file.notes.get("digest", ""))
    role = file.notes.get("role")
    if model.tokenizer and opening.digest and not model.tokenizer.has_its_bos(opening.token_ids, is_chat=bool(role)):
        raise file.refusal(
            "holds a text without this model's BOS token, so its keys are wrong; delete it and save again"
        )
    if not role:
        return opening
    try:
        messages = json.loads(file.notes["messages"]) if "messages" in file.notes else [{"role": role}]
        return opening._replace(messages=tuple(map(dict, messages)))
    except (TypeError, ValueError):
        raise file.refusal("is corrupt: its messages are not a list of objects") from None


class Prefix:
    """`LLM.prefill` and `LLM.load` make it. It holds its pages until it is closed or dropped."""

    def __init__(self, owner: PrefixCache, identity: ModelIdentity, ref: SequenceRef, opening: Opening) -> None:
        self._owner, self._identity = owner, identity
        self._ref: SequenceRef | None = ref
        self.opening = opening
        self.role = opening.messages[-1]["role"] if opening.messages else ""  # of the message that it stops in
        self.digest = opening.digest

    def __len__(self) -> int:
        return len(self.opening.token_ids)

    @property
    def token_ids(self) -> list[int]:
        """A copy of its tokens."""
        return self.opening.token_ids.copy()

    def save(self, path: str | os.PathLike) -> None:
        """Write it to a file, for `LLM.load`."""
        ref = self.sequence_in(self._owner)
        notes = {"role": self.role, "digest": self.digest, **self._identity.notes(is_chat=bool(self.role))}
        if self.role:
            notes["messages"] = json.dumps(self.opening.messages)
        self._owner.cache.save_with(ref.sequence, path, {_TOKENS: np.array(self.token_ids, I32.dtype)}, notes)

    def close(self) -> None:
        """Give up its pages."""
        self._ref = None
        with lock_if_idle() as is_locked:
            if is_locked:  # or else the next step frees them
                self._owner.deferred_frees.free()

    def sequence_in(self, owner: PrefixCache) -> SequenceRef:
        if owner is not self._owner:
            raise ValueError("prefix belongs to another LLM; save it, and load it into this one")
        if not self._ref:
            raise ValueError("prefix has been closed")
        return self._ref

    @classmethod
    def load(cls, owner: PrefixCache, identity: ModelIdentity, path: str | os.PathLike) -> Self:
        cache = owner.cache
        with cache.opened(path) as file:
            identity.check(file)
            opening = _opening_in(file, identity.model)
            if cache.free_pages < cache.pages_to_restore(file) <= cache.capacity // cache.page_size:
                file.verify()  # before anything is given up for it
                owner.make_room(lambda: cache.pages_to_restore(file))
            with deferred:
                return cls(owner, identity, owner.deferred_frees.ref(cache.restore(file)), opening)
