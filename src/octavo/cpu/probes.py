"""Kernels that do nothing but read memory or multiply, to find the machine's limits."""

import math
from typing import Any

import numpy as np

from octavo.cpu.gemm.microkernel import dot_for, sums_in_registers
from octavo.cpu.gemm.quantised_kv import dot_of
from octavo.cpu.gemm.quantised_weights import byte_dot_for
from octavo.cpu.gemm.stripes import QUAD
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.cores import thread_count
from octavo.cpu.runtime.launch import Launch, launch
from octavo.cpu.runtime.memory import CACHE_LINE, address_of
from octavo.cpu.simd import GRANULE, Floats, Record, Tile, View, host, unrolled, zeros
from octavo.cpu.simd.bytewise import ByteDot, seen_as
from octavo.cpu.simd.emit import FLOAT, INT8, INT32, target
from octavo.cpu.simd.target import Target
from octavo.formats import F32, FLOATS, Format, Quantised

_READ_STEP = 4 * GRANULE
_DOT_STEPS = 20_000
_ITEMS_PER_THREAD = 16


class Reading(Record):
    data: Floats
    item_floats: int
    distance: int  # of the prefetches, in floats


class Multiplying(Record):
    numbers: Floats
    steps: int


@unrolled
def _prefetch_step(data: View) -> None:
    for offset in range(0, _READ_STEP, CACHE_LINE // F32.bytes):
        data.after(offset).prefetch()


@Kernel
def read_memory(job: Reading, item: int, scratch: View) -> None:
    sums = zeros(1, _READ_STEP)
    for offset in range(item * job.item_floats, (item + 1) * job.item_floats, _READ_STEP):
        _prefetch_step(job.data.after(offset + job.distance))
        sums += job.data.after(offset).load(_READ_STEP)
    scratch.cast(F32).store(sums)


@unrolled
def _operands(stored: Format, numbers: View) -> tuple[Tile, Tile]:
    if stored not in FLOATS:
        return numbers.load(GRANULE).vectors()[0], numbers[0]
    dot = dot_for(stored)
    right = dot.right_loader(numbers.cast(stored), 0)(0)
    return dot.load_left(numbers.cast(dot.left)), right


def _integer_dot(stored: Any, active: Target) -> tuple[ByteDot, int, int]:
    """The dot, the instructions in one of its runs, and the products that each adds to a lane."""
    if isinstance(stored, Quantised):
        return byte_dot_for(stored, active), stored.group // QUAD, QUAD
    return dot_of(stored, active), 8, 16 // stored.code_bits


def _byte_step(stored: Format, codes: Any, left: Tile) -> Any:
    """One group's dots, on codes that depend on the last group's."""
    (dot, quads, _), words = _integer_dot(stored, target()), left.reinterpret(INT32)
    sums, lefts = codes, [seen_as(INT8, (words + quad).parts[0]) for quad in range(quads)]
    for first in range(0, len(lefts), dot.quads):
        sums = dot.add(sums, [seen_as(INT8, codes)] * dot.quads, lefts[first : first + dot.quads], None)
    return dot.finish(sums, None)


@unrolled
def _dot_step(stored: Format, left: Tile, right: Tile, sums: Tile) -> Tile:
    if stored not in FLOATS:
        return sums.reinterpret(INT32).map(lambda part: _byte_step(stored, part, left)).reinterpret(FLOAT)
    return sums.map(lambda part: dot_for(stored).multiply_add(left, right, Tile([part])).parts[0])


@Kernel
def multiply_registers(job: Multiplying, item: int, scratch: View, stored: Format) -> None:
    sums, (left, right) = job.numbers.load(sums_in_registers()), _operands(stored, job.numbers)
    for _ in range(job.steps):
        sums = _dot_step(stored, left, right, sums)
    scratch.cast(F32).store(sums)


def read_launch(floats: np.ndarray, distance_bytes: int) -> tuple[Launch, int]:
    """A sequential read of `floats` on every thread, and the bytes that it reads."""
    items = thread_count() * _ITEMS_PER_THREAD
    item_floats = len(floats) // items // _READ_STEP * _READ_STEP
    job = Reading.pack(address_of(floats), item_floats, distance_bytes // F32.bytes)
    return launch(read_memory.address(), job, floats, items, items), items * item_floats * F32.bytes


def dot_launch(stored: Format) -> tuple[Launch, int]:
    """The dot that panels of this format get, on registers alone, and the operations that it does."""
    active, items = host.active_target(), thread_count() * _ITEMS_PER_THREAD
    numbers = np.random.default_rng(0).uniform(1, 2, 1024).astype(stored.dtype if stored in FLOATS else np.float32)
    job = Multiplying.pack(address_of(numbers), _DOT_STEPS)
    depth = active.dot(stored).depth if stored in FLOATS else math.prod(_integer_dot(stored, active)[1:])
    operations = 2 * items * _DOT_STEPS * active.tile_floats * depth
    return launch(multiply_registers.address(stored), job, numbers, items, items), operations
