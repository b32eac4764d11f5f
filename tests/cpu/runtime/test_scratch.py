"""No launch writes more of a thread's scratch than it states.

Launches run one at a time here, each on scratch that is filled with a canary. That catches writes, but not reads.
"""

import gc
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from support.batches import Batch
from support.numbers import normal
from support.pools import LAYOUTS, scatter

import octavo
from octavo.cpu.runtime import pool
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import SCRATCH_BYTES, Extent, Header, check_launch, launch, planned_launch
from octavo.cpu.simd import Record
from octavo.formats import QUANTISED

FLOAT_TYPES = ("f32", "f16", "bf16")
CANARY = 0xA5  # unlike 0 and 0xFF, it is no byte of a number that kernels often write


class Overrun(NamedTuple):
    kernel: str
    stated: int
    written: int  # the end of the last byte that changed


def kernel_name(launch):
    [function_word] = Header.words("function")
    address = np.frombuffer(launch.code[: Header.size], np.int64)[function_word]
    return next(each.name for each in gc.get_objects() if type(each) is Kernel and address in each._addresses.values())


class ScratchWatch:
    """Runs programs launch by launch in the pool's place, and notes each launch that oversteps its stated scratch."""

    def __init__(self):
        self.launches = 0
        self.overruns = set()
        self._attempt = pool.ThreadPool.attempt

    def attempt(self, thread_pool, program):
        for number, each in enumerate(program.launches):
            beyond = thread_pool.scratch[:, each.scratch :]  # [threads, bytes]
            beyond[...] = CANARY
            failure = self._attempt(thread_pool, pool.Program([each]))
            self.launches += 1
            changed = np.flatnonzero((beyond != CANARY).any(axis=0))
            if changed.size:
                self.overruns.add(Overrun(kernel_name(each), each.scratch, each.scratch + int(changed[-1]) + 1))
            if failure:
                return failure._replace(number=number)
        return None

    def assert_no_overrun(self):
        assert self.launches
        assert not self.overruns, sorted(self.overruns)


@pytest.fixture
def watch(monkeypatch, use_threads):
    use_threads(1)  # which makes the largest work items
    watch = ScratchWatch()
    monkeypatch.setattr(pool.ThreadPool, "attempt", lambda thread_pool, program: watch.attempt(thread_pool, program))
    return watch


class Poke(Record):
    item: int
    offset: int


@Kernel
def poke(job: Poke, item, scratch):
    """One work item writes one byte of its scratch."""
    if item == job.item:
        scratch[job.offset] = 1


def poke_launch(kind, offset, stated):
    """Its last work item writes at `offset`."""
    if kind == "check":
        return check_launch(poke.address(), Poke.pack(item=0, offset=offset), None, ValueError, scratch=stated)
    job = Poke.pack(item=49, offset=offset)
    if kind == "plain":
        return launch(poke.address(), job, None, items=50, threads=3, scratch=stated)
    extent = np.frombuffer(Extent.pack(items=50, threads=3), np.int64)
    return planned_launch(poke.address(), job, extent, extent.ctypes.data, scratch=stated)


each_kind = pytest.mark.parametrize("kind", ["plain", "planned", "check"])


@each_kind
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("size", [1, 1001, SCRATCH_BYTES])
def test_one_byte_too_many_is_noticed(watch, use_threads, kind, threads, size):
    use_threads(threads)
    honest = poke_launch(kind, size - 1, stated=size)
    pool.run([honest])
    watch.assert_no_overrun()
    pool.run([honest, poke_launch(kind, size - 1, stated=size - 1), honest])
    assert watch.overruns == {Overrun("poke", stated=size - 1, written=size)}


@each_kind
def test_a_launch_cannot_state_more_than_a_thread_has(kind):
    with pytest.raises(AssertionError, match="bytes of scratch"):
        poke_launch(kind, 0, stated=SCRATCH_BYTES + 1)


# Each is (kv_heads, queries for each KV head, head_dim, value_dim).
HEADS = [(2, 4, 128, 128), (3, 1, 88, 40), (5, 3, 17, 255), (1, 40, 576, 512), (2, 2, 1024, 1024)]
each_head_shape = pytest.mark.parametrize(("kv_heads", "group", "dim", "value_dim"), HEADS)
LENGTHS = [1100, 130, 1]
DECODE = [1, 1, 1]
PREFILL = [300, 70, 1]


def random_batch(counts, dtype, kv_heads, dim, value_dim):
    """Making it writes to the cache, which is watched too."""
    floats = dtype if dtype in FLOAT_TYPES else "f16"
    keys = [normal(length, kv_heads, dim, dtype=floats) for length in LENGTHS]
    values = [normal(length, kv_heads, value_dim, dtype=floats, seed=1) for length in LENGTHS]
    return Batch(keys, values, counts, dtype)


def every_option(heads):
    return {
        "softcap": 30.0,
        "window": (700, 0),
        "alibi_slopes": normal(heads, scale=0.01),
        "sinks": normal(heads),
        "mask": np.arange(max(LENGTHS)) % 7 != 3,
    }


@each_head_shape
@pytest.mark.parametrize("dtype", ["f32", "bf16", "int8", "int4"])
def test_a_cache_and_its_attention(target, watch, dtype, kv_heads, group, dim, value_dim):
    heads = kv_heads * group
    for counts in DECODE, PREFILL:
        batch = random_batch(counts, dtype, kv_heads, dim, value_dim)
        batch.attend(batch.queries(heads))
        batch.attend(batch.queries(heads, "f16"), **every_option(heads))
    batch.cache.read(1, batch.sequences[0])
    batch.cache.truncate(batch.sequences[0], 100)  # into a page that has been quantised
    batch.cache.read(1, batch.sequences[0])
    watch.assert_no_overrun()


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_attention_that_is_split_over_threads_and_meets_nans(watch, use_threads, dtype):
    use_threads(3)
    keys = normal(5000, 1, 200, dtype="f16")
    values = keys.copy()
    values[-1] = np.nan  # which is hidden from all but the last query
    batch = Batch([keys], [values], [3], dtype)
    batch.attend(batch.queries(4))
    watch.assert_no_overrun()


def test_a_step_with_spare_rows(watch):
    cache = octavo.KVCache(1, 1, 1024, 256, "f32", value_dim=1000, values_in_keys=True)
    step = cache.extend([cache.new_sequence()], [3], out=cache.new_step(8, 2))
    cache.write(0, normal(8, 1, 1024), None, step)
    octavo.attention(normal(8, 4, 1024), cache, 0, step, return_lse=True)
    watch.assert_no_overrun()


@each_head_shape
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_callers_pages(target, watch, dtype, layout, kv_heads, group, dim, value_dim):
    keys = [normal(length, kv_heads, dim, dtype=dtype) for length in LENGTHS]
    values = [normal(length, kv_heads, value_dim, dtype=dtype) for length in LENGTHS]
    k_pages, v_pages, table, lengths = scatter(keys, values, 16, layout)
    for counts in DECODE, PREFILL:
        tokens = sum(counts)
        k = normal(tokens, kv_heads, dim, dtype=dtype)
        v = normal(tokens, kv_heads, value_dim, dtype=dtype)
        octavo.append_tokens(k, v, k_pages, v_pages, table, lengths, layout, query_lengths=counts)
        q = normal(tokens, kv_heads * group, dim)
        octavo.paged_attention(q, k_pages, v_pages, table, lengths, layout, query_lengths=counts)
    octavo.write_slots(k, v, k_pages, v_pages, range(tokens), layout)
    octavo.read_slots(k_pages, v_pages, range(tokens), layout)
    octavo.copy_pages([k_pages, v_pages], [0], [1])
    watch.assert_no_overrun()


@each_head_shape
@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_sparse_decode(watch, dtype, kv_heads, group, dim, value_dim):
    batch = random_batch(DECODE, dtype, kv_heads, dim, value_dim)
    q = batch.queries(kv_heads * group)
    batch.attend(q, sparse=octavo.Sparse(0.3))
    batch.attend(q, sparse=octavo.Sparse(0.3, anchor="quest", scope="q_head"))
    batch.attend(q, sparse=octavo.Sparse(0.3, anchor="dynamic", shortlist=0.5))
    watch.assert_no_overrun()


@each_head_shape
@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_attention_scores(watch, dtype, kv_heads, group, dim, value_dim):
    batch = random_batch([70, 20, 1], dtype, kv_heads, dim, value_dim)
    for by in "page", "token":
        octavo.attention_scores(batch.queries(kv_heads * group), batch.cache, 1, batch.step, by=by)
    watch.assert_no_overrun()


@pytest.mark.parametrize(("states", "dim"), [(1, 1), (2, 128), (3, 1001), (300, 40)])
@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_merge_states(watch, dtype, states, dim):
    octavo.merge_states(list(normal(states, 37, dim, dtype=dtype)), list(normal(states, 37)))
    watch.assert_no_overrun()


def zero_weight(dtype, *shape):
    """Floats, or the bytes that GGUF would store. A weight's values do not affect the use of scratch."""
    if dtype in FLOAT_TYPES:
        return np.zeros(shape, np.float32)
    *outputs, inputs = shape
    [element] = [element for element in QUANTISED if element.name == dtype]
    return np.zeros((*outputs, inputs // element.block * element.ggml_bytes), np.uint8)


@pytest.mark.parametrize("dtype", [*FLOAT_TYPES, "q8_0", "q4_k", "q6_k"])
@pytest.mark.parametrize("tokens", [1, 7, 200])
def test_layers(target, watch, dtype, tokens):
    weight = partial(zero_weight, dtype)
    inputs = 1283 if dtype in FLOAT_TYPES else 1280
    hidden = 301 if dtype in FLOAT_TYPES else 512
    outputs = 77
    x = normal(tokens, inputs, dtype="f16")
    octavo.Linear(weight(outputs, inputs), normal(outputs), dtype=dtype)(x)
    octavo.MLP(weight(hidden, inputs), weight(hidden, inputs), weight(outputs, hidden), dtype=dtype)(x)
    moe = octavo.MoE(weight(3, hidden, inputs), weight(3, hidden, inputs), weight(3, outputs, hidden), dtype=dtype)
    moe(x, *octavo.route(normal(tokens, 3), 2), add=normal(tokens, outputs, dtype="f16"))
    watch.assert_no_overrun()


@pytest.mark.parametrize(("experts", "choices"), [(1, 1), (61, 7), (5000, 100)])
def test_route(watch, experts, choices):
    octavo.route(normal(9, experts), choices)
    watch.assert_no_overrun()


@pytest.mark.parametrize("columns", [2, 64, 1001, 1 << 17])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_row_wise_ops(watch, dtype, columns):
    contiguous = normal(3, 2, columns, dtype=dtype)
    strided = normal(3, 2, 2 * columns, dtype=dtype)[..., ::2]
    angles = normal(3, columns // 2)
    for x in contiguous, strided:
        octavo.rms_norm(x, normal(columns))
        octavo.add(x, normal(columns, dtype="f16"))
        for interleaved in False, True:
            octavo.rope(x, angles, angles, [2, 0, 1], interleaved=interleaved)
    watch.assert_no_overrun()
