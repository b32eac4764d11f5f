"""Records: C-like structs that Python packs and kernels read and write, declared once for both."""

import struct
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, get_args

from llvmlite import ir

from octavo.cpu.simd.emit import POINTER, CompileTime, Value
from octavo.cpu.simd.view import View
from octavo.formats import F32, I64, U8


def _packer(record: str, fields: list[str], layout: struct.Struct) -> Callable[..., bytes]:
    """Make a record's `pack`, with a parameter for each field, so that Python refuses a missing or an unknown one.

    It is generated from source, as a dataclass's `__init__` is, since a loop over keywords would slow every small call.
    """
    names = ", ".join(fields)
    scope: dict[str, Any] = {"_pack": layout.pack}
    exec(f"def {record}(*, {names}): return _pack({names})", scope)
    return scope[record]


class RecordClass(CompileTime, type):
    """The metaclass of records. It lets `@native` functions name a record's class, as in `Item.at(memory)`."""

    size: int


class _Field(NamedTuple):
    offset: int  # in bytes
    kind: Any  # `int`, `float`, a record's class, or the format of a view


def _parse_annotation(annotation: Any) -> tuple[Any, str]:
    """Return a field's kind, and its code for `struct`. Every number and address takes eight bytes."""
    if annotation is float:
        return float, "f4x"
    if isinstance(annotation, RecordClass):
        return annotation, f"{annotation.size}s"
    if not get_args(annotation):
        return annotation, "q"
    base, detail = get_args(annotation)
    if base is View:
        return detail, "q"
    if isinstance(base, RecordClass):
        return base, f"{base.size * detail}s"
    raise TypeError(f"a record's field cannot be {annotation}")


class Record(Value, metaclass=RecordClass):
    """Subclass this and annotate the fields: `int` (int64), `float` (fp32), a view such as `Floats`, or another record.

    `Annotated[Item, 4]` is an array of four records, which a kernel indexes as `record.items[n]`.

    In Python, `pack(field=value, ...)` gives a record's bytes. It takes an address for a view, and packed bytes for a
    record or an array of them, which it pads with zeros. In a kernel, an instance is a pointer to those bytes: reading
    an attribute emits a load, and assigning one emits a store. A view's stride is not stored.
    """

    size: ClassVar[int]  # in bytes
    pack: ClassVar[Callable[..., bytes]]  # takes every field by keyword
    _fields: ClassVar[dict[str, _Field]]
    memory: View

    def __init_subclass__(cls) -> None:
        cls._fields = {}
        layout = "="
        for name, annotation in cls.__annotations__.items():
            kind, code = _parse_annotation(annotation)
            cls._fields[name] = _Field(offset=struct.calcsize(layout), kind=kind)
            layout += code
        cls.size = struct.calcsize(layout)
        cls.pack = staticmethod(_packer(cls.__name__, list(cls._fields), struct.Struct(layout)))

    @classmethod
    def words(cls, *names: str) -> list[int]:
        """The offsets of these fields in 64-bit words, for Python that sees records as rows of an int64 array."""
        return [cls._fields[name].offset // I64.bytes for name in names]

    @classmethod
    def at(cls, memory: View) -> Self:
        """The record that starts at `memory`."""
        record = cls()
        vars(record)["memory"] = memory.cast(U8)  # `__setattr__` would take it for a field
        return record

    def to_ir(self) -> ir.Value:
        return self.memory.pointer

    @classmethod
    def from_ir(cls, value: ir.Value, traits: None) -> Self:
        return cls.at(View(U8, value))

    def __getitem__(self, position: Any) -> Self:
        """The record that lies `position` records after this one, in an array of them."""
        return self.at(self.memory.after(position * self.size))

    def field(self, name: str) -> View:
        """A view of one field's own memory."""
        field = self._fields[name]
        return self.memory.after(field.offset).cast(F32 if field.kind is float else I64)

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}")
        kind = self._fields[name].kind
        if kind in (int, float):
            return self.field(name)[0]
        if isinstance(kind, RecordClass):
            return kind.at(self.field(name))  # type: ignore[attr-defined]
        return View(kind, self.field(name).read(POINTER))

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, View):
            self.field(name).write(value.pointer)
        else:
            self.field(name)[0] = value
