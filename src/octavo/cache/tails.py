"""The open pages of an int8 cache.

A page is quantised when it fills, in each layer as that is written. Until then its tokens are in a *tail*, in f16.
A sequence keeps a page's tail until every layer has filled the page, and its step can no longer be written again.
"""

from typing import TYPE_CHECKING, Any

from octavo.cache.step import Sequence

if TYPE_CHECKING:
    from octavo.gpu.store import DeviceStore


def extend(store: "DeviceStore", sequences: list[Sequence], lengths: list[int]) -> None:
    kept = []
    for sequence, length in zip(sequences, lengths, strict=True):
        filled, (column, over) = int(sequence.written.min()) // store.page_size, divmod(length, store.page_size)
        kept.append({number: tail for number, tail in sequence.tails.items() if number >= filled})
        if over and column not in kept[-1]:
            kept[-1][column] = store.new_tail()
    for sequence, own in zip(sequences, kept, strict=True):
        sequence.tails = own


def forked(store: "DeviceStore", parent: Sequence) -> dict[int, Any]:
    column = parent.length // store.page_size
    return {column: store.new_tail(parent.tails[column])} if column in parent.tails else {}


def truncate(store: "DeviceStore", sequence: Sequence, length: int) -> None:
    """Cutting into a full page opens it again, so its survivors will be quantised a second time."""
    column, over = divmod(length, store.page_size)
    kept = {number: tail for number, tail in sequence.tails.items() if number * store.page_size < length}
    if over:
        if column not in kept:
            kept[column] = store.new_tail()
        for layer, written in enumerate(sequence.written.tolist()):
            if written // store.page_size > column:
                store.reopen(layer, int(sequence.table[column]), kept[column])
    sequence.tails = kept
