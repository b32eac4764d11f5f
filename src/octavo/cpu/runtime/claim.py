"""The native side of the thread pool: running a list of launches, and sharing out their items.

A thread claims an item by compare-and-swap, and only then reads the launch, which cannot end while the
item is held. So there is no barrier, and nobody waits for a thread that holds no item.
"""

import time

from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import SCRATCH_BYTES, Extent, Header
from octavo.cpu.simd import Bytes, Int64s, Record, View, native, outlined
from octavo.cpu.simd.system import atomic_add, atomic_load, atomic_swap, call, compare_and_swap, pause
from octavo.formats import I64

SPIN_NANOSECONDS = 100_000  # longer than Python takes between two ops
STALL_NANOSECONDS = 1_000_000
SHUN_OPENMP_NANOSECONDS = 500_000_000
CLOCK = time.CLOCK_MONOTONIC
PAUSED = -1  # a status that is no failure


class Pool(Record):
    # Fixed when the pool starts.
    threads: int
    seats: Bytes  # a Seat for the caller, for each worker, then for each member of an OpenMP team
    scratch: Bytes
    unclaimed: Int64s  # the counters have a cache line each
    unfinished: Int64s
    arrivals: Int64s
    finished_at: Int64s
    acquire_lock: Bytes
    release_lock: Bytes
    clock_gettime: Bytes
    # Written while launches run.
    function: Bytes
    arguments: Bytes
    items: int
    shun_openmp_until: int
    halted: Int64s  # set to skip every launch that has not begun


class Seat(Record):
    asleep: Int64s
    lock: Bytes  # one of Python's locks, which work without the GIL; held, except to wake the thread
    clock: Int64s  # room for a timespec


class Run(Record):
    pool: Bytes
    code: Bytes
    launches: int
    openmp_parallel: Bytes  # GOMP_parallel, if an OpenMP team is to do the work; or null
    openmp_threads: int
    openmp_member: Bytes


@native
def _seat(pool: Pool, thread: int) -> Seat:
    return Seat.at(pool.seats)[thread]


@native
def _now(pool: Pool, thread: int) -> int:
    clock = _seat(pool, thread).clock
    call(pool.clock_gettime, CLOCK, clock)
    return clock[0] * 1_000_000_000 + clock[1]


@native
def _wake(pool: Pool, thread: int) -> None:
    seat = _seat(pool, thread)
    if atomic_load(seat.asleep) and atomic_swap(seat.asleep, 0):
        call(pool.release_lock, seat.lock)


@outlined
def _wait(pool: Pool, thread: int, counter: View, until_zero: bool) -> None:
    """Spin, then sleep, until `counter` is zero or until it is not."""
    seat, deadline = _seat(pool, thread), _now(pool, thread) + SPIN_NANOSECONDS
    while (atomic_load(counter) == 0) != until_zero:
        pause()
        if _now(pool, thread) > deadline:
            atomic_swap(seat.asleep, 1)
            # The counter may have changed before the flag was up. Then stay awake, unless a waker
            # has taken the flag, whose release of the lock has to be used up.
            if (atomic_load(counter) == 0) != until_zero or not atomic_swap(seat.asleep, 0):
                call(pool.acquire_lock, seat.lock, 1)
            deadline = _now(pool, thread) + SPIN_NANOSECONDS


@outlined
def _claim_items(pool: Pool, thread: int) -> None:
    scratch = pool.scratch.after(thread * SCRATCH_BYTES)
    while True:
        unclaimed = atomic_load(pool.unclaimed)
        if unclaimed <= 0:
            return
        if compare_and_swap(pool.unclaimed, unclaimed, unclaimed - 1):
            call(pool.function, pool.arguments, pool.items - unclaimed, scratch)
            if atomic_add(pool.unfinished, -1) == 1:
                _wake(pool, 0)


@Kernel
def serve(pool: Pool, thread: int, scratch: View) -> None:
    """A worker's whole life."""
    while pool.threads:
        _wait(pool, thread, pool.unclaimed, False)
        _claim_items(pool, thread)


@Kernel
def serve_once(pool: Pool, item: int, scratch: View) -> None:
    """What each member of an OpenMP team does. OpenMP passes only the first argument."""
    # Members have seats and scratch of their own, as a worker that is still spinning may claim items too.
    thread = pool.threads + atomic_add(pool.arrivals, 1)
    if thread < 2 * pool.threads:
        _claim_items(pool, thread)
        if atomic_load(pool.unfinished) == 0:
            compare_and_swap(pool.finished_at, 0, _now(pool, thread))


@native
def _share(run: Run, pool: Pool, items: int, threads: int) -> None:
    pool.items = items
    atomic_swap(pool.unfinished, items)
    if not run.openmp_parallel.is_null and _now(pool, 0) > pool.shun_openmp_until:
        pool.arrivals[0] = pool.finished_at[0] = 0
        atomic_swap(pool.unclaimed, items)
        call(run.openmp_parallel, run.openmp_member, pool.memory, run.openmp_threads, 0)
        # OpenMP waits for its whole team, even for a member that has lost its core to another process.
        if 0 < pool.finished_at[0] < _now(pool, 0) - STALL_NANOSECONDS:
            pool.shun_openmp_until = _now(pool, 0) + SHUN_OPENMP_NANOSECONDS
    else:
        atomic_swap(pool.unclaimed, items)
        for worker in range(1, threads):
            _wake(pool, worker)
        _claim_items(pool, 0)
    _wait(pool, 0, pool.unfinished, True)


@Kernel
def stop_here(pool: Pool, item: int, scratch: View) -> int:
    return PAUSED


@Kernel
def run_launches(run: Run, item: int, failure: View) -> int:
    """If a check fails, put its index in `failure` and return its status."""
    pool, header = Pool.at(run.pool), Header.at(run.code)
    for number in range(run.launches):
        if atomic_load(pool.halted):
            return 0
        arguments, items, threads = header[1].memory, header.items, header.threads
        if not header.planned.is_null:
            items, threads = Extent.at(header.planned).items, Extent.at(header.planned).threads
        threads = min(min(threads, items), pool.threads)
        if threads > 1:
            pool.function, pool.arguments = header.function, arguments
            _share(run, pool, items, threads)
        else:
            for index in range(items):
                status = call(header.function, arguments, index, pool.scratch)
                if status:
                    failure.cast(I64)[0] = number
                    return status
        header = Header.at(arguments.after(header.argument_bytes))
    return 0
