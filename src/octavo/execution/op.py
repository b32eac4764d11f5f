"""Ops that are ready to run."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from octavo.cpu.runtime import pool
from octavo.cpu.runtime.launch import Launch

if TYPE_CHECKING:
    from octavo.execution.dispatch import Backlog
    from octavo.gpu.launch import DeviceGraph, DeviceLaunch


class Op(NamedTuple):
    """An op for a GPU has launches on the CPU too, which check whatever values the host knows."""

    name: str
    launches: Sequence[Launch]
    backlogs: Sequence["Backlog"] = ()
    on_device: Sequence["DeviceLaunch"] = ()
    passed: Sequence[int] = ()  # for each of those, how many of `launches` come before it
    graph: "DeviceGraph | None" = None  # all of them, captured

    def run(self, program: pool.Program | None = None) -> None:
        """`program` is its launches, if they have been joined already."""
        if not self.on_device:
            pool.run_program(program or pool.Program(self.launches))
            return
        from octavo.gpu import launch

        if (self.launches or any(each.uploads for each in self.on_device)) and launch.captured_by_torch():
            raise ValueError(
                f"{self.name} reads a KVCache's step or indices on the CPU, which torch's CUDA graph would not follow; "
                "use octavo.Graph"
            )
        if self.launches and (failure := pool.attempt(program or pool.Program(self.launches))):
            launch.run([each for each, n in zip(self.on_device, self.passed, strict=True) if n <= failure.number])
            raise failure.error
        if self.graph:
            self.graph.replay()
        else:
            launch.run(self.on_device)

    def task(self) -> Callable[[], None] | Sequence[Launch]:
        """For a stream's thread."""
        if not self.on_device:
            return self.launches
        from octavo.gpu import launch

        return launch.finishing(self.on_device, self.run)


def join(name: str, ops: Sequence[Op]) -> Op:
    launches: list[Launch] = []
    passed: list[int] = []
    for op in ops:
        passed += [len(launches) + count for count in op.passed]
        launches += op.launches
    backlogs = list({backlog for op in ops for backlog in op.backlogs})
    return Op(name, launches, backlogs, [each for op in ops for each in op.on_device], passed)
