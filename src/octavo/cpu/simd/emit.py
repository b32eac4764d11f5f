"""The state of code generation, and the two kinds of kernel function."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from llvmlite import ir

if TYPE_CHECKING:
    from octavo.cpu.simd.target import Target

Function = TypeVar("Function", bound=Callable[..., Any])

BIT = ir.IntType(1)
INT8 = ir.IntType(8)
INT16 = ir.IntType(16)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOAT = ir.FloatType()
POINTER = INT8.as_pointer()
VOID = ir.VoidType()


class Value:
    """The base of what exists when a kernel runs, such as a tile or a view, as Python sees it during code generation.

    To cross a `@native` function, a value is split into one LLVM value and its `traits`, and is rebuilt from those.
    """

    @property
    def traits(self) -> Hashable:
        """What is known of the value at compile time, beyond its class. Numba specialises functions on this."""
        return None

    def to_ir(self) -> ir.Value:
        """Pack everything that is known only at run time into one LLVM value."""
        raise NotImplementedError

    @classmethod
    def from_ir(cls, value: ir.Value, traits: Any) -> Self:
        """Rebuild a value from the results of `to_ir` and `traits`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Emitter:
    """Where instructions are being emitted, for which target, and how to emit a call to a `@native` function."""

    builder: ir.IRBuilder
    target: "Target"
    call_native: Callable[["Native", Sequence[Any]], Any]


_emitter: ContextVar[Emitter] = ContextVar("emitter")


@contextmanager
def emitting(emitter: Emitter) -> Iterator[None]:
    """Make `emitter` the current one for the block."""
    token = _emitter.set(emitter)
    try:
        yield
    finally:
        _emitter.reset(token)


def builder() -> ir.IRBuilder:
    """The builder that instructions go to now."""
    return _emitter.get().builder


def target() -> "Target":
    """The target that code is being generated for, which need not be this machine's."""
    return _emitter.get().target


def intrinsic(name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Emit a call to an LLVM intrinsic, declaring it if the module has not used it yet."""
    module = builder().module
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder().call(module.globals.get(name) or ir.Function(module, signature, name), args)


def aggregate(container: ir.Type, members: Sequence[ir.Value]) -> ir.Value:
    """Build an LLVM array or struct of the type `container` from its members."""
    value = ir.Constant(container, ir.Undefined)
    for index, member in enumerate(members):
        value = builder().insert_value(value, member, index)
    return value


def hold(*vectors: ir.Value) -> None:
    """Force these vectors into registers here, before any later load starts. This emits no instruction.

    Left to itself LLVM hoists loads and moves accumulators about, and a tile that fills the registers then spills.
    """
    if letter := target().register_class:
        signature = ir.FunctionType(VOID, [vector.type for vector in vectors])
        constraints = f"{letter}," * len(vectors) + "~{memory}"
        builder().asm(signature, "", constraints, vectors, side_effect=True)


class CompileTime:
    """The base of objects that `@native` functions may name as globals."""


@dataclass(frozen=True)
class Native(CompileTime):
    """A function that Numba compiles. Calling it emits a call to the compiled code."""

    function: Callable[..., Any]
    inline: bool

    def __call__(self, *args: Any) -> Any:
        return _emitter.get().call_native(self, args)


@dataclass(frozen=True)
class Unrolled(CompileTime):
    """A function that runs as Python during code generation, even when a `@native` function calls it."""

    function: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def native(function: Function) -> Function:
    """Compile `function` with Numba, for each set of argument types, and inline it in its callers."""
    return cast(Function, Native(function, inline=True))


def outlined(function: Function) -> Function:
    """Like `native`, but its callers share one copy. Inlining a large function would slow compilation."""
    return cast(Function, Native(function, inline=False))


def unrolled(function: Function) -> Function:
    """Run `function` while code is generated, wherever a kernel calls it."""
    return cast(Function, Unrolled(function))


@unrolled
def switch(index: Any, options: Sequence[Any], function: Callable[..., Any], *args: Any) -> None:
    """Call `function(options[index], *args)`, which turns a run-time choice into a compile-time constant.

    The function is emitted once for each option. An index that is out of range calls nothing.
    """
    done = builder().append_basic_block()
    branch = builder().switch(INT64(index) if isinstance(index, int) else index.to_ir(), done)
    for number, option in enumerate(options):
        case = builder().append_basic_block()
        branch.add_case(INT64(number), case)
        builder().position_at_end(case)
        function(option, *args)
        builder().branch(done)
    builder().position_at_end(done)
