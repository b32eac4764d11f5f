"""What `generate` and `chat` share: their options, opening the model, and printing an answer."""

import atexit
import io
import os
import sys
import time
from contextlib import closing
from datetime import timedelta
from typing import Annotated, Any

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from octavo.cache.sparse import Sparse
from octavo.cli.terminal import notes, printable, report_compiling
from octavo.cpu.runtime.cores import under_torchrun
from octavo.engine.llm import GROUP_TIMEOUT, LLM
from octavo.engine.prompts import Prompt
from octavo.engine.request import Request
from octavo.engine.sampling import Sampling
from octavo.errors import RankError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Model = Annotated[str, typer.Option(help="A hub name, a folder of safetensors, or a GGUF file.")]
MaxTokens = Annotated[int, typer.Option(min=1, help="The longest answer.")]
Weights = Annotated[str | None, typer.Option(help="Hold the weights in this type, such as q8_0 or q4_0.")]
Kv = Annotated[str | None, typer.Option(help="Hold the cache in this type, such as int8 or int8,int4.")]
Budget = Annotated[float | None, typer.Option(help="Answer from this share of the pages, such as 0.125.")]
Capacity = Annotated[int | None, typer.Option(min=1, help="The cache's size in tokens.")]
Temperature = Annotated[float, typer.Option(help="0 takes the likeliest token; about 0.7 gives varied answers.")]
TopK = Annotated[int | None, typer.Option(help="Sample from this many of the likeliest tokens.")]
TopP = Annotated[float, typer.Option(help="Sample from the likeliest tokens that make up this probability.")]
MinP = Annotated[float, typer.Option(help="Sample from tokens with at least this share of the likeliest's odds.")]
Penalty = Annotated[float, typer.Option(help="Above 1, such as 1.1, it discourages tokens that have appeared.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(help="End the answer before this text. It may be repeated.")]


class Meter:
    """Shows a long prompt's progress, and times the prompt and the answer."""

    def __init__(self) -> None:
        columns = "Reading the prompt", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        self._bar = Progress(*columns, console=notes, transient=True, redirect_stdout=False, auto_refresh=False)
        self._task = self._bar.add_task("")
        self._started = self._answered = self._latest = time.perf_counter()
        self._request = Request([], 0)

    def on_step(self, request: Request) -> None:
        self._request = request
        self._latest = time.perf_counter()
        if request.cached <= request.prompt_length:
            self._answered = self._latest
        if request.cached >= request.prompt_length:
            self.close()
        elif notes.is_terminal:
            self._bar.start()
            self._bar.update(self._task, completed=request.cached, total=request.prompt_length, refresh=True)
        else:
            notes.print(f"Reading the prompt: {request.cached:,} of {request.prompt_length:,} tokens")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def summary(self) -> str:
        read = self._request.prompt_length - self._request.reused
        written = len(self._request.generated)
        text = f"Prompt: {read:,} tokens at {read / (self._answered - self._started):,.0f} tokens/s."
        if written > 1:  # the first came with the prompt
            text += f" Answer: {written:,} tokens at {(written - 1) / (self._latest - self._answered):,.1f} tokens/s."
        if written and self._request.finish_reason == "length":
            text += " Cut short by --max-tokens, the model's context or the cache's capacity."
        return text


def sampling_among(options: dict[str, Any]) -> dict[str, Any]:
    """Pick out a command's sampling options, and check them before a model takes time to load."""
    return vars(Sampling(**{name: options[name] for name in vars(Sampling()) if name in options}))


def _join_ranks() -> Any:
    """Join torchrun's process group, and return it. Only the first rank prints anything but errors."""
    from torch import distributed

    try:
        distributed.init_process_group("gloo", timeout=timedelta(seconds=GROUP_TIMEOUT))
    except RuntimeError as error:
        raise RankError(f"the ranks could not connect: {error}") from error
    atexit.register(distributed.destroy_process_group)
    if distributed.get_rank():
        notes.quiet = True
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115  (it lasts as long as the process)
    return distributed.group.WORLD


def open_llm(model: str, weights: str | None, kv: str | None, sparse: float | None, capacity: int | None) -> LLM:
    group = _join_ranks() if under_torchrun() else None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    report_compiling()
    cache_type = kv.split(",") if kv and "," in kv else kv
    budget = None if sparse is None else Sparse(sparse)
    llm = LLM(model, weights, cache_type, sparse=budget, capacity=capacity, group=group)
    llm.logits([0])  # compiles or loads every kernel, which would otherwise count against the prompt's speed
    return llm


def print_answer(llm: LLM, prompt: Prompt, said: list[str], max_tokens: int, **settings: Any) -> None:
    """Stream an answer to standard output. `said` gets each piece, so the caller has them even after Ctrl-C."""
    with closing(Meter()) as meter, llm.stream(prompt, max_tokens, on_step=meter.on_step, **settings) as pieces:
        for piece in pieces:
            said.append(piece)
            print(printable(piece), end="", flush=True)
    print(flush=True)
    notes.print(meter.summary(), style="dim")
