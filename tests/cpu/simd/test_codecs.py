"""Conversions between fp32 and the 16-bit formats agree with NumPy's, bit for bit."""

import numpy as np
import pytest
from support.numbers import DTYPES

import octavo

pytestmark = pytest.mark.parametrize("name", ["f16", "bf16"])


def every_value(name):
    return np.arange(1 << 16, dtype=np.uint16).view(DTYPES[name])


def through_a_cache(values, stored):
    """Write `values` to a cache of the format `stored`, and return the keys and the values that it reads back."""
    cache = octavo.KVCache(1, 1, 256, len(values) // 256, stored)
    sequence, rows = cache.new_sequence(), values.reshape(-1, 1, 256)
    cache.write(0, rows, rows, cache.extend([sequence], [len(rows)]))
    return [part.ravel() for part in cache.read(0, sequence)]


def assert_same_numbers(actual, expected):
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def test_every_value_decodes_exactly(target, name):
    for result in through_a_cache(every_value(name), "f32"):
        assert_same_numbers(result, every_value(name))


def test_encoding_rounds_to_nearest_even(target, name):
    with np.errstate(all="ignore"):
        exact = every_value(name).astype(np.float32)
        ties = exact / 2 + np.roll(exact, 1) / 2
        anything = np.random.default_rng(0).integers(1 << 32, size=1 << 16, dtype=np.uint32).view(np.float32)
        near_overflow = np.linspace(65400, 65655, 256, dtype=np.float32)
        values = np.concatenate(
            [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), anything, near_overflow]
        )
        expected = values.astype(DTYPES[name])
    for result in through_a_cache(values, name):
        assert_same_numbers(result, expected)
