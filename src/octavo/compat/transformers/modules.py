"""Moving a model's linear layers, gated MLPs and experts into Octavo's."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from transformers.activations import ACT2CLS
from transformers.integrations import moe
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.pytorch_utils import Conv1D

import octavo
from octavo.arrays import like
from octavo.compat.transformers.attention import without_backward
from octavo.compat.transformers.stand_ins import Swapper
from octavo.compat.transformers.watch import Replacement, Watch
from octavo.cpu.linear.panels import Panels
from octavo.formats import F32, Format, named_format
from octavo.models.config import ACTIVATIONS
from octavo.models.loading.packing import table_format

_ACTIVATIONS = {ACT2CLS[name]: own for name, own in ACTIVATIONS.items()}
_ROUTERS = "gate", "router"
# The C library would keep the memory of the weights that torch has freed, which Octavo's own pages cannot reuse.
_return_freed_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda spare: 0)
_PARTS = "gate_proj", "up_proj", "down_proj"


@dataclass
class Served:
    """A module's `forward`, as a call of the Octavo layer that holds its weights."""

    layer: Any  # a Linear, an MLP or an MoE

    def __call__(self, *arguments: torch.Tensor, **keywords: torch.Tensor) -> torch.Tensor:
        return without_backward(self.layer(*arguments, *keywords.values()))


def layer_of(module: Any) -> Any:
    """The Octavo layer that serves a module, if one does."""
    served = getattr(module.forward, "served", None)
    return served.layer if isinstance(served, Served) else None


def _is_untouched(module: Any) -> bool:
    """Whether nobody has replaced its `forward`, and its weights are ordinary parameters."""
    return "forward" not in vars(module) and all(type(each) is torch.nn.Parameter for each in module.parameters())


def _is_plain(module: Any, *kinds: type) -> bool:
    return type(module) in kinds and _is_untouched(module)


def _is_gated(module: Any) -> bool:
    """Whether it is Llama's gated MLP. That is judged by its bytecode, as the same parts may also clamp or scale."""
    code, usual = getattr(type(module).forward, "__code__", None), LlamaMLP.forward.__code__
    if code is None or (code.co_code, code.co_names) != (usual.co_code, usual.co_names):
        return False
    plain = _is_untouched(module) and all(_is_plain(getattr(module, part), torch.nn.Linear) for part in _PARTS)
    return plain and type(module.act_fn) in _ACTIVATIONS and bool(Watch(module))


def _is_experts(module: Any) -> bool:
    usual = {"has_gate": True, "has_bias": False, "has_post_expert_norm": False, "is_concatenated": True}
    if getattr(type(module), "_apply_gate", None) is not moe._default_apply_gate or not _is_untouched(module):
        return False
    alike = all(getattr(module, name, None) == value for name, value in (usual | {"is_transposed": False}).items())
    return alike and type(getattr(module, "act_fn", None)) in _ACTIVATIONS


def _rows_of(panels: Panels, dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    def rows(ids: torch.Tensor) -> torch.Tensor:
        flat = ids.reshape(-1).numpy()
        if len(flat) and not 0 <= flat.min() <= flat.max() < panels.outputs:
            raise IndexError(f"token ids must be from 0 to {panels.outputs - 1:,}")
        return like(ids, panels.rows(flat)).to(dtype).reshape(*ids.shape, panels.inputs)

    return rows


class Packer:
    """Moves modules' weights into Octavo's layers. `stored` is the type to hold them in; by default, their own."""

    def __init__(self, swapper: Swapper, stored: Format | None, undo: ExitStack) -> None:
        self._swapper, self._stored, self._undo = swapper, stored, undo

    def pack(self, model: Any) -> None:
        """Pack the decoder and the head a module at a time, freeing each one's weights before the next."""
        head = model.get_output_embeddings()
        wanted = {head, *model.get_decoder().modules()}
        for name, module in (each for each in model.named_modules() if each[1] in wanted):  # parents come first
            try:
                if _is_gated(module):
                    self._pack_mlp(module)
                elif _is_experts(module):
                    self._pack_experts(module)
                elif _is_plain(module, torch.nn.Linear, Conv1D) and module.weight.numel():
                    stored = table_format(self._stored) if module is head else self._stored
                    self._pack_linear(module, None if set(name.split(".")[-2:]) & set(_ROUTERS) else stored)
            except (TypeError, ValueError) as error:
                raise ValueError(f"in {name}, {error}") from error
            if layer_of(module):
                _return_freed_memory(0)

    def _pack_linear(self, module: Any, stored: Format | None) -> None:
        weight, is_transposed = module.weight, isinstance(module, Conv1D)
        layer = octavo.Linear(weight.T if is_transposed else weight, module.bias, dtype=stored and stored.name)
        rows = None if is_transposed else _rows_of(layer.weights, weight.dtype)
        self._swap(weight, layer.weights, [0], is_transposed, rows)
        self._swapper.freeze(module.bias)
        Replacement(module, Served(layer), self._undo)

    def _pack_mlp(self, module: Any) -> None:
        gate, up, down = parts = [getattr(module, part) for part in _PARTS]
        biases = {"gate_bias": gate.bias, "up_bias": up.bias, "down_bias": down.bias}
        layer = octavo.MLP(gate.weight, up.weight, down.weight, *self._settings(module), **biases)
        gate_and_up_panels, down_panels = layer.weights
        self._swap(gate.weight, gate_and_up_panels, [0])
        self._swap(up.weight, gate_and_up_panels, [1])
        self._swap(down.weight, down_panels, [0])
        for part in parts:
            self._swapper.freeze(part.bias)
        Replacement(module, Served(layer), self._undo)

    def _pack_experts(self, module: Any) -> None:
        gate, up = module.gate_up_proj.chunk(2, 1)
        layer = octavo.MoE(gate, up, module.down_proj, *self._settings(module))
        self._swap(module.gate_up_proj, layer.weights[0], [0, 1])
        self._swap(module.down_proj, layer.weights[1], [0])
        Replacement(module, Served(layer), self._undo)

    def _settings(self, module: Any) -> tuple[str, str | None]:
        return _ACTIVATIONS[type(module.act_fn)], self._stored.name if self._stored else None

    def _swap(
        self, weight: Any, panels: Panels, numbers: list[int], transposed: bool = False, rows: Any = None
    ) -> None:
        """Replace a weight by a stand-in, which reads these matrices of the panels one above the other."""
        shape, dtype = weight.shape, weight.dtype

        def read() -> torch.Tensor:
            stack = torch.cat([like(torch.empty(0), panels.unpacked(number)) for number in numbers], 1).to(dtype)
            return (stack.mT if transposed else stack).reshape(shape).contiguous()

        is_exact = panels.format in (F32, named_format(dtype, "its dtype"))
        self._swapper.swap(weight, read if is_exact else None, rows)
