"""Spreading the prefetches of the next panel evenly over a product."""

from typing import Any

from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import View, native, unrolled
from octavo.cpu.simd.emit import target


@native
def _fetch_beyond(upcoming: Any, most: int) -> Any:
    surplus = max(upcoming.stride - most, 0) & -CACHE_LINE
    for offset in range(0, surplus, CACHE_LINE):
        upcoming.after(offset).prefetch()
    return upcoming.after(surplus).with_stride(upcoming.stride - surplus)


@unrolled
def start_streams(upcoming: View | tuple[View, ...], panel_bytes: Any) -> tuple[View, ...]:
    """A place in each equal part of `upcoming`. Its row is what to fetch while a cache line of the panel is used.

    `upcoming` may be given as its parts, one for each of the target's streams.
    """
    count = target().read_streams
    if isinstance(upcoming, tuple):
        parts, total = upcoming, upcoming[0].stride * count
    else:
        upcoming = _fetch_beyond(upcoming, panel_bytes)  # or lines would be skipped
        parts, total = tuple(upcoming.after(upcoming.stride * n // count) for n in range(count)), upcoming.stride
    return tuple(part.with_stride((total * CACHE_LINE + panel_bytes - 1) // panel_bytes) for part in parts)


@unrolled
def prefetch(streams: tuple[View, ...], panel_bytes: int) -> tuple[View, ...]:
    """Fetch what goes with this much of the panel, taking the streams in turn."""
    lines = -(-panel_bytes // CACHE_LINE)
    advance = streams[0].stride * panel_bytes // (lines * CACHE_LINE)
    for _ in range(lines):
        streams[0].prefetch()
        streams = (*streams[1:], streams[0].after(advance))
    return streams


@unrolled
def skip(streams: tuple[View, ...], panel_bytes: Any) -> tuple[View, ...]:
    return tuple(stream.after(_share(streams, panel_bytes)) for stream in streams)


@unrolled
def _share(streams: tuple[View, ...], panel_bytes: Any) -> Any:
    return streams[0].stride * panel_bytes // (CACHE_LINE * len(streams))


@unrolled
def _prefetch_each(streams: tuple[View, ...], offset: Any) -> None:
    for stream in streams:
        stream.after(offset).prefetch()


@native
def prefetch_all(streams: Any, panel_bytes: int) -> None:
    """Fetch at once what goes with this much of the panel."""
    for offset in range(0, _share(streams, panel_bytes), CACHE_LINE):
        _prefetch_each(streams, offset)
