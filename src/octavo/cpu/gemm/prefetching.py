"""Software prefetching of the next panel, spread evenly over the GEMM on the current one.

The memory to prefetch is cut into one equal part for each of the target's read streams. A *stream* is a view of the
next address to prefetch in its part. Its stride is the pace: how many bytes to prefetch, over all the streams, for each
cache line of the current panel that the GEMM reads.
"""

from typing import Any

from octavo.cpu.runtime.memory import CACHE_LINE
from octavo.cpu.simd import View, native, unrolled
from octavo.cpu.simd.emit import target


@native
def _fetch_excess(upcoming: Any, most: int) -> Any:
    """Prefetch the start of `upcoming` at once, until about `most` bytes remain. Returns that remainder."""
    excess = max(upcoming.stride - most, 0) & -CACHE_LINE
    for offset in range(0, excess, CACHE_LINE):
        upcoming.after(offset).prefetch()
    return upcoming.after(excess).with_stride(upcoming.stride - excess)


@unrolled
def start_streams(upcoming: View | tuple[View, ...], panel_bytes: Any) -> tuple[View, ...]:
    """The streams that prefetch `upcoming` while a GEMM reads `panel_bytes`.

    `upcoming` is a view whose stride is its length in bytes, or a tuple of one such part for each stream.
    """
    count = target().read_streams
    if isinstance(upcoming, tuple):
        parts = upcoming
        total = upcoming[0].stride * count
    else:
        upcoming = _fetch_excess(upcoming, panel_bytes)  # a pace of over a line would skip some lines
        parts = tuple(upcoming.after(upcoming.stride * n // count) for n in range(count))
        total = upcoming.stride
    return tuple(part.with_stride((total * CACHE_LINE + panel_bytes - 1) // panel_bytes) for part in parts)


@unrolled
def prefetch(streams: tuple[View, ...], panel_bytes: int) -> tuple[View, ...]:
    """Emit the prefetches that go with reading `panel_bytes`, taking the streams in turn. Returns them advanced."""
    lines = -(-panel_bytes // CACHE_LINE)
    advance = streams[0].stride * panel_bytes // (lines * CACHE_LINE)
    for _ in range(lines):
        stream, *others = streams
        stream.prefetch()
        streams = (*others, stream.after(advance))
    return streams


@unrolled
def _stream_share(streams: tuple[View, ...], panel_bytes: Any) -> Any:
    """How far each stream advances while the GEMM reads `panel_bytes`."""
    return streams[0].stride * panel_bytes // (CACHE_LINE * len(streams))


@unrolled
def skip(streams: tuple[View, ...], panel_bytes: Any) -> tuple[View, ...]:
    """Advance the streams as if the GEMM had read `panel_bytes`, without prefetching."""
    return tuple(stream.after(_stream_share(streams, panel_bytes)) for stream in streams)


@unrolled
def _prefetch_each(streams: tuple[View, ...], offset: Any) -> None:
    for stream in streams:
        stream.after(offset).prefetch()


@native
def prefetch_all(streams: Any, panel_bytes: int) -> None:
    """Prefetch, in a loop of its own, all that goes with reading `panel_bytes`. The streams do not advance."""
    for offset in range(0, _stream_share(streams, panel_bytes), CACHE_LINE):
        _prefetch_each(streams, offset)
