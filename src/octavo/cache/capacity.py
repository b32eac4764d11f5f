"""Choosing a cache's capacity when the caller has not."""

from octavo.cpu.kv.pages import SHEET_TOKENS, PageFormat
from octavo.cpu.runtime.memory import reserve

_SPARE_BYTES = 1 << 30  # for the compiler, threads' stacks and activations


def capacity_that_fits(wanted: int, numbers_per_token: int, formats: PageFormat) -> int:
    """`wanted` tokens, halved until the process may reserve their bytes twice over, and more.

    Unused capacity costs only address space, but `ulimit -v` or strict overcommit limits that too.
    `numbers_per_token` counts a token's keys in all layers, and its values are as many.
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
