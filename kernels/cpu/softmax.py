"""The running softmax of attention, for rows that are each one head of one query.

A row's state is its weighted values, a vector of total weights to be summed over its lanes, and a vector with
the highest score in every lane, or one at most a margin below it. Scores are powers of 2. Positions that a
row can't see leave it as it was.
"""

from typing import NamedTuple

from radixserve.kernels.cpu.compiler import compiled, inlined
from radixserve.kernels.cpu.elements import load, load_first, store, store_first
from radixserve.kernels.cpu.functions import LOG2_E, exp2, round_up, sigmoid, tanh
from radixserve.kernels.cpu.memory import Floats, Ints
from radixserve.kernels.cpu.pages import BLOCK, Read
from radixserve.kernels.cpu.tiles import STRIP, Rows, rows_from
from radixserve.kernels.cpu.vector import (
    LANES,
    broadcast,
    lanes_between,
    largest_lane,
    maximum,
    multiply_add,
    settle,
    sum_lanes,
    true_lanes,
    where,
)

TOTALS, HIGHEST = -2 * LANES, -LANES  # from the end of a state
_UNSEEN = -1e30  # the highest score before any is seen; finite, so that differences are defined
_HIDDEN = -3e38


class Block(NamedTuple):
    """The KV of BLOCK positions, as panels that are ready to be multiplied."""

    read: Read
    value_dim: int
    keys: Floats  # [BLOCK / 16, depth, 16]
    values: Floats  # [value_dim / 16, depth, 16]
    key_scales: Floats  # [BLOCK], of integers
    value_scales: Floats


class Softmax(NamedTuple):
    """Some rows that take in a block."""

    block: Block
    queries: Rows
    states: Rows
    starts: Ints  # of the positions that each row sees
    stops: Ints
    biases: Floats  # or none. Each row's bias for position 0 is at its `bias_starts`
    bias_starts: Ints
    scores: Floats  # room for [rows, BLOCK]
    soft_cap: float
    product_kernel: int


class Arithmetic(NamedTuple):
    """The kernels of one precision."""

    query_kernel: int  # turns a `QueryHead` into a row of `Softmax.queries`
    read_kernel: int  # fills a `Block`
    softmax_kernel: int  # takes a `Softmax`, its number of rows, and how far into the block they see
    product_kernel: int
    max_rows: int  # of a `Softmax`
    segment: int  # a row starts afresh at multiples of this position, so that threads can share its work
    direct_kernel: int = 0  # does the work of `read_kernel` and `softmax_kernel`, for up to `direct_rows`
    direct_rows: int = 0


class QueryHead(NamedTuple):
    source: Floats
    head_dim: int
    scale: float  # that makes scores powers of 2
    target: Floats  # of `query_floats`


@inlined
def query_floats(head_dim: int) -> int:
    return round_up(head_dim, STRIP) + LANES


@inlined
def state_floats(value_dim: int) -> int:
    return round_up(value_dim, STRIP) + 2 * LANES


@inlined
def clear(state: Floats, size: int) -> None:
    for start in range(0, size + HIGHEST, LANES):
        store(state + start, 0.0)
    store(state + size + HIGHEST, _UNSEEN)


@inlined
def begin(state: Floats, size: int, sinks: Floats, head: int) -> None:
    """The state before a row's first position."""
    clear(state, size)
    if sinks:
        state[size + TOTALS] = 1.0
        store(state + size + HIGHEST, sinks[head] * LOG2_E)


@inlined
def merge(state: Floats, later: Floats, size: int) -> None:
    """Add the state of later positions."""
    ours, theirs = load(state + size + HIGHEST), load(later + size + HIGHEST)
    highest = maximum(ours, theirs)
    ours, theirs = exp2(ours - highest), exp2(theirs - highest)
    for start in range(0, size + HIGHEST, LANES):
        store(state + start, multiply_add(load(later + start), theirs, load(state + start) * ours))
    store(state + size + HIGHEST, highest)


@compiled
def finish(state: Floats, value_dim: int, gates: Floats, is_gated: bool, result: Floats) -> None:
    scale = 1.0 / broadcast(sum_lanes(load(state + state_floats(value_dim) + TOTALS)))
    for start in range(0, value_dim, LANES):
        vector = load(state + start) * scale
        if is_gated:
            vector *= sigmoid(load_first(gates + start, value_dim - start, 0.0))
        store_first(result + start, value_dim - start, vector)


@inlined
def weigh(softmax: Softmax, rows: int) -> None:
    """Turn the scores into weights, and add those to the rows' totals."""
    scores, states = softmax.scores, softmax.states
    if not is_plain(softmax, rows):
        cap_and_mask(softmax, 0, rows)
    raise_highest(softmax, 0, rows, 0.0)
    for row in range(rows):
        end = rows_from(states, row + 1).data
        highest, total = load(end + HIGHEST), load(end + TOTALS)
        for column in range(0, BLOCK, LANES):
            place = scores + row * BLOCK + column
            weights = exp2(load(place) - highest)
            store(place, weights)
            total += weights
        store(end + TOTALS, total)


@inlined
def raise_highest(softmax: Softmax, first_row: int, stop_row: int, margin: float) -> None:
    """Where a score exceeds its row's highest by over `margin`, shrink what came before to its scale."""
    for row in range(first_row, stop_row):
        state, size = rows_from(softmax.states, row).data, softmax.states.stride
        highest = previous = load(state + size + HIGHEST)
        for column in range(0, BLOCK, LANES):
            highest = maximum(load(softmax.scores + row * BLOCK + column), highest)
        if true_lanes(highest - previous > margin):
            highest = broadcast(largest_lane(highest))
            store(state + size + HIGHEST, highest)
            if true_lanes(load(state + size + TOTALS) > 0.0):  # an empty state has nothing to shrink
                shrink = exp2(previous - highest)
                for column in range(0, size + HIGHEST, LANES):
                    store(state + column, load(state + column) * shrink)


@inlined
def _block_start(softmax: Softmax) -> int:
    return softmax.block.read.start // BLOCK * BLOCK


@inlined
def is_plain(softmax: Softmax, rows: int) -> bool:
    """Whether `cap_and_mask` would change nothing, as in most blocks."""
    last_start, first_stop = _block_start(softmax), _block_start(softmax) + BLOCK
    for row in range(rows):
        last_start, first_stop = max(last_start, softmax.starts[row]), min(first_stop, softmax.stops[row])
    return first_stop - last_start == BLOCK and not softmax.soft_cap and not bool(softmax.biases)


@inlined
def cap_and_mask(softmax: Softmax, first_row: int, stop_row: int) -> None:
    """Apply the soft cap or the bias, and hide the scores that a row doesn't see, whatever they hold."""
    cap, first = softmax.soft_cap * LOG2_E, _block_start(softmax)
    for row in range(first_row, stop_row):
        scores = softmax.scores + row * BLOCK
        start, stop = softmax.starts[row] - first, softmax.stops[row] - first
        for column in range(0, BLOCK if cap else 0, LANES):
            store(scores + column, tanh(load(scores + column) * (1 / cap)) * cap)
        for column in range(0, min(stop, BLOCK) if softmax.biases else 0, LANES):
            bias = load_first(softmax.biases + softmax.bias_starts[row] + first + column, stop - column, 0.0)
            store(scores + column, multiply_add(bias, LOG2_E, load(scores + column)))
        if start > 0 or stop < BLOCK:
            for column in range(0, BLOCK, LANES):
                own = settle(load(scores + column))  # or LLVM masks the store, which is slow on AMD's cores
                store(scores + column, where(lanes_between(start - column, stop - column), own, _HIDDEN))
