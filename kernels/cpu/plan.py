"""Sort a batch's queries into bundles that read the same pages."""

from typing import Annotated, Any, NamedTuple

from numba import int64

from radixserve.kernels.cpu.compiler import compiled, inlined
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.memory import Ints
from radixserve.kernels.cpu.pages import BLOCK, Cache


class Sequences(NamedTuple):
    """A `Batch`, as compiled code sees it."""

    num_sequences: int
    positions: Ints
    query_starts: Ints
    kv_lens: Ints
    slots: Ints
    tree_starts: Ints  # kv_lens, if there is no tree
    tree_paths: Ints
    path_stride: int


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
def _comes_before(cache: Cache, first: Query, second: Query) -> bool:
    """The order of a dictionary, with pages for letters, which makes neighbours of common prefixes."""
    if first.slot != second.slot:
        for page in range((min(first.place, second.place) >> cache.page_shift) + 1):
            ours, theirs = table_of(cache, first)[page], table_of(cache, second)[page]
            if ours != theirs:
                return bool(ours < theirs)
    return first.token < second.token


@compiled
def bundle_queries(cache: Cache, queries: Queries, count: int, largest: int, starts: Ints) -> int:
    """Sort the queries, write where each bundle of at most `largest` starts and ends, and count bundles.

    Bundles only save reading: attention checks block by block what their queries really share.
    """
    for unsorted in range(1, count):
        query = queries[unsorted]
        low, high = 0, unsorted
        while low < high:
            middle = (low + high) // 2
            if _comes_before(cache, query, queries[middle]):
                high = middle
            else:
                low = middle + 1
        for index in range(unsorted, low, -1):
            queries[index] = queries[index - 1]
        queries[low] = query

    num_bundles = start = 0
    for stop in range(1, count + 1):
        if stop < count:
            last, query = queries[stop - 1], queries[stop]
            if last.slot == query.slot or share_block(cache, last, query, 0):
                continue
        size = ceil_divide(stop - start, ceil_divide(stop - start, largest))
        for first in range(start, stop, size):
            starts[num_bundles] = first
            num_bundles += 1
        start = stop
    starts[num_bundles] = count
    return num_bundles
