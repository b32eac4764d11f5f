"""Noticing that a model has been changed, before or since Octavo took over a part of it."""

import copy
import functools
import operator
from collections.abc import Callable, Collection
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch.nn.modules import module as torch_modules

from octavo.tracing import untraced

_PLAIN_TYPES = bool, int, float, str, type(None)
_NOTES = {"name_or_path", "training"}  # attributes that take no part in the arithmetic of inference


def _settings_of(module: torch.nn.Module) -> dict[str, Any]:
    """Its plain attributes, such as `scaling` or `variance_epsilon`. A linear layer's weight says all about that."""
    if isinstance(module, torch.nn.Linear):
        return {}
    return {name: value for name, value in vars(module).items() if name[0] != "_" and isinstance(value, _PLAIN_TYPES)}


def _is_library_code(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(("transformers.", "torch.nn."))


def is_as_configured(decoder: Any) -> bool:
    """Whether a decoder has the modules, the settings and the RoPE frequencies that its config would give it."""
    config = copy.deepcopy(decoder.config)
    with torch.device("meta"):
        expected = dict(type(decoder)(config).eval().named_modules())
    for name, part in decoder.named_modules():
        twin = expected.pop(name, None)
        if type(part) is not type(twin) or not _is_library_code(type(part).forward):
            return False
        # The embeddings' own module runs in either case.
        own, usual = _settings_of(part), _settings_of(twin)
        if part is not decoder.embed_tokens and any(own.get(key) != usual[key] for key in usual.keys() - _NOTES):
            return False
    frequencies = dict(type(decoder.rotary_emb)(config).named_buffers())
    return not expected and all(
        name in frequencies and _are_alike(buffer, frequencies[name])
        for name, buffer in decoder.rotary_emb.named_buffers()
    )


def _are_alike(buffer: torch.Tensor, usual: torch.Tensor) -> bool:
    """Casting a model rounds its frequencies too, which is not a change that anyone meant."""
    roundings = (usual.to(dtype).to(buffer.dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16))
    return any(torch.equal(buffer, rounded) for rounded in roundings)


class Watch:
    """Whether a module still has the same parts, weights, settings and buffers, with nobody's hooks on those parts.

    It is asked on every call, so it keeps flat lists of dictionaries and keys, which C loops compare.
    """

    def __init__(self, module: torch.nn.Module, config_fields: Collection[str] = ()) -> None:
        self._parts = parts = list(module.modules())
        self._classes: list[Any] = list(map(type, parts))
        self._forwards = {kind: kind.forward for kind in self._classes}
        objects = [(table, name) for part in parts for table in (part._modules, part._parameters) for name in table]
        objects += [(vars(part), "forward") for part in parts[1:]]
        objects += [(vars(part), "config") for part in parts if "config" in vars(part)]
        self._objects = _Slots(objects)
        settings = [(vars(part), name) for part in parts for name in _settings_of(part).keys() - _NOTES]
        self._settings = _Slots(settings + [(vars(module.config), name) for name in config_fields])
        self._settings.contents = copy.deepcopy(self._settings.contents)  # a config has lists and dictionaries
        self._buffers = [
            (part, name, buffer.clone()) for part in parts for name, buffer in part.named_buffers(recurse=False)
        ]
        self._hooks = [hooks for part in parts[1:] for hooks in (part._forward_hooks, part._forward_pre_hooks)]
        if len(parts) > 1:
            self._hooks += torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks

    def __bool__(self) -> bool:
        # transformers leaves its own hooks in place, and they do nothing until their outputs are asked for.
        hooks = chain.from_iterable(map(dict.values, filter(None, self._hooks)))
        return (
            all(map(_is_library_code, hooks))
            and all(map(operator.is_, self._objects.now(), self._objects.contents))
            and self._has_same_settings()
            and list(map(type, self._parts)) == self._classes
            and all(kind.forward is forward for kind, forward in self._forwards.items())
            and all(torch.equal(getattr(part, name), contents) for part, name, contents in self._buffers)
        )

    def _has_same_settings(self) -> bool:
        try:
            return self._settings.now() == self._settings.contents
        except (RuntimeError, ValueError):  # a number has been replaced by a tensor or an array
            return False


class _Slots:
    """Entries of dictionaries, and what they held at first."""

    def __init__(self, slots: list[tuple[dict, str]]) -> None:
        self._tables, self._names = [table for table, _ in slots], [name for _, name in slots]
        self.contents = self.now()

    def now(self) -> list[Any]:
        return list(map(dict.get, self._tables, self._names))


class Replacement:
    """A module's `forward`. `served` runs unless the module has been changed, or it returns None."""

    def __init__(
        self, module: torch.nn.Module, served: Callable[..., Any], undo: ExitStack, config_fields: Collection[str] = ()
    ) -> None:
        """`config_fields` are those of the module's config that `served` depends on."""
        functools.update_wrapper(self, module.forward)  # transformers reads its signature
        self.served, self._stock, self._is_unchanged = served, module.forward, Watch(module, config_fields)
        module.forward = self
        undo.callback(delattr, module, "forward")

    @untraced
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.served(*arguments, **keywords) if self._is_unchanged else None
        return self.stock(*arguments, **keywords) if result is None else result

    def stock(self, *arguments: Any, **keywords: Any) -> Any:
        return self._stock(*arguments, **keywords)
