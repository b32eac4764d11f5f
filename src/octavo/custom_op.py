"""The one torch operator that stands for every op in a compiled graph. It is imported when tracing first meets one.

An operator takes only tensors and numbers, so a call is taken apart into those and a *plan* for putting it together.
"""

import ast
import dataclasses
import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from octavo.tracing import OBJECTS, OPS

torch.library.define(
    "octavo::call", "(str plan, Tensor[] read, Tensor(a!)[] written, SymInt[] whole, float[] real) -> ()"
)


def _taken_apart(value: Any, parts: dict[str, list], writing: bool) -> str:
    """torch traces this, and what it returns is a constant."""

    def place(kind: str, part: Any, wrapper: str = "") -> str:
        parts[kind].append(part)
        return f"('{wrapper or kind}', '{kind}', {len(parts[kind]) - 1})"

    if value is None or isinstance(value, bool | str):
        return f"('constant', {value!r})"
    if isinstance(value, int | float):
        return place("whole" if isinstance(value, int) else "real", value)
    if isinstance(value, list | tuple | range):
        return "('list', [" + ", ".join([_taken_apart(each, parts, writing) for each in value]) + "])"
    if isinstance(value, dict):
        return (
            "('dict', {" + ", ".join([f"'{key}': {_taken_apart(value[key], parts, writing)}" for key in value]) + "})"
        )
    if isinstance(value, np.ndarray | torch.Tensor):
        tensor = torch.as_tensor(value)
        return place("written", tensor) if writing else place("read", tensor.detach())
    if dataclasses.is_dataclass(value):
        fields = _taken_apart(
            {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, parts, False
        )
        return f"('settings', '{type(value).__module__}', '{type(value).__name__}', {fields})"
    return place("written" if writing else "read", torch.from_numpy(value.handle), "object")


def _put_together(plan: tuple, parts: dict[str, list]) -> Any:
    match plan:
        case "constant", value:
            return value
        case "list", members:
            return [_put_together(member, parts) for member in members]
        case "dict", members:
            return {key: _put_together(member, parts) for key, member in members.items()}
        case "settings", module, name, fields:
            return getattr(importlib.import_module(module), name)(**_put_together(fields, parts))
        case "object", kind, number:
            return OBJECTS[parts[kind][number].item()]
    return parts[plan[1]][plan[2]]


_parsed = cache(ast.literal_eval)


@torch.library.impl("octavo::call", "CompositeExplicitAutograd")
def _run(plan: str, read: list, written: list, whole: list, real: list) -> None:
    name, *plans = _parsed(plan)
    parts = {"read": read, "written": written, "whole": whole, "real": real}
    unchanged, changed, results = (_put_together(each, parts) for each in plans)
    if results:
        changed["out"] = results[0]
    returned = OPS[name](**unchanged, **changed)
    for target, result in zip(results[1:], returned[1:] if results[1:] else (), strict=True):
        target.copy_(result)


torch.library.register_fake("octavo::call", lambda *_: None)


def call(
    name: str, results: Callable | None, writes: tuple[str, ...], positional: tuple, arguments: tuple, keywords: dict
) -> Any:
    if len(arguments) > len(positional):
        raise TypeError(f"{name} takes at most {len(positional)} positional arguments")
    named = {**dict(zip(positional, arguments, strict=False)), **keywords}
    out, made = named.pop("out", None), results(**named) if results else []
    made = made if out is None else [out, *made[1:]]
    changed = {key: named.pop(key) for key in writes if key in named}
    parts: dict[str, list] = {"read": [], "written": [], "whole": [], "real": []}
    plans = [_taken_apart(named, parts, False), _taken_apart(changed, parts, True), _taken_apart(made, parts, True)]
    torch.ops.octavo.call(f"('{name}', {', '.join(plans)})", *parts.values())
    return None if not made else made[0] if len(made) == 1 else tuple(made)
