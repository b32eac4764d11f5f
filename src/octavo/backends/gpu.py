"""The backend for a GPU or Triton's interpreter. Importing this module imports torch and Triton.

The CPU checks whichever lengths and indices are on the host, and Triton's kernels do the work.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from octavo.backends.interface import AttentionCall, Backend, CallerTables
from octavo.cpu.kv import transfer
from octavo.cpu.kv.batches import AnyBatch, PackedBatch, check_keys_launch
from octavo.cpu.kv.pages import PageFormat, StoreShape
from octavo.cpu.kv.tables import TableBatch
from octavo.cpu.linear.chain import Chain
from octavo.cpu.runtime.launch import Launch
from octavo.devices import INTERPRETER, DeviceArray, Operand
from octavo.execution.dispatch import Backlog, submit_to_device
from octavo.formats import Format
from octavo.gpu import layers, rowwise
from octavo.gpu import slots as slot_kernels
from octavo.gpu.attention import launches as attention_launches
from octavo.gpu.attention import merging
from octavo.gpu.attention.launches import LayerPages
from octavo.gpu.batches import DeviceBatch, Table, Vectors
from octavo.gpu.launch import DeviceLaunch
from octavo.gpu.pages import Paged, paged
from octavo.gpu.steps import DeviceStep
from octavo.gpu.store import DeviceStore

_MOST_ROWS = (1 << 31) - 1


class GpuBatch(NamedTuple):
    launch: DeviceLaunch  # uploads the indices that are on the host; the op adds its kernels to this launch
    on_device: DeviceBatch
    on_host: AnyBatch | None  # as much of the batch as the CPU can check

    @property
    def most_sequences(self) -> int:
        return len(self.on_device.vectors.lengths)


def _host_batch(tables: CallerTables[DeviceArray]) -> TableBatch | None:
    """A batch with which the CPU can check the caller's tables, or None if any of the vectors is on the GPU."""
    lengths, query_lengths, starts, active = tables.lengths, tables.query_lengths, tables.starts, tables.active
    if (
        isinstance(lengths, DeviceArray)
        or isinstance(query_lengths, DeviceArray)
        or isinstance(starts, DeviceArray)
        or isinstance(active, DeviceArray)
    ):
        return None
    page_table = tables.page_table
    if isinstance(page_table, DeviceArray):
        # The CPU cannot read these page numbers, but zeros of the same shape let it check the lengths.
        page_table = np.broadcast_to(np.int32(0), page_table.shape)
    vectors = lengths, query_lengths, starts, active
    return TableBatch(tables.tokens, tables.page_count, tables.page_size, page_table, vectors, tables.writing)


class GpuBackend(Backend[DeviceArray, Paged, LayerPages, GpuBatch, DeviceStore]):
    def __init__(self, device: str) -> None:
        self.device = device
        self.captures_python = device == INTERPRETER  # a CUDA graph replays only kernels

    def submit_attention(
        self,
        call: AttentionCall[DeviceArray],
        pages: LayerPages,
        layer: int,
        batch: GpuBatch,
        backlogs: Sequence[Backlog] = (),
    ) -> None:
        rows = call.queries.size // pages.key_dim  # a row is one query head of one token
        if rows > _MOST_ROWS:
            raise ValueError(f"q has {rows:,} heads of tokens, but a GPU takes at most {_MOST_ROWS:,} in one call")
        checks: list[Launch] = []
        if batch.on_host:
            tokens = rows // call.queries.shape[-2]
            checks = [*batch.on_host.launches, check_keys_launch(batch.on_host, tokens, layer, call.scoring.mask_keys)]
        launch = None
        if rows:
            launch = attention_launches.fill(
                batch.launch, call.queries, call.out, call.lse, pages, batch.on_device, call.scoring
            )
        submit_to_device("attention", launch, checks, backlogs, call.allocated)

    def merge_states(
        self,
        outputs: Sequence[DeviceArray],
        lses: Sequence[DeviceArray],
        out: DeviceArray,
        lse: DeviceArray,
        allocated: bool,
    ) -> None:
        submit_to_device("merge_states", merging.launch(outputs, lses, out, lse), allocated=allocated)

    def new_store(self, shape: StoreShape, formats: PageFormat, values_in_keys: bool) -> DeviceStore:
        return DeviceStore(shape, (formats.keys, formats.values), values_in_keys, self.device)

    def new_mirror(self, store: DeviceStore, tokens: int, sequences: int, pages: int, sharded: bool) -> DeviceStep:
        return store.new_step(tokens, sequences, pages, sharded=sharded)

    def step_inputs(
        self, store: DeviceStore, layer: int, batch: PackedBatch, mirror: DeviceStep | None
    ) -> tuple[LayerPages, GpuBatch]:
        assert mirror
        return store.layers[layer], GpuBatch(DeviceLaunch(self.device, mirror.memos), mirror.batch, batch)

    def write_step(
        self,
        store: DeviceStore,
        layer: int,
        keys: DeviceArray,
        values: DeviceArray,
        batch: PackedBatch,
        mirror: DeviceStep | None,
        backlogs: Sequence[Backlog],
    ) -> None:
        assert mirror
        launch = store.write(layer, keys, values, mirror)
        checks = transfer.admission(batch, layer, len(keys), writing=True)
        submit_to_device("write", launch, checks, backlogs)

    def describe_pool(self, array: DeviceArray, axes: str, are_keys: bool) -> Paged:
        return paged(array.tensor, axes)

    def pages_of(self, keys: Paged, values: Paged) -> LayerPages:
        return LayerPages(keys, values)

    def table_batch(self, tables: CallerTables[DeviceArray]) -> GpuBatch:
        launch = DeviceLaunch(self.device)
        on_host = _host_batch(tables)
        vectors = Vectors(
            launch.indices(tables.lengths),
            launch.indices(tables.query_lengths),
            launch.indices(tables.starts),
            launch.indices(tables.active),
        )
        columns = 1 if tables.page_table is None else tables.page_table.shape[1]
        return GpuBatch(launch, DeviceBatch(vectors, Table(launch.indices(tables.page_table)), columns), on_host)

    def append_tokens(self, pools: Sequence[Paged], tokens: Sequence[DeviceArray], batch: GpuBatch) -> None:
        tensors = [array.tensor for array in tokens]
        launch = None
        if tokens[0].size:
            launch = batch.launch.doing(lambda memo: slot_kernels.append(memo, pools, tensors, batch.on_device))
        checks = batch.on_host.launches if batch.on_host else ()
        submit_to_device("append_tokens", launch, checks)

    def move_slots(
        self,
        name: str,
        pools: Sequence[Paged],
        tokens: Sequence[DeviceArray],
        slots: Operand,
        checks: Sequence[Launch],
        *,
        reading: bool,
        allocated: bool,
    ) -> None:
        submit_to_device(name, slot_kernels.move_launch(pools, tokens, slots, reading), checks, allocated=allocated)

    def copy_pages(
        self,
        arrays: Sequence[DeviceArray],
        sources: Operand,
        destinations: Operand,
        page_count: int,
        checks: Sequence[Launch],
    ) -> None:
        launch = slot_kernels.copy_launch(self.device, arrays, sources, destinations, page_count)
        submit_to_device("copy_pages", launch, checks)

    def rms_norm(self, x: DeviceArray, weight: DeviceArray, eps: float, out: DeviceArray, allocated: bool) -> None:
        submit_to_device("rms_norm", rowwise.norm_launch(x, weight, eps, out), allocated=allocated)

    def add(self, x: DeviceArray, y: DeviceArray, scale: float, out: DeviceArray, allocated: bool) -> None:
        submit_to_device("add", rowwise.add_launch(x, y, scale, out), allocated=allocated)

    def rope(
        self,
        x: DeviceArray,
        cos: DeviceArray,
        sin: DeviceArray,
        positions: Operand | None,
        interleaved: bool,
        out: DeviceArray,
        checks: Sequence[Launch],
        allocated: bool,
    ) -> None:
        launch = rowwise.rope_launch(x, cos, sin, positions, interleaved, out)
        submit_to_device("rope", launch, checks, allocated=allocated)

    def pack_weights(
        self, matrices: Sequence[DeviceArray], biases: Sequence[DeviceArray | None], stored: Format
    ) -> layers.DeviceWeights:
        return layers.DeviceWeights(matrices, biases, stored)

    def apply_layer(self, name: str, x: DeviceArray, out: DeviceArray, chain: Chain, allocated: bool) -> None:
        last = cast(layers.DeviceWeights, chain.output)
        if chain.gating is None:
            launch = layers.launch(x, out, last)
        else:
            launch = layers.launch(x, out, last, cast(layers.DeviceWeights, chain.gating.gate), chain.gating.activation)
        submit_to_device(name, launch, allocated=allocated)

    def call_python(self, name: str, function: Callable[[], None]) -> None:
        submit_to_device(name, DeviceLaunch(self.device).doing(lambda _memo: function()))
