"""`octavo generate`."""

import io
import os
import sys
import time
import unicodedata
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from octavo.cache.sparse import Sparse
from octavo.cli.terminal import notes, printable, report_compiling
from octavo.engine.llm import LLM
from octavo.engine.prefix import Prefix, digest_of
from octavo.engine.prompts import Prompt
from octavo.engine.scheduler import Request

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_FILE_CHARACTERS = 1 << 26


def _read(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(MAX_FILE_CHARACTERS + 1)
    except UnicodeError:
        raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_FILE_CHARACTERS:
        raise ValueError(f"{file} has over {MAX_FILE_CHARACTERS:,} characters")
    if "\0" in text:
        raise ValueError(f"{file} has NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{file} is empty")
    return unicodedata.normalize("NFC", text).rstrip("\n")  # some programs save an accent apart from its letter


class Meter:
    """Shows a long prompt's progress, and times the prompt and the answer."""

    def __init__(self) -> None:
        columns = "Reading the prompt", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        self._bar = Progress(*columns, console=notes, transient=True, redirect_stdout=False, auto_refresh=False)
        self._task = self._bar.add_task("")
        self._started = self._answered = self._latest = time.perf_counter()
        self._request = Request([], 0, 0)

    def on_step(self, request: Request) -> None:
        self._request, self._latest = request, time.perf_counter()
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
        written = len(self._request.tokens) - self._request.prompt_length
        text = f"Prompt: {read:,} tokens at {read / (self._answered - self._started):,.0f} tokens/s."
        if written > 1:  # the first came with the prompt
            text += f" Answer: {written:,} tokens at {(written - 1) / (self._latest - self._answered):,.1f} tokens/s."
        if self._request.finish_reason == "length":
            text += " Cut short by --max-tokens or the model's context."
        return text


def _as_prompt(llm: LLM, text: str) -> Prompt:
    return [{"role": "user", "content": text}] if llm.tokenizer.has_chat_template else text


def _document(llm: LLM, state: Path, text: str) -> Prefix:
    """What the state file holds, unless `text` is another document. A file that cannot be loaded is never replaced."""
    if state.exists() or not text:
        prefix = llm.load(state)
        if not text or prefix.digest == digest_of(text):
            notes.print(printable(f"Loaded {len(prefix):,} tokens from {state}."), style="dim")
            return prefix
        notes.print(printable(f"{state} holds another text, so it will be replaced."))
        prefix.close()
    with closing(Meter()) as meter:
        prefix = llm.prefill(_as_prompt(llm, text), on_step=meter.on_step)
    prefix.save(state)
    notes.print(printable(f"{meter.summary()} Saved in {state}."), style="dim")
    return prefix


def generate(
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask.", show_default=False)] = "",
    model: Annotated[str, typer.Option(help="A hub name, a folder of safetensors, or a GGUF file.")] = DEFAULT_MODEL,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 512,
    weights: Annotated[str | None, typer.Option(help="Hold the weights in this type, such as q8_0 or q4_0.")] = None,
    kv: Annotated[str | None, typer.Option(help="Hold the cache in this type, such as int8 or int8,int4.")] = None,
    sparse: Annotated[float | None, typer.Option(help="Answer from this share of the pages, such as 0.125.")] = None,
    file: Annotated[Path | None, typer.Option(help="UTF-8 text to put before the prompt.")] = None,
    state: Annotated[Path | None, typer.Option(help="Keep --file here once it is read, for later runs.")] = None,
) -> None:
    """Answer a prompt, through the model's chat template if it has one. Only the answer goes to standard output."""
    document = _read(file) if file else ""
    if not (document + prompt).strip():
        raise ValueError('the prompt is empty; try: octavo generate "What is a KV cache?"')
    if state and not (state.exists() or (file and os.access(state.parent, os.W_OK))):
        raise ValueError(f"cannot write {state}" if file else f"there is no {state}; give --file to make it")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    report_compiling()
    cache_type = kv.split(",") if kv and "," in kv else kv
    llm = LLM(model, weights, cache_type, sparse=None if sparse is None else Sparse(sparse))
    llm.logits([0])  # compiles or loads every kernel, which would otherwise count against the prompt's speed
    prefix = _document(llm, state, document) if state else None
    if prefix and not prompt:
        return
    question = f"\n\n{prompt}" if prefix else _as_prompt(llm, "\n\n".join(filter(None, [document, prompt])))
    with (
        closing(Meter()) as meter,
        closing(llm.stream(question, max_tokens, prefix=prefix, on_step=meter.on_step)) as pieces,
    ):
        for piece in pieces:
            print(printable(piece), end="", flush=True)
    print(flush=True)
    notes.print(meter.summary(), style="dim")
