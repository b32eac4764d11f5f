"""Records: structs that Python packs and kernels read, declared once."""

import struct
from collections.abc import Callable
from typing import Any, ClassVar, Self, get_args

from llvmlite import ir

from octavo.cpu.simd.emit import POINTER, CompileTime, Value
from octavo.cpu.simd.view import View
from octavo.formats import F32, I64, U8


def _packer(record: str, fields: list[str], layout: struct.Struct) -> Callable[..., bytes]:
    """A function with a parameter for each field, so that Python itself refuses a missing or an unknown one.

    It is generated from source, as a dataclass's `__init__` is, since a loop over keywords would slow every small call.
    """
    names = ", ".join(fields)
    scope: dict[str, Any] = {"_pack": layout.pack}
    exec(f"def {record}({names}): return _pack({names})", scope)
    return scope[record]


class RecordClass(CompileTime, type):
    """Lets kernels name a record's class, as in `Item.at(memory)`."""

    size: int


class Record(Value, metaclass=RecordClass):
    """Subclass it and annotate the fields: `int`, `float`, a view such as `Floats`, or another record.

    `Annotated[Item, 4]` is room for four records. Python packs a view as its address, and records as their bytes.
    """

    size: ClassVar[int]
    pack: ClassVar[Callable[..., bytes]]  # takes every field by keyword
    _fields: ClassVar[dict[str, tuple[int, Any]]]
    memory: View

    def __init_subclass__(cls) -> None:
        cls._fields, layout = {}, "="
        for name, annotation in cls.__annotations__.items():
            kind, detail = get_args(annotation) or (annotation, 1)  # a view's format, or a count of records
            cls._fields[name] = struct.calcsize(layout), detail if kind is View else kind
            layout += f"{kind.size * detail}s" if isinstance(kind, RecordClass) else "f4x" if kind is float else "q"
        cls.size = struct.calcsize(layout)
        cls.pack = staticmethod(_packer(cls.__name__, list(cls._fields), struct.Struct(layout)))

    @classmethod
    def words(cls, *names: str) -> list[int]:
        """Where these fields lie, for Python that sees records as rows of 64-bit integers."""
        return [cls._fields[name][0] // I64.bytes for name in names]

    @classmethod
    def at(cls, memory: View) -> Self:
        record = cls()
        vars(record)["memory"] = memory.cast(U8)
        return record

    def to_ir(self) -> ir.Value:
        return self.memory.pointer

    @classmethod
    def from_ir(cls, value: ir.Value, traits: None) -> Self:
        return cls.at(View(U8, value))

    def __getitem__(self, position: Any) -> Self:
        """The record that lies `position` records after this one."""
        return self.at(self.memory.after(position * self.size))

    def field(self, name: str) -> View:
        offset, kind = self._fields[name]
        return self.memory.after(offset).cast(F32 if kind is float else I64)

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}")
        kind = self._fields[name][1]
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
