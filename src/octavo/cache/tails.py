"""The lifetime of a quantised cache's tails.

A store quantises a group of `tokens_per_group` tokens together, in each layer as soon as the group's last token is
written there. Until then the group's tokens are kept as floats in a *tail*. A sequence keeps a tail until every layer
has filled it and the step that did so can no longer be written again. Tail `n` holds the sequence's `n`th group.
"""

from collections.abc import Callable

from octavo.backends.interface import StoreLike, Tail
from octavo.cache.sequence import Sequence


def extend(store: StoreLike, sequences: list[Sequence], lengths: list[int]) -> None:
    """Drop the tails that every layer has filled, and give a tail to each new length that ends inside a group.

    No sequence changes until all the tails have been allocated, so running out of memory changes nothing.
    """
    group_size = store.tokens_per_group
    new_tails = []
    for sequence, length in zip(sequences, lengths, strict=True):
        filled_groups = int(sequence.written.min()) // group_size
        kept = {number: tail for number, tail in sequence.tails.items() if number >= filled_groups}
        last_group, remainder = divmod(length, group_size)
        if remainder and last_group not in kept:
            kept[last_group] = store.new_tail()
        new_tails.append(kept)
    for sequence, kept in zip(sequences, new_tails, strict=True):
        sequence.tails = kept


def forked(store: StoreLike, parent: Sequence) -> dict[int, Tail]:
    """The tails for a fork of `parent`. Tails are never shared, so the fork gets a copy of the last one."""
    tail = parent.tail_at(parent.length)
    return {} if tail is None else {parent.length // store.tokens_per_group: store.new_tail(tail)}


def truncate(store: StoreLike, sequence: Sequence, length: int, layer_group_of: Callable[[int], int]) -> None:
    """Drop the tails past `length`, and make sure that the group that it cuts has one.

    If that group's tail has already gone, its tokens are dequantised into a new one, and will be quantised again.
    """
    group_size = store.tokens_per_group
    last_group, remainder = divmod(length, group_size)
    kept = {number: tail for number, tail in sequence.tails.items() if number * group_size < length}
    if remainder and last_group not in kept:
        kept[last_group] = store.new_tail()
        for layer, written in enumerate(sequence.written.tolist()):
            if written // group_size > last_group:
                store.reopen(layer, sequence.tables[layer_group_of(layer)].pages, length, kept[last_group])
    sequence.tails = kept
