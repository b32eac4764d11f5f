"""An LLM whose cache is sharded over several ranks."""

import socket

import pytest
import torch
from support.processes import python
from support.ranks import on_ranks, results_on_ranks

import octavo

STORY = "Once upon a time there was a page, and then another. " * 12


def test_answers_are_those_of_one_process(tiny_model, tmp_path):
    def run(rank):
        llm = octavo.LLM(tiny_model, capacity=1024, group=None if rank is None else torch.distributed.group.WORLD)
        prompts = [STORY, "Hello", STORY[:400] + "The end.", STORY[::-1]]  # more than there is room for at once
        answers = llm.generate(prompts, 20) + llm.generate("Hi", 70, temperature=1, n=3, seed=5)
        llm.prefill(STORY).save(tmp_path / "state")
        answers += llm.generate("And then", 8, prefix=llm.load(tmp_path / "state"))
        return [answer.token_ids for answer in answers]

    expected = run(None)
    assert results_on_ranks(3, run) == [expected] * 3


def test_ranks_take_the_first_ones_tokens_and_refuse_different_prompts(tiny_model):
    def run(rank):
        llm = octavo.LLM(tiny_model, group=torch.distributed.group.WORLD)
        [answer] = llm.generate("Hi", 30, temperature=2, seed=rank)
        with pytest.raises(octavo.RankError, match="differ in extend"):
            llm.generate(["Hello", "Hallo"][rank])
        return answer.token_ids

    expected = octavo.LLM(tiny_model).generate("Hi", 30, temperature=2, seed=0)[0].token_ids
    assert on_ranks(2, run) == [expected] * 2


def test_torchrun_prints_the_answer_once(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = "-m", "octavo", "generate", STORY, "--model", tiny_model, "--max-tokens", 12
    launcher = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port
    alone, together = python(*command), python(*launcher, *command, GLOO_SOCKET_IFNAME="lo")
    assert together.returncode == 0, together.stderr
    assert together.stdout == alone.stdout != ""
    assert together.stderr.count("Prompt: ") == 1
