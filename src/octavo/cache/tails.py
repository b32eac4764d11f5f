"""The open pages of a quantised cache.

A store seals `tokens_per_group` together: it quantises them once they are all there, in each layer as that is written.
Until then they are in a *tail*, in floats. A sequence keeps a tail until every layer has filled it, and its step can
no longer be written again. Tails are numbered by their place in the sequence.
"""

from collections.abc import Callable
from typing import Any

from octavo.cache.step import Sequence


def extend(store: Any, sequences: list[Sequence], lengths: list[int]) -> None:
    kept, size = [], store.tokens_per_group
    for sequence, length in zip(sequences, lengths, strict=True):
        filled, (last, over) = int(sequence.written.min()) // size, divmod(length, size)
        kept.append({number: tail for number, tail in sequence.tails.items() if number >= filled})
        if over and last not in kept[-1]:
            kept[-1][last] = store.new_tail()
    for sequence, own in zip(sequences, kept, strict=True):
        sequence.tails = own


def forked(store: Any, parent: Sequence) -> dict[int, Any]:
    tail = parent.tail_at(parent.length)
    return {} if tail is None else {parent.length // store.tokens_per_group: store.new_tail(tail)}


def truncate(store: Any, sequence: Sequence, length: int, tier_of: Callable[[int], int]) -> None:
    """Cutting into sealed tokens whose tail has gone decodes them, so they will be quantised a second time."""
    size = store.tokens_per_group
    last, over = divmod(length, size)
    kept = {number: tail for number, tail in sequence.tails.items() if number * size < length}
    if over and last not in kept:
        kept[last] = store.new_tail()
        for layer, written in enumerate(sequence.written.tolist()):
            if written // size > last:
                store.reopen(layer, sequence.tables[tier_of(layer)].pages, length, kept[last])
    sequence.tails = kept
