"""`octavo generate`."""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from octavo.cli import answering
from octavo.cli.answering import DEFAULT_MODEL, Meter
from octavo.cli.documents import read_document
from octavo.cli.terminal import notes, printable
from octavo.engine.llm import LLM
from octavo.engine.prefix import Prefix, digest_of
from octavo.engine.prompts import Prompt


def _as_prompt(llm: LLM, text: str) -> Prompt:
    return [{"role": "user", "content": text}] if llm.tokenizer.has_chat_template else text


def _document(llm: LLM, state: Path, text: str) -> Prefix:
    """Load the state file, or read `text` and save it there if that is another document.

    A file that cannot be loaded is never replaced.
    """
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
    file: Annotated[
        list[Path] | None, typer.Option(help="Text to put before the prompt; - is standard input. It may be repeated.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="That of the text, if it is not UTF-8 and has no byte-order mark.")
    ] = None,
    state: Annotated[Path | None, typer.Option(help="Keep --file here once it is read, for later runs.")] = None,
) -> None:
    """Answer a prompt, through the model's chat template if it has one. Only the answer goes to standard output.

    Text that is piped in goes before the prompt, unless there is a --file or a --state.
    """
    sampling = answering.sampling_among(locals())
    document = read_document(file or [], encoding, may_be_piped=not state)
    if not (document + prompt).strip():
        raise ValueError('the prompt is empty; try: octavo generate "What is a KV cache?"')
    if state and not (state.exists() or (file and os.access(state.parent, os.W_OK))):
        raise ValueError(f"cannot write {state}" if file else f"there is no {state}; give --file to make it")
    llm = answering.open_llm(model, weights, kv, sparse, capacity)
    if not llm.tokenizer.has_chat_template:
        notes.print(printable(f"{model} has no chat template, so it will continue the text rather than answer it."))
    prefix = _document(llm, state, document) if state else None
    if prefix and not prompt:
        return
    question = f"\n\n{prompt}" if prefix else _as_prompt(llm, "\n\n".join(filter(None, [document, prompt])))
    answering.print_answer(llm, question, [], max_tokens, prefix=prefix, **sampling)
