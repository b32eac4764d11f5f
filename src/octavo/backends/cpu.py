"""The CPU's backend: NumPy arrays, and Numba's kernels on the thread pool."""

from collections.abc import Callable, Sequence

import numpy as np

from octavo.backends.interface import AttentionCall, Backend, CallerTables
from octavo.cpu.attention import merging
from octavo.cpu.attention.launches import launches as attention_launches
from octavo.cpu.kv import transfer
from octavo.cpu.kv.batches import AnyBatch, PackedBatch
from octavo.cpu.kv.pages import AnyPages, PageFormat, StoreShape
from octavo.cpu.kv.slots import copy_launch, move_launches
from octavo.cpu.kv.store import HostStore
from octavo.cpu.kv.strided import Paged, StridedPages, paged
from octavo.cpu.kv.tables import TableBatch
from octavo.cpu.linear.chain import Chain
from octavo.cpu.linear.chain import launches as layer_launches
from octavo.cpu.linear.panels import Panels
from octavo.cpu.rowwise import row_kernels
from octavo.cpu.runtime.launch import Launch
from octavo.cpu.runtime.pool import python_launch
from octavo.devices import CPU
from octavo.execution.dispatch import Backlog, submit
from octavo.formats import Format

ONLY_LAYER = 0  # a caller's pools have no axis of layers


class CpuBackend(Backend[np.ndarray, Paged, AnyPages, AnyBatch, HostStore]):
    device = CPU
    captures_python = True

    def submit_attention(
        self,
        call: AttentionCall[np.ndarray],
        pages: AnyPages,
        layer: int,
        batch: AnyBatch,
        backlogs: Sequence[Backlog] = (),
        attention_mass: tuple[np.ndarray, int] | None = None,
    ) -> None:
        """Only the CPU takes `attention_mass`: an array for sums of softmax weights, and the keys in each sum."""
        launches = attention_launches(
            call.queries, call.out, call.lse, pages, batch, layer, call.scoring, attention_mass
        )
        submit("attention", launches, backlogs, call.allocated)

    def merge_states(
        self,
        outputs: Sequence[np.ndarray],
        lses: Sequence[np.ndarray],
        out: np.ndarray,
        lse: np.ndarray,
        allocated: bool,
    ) -> None:
        submit("merge_states", merging.launches(outputs, lses, out, lse), allocated=allocated)

    def new_store(self, shape: StoreShape, formats: PageFormat, values_in_keys: bool) -> HostStore:
        return HostStore(shape, formats, values_in_keys)

    def new_mirror(self, store: HostStore, tokens: int, sequences: int, pages: int, sharded: bool) -> None:
        return None

    def step_inputs(
        self, store: HostStore, layer: int, batch: PackedBatch, mirror: object
    ) -> tuple[AnyPages, AnyBatch]:
        return store.pages, batch

    def write_step(
        self,
        store: HostStore,
        layer: int,
        keys: np.ndarray,
        values: np.ndarray,
        batch: PackedBatch,
        mirror: object,
        backlogs: Sequence[Backlog],
    ) -> None:
        submit("write", transfer.launches(store.pages, batch, layer, (keys, values), writing=True), backlogs)

    def describe_pool(self, array: np.ndarray, axes: str, are_keys: bool) -> Paged:
        return paged(array, axes, are_keys=are_keys)

    def pages_of(self, keys: Paged, values: Paged) -> AnyPages:
        return StridedPages(keys, values)

    def table_batch(self, tables: CallerTables[np.ndarray]) -> AnyBatch:
        vectors = tables.lengths, tables.query_lengths, tables.starts, tables.active
        return TableBatch(
            tables.tokens, tables.page_count, tables.page_size, tables.page_table, vectors, tables.writing
        )

    def append_tokens(self, pools: Sequence[Paged], tokens: Sequence[np.ndarray], batch: AnyBatch) -> None:
        submit("append_tokens", transfer.strided_launches(pools, batch, ONLY_LAYER, tokens, writing=True))

    def move_slots(
        self,
        name: str,
        pools: Sequence[Paged],
        tokens: Sequence[np.ndarray],
        slots: np.ndarray,
        checks: Sequence[Launch],
        *,
        reading: bool,
        allocated: bool,
    ) -> None:
        submit(name, [*checks, *move_launches(pools, ONLY_LAYER, tokens, slots, reading)], allocated=allocated)

    def copy_pages(
        self,
        arrays: Sequence[np.ndarray],
        sources: np.ndarray,
        destinations: np.ndarray,
        page_count: int,
        checks: Sequence[Launch],
    ) -> None:
        copies = [copy_launch(array, sources, destinations) for array in arrays]
        submit("copy_pages", [*checks, *copies])

    def rms_norm(self, x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray, allocated: bool) -> None:
        submit("rms_norm", row_kernels.norm_launches(x, weight, eps, out), allocated=allocated)

    def add(self, x: np.ndarray, y: np.ndarray, scale: float, out: np.ndarray, allocated: bool) -> None:
        submit("add", row_kernels.add_launches(x, y, scale, out), allocated=allocated)

    def rope(
        self,
        x: np.ndarray,
        cos: np.ndarray,
        sin: np.ndarray,
        positions: np.ndarray | None,
        interleaved: bool,
        out: np.ndarray,
        checks: Sequence[Launch],
        allocated: bool,
    ) -> None:
        rotation = row_kernels.rope_launch(x, cos, sin, positions, interleaved, out)
        submit("rope", [*checks, rotation], allocated=allocated)

    def pack_weights(
        self, matrices: Sequence[np.ndarray], biases: Sequence[np.ndarray | None], stored: Format
    ) -> Panels:
        with np.errstate(over="raise"):
            return Panels(matrices, biases, stored)

    def apply_layer(self, name: str, x: np.ndarray, out: np.ndarray, chain: Chain, allocated: bool) -> None:
        submit(name, layer_launches(x, out, chain), allocated=allocated)

    def call_python(self, name: str, function: Callable[[], None]) -> None:
        submit(name, [python_launch(function)])


CPU_BACKEND = CpuBackend()
