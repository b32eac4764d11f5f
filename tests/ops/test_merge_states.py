import numpy as np
import pytest
from support.batches import Batch
from support.numbers import DTYPES, assert_close, assert_same_lse, assert_same_state, guarded, normal

import octavo
from octavo import reference


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7,), (0, 3, 16), (300, 3, 129), (50, 19, 48)])
def test_it_matches_the_reference(target, dtype, shape):
    outputs = [guarded(normal(*shape, dtype=dtype, seed=seed)) for seed in range(3)]
    lses = [guarded(normal(*shape, seed=seed, scale=30)[..., 0]) for seed in range(3)]
    (out, lse), (expected, expected_lse) = octavo.merge_states(outputs, lses), reference.merge_states(outputs, lses)
    assert_close(out, expected, dtype)
    assert_same_lse(lse, np.asarray(expected_lse))


@pytest.mark.every_device
def test_two_halves_of_the_keys_make_the_whole(target):
    batch = Batch.random([700], [9])
    q, first = batch.queries(4, scale=3), np.arange(700) < 300
    halves = batch.attend(q, mask=first), batch.attend(q, mask=~first)
    merged = octavo.merge_states(*zip(*halves, strict=True), out=halves[1][0])
    assert_same_state(merged, batch.expected(q))


@pytest.mark.parametrize("dtype", DTYPES)
def test_strides_change_no_bits(dtype):
    outputs, lses = normal(3, 9, 20, 32, dtype=dtype), normal(3, 9, 20)
    plain, strided = (octavo.merge_states(each, lses)[0] for each in (outputs, np.asfortranarray(outputs)))
    assert plain.tobytes() == strided.tobytes()


@pytest.mark.every_device
@pytest.mark.parametrize("width", [1, 16])
def test_empty_states_add_nothing(target, width):
    outputs = np.float32([[[0], [np.nan]], [[0], [3]]]).repeat(width, axis=-1)
    out, lse = octavo.merge_states(outputs, np.float32([[-np.inf, -np.inf], [-np.inf, 2]]))
    assert (out.tolist(), lse.tolist()) == ([[0] * width, [3] * width], [-np.inf, 2])


@pytest.mark.parametrize(
    ("outputs", "lses", "message"),
    [
        ([], [], "at least 1"),
        ([normal(2, 8)] * 2, [normal(2)], "2 and 1"),
        ([normal(2, 8), normal(2, 9)], [normal(2)] * 2, "one of outputs"),
        ([normal(2, 8)], [normal(3)], "one of lses"),
        ([normal(2, 8)] * 32769, [normal(2)] * 32769, "number of outputs must be from 1 to 32,768"),
    ],
)
@pytest.mark.every_device
def test_bad_shapes(outputs, lses, message):
    with pytest.raises(ValueError, match=message):
        octavo.merge_states(outputs, lses)
