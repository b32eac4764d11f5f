"""Writes api.md from the signatures and docstrings. A test checks that it is current."""

import importlib
import inspect
from functools import reduce
from pathlib import Path

import octavo

# Each title's guide, and its names. Classes have other methods too, which are Octavo's own.
SECTIONS = {
    "The cache": (
        "cache.md",
        """KVCache KVCache.new_sequence KVCache.extend KVCache.new_step KVCache.can_extend KVCache.pages_needed
        KVCache.write KVCache.read KVCache.fork KVCache.truncate KVCache.shortest KVCache.free KVCache.save KVCache.load
        KVCache.length KVCache.free_pages KVCache.nbytes Step Step.tokens Step.positions Step.lengths
        Step.query_starts""",
    ),
    "Attention": ("attention.md", "attention merge_states"),
    "Sparse decode": (
        "sparse.md",
        "Sparse attention_scores KVCache.chosen_pages KVCache.set_importance KVCache.index_nbytes",
    ),
    "Pages that you own": ("pages.md", "paged_attention append_tokens write_slots read_slots copy_pages"),
    "Layers": ("layers.md", "Linear Linear.__call__ MLP MLP.__call__ MoE MoE.__call__ route rms_norm rope add"),
    "Graphs and streams": (
        "execution.md",
        """Graph Graph.replay Graph.update Stream Stream.synchronize Stream.wait Stream.query Stream.call
        Event Event.record Event.wait Event.query Event.synchronize Event.reset""",
    ),
    "Models": (
        "models.md",
        """LLM LLM.generate LLM.chat LLM.stream LLM.prefill LLM.load LLM.forget LLM.logits Completion
        Reply Reply.completion Reply.close Prefix Prefix.token_ids Prefix.save Prefix.close""",
    ),
    "Several machines": ("distributed.md", "distributed.ShardedKVCache"),
    "transformers": ("from-transformers.md", "compat.transformers.patch"),
    "Errors": (
        "cache.md#errors",
        "OctavoError CacheFull UnknownSequence StaleStep UnwrittenTokens BadCacheFile RankError ModelError",
    ),
}
_MADE_BY_OCTAVO = octavo.Step, octavo.Reply, octavo.Prefix


def _parameters(thing: object) -> str:
    is_error = isinstance(thing, type) and issubclass(thing, Exception)
    if isinstance(thing, property) or is_error or thing in _MADE_BY_OCTAVO:
        return ""
    named = inspect.signature(thing).parameters
    return str(
        inspect.Signature([each.replace(annotation=each.empty) for each in named.values() if each.name != "self"])
    )


def _entry(name: str) -> str:
    thing = reduce(getattr, name.split("."), octavo)
    return f"**`{name}{_parameters(thing)}`**\n\n{inspect.cleandoc(thing.__doc__)}\n"


def page() -> str:
    importlib.import_module("octavo.compat.transformers")
    parts = [
        "# API reference\n",
        "Every name is under `octavo`. `docs/write_api.py` writes this page from the source.\n",
    ]
    for title, (guide, names) in SECTIONS.items():
        parts += [f"## {title}\n\n[The guide]({guide}) has examples and limits.\n", *map(_entry, names.split())]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
