"""List a batch's queries, and sort them so that neighbours read the same pages."""

from typing import Annotated, Any, NamedTuple

from numba import int64

from radixserve.kernels.cpu.compiler import compiled, inlined
from radixserve.kernels.cpu.memory import Ints
from radixserve.kernels.cpu.pages import BLOCK, Cache

SAME_SEQUENCE = 2**30  # stands for the positions that two of its queries have in common


class Sequences(NamedTuple):
    """A `Batch`, as compiled code sees it."""

    num_sequences: int
    positions: Ints
    query_starts: Ints
    kv_lens: Ints
    slots: Ints
    tree_starts: Ints  # kv_lens, if there is no tree
    tree_paths: Ints
    rope_positions: Ints
    last_visible: Ints
    path_stride: int
    rope_stride: int


class Query(NamedTuple):
    token: int
    row: int  # of the result
    slot: int
    place: int  # the index at which its KV is stored
    position: int  # differs from the place only in a tree
    tree_start: int


Queries = Annotated[Any, Query]


@compiled
def list_queries(sequences: Sequences, queries: Queries) -> int:
    """Describe each token that isn't padding, and count them."""
    for sequence in range(sequences.num_sequences):
        stop = sequences.query_starts[sequence + 1]
        slot, tree_start = int64(sequences.slots[sequence]), int64(sequences.tree_starts[sequence])
        for token in range(int64(sequences.query_starts[sequence]), stop):
            place = sequences.kv_lens[sequence] - stop + token
            position = place if place < tree_start else sequences.positions[token]
            queries[token] = Query(token, token, slot, place, position, tree_start)
    return int(int64(sequences.query_starts[sequences.num_sequences]))


@compiled
def select_queries(queries: Queries, count: int, rows: Ints, num_rows: int, selected: Queries) -> int:
    """Keep the queries of the tokens in `rows`, with their results in that order, and count them."""
    kept = 0
    for row in range(num_rows):
        if 0 <= rows[row] < count:
            token, _, slot, place, position, tree_start = queries[rows[row]]
            selected[kept] = Query(token, row, slot, place, position, tree_start)
            kept += 1
    return kept


@inlined
def table_of(cache: Cache, query: Query) -> Ints:
    return cache.block_tables + query.slot * cache.table_stride


@inlined
def share_block(cache: Cache, first: Query, second: Query, start: int) -> bool:
    """Whether one copy of the block that begins at `start` serves both queries."""
    stop = start + BLOCK
    for query in (first, second):
        if query.tree_start <= min(query.position, stop - 1):
            return False  # a node has a history of its own
    if first.slot == second.slot:
        return True
    if min(first.position, second.position) < stop - 1:
        return False
    for page in range(start >> cache.page_shift, ((stop - 1) >> cache.page_shift) + 1):
        if table_of(cache, first)[page] != table_of(cache, second)[page]:
            return False
    return True


@inlined
def _common_pages(cache: Cache, first: Query, second: Query) -> tuple[int, int]:
    """How many leading pages two queries have in common, and how many both have."""
    page, count = 0, (min(first.place, second.place) >> cache.page_shift) + 1
    while page < count and table_of(cache, first)[page] == table_of(cache, second)[page]:
        page += 1
    return page, count


@inlined
def _comes_before(cache: Cache, first: Query, second: Query) -> bool:
    """The order of a dictionary, with pages for letters, which makes neighbours of common prefixes."""
    if first.slot != second.slot:
        page, count = _common_pages(cache, first, second)
        if page < count:
            return bool(table_of(cache, first)[page] < table_of(cache, second)[page])
    return first.token < second.token


@compiled
def sort_queries(cache: Cache, queries: Queries, count: int, shared: Ints) -> None:
    """Sort the queries, and write how many positions each has in common with the one before it.

    That only guides the bundling: attention checks block by block what queries really share.
    """
    for unsorted in range(1, count):
        query = queries[unsorted]
        low, high = 0, unsorted
        if not _comes_before(cache, query, queries[unsorted - 1]):
            continue
        while low < high:
            middle = (low + high) // 2
            if _comes_before(cache, query, queries[middle]):
                high = middle
            else:
                low = middle + 1
        for index in range(unsorted, low, -1):
            queries[index] = queries[index - 1]
        queries[low] = query
    for index in range(1, count):
        last, query = queries[index - 1], queries[index]
        if last.slot == query.slot:
            shared[index] = SAME_SEQUENCE
        else:
            shared[index] = (_common_pages(cache, last, query)[0] << cache.page_shift) // BLOCK * BLOCK
