"""The host cannot check indices that are on a GPU. Whatever depends on one that is out of range must be NaN or be
skipped, and everything else must be right.

In the interpreter the arrays lie between unreadable pages, so a stray access crashes.
"""

import numpy as np
import pytest
import torch
from support.gpu import unseen
from support.numbers import assert_close, assert_same_bits, guarded, normal

import octavo
from octavo import reference

pytestmark = pytest.mark.gpu
OUT_OF_RANGE = [-1, 6, (1 << 31) - 1, 1 << 32, -(1 << 63)]  # for six pages; 1 << 32 would wrap round to page 0
BAD_SEQUENCES = [
    *({"lengths": length} for length in (-1, 33, (1 << 32) + 1, (1 << 63) - 1)),
    *({"starts": start} for start in (-1, 21, 1 << 32)),
    *({"page_table": [2, page]} for page in OUT_OF_RANGE),
]


def describe(changes):
    """Return the arguments for three sequences. `changes` replaces the middle one's numbers."""
    good = {"page_table": [[0, 1], [2, 3], [4, -9]], "lengths": [30, 20, 9], "starts": [0, 0, 0]}
    return {name: unseen([a, changes.get(name, b), c], torch.int64) for name, (a, b, c) in good.items()}


def pools():
    return [guarded(normal(6, 16, 1, 16, dtype="f16", seed=seed), flush) for seed, flush in enumerate(["start", "end"])]


@pytest.mark.parametrize("changes", BAD_SEQUENCES, ids=str)
def test_attention_gives_nan_for_a_bad_sequence_alone(changes):
    q = guarded(normal(3, 2, 16, dtype="f16"))
    out, lse = octavo.paged_attention(q, *pools(), **describe(changes), return_lse=True)
    assert np.isnan(out[1]).all() and np.isnan(lse[1]).all()
    assert_same_bits(out[::2], octavo.paged_attention(q, *pools(), **describe({}))[::2])


@pytest.mark.parametrize("page", OUT_OF_RANGE)
@pytest.mark.parametrize("columns", [1, 40])
def test_a_page_out_of_range_gives_nan_in_a_lone_column_or_in_one_kv_split_of_many(page, columns):
    table = unseen([[0] * (columns - 1) + [page]], torch.int64)
    assert np.isnan(
        octavo.paged_attention(normal(1, 1, 16, dtype="f16"), *pools(), table, unseen([16 * columns]))
    ).all()


@pytest.mark.parametrize("counts", [[1, 1, 2], [2, -1, 2], [1 << 62] * 3])
def test_counts_that_claim_too_many_tokens_invalidate_them_all(counts):
    x = guarded(normal(3, 1, 16, dtype="f16"))
    k, v = pools()
    batch = describe({})
    assert np.isnan(octavo.paged_attention(x, k, v, **batch, query_lengths=unseen(counts, torch.int64))).all()
    octavo.append_tokens(x, x, k, v, **batch, query_lengths=unseen(counts, torch.int64))
    assert_same_bits(k, pools()[0])


def test_spare_tokens_give_zeros_and_a_short_mask_gives_nan():
    q, mask = guarded(normal(40, 1, 16, dtype="f16")), guarded(np.ones(20, bool))
    out = octavo.paged_attention(q, *pools(), **describe({}), query_lengths=unseen([1, 1, 1]), mask=mask)
    assert np.isnan(out[0]).all() and np.isfinite(out[1:3]).all() and out[1:3].all() and not out[3:].any()


@pytest.mark.parametrize("changes", [*BAD_SEQUENCES, {"lengths": 0}], ids=str)
def test_an_append_skips_a_bad_sequence_alone(changes):
    x = guarded(normal(3, 1, 16, dtype="f16"))
    actual, expected = pools(), pools()
    octavo.append_tokens(x, x, *actual, **describe(changes))
    for ours, pool in zip(actual, expected, strict=True):
        pool[[1, 4], [13, 8]] = x[::2]
        assert_same_bits(ours, pool)


def test_slots_out_of_range_are_not_written_and_read_as_nan():
    x = normal(5, 1, 16, dtype="f16")
    k, v = pools()
    slots = unseen([96, -7, 95, 1 << 32, 1 << 62], torch.int64)
    octavo.write_slots(x, x, k, v, slots)
    expected = pools()[0]
    expected[5, 15] = x[2]
    assert_same_bits(k, expected)
    read = octavo.read_slots(k, v, slots)[1]
    assert np.isnan(read[[0, 1, 3, 4]]).all() and (read[2] == x[2]).all()


def test_pairs_with_a_page_out_of_range_are_not_copied():
    k, v = pools()
    octavo.copy_pages(
        [k, v], unseen([*OUT_OF_RANGE, *[0] * 5, 4], torch.int64), unseen([*[1] * 5, *OUT_OF_RANGE, 5], torch.int64)
    )
    assert_same_bits(v, pools()[1][[0, 1, 2, 3, 4, 4]])


def test_a_position_out_of_range_gives_nan():
    x, cos = normal(6, 1, 8), guarded(normal(6, 4))
    out = octavo.rope(x, cos, cos, unseen([*OUT_OF_RANGE, 5], torch.int64))
    assert np.isnan(out[:5]).all()
    assert_close(out[5:], reference.rope(x[5:], cos, cos, np.array([5])))
