"""Atomics and calls through function pointers, for the thread pool. Every atomic is sequentially consistent."""

from typing import Any

from llvmlite import ir

from octavo.cpu.simd.emit import INT64, builder, target, unrolled
from octavo.cpu.simd.tile import Tile, index
from octavo.cpu.simd.view import View

_ORDER = "seq_cst"


def _word(view: View) -> ir.Value:
    return builder().bitcast(view.pointer, INT64.as_pointer())


@unrolled
def atomic_load(word: View) -> Any:
    return Tile([builder().load_atomic(_word(word), _ORDER, 8)])


@unrolled
def atomic_swap(word: View, value: int) -> Any:
    """Store `value`, and return the word's earlier value."""
    return Tile([builder().atomic_rmw("xchg", _word(word), index(value), _ORDER)])


@unrolled
def atomic_add(word: View, amount: int) -> Any:
    """Add `amount`, and return the word's earlier value."""
    return Tile([builder().atomic_rmw("add", _word(word), index(amount), _ORDER)])


@unrolled
def compare_and_swap(word: View, expected: int, value: int) -> Any:
    """Store `value` if the word equals `expected`, and return whether it did."""
    return Tile([builder().extract_value(builder().cmpxchg(_word(word), index(expected), index(value), _ORDER), 1)])


@unrolled
def pause() -> None:
    """Tell the core that this thread is spinning."""
    target().pause()


@unrolled
def call(function: View, *args: Any) -> Any:
    """Call the C function at `function`, whose arguments and result are integers or pointers."""
    values = [arg.pointer if isinstance(arg, View) else index(arg) for arg in args]
    signature = ir.FunctionType(INT64, [value.type for value in values])
    return Tile([builder().call(builder().bitcast(function.pointer, signature.as_pointer()), values)])
