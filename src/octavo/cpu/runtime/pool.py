"""The thread pool, and running launches on it."""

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

_BYTES_OFFSET = bytes.__basicsize__ - 1  # of the contents of a bytes object
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)  # releases the GIL
_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


def _function_address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


class Program:
    """Launches, joined for one native call."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches, self._code = launches, b"".join([launch.code for launch in launches])
        self.address = id(self._code) + _BYTES_OFFSET


class Failure(NamedTuple):
    number: int  # of the launch
    error: Exception


class ThreadPool:
    """The calling thread and `threads` - 1 workers, which live in native code and never take the GIL."""

    def __init__(self, threads: int) -> None:
        self.threads, self._blocks = threads, list[np.ndarray]()
        seats = [claim.Seat.pack(self._block(), self._held_lock(), self._block()) for _ in range(2 * threads)]
        self._blocks.append(scratch := reserve(2 * threads * SCRATCH_BYTES))
        self._halted = self._block()
        self._state = self._block(
            claim.Pool.pack(
                threads=threads,
                seats=self._block(b"".join(seats)),
                scratch=address_of(scratch),
                **{counter: self._block() for counter in ("unclaimed", "unfinished", "arrivals", "finished_at")},
                halted=self._halted,
                acquire_lock=_function_address(_acquire_lock),
                release_lock=_function_address(ctypes.pythonapi.PyThread_release_lock),
                clock_gettime=_function_address(ctypes.CDLL(None).clock_gettime),
                **dict.fromkeys(("function", "arguments", "items", "shun_openmp_until"), 0),
            )
        )
        self._failure = self._block()
        self._run_launches, serve = _Entry(claim.run_launches.address()), _Entry(claim.serve.address())
        self._serve_once = claim.serve_once.address()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # workers may outlive the interpreter's clean-up
        for worker in range(1, threads):
            threading.Thread(target=serve, args=(self._state, worker, None), name="octavo", daemon=True).start()

    def _block(self, contents: bytes = bytes(16)) -> int:
        """The address of a copy of `contents` that shares its cache lines with nothing."""
        margin = bytes(2 * CACHE_LINE)
        self._blocks.append(np.frombuffer(margin + contents + margin, np.int64).copy())
        return address_of(self._blocks[-1]) + len(margin)

    @staticmethod
    def _held_lock() -> int:
        lock = _allocate_lock()
        _acquire_lock(lock, 1)
        return lock

    def attempt(self, program: Program) -> Failure | None:
        parallel, team_size = openmp.team(self.threads)
        address, launches, first = program.address, program.launches, 0
        while True:
            run = claim.Run.pack(self._state, address, len(launches) - first, parallel, team_size, self._serve_once)
            with RUNNING:
                stop_if_retired()
                if not (status := self._run_launches(run, 0, self._failure)):
                    return None
                number = first + ctypes.c_int64.from_address(self._failure).value
                explain = launches[number].explain
                assert explain, "only checks return a status"
                error = None if status == claim.PAUSED else explain(status)
            if error := error or explain(status):  # a pause may be long, so other threads get the pool meanwhile
                return Failure(number, error)
            address += sum(len(launch.code) for launch in launches[first : number + 1])
            first = number + 1

    def halt(self) -> None:
        halted = ctypes.c_int64.from_address(self._halted)
        halted.value = 1
        with RUNNING:
            halted.value = 0


def python_launch(function: Callable[[], None]) -> Launch:
    """The list pauses here for `function()`, which runs no op. If that raises, it counts as a failed check."""

    def call(_: int) -> Exception | None:
        try:
            function()
        except Exception as error:
            return error
        return None

    return check_launch(claim.stop_here.address(), b"", None, call)


_pools: list[ThreadPool] = []  # one, once it is needed
os.register_at_fork(after_in_child=_pools.clear)  # threads do not survive a fork


def _pool() -> ThreadPool:
    if not _pools:
        with LOCK:
            _pools[:] = _pools or [ThreadPool(thread_count())]
    return _pools[0]


def attempt(program: Program) -> Failure | None:
    return _pool().attempt(program)


def run_program(program: Program) -> None:
    if failure := _pool().attempt(program):
        raise failure.error


def run(launches: Sequence[Launch]) -> None:
    """Run `launches` now, in order, each on as many threads as it asks for."""
    run_program(Program(launches))


def run_each(ops: Sequence[Sequence[Launch]]) -> None:
    """Like `run`, but a failure stops only its own op. The first is raised at the end."""
    launches, ends = list(chain.from_iterable(ops)), list(accumulate(map(len, ops)))
    start, errors = 0, []
    while failure := attempt(Program(launches[start:])):
        errors.append(failure.error)
        start = ends[bisect_right(ends, start + failure.number)]
    if errors:
        raise errors[0]


def retire_threads(threads: Collection[object]) -> None:
    """For the interpreter's exit: drop the launches that have not begun, and run no more for these threads."""
    RETIRED.update(threads)
    for running in _pools:
        running.halt()
    with LOCK:  # waits for the compiler
        pass
