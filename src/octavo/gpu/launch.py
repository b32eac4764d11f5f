"""What an op hands to a GPU: running it at once, or capturing it in a CUDA graph."""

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

# What launches have worked out from lengths and tables. No op writes those, so a graph's layers can share it.
Memo = dict[Hashable, torch.Tensor]

_interpreting = threading.Lock()  # the interpreter keeps its state in globals


class Chip(NamedTuple):
    processors: int
    shared_bytes: int  # that one program may have
    generation: int


@cache
def chip_of(device: torch.device) -> Chip:
    if device.type == "cpu":
        return Chip(4, 227 << 10, 9)
    facts = torch.cuda.get_device_properties(device)
    return Chip(facts.multi_processor_count, facts.shared_memory_per_block_optin, facts.major)


def start(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Start a Triton kernel on torch's current stream."""
    if 0 in grid:
        return
    if INTERPRETED:
        with _interpreting, warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy's, about NaNs
            kernel[grid](*arguments)
    else:
        kernel[grid](*arguments, enable_fp_fusion=True, **options)


@torch.inference_mode(False)  # or else it could be changed only in that mode
def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=torch_device(device))


def upload(array: np.ndarray, destination: torch.Tensor) -> None:
    """Copy through pinned memory, so that the host waits for nothing and may change the array at once."""
    staged = torch.empty(array.shape, dtype=destination.dtype, device="cpu", pin_memory=destination.is_cuda)
    staged.numpy()[...] = array
    destination.copy_(staged, non_blocking=True)


class DeviceLaunch:
    """`work` starts kernels and allocates their scratch. It never reads a value, so a CUDA graph can capture it."""

    work: Callable[[Memo], None]

    def __init__(self, device: str, memos: dict[int, Memo] | None = None) -> None:
        """`memos` outlast an eager call, for a step's other layers. Each CUDA stream has its own."""
        self.memos = memos
        self.device, self.uploads = torch_device(device), list[tuple[np.ndarray, torch.Tensor]]()

    def indices(self, array: Operand | None) -> Any:
        """A tensor on the device, which is refilled before each run if the array is on the host."""
        if array is None or isinstance(array, DeviceArray):
            return None if array is None else array.tensor
        self.uploads.append((array, allocate(array.shape, torch_dtype(array.dtype), str(self.device))))
        return self.uploads[-1][1]

    def doing(self, work: Callable[[Memo], None]) -> "DeviceLaunch":
        self.work = work
        return self

    def prepare(self) -> None:
        for array, destination in self.uploads:
            upload(array, destination)


def _selected(device: torch.device) -> AbstractContextManager:
    if device.type == "cpu" or device.index == torch.cuda.current_device():
        return nullcontext()
    return torch.cuda.device(device)


def _stream_number(device: torch.device) -> int:
    return 0 if device.type == "cpu" else triton.runtime.driver.active.get_current_stream(device.index)


def captured_by_torch() -> bool:
    return not INTERPRETED and torch.cuda.is_current_stream_capturing()


def run(launches: Sequence[DeviceLaunch]) -> None:
    memo: Memo = {}
    for launch in launches:
        with _selected(launch.device):
            launch.prepare()
            if launch.memos is None:
                launch.work(memo)
            else:
                launch.work(launch.memos.setdefault(_stream_number(launch.device), {}))


def finishing(launches: Sequence[DeviceLaunch], task: Callable[[], None]) -> Callable[[], None]:
    """For another thread to do `task` on this one's current CUDA streams, and then wait for them."""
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
        torch.cuda.current_blas_handle()  # which cannot be made during a capture
    return stream


class DeviceGraph:
    """A CUDA graph for each GPU. Capturing compiles the kernels, and runs none."""

    def __init__(self, launches: Sequence[DeviceLaunch]) -> None:
        self._launches, self._graphs = launches, list[torch.cuda.CUDAGraph]()
        self._uploading = [launch for launch in launches if launch.uploads]
        for device in _gpus(launches):
            graph, memo = torch.cuda.CUDAGraph(), Memo()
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
