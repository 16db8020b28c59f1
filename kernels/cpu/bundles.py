"""Divide attention's work into bundles, which read little twice and keep every thread busy.

A task is one bundle on one KV head. How the work is divided changes no result.
"""

from typing import Annotated, Any, NamedTuple

from numba import int64

from radixserve.kernels.cpu.compiler import compiled, inlined
from radixserve.kernels.cpu.functions import ceil_divide, round_up
from radixserve.kernels.cpu.heads import UNLIMITED, Shape, visible_range
from radixserve.kernels.cpu.memory import Floats, Ints, cast, struct_bytes
from radixserve.kernels.cpu.plan import SAME_SEQUENCE, Queries, Query, Sequences
from radixserve.kernels.cpu.softmax import state_floats
from radixserve.kernels.cpu.vector import LANES

_BUNDLE_FLOATS = 2**15  # of a bundle's queries, so that its rows stay in the second-level cache
_FEWEST_ROWS = 48  # that part of a prompt is cut down to
# Costs count one row's look at one position.
_READ_COST = 6
_SMALLEST_COST = 6000  # a few microseconds, which it doesn't pay to share
_TASKS_PER_THREAD = 6
_CUTS_PER_THREAD = 4 * _TASKS_PER_THREAD  # the most that are made for the threads' sake
_SAVED_FLOATS_PER_THREAD = 2**17


class Bundle(NamedTuple):
    """Some heads of each group, of consecutive queries, over a range of positions."""

    first: int
    last: int  # the query after its last
    start: int
    stop: int
    first_head: int
    num_heads: int
    seen: int  # positions, summed over its queries
    read: int


class Counts(NamedTuple):
    queries: int
    bundles: int
    split: int


class Plan(NamedTuple):
    """Made by the first layer of a call, and used by all that follow while their shape is the same.

    A query is split if its positions are in several bundles. These save the state of each segment.
    """

    counts: Annotated[Any, Counts]
    queries: Queries  # with room for twice the batch
    bundles: Annotated[Any, Bundle]
    shared: Ints  # the positions that each query has in common with the one before
    first_saved: Ints  # each query's first state in `saved`, or -1 unless it is split
    split: Ints
    saved: Floats  # [split query, head, segment]


class Work(NamedTuple):
    plan: Plan
    shape: Shape
    sequences: Sequences
    segment: int
    num_threads: int


_QUERY_FLOATS, _BUNDLE_SIZE = struct_bytes(Query) // 4, struct_bytes(Bundle) // 4


@inlined
def _offsets(capacity: int, num_threads: int) -> tuple[int, int, int, int]:
    bundles = LANES + 2 * capacity * _QUERY_FLOATS
    integers = bundles + (capacity + 1 + num_threads * _CUTS_PER_THREAD) * _BUNDLE_SIZE
    saved = round_up(integers + 3 * capacity, LANES)
    return bundles, integers, saved, saved + num_threads * _SAVED_FLOATS_PER_THREAD


def plan_floats(capacity: int, num_threads: int) -> int:
    """The room that the plan for `capacity` queries takes."""
    return _offsets(capacity, num_threads)[-1]


@inlined
def lay_out_plan(room: Floats, capacity: int, num_threads: int) -> Plan:
    bundles, integers, saved, _ = _offsets(capacity, num_threads)
    shared = cast(room + integers, "int32")
    return Plan(
        cast(room, Counts),
        cast(room + LANES, Query),
        cast(room + bundles, Bundle),
        shared,
        shared + capacity,
        shared + 2 * capacity,
        room + saved,
    )


@inlined
def max_rows(shape: Shape) -> int:
    """Of a bundle."""
    return max(_BUNDLE_FLOATS // max(shape.head_dim, 64), 2 * _FEWEST_ROWS, shape.group)


@inlined
def segments_of(work: Work, index: int) -> tuple[int, int]:
    """The first segment that a query sees, and how many."""
    start, stop = visible_range(work.shape, work.sequences, work.plan.queries[index])
    return start // work.segment, ceil_divide(stop, work.segment) - start // work.segment


@inlined
def count_tasks(work: Work) -> int:
    count: int = work.plan.counts[0].bundles * work.shape.num_kv_heads
    return round_up(count, work.num_threads) if count > work.num_threads else count


@inlined
def find_task(work: Work, task: int) -> tuple[int, int]:
    """A task's bundle, which may be past the last, and its KV head.

    Each thread's share is a run of tasks. They are dealt to and fro, from the costliest down.
    """
    thread, turn = divmod(task, ceil_divide(count_tasks(work), work.num_threads))
    rank = turn * work.num_threads + (work.num_threads - 1 - thread if turn % 2 else thread)
    return divmod(rank, work.shape.num_kv_heads)


@compiled
def make_bundles(work: Work, num_queries: int) -> None:
    """Start with all the sorted queries as one bundle, and halve bundles for as long as it pays."""
    plan, bundles = work.plan, work.plan.bundles
    for index in range(num_queries):
        plan.first_saved[index] = -1
    whole = bundles[0] = _measure(work, Bundle(0, num_queries, 0, UNLIMITED, 0, work.shape.group, 0, 0))
    share = _cost(whole) * work.shape.num_kv_heads // work.num_threads
    large = max(share // _TASKS_PER_THREAD, _SMALLEST_COST)
    index, count = 0, min(num_queries, 1)
    num_split = num_saved = cuts = 0
    while index < count:
        bundle = bundles[index]
        is_large = _cost(bundle) > large and cuts < (work.num_threads - 1) * _CUTS_PER_THREAD
        left, right = _halve_queries(work, bundle)
        middle = ((bundle.start + bundle.stop + work.segment) // (2 * work.segment)) * work.segment
        needed = _states_to_save(work, bundle) if is_large else 0
        room = work.num_threads * _SAVED_FLOATS_PER_THREAD // state_floats(work.shape.value_dim) - num_saved
        if _must_part(work, bundle, right):
            cuts -= 1
        elif is_large and _is_cheap(work, bundle, left, right):
            pass
        elif is_large and bundle.start < middle < bundle.stop and needed <= room:
            for query in range(bundle.first, bundle.last if needed else 0):
                plan.first_saved[query], plan.split[num_split] = num_saved, query
                num_saved += work.shape.num_kv_heads * work.shape.group * segments_of(work, query)[1]
                num_split += 1
            left, right = _halve_positions(work, bundle, middle)
        elif not is_large or not _leaves_threads_idle(work, bundle, whole):
            index += 1
            continue
        elif bundle.last - bundle.first == 1:
            left, right = _halve_heads(bundle)
        bundles[index], bundles[count] = left, right
        count, cuts = count + 1, cuts + 1
    _sort_by_cost(bundles, count)
    plan.counts[0] = Counts(num_queries, count, num_split)


@inlined
def _cost(bundle: Bundle) -> int:
    return bundle.seen * bundle.num_heads + bundle.read * _READ_COST


@inlined
def _count_rows(bundle: Bundle) -> int:
    return (bundle.last - bundle.first) * bundle.num_heads


@compiled
def _measure(work: Work, bundle: Bundle) -> Bundle:
    """Count its work, and narrow its positions to those that its queries see."""
    first, last, start, stop, first_head, num_heads, _, _ = bundle
    lowest, highest, seen, read, previous = stop, start, 0, 0, 0
    for index in range(first, last):
        low, high = visible_range(work.shape, work.sequences, work.plan.queries[index])
        low, high = max(low, start), min(high, stop)
        if low < high:
            lowest, highest, seen = min(lowest, low), max(highest, high), seen + high - low
            read += max(0, high - max(low, min(work.plan.shared[index], previous)))
            previous = high
    return Bundle(first, last, lowest, highest, first_head, num_heads, seen, read)


@compiled
def _halve_queries(work: Work, bundle: Bundle) -> tuple[Bundle, Bundle]:
    """Between the neighbours with the least in common, and of those the nearest to the middle."""
    first, last, start, stop, first_head, num_heads, _, _ = bundle
    shared, cut = work.plan.shared, (first + last + 1) // 2
    for index in range(first + 1, last):
        is_nearer = abs(2 * index - first - last) < abs(2 * cut - first - last)
        if shared[index] < shared[cut] or (shared[index] == shared[cut] and is_nearer):
            cut = index
    left = _measure(work, Bundle(first, cut, start, stop, first_head, num_heads, 0, 0))
    return left, _measure(work, Bundle(cut, last, start, stop, first_head, num_heads, 0, 0))


@inlined
def _halve_positions(work: Work, bundle: Bundle, middle: int) -> tuple[Bundle, Bundle]:
    first, last, start, stop, first_head, num_heads, _, _ = bundle
    left = _measure(work, Bundle(first, last, start, middle, first_head, num_heads, 0, 0))
    return left, _measure(work, Bundle(first, last, middle, stop, first_head, num_heads, 0, 0))


@inlined
def _halve_heads(bundle: Bundle) -> tuple[Bundle, Bundle]:
    first, last, start, stop, first_head, num_heads, seen, read = bundle
    half = num_heads // 2
    left = Bundle(first, last, start, stop, first_head, half, seen, read)
    return left, Bundle(first, last, start, stop, first_head + half, num_heads - half, seen, read)


@inlined
def _must_part(work: Work, bundle: Bundle, right: Bundle) -> bool:
    has_strangers = right.first < right.last and work.plan.shared[right.first] == 0
    return has_strangers or _count_rows(bundle) > max_rows(work.shape)


@inlined
def _is_cheap(work: Work, bundle: Bundle, left: Bundle, right: Bundle) -> bool:
    """Whether little is read twice, or the halves are long runs of a prompt, where reading hardly counts."""
    if right.first == right.last:
        return False
    if work.plan.shared[right.first] == SAME_SEQUENCE:
        return _count_rows(bundle) >= 2 * _FEWEST_ROWS
    return 8 * (left.read + right.read - bundle.read) <= bundle.read


@inlined
def _leaves_threads_idle(work: Work, bundle: Bundle, whole: Bundle) -> bool:
    """Whether it has rows to spare, and half as many products again as a thread's share."""
    all_products = whole.seen * whole.num_heads * work.shape.num_kv_heads
    return (
        _count_rows(bundle) > 1 and 2 * bundle.seen * bundle.num_heads * work.num_threads > 3 * all_products
    )


@inlined
def _states_to_save(work: Work, bundle: Bundle) -> int:
    """If its queries were split. They need no more if they already are."""
    segments = 0
    if work.plan.first_saved[bundle.first] < 0:
        for index in range(bundle.first, bundle.last):
            segments += segments_of(work, index)[1]
    return segments * work.shape.num_kv_heads * work.shape.group


@inlined
def _sort_by_cost(bundles: Annotated[Any, Bundle], count: int) -> None:
    for unsorted in range(1, count):
        bundle, index = bundles[unsorted], int64(unsorted)
        while index and _cost(bundles[index - 1]) < _cost(bundle):
            bundles[index] = bundles[index - 1]
            index -= 1
        bundles[index] = bundle
