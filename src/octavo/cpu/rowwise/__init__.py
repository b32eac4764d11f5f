"""Reading and writing callers' arrays a row at a time, and the ops that take each row alone."""

from octavo.cpu.rowwise.row_kernels import add_rows

__all__ = ["add_rows"]  # the kernel whose assembly docs/extending.md reads
