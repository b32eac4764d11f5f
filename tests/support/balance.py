"""Simulates how evenly a call's work items would be shared out among 64 threads."""

import heapq
from types import SimpleNamespace

import numpy as np

from octavo.compat.addresses import view_of
from octavo.cpu.runtime import pool
from octavo.cpu.runtime.launch import Extent, Header
from octavo.execution import dispatch
from octavo.formats import I64

THREADS = 64


def fields(record, words):
    """Read a record that is given as int64 words. Each attribute is the words from that field's start onwards.

    So `[0]` gives a number or an address, and a nested record can be passed to this function again.
    """
    offsets = record.words(*record._fields)
    return SimpleNamespace(**{name: words[offset:] for name, offset in zip(record._fields, offsets, strict=True)})


def words_at(address, count):
    """The `count` int64 words at an address."""
    return view_of(int(address), "", I64.dtype, (int(count),))


def launches_of(call):
    """Run the one op that `call()` makes, so that its plans exist, and describe each of its launches.

    Yields the kernel's address, the number of work items, the number of threads, and the arguments as int64 words.
    """
    recording = dispatch.Recording()
    dispatch.enter(recording)
    try:
        call()
    finally:
        dispatch.leave()
    [op] = recording.ops
    pool.run(op.launches)
    for launch in op.launches:
        words = np.frombuffer(launch.code, np.int64)
        header = fields(Header, words)
        extent = header
        if header.planned[0]:
            extent = fields(Extent, words_at(header.planned[0], Extent.size // I64.bytes))
        arguments = words[Header.size // I64.bytes :]
        yield header.function[0], int(extent.items[0]), min(extent.threads[0], THREADS), arguments


def finish_time(works, threads):
    """When the last item ends, if each in turn goes to the first thread that is free. `works` are their durations."""
    clocks = [0] * threads
    for work in works:
        heapq.heapreplace(clocks, clocks[0] + work)
    return max(clocks)
