"""Mistakes that attention kernels are known for, each with its right value."""

import numpy as np
import pytest
from support.batches import Batch
from support.numbers import DTYPES, assert_same_bits, normal

import octavo

pytestmark = pytest.mark.usefixtures("target")
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def column(numbers):
    return np.float32(numbers).reshape(-1, 1, 1)


def attend(values, keys=None, q=(0,), dtype="f32", **options):
    """One head of size one. Returns lists of outputs and of LSEs."""
    batch = Batch([column(np.zeros(len(values)) if keys is None else keys)], [column(values)], [len(q)], dtype)
    return [part.ravel().tolist() for part in batch.attend(column(q), **options)]


@each_dtype
@pytest.mark.parametrize("count", [1, 17])
@pytest.mark.every_device
def test_unwritten_slots_do_not_reach_the_output(dtype, count):
    poisoned, zeroed = (Batch.random([17], [count], dtype, dim=21, fill=fill) for fill in (0xFF, 0))
    assert_same_bits(poisoned.attend(zeroed.queries(4))[0], zeroed.attend(zeroed.queries(4))[0])


@each_dtype
@pytest.mark.parametrize("mask", [np.array([True, False]), np.float32([0, -np.inf])], ids=["boolean", "additive"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.every_device
def test_a_masked_key_or_value_does_not_leak(dtype, mask, poison):
    assert attend([3, poison], [1, poison], [1], dtype, mask=mask)[0] == [3]


@each_dtype
@pytest.mark.every_device
def test_a_nan_reaches_only_the_queries_that_see_it(dtype):
    for keys, values in ([0, np.nan, 0, 0], [1, 1, 3, 5]), ([0, 0, 0, 0], [1, np.nan, 3, 5]):
        np.testing.assert_array_equal(attend(values, keys, [1] * 4, dtype, window=2)[0], [1, np.nan, np.nan, 4])
    np.testing.assert_array_equal(attend([1, 3], q=[np.nan, 0], dtype=dtype)[0], [np.nan, 2])


@pytest.mark.every_device
def test_a_fully_masked_row_gives_zeros():
    mask = np.array([[[False, False]], [[True, False]]])
    assert attend([5, 6], q=[0, 0], mask=mask) == [[0, 5], [-np.inf, 0]]


@pytest.mark.every_device
def test_a_row_masked_with_the_lowest_float_is_an_average_as_in_torch():
    assert attend([5, 7], mask=np.full(2, np.finfo(np.float32).min))[0] == [6]


@pytest.mark.every_device
def test_an_empty_sequence_does_not_upset_others():
    mixed = Batch.random([5, 0, 3], [1, 0, 1])
    alone = Batch(mixed.keys[::2], mixed.values[::2], [1, 1])
    assert_same_bits(mixed.attend(mixed.queries(2))[0], alone.attend(mixed.queries(2))[0])


@pytest.mark.every_device
def test_a_query_before_every_key_gives_zeros():
    assert attend([5, 6], query_offset=-2) == [[0], [-np.inf]]


@pytest.mark.every_device
def test_lse_is_a_natural_logarithm():
    assert attend(range(8))[1] == pytest.approx([2.0794], abs=1e-4)


@pytest.mark.every_device
def test_the_causal_mask_is_aligned_bottom_right():
    assert attend(range(5), q=[0, 0])[0] == [1.5, 2]


@pytest.mark.every_device
def test_a_window_counts_the_query_itself():
    assert attend(range(10), window=4)[0] == attend(range(10), window=(3, 0))[0] == [7.5]


@pytest.mark.parametrize("length", [1023, 65535])
def test_a_sink_counts_once_however_the_keys_are_split(use_threads, length):
    for threads in 1, 4:
        use_threads(threads)
        assert attend(np.ones(length), sinks=np.zeros(1))[0] == [length / (length + 1)]


@pytest.mark.every_device
def test_a_sink_alone_is_the_lse():
    assert attend([5], mask=np.array([False]), sinks=np.float32([1.5])) == [[0], [1.5]]


@pytest.mark.every_device
def test_the_soft_cap_is_applied():
    assert attend([0, 1], [100, 200], [1], softcap=50)[0] == pytest.approx([0.854], abs=1e-3)


@pytest.mark.every_device
def test_alibi_starts_from_a_distance_of_zero():
    assert attend([0, 0], alibi_slopes=np.ones(1))[1] == pytest.approx([0.3133], abs=1e-4)


def test_alibi_gives_distant_keys_no_weight_at_all():
    values = np.where(np.arange(32768) < 32768 - 90, 1e38, 0)
    assert attend(values, alibi_slopes=np.ones(1))[0] == [0]


@each_dtype
def test_strides_are_honoured(dtype):
    def attended(q, k, v, out):
        cache = octavo.KVCache(1, 2, 24, 128, dtype)
        step = cache.extend([cache.new_sequence()], [70])
        cache.write(0, k, v, step)
        octavo.attention(q, cache, 0, step, out=out)

    fused, frame = normal(70, 8, 48, dtype=dtype), np.zeros((24, 5, 70), DTYPES[dtype])
    parts, plain = (fused[:, :4, :24], fused[::-1, 4:6, 24:], fused[:, 6:, ::2]), np.empty((70, 4, 24), frame.dtype)
    attended(*parts, frame.T[:, :4])
    attended(*map(np.ascontiguousarray, parts), plain)
    assert_same_bits(frame.T[:, :4], plain)
    assert not frame[:, 4].any()
