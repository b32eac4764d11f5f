import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.numbers import DTYPES, assert_close, assert_same_bits, error, guarded, normal, tensor
from torch.nn import functional

import octavo
from octavo import reference

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_shape = pytest.mark.parametrize("shape", [(1,), (0, 8), (3, 17), (2, 3, 576), (300, 1025), (131072,)])


@each_dtype
@each_shape
def test_rms_norm(target, dtype, shape):
    x, weight = guarded(normal(*shape, dtype=dtype, scale=300)), guarded(normal(shape[-1], dtype="bf16", seed=1))
    expected = reference.rms_norm(x, weight, 0.5)
    assert_close(octavo.rms_norm(x, weight, 0.5, out=x), expected, dtype)


@each_dtype
@pytest.mark.parametrize("width", [576, 8192])
def test_rms_norm_errs_at_most_twice_as_much_as_torch(target, dtype, width):
    x, weight = normal(64, width, dtype=dtype), normal(width, dtype=dtype)
    exact, theirs = reference.rms_norm(x, weight), functional.rms_norm(tensor(x), [width], tensor(weight), 1e-6)
    assert error(octavo.rms_norm(x, weight), exact) <= 2 * error(theirs, exact)


@each_dtype
@each_shape
@pytest.mark.every_device
def test_add_is_correctly_rounded(target, dtype, shape):
    x = guarded(normal(*shape, dtype=dtype), "start")
    for y in normal(*shape, dtype=dtype, seed=1), normal(shape[-1]), normal(*shape[:-1], 1, dtype="f16"):
        assert_same_bits(octavo.add(x, guarded(y)), (np.float32(x) + np.float32(y)).astype(x.dtype))


@pytest.mark.every_device
def test_adding_a_multiple():
    x, y = normal(5, 70), normal(70, seed=1)
    assert_close(octavo.add(x, y, scale=-0.22), reference.add(x, y, -0.22))
    with pytest.raises(ValueError, match="scale"):
        octavo.add(x, y, scale=np.inf)


@pytest.mark.every_device
def test_adding_rows_without_columns():
    assert octavo.add(normal(3, 0), normal(0)).shape == (3, 0)


@given(data=st.data(), dtype=st.sampled_from(list(DTYPES)), interleaved=st.booleans(), dim=st.integers(1, 140))
@pytest.mark.every_device
def test_rope(target, data, dtype, interleaved, dim):
    tokens, heads, pairs = (data.draw(st.integers(*bounds)) for bounds in ((0, 90), (1, 5), (0, dim // 2)))
    x, angles = guarded(normal(tokens, heads, dim, dtype=dtype)), normal(90, pairs, scale=9)
    index = data.draw(st.sampled_from([None, np.int32, np.int64]))
    positions = index and guarded(np.random.default_rng(0).integers(90, size=2 * tokens, dtype=index))[::2]
    tables = guarded(np.cos(angles)), guarded(np.sin(angles), "start"), positions
    expected = reference.rope(x, *tables, interleaved=interleaved)
    assert_close(octavo.rope(x, *tables, interleaved=interleaved, out=x), expected, dtype)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.every_device
def test_rope_keeps_a_nan_within_its_pair(target, interleaved):
    x = normal(1, 1, 12)
    x[..., 3] = np.nan
    out = octavo.rope(x, normal(1, 4), normal(1, 4), interleaved=interleaved)
    assert np.flatnonzero(np.isnan(out)).tolist() == ([2, 3] if interleaved else [3, 7])


@pytest.mark.parametrize("position", [-1, 4, 1 << 32])
@pytest.mark.every_device
def test_rope_checks_every_position_before_it_writes(position):
    x = normal(3, 1, 8)
    with pytest.raises(ValueError, match=f"token 2 is at {position}, but cos and sin have 4 rows"):
        octavo.rope(x, normal(4, 4), normal(4, 4), np.array([0, 1, position]), out=x)
    assert_same_bits(x, normal(3, 1, 8))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (octavo.rms_norm, (normal(2, 8), normal(7)), "weight has shape"),
        (octavo.rms_norm, (normal(2, 8), normal(8), -1), "eps"),
        (octavo.rms_norm, (normal(131073), normal(131073)), "131,072"),
        (octavo.add, (normal(2, 8), normal(3, 8)), "does not broadcast"),
        (octavo.rope, (normal(2, 8), normal(2, 4), normal(2, 4)), "x has shape"),
        (octavo.rope, (normal(2, 1, 8), normal(2, 8), normal(2, 8)), "at most dim / 2"),
        (octavo.rope, (normal(2, 1, 8), normal(2, 4), normal(2, 3)), "sin has shape"),
        (octavo.rope, (normal(3, 1, 8), normal(2, 4), normal(2, 4)), "have 2 rows"),
        (octavo.rope, (normal(2, 1, 8), normal(2, 4), normal(2, 4), normal(2)), "positions has dtype"),
    ],
)
@pytest.mark.every_device
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(*arguments)
