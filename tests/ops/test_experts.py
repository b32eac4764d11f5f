import numpy as np
import pytest
import torch
from support.blocks import random_blocks, values_of
from support.numbers import assert_close, assert_same_bits, error, guarded, normal, tensor

import octavo
from octavo import reference
from octavo.cpu.linear import experts


def stacked(count=5, hidden=70, inner=33, dtype="f32"):
    gate, up = normal(2, count, inner, hidden, dtype=dtype, scale=hidden**-0.5)
    return gate, up, normal(count, hidden, inner, dtype=dtype, scale=inner**-0.5)


def choices(tokens, count=5, each=3):
    return np.random.default_rng(tokens).integers(-1, count, (tokens, each)), normal(tokens, each)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("tokens", [0, 1, 7, 700])
def test_it_matches_the_reference(target, dtype, tokens):
    weights, x, chosen = stacked(dtype=dtype), guarded(normal(tokens, 70, dtype=dtype)), choices(tokens)
    expected = reference.moe(x, *weights, *chosen) + x
    assert_close(octavo.MoE(*weights)(x, *map(guarded, chosen), add=x, out=x), expected, dtype)


@pytest.mark.parametrize("names", [("q4_k", "q4_k", "q6_k"), ("q8_0", "q4_0", "q8_0")])
def test_quantised_experts(target, names):
    given = [random_blocks(name, 5, 256, 256, seed=seed) for seed, name in enumerate(names)]
    x, chosen = normal(40, 256), choices(40)
    expected = reference.moe(x, *map(values_of, given, names), *chosen, "relu")
    assert error(octavo.MoE(*given, "relu", names)(x, *chosen), expected) < 0.02 * expected.std()


def test_bits_do_not_depend_on_batch_mates_chunks_or_threads(use_threads, monkeypatch):
    moe, x, (ids, weights) = octavo.MoE(*stacked()), normal(600, 70), choices(600)
    expected = moe(x, ids, weights)
    monkeypatch.setattr(experts, "_CHUNK_BYTES", 100_000)
    for threads, count in (1, 1), (3, 2), (5, 599):
        use_threads(threads)
        assert_same_bits(moe(x[-count:], np.int32(ids[-count:]), weights[-count:]), expected[-count:])


def test_a_skipped_choice_adds_nothing_and_other_experts_are_not_read():
    weights, x = stacked(), normal(2, 70)
    for weight in weights:
        weight[1:] = np.nan
    moe = octavo.MoE(*weights)
    moe(np.full((9, 70), np.nan, np.float32), *choices(9))  # poisons the workspace
    out = moe(x, [[0, -1], [-5, -1]], np.float32([[2, np.nan], [1, 1]]))
    assert_close(out[0], 2 * reference.mlp(x[0], *(weight[0] for weight in weights)))
    assert not out[1].any()
    assert not moe(x, [[-1], [-1]], np.ones((2, 1))).any()


def test_a_replay_routes_afresh_and_checks_the_ids():
    weights, (x, out), logits, chosen = stacked(), normal(2, 4, 70), normal(4, 5), choices(4, each=2)
    with octavo.Graph() as routing:
        octavo.route(logits, 2, out=chosen)
    with octavo.Graph() as mixing:
        octavo.MoE(*weights)(x, *chosen, out=out)
    logits *= -1
    routing.replay()
    mixing.replay()
    assert_close(out, expected := reference.moe(x, *weights, *reference.route(logits, 2)))
    chosen[0][3, 1] = 5
    with pytest.raises(ValueError, match="token 3 chooses 5, but there are 5 experts"):
        mixing.replay()
    assert_close(out, expected)


@pytest.mark.parametrize("normalise", [True, False])
def test_routing_is_that_of_torch(target, normalise):
    logits = tensor(normal(2, 150, 37, scale=4))
    ids, weights = octavo.route(logits, 8, normalise=normalise)
    expected, expected_ids = logits.softmax(-1).topk(8)
    assert torch.equal(ids, expected_ids)
    assert_close(weights, expected / expected.sum(-1, keepdim=True) if normalise else expected)


def test_a_nan_row_gets_valid_ids_and_harms_no_other():
    logits = normal(4, 6)
    logits[1], logits[2, 1:] = np.nan, -np.inf
    ids, weights = octavo.route(logits, 3)
    assert ids[1:3].tolist() == [[0, 1, 2]] * 2 and np.isnan(weights[1]).all() and weights[2].tolist() == [1, 0, 0]
    assert_close(weights[::3], reference.route(logits[::3], 3)[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda moe: moe(normal(2, 70), *choices(3)), "expert_ids has shape"),
        (lambda moe: moe(normal(2, 70), choices(2)[0], normal(2, 2)), "weights has shape"),
        (lambda moe: moe(normal(2, 70), normal(2, 3), normal(2, 3)), "expert_ids has dtype"),
        (lambda moe: moe(normal(2, 70), *choices(2), add=normal(70)), "add has shape"),
        (lambda moe: octavo.MoE(*stacked()[:2], stacked(4)[2]), "down has shape"),
        (lambda moe: octavo.MoE(*(weight[0] for weight in stacked())), "experts, out, in"),
        (lambda moe: octavo.route(normal(2, 3), 4), "choices must be from 1 to 3"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(octavo.MoE(*stacked()))
