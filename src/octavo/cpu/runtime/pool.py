"""The Python side of the thread pool: starting it, and running launches on it. `claim` is the native side."""

import ctypes
import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from octavo.cpu.runtime import claim, openmp
from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import SCRATCH_BYTES, Launch, check_launch
from octavo.cpu.runtime.lock import LOCK, RETIRED, RUNNING, stop_if_retired
from octavo.cpu.runtime.memory import CACHE_LINE, address_of, reserve

_BYTES_OFFSET = bytes.__basicsize__ - 1  # from the address of a bytes object to that of its contents
# The C type of every kernel. ctypes releases the GIL for the length of a call.
_KernelFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


def _function_address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


class Program:
    """Launches whose native forms have been joined end to end, so that one native call runs them all."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches = launches
        self._code = b"".join([launch.code for launch in launches])
        self.address = id(self._code) + _BYTES_OFFSET


class Failure(NamedTuple):
    """A check that has failed."""

    number: int  # its index among the program's launches
    error: Exception


class ThreadPool:
    """The calling thread and `threads` - 1 workers, which live in native code and never take the GIL."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._blocks: list[np.ndarray] = []
        thread_numbers = 2 * threads  # the second half is for a borrowed OpenMP team
        self.scratch = reserve(thread_numbers * SCRATCH_BYTES).reshape(thread_numbers, SCRATCH_BYTES)
        self._halted = self._new_block()
        self._failure = self._new_block()
        state = claim.Pool.pack(
            threads=threads,
            waiters=self._new_block(b"".join(self._new_waiter() for _ in range(thread_numbers))),
            scratch=address_of(self.scratch),
            unclaimed=self._new_block(),
            unfinished=self._new_block(),
            arrivals=self._new_block(),
            finished_at=self._new_block(),
            halted=self._halted,
            acquire_lock=_function_address(_acquire_lock),
            release_lock=_function_address(ctypes.pythonapi.PyThread_release_lock),
            clock_gettime=_function_address(ctypes.CDLL(None).clock_gettime),
            function=0,
            arguments=0,
            items=0,
            shun_openmp_until=0,
        )
        self._state = self._new_block(state)
        self._run_launches = _KernelFunction(claim.run_launches.address())
        serve = _KernelFunction(claim.serve.address())
        self._serve_once = claim.serve_once.address()
        # The pool's memory is never freed, as the workers may outlive the interpreter's clean-up.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        for worker in range(1, threads):
            threading.Thread(target=serve, args=(self._state, worker, None), name="octavo", daemon=True).start()

    def _new_block(self, contents: bytes = bytes(16)) -> int:
        """Copy `contents` to memory that shares its cache lines with nothing, and return the address.

        The default is two words of zeros: enough for a counter or a timespec.
        """
        margin = bytes(2 * CACHE_LINE)
        block = np.frombuffer(margin + contents + margin, np.int64).copy()
        self._blocks.append(block)
        return address_of(block) + len(margin)

    def _new_waiter(self) -> bytes:
        lock = _allocate_lock()
        _acquire_lock(lock, 1)  # so that the thread sleeps when it acquires the lock again
        return claim.Waiter.pack(asleep=self._new_block(), lock=lock, clock=self._new_block())

    def attempt(self, program: Program) -> Failure | None:
        """Run the program up to its first failed check, if any, and return that failure.

        A check whose status stands for no error, such as a `python_launch`, interrupts the native call. The next
        turn of the loop resumes after it.
        """
        parallel, team_size = openmp.team(self.threads)
        launches = program.launches
        address = program.address
        first = 0
        while True:
            job = claim.LaunchList.pack(
                pool=self._state,
                code=address,
                launches=len(launches) - first,
                openmp_parallel=parallel,
                openmp_threads=team_size,
                openmp_member=self._serve_once,
            )
            with RUNNING:
                stop_if_retired()
                status = self._run_launches(job, 0, self._failure)
                if not status:
                    return None
                number = first + ctypes.c_int64.from_address(self._failure).value
                explain = launches[number].explain
                assert explain, "only checks return a status"
                if status != claim.PAUSED:
                    error = explain(status)  # under the lock, as it may read the shared workspace
            if status == claim.PAUSED:
                error = explain(status)  # outside the lock, as a pause may be long and other threads need the pool
            if error:
                return Failure(number, error)
            address += sum(len(launch.code) for launch in launches[first : number + 1])
            first = number + 1

    def halt(self) -> None:
        """Make the program that is running skip its remaining launches, and wait until it has returned."""
        halted = ctypes.c_int64.from_address(self._halted)
        halted.value = 1
        with RUNNING:
            halted.value = 0


def python_launch(function: Callable[[], None]) -> Launch:
    """Make a launch that calls `function()` in Python, which must not run an op.

    An exception from `function` counts as a failed check.
    """

    def call(_: int) -> Exception | None:
        try:
            function()
        except Exception as error:
            return error
        return None

    return check_launch(claim.pause_for_python.address(), b"", None, call)


_pools: list[ThreadPool] = []  # empty until the first launch, and then the one pool
os.register_at_fork(after_in_child=_pools.clear)  # threads do not survive a fork


def _pool() -> ThreadPool:
    if not _pools:
        with LOCK:
            if not _pools:
                _pools.append(ThreadPool(thread_count()))
    return _pools[0]


def attempt(program: Program) -> Failure | None:
    """Run `program` now. If a check fails, return the failure and do not raise it."""
    return _pool().attempt(program)


def run_program(program: Program) -> None:
    """Run `program` now, and raise the error of a check that fails."""
    if failure := _pool().attempt(program):
        raise failure.error


def run(launches: Sequence[Launch]) -> None:
    """Run `launches` now, in order, each on as many threads as it asks for."""
    run_program(Program(launches))


def run_each(ops: Sequence[Sequence[Launch]]) -> None:
    """Run several ops' launches in order. A failed check stops only its own op; the first error is raised last."""
    launches = list(chain.from_iterable(ops))
    op_ends = list(accumulate(map(len, ops)))
    errors = []
    start = 0
    while failure := attempt(Program(launches[start:])):
        errors.append(failure.error)
        failed_op = bisect_right(op_ends, start + failure.number)
        start = op_ends[failed_op]
    if errors:
        raise errors[0]


def retire_threads(threads: Collection[object]) -> None:
    """Drop the launches that have not begun, and run no more for these threads, as the interpreter exits."""
    RETIRED.update(threads)
    for running in _pools:
        running.halt()
    with LOCK:  # wait for any compilation to end
        pass
