"""What each kind of cache, and sparse decode, costs real models. Every token goes through the decode kernels.

A text is read once, into an exact f16 cache, and each scheme starts from those keys and values.
"""

import json
from collections.abc import Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import gguf
import numpy as np
import report
import torch
from peers.on_llama_cpp import GRANITE, SMOLLM

import octavo
from octavo import Sparse
from octavo.bench.cases import AttentionCase
from octavo.bench.timing import interleave
from octavo.formats import CACHED, F16, named_format
from octavo.models.blocks import ForwardPass

MODELS = {"SmolLM2": SMOLLM, "granite": GRANITE}
_TEXT = "\n".join(dict.fromkeys(topics.values()))  # Python's reference manual
_PASSAGES, _DEPTH, _SCORED = 4, 7900, 256
_TIMED_TOKENS = 32768
_ANIMALS = "fox owl bear wolf deer frog crab swan goat mole hare seal lion duck moth toad crow lamb newt wasp".split()  # noqa: SIM905


class Scheme(NamedTuple):
    kv: Any = "f16"
    sparse: Sparse | None = None
    ggml: str = ""  # round keys and values to this type of ggml's, and hold them in f16


SCHEMES = {
    "f16": Scheme(),
    "int8": Scheme("int8"),
    "int8 keys, int4 values": Scheme(("int8", "int4")),
    "int4": Scheme("int4"),
    "ggml's Q4_0": Scheme(ggml="Q4_0"),
    "f16, sparse 1/4": Scheme(sparse=Sparse(1 / 4)),
    "f16, sparse 1/8": Scheme(sparse=Sparse(1 / 8)),
    "int8, sparse 1/8": Scheme("int8", Sparse(1 / 8)),
    "int4, sparse 1/8": Scheme("int4", Sparse(1 / 8)),
    "f16, sparse 1/8 by Quest": Scheme(sparse=Sparse(1 / 8, anchor="quest")),
}


class _RoundingCache(octavo.KVCache):
    ggml = ""

    def write(self, layer: int, k: np.ndarray, v: np.ndarray, step: octavo.Step) -> None:
        if self.ggml:
            kind = gguf.GGMLQuantizationType[self.ggml]
            k, v = (gguf.dequantize(gguf.quantize(np.float32(x), kind), kind) for x in (k, v))
        super().write(layer, k, v, step)


class Decoding:
    """Copies of some prefixes in a scheme's cache."""

    def __init__(self, llm: octavo.LLM, prefixes: list[octavo.Prefix], scheme: Scheme, forks: int = 1) -> None:
        config, capacity = llm.config, sum(len(prefix) + 512 * forks for prefix in prefixes)
        self.llm, self.sparse = llm, scheme.sparse
        self.cache = cache = _RoundingCache(config.layers, config.kv_heads, config.head_dim, capacity, scheme.kv)
        cache.ggml, originals = scheme.ggml, [cache.new_sequence() for _ in prefixes]
        for sequence, prefix in zip(originals, prefixes, strict=True):
            step = cache.extend([sequence], [len(prefix)])
            for layer in range(config.layers):
                cache.write(layer, *llm.cache.read(layer, prefix.sequence_in(llm._prefixes).sequence), step)
        self.sequences = [cache.fork(sequence) for sequence in originals for _ in range(forks)]

    def logits(self, tokens: Any) -> np.ndarray:
        """After one more token in each sequence."""
        step = self.cache.extend(self.sequences, [1] * len(tokens))
        forward = ForwardPass(self.llm.config, len(tokens), self.cache, step, self.sparse)
        forward.begin(self.llm.vocabulary.embed(np.array(tokens)), step.positions)
        return self.llm.vocabulary.head(self.llm.decoder(forward))


def _prefix(llm: octavo.LLM, name: str, prompt: Any) -> octavo.Prefix:
    """Reading takes minutes, so the result is saved. Delete the folder after changing a text."""
    if not (path := report.RESULTS.with_name("states") / name).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        llm.prefill(prompt).save(path)
    return llm.load(path)


def divergences(name: str, schemes: dict[str, Scheme]) -> dict[str, float]:
    """Mean KL divergence of the next token from that of the first scheme."""
    llm = octavo.LLM(MODELS[name], kv="f16", reuse=0)
    tokens = np.array(llm.tokenizer.encode(_TEXT))
    passages = [part[: _DEPTH + _SCORED] for part in np.array_split(tokens, _PASSAGES)]
    prefixes = [_prefix(llm, f"{name}-{number}", passage[:_DEPTH]) for number, passage in enumerate(passages)]
    exact, results = None, {}
    for label, scheme in schemes.items():
        decoding = Decoding(llm, prefixes, scheme)
        logits = [decoding.logits(tokens) for tokens in np.array(passages)[:, _DEPTH:].T]
        own = torch.from_numpy(np.concatenate(logits)).double().log_softmax(-1)
        exact = own if exact is None else exact
        results[label] = float((exact.exp() * (exact - own)).sum(-1).mean())
    return results


def _speeds() -> dict[str, float]:
    cases = {
        label: AttentionCase(named_format(scheme.kv, "kv", CACHED), (_TIMED_TOKENS,), sparse=scheme.sparse)
        for label, scheme in SCHEMES.items()
        if isinstance(scheme.kv, str) and not scheme.ggml
    }
    calls = {label: case.calls(case.work.copies * (3 if case.sparse else 1)) for label, case in cases.items()}
    seconds = interleave(AttentionCase(F16, (_TIMED_TOKENS,)).work, calls).seconds
    return {label: seconds["f16"] / each for label, each in seconds.items()}


def divergence() -> Iterator[dict]:
    by_model, speeds = {name: divergences(name, SCHEMES) for name in MODELS}, _speeds()
    for label in SCHEMES:
        yield {"Case": label, **{f"{name} KL": own[label] for name, own in by_model.items()}} | {
            "Attention's speed": speeds.get(label, "")
        }


def _passkeys(generator: np.random.Generator) -> tuple[str, list[tuple[str, str, str]]]:
    """A document; and for each fact a question, the start of its answer, and the rest."""
    lines, keys = _TEXT[:76_000].splitlines(), generator.integers(10_000, 100_000, len(_ANIMALS)).astype(str)
    parts = np.array_split(np.array(lines, object), 2 * len(keys))
    for number, (animal, key) in enumerate(zip(_ANIMALS, keys, strict=True)):
        parts[2 * number] = [*parts[2 * number], f"\nThe passkey of the {animal} is {key}. Remember it.\n"]
    asked = [(f"What is the passkey of the {animal}?", f"The passkey of the {animal} is") for animal in _ANIMALS]
    return "\n".join(line for part in parts for line in part), [
        (*each, key) for each, key in zip(asked, keys, strict=True)
    ]


def _pairs(generator: np.random.Generator) -> tuple[str, list[tuple[str, str, str]]]:
    pairs = {generator.bytes(3).hex(): generator.bytes(3).hex() for _ in range(560)}
    asked = [(f'What is the value of the key "{key}"?', f'"{key}": "', pairs[key]) for key in list(pairs)[14::28]]
    return json.dumps(pairs, indent=0), asked


def _count_found(llm: octavo.LLM, prefix: octavo.Prefix, facts: list[tuple[str, str, str]], scheme: Scheme) -> str:
    encode, rows = llm.tokenizer.encode_continuation, []
    for question, start, _ in facts:
        _, to_the_reply = llm._encoder._cut_chat(prefix.opening.messages, "", f"\n\n{question}")
        rows.append(encode(to_the_reply) + encode(start))
    decoding, given = Decoding(llm, [prefix], scheme, len(facts)), list(map(len, rows))
    for place in range(max(given) + 6):
        for row, best in zip(rows, decoding.logits([row[place] for row in rows]).argmax(1), strict=True):
            row += [int(best)] * (len(row) == place + 1)
    answers = (llm.tokenizer.decode(row[count:]) for row, count in zip(rows, given, strict=True))
    return f"{sum(fact[2] in answer for fact, answer in zip(facts, answers, strict=True))} of {len(facts)}"


def retrieval() -> Iterator[dict]:
    llm, tasks = octavo.LLM(GRANITE, kv="f16", reuse=0), {}
    for name, make in ("Passkeys", _passkeys), ("Pairs", _pairs):
        document, facts = make(np.random.default_rng(0))
        prefix = _prefix(llm, name, [{"role": "user", "content": document}])
        tasks[f"{name}, in {len(prefix):,} tokens"] = partial(_count_found, llm, prefix, facts)
    for label, scheme in SCHEMES.items():
        if not scheme.ggml and isinstance(scheme.kv, str):
            yield {"Case": label} | {name: task(scheme) for name, task in tasks.items()}
