"""The ops inside torch.compile, against the same calls outside it."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import octavo
from octavo.compat import flash_attn
from octavo.compat.transformers import patch

NO_COMPILER = pytest.mark.skipif(not shutil.which("g++"), reason="torch's default back end needs a C++ compiler")
BACKENDS = ["aot_eager", pytest.param("inductor", marks=NO_COMPILER)]


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_whole_layer_is_one_graph_that_serves_every_step(backend):
    qkv, router = octavo.Linear(torch.randn(96, 32), dtype="q8_0"), octavo.Linear(torch.randn(4, 32))
    mlp, moe = octavo.MLP(*torch.randn(3, 32, 32)), octavo.MoE(*torch.randn(3, 4, 32, 32))
    gains, (cos, sin), sparse = torch.randn(32), torch.randn(2, 999, 8), octavo.Sparse(0.5)

    def layer(x, cache, number, step):
        q, k, v = qkv(octavo.rms_norm(x + 1, gains, eps=0.1)).view(-1, 3, 2, 16).unbind(1)
        octavo.rope(q, cos, sin, step.positions, out=q)
        cache.write(number, k, v * 2, step)
        out, lse = octavo.attention(q, cache, number, step, scale=0.01, sparse=sparse, return_lse=True)
        merged = octavo.merge_states([out, v], [lse, -lse])[0].flatten(1)
        return octavo.add(x, moe(merged, *octavo.route(router(x), 2), add=mlp(x)), scale=0.5)

    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    caches = [octavo.KVCache(4, 2, 16, 999) for _ in range(2)]
    sequences = [cache.new_sequence() for cache in caches]
    for count in 700, 9, 5, 1, 1:
        x, steps = (
            torch.randn(count, 32),
            [cache.extend([own], [count]) for cache, own in zip(caches, sequences, strict=True)],
        )
        for number in 2, 3:
            with torch.compiler.set_stance("fail_on_recompile" if count in (9, 5) else "default"):
                assert_equal(compiled(x, caches[0], number, steps[0]), layer(x, caches[1], number, steps[1]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_callers_pages_are_written_in_place(backend):
    def use(q, k, keys, values, table):
        octavo.append_tokens(k, -k, keys, values, table, [5], "vllm", query_lengths=[5])
        octavo.copy_pages([keys, values], [1], [0])
        octavo.write_slots(k[:1] * 2, k[:1], keys, values, [3], "vllm")
        out = octavo.paged_attention(q, keys, values, table - 1, [5], "vllm", window=(3, 0))
        return out, *octavo.read_slots(keys, values, range(2, 5), "vllm"), keys.sum()

    given = torch.randn(1, 4, 16), torch.randn(5, 2, 16), torch.zeros(2, 2, 4, 16, 4), torch.zeros(2, 2, 16, 16)
    ours, theirs = ([*map(torch.clone, given), torch.tensor([[1]])] for _ in range(2))
    torch.testing.assert_close(torch.compile(use, backend=backend, fullgraph=True)(*ours), use(*theirs))
    assert_equal(ours, theirs)


def test_one_graph_serves_every_cache_and_layer():
    def use(layer, cache, step, x):
        cache.write(0, layer(x), x, step)
        return octavo.attention(x, cache, 0, step)

    compiled, x = torch.compile(use, backend="aot_eager", fullgraph=True), torch.randn(3, 2, 16)
    for stance in "default", "fail_on_recompile":
        layer, cache = octavo.Linear(torch.randn(16, 16)), octavo.KVCache(1, 2, 16, 64)
        step = cache.extend([cache.new_sequence()], [3])
        with torch.compiler.set_stance(stance):
            assert_equal(compiled(layer, cache, step, x), use(layer, cache, step, x))


def test_everything_else_runs_outside_the_graph():
    def use(q):
        cache = octavo.KVCache(1, 2, 16, 99)
        step = cache.extend([cache.new_sequence()], [len(q)])
        cache.write(0, q * 2, q, step)
        flash = flash_attn.flash_attn_func(q[None], q[None], q[None] + 1)
        return octavo.attention_scores(q, cache, 0, step) + 1, octavo.Linear(q[0])(q), flash

    q = torch.randn(70, 2, 16)
    assert_equal(torch.compile(use, backend="aot_eager")(q), use(q))


def test_a_bad_argument_is_still_named():
    with pytest.raises(ValueError, match="weight has shape"):
        torch.compile(octavo.rms_norm, backend="aot_eager", fullgraph=True)(torch.ones(2, 4), torch.ones(5))


def test_a_patched_model_may_be_compiled(tiny_model):
    model, ids = patch(AutoModelForCausalLM.from_pretrained(tiny_model)), torch.tensor([[5, 6, 7]])
    with torch.no_grad():
        assert_equal(torch.compile(model, backend="aot_eager")(ids).logits, model(ids).logits)
