"""Writing, reading and copying callers' pages."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.numbers import DTYPES, assert_same_bits, guarded, normal
from support.pools import LAYOUTS, in_layout

import octavo

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def any_bits(dtype, *shape, seed=0):
    """NaNs of every payload among them."""
    return (
        np.random.default_rng(seed)
        .integers(256, size=(*shape[:-1], shape[-1] * dtype.itemsize), dtype=np.uint8)
        .view(dtype)
    )


def assert_pools(actual, expected, layout):
    for ours, theirs in zip(actual, in_layout(*expected, layout), strict=True):
        assert_same_bits(ours, theirs)


@given(
    layout=st.sampled_from(LAYOUTS),
    dtype=st.sampled_from([*DTYPES.values(), np.dtype(np.int8)]),
    page_size=st.sampled_from([1, 5, 16, 40, 128]),
    dims=st.tuples(*[st.sampled_from([1, 8, 21, 64, 72])] * 2),
    first=st.integers(0, 70),
    shuffled=st.booleans(),
    step=st.sampled_from([1, 2]),
)
@pytest.mark.every_device
def test_slots_are_written_and_read_bit_for_bit(target, layout, dtype, page_size, dims, first, shuffled, step):
    expected = [any_bits(dtype, -(-300 // page_size), page_size, 3, dim) for dim in dims]
    pools, slots = in_layout(*expected, layout), first + np.arange(200)
    slots = np.random.default_rng(0).permutation(slots) if shuffled else slots
    tokens = [guarded(any_bits(dtype, 200, 3, dim * step, seed=1))[..., ::step] for dim in dims]
    slots[77] = -1
    octavo.write_slots(*tokens, *pools, guarded(slots), layout)
    kept = slots >= 0
    for pool, rows in zip(expected, tokens, strict=True):
        pool[slots[kept] // page_size, slots[kept] % page_size] = rows[kept]
    assert_pools(pools, expected, layout)
    out = [guarded(np.zeros((199, 3, dim * step), dtype))[..., ::step] for dim in dims]
    for actual, rows in zip(octavo.read_slots(*pools, slots[kept], layout, out=out), tokens, strict=True):
        assert_same_bits(actual, rows[kept])


@each_layout
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.every_device
def test_floats_are_rounded_to_the_pages_dtype(target, layout, dtype):
    pools, (k, v) = in_layout(*normal(2, 3, 16, 2, 24, dtype=dtype), layout), normal(2, 40, 2, 24)
    octavo.write_slots(k, v, *pools, range(40), layout)
    for actual, given_rows in zip(octavo.read_slots(*pools, range(40), layout), (k, v), strict=True):
        assert_same_bits(actual, given_rows.astype(DTYPES[dtype]))


@pytest.mark.every_device
def test_keys_and_values_as_halves_of_one_array():
    both, (k, v) = np.zeros((2, 2, 4, 1, 8), np.float32), normal(2, 2, 1, 8)
    octavo.write_slots(k, v, both[:, 0], both[:, 1], [3, -1])
    assert_same_bits(both[0, :, 3], np.stack([k[0], v[0]]))
    assert np.count_nonzero(both) == 16


@each_layout
@pytest.mark.parametrize("table", [None, [[5, 1, 7], [9, 9, 9], [0, 6, 2], [3, -1, -1]]], ids=["dense", "paged"])
@pytest.mark.every_device
def test_appending(target, layout, table):
    page_size, lengths, counts = 32 if table else 96, [90, 999, 33, 4], [70, 3, 2, 4]
    expected, tokens = normal(2, 8, page_size, 2, 16, dtype="f16"), normal(2, 79, 2, 16, dtype="f16")
    pools = in_layout(*expected, layout)
    octavo.append_tokens(*tokens, *pools, table, lengths, layout, query_lengths=counts, active=[1, 0, 1, 1])
    for sequence, first in (0, 0), (2, 73), (3, 75):
        for number, place in enumerate(range(lengths[sequence] - counts[sequence], lengths[sequence])):
            page = table[sequence][place // page_size] if table else sequence
            expected[:, page, place % page_size] = tokens[:, first + number]
    assert_pools(pools, expected, layout)


@pytest.mark.every_device
def test_pages_are_copied_in_order(target):
    frame = normal(2, 6, 70, 3, 50)
    pools = [frame[0], frame[1, :, ::2, :, 1:], normal(50, 3, 6, dtype="f16").T, np.arange(6, dtype=np.int8)]
    expected, untouched = [pool[[0, 1, 0, 0, 1, 5]] for pool in pools], frame[1, :, 1::2].copy()
    octavo.copy_pages(pools, [0, 2, 1, 5], [2, 3, 4, 5])
    for actual, pool in zip(pools, expected, strict=True):
        assert_same_bits(actual, pool)
    assert_same_bits(frame[1, :, 1::2], untouched)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, k, v: octavo.write_slots(x, x, k, v, [0, 12]), r"slots\[1\] is 12, but there are 12 slots"),
        (lambda x, k, v: octavo.write_slots(x, x, k, v, [0]), "slots has shape"),
        (lambda x, k, v: octavo.write_slots(x, x[..., 1:], k, v, [0, 1]), "v has shape"),
        (lambda x, k, v: octavo.write_slots(x, None, k, v, [0, 1]), "both"),
        (lambda x, k, v: octavo.write_slots(x.astype(np.int8), x, k, v, [0, 1]), "k has dtype"),
        (lambda x, k, v: octavo.write_slots(x, x, k, np.broadcast_to(v, v.shape), [0, 1]), "v_pages is read-only"),
        (lambda x, k, v: octavo.write_slots(x, x, k, k, [0, 1]), "k_pages overlaps"),
        (lambda x, k, v: octavo.write_slots(x, v[2, :2], k, v, [0, 1]), "v_pages overlaps"),
        (lambda x, k, v: octavo.read_slots(k, v, [0, -1]), r"slots\[1\] is -1"),
        (lambda x, k, v: octavo.read_slots(k, v, [0, 1], out=(x, x)), "overlaps"),
        (lambda x, k, v: octavo.read_slots(k, v, [0, 1], out=(x, v[0, :2])), "overlaps"),
        (lambda x, k, v: octavo.append_tokens(x, x, k, v, None, [1, 5]), r"lengths\[1\] is 5"),
        (lambda x, k, v: octavo.append_tokens(x, x, k, v, None, [1, 0]), "sequence 1 has 1 new tokens"),
        (lambda x, k, v: octavo.append_tokens(x, x, k, v, [[0], [3]], [1, 1]), "is 3"),
        (lambda x, k, v: octavo.copy_pages([k, v], [0, 3], [1, 2]), r"sources\[1\] is 3"),
        (lambda x, k, v: octavo.copy_pages([k, v[:2]], [0, 1], [1, 2]), r"destinations\[1\] is 2"),
        (lambda x, k, v: octavo.copy_pages([k, v], [0, 1], [1]), "destinations has shape"),
        (lambda x, k, v: octavo.copy_pages([v, k, v[..., 4:]], [0], [1]), "two of pools overlap"),
        (lambda x, k, v: octavo.copy_pages(k, [0], [1]), "must be a list"),
    ],
)
def test_a_bad_call_writes_nothing(call, message):
    pools = normal(2, 3, 4, 1, 8)
    with pytest.raises((ValueError, TypeError), match=message):
        call(normal(2, 1, 8), *pools)
    assert_same_bits(pools, normal(2, 3, 4, 1, 8))
