"""Weighing a call's work items, and dealing them out to 64 threads as those come free."""

import heapq
from types import SimpleNamespace

import numpy as np

from octavo.compat.addresses import view_of
from octavo.cpu.runtime import pool
from octavo.cpu.runtime.launch import Header
from octavo.execution import dispatch
from octavo.formats import I64

THREADS = 64


def fields(record, words):
    return SimpleNamespace(**{name: words[record.words(name)[0] :] for name in record._fields})


def words_at(address, count):
    return view_of(int(address), "", I64.dtype, (int(count),))


def launches_of(call):
    """It has run, so their plans have been made."""
    dispatch.enter(recording := dispatch.Recording())
    call()
    dispatch.leave()
    [op] = recording.ops
    pool.run(op.launches)
    for launch in op.launches:
        header = fields(Header, words := np.frombuffer(launch.code, np.int64))
        items, threads = words_at(header.planned[0], 2) if header.planned[0] else (header.items[0], header.threads[0])
        yield header.function[0], int(items), min(threads, THREADS), words[Header.size // 8 :]


def finish_time(works, threads):
    clocks = [0] * threads
    for work in works:
        heapq.heapreplace(clocks, clocks[0] + work)
    return max(clocks)
