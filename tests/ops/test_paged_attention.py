"""Attention on callers' pages. With grouped heads it must give the very bits of a KVCache."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.batches import Batch, scrambled_cache
from support.numbers import DTYPES, assert_close, assert_same_bits, assert_same_state, guarded, normal, tensor
from support.pools import LAYOUTS, scatter
from support.strategies import EDGES, batch_shapes, options_for

import octavo
from octavo import reference

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def assert_as_the_cache(batch, q, pages, layout="NHD", starts=None, **options):
    actual = octavo.paged_attention(
        guarded(q), *pages, layout, query_lengths=batch.counts, starts=starts, return_lse=True, **options
    )
    expected = batch.attend(q, **options)
    if q.shape[1] > batch.cache.kv_heads:
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same_bits(ours, theirs)
    else:  # QK sums in another order
        assert_same_state(actual, expected, batch.cache.formats.keys.name)


@each_dtype
@each_layout
@pytest.mark.parametrize("page_size", [1, 2, 4, 16, 100])
def test_decode_and_prefill_round_every_edge(target, dtype, layout, page_size):
    for counts in [min(n, 1) for n in EDGES], [n // 5 for n in EDGES]:
        batch = Batch.random(EDGES, counts, dtype, kv_heads=3)
        assert_as_the_cache(
            batch, batch.queries(6, scale=3), scatter(batch.keys, batch.values, page_size, layout), layout
        )


@each_dtype
@given(data=st.data(), layout=st.sampled_from(LAYOUTS), page_size=st.sampled_from([1, 2, 3, 4, 8, 16, 24, 64, 200]))
def test_any_batch_with_any_options(target, dtype, data, layout, page_size):
    lengths, counts, kv_heads, group, dim, value_dim = data.draw(batch_shapes())
    batch = Batch.random(lengths, counts, dtype, kv_heads, dim, value_dim)
    options = data.draw(options_for(sum(counts), kv_heads * group, lengths))
    pages = scatter(batch.keys, batch.values, page_size, layout)
    assert_as_the_cache(batch, batch.queries(kv_heads * group, dtype), pages, layout, **options)


@each_dtype
@each_layout
def test_ungrouped_heads_give_the_same_bits_in_decode_and_prefill(target, dtype, layout):
    batch = Batch.random([600], [600], dtype, 3, 88, 32)
    q, (*pages, lengths) = batch.queries(3, scale=3), scatter(batch.keys, batch.values, 16, layout)
    whole = octavo.paged_attention(q, *pages, lengths, layout)
    assert_close(whole, batch.expected(q)[0], dtype)
    for count, stop in enumerate([600, 513, 65, 64, 17, 49, 7], start=1):
        rows = slice(stop - count, stop)
        assert_same_bits(octavo.paged_attention(q[rows], *pages, [stop], layout), whole[rows])


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(("kv_heads", "group", "dim"), [(8, 4, 128), (50, 5, 16), (3, 64, 1024)])
def test_heads_that_are_read_together(use_threads, threads, kv_heads, group, dim):
    use_threads(threads)
    batch = Batch.random([2100, 90], [1, 2], "f32" if dim > 128 else "f16", kv_heads, dim)
    assert_as_the_cache(batch, batch.queries(kv_heads * group), scatter(batch.keys, batch.values, 16))


@each_layout
def test_left_padding_changes_no_bits(target, layout):
    batch, starts = Batch.random([3, 9, 700, 0], [3, 9, 2, 0], "f16"), [6, 0, 40, 5]
    pages = scatter(batch.keys, batch.values, 16, layout, starts)
    assert_as_the_cache(batch, batch.queries(4), pages, layout, starts, alibi_slopes=np.ones(4))


def test_a_mask_counts_left_padding():
    batch, mask = Batch.random([9], [2]), normal(2, 4, 15)
    out = octavo.paged_attention(
        batch.queries(4), *scatter(batch.keys, batch.values, 4, starts=[6]), starts=[6], mask=mask
    )
    assert_same_bits(out, batch.attend(batch.queries(4), mask=mask[..., 6:])[0])


@each_dtype
def test_a_dense_cache_with_any_strides(target, dtype):
    both, q = normal(3, 90, 2, 2, 48, dtype=dtype), normal(2, 3, 4, 24).swapaxes(0, 1)
    for k, v in (both[:, :, 0, :, :24], both[:, :, 1]), (both[::-1, ::-1, :, 0, ::2], np.asfortranarray(both[:, :, 1])):
        out = octavo.paged_attention(q, k, v, None, [90, 2, 33])
        batch = Batch(*([x[0], x[1, :2], x[2, :33]] for x in (k, v)), [2, 2, 2], dtype)
        assert_same_bits(out.reshape(6, 4, 48), batch.attend(q.reshape(6, 4, 24))[0])


@pytest.mark.every_device
def test_an_empty_sequence_gives_zeros_and_sequences_may_share_pages():
    q, (k, v) = normal(3, 2, 64), normal(2, 1, 16, 2, 64)
    out, lse = octavo.paged_attention(q, k, v, [[0], [-7], [0]], [5, 0, 3], return_lse=True)
    assert not out[1].any()
    assert (lse[1] == -np.inf).all()
    for row, length in (0, 5), (2, 3):
        assert_close(out[[row]], reference.attention(q[[row]], k[0, :length], v[0, :length])[0])


@each_dtype
def test_values_that_are_a_slice_of_the_keys(target, dtype):
    latent, q = normal(150, 1, 576, dtype=dtype), normal(3, 16, 576)
    pool, _, table, lengths = scatter([latent], [latent], 32)
    out = octavo.paged_attention(q, pool, pool[..., :512], table, lengths)
    assert_close(out, reference.attention(q, latent, latent[..., :512])[0], dtype)

    cache = scrambled_cache(2, 1, 576, 256, dtype, value_dim=512, values_in_keys=True)
    cache.write(1, latent[:147], None, step := cache.extend([parent := cache.new_sequence()], [147]))
    cache.write(0, latent[:147], None, step)
    cache.write(1, latent[147:], latent[147:, :, :512], step := cache.extend([child := cache.fork(parent)], [3]))
    assert_same_bits(octavo.attention(q, cache, 1, step), out)
    assert cache.nbytes == 2 * 4 * 64 * latent[0].nbytes
    for actual, expected in zip(cache.read(1, child), (latent, latent[..., :512]), strict=True):
        assert_same_bits(actual, expected)
    with pytest.raises(ValueError, match="v must be None"):
        cache.write(1, latent[147:], -latent[147:, :, :512], step)


def test_tensors():
    q, (k, v) = normal(2, 4, 32, dtype="bf16"), normal(2, 4, 16, 2, 32, dtype="bf16")
    arrays = q, k, v, np.int32([[3, 1], [0, 2]]), np.int64([20, 32])
    assert torch.equal(octavo.paged_attention(*map(tensor, arrays)), tensor(octavo.paged_attention(*arrays)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": [20, -1]}, r"lengths\[1\] is -1"),
        ({"lengths": [33, 1]}, r"lengths\[0\] is 33, but must be from 0 to 32"),
        ({"lengths": np.int64([1, (1 << 32) + 1])}, r"lengths\[1\] is 4,294,967,297"),
        ({"lengths": [1.5, 2]}, "lengths must hold whole numbers"),
        ({"lengths": [[1, 2]]}, "lengths has shape"),
        ({"lengths": np.float32([1, 2])}, "lengths has dtype"),
        ({"page_table": [[3, 4], [0, 2]]}, r"page_table\[0, 1\] is 4, which is not one of the 4 pages"),
        ({"page_table": [[3, 1], [-1, 2]]}, r"page_table\[1, 0\] is -1"),
        ({"page_table": [[3, 1]]}, "1 rows"),
        ({"page_table": [[3, 1], [0]]}, "equal length"),
        ({"page_table": None}, r"lengths\[0\] is 20"),
        ({"page_table": None, "lengths": [1] * 5, "query_lengths": [1, 1, 0, 0, 0]}, "holds 4 sequences"),
        ({"query_lengths": [1, 2]}, "add up to 3"),
        ({"query_lengths": [-1, 3]}, "-1 new tokens"),
        ({"query_lengths": [2]}, "query_lengths has shape"),
        ({"starts": [21, 0]}, r"starts\[0\] is 21"),
        ({"starts": [0, -1]}, r"starts\[1\] is -1"),
        ({"mask": np.ones(19, bool)}, "mask's last axis"),
        ({"q": normal(3, 4, 8)}, "q has shape"),
        ({"q": normal(2, 3, 8)}, "multiple of 2 heads"),
        ({"layout": "BSHD"}, "layout must be"),
        ({"layout": "vllm"}, "k_pages has shape"),
        ({"v_pages": normal(4, 8, 2, 8)}, "differ in"),
        ({"v_pages": None}, "v_pages must be an array"),
        ({"v_pages": normal(4, 16, 2, 1025)}, "dim of v_pages"),
    ],
)
@pytest.mark.every_device
def test_bad_arguments_are_named_before_anything_is_written(changes, message):
    arguments = {"q": normal(2, 4, 8), "k_pages": normal(4, 16, 2, 8), "v_pages": normal(4, 16, 2, 8)}
    arguments |= {"page_table": [[3, 1], [0, 2]], "lengths": [20, 7], "out": np.full((2, 4, 8), 7, np.float32)}
    with pytest.raises((ValueError, TypeError), match=message):
        octavo.paged_attention(**arguments | changes)
    assert (arguments["out"] == 7).all()


@pytest.mark.every_device
def test_the_output_may_not_overlap_the_pages():
    pool = normal(4, 16, 2, 8)
    with pytest.raises(ValueError, match="overlaps"):
        octavo.paged_attention(normal(1, 2, 8), pool, pool, None, [5], out=pool[3, :1])
