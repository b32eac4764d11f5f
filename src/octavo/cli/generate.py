"""`octavo generate`."""

import io
import sys
import time
import unicodedata
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from octavo.cli.terminal import notes, printable, report_compiling
from octavo.engine.llm import LLM, Prompt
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
        read = self._request.prompt_length
        written = len(self._request.tokens) - read
        text = f"Prompt: {read:,} tokens at {read / (self._answered - self._started):,.0f} tokens/s."
        if written > 1:  # the first came with the prompt
            text += f" Answer: {written:,} tokens at {(written - 1) / (self._latest - self._answered):,.1f} tokens/s."
        if self._request.finish_reason == "length":
            text += " Cut short by --max-tokens or the model's context."
        return text


def generate(
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask.", show_default=False)] = "",
    model: Annotated[str, typer.Option(help="A hub name, a folder of safetensors, or a GGUF file.")] = DEFAULT_MODEL,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 512,
    weights: Annotated[str | None, typer.Option(help="Hold the weights in this type, such as q8_0 or q4_0.")] = None,
    file: Annotated[Path | None, typer.Option(help="UTF-8 text to put before the prompt.")] = None,
) -> None:
    """Answer a prompt, through the model's chat template if it has one. Only the answer goes to standard output."""
    text = "\n\n".join(filter(None, [_read(file) if file else "", prompt]))
    if not text.strip():
        raise ValueError('the prompt is empty; try: octavo generate "What is a KV cache?"')
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    report_compiling()
    llm = LLM(model, weights)
    question: Prompt = [{"role": "user", "content": text}] if llm.tokenizer.has_chat_template else text
    llm.logits([0])  # compiles or loads every kernel, which would otherwise count against the prompt's speed
    with closing(Meter()) as meter, closing(llm.stream(question, max_tokens, on_step=meter.on_step)) as pieces:
        for piece in pieces:
            print(printable(piece), end="", flush=True)
    print(flush=True)
    notes.print(meter.summary(), style="dim")
