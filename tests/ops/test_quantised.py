"""Layers on ggml's types, against the gguf package."""

import gguf
import numpy as np
import pytest
from support.blocks import TYPES, random_blocks, values_of
from support.numbers import assert_close, assert_same_bits, error, guarded, normal, tensor

import octavo
from octavo import reference
from octavo.ggml import QUANTISABLE

each_type = pytest.mark.parametrize("name", TYPES)


def whole_numbers(run, *shape):
    """Activations that lose nothing in eight bits, if each run has a scale."""
    x = np.random.default_rng(shape).integers(-127, 128, shape).astype(np.float32)
    x[..., 1::2] = np.clip(x[..., 1::2], -127 - x[..., ::2], 127 - x[..., ::2])  # as one kind of dot needs
    x[..., ::run], x[..., 1::run] = 127, -9
    return x * np.repeat(2.0 ** np.arange(shape[-1] // run) % 7, run).astype(np.float32)


@each_type
def test_packing_changes_no_weight_and_adds_under_a_twentieth(name):
    blocks = random_blocks(name, 1100, 768)
    panels = octavo.Linear(blocks, dtype=name.upper()).weights
    np.testing.assert_array_equal(panels.rows(np.arange(1100)), values_of(blocks, name), strict=True)
    assert panels.memory.nbytes / 1152 <= 1.05 * blocks.nbytes / 1100


@each_type
def test_products_are_exact_and_do_not_depend_on_batch_mates(target, name):
    inputs, run = (768, 128) if TYPES[name].block > 32 else (416, 32)
    blocks, bias, x = random_blocks(name, 131, inputs), normal(131), whole_numbers(run, 250, inputs)
    linear = octavo.Linear(blocks, bias, dtype=name)
    assert_close(out := linear(guarded(x)), reference.linear(x, values_of(blocks, name), bias))
    assert_same_bits(linear(x[-1:]), out[-1:])


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q5_1", "q6_k", "iq4_nl"])
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_codes_never_saturate(target, name, byte):
    blocks = random_blocks(name, 3, 256).reshape(3, -1, TYPES[name].ggml_bytes)
    blocks[..., slice(192) if name == "q6_k" else slice(2 + 2 * TYPES[name].has_minimum, None)] = byte
    x, blocks = np.float32([[127], [-127]]).repeat(256, 1), blocks.reshape(3, -1)
    assert_close(octavo.Linear(blocks, dtype=name)(x), reference.linear(x, values_of(blocks, name)))


@pytest.mark.parametrize("name", ["q4_1", "q4_k"])
def test_sums_of_activations_do_not_overflow_and_a_nan_stays_in_its_row(target, name):
    blocks, x = random_blocks(name, 9, 256), np.float32([[3000], [1e-35], [0], [1]]).repeat(256, 1)
    x[3, 77] = np.nan
    out = octavo.Linear(blocks, dtype=name)(x)
    assert_close(out[:3], reference.linear(x[:3], values_of(blocks, name)))
    assert np.isnan(out[3]).all()


@each_type
def test_error_is_close_to_that_of_ggmls_rounding_of_the_activations(target, name):
    blocks, x = random_blocks(name, 200, 1024), normal(30, 1024)
    rounded = values_of(gguf.quantize(x, gguf.GGMLQuantizationType.Q8_0), "q8_0")
    if TYPES[name].block == 256:  # Q8_K, which the gguf package cannot write
        steps = np.abs(x).reshape(30, -1, 256).max(-1).repeat(256, 1) / 127
        rounded = np.round(x / steps) * steps
    theirs, exact = (reference.linear(each, values_of(blocks, name)) for each in (rounded, x))
    bound = 1.35 if TYPES[name].signed and target.byte_dot(None, 8).bounds_pairs else 1.02
    assert error(octavo.Linear(blocks, dtype=name)(x), exact) <= bound * error(theirs, exact)


@pytest.mark.parametrize("name", ["q8_0", "iq4_nl", "iq4_xs"])
def test_no_pair_of_activations_saturates_against_the_largest_weights(target, name):
    blocks = random_blocks(name, 1, 256).reshape(-1, TYPES[name].ggml_bytes)
    blocks[:, 8 if name == "iq4_xs" else 2 :] = 0x7F if name == "q8_0" else 0xFF
    first = np.arange(0, 128, 0.125, dtype=np.float32)[:, None]
    x, weights = np.tile(np.hstack([first, 128 - first]), 128), values_of(blocks.reshape(1, -1), name)
    worst = np.abs(weights).sum() / 2  # if every number moved by half a step
    np.testing.assert_allclose(octavo.Linear(blocks.reshape(1, -1), dtype=name)(x), x @ weights.T, atol=1.01 * worst)


@pytest.mark.parametrize("name", QUANTISABLE)
def test_floats_are_quantised_as_ggml_does(name):
    weight = normal(70, 96, dtype="bf16")
    expected = values_of(gguf.quantize(np.float32(weight), gguf.GGMLQuantizationType[name.upper()]), name)
    np.testing.assert_array_equal(octavo.Linear(tensor(weight), dtype=name).weights.rows(np.arange(70)), expected)


@pytest.mark.parametrize(
    "names", [("q4_k", "q4_k", "q6_k"), ("q8_0", "q4_0", "bf16"), ("f16", "iq4_nl", "q5_1"), ("bf16", "f32", "f16")]
)
def test_types_mix_freely_in_an_mlp(target, names):
    inner = 256 if "q6_k" in names else 160
    shapes, x, biases = [(inner, 512), (inner, 512), (70, inner)], normal(250, 512), {"up_bias": normal(inner)}
    given = [
        random_blocks(name, *shape, seed=seed) if name in TYPES else normal(*shape, dtype=name, seed=seed, scale=0.05)
        for seed, (name, shape) in enumerate(zip(names, shapes, strict=True))
    ]
    weights = [values_of(weight, name) if name in TYPES else weight for weight, name in zip(given, names, strict=True)]
    expected = reference.mlp(x, *weights, "gelu", **biases)
    assert error(octavo.MLP(*given, "gelu", names, **biases)(x), expected) < 0.02 * expected.std()


@pytest.mark.parametrize(
    ("weight", "dtype", "message"),
    [
        (normal(4, 40), "q8_0", "40 inputs, which q8_0's blocks of 32 do not divide"),
        (np.zeros((4, 140), np.uint8), "q4_k", "140 bytes, but a q4_k block has 144"),
        (normal(4, 256), "q4_k", "can be quantised to q4_0"),
        (np.zeros((4, 34), np.uint8), None, "weight has dtype uint8"),
        (np.zeros((4, 34), np.uint8), "iq2_xxs", "dtype must be one of .* not 'iq2_xxs'"),
        (np.full((4, 32), np.nan), "q4_0", "NaN"),
        (np.full((4, 32), 1e9), "q8_0", "too large"),
    ],
)
def test_bad_weights_are_named(weight, dtype, message):
    with pytest.raises((ValueError, TypeError), match=message):
        octavo.Linear(weight, dtype=dtype)
