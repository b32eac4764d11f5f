import copy
import pickle
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.numbers import DTYPES, assert_close, assert_same_bits, error, guarded, normal, tensor
from torch.nn import functional

import octavo
from octavo import reference
from octavo.cpu.linear.projection import project
from octavo.cpu.simd import host
from octavo.cpu.simd.dots import Dot
from octavo.cpu.simd.target import Target
from octavo.formats import BF16, F16

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
sizes = st.sampled_from([1, 2, 31, 32, 33, 63, 64, 65, 127, 128, 129]) | st.integers(1, 300)


def mlp_weights(hidden, inner, dtype):
    gate, up = normal(2, inner, hidden, dtype=dtype, scale=hidden**-0.5)
    return gate, up, normal(hidden, inner, dtype=dtype, scale=inner**-0.5)


@each_dtype
@given(tokens=st.integers(0, 14) | st.sampled_from([241, 961]), inputs=sizes, outputs=sizes, biased=st.booleans())
def test_linear(target, dtype, tokens, inputs, outputs, biased):
    x, weight = guarded(normal(tokens, inputs, dtype=dtype)), normal(outputs, inputs, dtype=dtype, seed=1)
    bias, out = normal(outputs) if biased else None, guarded(normal(tokens, outputs, dtype=dtype))
    assert octavo.Linear(weight, bias)(x, out=out) is out
    assert_close(out, reference.linear(x, weight, bias), dtype)


@each_dtype
@given(
    tokens=st.integers(0, 14) | st.sampled_from([241, 961]),
    hidden=sizes,
    inner=sizes,
    activation=st.sampled_from(list(reference.ACTIVATIONS)),
)
def test_mlp(target, dtype, tokens, hidden, inner, activation):
    x, weights = guarded(normal(tokens, hidden, dtype=dtype, seed=1)), mlp_weights(hidden, inner, dtype)
    biases = {"gate_bias": normal(inner), "up_bias": normal(inner, seed=1), "down_bias": normal(hidden, seed=2)}
    expected = reference.mlp(x, *weights, activation, **biases)
    assert_close(octavo.MLP(*weights, activation, **biases)(x, out=x), expected, dtype)


@each_dtype
@pytest.mark.parametrize("tokens", [1, 20])
def test_error_is_at_most_twice_that_of_torch(target, dtype, tokens):
    x, weights = normal(tokens, 2048, dtype=dtype), mlp_weights(2048, 640, dtype)
    gate, up = (functional.linear(tensor(x), tensor(weight)) for weight in weights[:2])
    naive, exact = functional.linear(functional.silu(gate) * up, tensor(weights[2])), reference.mlp(x, *weights)
    assert error(octavo.MLP(*weights)(x), exact) <= 2 * error(naive, exact)


@each_dtype
def test_bits_do_not_depend_on_batch_mates_or_threads(target, use_threads, dtype):
    mlp, x = octavo.MLP(*mlp_weights(200, 333, dtype)), normal(1000, 200)
    expected = mlp(x)
    for threads, count in (1, 1), (2, 2), (3, 3), (1, 4), (2, 5), (5, 7), (3, 250):
        use_threads(threads)
        assert_same_bits(mlp(x[-count:]), expected[-count:])


@pytest.mark.every_device
def test_f16_weights_do_not_round_or_overflow_the_activations(target):
    x, weights = normal(3, 64, scale=3000), mlp_weights(64, 96, "f16")
    assert_close(octavo.MLP(*weights)(x), reference.mlp(x, *weights), "f32")


@dataclass(frozen=True, kw_only=True)
class OwnF16Dot(Target):
    """A target whose dot for f16 weights differs from its dot for f32 ones."""

    f16_dot: Dot

    def dot(self, stored):
        return self.f16_dot if stored is F16 else super().dot(stored)


def test_activations_are_packed_for_the_dot_that_reads_them(monkeypatch):
    rounding = OwnF16Dot("bf16-activations", f16_dot=Dot(lhs=BF16))
    monkeypatch.setattr(host, "active_target", lambda: rounding)
    x, weights = normal(7, 200, dtype="bf16"), mlp_weights(200, 70, "f16")
    assert_close(octavo.MLP(*weights)(x), reference.mlp(x, *weights), "bf16")


def test_a_dot_that_would_misread_the_panels_is_refused():
    with pytest.raises(AssertionError, match="takes 2 neighbours, but f16 interleaves 1"):
        project.assembly(OwnF16Dot("f16-pairs", f16_dot=Dot(depth=2)), F16)


@each_dtype
def test_a_nan_stays_in_its_own_row_and_call(target, dtype):
    mlp, x = octavo.MLP(*mlp_weights(33, 35, dtype)), normal(4, 33)
    expected = mlp(x)
    octavo.MLP(*mlp_weights(128, 128, dtype))(np.full((9, 128), np.nan, np.float32))  # poisons the workspace
    x[1, 5] = np.nan
    assert np.isnan(mlp(x)[1]).all()
    assert_same_bits(mlp(x)[[0, 2, 3]], expected[[0, 2, 3]])


def test_a_copy_outlives_the_original_and_nothing_with_addresses_is_pickled():
    twin = copy.deepcopy(octavo.Linear(normal(900, 4000)))
    assert_close(twin(normal(4000)), reference.linear(normal(4000), normal(900, 4000)))
    for owner in twin, octavo.KVCache(1, 1, 8, 64):
        with pytest.raises(TypeError, match="addresses"):
            pickle.dumps(owner)


def test_any_leading_axes_and_strides():
    x, weight = normal(40, 3, 5).T[::-1], normal(40, 70).T
    assert_close(octavo.Linear(weight)(x), reference.linear(x, weight))
    assert_close(octavo.Linear(tensor(weight))(tensor(x[0, 0])), reference.linear(x[0, 0], weight))


@pytest.mark.every_device
def test_weights_are_rounded_to_the_dtype_that_is_asked_for():
    weight = normal(9, 9).astype(float)
    assert_same_bits(octavo.Linear(weight, dtype="f16")(np.eye(9, dtype=np.float32)).T, np.float32(np.float16(weight)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: octavo.Linear(normal(4)), "weight has shape"),
        (lambda: octavo.Linear(normal(0, 4)), "weight has shape"),
        (lambda: octavo.Linear(np.ones((4, 4), int)), "weight has dtype"),
        (lambda: octavo.Linear(normal(4, 5), normal(5)), "bias has shape"),
        (lambda: octavo.Linear(normal(4, 5), dtype="q3"), "dtype must be"),
        (lambda: octavo.Linear(normal(4, 5, scale=1e6), dtype="f16"), "too large"),
        (lambda: octavo.Linear(normal(4, 5))(normal(2, 4)), "5 inputs"),
        (lambda: octavo.MLP(normal(4, 5), normal(5, 4), normal(5, 4)), "up has shape"),
        (lambda: octavo.MLP(normal(4, 5), normal(4, 5), normal(4, 5)), "down has shape"),
        (lambda: octavo.MLP(normal(4, 5), normal(4, 5, dtype="f16"), normal(5, 4)), "dtype="),
        (lambda: octavo.MLP(*mlp_weights(4, 4, "f32"), "tanh"), "activation"),
    ],
)
@pytest.mark.every_device
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_layer_does_not_keep_the_arrays_of_its_last_call():
    linear, x = octavo.Linear(normal(8, 16)), normal(3, 16)
    watched = weakref.ref(x), weakref.ref(linear(x))
    del x
    assert [each() for each in watched] == [None, None]
