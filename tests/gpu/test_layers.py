import numpy as np
import pytest
import torch
from support.gpu import on_device
from support.numbers import DTYPES, assert_close, assert_same_lse, guarded, normal

import octavo
from octavo import reference

pytestmark = pytest.mark.gpu
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


@each_dtype
@pytest.mark.parametrize("x_dtype", DTYPES)
@pytest.mark.parametrize("tokens", [0, 5])
def test_linear_in_place(dtype, x_dtype, tokens):
    x, weight, bias = normal(2, tokens, 70, dtype=x_dtype), normal(70, 70, dtype=dtype), normal(70)
    expected = reference.linear(x, weight, bias)
    assert_close(octavo.Linear(weight, bias)(x, out=x), expected, "bf16" if dtype == "bf16" else x_dtype)


@each_dtype
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_mlp(dtype, activation):
    x, (gate, up, down) = normal(3, 64, dtype=dtype), normal(3, 1100, 64, dtype=dtype, scale=0.1)
    weights, biases = (gate, up, down.T), {"gate_bias": normal(1100), "down_bias": normal(64)}
    assert_close(octavo.MLP(*weights, activation, **biases)(x), reference.mlp(x, *weights, activation, **biases), dtype)


def test_a_layer_keeps_its_own_weights_and_needs_no_gradients():
    weight, x = torch.nn.Parameter(on_device(normal(8, 8))), on_device(normal(8, 3)).T
    linear, expected, frame = octavo.Linear(weight), x @ weight.T, torch.zeros(8, 6)
    weight.data.zero_()
    linear(x, out=frame.T[::2])
    torch.testing.assert_close(frame.T[::2], expected)
    assert not frame.T[1::2].any()


@each_dtype
@pytest.mark.parametrize("shape", [(1,), (0, 8), (2, 3, 576), (2, 5000)])
def test_rms_norm(dtype, shape):
    x, weight = guarded(normal(*shape, dtype=dtype, scale=300)), guarded(normal(shape[-1], dtype="bf16", seed=1))
    expected = reference.rms_norm(x, weight, 0.5)
    assert_close(octavo.rms_norm(x, weight, 0.5, out=x), expected, dtype)


@each_dtype
@pytest.mark.parametrize("shape", [(7,), (0, 3, 16), (3, 2, 600)])
def test_merge_states(dtype, shape):
    outputs = [guarded(normal(*shape, dtype=dtype, seed=seed)) for seed in range(3)]
    lses = [guarded(normal(*shape, seed=seed, scale=30)[..., 0]) for seed in range(3)]
    (out, lse), (expected, expected_lse) = octavo.merge_states(outputs, lses), reference.merge_states(outputs, lses)
    assert_close(out, expected, dtype)
    assert_same_lse(lse, np.asarray(expected_lse))
