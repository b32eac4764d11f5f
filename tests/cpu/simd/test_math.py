"""The elementary functions on tiles, against fp64."""

import numpy as np
import pytest

from octavo import reference
from octavo.cpu.runtime.compile_cache import Kernel
from octavo.cpu.runtime.launch import launch
from octavo.cpu.runtime.pool import run
from octavo.cpu.simd import GRANULE, Floats, Record, math, unrolled


class Numbers(Record):
    values: Floats


@unrolled
def transform(function, values):
    values.store(function(values.load(GRANULE)))


@Kernel
def apply_in_place(job: Numbers, item, scratch, function):
    transform(function, job.values.after(item * GRANULE))


def applied(function, x):
    """Apply a function of tiles to each element of `x`, in a kernel."""
    values = np.resize(np.float32(x), -(-len(x) // GRANULE) * GRANULE)
    job = Numbers.pack(values=values.ctypes.data)
    run([launch(apply_in_place.address(function), job, values, items=values.size // GRANULE, threads=1, scratch=0)])
    return values[: len(x)]


def weight(x):
    return math.softmax_weight(x, 1.0)


@pytest.mark.parametrize(
    ("function", "exact", "low", "high", "tolerance"),
    [
        (math.exp, np.exp, -86, 88, 4e-7),
        (weight, np.exp, -8, 8, 1e-6),
        (math.tanh, np.tanh, -30, 30, 5e-7),
        (math.tanh, np.tanh, -1e-3, 1e-3, 5e-7),
        (math.silu, reference.ACTIVATIONS["silu"], -100, 100, 1e-6),
        (math.gelu, reference.ACTIVATIONS["gelu"], -5, 100, 2e-6),
        (math.gelu_tanh, reference.ACTIVATIONS["gelu_tanh"], -4, 100, 3e-6),
        (math.relu, reference.ACTIVATIONS["relu"], -100, 100, 0),
    ],
)
def test_relative_error(target, function, exact, low, high, tolerance):
    x = np.linspace(low, high, 100_001, dtype=np.float32)
    smallest_normal = np.finfo(np.float32).tiny
    expected = exact(x.astype(float))
    normal = abs(expected) >= smallest_normal
    np.testing.assert_allclose(applied(function, x)[normal], expected[normal], rtol=tolerance)
    assert (abs(applied(function, x)[~normal]) <= smallest_normal).all()


@pytest.mark.parametrize("function", [math.silu, math.gelu, math.gelu_tanh, math.relu])
def test_activations_at_the_extremes(target, function):
    np.testing.assert_array_equal(applied(function, [-1e30, 0, 1e30, np.nan]), np.float32([0, 0, 1e30, np.nan]))


def test_softmax_weights_are_zero_before_they_are_subnormal(target):
    weights = applied(weight, [*np.linspace(-120, 0, 1000), -1e10, -3e38, -np.inf])
    assert weights[weights > 0].min() > 1e-30
    assert weights[-3:].tolist() == [0, 0, 0]
