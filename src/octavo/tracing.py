"""Decorators that keep `torch.compile` out of Octavo's code, which works with arrays' addresses and cannot be traced.

An op becomes one opaque node of the graph. Every other public function breaks the graph, and runs as plain Python.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from octavo.op_registry import OPS, handle_for

__all__ = ["handle_for", "methods_untraced", "traced_as_op", "untraced"]

Function = TypeVar("Function", bound=Callable)
Class = TypeVar("Class", bound=type)

_TRACER = "torch._dynamo"  # until this module has been imported, nothing can be tracing
_PUBLIC_SPECIAL_METHODS = ("__init__", "__enter__", "__exit__", "__next__")
_hidden_functions: dict[Callable, Callable] = {}
_modules = sys.modules


def _hidden(function: Callable) -> Callable:
    """Wrap `function` so that torch traces neither it nor what it calls.

    After a graph break torch runs the function as plain Python, but still tries to trace whatever that calls.
    """
    if function not in _hidden_functions:
        _hidden_functions[function] = _modules["torch"].compiler.disable(function)
    return _hidden_functions[function]


def _with_own_code(entry: Any) -> Any:
    """Give a wrapper its own code object, as torch limits how often it recompiles any one of them."""
    entry.__code__ = entry.__code__.replace(co_name=entry.__name__)
    return entry


def traced_as_op(
    results: Callable[..., list] | None = None, writes: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """Decorate an op, so that it is one opaque node in a compiled graph.

    `results` takes the op's arguments by name, and returns a list of empty tensors like the op's results. The first
    entry is what `out=` stands for. `writes` names the other arguments that the op changes in place.
    """

    def decorate(function: Any) -> Any:
        name = function.__qualname__
        OPS[name] = function
        positional = function.__code__.co_varnames[: function.__code__.co_argcount]

        @functools.wraps(function)
        def entry(*arguments: Any, **keywords: Any) -> Any:
            if _TRACER not in _modules:
                return function(*arguments, **keywords)
            if not _modules["torch"].compiler.is_dynamo_compiling():
                return _hidden(function)(*arguments, **keywords)
            from octavo import custom_op  # which imports torch

            return custom_op.call(name, results, writes, positional, arguments, keywords)

        return _with_own_code(entry)

    return decorate


def untraced(function: Function) -> Function:
    """Decorate a function, so that it breaks a compiled graph and runs as plain Python."""

    @functools.wraps(function)
    def entry(*arguments: Any, **keywords: Any) -> Any:
        if _TRACER in _modules:
            return _hidden(function)(*arguments, **keywords)
        return function(*arguments, **keywords)

    return _with_own_code(entry)


def methods_untraced(cls: Class) -> Class:
    """Decorate a class, so that each public method that is not an op is `untraced`."""
    for name, method in list(vars(cls).items()):
        is_public = not name.startswith("_") or name in _PUBLIC_SPECIAL_METHODS
        if is_public and inspect.isfunction(method) and method.__qualname__ not in OPS:
            setattr(cls, name, untraced(method))
    return cls
