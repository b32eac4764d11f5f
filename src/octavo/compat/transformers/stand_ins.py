"""Tensors that take the place of weights, keys and values which Octavo holds, with their shapes and types."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from octavo.errors import OctavoError

Read = Callable[[], torch.Tensor]
ReadRows = Callable[[torch.Tensor], torch.Tensor]


class StandIn(torch.Tensor):
    """It has no memory. An op that reads it gets the numbers afresh, and one that would change it raises."""

    read: Read
    rows: ReadRows | None
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, model: torch.Tensor, read: Read, rows: ReadRows | None = None, device: Any = "cpu") -> Self:
        self = torch.Tensor._make_wrapper_subclass(cls, model.shape, dtype=model.dtype, device=device)
        self.read, self.rows = read, rows
        return self

    @staticmethod
    def refuse_change() -> NoReturn:
        refuse_change()

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" and value is not self:
            self.refuse_change()
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<weights of shape {tuple(self.shape)} and {self.dtype}, which Octavo holds>"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, arguments: tuple = (), keywords: dict | None = None) -> Any:
        def result(read: Callable[[StandIn], torch.Tensor] = lambda each: each.read()) -> Any:
            plain, named = tree_map_only(StandIn, read, (arguments, keywords or {}))
            return op(*plain, **named)

        given = dict(zip((each.name for each in op._schema.arguments), arguments, strict=False)) | (keywords or {})
        written = [
            given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        for leaf in tree_leaves(written):
            if isinstance(leaf, StandIn):
                leaf.refuse_change()
        first = arguments[0]
        if op is torch.ops.aten.detach.default:
            return cls(first, first.read, first.rows, first.device)
        if op is torch.ops.aten.embedding.default and isinstance(first, cls) and first.rows:
            return first.rows(arguments[1])
        if not op.is_view:
            return result()
        # A view stands in too, or a change to it would be lost without a word.
        shaped = result(lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"))
        view = partial(cls, device=first.device)
        if torch.is_tensor(shaped):
            return view(shaped, lambda: result().contiguous())
        return [view(part, partial(lambda at: result()[at].contiguous(), at)) for at, part in enumerate(shaped)]


class CacheCopy(StandIn):
    """A copy of a cache's keys or values. It is read-only, since a change to it would never reach the cache."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        numbers = tensor.contiguous()
        return cls(numbers, lambda: numbers, device=numbers.device)

    @staticmethod
    def refuse_change() -> NoReturn:
        raise OctavoError("a patched model's cached keys and values cannot be changed; clone() them to get a copy")

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.read().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.read().tolist()

    def __deepcopy__(self, memo: dict) -> Any:
        return self.read().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self.read())


def refuse_change(*_: Any) -> NoReturn:
    raise OctavoError("a patched model's weights cannot be changed; change them before patch")


def _convert(model: torch.nn.Module, conversion: Callable, recurse: bool = True) -> torch.nn.Module:
    """Replaces `Module._apply`, which `to` and `float` call. It refuses before any parameter has been changed."""
    for dtype in {parameter.dtype for parameter in model.parameters() if isinstance(parameter, StandIn)}:
        if conversion(sample := torch.empty(0, dtype=dtype, device="cpu")) is not sample:
            raise OctavoError("a patched model cannot be cast or moved; do that before patch")
    return model


def _give_numbers(module: torch.nn.Module, state: dict, prefix: str, metadata: Any) -> None:
    """A hook that puts real tensors in a state dict. Tied weights are one tensor, so transformers saves them once."""
    given = vars(state).setdefault("_read_by_octavo", {}) if hasattr(state, "__dict__") else {}
    for name, parameter in module.named_parameters(prefix.removesuffix("."), recurse=False, remove_duplicate=False):
        if isinstance(parameter, StandIn):
            first = given.setdefault(id(parameter), name)
            state[name] = parameter.read() if first == name else state[first]


class Swapper:
    """Puts stand-ins wherever a model has a parameter, and notes in `undo` how to put it back."""

    def __init__(self, model: torch.nn.Module, undo: ExitStack) -> None:
        self._undo, self._places = undo, dict[int, list[tuple[torch.nn.Module, str]]]()
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                self._places.setdefault(id(parameter), []).append((module, name))
        undo.callback(model.register_load_state_dict_pre_hook(refuse_change).remove)
        model._apply = MethodType(_convert, model)
        undo.callback(delattr, model, "_apply")
        for module in model.modules():  # since a part of a model may be saved too
            undo.callback(module.register_state_dict_post_hook(_give_numbers).remove)

    def swap(self, parameter: torch.Tensor, read: Read | None, rows: ReadRows | None = None) -> None:
        """Replace a parameter everywhere. `read` gives its numbers again, and is None if they have been rounded."""
        places = self._places.pop(id(parameter))
        requires_grad = parameter.requires_grad
        kept = None if read else parameter  # so that it can be put back if the patch fails

        def put(new: torch.Tensor) -> None:
            for module, name in places:
                setattr(module, name, new)

        self._undo.callback(lambda: put(torch.nn.Parameter(read(), requires_grad) if read else kept))
        put(torch.nn.Parameter(StandIn(parameter, read or _refuse_to_read, rows), requires_grad=False))

    def freeze(self, parameter: torch.Tensor | None) -> None:
        """Make a small parameter read-only, since Octavo has copied it and would not see a change."""
        if parameter is not None and not isinstance(parameter, StandIn):
            numbers = parameter.detach().clone()
            self.swap(parameter, read=numbers.clone)


def _refuse_to_read() -> NoReturn:
    raise OctavoError("patch(weights=...) has rounded this model's weights, so the real ones are gone; load it again")
