"""What `torch.compile` sees of Octavo. It must never trace the inside, which works with arrays' addresses."""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

Function = TypeVar("Function", bound=Callable)
Class = TypeVar("Class", bound=type)

OPS: dict[str, Callable] = {}
OBJECTS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_TRACER = "torch._dynamo"
_hidden_functions: dict[Callable, Callable] = {}
_numbers, _modules = itertools.count(), sys.modules


def handle_for(owner: object) -> np.ndarray:
    """Its number, by which an op finds it. A compiled graph takes an array as an input, so it serves any owner."""
    OBJECTS[number := next(_numbers)] = owner
    return np.array([number])


def _hidden(function: Callable) -> Callable:
    """After a break in its graph, torch runs a function as it is, but tries to trace each one that that calls."""
    if function not in _hidden_functions:
        _hidden_functions[function] = _modules["torch"].compiler.disable(function)
    return _hidden_functions[function]


def _with_own_code(entry: Any) -> Any:
    """torch limits how often it compiles one code object, which every wrapper would otherwise share."""
    entry.__code__ = entry.__code__.replace(co_name=entry.__name__)
    return entry


def traced_as_op(
    results: Callable[..., list] | None = None, writes: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """In a compiled graph, the function is one opaque node.

    `results` takes its arguments by name, and gives empty tensors for what it returns: first those that `out` stands
    for. `writes` names the arguments that it changes.
    """

    def decorate(function: Any) -> Any:
        OPS[name := function.__qualname__] = function
        positional = function.__code__.co_varnames[: function.__code__.co_argcount]

        @functools.wraps(function)
        def entry(*arguments: Any, **keywords: Any) -> Any:
            if _TRACER not in _modules:
                return function(*arguments, **keywords)
            if not _modules["torch"].compiler.is_dynamo_compiling():
                return _hidden(function)(*arguments, **keywords)
            from octavo import custom_op

            return custom_op.call(name, results, writes, positional, arguments, keywords)

        return _with_own_code(entry)

    return decorate


def untraced(function: Function) -> Function:
    """A compiled function's graph breaks here, and this runs as it is."""

    @functools.wraps(function)
    def entry(*arguments: Any, **keywords: Any) -> Any:
        return (_hidden(function) if _TRACER in _modules else function)(*arguments, **keywords)

    return _with_own_code(entry)


def methods_untraced(cls: Class) -> Class:
    """Those that callers use, unless they are ops."""
    for name, method in list(vars(cls).items()):
        is_public = not name.startswith("_") or name in ("__init__", "__enter__", "__exit__", "__next__")
        if is_public and type(method) is type(untraced) and method.__qualname__ not in OPS:
            setattr(cls, name, untraced(method))
    return cls
