"""What ops and the cache need from a device, and the records that they hand to it.

An op checks shapes and dtypes, and then calls one method of `Backend`. That method builds the device's launches and
submits them, so they run now, queue on a stream or are recorded in a graph.

These arguments mean the same in every method:

- `checks` are launches on the CPU that check the values of indices. The kernels run only if all of them pass.
- `backlogs` belong to the caches that the op uses. A stream notes its unfinished work in them.
- `allocated` is true if the op made its own output. A graph refuses that, as a replay would overwrite it unasked.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import numpy as np

from octavo.cpu.kv.batches import PackedBatch
from octavo.cpu.kv.pages import PageFormat, StoreShape
from octavo.cpu.linear.chain import Chain
from octavo.cpu.linear.panels import Panels
from octavo.cpu.runtime.launch import Launch
from octavo.devices import Operand
from octavo.execution.dispatch import Backlog
from octavo.formats import Format
from octavo.scoring import Scoring
from octavo.snapshots import Side

if TYPE_CHECKING:
    from octavo.gpu.layers import DeviceWeights
    from octavo.gpu.steps import DeviceStep

# The float copy of the tokens that a quantised store has not quantised yet: an array on the CPU, a tensor on a GPU.
# Only the store that made it looks inside.
Tail = Any


class PageGrid(Protocol):
    """What a page table is checked against."""

    @property
    def page_count(self) -> int: ...
    @property
    def page_size(self) -> int: ...


class PoolLike(PageGrid, Protocol):
    """A caller's array of key pages or of value pages, together with the meaning of its axes."""

    @property
    def heads(self) -> int: ...
    @property
    def dim(self) -> int: ...


class PagesLike(Protocol):
    """The keys and the values that one attention call reads."""

    @property
    def heads(self) -> int: ...
    @property
    def key_dim(self) -> int: ...
    @property
    def value_dim(self) -> int: ...


class BatchLike(Protocol):
    """The lengths and page tables of a call's sequences, in the form that one device's kernels read."""

    @property
    def most_sequences(self) -> int: ...


class StoreLike(Protocol):
    """The memory of a cache's pages, and what the cache does to it outside a step.

    `table` is a sequence's page numbers, and `tail` is the tail that its last tokens are in, if there is one.
    """

    @property
    def shape(self) -> StoreShape: ...

    @property
    def formats(self) -> Sequence[Any]:
        """The `Format` of the keys, and then that of the values."""

    @property
    def values_in_keys(self) -> bool: ...

    @property
    def tokens_per_group(self) -> int:
        """How many tokens are quantised together, or 0 in a store of floats."""

    def page(self, number: int) -> Sequence[Any]:
        """Writable views of one page's bytes. The first axis of each is the layer."""

    def new_tail(self, original: Tail | None = None) -> Tail:
        """A new tail, which is a copy of `original` if that is given."""

    def reopen(self, layer: int, table: np.ndarray, position: int, tail: Tail) -> None:
        """Dequantise into `tail` the group of tokens that holds this position."""

    def read(self, layer: int, table: np.ndarray, length: int, tail: Tail | None) -> Sequence[Operand]:
        """Copies of the first `length` keys and values as floats, each [length, heads, dim]."""

    def snapshot(self, layer: int, table: np.ndarray, length: int, tail: Tail | None) -> list[Side]:
        """The first `length` keys and values as they are stored, in a layout that is the same on every device."""

    def restore(self, layer: int, table: np.ndarray, sides: list[Side], tail: Tail | None) -> None:
        """Write back what `snapshot` returned."""


OperandT = TypeVar("OperandT", bound=Operand)
PoolT = TypeVar("PoolT", bound=PoolLike)
PagesT = TypeVar("PagesT", bound=PagesLike)
BatchT = TypeVar("BatchT", bound=BatchLike)
StoreT = TypeVar("StoreT", bound=StoreLike)


@dataclass(slots=True)
class AttentionCall(Generic[OperandT]):
    """The checked arguments of one attention call, apart from its pages and its batch."""

    queries: OperandT  # [..., q_heads, key_dim]
    out: OperandT  # [..., q_heads, value_dim]
    lse: OperandT | None  # float32 [..., q_heads], if the log-sum-exp is wanted
    scoring: Scoring
    allocated: bool


@dataclass(slots=True)
class CallerTables(Generic[OperandT]):
    """A caller's page table and lengths. Their shapes have been checked, and their values are checked at each run.

    Indices may be on the host even when the call is for a GPU.
    """

    tokens: int  # the new tokens of all the sequences
    page_count: int
    page_size: int
    page_table: OperandT | np.ndarray | None  # [sequences, pages], or None if sequence `n` has page `n` alone
    lengths: OperandT | np.ndarray  # this and the next three are [sequences]
    query_lengths: OperandT | np.ndarray | None
    starts: OperandT | np.ndarray | None
    active: OperandT | np.ndarray | None
    writing: bool  # if so, a sequence's new tokens must lie within its length


class Backend(ABC, Generic[OperandT, PoolT, PagesT, BatchT, StoreT]):
    """One device's kernels. The type parameters are that device's arrays, pools, pages, batches and stores."""

    device: str
    captures_python: bool  # whether a graph can record `call_python`

    # Attention

    @abstractmethod
    def submit_attention(
        self, call: AttentionCall[OperandT], pages: PagesT, layer: int, batch: BatchT, backlogs: Sequence[Backlog] = ()
    ) -> None:
        """Attend the call's queries to the keys and values that the batch's page tables point to."""

    @abstractmethod
    def merge_states(
        self, outputs: Sequence[OperandT], lses: Sequence[OperandT], out: OperandT, lse: OperandT, allocated: bool
    ) -> None:
        """Merge attention's (output, LSE) states over disjoint sets of keys into `out` and `lse`."""

    # A KVCache's pages. `mirror` is the result of `new_mirror` for the step that `batch` belongs to.

    @abstractmethod
    def new_store(self, shape: StoreShape, formats: PageFormat, values_in_keys: bool) -> StoreT:
        """Allocate a cache's pages."""

    @abstractmethod
    def new_mirror(self, store: StoreT, tokens: int, sequences: int, pages: int, sharded: bool) -> "DeviceStep | None":
        """Device memory for a copy of a step of at most this size, or None if kernels read the host's own."""

    @abstractmethod
    def step_inputs(
        self, store: StoreT, layer: int, batch: PackedBatch, mirror: "DeviceStep | None"
    ) -> tuple[PagesT, BatchT]:
        """The pages and the batch with which `submit_attention` attends to one layer of a cache."""

    @abstractmethod
    def write_step(
        self,
        store: StoreT,
        layer: int,
        keys: OperandT,
        values: OperandT,
        batch: PackedBatch,
        mirror: "DeviceStep | None",
        backlogs: Sequence[Backlog],
    ) -> None:
        """Store a step's keys and values, each [tokens, kv_heads, dim], in one layer of a cache."""

    # Pages that the caller owns. `pools` are the keys and then the values, or the keys alone. `tokens` has an array
    # [..., kv_heads, dim] for each pool.

    @abstractmethod
    def describe_pool(self, array: OperandT, axes: str, are_keys: bool) -> PoolT:
        """`axes` has a letter for each axis of `array`, as in `ops.layouts.LAYOUTS`."""

    @abstractmethod
    def pages_of(self, keys: PoolT, values: PoolT) -> PagesT:
        """The two pools as pages for `submit_attention`."""

    @abstractmethod
    def table_batch(self, tables: CallerTables[OperandT]) -> BatchT:
        """A batch that reads the caller's tables each time that its op runs."""

    @abstractmethod
    def append_tokens(self, pools: Sequence[PoolT], tokens: Sequence[OperandT], batch: BatchT) -> None:
        """Store each sequence's new tokens at its end."""

    @abstractmethod
    def move_slots(
        self,
        name: str,
        pools: Sequence[PoolT],
        tokens: Sequence[OperandT],
        slots: OperandT | np.ndarray,
        checks: Sequence[Launch],
        *,
        reading: bool,
        allocated: bool,
    ) -> None:
        """Copy token `n` into `slots[n]` of the pools or, if `reading`, out of it. `name` is the op's."""

    @abstractmethod
    def copy_pages(
        self,
        arrays: Sequence[OperandT],
        sources: OperandT | np.ndarray,
        destinations: OperandT | np.ndarray,
        page_count: int,
        checks: Sequence[Launch],
    ) -> None:
        """Copy pages along the first axis of each array, one pair after another."""

    # Row-wise ops. `ops/rowwise.py` defines what they compute.

    @abstractmethod
    def rms_norm(self, x: OperandT, weight: OperandT, eps: float, out: OperandT, allocated: bool) -> None: ...

    @abstractmethod
    def add(self, x: OperandT, y: OperandT, scale: float, out: OperandT, allocated: bool) -> None: ...

    @abstractmethod
    def rope(
        self,
        x: OperandT,
        cos: OperandT,
        sin: OperandT,
        positions: OperandT | np.ndarray | None,
        interleaved: bool,
        out: OperandT,
        checks: Sequence[Launch],
        allocated: bool,
    ) -> None: ...

    # Linear layers and gated MLPs

    @abstractmethod
    def pack_weights(
        self, matrices: Sequence[OperandT], biases: Sequence[OperandT | None], stored: Format
    ) -> "Panels | DeviceWeights":
        """Copy matrices of one shape, so that one GEMM serves them all. Overflow raises FloatingPointError."""

    @abstractmethod
    def apply_layer(self, name: str, x: OperandT, out: OperandT, chain: Chain, allocated: bool) -> None:
        """Apply the layer whose weights, made by `pack_weights`, are in `chain`. `name` is the op's."""

    # Python between kernels

    @abstractmethod
    def call_python(self, name: str, function: Callable[[], None]) -> None:
        """Submit `function()` as an op, so that it runs in order with the kernels around it."""


AnyBackend = Backend[Operand, PoolLike, PagesLike, BatchLike, StoreLike]  # as an op sees it, without knowing the device
