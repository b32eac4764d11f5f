import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.batches import Batch, scrambled_cache
from support.numbers import assert_close, assert_same_bits, assert_same_state, normal

import octavo
from octavo import Sparse

SCOPES = ["layer", "kv_head", "q_head"]


def batch_of(lengths, counts, dtype="f32", dim=24, **options):
    k, v = ([normal(n, 2, dim, dtype="f16", seed=2 * s + side) for s, n in enumerate(lengths)] for side in (0, 1))
    return Batch(k, v, counts, dtype, **options)


def chosen(batch, number=0):
    return batch.cache.chosen_pages(1, batch.sequences[number])


def mask_of(batch, heads):
    """[tokens, heads, keys]: the keys in the pages that were chosen."""
    pages, rows = np.arange(max(map(len, batch.keys))) // batch.cache.page_size, []
    for number, count in enumerate(batch.counts):
        own = np.array([np.isin(pages, row) for row in chosen(batch, number)])
        rows += [own.repeat(heads // len(own), 0)] * count
    return np.array(rows)


def append(cache, sequence, k):
    step = cache.extend([sequence], [len(k)])
    for layer in range(cache.layers):
        cache.write(layer, k, -k, step)
    return step


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(("dtype", "page_size"), [("f32", 16), ("f16", 128), ("int8", 32), ("int4", 64)])
def test_it_is_attention_over_the_chosen_pages_with_every_option(scope, dtype, page_size):
    lengths = [40 * page_size + 3, 0, 33 * page_size, 5, 20 * page_size]
    batch = batch_of(lengths, [1, 0, 3, 1, 9], dtype, page_size=page_size)
    q, sparse = batch.queries(6, scale=2), Sparse(0.25, scope=scope, first=1, local=0, max_queries=3)
    mask, options = normal(14, 6, max(lengths)) < 1, {"alibi_slopes": normal(6) / 999, "sinks": normal(6), "softcap": 9}
    actual = batch.attend(q, sparse=sparse, mask=mask, **options)
    expected = batch.attend(q, mask=mask & mask_of(batch, 6), **options)
    assert_same_state(actual, expected, "f32" if dtype[0] == "f" else "f16")
    head_groups = [1, 2, 6][SCOPES.index(scope)]
    assert [chosen(batch, n).shape for n in (0, 2, 3, 4)] == [(head_groups, count) for count in (11, 9, 1, 20)]
    assert (chosen(batch)[:, [0, -1]] == [0, 40]).all()
    assert (np.diff(chosen(batch)) > 0).all()


@pytest.mark.parametrize("dtype", ["bf16", "int4"])
@pytest.mark.parametrize("sparse", [Sparse(1), Sparse(tokens=1500), Sparse(0.1, dense_layers=2)], ids=str)
def test_a_budget_that_covers_everything_is_dense(dtype, sparse):
    batch = batch_of([1500, 70], [1, 1], dtype)
    assert_same_bits(batch.attend(q := batch.queries(4), sparse=sparse)[0], batch.attend(q)[0])
    assert (chosen(batch) == np.arange(24)).all()


def test_a_window_is_dense():
    batch = batch_of([1500], [1])
    q = batch.queries(4)
    assert_same_bits(batch.attend(q, window=900, sparse=Sparse())[0], batch.attend(q, window=900)[0])


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_the_default_finds_a_needle_for_each_head(target, dtype):
    (k, v), q = normal(2, 6000, 2, 40), normal(1, 4, 40)
    k[..., ::10] += 300
    for head, position in enumerate([700, 2345, 4100, 5555]):
        k[position, head // 2] += 4 * q[0, head]
    batch = Batch([k], [v], [1], dtype)
    assert_close(batch.attend(q, sparse=Sparse())[0], batch.attend(q)[0], "bf16")
    assert {10, 36} < set(chosen(batch)[0])
    assert {64, 86} < set(chosen(batch)[1])


def test_rescoring_every_page_holds_nearly_as_much_attention_as_the_best_choice():
    batch = batch_of([8000], [1], "f16", dim=64)
    q = batch.queries(8, scale=3)
    batch.attend(q, sparse=Sparse(rescore=8))
    masses = octavo.attention_scores(q, batch.cache, 1, batch.step)[0].reshape(2, 4, -1).sum(1)
    best = np.sort(masses[:, 1:-1])[:, -14:].sum() + masses[:, [0, -1]].sum()
    assert np.take_along_axis(masses, chosen(batch), 1).sum() > 0.95 * best


def test_a_page_that_mattered_lately_is_found_though_its_anchor_hides_it():
    (k, [plain, hidden]), found = (normal(6400, 1, 64), normal(2, 1, 1, 64)), []
    k[3200:3264] += 2 * plain[0] - hidden[0]
    k[3210] = 2 * hidden[0] + 2 * plain[0]
    for sparse in Sparse(), Sparse(recall=False):
        cache = octavo.KVCache(1, 1, 64, 8192)
        append(cache, parent := cache.new_sequence(), k)
        for q in plain, -plain, -plain:
            octavo.attention(q, cache, 0, append(cache, parent, k[:1]), sparse=sparse)
        step = append(cache, child := cache.fork(parent), k[:1])
        assert_same_bits(*(octavo.attention(hidden - plain / 2, cache, 0, step, sparse=sparse) for _ in range(2)))
        found.append(50 in cache.chosen_pages(0, child))
    assert found == [True, False]


def anchor_scores(anchor, q, pages, importance):
    """[heads, pages], as KTransformers defines them, from keys [pages, tokens, heads, dim]."""
    best = np.argsort(-importance.T.reshape(pages.shape[:3]), 1)[:, :2, :, None]
    anchors = {
        "mean": [pages.mean(1)],
        "max": [pages.max(1)],
        "quest": [pages.max(1), pages.min(1)],
        "fixed": [pages[:, :: pages.shape[1] // 2].mean(1)],
        "dynamic": [np.take_along_axis(pages, best, 1).mean(1)],
    }
    return np.max([q * each for each in anchors[anchor]], 0).sum(-1).T


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("anchor", ["mean", "max", "quest", "fixed", "dynamic"])
@pytest.mark.parametrize("page_size", [16, 128])
def test_each_anchor_picks_the_best_pages_by_its_definition(anchor, scope, page_size):
    batch, importance = batch_of([50 * page_size + 1], [1], page_size=page_size), normal(4, 50 * page_size)
    q = batch.queries(4)
    sparse = Sparse(tokens=9 * page_size, first=0, local=0, anchor=anchor, anchor_keys=2, scope=scope)
    batch.cache.set_importance(1, batch.sequences[0], importance, replace(sparse, anchor="dynamic"))
    batch.attend(q, sparse=sparse)
    pages = np.float64(batch.keys[0][:-1]).reshape(50, page_size, 2, -1).repeat(2, 2)
    scores = anchor_scores(anchor, q[0], pages, importance).reshape(len(chosen(batch)), -1, 50).sum(1)
    np.testing.assert_allclose(
        np.sort(np.take_along_axis(scores, chosen(batch)[:, :-1], 1)), np.sort(scores)[:, -8:], atol=0.02
    )


def test_a_shortlist_narrows_the_prompts_pages_and_follows_a_fork():
    cache, importance, sparse = octavo.KVCache(1, 2, 24, 2048), np.zeros((4, 1280)), Sparse(tokens=448, shortlist=0.2)
    append(cache, parent := cache.new_sequence(), normal(1281, 2, 24))
    importance[:2, 200:400], importance[2:, 520:760] = 1, 1
    cache.set_importance(0, parent, importance, sparse)
    child = cache.fork(parent)
    octavo.attention(normal(1, 4, 24), cache, 0, append(cache, child, normal(1, 2, 24)), sparse=sparse)
    assert cache.chosen_pages(0, child).tolist() == [[0, 3, 4, 5, 6, 19, 20], [0, 8, 9, 10, 11, 19, 20]]


def test_choices_are_reused_across_layers_and_tokens_and_no_page_is_dropped():
    cache = scrambled_cache(4, 2, 24, 2048, "f32", page_size=16)
    sparse = Sparse(0.2, first=1, local=1, layer_step=2, token_step=3, dense_layers=1)
    append(cache, sequence := cache.new_sequence(), normal(798, 2, 24))
    history = []
    for token in range(4):
        step = append(cache, sequence, normal(1, 2, 24))
        for layer in range(4):
            octavo.attention(normal(1, 4, 24, seed=4 * token + layer), cache, layer, step, sparse=sparse)
        history.append([cache.chosen_pages(layer, sequence).tolist() for layer in range(4)])
    dense, first, second, third = history[0]
    assert dense == [list(range(50))]
    assert first == second != third
    assert history[1][1:] == history[0][1:]
    assert history[2][2] == [[*row, 50] for row in first]
    assert history[3][1] != history[2][1]


@given(data=st.data())
def test_summaries_follow_appends_forks_and_cuts(data):
    dtype, numbers = data.draw(st.sampled_from(["f32", "int4"])), np.random.default_rng(0)
    cache = scrambled_cache(1, 1, 8, 2048, dtype, page_size=16)
    sparse = Sparse(tokens=48, first=0, local=0, anchor="mean")
    sequences, q = [cache.new_sequence()], normal(1, 1, 8)
    for _ in range(6):
        sequence = data.draw(st.sampled_from(sequences))
        if data.draw(st.booleans()):
            sequences.append(sequence := cache.fork(sequence))
        cache.truncate(sequence, max(cache.length(sequence) - data.draw(st.sampled_from([0, 5, 70])), 0))
        append(cache, sequence, numbers.standard_normal((data.draw(st.sampled_from([15, 200])), 1, 8), np.float32))
        octavo.attention(q, cache, 0, append(cache, sequence, q), sparse=sparse)
        keys, picks = cache.read(0, sequence)[0], cache.chosen_pages(0, sequence)[0, :-1]
        scores = np.float64(keys[: (len(keys) - 1) // 16 * 16]).reshape(-1, 16, 8).mean(1) @ q[0, 0]
        np.testing.assert_allclose(np.sort(scores[picks]), np.sort(scores)[-2:], atol=0.01)


def test_a_graph_follows_the_length_and_new_sequences():
    cache, q, out = octavo.KVCache(1, 2, 24, 16384, "int8"), normal(2, 4, 24), np.empty((2, 4, 24), np.float32)
    step, k = cache.new_step(2, 2), normal(2, 2, 24)
    with octavo.Graph() as graph:
        cache.write(0, k, k, step)
        octavo.attention(q, cache, 0, step, sparse=Sparse(), out=out)
    for length in 10, 5000, 3007:
        append(cache, sequence := cache.new_sequence(), normal(length, 2, 24))
        cache.extend([sequence], [1], out=step)
        graph.replay()
        assert cache.chosen_pages(0, sequence).shape == (2, -(-(length + 1) // 512))
        assert_same_bits(out[:1], octavo.attention(q[:1], cache, 0, step, sparse=Sparse()))


def test_bits_do_not_depend_on_threads_or_batch_mates(use_threads):
    batch, sparse = batch_of([3000, 9000, 5000], [1, 1, 40]), Sparse()
    together = batch.attend(q := batch.queries(4), sparse=sparse)[0]
    use_threads(5)
    alone = Batch(batch.keys[1:2], batch.values[1:2], [1])
    with octavo.Stream() as stream:
        out = alone.attend(q[1:2], sparse=sparse)[0]
    stream.synchronize()
    assert_same_bits(out, together[1:2])


@pytest.mark.parametrize("sparse", [Sparse(), Sparse(anchor="quest")], ids=["default", "quest"])
def test_a_nan_picks_real_pages_and_harms_no_other_row(sparse):
    batch = batch_of([3000, 3000], [1, 1])
    clean = batch.attend(q := batch.queries(4), sparse=sparse)[0]
    q[0, :2] = np.nan
    out = batch.attend(q, sparse=sparse)[0]
    assert np.isnan(out[0, :2]).all()
    assert_same_bits(out.reshape(8, -1)[2:], clean.reshape(8, -1)[2:])
    assert (np.diff(chosen(batch), prepend=-1, append=47) > 0).all()


def test_values_in_keys():
    cache = octavo.KVCache(1, 1, 40, 4096, value_dim=32, values_in_keys=True)
    k = normal(3000, 1, 40)
    q = normal(1, 3, 40)
    k[1234] += 3 * q[0, 1]
    sequence = cache.new_sequence()
    for part in k[:-1], k[-1:]:
        cache.write(0, part, None, step := cache.extend([sequence], [len(part)]))
    out, [pages] = octavo.attention(q, cache, 0, step, sparse=Sparse()), cache.chosen_pages(0, sequence)
    assert 1234 // 64 in pages
    assert_close(out, octavo.attention(q, cache, 0, step, mask=np.isin(np.arange(3000) // 64, pages)))


def test_the_index_costs_nothing_until_it_is_used():
    batch = batch_of([640], [1], "f16", dim=128)
    assert batch.cache.index_nbytes == 0
    batch.attend(batch.queries(2), sparse=Sparse())
    assert batch.cache.index_nbytes / batch.cache.nbytes == pytest.approx(5 / 32, abs=0.001)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budget": 0}, "budget"),
        ({"budget": 8}, "budget"),
        ({"budget": "all"}, "budget"),
        ({"budget": 0.5, "tokens": 9}, "not both"),
        ({"tokens": 0}, "tokens"),
        ({"anchor": "median"}, "anchor"),
        ({"scope": []}, "scope"),
        ({"local": None}, "local"),
        ({"layer_step": 0}, "layer_step"),
        ({"shortlist": float("nan")}, "shortlist"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Sparse(**settings)


def test_bad_calls_are_named():
    batch = batch_of([900], [1])
    q, [sequence] = batch.queries(4), batch.sequences
    for call, message in [
        (lambda: batch.attend(q, sparse=0.5), "octavo.Sparse"),
        (lambda: batch.attend(q, sparse=Sparse(), mask=np.ones(800, bool)), "mask"),
        (lambda: octavo.attention(q, batch.cache, 0, batch.step, sparse=Sparse()), "written"),
        (lambda: batch.cache.set_importance(1, sequence, normal(4, 901), Sparse()), "at most 900"),
        (lambda: octavo.attention_scores(q, batch.cache, 1, batch.step, by="head"), "by must"),
        (lambda: octavo.attention_scores(q, batch.cache, 1, batch.step, out=q), "no option 'out'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.gpu
def test_a_gpu_refuses():
    batch = batch_of([90], [1])
    with pytest.raises(ValueError, match="only on the CPU"):
        batch.attend(batch.queries(4), sparse=Sparse())


@pytest.mark.parametrize(("dtype", "page_size"), [("f32", 16), ("f32", 192), ("int8", 64)])
def test_attention_scores_are_the_softmaxs_weights(dtype, page_size):
    batch = batch_of([700, 0, 130], [30, 0, 1], dtype, page_size=page_size)
    q, mask = batch.queries(6), normal(31, 6, 700) < 1
    mask[3] = False
    options = {"mask": mask, "sinks": normal(6), "window": 600, "alibi_slopes": normal(6) / 99}
    # With a token's own number as its value, attention gives its weights.
    batch.keys = [batch.cache.read(1, sequence)[0] for sequence in batch.sequences]
    batch.values = [np.eye(len(k), 700)[:, None].repeat(2, 1) for k in batch.keys]
    expected = np.array([part.sum(0) for part in np.split(batch.expected(q, **options)[0], [30, 30])])
    by_token, by_page = (
        octavo.attention_scores(q, batch.cache, 1, batch.step, by=by, **options) for by in ("token", "page")
    )
    assert_close(by_token, expected, "f16")
    assert_close(by_page, np.add.reduceat(expected, np.arange(0, 700, page_size), 2), "f16")


@given(data=st.data())
def test_any_shape_and_settings(data):
    def one_of(*options):
        return data.draw(st.sampled_from(options))

    page_size, kv_heads, group = one_of(16, 32, 64, 192), one_of(1, 3), one_of(1, 2, 7, 30)
    lengths = data.draw(st.lists(st.integers(0, 40 * page_size), min_size=1, max_size=3))
    counts, dims = [min(length, one_of(1, 1, 2, 20)) for length in lengths], (one_of(1, 17, 64, 200), one_of(5, 48))
    k, v = ([normal(length, kv_heads, dim, dtype="f16") for length in lengths] for dim in dims)
    batch = Batch(k, v, counts, one_of("f16", "int8", "int4"), page_size=page_size)
    settings = {"first": one_of(0, 64), "local": one_of(0, 100), "anchor": one_of("blend", "fixed"), "max_queries": 2}
    sparse = Sparse(one_of(0.01, 0.3, 0.9), rescore=one_of(1, 2.5, 99), scope=one_of(*SCOPES), **settings)
    out = batch.attend(q := batch.queries(kv_heads * group), sparse=sparse)[0]
    batch.keys, batch.values = zip(*(batch.cache.read(1, sequence) for sequence in batch.sequences), strict=True)
    if len(q):
        expected = batch.expected(q, mask=mask_of(batch, kv_heads * group))[0]
        np.testing.assert_allclose(out, expected, atol=0.06 if batch.cache.formats.keys.name == "int4" else 0.004)


def test_attention_scores_wait_for_their_queries_in_a_stream():
    batch, started = batch_of([200], [1]), threading.Event()
    q, doubled = batch.queries(4), np.zeros((1, 4, 24), np.float32)
    with octavo.Stream() as stream:
        stream.call(started.wait)
        scores = octavo.attention_scores(octavo.add(q, q, out=doubled), batch.cache, 1, batch.step)
    started.set()
    stream.synchronize()
    assert_same_bits(scores, octavo.attention_scores(2 * q, batch.cache, 1, batch.step))
