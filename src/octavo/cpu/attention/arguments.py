"""The records that attention's planner and kernel share, and the arithmetic of positions.

- A *row* is one query head of one token.
- A *query tile* is a run of rows that share a sequence and a KV head. It may be the same run for several KV heads, if
  their keys are neighbours in memory.
- A *block* is the 64 keys that one step of the online softmax takes.
- A *span* is the 512 keys that are reduced to one softmax state for each row. Blocks and spans are fixed by position,
  and spans merge from left to right, so a row's bits do not depend on how the work is shared out.
- A *KV split* is some consecutive spans of one query tile, as in split-KV decoding.
- A work item is one split, or a run of small ones, each of which prefetches for the next.
"""

from octavo.cpu.kv.batches import Entry
from octavo.cpu.kv.pages import SHEET_TOKENS, Pages
from octavo.cpu.rowwise.rows import Rows
from octavo.cpu.simd import Bytes, Floats, Int64s, Record, native

BLOCK = SHEET_TOKENS
SPAN = 8 * BLOCK
MOST_QUERY_TILE_ROWS = 192  # over all its heads; more would push their queries and states out of the L2 cache


class ScoreOptions(Record):
    """How the product of a query and a key becomes a logit, and which keys a query sees: a packed `Scoring`."""

    scale: float
    softcap: float  # 0 for no cap
    biased: int  # whether scores need more than a positive scale
    left: int  # how many keys a query sees before its position
    right: int  # how many it sees after its position
    query_offset: int  # added to every query's position
    mask_keys: int  # how many keys the mask covers
    mask: Rows  # [tokens, heads, keys], or null
    slopes: Rows  # ALiBi's, [sequences, heads, 1], or null
    sinks: Rows  # [heads, 1], or null


class Plan(Record):
    """The workspace that the planner fills and the kernel reads, and the limits that it was sized for."""

    extent: Bytes  # an `Extent`: the kernel's counts of items and threads
    tiles: Bytes  # an array of `QueryTile`
    splits: Bytes  # an array of `KvSplit`
    first_splits: Int64s  # the first split of each work item, and then the count of splits
    spare_splits: int  # how many splits there is room for, beyond one for each tile
    partials: Floats  # softmax states of the tiles that have several splits
    partial_floats: int  # the size of `partials`
    tile_rows: int  # the most rows that a tile has for one head
    threads: int


class AttentionJob(Record):
    """The arguments of one call."""

    queries: Rows  # [tokens, query heads, key_dim]
    out: Rows  # [tokens, query heads, value_dim]
    lse: Floats  # [tokens, query heads], or null
    tokens: int  # in those arrays; any beyond the batch's are padding
    heads: int  # the KV heads or, if each query head has selected its own pages, the query heads
    group: int  # query heads for each of `heads`
    tables_by_head: int  # whether each head may have a page table of its own
    layer: int
    pages: Pages
    batch: Bytes  # a `Batch`
    options: ScoreOptions
    plan: Plan


class QueryTile(Record):
    """Rows that are attended together, and the range of keys that any of them sees."""

    sequence: int
    first_head: int
    heads: int
    first_row: int  # a head's rows go through its group of query heads, then on to the next token
    rows: int  # for each head
    first_key: int
    stop_key: int
    splits: int
    finished_splits: int  # an atomic counter: the thread that finishes the last split merges them all
    partials: Floats  # [span][row] softmax states, if there are several splits


class KvSplit(Record):
    """The spans of one query tile that one thread attends to."""

    tile: Bytes  # its `QueryTile`
    first_span: int
    stop_span: int
    work: int  # an estimate, in multiply-adds


@native
def skips_pages(entry: Entry) -> bool:
    """Whether the table leaves out some of the sequence's pages, as sharding and sparse decode do.

    Keys are then numbered as if the pages in the table were the only ones.
    """
    return entry.ranks > 1 or not entry.columns.is_null


@native
def original_key(call: AttentionJob, entry: Entry, key: int) -> int:
    """The position in the whole sequence of the table's key number `key`."""
    if not skips_pages(entry):
        return key
    page_size = call.pages.geometry.page_size
    column = key // page_size if entry.columns.is_null else entry.columns[key // page_size]
    return (column * max(entry.ranks, 1) + entry.phase) * page_size + key % page_size


@native
def position_of(call: AttentionJob, entry: Entry, token: int) -> int:
    """The position in the whole sequence of the query of new token number `token`."""
    return entry.whole_length - entry.tokens + token + call.options.query_offset


@native
def _on_this_rank(call: AttentionJob, entry: Entry, tokens: int) -> int:
    """How many of a sequence's first `tokens` tokens this rank holds."""
    if entry.ranks <= 1:
        return tokens
    page_size = call.pages.geometry.page_size
    rounds, rest = divmod(tokens, entry.ranks * page_size)
    return rounds * page_size + min(max(rest - entry.phase * page_size, 0), page_size)


@native
def _keys_before(call: AttentionJob, entry: Entry, position: int) -> int:
    """How many of the table's keys lie before a position in the whole sequence.

    They are counted back from the end, as sparse decode leaves out only pages that come before its queries.
    """
    earlier = _on_this_rank(call, entry, min(max(position, 0), entry.whole_length))
    later = _on_this_rank(call, entry, entry.whole_length) - earlier
    return max(entry.length - later, 0)


@native
def visible_keys(call: AttentionJob, entry: Entry, position: int) -> tuple[int, int]:
    """The first key that a query sees, and the one after its last. Neither falls as the position rises."""
    first = position - call.options.left
    stop = position + call.options.right + 1
    return _keys_before(call, entry, first), _keys_before(call, entry, stop)


@native
def spans_of(tile: QueryTile) -> tuple[int, int]:
    """The first span that holds any of a tile's keys, and the one after the last."""
    return tile.first_key // SPAN, (tile.stop_key + SPAN - 1) // SPAN
