"""Ranks that die, run out of pages or make different calls get errors rather than wrong results."""

import os
import signal

import pytest
from support.numbers import assert_same_bits, normal
from support.ranks import on_ranks, results_on_ranks
from support.sessions import DIM, HEADS, append, attend, new_cache

import octavo


def outcome(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


@pytest.mark.parametrize("dies", [True, False], ids=["dies", "falls silent"])
@pytest.mark.parametrize("replayed", [False, True], ids=["eager", "graph"])
def test_a_lost_rank_is_an_error_on_every_other_and_leaves_no_partial_result(dies, replayed):
    def run(rank):
        cache, q = new_cache(rank), normal(200, HEADS, DIM)
        step, out = append(cache, [cache.new_sequence()], [200]), q.copy()
        attend(cache, step)
        with octavo.Graph() as graph:
            octavo.attention(q, cache, 0, step, out=out)
        cache.ranks.timeout = 1  # only now, as compiling may have taken longer
        if rank == 1:
            return os.kill(os.getpid(), signal.SIGKILL) if dies else None
        errors = [outcome(graph.replay) if replayed else outcome(octavo.attention, q, cache, 0, step, out=out)]
        assert_same_bits(out, q)
        return [*errors, outcome(cache.extend, [], [])]

    results = on_ranks(3, run)
    for rank in 0, 2:
        expected = f"RankError: rank {rank} has lost the other ranks: one has died, or has been silent for 1 seconds"
        assert [text[: len(expected)] for text in results[rank]] == [expected] * 2


def test_a_rank_out_of_pages_is_named_on_every_rank_and_nothing_changes():
    def run(rank):
        cache = new_cache(rank, 4 * 64)
        a = cache.new_sequence()
        append(cache, [a], [130])
        b = cache.fork(a)  # whose last page would have to be copied, on the rank that is full
        refusal = cache.can_extend([b], [1]), outcome(cache.extend, [b], [1]), cache.length(b), cache.free_pages
        cache.free(a)
        attend(cache, append(cache, [b], [126]))
        return refusal

    message = "CacheFull: 1 more tokens need 1 pages of 64 on rank 0, but 0 of its 2 are free"
    assert results_on_ranks(2, run) == [(False, message, 130, 1)] * 2


def test_ranks_that_stray_get_errors_and_not_each_others_data(tmp_path):
    def run(rank):
        errors = [outcome(new_cache, rank, 128 + 128 * rank), outcome(new_cache, rank, dtype=["f16", "f17"][rank])]
        cache = new_cache(rank)
        a, b = cache.new_sequence(), cache.new_sequence()
        errors += outcome(cache.extend, [a], [5 + rank]), outcome(cache.extend, [a], [5 - 9 * rank])
        assert cache.length(a) == 0
        step = append(cache, [a, b], [100, 100])
        errors += outcome(attend, cache, step, rank), outcome(attend, cache, step, window=9 + rank)
        errors += outcome(cache.read, 0, [a, b][rank]), outcome(cache.save, a, tmp_path / "missing/file")
        cache.save(a, tmp_path / "0")
        errors.append(outcome(cache.load, tmp_path / str(rank)))
        attend(cache, step)
        return errors, cache.free_pages

    differ = "RankError: ranks 0 and 1 differ in "
    expected = [
        [differ + "ShardedKVCache"] * 2,
        ["RankError: ShardedKVCache failed on rank 1: ValueError: dtype", "ValueError: dtype"],
        [differ + "extend"] * 2,
        ["RankError: extend failed on rank 1: ValueError: counts must be", "ValueError: counts must be"],
        *[[differ + "attention"] * 2] * 2,
        [differ + "read"] * 2,
        ["FileNotFoundError", "RankError: save failed on rank 0: FileNotFoundError"],
        ["RankError: load failed on rank 1: FileNotFoundError", "FileNotFoundError"],
    ]
    for rank, (errors, free_pages) in enumerate(results_on_ranks(2, run)):
        starts = [each[rank] for each in expected]
        assert [text[: len(start)] for text, start in zip(errors, starts, strict=True)] == starts
        assert free_pages == 60


def test_faults_that_one_rank_could_miss_are_raised_on_all():
    def run(rank):
        cache = new_cache(rank)
        sequence = cache.new_sequence()
        step = cache.extend([sequence], [10])  # all on one rank
        errors = [outcome(attend, cache, step)]
        step = append(cache, [cache.new_sequence()], [10])
        errors.append(outcome(attend, cache, step, mask=normal(9) > 0))
        errors.append(outcome(attend, cache, step, sparse=octavo.Sparse(anchor="dynamic")))
        errors.append(outcome(octavo.attention_scores, normal(10, HEADS, DIM), cache, 0, step))
        return errors

    first, second = results_on_ranks(2, run)
    assert first == second
    causes = "10 tokens, but only its first 0", "mask's last axis", "sharded cache", "sharded cache"
    assert all(cause in text for cause, text in zip(causes, first, strict=True))


def test_without_a_group():
    with pytest.raises(ValueError, match="init_process_group"):
        new_cache(0)
    with pytest.raises(TypeError, match="group must be a ProcessGroup"):
        new_cache(0, group=3)
