"""Octavo: LLM inference kernels for CPUs and GPUs, written in Python."""

import os
import sys

if sys.platform == "win32" or not hasattr(os, "register_at_fork"):
    raise ImportError("Octavo runs on Linux and macOS. On Windows, install it inside WSL 2.")

from octavo import distributed
from octavo.cache.kv_cache import KVCache
from octavo.cache.sparse import Sparse
from octavo.cache.step import Step
from octavo.engine.llm import LLM
from octavo.engine.prefix import Prefix
from octavo.engine.reply import Reply
from octavo.engine.request import Completion
from octavo.errors import (
    BadCacheFile,
    CacheFull,
    ModelError,
    OctavoError,
    RankError,
    StaleStep,
    UnknownSequence,
    UnwrittenTokens,
)
from octavo.execution.graph import Graph
from octavo.execution.stream import Event, Stream
from octavo.ops.attention import attention, attention_scores, merge_states
from octavo.ops.experts import MoE, route
from octavo.ops.layers import MLP, Linear
from octavo.ops.paged import append_tokens, copy_pages, paged_attention, read_slots, write_slots
from octavo.ops.rowwise import add, rms_norm, rope

__all__ = [
    "LLM",
    "MLP",
    "BadCacheFile",
    "CacheFull",
    "Completion",
    "Event",
    "Graph",
    "KVCache",
    "Linear",
    "MoE",
    "ModelError",
    "OctavoError",
    "Prefix",
    "RankError",
    "Reply",
    "Sparse",
    "StaleStep",
    "Step",
    "Stream",
    "UnknownSequence",
    "UnwrittenTokens",
    "add",
    "append_tokens",
    "attention",
    "attention_scores",
    "copy_pages",
    "distributed",
    "merge_states",
    "paged_attention",
    "read_slots",
    "rms_norm",
    "rope",
    "route",
    "write_slots",
]
