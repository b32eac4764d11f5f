"""The native side of the thread pool: running a list of launches, and sharing out their work items.

A thread claims an item by compare-and-swap, and only then reads the launch, which cannot end while the
item is held. So there is no barrier, and nobody waits for a thread that holds no item.

In a pool of `n` threads, number 0 is the caller, 1 to `n` - 1 are the workers, and `n` to 2`n` - 1 are the members of
a borrowed OpenMP team. The number selects the thread's `Waiter` and its scratch.
"""

import time

from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import SCRATCH_BYTES, Extent, Header
from octavo.cpu.simd import Bytes, Int64s, Record, View, native, outlined
from octavo.cpu.simd.system import atomic_add, atomic_load, atomic_swap, call, compare_and_swap, pause
from octavo.formats import I64

SPIN_NANOSECONDS = 100_000  # how long a thread spins before it sleeps: longer than Python takes between two ops
STALL_NANOSECONDS = 1_000_000  # an OpenMP team that returns this long after its last item has stalled
SHUN_OPENMP_NANOSECONDS = 500_000_000  # after a stall, the pool's own workers do the work for this long
CLOCK = time.CLOCK_MONOTONIC
CALLER = 0  # the number of the thread that runs the list of launches
PAUSED = -1  # the status with which a launch hands control to Python, without having failed


class Pool(Record):
    """The state that all threads share. Each `Int64s` points to one word, on a cache line of its own."""

    # These fields are fixed when the pool starts.
    threads: int
    waiters: Bytes  # a Waiter for each thread number
    scratch: Bytes  # SCRATCH_BYTES for each thread number
    unclaimed: Int64s  # how many of the current launch's items no thread has claimed
    unfinished: Int64s  # how many of its items have not finished
    arrivals: Int64s  # how many members of the OpenMP team have joined it
    finished_at: Int64s  # when a member first saw that all its items had finished; or 0
    halted: Int64s  # Python sets this to skip every launch that has not begun
    acquire_lock: Bytes  # the addresses of three C functions
    release_lock: Bytes
    clock_gettime: Bytes
    # The caller writes these while launches run.
    function: Bytes
    arguments: Bytes
    items: int
    shun_openmp_until: int


class Waiter(Record):
    """What one thread needs in order to sleep and to be woken."""

    asleep: Int64s
    lock: Bytes  # one of Python's locks, which work without the GIL; it is held, except to wake the thread
    clock: Int64s  # room for a timespec


class LaunchList(Record):
    """The arguments of `run_launches`."""

    pool: Bytes
    code: Bytes  # the launches' native forms, end to end
    launches: int
    openmp_parallel: Bytes  # GOMP_parallel, if an OpenMP team is to do the work; or null
    openmp_threads: int
    openmp_member: Bytes  # the address of `serve_once`


@native
def _waiter(pool: Pool, thread: int) -> Waiter:
    return Waiter.at(pool.waiters)[thread]


@native
def _now(pool: Pool, thread: int) -> int:
    """The time in nanoseconds."""
    clock = _waiter(pool, thread).clock
    call(pool.clock_gettime, CLOCK, clock)
    return clock[0] * 1_000_000_000 + clock[1]


@native
def _wake(pool: Pool, thread: int) -> None:
    """Wake the thread if it is asleep. Whoever clears its flag releases its lock, so that happens only once."""
    waiter = _waiter(pool, thread)
    if atomic_load(waiter.asleep) and atomic_swap(waiter.asleep, 0):
        call(pool.release_lock, waiter.lock)


@outlined
def _wait(pool: Pool, thread: int, counter: View, until_zero: bool) -> None:
    """Spin, and then sleep, until `counter` is zero or, without `until_zero`, until it is not zero."""
    waiter = _waiter(pool, thread)
    deadline = _now(pool, thread) + SPIN_NANOSECONDS
    while (atomic_load(counter) == 0) != until_zero:
        pause()
        if _now(pool, thread) > deadline:
            atomic_swap(waiter.asleep, 1)
            # The counter may have changed before the flag was set. Then stay awake, unless a waker has
            # already cleared the flag: its release of the lock has to be used up.
            if (atomic_load(counter) == 0) != until_zero or not atomic_swap(waiter.asleep, 0):
                call(pool.acquire_lock, waiter.lock, 1)
            deadline = _now(pool, thread) + SPIN_NANOSECONDS


@outlined
def _claim_items(pool: Pool, thread: int) -> None:
    """Claim and run the current launch's items until none is left. Whoever finishes the last one wakes the caller."""
    scratch = pool.scratch.after(thread * SCRATCH_BYTES)
    while True:
        unclaimed = atomic_load(pool.unclaimed)
        if unclaimed <= 0:
            return
        if compare_and_swap(pool.unclaimed, unclaimed, unclaimed - 1):
            call(pool.function, pool.arguments, pool.items - unclaimed, scratch)
            if atomic_add(pool.unfinished, -1) == 1:
                _wake(pool, CALLER)


@Kernel
def serve(pool: Pool, thread: int, scratch: View) -> None:
    """Wait for work items and run them, for ever. Each worker calls this with its number in place of an item."""
    while pool.threads:
        _wait(pool, thread, pool.unclaimed, False)
        _claim_items(pool, thread)


@Kernel
def serve_once(pool: Pool, item: int, scratch: View) -> None:
    """Help with the current launch, as a member of an OpenMP team. OpenMP passes only the first argument."""
    # Members have numbers, and so scratch, of their own, as a worker that is still spinning may claim items too.
    thread = pool.threads + atomic_add(pool.arrivals, 1)
    if thread < 2 * pool.threads:
        _claim_items(pool, thread)
        if atomic_load(pool.unfinished) == 0:
            compare_and_swap(pool.finished_at, 0, _now(pool, thread))


@native
def _run_in_parallel(job: LaunchList, pool: Pool, items: int, threads: int) -> None:
    """Offer the current launch's items to the OpenMP team or to the workers, and wait until all have finished."""
    pool.items = items
    atomic_swap(pool.unfinished, items)
    if not job.openmp_parallel.is_null and _now(pool, CALLER) > pool.shun_openmp_until:
        pool.arrivals[0] = 0
        pool.finished_at[0] = 0
        atomic_swap(pool.unclaimed, items)
        call(job.openmp_parallel, job.openmp_member, pool.memory, job.openmp_threads, 0)
        # OpenMP waits for its whole team, even for a member that has lost its core to another process.
        if 0 < pool.finished_at[0] < _now(pool, CALLER) - STALL_NANOSECONDS:
            pool.shun_openmp_until = _now(pool, CALLER) + SHUN_OPENMP_NANOSECONDS
    else:
        atomic_swap(pool.unclaimed, items)
        for worker in range(1, threads):
            _wake(pool, worker)
        _claim_items(pool, CALLER)
    _wait(pool, CALLER, pool.unfinished, True)


@Kernel
def pause_for_python(pool: Pool, item: int, scratch: View) -> int:
    """Stop the list of launches as a failed check would, so that Python can act and then resume it."""
    return PAUSED


@Kernel
def run_launches(job: LaunchList, item: int, failure: View) -> int:
    """Run the launches in order, on the calling thread and any that help it. Python calls this directly.

    If a check fails, write its index in the list to `failure`, skip the later launches and return the check's status.
    """
    pool = Pool.at(job.pool)
    header = Header.at(job.code)
    for number in range(job.launches):
        if atomic_load(pool.halted):
            return 0
        arguments = header.memory.after(Header.size)
        items = header.items
        threads = header.threads
        if not header.planned.is_null:
            extent = Extent.at(header.planned)
            items = extent.items
            threads = extent.threads
        threads = min(min(threads, items), pool.threads)
        if threads > 1:
            pool.function = header.function
            pool.arguments = arguments
            _run_in_parallel(job, pool, items, threads)
        else:
            for index in range(items):
                status = call(header.function, arguments, index, pool.scratch)
                if status:
                    failure.cast(I64)[0] = number
                    return status
        header = Header.at(arguments.after(header.argument_bytes))
    return 0
