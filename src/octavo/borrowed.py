"""Noticing that a tensor's memory has moved since a graph took its address.

Keeping a tensor alive is not enough: `share_memory_` frees its old memory, and `set_` leaves that behind.
"""

from contextvars import ContextVar
from typing import Any, NamedTuple, Self


class _Loan(NamedTuple):
    tensor: Any
    argument: str
    address: int


class BorrowedTensors:
    """Inside its `with` block, it notes each tensor that an op is given."""

    def __init__(self) -> None:
        self._loans: dict[int, _Loan] = {}  # by the tensor's id
        self._is_open = False

    def __enter__(self) -> Self:
        self._is_open = True
        noting.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False  # for the tasks that have inherited it
        noting.set(None)

    def note(self, tensor: Any, argument: str) -> None:
        if self._is_open:
            self._loans.setdefault(id(tensor), _Loan(tensor, argument, tensor.data_ptr()))

    def check(self) -> None:
        """Raise if one has moved. If another graph is being captured, that takes them over too."""
        outer = noting.get()
        for tensor, argument, address in self._loans.values():
            if tensor.data_ptr() != address:
                raise ValueError(
                    f"the tensor that was captured as {argument} has moved to other memory, as share_memory_() or "
                    "set_() does; capture the calls again, or repeat them inside graph.update()"
                )
            if outer:
                outer.note(tensor, argument)


noting: ContextVar[BorrowedTensors | None] = ContextVar("noting", default=None)
