"""KTransformers' `moe` namespace, in the forms of both `cpuinfer_ext` and `kt_kernel_ext`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import octavo
from octavo.arguments import whole_number
from octavo.arrays import Array, as_numpy
from octavo.compat.addresses import array_at
from octavo.compat.ktransformers.tasks import Task
from octavo.compat.ktransformers.weights import format_of, gated_weights
from octavo.tracing import methods_untraced

Memory = int | Array  # an address, or an array


@dataclass(init=False)
class MOEConfig:
    """`cpuinfer_ext` passes all fifteen fields. `kt_kernel_ext` passes the first four and perhaps `gpu_experts_mask`.

    In the second form the caller sets the other fields afterwards, and the weights are loaded by a task.
    """

    expert_num: int
    routed_expert_num: int
    hidden_size: int
    intermediate_size: int
    stride: int = 0  # this and the two group lengths tune KTransformers' own kernels, and are ignored
    group_min_len: int = 0
    group_max_len: int = 0
    use_silu: bool = True
    gate_proj: Memory = 0
    up_proj: Memory = 0
    down_proj: Memory = 0
    gate_type: int = -1
    up_type: int = -1
    down_type: int = -1
    hidden_type: int = -1

    def __init__(self, *fields: Any) -> None:
        names = list(self.__dataclass_fields__)
        if len(fields) not in (4, 5, len(names)):
            raise TypeError(f"MOEConfig takes 4, 5 or {len(names)} arguments, not {len(fields)}")
        self.loads_later = len(fields) < len(names)
        self.gpu_experts_mask = fields[4] if len(fields) == 5 else 0
        vars(self).update(zip(names, fields[:4] if self.loads_later else fields, strict=False))


def _count_at(source: Memory, name: str) -> int:
    return whole_number(array_at(source, name, np.int32, 1)[0], name, 0)


def _in_order(source: Memory, count: int) -> bool:
    """Whether the map is 0, 1, 2 and so on.

    kt-kernel's callers pass the address of either int32s or int64s. If those are in order, the second 32-bit word is
    1 for int32s and 0 for int64s.
    """
    name = "physical_to_logical_map"
    if not isinstance(source, int | np.integer):
        return np.array_equal(source, np.arange(count))
    is_wide = array_at(source, name, np.int32, count)[1:2].tolist() == [0]
    return np.array_equal(array_at(source, name, np.int64 if is_wide else np.int32, count), np.arange(count))


def _gpu_expert_flags(mask: Memory | None, experts: int) -> np.ndarray:
    """A view of the caller's byte for each expert, which is set if the GPU runs that expert and so the CPU skips it."""
    is_address = isinstance(mask, int | np.integer)
    if mask is None or (is_address and not mask):
        return np.zeros(experts, np.uint8)
    if not is_address:
        mask = as_numpy(mask, "gpu_experts_mask", [np.dtype(bool), np.dtype(np.uint8)]).view(np.uint8)
    return array_at(mask, "gpu_experts_mask", np.uint8, experts)


@methods_untraced
class MOE:
    def __init__(self, config: MOEConfig) -> None:
        for name in "swiglu_limit", "swiglu_alpha":
            if getattr(config, name, 0):
                raise ValueError(f"{name} is {getattr(config, name)}, but only 0 is supported")
        self._experts = whole_number(config.expert_num, "expert_num", 1)
        self._width = config.hidden_size
        self._weights, self._dtypes = gated_weights(config, self._experts)
        self._dtype = format_of(config.hidden_type, "hidden_type").dtype
        self._use_silu = config.use_silu
        self._layer: octavo.MoE | None = None
        self._on_gpu = _gpu_expert_flags(config.gpu_experts_mask, self._experts)
        if not config.loads_later:
            self._load()

    def forward(
        self,
        qlen: int,
        k: int,
        expert_ids: Memory,
        weights: Memory,
        input: Memory,
        output: Memory,
        batch_size_tensor: Memory | None = None,
    ) -> Task:
        """If `batch_size_tensor` is given, it is read when the task runs, and overrides `qlen`."""
        tensors = k, expert_ids, weights, input, output
        arrays = self._arrays(whole_number(qlen, "qlen", 0), *tensors)
        if batch_size_tensor is None or (isinstance(batch_size_tensor, int) and not batch_size_tensor):
            return Task(lambda: self._run(*arrays))
        return self.forward_task(batch_size_tensor, *tensors)

    def forward_task(
        self,
        qlen: Memory,
        k: int,
        expert_ids: Memory,
        weights: Memory,
        input: Memory,
        output: Memory,
        incremental: bool = False,
    ) -> Task:
        """`qlen` points to an int32 that is read when the task runs. `incremental` adds the result to `output`."""
        tensors = k, expert_ids, weights, input, output
        array_at(qlen, "qlen", np.int32, 1)
        self._arrays(1, *tensors)  # so that bad arguments raise now, rather than when the task runs
        return Task(lambda: self._run(*self._arrays(_count_at(qlen, "qlen"), *tensors), incremental=incremental))

    def load_weights_task(self, physical_to_logical_map: Memory | None = None) -> Task:
        if physical_to_logical_map is not None and not _in_order(physical_to_logical_map, self._experts):
            raise ValueError("physical_to_logical_map must keep the experts in order")
        return Task(self._load)

    def warm_up(self) -> Task:
        """A task that compiles or loads the kernels."""
        x = np.zeros((1, self._width), self._dtype)
        return Task(lambda: self._run(np.zeros((1, 1), np.int64), np.ones((1, 1), np.float32), x, x))

    warm_up_task = warm_up

    def _load(self) -> None:
        gate, up, down = self._weights
        self._layer = octavo.MoE(gate, up, down, "silu" if self._use_silu else "relu", self._dtypes)

    def _arrays(self, tokens: int, k: int, ids: Memory, weights: Memory, x: Memory, out: Memory) -> tuple[Any, ...]:
        top_k = whole_number(k, "k", 1)
        return (
            array_at(ids, "expert_ids", np.int64, tokens, top_k),
            array_at(weights, "weights", np.float32, tokens, top_k),
            array_at(x, "input", self._dtype, tokens, self._width),
            array_at(out, "output", self._dtype, tokens, self._width),
        )

    def _run(self, ids: Any, weights: Any, x: Any, out: Any, *, incremental: bool = False) -> None:
        if self._layer is None:
            raise ValueError("this MOE has no weights; submit its load_weights_task first")
        if self._on_gpu.any():
            ids = np.where(np.isin(ids, np.flatnonzero(self._on_gpu)), -1, ids)
        self._layer(x, ids, weights, add=out if incremental else None, out=out)
