"""Ops on batches, for a GPU: the CPU checks the values that it can see, and Triton's kernels do the work."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from octavo.cpu.kv.batches import AnyBatch, check_keys_launch
from octavo.cpu.kv.tables import TableBatch
from octavo.cpu.runtime.launch import Launch
from octavo.devices import DeviceArray, Operand
from octavo.execution.dispatch import Backlog, submit_to_device
from octavo.gpu import slots
from octavo.gpu.attention import launches
from octavo.gpu.batches import DeviceBatch, Table, Vectors
from octavo.gpu.launch import DeviceLaunch
from octavo.gpu.pages import Paged
from octavo.gpu.steps import DeviceStep
from octavo.scoring import Scoring

_MOST_ROWS = (1 << 31) - 1


class Batch(NamedTuple):
    """A batch on the GPU, the launch that brings it there, and as much of it as the host can check."""

    launch: DeviceLaunch
    on_device: DeviceBatch
    on_host: AnyBatch | None

    @property
    def most_sequences(self) -> int:
        return len(self.on_device.vectors.lengths)


def table_batch(
    device: str, tokens: int, pages: Paged, table: Operand | None, vectors: tuple[Any, ...], writing: bool
) -> Batch:
    launch, on_host = DeviceLaunch(device), None
    if not any(isinstance(vector, DeviceArray) for vector in vectors):
        known = np.broadcast_to(np.int32(0), table.shape) if isinstance(table, DeviceArray) else table
        on_host = TableBatch(tokens, pages.page_count, pages.page_size, known, vectors, writing)
    columns = 1 if table is None else table.shape[1]
    on_device = DeviceBatch(Vectors(*map(launch.indices, vectors)), Table(launch.indices(table)), columns)
    return Batch(launch, on_device, on_host)


def step_batch(device: str, step: DeviceStep, on_host: AnyBatch) -> Batch:
    return Batch(DeviceLaunch(device, step.memos), step.batch, on_host)


def attend(
    queries: DeviceArray,
    out: DeviceArray,
    lse: DeviceArray | None,
    pages: launches.Layer,
    batch: Batch,
    layer: int,
    scoring: Scoring,
    backlogs: Sequence[Backlog],
    allocated: bool,
) -> None:
    rows, checks = queries.size // pages.key_dim, list[Launch]()
    if rows > _MOST_ROWS:
        raise ValueError(f"q has {rows:,} heads of tokens, but a GPU takes at most {_MOST_ROWS:,} in one call")
    if host := batch.on_host:
        checks = [*host.launches, check_keys_launch(host, rows // queries.shape[-2], layer, scoring.mask_keys)]
    launch = launches.fill(batch.launch, queries, out, lse, pages, batch.on_device, scoring) if rows else None
    submit_to_device("attention", launch, checks, backlogs, allocated)


def append_tokens(parts: Sequence[Paged], arrays: Sequence[DeviceArray], batch: Batch) -> None:
    tensors = [array.tensor for array in arrays]
    launch = batch.launch.doing(lambda memo: slots.append(memo, parts, tensors, batch.on_device))
    submit_to_device(
        "append_tokens", launch if arrays[0].size else None, batch.on_host.launches if batch.on_host else ()
    )
