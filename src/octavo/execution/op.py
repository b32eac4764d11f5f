"""`Op`: one call whose arguments have been checked, in a form that can be run, queued or recorded."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from octavo.cpu.runtime import pool
from octavo.cpu.runtime.launch import Launch

if TYPE_CHECKING:  # `octavo.gpu.launch` imports torch and Triton, so only an op for a GPU loads it
    from octavo.gpu.launch import DeviceGraph, DeviceLaunch

REPLAY = "replay"  # the name of the op that stands for a whole graph


class QueuedWork(Protocol):
    """What streams and graphs need of a cache's `Backlog`, whose methods these are."""

    def add(self, stream: Hashable, wait: Callable[[], None], follows_steps: bool) -> None: ...

    def wait(self) -> None: ...


class Op(NamedTuple):
    """The launches of one call. In an op for a GPU, the CPU's launches check whatever values the host knows."""

    name: str
    launches: Sequence[Launch]
    backlogs: Sequence[QueuedWork] = ()  # those of the caches that the op uses
    device_launches: Sequence["DeviceLaunch"] = ()
    checks_before: Sequence[int] = ()  # for each device launch, how many of `launches` must pass before it runs
    device_graph: "DeviceGraph | None" = None  # all the device launches, captured as a CUDA graph

    def run(self, program: pool.Program | None = None) -> None:
        """Run the op now. A caller that has already joined `launches` into a `Program` passes that."""
        if self.device_launches:
            self._run_with_device(program)
        else:
            pool.run_program(program or pool.Program(self.launches))

    def _run_with_device(self, program: pool.Program | None) -> None:
        from octavo.gpu import launch

        reads_host_memory = self.launches or any(each.uploads for each in self.device_launches)
        if reads_host_memory and launch.captured_by_torch():
            raise ValueError(
                f"{self.name} reads a KVCache's step or indices on the CPU, which torch's CUDA graph would not follow; "
                "use octavo.Graph"
            )
        if self.launches and (failure := pool.attempt(program or pool.Program(self.launches))):
            # As on the CPU, the work that comes before the failed check still runs.
            pairs = zip(self.device_launches, self.checks_before, strict=True)
            launch.run([each for each, checks in pairs if checks <= failure.number])
            raise failure.error
        if self.device_graph:
            self.device_graph.replay()
        else:
            launch.run(self.device_launches)

    def task(self) -> Callable[[], None] | Sequence[Launch]:
        """The op as a stream queues it: the CPU's launches, or a function that runs it on the GPU and waits."""
        if not self.device_launches:
            return self.launches
        from octavo.gpu import launch

        return launch.finishing(self.device_launches, self.run)


def join(name: str, ops: Sequence[Op]) -> Op:
    """Make one op that runs `ops` in order."""
    launches: list[Launch] = []
    device_launches: list[DeviceLaunch] = []
    checks_before: list[int] = []
    for op in ops:
        checks_before += [len(launches) + count for count in op.checks_before]
        launches += op.launches
        device_launches += op.device_launches
    backlogs = list({backlog for op in ops for backlog in op.backlogs})
    return Op(name, launches, backlogs, device_launches, checks_before)
