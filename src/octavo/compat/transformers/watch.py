"""Noticing that a model has been changed since Octavo took over a part of it."""

import functools
import operator
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch

from octavo.tracing import untraced


class Watch:
    """Whether a module still has the same parts and weights, with nobody's hooks on those parts."""

    def __init__(self, module: torch.nn.Module) -> None:
        parts = list(module.modules())
        slots = [(table, name) for part in parts for table in (part._modules, part._parameters) for name in table]
        slots += [(vars(part), "forward") for part in parts[1:]]
        self._tables, self._names = map(list, zip(*slots, strict=True))
        self._contents = [table.get(name) for table, name in slots]
        self._hooks = [hooks for part in parts[1:] for hooks in (part._forward_hooks, part._forward_pre_hooks)]

    def __bool__(self) -> bool:
        # transformers leaves its own hooks in place, and they do nothing until their outputs are asked for.
        hooks = chain.from_iterable(map(dict.values, filter(None, self._hooks)))
        if not all(str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks):
            return False
        return all(map(operator.is_, map(dict.get, self._tables, self._names), self._contents))


class Replacement:
    """A module's `forward`. `served` runs unless the module has been changed, or it returns None."""

    def __init__(self, module: torch.nn.Module, served: Callable[..., Any], undo: ExitStack) -> None:
        functools.update_wrapper(self, module.forward)  # transformers reads its signature
        self.served, self._stock, self._is_unchanged = served, module.forward, Watch(module)
        module.forward = self
        undo.callback(delattr, module, "forward")

    @untraced
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.served(*arguments, **keywords) if self._is_unchanged else None
        return self.stock(*arguments, **keywords) if result is None else result

    def stock(self, *arguments: Any, **keywords: Any) -> Any:
        return self._stock(*arguments, **keywords)
