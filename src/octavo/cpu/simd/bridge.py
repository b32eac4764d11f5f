"""The bridge to Numba, which is imported only when something has to be compiled.

Numba infers types and lowers control flow. Whenever it meets an operation on a tile, a view, a record or a constant,
the operation is run as Python: once on a throwaway builder to learn the result's type, and once to emit it.
Numba's output is collected unoptimised, so a kernel can be built for a CPU other than this one.
"""

import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from llvmlite import binding, ir
from numba.core import cgutils, codegen, compiler, registry, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import lower_constant
from numba.core.typing import templates
from numba.extending import (
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    typeof_impl,
)

from octavo.cpu.simd import llvm
from octavo.cpu.simd.emit import BIT, FLOAT, INT8, INT64, POINTER, CompileTime, Emitter, Native, Value, emitting
from octavo.cpu.simd.target import Target
from octavo.cpu.simd.tile import Tile
from octavo.cpu.simd.view import View
from octavo.formats import U8, Format

_compilation: ContextVar["Compilation"] = ContextVar("compilation")
_SCALARS = {BIT: types.boolean, INT64: types.int64, FLOAT: types.float32}


@dataclass(frozen=True)
class Constant(Value):
    """A compile-time constant, which is any hashable object. It is part of Numba's type, and has no run-time data."""

    value: Hashable

    @property
    def traits(self) -> Hashable:
        return self.value

    def to_ir(self) -> ir.Value:
        return INT8(0)

    @classmethod
    def from_ir(cls, value: ir.Value, traits: Any) -> Any:
        return traits


@dataclass(frozen=True)
class Method(Value):
    """A method that has been looked up on a value and not yet called."""

    owner: Value
    name: str

    @property
    def traits(self) -> tuple:
        return type(self.owner), self.owner.traits, self.name

    def to_ir(self) -> ir.Value:
        return self.owner.to_ir()

    @classmethod
    def from_ir(cls, value: ir.Value, traits: Any) -> Self:
        owner_class, owner_traits, name = traits
        return getattr(owner_class.from_ir(value, owner_traits), name)


class Staged(types.Callable):
    """Numba's type for every `Value`, made of the value's class, its traits and its LLVM type.

    The type is callable, as a constant may be a function and a `Method` is one.
    """

    def __init__(self, value_class: type[Value], traits: Hashable, ir_type: ir.Type) -> None:
        self.value_class = value_class
        self.traits = traits
        self.ir_type = ir_type
        super().__init__(f"{value_class.__name__}({traits})")

    @property
    def key(self) -> tuple:
        return self.value_class, self.traits, str(self.ir_type)

    @property
    def mangling_args(self) -> tuple[str, tuple]:
        return self.value_class.__name__, ()

    def get_call_type(self, context: Any, args: Sequence[types.Type], kws: dict) -> templates.Signature:
        if kws:
            raise TypeError("kernel functions take positional arguments only")
        return templates.signature(_result_type(operator.call, self, *args), *args, recvr=self)

    def get_call_signatures(self) -> tuple[tuple, bool]:
        return (), True

    def get_impl_key(self, signature: templates.Signature) -> type:
        return Staged


@register_model(Staged)
class _StagedModel(models.PrimitiveModel):
    """Tells Numba to hold a `Staged` value as one LLVM value."""

    def __init__(self, manager: Any, staged: Staged) -> None:
        super().__init__(manager, staged, staged.ir_type)


def _to_python(builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> Any:
    """Turn one of Numba's values into what an `@unrolled` function sees. Run-time numbers become scalar tiles."""
    if isinstance(kind, Staged):
        return kind.value_class.from_ir(value, kind.traits)
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, types.BaseTuple):
        members = [_to_python(builder, member, builder.extract_value(value, i)) for i, member in enumerate(kind)]
        return kind.instance_class(*members) if isinstance(kind, types.BaseNamedTuple) else tuple(members)
    return Tile([value]).astype(FLOAT) if kind == types.float64 else Tile([value])


def _to_numba(builder: ir.IRBuilder, thing: Any) -> tuple[types.Type, ir.Value]:
    """Turn a Python object into Numba's type and an LLVM value. What is no number or `Value` becomes a constant."""
    context = registry.cpu_target.target_context
    if thing is None:
        return types.none, context.get_dummy_value()
    if isinstance(thing, int | float):
        kind = types.float32 if isinstance(thing, float) else types.literal(thing)
        return kind, context.get_constant(types.unliteral(kind), thing)
    if isinstance(thing, Tile) and thing.is_scalar:
        scalar = thing if thing.kind in _SCALARS else thing.astype(INT64)
        return _SCALARS[scalar.kind], scalar.to_ir()
    if isinstance(thing, tuple) and any(isinstance(member, Value) for member in thing):
        kinds, values = zip(*(_to_numba(builder, member) for member in thing), strict=True)
        kind = types.BaseTuple.from_types(kinds, type(thing))
        return kind, context.make_tuple(builder, kind, values)
    if inspect.ismethod(thing) and isinstance(thing.__self__, Value):
        thing = Method(thing.__self__, thing.__name__)
    staged = thing if isinstance(thing, Value) else Constant(thing)
    value = staged.to_ir()
    return Staged(type(staged), staged.traits, value.type), value


class _Lowered(NamedTuple):
    """A value as Numba holds it."""

    kind: types.Type
    value: ir.Value


def _run(
    operation: Callable, builder: ir.IRBuilder, kinds: Sequence[types.Type], values: Sequence[ir.Value]
) -> _Lowered:
    """Run a Python operation on Numba's values, so that it emits its instructions with `builder`."""
    compilation = _compilation.get()
    with emitting(compilation.emitter(builder)):
        args = [_to_python(builder, kind, value) for kind, value in zip(kinds, values, strict=True)]
        kind, value = _to_numba(builder, operation(*args))
    return _Lowered(kind, value)


def _result_type(operation: Callable, *kinds: types.Type) -> types.Type:
    """Find the type of an operation's result, by running it in a function that is then thrown away."""
    known = _compilation.get().result_types
    if (operation, kinds) not in known:
        context = registry.cpu_target.target_context
        signature = ir.FunctionType(ir.VoidType(), [context.get_value_type(kind) for kind in kinds])
        function = ir.Function(ir.Module(), signature, "throwaway")
        builder = ir.IRBuilder(function.append_basic_block())
        known[operation, kinds] = _run(operation, builder, kinds, function.args).kind
    return known[operation, kinds]


def _lowering(operation: Callable) -> Callable:
    """Wrap an operation in the signature with which Numba asks for its code."""
    return lambda context, builder, signature, values: _run(operation, builder, signature.args, values).value


@lower_builtin(Staged, Staged, types.VarArg(types.Any))
def _lower_call(context: Any, builder: ir.IRBuilder, signature: templates.Signature, values: list) -> ir.Value:
    kinds = signature.args if signature.recvr is None else (signature.recvr, *signature.args)
    return _run(operator.call, builder, kinds, values).value


@templates.infer_getattr
class _Attributes(templates.AttributeTemplate):
    """Gives Numba the types of a `Staged` value's attributes."""

    key = Staged

    def generic_resolve(self, kind: Staged, name: str) -> types.Type | None:
        # Numba probes every callable for `__call__`, and would go on to probe the answer.
        return None if name == "__call__" else _result_type(getattr, kind, types.literal(name))


@lower_getattr_generic(Staged)
def _lower_getattr(context: Any, builder: ir.IRBuilder, kind: Staged, value: ir.Value, name: str) -> ir.Value:
    return _run(operator.attrgetter(name), builder, [kind], [value]).value


@lower_setattr_generic(Staged)
def _lower_setattr(context: Any, builder: ir.IRBuilder, signature: Any, values: list, name: str) -> None:
    _run(lambda owner, value: setattr(owner, name, value), builder, signature.args, values)


def _support_operator(operation: Callable, arity: int) -> None:
    """Let `@native` functions apply an operator to `Value`s, by running the Python operator."""

    @templates.infer_global(operation)
    class Typing(templates.AbstractTemplate):
        key = operation
        prefer_literal = True

        def generic(self, args: Sequence[types.Type], kws: dict) -> templates.Signature | None:
            staged = any(isinstance(arg, Staged) for arg in args[:2])
            return templates.signature(_result_type(operation, *args), *args) if staged else None

    patterns = [(Staged, *[types.Any] * (arity - 1))]
    if arity == 2:
        patterns += [(types.Number, Staged)]
    for pattern in patterns:
        lower_builtin(operation, *pattern)(_lowering(operation))


_BINARY_OPERATORS = (
    operator.add,
    operator.sub,
    operator.mul,
    operator.truediv,
    operator.iadd,
    operator.isub,
    operator.imul,
    operator.and_,
    operator.or_,
    operator.lt,
    operator.le,
    operator.gt,
    operator.ge,
    operator.getitem,
)
for _operator in _BINARY_OPERATORS:
    _support_operator(_operator, 2)
_support_operator(operator.setitem, 3)
_support_operator(operator.neg, 1)
_support_operator(abs, 1)

# These are the globals that a `@native` function may name, besides numbers.
for _class in (CompileTime, Format):
    typeof_impl.register(_class)(lambda value, _: Staged(Constant, value, INT8))
lower_constant(Staged)(lambda *_: INT8(0))


class _Collector(codegen.CPUCodeLibrary):
    """Takes the place of Numba's code library, which would optimise and load each function for this CPU."""

    def __init__(self, modules: list[binding.ModuleRef], inlining: str) -> None:
        super().__init__(registry.cpu_target.target_context.codegen(), "octavo")
        self.modules = modules
        self.inlining = inlining  # the LLVM attribute: "alwaysinline" or "noinline"

    def add_ir_module(self, module: ir.Module) -> None:
        for function in module.functions:
            if not function.is_declaration and "alwaysinline" not in function.attributes:
                function.attributes.add(self.inlining)
        self.modules.append(binding.parse_assembly(cgutils.normalize_ir_text(str(module))))

    def add_linking_library(self, library: codegen.CodeLibrary) -> None:
        self.modules.append(library._get_module_for_linking())  # one of Numba's own functions, such as `min`

    def finalize(self) -> None:
        pass


class Compilation:
    """The state of compiling one kernel for one target: the functions and the LLVM modules made so far."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.modules: list[binding.ModuleRef] = []
        self.functions: dict[Hashable, compiler.CompileResult] = {}
        self.result_types: dict[Hashable, types.Type] = {}

    def emitter(self, builder: ir.IRBuilder) -> Emitter:
        return Emitter(builder, self.target, lambda function, args: self._call(builder, function, args))

    def _call(self, builder: ir.IRBuilder, function: Native, args: Sequence[Any]) -> Any:
        """Emit a call to a `@native` function, and return its result."""
        converted = [_to_numba(builder, arg) for arg in args]
        # Integers are run-time arguments: LLVM propagates constants more cheaply than Numba specialises on them.
        kinds = tuple(types.unliteral(kind) for kind, _ in converted)
        compiled = self._compile(function, kinds)
        context = registry.cpu_target.target_context
        result = compiled.signature.return_type
        _, value = context.call_internal_no_propagate(
            builder, compiled.fndesc, compiled.signature, [value for _, value in converted]
        )
        return None if result == types.none else _to_python(builder, types.unliteral(result), value)

    def _compile(self, function: Native, kinds: tuple[types.Type, ...]) -> compiler.CompileResult:
        """Compile a `@native` function, once for each set of argument types."""
        if (function, kinds) not in self.functions:
            flags = compiler.Flags()
            flags.no_compile = True
            flags.no_cpython_wrapper = True
            flags.no_cfunc_wrapper = True
            flags.no_rewrites = True
            flags.error_model = "numpy"  # kernels cannot raise
            library = _Collector(self.modules, "alwaysinline" if function.inline else "noinline")
            cpu = registry.cpu_target
            self.functions[function, kinds] = compiler.compile_extra(
                cpu.typing_context, cpu.target_context, function.function, kinds, None, flags, {}, library
            )
        return self.functions[function, kinds]


@global_compiler_lock
def compile_kernel(function: Native, constants: Sequence[Hashable], target: Target) -> binding.ModuleRef:
    """Return the optimised IR of `int64 entry(void *arguments, int64 item, void *scratch)`.

    The entry calls `function(arguments, item, scratch, *constants)`; the first parameter's annotation
    names the arguments' record. It returns the function's result, or 0 if there is none.
    """
    compilation = Compilation(target)
    record = next(iter(inspect.signature(function.function).parameters.values())).annotation
    module = registry.cpu_target.target_context.create_module("entry")
    entry = ir.Function(module, ir.FunctionType(INT64, [POINTER, INT64, POINTER]), llvm.ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    arguments, item, scratch = entry.args
    token = _compilation.set(compilation)
    try:
        with emitting(compilation.emitter(builder)):
            status = function(record.at(View(U8, arguments)), Tile([item]), View(U8, scratch), *constants)
    finally:
        _compilation.reset(token)
    builder.ret(INT64(0) if status is None else status.to_ir())
    libraries = {id(library): library for library in compilation.modules}.values()  # each only once
    # Callers are linked first, as the linker drops those of Numba's functions that nothing refers to yet.
    return llvm.optimise([binding.parse_assembly(str(module)), *reversed(libraries)], target)
