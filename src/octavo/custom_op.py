"""The one torch operator that stands for every op in a compiled graph. It is imported when tracing first meets an op.

An operator takes only tensors, numbers and strings. So a call's arguments are flattened into lists of tensors and
numbers, and a *plan*: the source text of a Python literal, which says how to rebuild the arguments from those lists.
"""

import ast
import dataclasses
import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from octavo.op_registry import OBJECTS, OPS

torch.library.define(
    "octavo::call", "(str plan, Tensor[] read, Tensor(a!)[] written, SymInt[] whole, float[] real) -> ()"
)

Parts = dict[str, list]  # the operator's four lists, by their names in its schema


def _flatten(value: Any, parts: Parts, writing: bool) -> str:
    """Move the tensors and numbers in `value` into `parts`, and return the plan that rebuilds it.

    `writing` says that the op changes those tensors. torch traces this function, and the plan becomes a constant.
    """

    def place(kind: str, part: Any, tag: str = "part") -> str:
        parts[kind].append(part)
        return f"('{tag}', '{kind}', {len(parts[kind]) - 1})"

    if value is None or isinstance(value, bool | str):
        return f"('constant', {value!r})"
    if isinstance(value, int | float):
        return place("whole" if isinstance(value, int) else "real", value)
    if isinstance(value, list | tuple | range):
        members = ", ".join([_flatten(member, parts, writing) for member in value])
        return f"('list', [{members}])"
    if isinstance(value, dict):
        members = ", ".join([f"'{key}': {_flatten(value[key], parts, writing)}" for key in value])
        return "('dict', {" + members + "})"
    if isinstance(value, np.ndarray | torch.Tensor):
        tensor = torch.as_tensor(value)
        return place("written", tensor) if writing else place("read", tensor.detach())
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        fields_plan = _flatten(fields, parts, False)
        return f"('dataclass', '{type(value).__module__}', '{type(value).__name__}', {fields_plan})"
    # A cache, a step or a layer travels as its handle. Marking the handle as written orders the ops on one cache.
    return place("written" if writing else "read", torch.from_numpy(value.handle), "object")


def _rebuild(plan: tuple, parts: Parts) -> Any:
    """Undo `_flatten`, given its plan after parsing."""
    match plan:
        case "constant", value:
            return value
        case "part", kind, number:
            return parts[kind][number]
        case "list", members:
            return [_rebuild(member, parts) for member in members]
        case "dict", members:
            return {key: _rebuild(member, parts) for key, member in members.items()}
        case "dataclass", module, name, fields:
            return getattr(importlib.import_module(module), name)(**_rebuild(fields, parts))
        case "object", kind, number:
            return OBJECTS[parts[kind][number].item()]
    raise AssertionError(f"unknown plan {plan!r}")


_parse = cache(ast.literal_eval)


@torch.library.impl("octavo::call", "CompositeExplicitAutograd")
def _run(plan: str, read: list, written: list, whole: list, real: list) -> None:
    """Rebuild the call and make it. This runs each time that the compiled graph does."""
    name, unchanged_plan, changed_plan, outputs_plan = _parse(plan)
    parts = {"read": read, "written": written, "whole": whole, "real": real}
    unchanged = _rebuild(unchanged_plan, parts)
    changed = _rebuild(changed_plan, parts)
    outputs = _rebuild(outputs_plan, parts)
    if outputs:
        changed["out"] = outputs[0]
    returned = OPS[name](**unchanged, **changed)
    if len(outputs) > 1:  # the op allocates any further result, such as an LSE, for itself
        for output, result in zip(outputs[1:], returned[1:], strict=True):
            output.copy_(result)


torch.library.register_fake("octavo::call", lambda *_: None)


def call(
    name: str, results: Callable | None, writes: tuple[str, ...], positional: tuple, arguments: tuple, keywords: dict
) -> Any:
    """Put a call of the op `name` in the graph that torch is tracing, and return its results.

    `results` and `writes` are those of `tracing.traced_as_op`. `positional` names the op's positional parameters.
    """
    if len(arguments) > len(positional):
        raise TypeError(f"{name} takes at most {len(positional)} positional arguments")
    named = {**dict(zip(positional, arguments, strict=False)), **keywords}
    out = named.pop("out", None)
    outputs = results(**named) if results else []
    if out is not None:
        outputs = [out, *outputs[1:]]
    changed = {key: named.pop(key) for key in writes if key in named}

    parts: Parts = {"read": [], "written": [], "whole": [], "real": []}
    unchanged_plan = _flatten(named, parts, False)
    changed_plan = _flatten(changed, parts, True)
    outputs_plan = _flatten(outputs, parts, True)
    plan = f"('{name}', {unchanged_plan}, {changed_plan}, {outputs_plan})"
    torch.ops.octavo.call(plan, parts["read"], parts["written"], parts["whole"], parts["real"])

    if not outputs:
        return None
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
