"""Launches on a GPU: what an op hands over, and running that at once or capturing it in a CUDA graph."""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from octavo.devices import DeviceArray, Operand, torch_device, torch_dtype
from octavo.gpu.numbers import INTERPRETED

# The plans that launches have made from lengths and page tables. No op writes to those arrays, so all the layers of a
# step or of a graph can share one plan.
Memo = dict[Hashable, torch.Tensor]

_interpreting = threading.Lock()  # the interpreter keeps its state in globals


class Chip(NamedTuple):
    processors: int  # streaming multiprocessors
    shared_bytes: int  # the most shared memory that one program may have
    generation: int  # the major number of the compute capability


@cache
def chip_of(device: torch.device) -> Chip:
    if device.type == "cpu":
        return Chip(processors=4, shared_bytes=227 << 10, generation=9)  # the interpreter acts as a small H100
    facts = torch.cuda.get_device_properties(device)
    return Chip(
        processors=facts.multi_processor_count, shared_bytes=facts.shared_memory_per_block_optin, generation=facts.major
    )


def start(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Start a Triton kernel on torch's current stream."""
    if 0 in grid:
        return
    if INTERPRETED:
        # The interpreter computes with NumPy, which would warn of every NaN.
        with _interpreting, warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            kernel[grid](*arguments)
    else:
        kernel[grid](*arguments, enable_fp_fusion=True, **options)


@torch.inference_mode(False)  # a tensor that is made in inference mode can be changed only in that mode
def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=torch_device(device))


def upload(array: np.ndarray, destination: torch.Tensor) -> None:
    """Copy through pinned memory, so that the host waits for nothing and may change the array at once."""
    staged = torch.empty(array.shape, dtype=destination.dtype, device="cpu", pin_memory=destination.is_cuda)
    staged.numpy()[...] = array
    destination.copy_(staged, non_blocking=True)


class DeviceLaunch:
    """One op's work on a GPU, and the host arrays that are uploaded before each run of it.

    `work` starts kernels and allocates their scratch. It never reads a value back, so a CUDA graph can capture it.
    """

    work: Callable[[Memo], None]

    def __init__(self, device: str, memos: dict[int, Memo] | None = None) -> None:
        """`memos` has a memo for each CUDA stream. It outlasts an eager call, to serve the step's other layers."""
        self.memos = memos
        self.device = torch_device(device)
        self.uploads: list[tuple[np.ndarray, torch.Tensor]] = []

    def indices(self, array: Operand | None) -> Any:
        """Return the array as a tensor on the device. If the array is on the host, it is uploaded before each run."""
        if array is None:
            return None
        if isinstance(array, DeviceArray):
            return array.tensor
        tensor = allocate(array.shape, torch_dtype(array.dtype), str(self.device))
        self.uploads.append((array, tensor))
        return tensor

    def doing(self, work: Callable[[Memo], None]) -> "DeviceLaunch":
        """Set the launch's work, and return the launch."""
        self.work = work
        return self

    def prepare(self) -> None:
        for array, destination in self.uploads:
            upload(array, destination)


def _selected(device: torch.device) -> AbstractContextManager:
    """Return a context in which `device` is torch's current one."""
    if device.type == "cpu" or device.index == torch.cuda.current_device():
        return nullcontext()
    return torch.cuda.device(device)


def _stream_number(device: torch.device) -> int:
    return 0 if device.type == "cpu" else triton.runtime.driver.active.get_current_stream(device.index)


def captured_by_torch() -> bool:
    """Whether the caller is capturing the current stream into a CUDA graph of its own."""
    return not INTERPRETED and torch.cuda.is_current_stream_capturing()


def run(launches: Sequence[DeviceLaunch]) -> None:
    """Start the launches in order on their devices' current streams, without waiting for them."""
    memo: Memo = {}
    for launch in launches:
        with _selected(launch.device):
            launch.prepare()
            if launch.memos is None:
                launch.work(memo)
            else:
                launch.work(launch.memos.setdefault(_stream_number(launch.device), {}))


def finishing(launches: Sequence[DeviceLaunch], task: Callable[[], None]) -> Callable[[], None]:
    """Return a function by which another thread does `task` on this thread's CUDA streams, and waits for them."""
    streams = [torch.cuda.current_stream(device) for device in _gpus(launches)]

    def finish() -> None:
        for stream in streams:
            torch.cuda.set_stream(stream)
        task()
        for stream in streams:
            stream.synchronize()

    return finish


def _gpus(launches: Sequence[DeviceLaunch]) -> set[torch.device]:
    return {launch.device for launch in launches if launch.device.type == "cuda"}


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        torch.cuda.current_blas_handle()  # cuBLAS's handle cannot be made during a capture
    return stream


class DeviceGraph:
    """Launches captured into one CUDA graph for each GPU. Capturing compiles the kernels, and runs none of them."""

    def __init__(self, launches: Sequence[DeviceLaunch]) -> None:
        self._launches = launches
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._uploading = [launch for launch in launches if launch.uploads]
        for device in _gpus(launches):
            graph = torch.cuda.CUDAGraph()
            memo: Memo = {}
            with torch.cuda.device(device), torch.cuda.stream(_capturing_stream(device)):
                graph.capture_begin(capture_error_mode="relaxed")  # lets Triton load what it compiles
                try:
                    for launch in launches:
                        if launch.device == device:
                            launch.work(memo)
                finally:
                    graph.capture_end()
            self._graphs.append(graph)

    def replay(self) -> None:
        if not self._graphs or captured_by_torch():
            run(self._launches)
            return
        for launch in self._uploading:
            launch.prepare()
        for graph in self._graphs:
            graph.replay()
