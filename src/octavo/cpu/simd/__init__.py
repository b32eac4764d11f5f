"""The tile layer: the language that kernels are written in, and its compiler.

A kernel is made of two kinds of function:

- `@native` functions have loops and branches that run with the kernel. Numba compiles them. They take positional
  arguments only, and must not use `:=`, which Numba mishandles.
- `@unrolled` functions are ordinary Python that runs while code is generated. Their loops unroll,
  and their arithmetic on tiles and views leaves vector instructions behind.

`Tile`s, `View`s and `Record`s exist at run time. Any other object that is passed between the functions, such as a
format, is a compile-time constant. docs/writing-a-kernel.md works through an example.
"""

from octavo.cpu.simd.emit import native, outlined, switch, unrolled
from octavo.cpu.simd.record import Record
from octavo.cpu.simd.tile import GRANULE, Tile, fma, full, iota, maximum, where, zeros
from octavo.cpu.simd.view import Bytes, Floats, Int32s, Int64s, View, view_at

__all__ = [
    "GRANULE",
    "Bytes",
    "Floats",
    "Int32s",
    "Int64s",
    "Record",
    "Tile",
    "View",
    "fma",
    "full",
    "iota",
    "maximum",
    "native",
    "outlined",
    "switch",
    "unrolled",
    "view_at",
    "where",
    "zeros",
]
