"""Kernels that only read memory, or only multiply, to measure the machine's bandwidth and its peak arithmetic."""

from typing import Any, NamedTuple

import numpy as np

from octavo.cpu.gemm.microkernel import dot_for, sums_in_registers
from octavo.cpu.gemm.quantised_kv import dot_of
from octavo.cpu.gemm.stripes import QUAD
from octavo.cpu.gemm.weight_decoding import byte_dot_for
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import Launch, launch
from octavo.cpu.runtime.memory import CACHE_LINE, address_of
from octavo.cpu.simd import GRANULE, Floats, Record, Tile, View, host, unrolled, zeros
from octavo.cpu.simd.bytewise import ByteDot, seen_as
from octavo.cpu.simd.emit import FLOAT, INT8, INT32, target
from octavo.cpu.simd.target import Target
from octavo.formats import F32, FLOATS, Format, Quantised

_READ_STEP = 4 * GRANULE  # floats
_DOT_STEPS = 20_000
_ITEMS_PER_THREAD = 16


class Reading(Record):
    data: Floats
    item_floats: int
    distance: int  # how far ahead to prefetch, in floats


class Multiplying(Record):
    numbers: Floats
    steps: int


@unrolled
def _prefetch_step(data: View) -> None:
    for offset in range(0, _READ_STEP, CACHE_LINE // F32.bytes):
        data.after(offset).prefetch()


@Kernel
def read_memory(job: Reading, item: int, scratch: View) -> None:
    """Add up an array of floats. One work item is `item_floats` consecutive ones.

    The sums are stored only so that the compiler keeps the loads.
    """
    sums = zeros(1, _READ_STEP)
    for offset in range(item * job.item_floats, (item + 1) * job.item_floats, _READ_STEP):
        _prefetch_step(job.data.after(offset + job.distance))
        sums += job.data.after(offset).load(_READ_STEP)
    scratch.cast(F32).store(sums)


@unrolled
def _operands(stored: Format, numbers: View) -> tuple[Tile, Tile]:
    """A left and a right operand for this format's dot, which stay in registers. Integer dots use only the left."""
    if stored not in FLOATS:
        return numbers.load(GRANULE).vectors()[0], numbers[0]
    dot = dot_for(stored)
    rhs = dot.rhs_loader(numbers.cast(stored), 0)(0)
    return dot.load_lhs(numbers.cast(dot.lhs)), rhs


class _IntegerRun(NamedTuple):
    """The integer dots that a GEMM does between two widenings of its sums."""

    dot: ByteDot
    words: int  # how many 32-bit words of each operand go into a lane
    products_per_word: int


def _integer_run(stored: Any, active: Target) -> _IntegerRun:
    if isinstance(stored, Quantised):
        return _IntegerRun(byte_dot_for(stored, active), words=stored.group // QUAD, products_per_word=QUAD)
    return _IntegerRun(dot_of(stored, active), words=8, products_per_word=16 // stored.code_bits)


def _byte_step(stored: Format, codes: Any, lhs: Tile) -> Any:
    """One run of integer dots. The last run's sums serve as its codes, so that the compiler can hoist nothing."""
    run = _integer_run(stored, target())
    dot = run.dot
    lhs_words = [seen_as(INT8, (lhs.reinterpret(INT32) + number).parts[0]) for number in range(run.words)]
    sums = codes
    for first in range(0, run.words, dot.quads):
        sums = dot.add(sums, [seen_as(INT8, codes)] * dot.quads, lhs_words[first : first + dot.quads], None)
    return dot.finish(sums, None)


@unrolled
def _dot_step(stored: Format, lhs: Tile, rhs: Tile, sums: Tile) -> Tile:
    if stored not in FLOATS:
        return sums.reinterpret(INT32).map(lambda part: _byte_step(stored, part, lhs)).reinterpret(FLOAT)
    return sums.map(lambda part: dot_for(stored).multiply_add(lhs, rhs, Tile([part])).parts[0])


@Kernel
def multiply_registers(job: Multiplying, item: int, scratch: View, stored: Format) -> None:
    """Repeat this format's dot on a full tile of accumulators, without touching memory. Every item does the same."""
    sums = job.numbers.load(sums_in_registers())
    lhs, rhs = _operands(stored, job.numbers)
    for _ in range(job.steps):
        sums = _dot_step(stored, lhs, rhs, sums)
    scratch.cast(F32).store(sums)


def read_launch(floats: np.ndarray, distance_bytes: int) -> tuple[Launch, int]:
    """A launch that reads `floats` sequentially on every thread, and the number of bytes that it reads."""
    items = thread_count() * _ITEMS_PER_THREAD
    item_floats = len(floats) // items // _READ_STEP * _READ_STEP
    job = Reading.pack(data=address_of(floats), item_floats=item_floats, distance=distance_bytes // F32.bytes)
    reading = launch(read_memory.address(), job, floats, items, items, scratch=_READ_STEP * F32.bytes)
    return reading, items * item_floats * F32.bytes


def dot_launch(stored: Format) -> tuple[Launch, int]:
    """A launch that runs this format's dot at its peak on every thread, and its count of multiplies plus adds."""
    active = host.active_target()
    items = thread_count() * _ITEMS_PER_THREAD
    numbers = np.random.default_rng(0).uniform(1, 2, 1024).astype(stored.dtype if stored in FLOATS else np.float32)
    job = Multiplying.pack(numbers=address_of(numbers), steps=_DOT_STEPS)
    if stored in FLOATS:
        depth = active.dot(stored).depth
    else:
        run = _integer_run(stored, active)
        depth = run.words * run.products_per_word
    operations = 2 * items * _DOT_STEPS * active.tile_floats * depth
    scratch = active.tile_floats * F32.bytes
    return launch(multiply_registers.address(stored), job, numbers, items, items, scratch=scratch), operations
