"""Choosing a cache's capacity when the caller has not."""

from octavo.cpu.kv.pages import SHEET_TOKENS, PageFormat
from octavo.cpu.runtime.memory import reserve

_SPARE_BYTES = 1 << 30  # for the compiler, threads' stacks and activations


def capacity_that_fits(wanted: int, numbers_per_token: int, formats: PageFormat) -> int:
    """`wanted` tokens, halved until the process can reserve twice their bytes and some room to spare.

    Unused capacity costs only address space, but `ulimit -v` or strict overcommit limits that too.
    `numbers_per_token` counts the elements of one token's keys in all layers. Its values have as many again.
    """
    token_bytes = numbers_per_token * (formats.keys.bytes + formats.values.bytes)
    capacity = wanted
    while capacity >= 2 * SHEET_TOKENS:
        size = capacity * token_bytes
        try:
            reserve(2 * size + min(_SPARE_BYTES, 8 * size))
            break
        except MemoryError:
            capacity //= 2
    return capacity
