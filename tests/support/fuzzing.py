"""Programs of valid calls, a few of whose arguments are spoilt, run where a crash shows its seed."""

import functools
import multiprocessing
import os
import random
import resource
import sys
import traceback
from multiprocessing.connection import wait

import numpy as np
import torch

import octavo
from octavo.cpu.runtime import memory, pool
from support.numbers import DTYPES, guarded

CLEAR_ERRORS = ValueError, TypeError, octavo.OctavoError, MemoryError, OSError
_MEMORY_CAP = 3 << 30
_DEADLOCK_SECONDS = 300
_EXTREMES = [-(1 << 63), -(1 << 31), -2, -1, 0, 1, 3, 64, 1025, (1 << 31) - 1, 1 << 32, 1 << 40, (1 << 63) - 1]
_JUNK = [None, "", "x", b"x", [], [[]], [None], {}, (1, 2), 1.5, True, np.nan, np.inf, 1 << 64, object(), np.float32(2)]


class Spoiler:
    """Call it on each argument. Most come back as they are, in guarded memory."""

    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self._odds = self.random.choice([0, 0.02, 0.05, 0.15])

    def size(self, most=9):
        return self.random.randint(1, most)

    def pick(self, *choices):
        return self.random.choice(choices)

    def floats(self, *shape, dtype="f32"):
        return self._numbers.standard_normal(shape).astype(DTYPES[dtype])

    def call(self, function, *arguments, **options):
        return function(*map(self, arguments), **{name: self(value) for name, value in options.items()})

    def __call__(self, value):
        if isinstance(value, np.ndarray):
            value = guarded(value, self.pick("start", "end"))
        if self.random.random() >= self._odds:
            return value
        if self.random.random() < 0.2:
            return self.pick(*_JUNK)
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, list) and value:
            return self.pick(value[1:], value * 2, [self._spoil(value[0]), *value[1:]])
        return self._spoil(value)

    def _spoil(self, value):
        if isinstance(value, np.ndarray):
            return self._array(value)
        near = [value - 1, value + 1, 2 * value] if type(value) is int else []
        return self.pick(*_EXTREMES, *near * 4)

    def _array(self, array):
        axis = self.random.randrange(max(array.ndim, 1))
        along, dtype = (slice(None),) * axis, self.pick(*DTYPES.values(), "f8", ">f4", "i4", "i8", "u1", "?", "c8")
        changes = [
            lambda: guarded(array[*along, : self.pick(0, 1, -1)]),
            lambda: guarded(array.repeat(self.pick(2, 3), axis)),
            lambda: guarded(array.repeat(2, axis))[*along, ::2],
            lambda: array[*along, ::-1],
            lambda: guarded(array.T).T,
            lambda: array.swapaxes(axis, -1),
            lambda: np.broadcast_to(array[*along, :1], array.shape),
            lambda: np.broadcast_to(array[*along, :1], (*array.shape[:axis], 1 << 40, *array.shape[axis + 1 :])),
            lambda: np.expand_dims(array, axis),
            lambda: array.sum(axis).astype(array.dtype),
            lambda: guarded(array.astype(dtype)),
            lambda: guarded(np.pad(array.ravel().view("u1"), (1, 0)))[1:].view(array.dtype).reshape(array.shape),
            lambda: torch.from_numpy(array.astype("f4")).requires_grad_(self.pick(True, False)),
            lambda: torch.empty(array.shape, device="meta"),
            *[lambda: self._with_wild_element(array)] * 5,
        ]
        with np.errstate(all="ignore"):
            return self.pick(*changes)() if array.ndim and array.size else array

    def _with_wild_element(self, array):
        wild = self.pick(*_EXTREMES) if array.dtype.kind in "iub" else self.pick(np.nan, np.inf, -np.inf, 3e38)
        array.flat[self.random.randrange(array.size)] = np.array(wild).astype(array.dtype)
        return array


def _guard_own_memory():
    """Pages, panels, workspaces and scratch then end at a guard too."""
    reserve = memory.reserve

    def guarded_reserve(size, huge_pages=True):
        if size > 1 << 27:
            return reserve(size, huge_pages)
        return guarded(np.broadcast_to(np.uint8(0), memory.round_up(size, memory.CACHE_LINE)), fill=False)[:size]

    for module in list(sys.modules.values()):
        if module.__name__.startswith("octavo.") and vars(module).get("reserve") is reserve:
            module.reserve = guarded_reserve
    memory._workspaces.clear()
    pool._pools.clear()


def _run_seeds(program, seeds, errors, current, pipe):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    _guard_own_memory()
    with open("/proc/self/statm") as sizes:
        cap = int(sizes.read().split()[0]) * os.sysconf("SC_PAGE_SIZE") + _MEMORY_CAP
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    finished, faults = 0, {}
    for current.value in seeds:
        try:
            program(Spoiler(current.value))
            finished += 1
        except errors:
            pass
        except BaseException as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            faults[place.filename, place.lineno] = f"seed {current.value}: {traceback.format_exc(-3)}"
    pipe.send((finished, list(faults.values())))


def fuzzed(cases, errors=CLEAR_ERRORS):
    """Turns `program(spoiler, **fixtures)` into a test. Hypothesis's thorough profile runs 50 times as many cases."""

    def decorate(program):
        def test(request):
            names = program.__code__.co_varnames[1 : program.__code__.co_argcount]
            bound = functools.partial(program, **{name: request.getfixturevalue(name) for name in names})
            count = cases * (50 if request.config.getoption("hypothesis_profile") == "thorough" else 1)
            context = multiprocessing.get_context("fork")
            current, (pipe, end) = context.Value("q", -1, lock=False), context.Pipe()
            child = context.Process(target=_run_seeds, args=(bound, range(count), errors, current, end))
            child.start()
            try:
                seed = None
                while not wait([pipe, child.sentinel], _DEADLOCK_SECONDS):
                    assert seed != (seed := current.value), f"seed {seed} hangs"
                assert pipe.poll(), f"seed {current.value} has crashed the interpreter"
                finished, faults = pipe.recv()
            finally:
                child.kill()
            assert not faults, "\n".join(faults)
            assert count // 10 < finished < count, "the programs must be valid, and spoiling them must matter"

        return test

    return decorate
