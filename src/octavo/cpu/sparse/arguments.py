"""The records that retrieval's kernels share.

A *column* is a page's place in its sequence's table. A *head_group* is the query heads that attend to the same pages.
They attend to a list of columns, the first ones and then some *picks*, and to every column from a *window* on.
"""

from octavo.cpu.kv.batches import Entry
from octavo.cpu.kv.pages import Pages
from octavo.cpu.rowwise.rows import Rows
from octavo.cpu.simd import Bytes, Floats, Int32s, Int64s, Record, View, native
from octavo.formats import I32

ESTIMATING, RESCORING = range(2)  # the stages that score pages
ITEM_COLUMNS = 32
SHELF_PAGES = 32
MOST_RECALLED = 16


class Policy(Record):
    picks: int  # or -1, for what the budget leaves
    share: float  # the budget is this much of a sequence's pages, and the next
    pages: int
    first_pages: int
    local_pages: int
    most_queries: int
    candidates: float  # for each page of the budget, which are scored again on their keys; or 1
    head_groups: int
    normalised: int  # whether a head_group adds up its heads' softmaxes, rather than their scores
    slot: int  # of the `Choice` that the call writes
    source_slot: int  # and of the one that it may reuse
    may_choose: int
    token_step: int
    recalls: int


class Index(Record):
    """Summaries of full pages. They are [layer][shelf][KV head][page], so that one head's read on unbroken."""

    versions: Int64s  # [page][layer]
    stamps: Int64s  # the version that was summarised
    layers: int
    pages: int  # in whole shelves
    anchors: Bytes  # f16: a centre and perhaps a radius, which score `q · centre + |q| · radius`
    anchor_numbers: int
    sketches: Bytes  # the keys of each sheet, as an int4 panel; or null
    sketch_bytes: int
    depth: int  # of an anchor's part, and of a sketch
    # The centre is a mix of each channel's mean, highest, lowest and spaced keys. The radius is part of its range.
    mean: float
    highest: float
    lowest: float
    spaced: float
    radius: float
    spaced_keys: int
    dynamic: int  # whether a sequence's own anchors count instead, where it has them


class Choice(Record):
    """What a sequence remembers for one layer. Two lists of `Recalled` for each head_group follow, then its columns."""

    length: int  # of the sequence when the choice was made; or 0, if there is none
    head_groups: int
    count: int
    window: int
    used_at: int  # the length of the sequence when it last attended
    turn: int  # which list the latest choice wrote. It read the other, so making it again gives the same pages.
    warm: int  # whether that other list holds anything
    # What the prompt found important, for its first `known` columns. The pointers may be null.
    known: int
    query_heads: int
    anchor_rows: Int32s  # for each column; or -1
    anchors: Bytes  # f16 [row][query head][depth]
    shortlists: int
    shortlisted: Bytes  # [column][head_group]


class Recalled(Record):
    column: int
    warmth: float


class Holder(Record):
    """Stays at one address, so that a step which is older than the slots still finds them."""

    slots: Bytes


class Slots(Record):
    """The header of a sequence's `Choice`s."""

    slot_bytes: int


class Search(Record):
    """The plan for one sequence."""

    fresh: int  # or else it reuses a choice
    full_pages: int
    first: int
    picks: int
    candidates: int  # picks of the first stage
    window: int
    stride: int  # of the rows of `scores`, and of the entry's tables
    scores: Floats  # [token][query head]


class Retrieval(Record):
    queries: Rows
    tokens: int
    query_heads: int
    scale: float
    mask_keys: int
    layer: int
    pages: Pages
    batch: Bytes
    narrowed: Bytes  # the batch for attention, followed by room for its entries
    policy: Policy
    index: Index
    searches: Bytes
    first_items: Int64s  # [stage][sequence], and then the total
    extents: Bytes  # for each stage, and for the head_groups
    room: Bytes
    threads: int


@native
def choice_of(entry: Entry, slot: int) -> Choice:
    slots = Holder.at(entry.choices).slots
    return Choice.at(slots.after(Slots.size + slot * Slots.at(slots).slot_bytes))


@native
def recalled_by(choice: Choice, head_group: int, turn: int) -> Recalled:
    return Recalled.at(choice[1].memory)[(2 * head_group + turn) * MOST_RECALLED]


@native
def chosen_columns(choice: Choice, head_group: int) -> View:
    return recalled_by(choice, choice.head_groups, 0).memory.cast(I32).after(head_group * choice.count)


@native
def listed_pages(search: Search) -> int:
    """How many are scored on their keys: the candidates, and the full pages that are attended to in any case."""
    return search.first + search.candidates + search.full_pages - search.window


@native
def scoring_heads(job: Retrieval) -> int:
    """How many runs of query heads have both a KV head and a head_group in common."""
    return max(job.policy.head_groups, job.pages.geometry.heads)


@native
def last_at_most(ascending: View, count: int, number: int) -> int:
    """The place of the last element that does not exceed `number`; or 0."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if ascending[middle] <= number else (low, middle)
    return low
