"""The records that page selection's kernels share.

- A *column* is a page's index in its sequence's page table.
- A *head group* is the query heads that attend to the same pages.
- A head group attends to the sequence's *first* columns, to some *picks* after them, and to every column from the
  *window* on.
- A full page has two *summaries* for each KV head. Its *anchor* is one or two vectors that give a quick estimate of its
  score, and its *sketch* is an int4 copy of its keys.
- The *candidates* are the pages with the best estimates. They are scored again on their sketches, to find the picks.
"""

from octavo.cpu.kv.batches import Entry
from octavo.cpu.kv.pages import Pages
from octavo.cpu.rowwise.rows import Rows
from octavo.cpu.simd import Bytes, Floats, Int32s, Int64s, Record, View, native
from octavo.formats import I32

ESTIMATING, RESCORING, SELECTING = range(3)  # the stages, whose launches each have an `Extent`
SCORING_STAGES = 2  # the first two
ITEM_COLUMNS = 32  # how many pages one work item scores
SHELF_PAGES = 32  # how many consecutive pages have one head's summaries side by side
MOST_RECALLED = 16  # pages, by each head group


class Policy(Record):
    """The settings of one call."""

    picks: int  # how many pages to pick; or -1, for as many as the budget leaves room for
    share: float  # the budget is this share of a sequence's pages, plus `pages`
    pages: int
    first_pages: int  # always attended to, at the sequence's start
    local_pages: int  # full pages that are always attended to, at its end
    most_queries: int  # a sequence with more new tokens is dense
    candidates: float  # for each page of the budget; 1 means that nothing is rescored
    head_groups: int
    normalised: int  # whether a head group adds up its heads' softmaxes of the estimates, rather than the estimates
    slot: int  # of the `Choice` that the call writes
    source_slot: int  # of the `Choice` that it may reuse
    may_choose: int  # if not, the call reuses a choice, or is dense if there is none
    token_step: int  # a choice is reused until the sequence has grown by this many tokens
    recalls: int  # whether pages that held much attention lately stay candidates


class Index(Record):
    """The summaries of full pages. They are [layer][shelf][KV head][page], so that one head's are read in long runs."""

    versions: Int64s  # [page][layer]: the cache's count of writes
    stamps: Int64s  # [page][layer]: the version that was summarised
    layers: int
    pages: int  # rounded up to whole shelves
    anchors: Bytes  # f16: a centre and perhaps a radius, which score `q · centre + |q| · radius`
    anchor_numbers: int  # `depth`, or twice that with a radius
    sketches: Bytes  # the keys of each sheet, as an int4 panel; null if the cache's own keys serve, or none are needed
    sketch_bytes: int  # of one sheet
    depth: int  # the keys' size, rounded up to whole granules
    # An anchor's centre is the sum of these factors times each channel's mean, highest key, lowest key, and mean over
    # `spaced_keys` evenly spaced keys. Its radius is `radius` times the channel's range.
    mean: float
    highest: float
    lowest: float
    spaced: float
    radius: float
    spaced_keys: int
    dynamic: int  # whether a sequence's own anchors count instead, where it has them


class Choice(Record):
    """The header of what a sequence remembers for one layer.

    It is followed by [head group][2][MOST_RECALLED] of `Recalled`, and then by int32 [head group][count] columns.
    """

    length: int  # of the sequence when the choice was made; or 0, if there is no choice
    head_groups: int
    count: int  # of each head group's columns: the first ones and the picks
    window: int
    used_at: int  # the length of the sequence when it last attended
    # Which of the two lists of `Recalled` the latest choice wrote. It read the other, so that making the choice again
    # gives the same pages.
    turn: int
    warm: int  # whether that other list holds anything
    # The rest is a `Prior`: what the prompt found important in its first `known` columns. The pointers may be null.
    known: int
    query_heads: int  # of `anchors`
    anchor_rows: Int32s  # for each column, its row of `anchors`; or -1
    anchors: Bytes  # f16 [row][query head][depth]
    shortlists: int  # the head groups of `shortlisted`
    shortlisted: Bytes  # [column][head group]: whether the page may be picked


class Recalled(Record):
    """A page that held much of a head group's attention lately."""

    column: int
    warmth: float  # its attention mass, which fades with each choice; 0 for an unused entry


class Holder(Record):
    """What `Entry.choices` points to. It never moves, so a step that is older than the slots still finds them."""

    slots: Bytes


class Slots(Record):
    """The header of a sequence's array of `Choice`s."""

    slot_bytes: int


class SequencePlan(Record):
    """What the planner has decided for one sequence. The counts are of pages."""

    fresh: int  # whether it makes a new choice
    full_pages: int
    first: int
    picks: int
    candidates: int
    window: int  # the window's first column
    stride: int  # of the rows of `scores`, and of the selected entry's tables
    scores: Floats  # [token][query head][stride]


class Selection(Record):
    """The arguments of one call."""

    queries: Rows  # [tokens, query heads, key_dim]
    tokens: int
    query_heads: int
    scale: float
    mask_keys: int  # how many keys attention's mask covers, for the planner to check
    layer: int
    pages: Pages
    batch: Bytes  # the whole `Batch`
    selected: Bytes  # the `Batch` for attention, followed by room for its entries
    policy: Policy
    index: Index
    plans: Bytes  # a `SequencePlan` for each sequence
    first_items: Int64s  # for each scoring stage: each sequence's first work item, and then the count of items
    extents: Bytes  # an `Extent` for each stage
    room: Bytes  # from which the planner carves each sequence's tables and scores
    threads: int


@native
def choice_of(entry: Entry, slot: int) -> Choice:
    slots = Holder.at(entry.choices).slots
    return Choice.at(slots.after(Slots.size + slot * Slots.at(slots).slot_bytes))


@native
def recalled_by(choice: Choice, head_group: int, turn: int) -> Recalled:
    """The start of one of a head group's two lists."""
    return Recalled.at(choice.memory.after(Choice.size))[(2 * head_group + turn) * MOST_RECALLED]


@native
def chosen_columns(choice: Choice, head_group: int) -> View:
    """A head group's `choice.count` columns, in ascending order."""
    recalled_bytes = choice.head_groups * 2 * MOST_RECALLED * Recalled.size
    return choice.memory.after(Choice.size + recalled_bytes).cast(I32).after(head_group * choice.count)


@native
def rescored_pages(plan: SequencePlan) -> int:
    """How many pages are scored on their sketches: the candidates, and the full pages that are always attended to."""
    return plan.first + plan.candidates + plan.full_pages - plan.window


@native
def scoring_heads(job: Selection) -> int:
    """Into how many runs the query heads fall, if each run has both a KV head and a head group in common."""
    return max(job.policy.head_groups, job.pages.geometry.heads)


@native
def last_at_most(ascending: View, count: int, number: int) -> int:
    """Binary search: the index of the last element that does not exceed `number`; or 0 if there is none."""
    low = 0
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        if ascending[middle] <= number:
            low = middle
        else:
            high = middle
    return low
