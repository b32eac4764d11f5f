"""`octavo chat`."""

import io
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from octavo.cli import answering
from octavo.cli.answering import DEFAULT_MODEL
from octavo.cli.terminal import notes, printable
from octavo.cpu.runtime.cores import under_torchrun
from octavo.errors import ModelError


def _lines() -> Iterator[str]:
    """What the user types, or the lines of a pipe."""
    typed = sys.stdin.isatty() and sys.stdout.isatty()
    if typed:
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and history)
        notes.print("/clear starts again, Ctrl-C stops an answer, and Ctrl-D leaves.", style="dim")
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", newline=None)
    try:
        while True:
            if "\0" in (line := input("> " if typed else "")):
                raise UnicodeError
            yield unicodedata.normalize("NFC", line)
    except UnicodeError:
        raise ValueError("standard input is not UTF-8 text") from None
    except EOFError:
        print(end="\n" if typed else "")


def chat(
    system: Annotated[str | None, typer.Option(help="Instructions that open the conversation.")] = None,
    model: answering.Model = DEFAULT_MODEL,
    max_tokens: answering.MaxTokens = 512,
    weights: answering.Weights = None,
    kv: answering.Kv = None,
    sparse: answering.Budget = None,
    capacity: answering.Capacity = None,
    temperature: answering.Temperature = 0,
    top_k: answering.TopK = None,
    top_p: answering.TopP = 1,
    min_p: answering.MinP = 0,
    repetition_penalty: answering.Penalty = 1,
    seed: answering.Seed = None,
    stop: answering.Stop = None,
) -> None:
    """Talk with a model: each line of input is a message. Earlier turns stay in the cache."""
    if under_torchrun():
        raise ValueError("chat cannot run under torchrun, whose ranks do not share what is typed; use generate")
    if sys.stdin is None:
        raise ValueError("standard input is closed, so chat has no messages to read")
    sampling = answering.sampling_among(locals())
    llm = answering.open_llm(model, weights, kv, sparse, capacity)
    if not llm.tokenizer.has_chat_template:
        raise ModelError(f"{model} has no chat template; give it plain text with octavo generate")
    messages = opening = [{"role": "system", "content": system}] if system else []
    for line in filter(str.strip, _lines()):
        if line.strip() == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        said: list[str] = []
        try:
            answering.print_answer(llm, asked, said, max_tokens, **sampling)
        except (KeyboardInterrupt, ValueError) as error:
            if isinstance(error, ModelError) or not sys.stdin.isatty():
                raise
            notes.print(printable(f"{error}; /clear starts again.") if isinstance(error, ValueError) else "")
            if not said:
                continue
        messages = [*asked, {"role": "assistant", "content": "".join(said)}]
