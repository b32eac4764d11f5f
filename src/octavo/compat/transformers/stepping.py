"""A decoder's whole `forward` as Octavo's step, which is a graph's replay when each row has one new token."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

import octavo
from octavo.arrays import as_numpy
from octavo.compat.transformers.attention import Causal, without_backward
from octavo.compat.transformers.cache import PagedLayer, Paging
from octavo.compat.transformers.modules import layer_of
from octavo.compat.transformers.rows import Rows, RowsLayer
from octavo.compat.transformers.stand_ins import Swapper
from octavo.compat.transformers.watch import Replacement
from octavo.cpu.runtime.lock import LOCK
from octavo.engine.runner import Runner
from octavo.engine.scheduler import STEP_TOKENS
from octavo.errors import ModelError
from octavo.execution.dispatch import eagerly
from octavo.models.config import Config, parse_config
from octavo.models.decoder import Decoder, Layer

_MOST_TOKENS = 1 << 24
_REWIND = 512  # tokens that can always be cropped, as assisted decoding does
_EXTRA_OUTPUTS = "output_attentions", "output_hidden_states", "output_router_logits"


def _decoder(module: Any, config: Config, swapper: Swapper) -> Decoder | None:
    """On the layers that serve the module's parts, if they all are served."""
    frozen, layers = [], []

    def gains(norm: Any) -> np.ndarray:
        frozen.append(norm.weight)
        return norm.weight.detach().float().numpy() + np.float32(config.architecture.is_gemma)

    for number, block in enumerate(module.layers[: config.layers]):
        q, k, v, output = (layer_of(getattr(block.self_attn, f"{part}_proj")) for part in "qkvo")
        mixer, router = block.mlp if hasattr(block, "mlp") else block.block_sparse_moe, None
        if number in config.expert_layers:
            frozen.append((mixer.gate if hasattr(mixer, "gate") else mixer.router).weight)
            mixer, router = mixer.experts, octavo.Linear(frozen[-1])
        if not all([q, k, v, output, layer_of(mixer)]):
            return None
        ends = np.cumsum([0, *(each.weights.outputs for each in (q, k, v))]).tolist()
        if np.diff(ends).tolist() != [heads * config.head_dim for heads in (config.heads, *[config.kv_heads] * 2)]:
            return None
        qkv = [(each, slice(*ends[place : place + 2])) for place, each in enumerate((q, k, v))]
        norms: dict[str, Any] = {
            role: gains(block.get_submodule(name)) for role, name in config.architecture.norms.items()
        }
        layers.append(Layer(config, number, qkv, output, layer_of(mixer), router, **norms))
    decoder = Decoder(config, layers, gains(module.norm))
    for parameter in frozen:
        swapper.freeze(parameter)
    return decoder


class _Shared:
    """What every copy of the model uses."""

    def __init__(self, decoder: Decoder, dtype: Any, sparse: octavo.Sparse | None) -> None:
        config, memory = decoder.config, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        # Capacity costs only address space, so it is more than the memory could hold.
        capacity = min(2 * memory // (config.layers * config.kv_heads * config.head_dim), _MOST_TOKENS)
        shape = config.layers, config.kv_heads, config.head_dim
        cache = octavo.KVCache(*shape, capacity, dtype, window=config.windows, rewind=_REWIND)
        self.runner, self.abandoned = Runner(decoder, None, cache, sparse), list[int]()

    def __deepcopy__(self, memo: dict) -> Self:
        return self


class _Piece(NamedTuple):
    row: int
    start: int
    stop: int


class Stepper:
    """It serves left-padded batches that want no extra output. For the rest it returns None, and the modules run."""

    def __init__(self, module: Any, shared: _Shared) -> None:
        self._module, self._shared, self._config = module, shared, shared.runner.decoder.config

    def __call__(self, *arguments: Any, **asked: Any) -> Any:
        if len(arguments) > 1 or asked.pop("return_dict", self._module.config.return_dict) is False:
            return None
        ids = arguments[0] if arguments else asked.pop("input_ids", None)
        names = "inputs_embeds", "attention_mask", "position_ids", "cache", "use_cache"
        embedded, mask, positions, cache, use_cache = (asked.pop(name, None) for name in names)
        extras = [asked.pop(name, getattr(self._module.config, name, None)) for name in _EXTRA_OUTPUTS]
        if any(extras) or any(each is not None for each in asked.values()) or (ids is None) == (embedded is None):
            return None
        if not self._takes(cache) or self._module.training:
            return None
        embedded = self._module.embed_tokens(ids) if embedded is None else embedded
        if embedded.ndim != 3 or not embedded.numel():
            return None
        (batch, tokens, _), earlier = embedded.shape, cache.get_seq_length() if cache is not None else 0
        rows = (
            cache.layers[0].rows
            if earlier
            else Rows(self._shared.runner.cache, self._shared.abandoned, batch, embedded.dtype)
        )
        padding = _left_padding(mask, batch, earlier + tokens)
        if padding is None or not np.array_equal(np.minimum(padding, earlier), rows.padding):
            return None
        starts = np.maximum(padding - earlier, 0)
        if (places := self._positions(positions, starts, earlier, tokens)) is None:
            return None

        hidden = self._run(rows, as_numpy(embedded, "inputs_embeds"), places, starts.tolist())
        rows.length, rows.padding = earlier + tokens, padding
        if cache is None and (self._module.config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache()
        if cache is not None and not earlier:
            cache.layers = [RowsLayer(rows, number) for number in range(self._config.layers)]
        result = without_backward(torch.from_numpy(hidden).to(embedded.dtype))
        return (MoeModelOutputWithPast if self._config.experts else BaseModelOutputWithPast)(result, cache=cache)

    def _takes(self, cache: Any) -> bool:
        if cache is None or type(cache) is not DynamicCache or cache.offloading:
            return cache is None
        if not cache.get_seq_length():
            return True
        return isinstance(cache.layers[0], RowsLayer) and cache.layers[0].rows.cache is self._shared.runner.cache

    def _positions(self, given: Any, starts: np.ndarray, earlier: int, tokens: int) -> np.ndarray | None:
        """[batch, tokens], unless they jump, which is how transformers is told of several sequences in a row."""
        places = np.arange(earlier, earlier + tokens)[None] if given is None else given.numpy()
        if places.shape not in ((1, tokens), (len(starts), tokens)):
            return None
        if tokens > 1 and ((np.diff(places) != 1) & (np.arange(tokens - 1) >= starts[:, None])).any():
            return None
        if self._config.ropes[0].kind == "dynamic" and places.max() >= self._config.context:
            return None
        return np.broadcast_to(places, (len(starts), tokens))

    @eagerly()
    def _run(self, rows: Rows, embedded: np.ndarray, positions: np.ndarray, starts: list[int]) -> np.ndarray:
        runner, (_, tokens, _) = self._shared.runner, embedded.shape
        lengths = [runner.cache.length(held.sequence) for held in rows.held]
        if lengths != (rows.length - rows.padding).tolist():
            raise ValueError("an earlier call with this cache was interrupted, so it cannot be used")
        # Beams and samples start as copies of one row, which is read once.
        originals: dict[Any, int] = {}
        keys = [
            row if rows.length else (start, *(x[row].tobytes() for x in (embedded, positions)))
            for row, start in enumerate(starts)
        ]
        sources = [originals.setdefault(key, row) for row, key in enumerate(keys)]
        # Gemma's embeddings have scaled themselves.
        scale = 1 if self._config.architecture.is_gemma else self._config.embedding_scale
        hidden = np.zeros(embedded.shape, np.float32)
        for step in _steps({row: (starts[row], lengths[row]) for row in originals.values()}, tokens, runner.last_chunk):
            places = np.concatenate([np.arange(row * tokens + start, row * tokens + stop) for row, start, stop in step])
            where, sequences = np.divmod(places, tokens), [rows.held[piece.row].sequence for piece in step]
            ending = [each for each, piece in zip(sequences, step, strict=True) if piece.stop == tokens > 1]
            with LOCK:
                while self._shared.abandoned:
                    runner.cache.free(self._shared.abandoned.pop())
                counts, inputs = [stop - start for _, start, stop in step], embedded[where].astype(np.float32) * scale
                hidden[where] = runner.forward(
                    sequences, counts, inputs, list(range(len(inputs))), positions[where], ending
                )
        for row, source in enumerate(sources):
            if source != row:
                rows.held[row], hidden[row] = rows.fork(source), hidden[source]
        return hidden


def _left_padding(mask: Any, batch: int, length: int) -> np.ndarray | None:
    """How many tokens start each row as padding, if no others are."""
    if isinstance(mask, dict) and mask and all(isinstance(each, Causal) for each in mask.values()):
        made = next(iter(mask.values())).padding  # a model that also sees images makes its masks early
        mask = None if made is None else made[:: len(made) // batch, 0]
    if mask is None:
        return np.zeros(batch, np.int64)
    if not torch.is_tensor(mask) or mask.shape != (batch, length):
        return None
    kept = mask.bool().numpy()
    return length - kept.sum(1) if (kept[:, 1:] >= kept[:, :-1]).all() else None


def _steps(rows: dict[int, tuple[int, int]], tokens: int, last_chunk: int) -> Iterator[list[_Piece]]:
    """`rows` has each one's first real token and its length so far. Cuts fall at the ends of pages."""
    step, size = list[_Piece](), 0
    for row, (start, length) in rows.items():
        cuts = range(start + (-length - 2) % STEP_TOKENS + 2, tokens - last_chunk + 1, STEP_TOKENS)
        for piece in (
            _Piece(row, *each) for each in zip([start, *cuts], [*cuts, tokens], strict=True) if start < tokens
        ):
            if step and (step[-1].row == row or size + piece.stop - piece.start > STEP_TOKENS):
                yield step
                step, size = [], 0
            step.append(piece)
            size += piece.stop - piece.start
    if step:
        yield step


class _DecoderReplacement(Replacement):
    """The modules need a cache for each layer, so one that the step has filled is copied for them."""

    paging: Paging

    def stock(self, *arguments: Any, **keywords: Any) -> Any:
        for cache in *arguments, *keywords.values():
            if type(cache) is DynamicCache and cache.layers and isinstance(cache.layers[0], RowsLayer):
                layers = [PagedLayer(self.paging) for _ in cache.layers]
                for new, old in zip(layers, cache.layers if cache.get_seq_length() else (), strict=False):
                    new.update(old.keys, old.values)
                cache.layers = layers
        return super().stock(*arguments, **keywords)


def replace_decoder(model: Any, swapper: Swapper, paging: Paging, undo: ExitStack) -> None:
    """If it is of an architecture that Octavo's decoder runs, and nobody has put in modules of their own."""
    module = model.get_decoder()
    try:
        config = parse_config("", module.config.to_dict(), {})
    except ModelError:
        return
    own = all(type(part).__module__.startswith(("transformers.", "torch.nn.")) for part in module.modules())
    own &= all(layer_of(part) for part in module.modules() if "forward" in vars(part))
    if own and hasattr(module, "layers") and (decoder := _decoder(module, config, swapper)):
        shared = _Shared(decoder, paging.dtype or model.dtype, paging.sparse)
        _DecoderReplacement(module, Stepper(module, shared), undo).paging = paging
