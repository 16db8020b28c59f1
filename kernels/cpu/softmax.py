"""The running softmax of attention, which takes in one block of positions at a time.

A block that a row can't see leaves it exactly as it was.
"""

from typing import NamedTuple

from radixserve.kernels.cpu.atomics import call_kernel
from radixserve.kernels.cpu.compiler import compiled, inlined
from radixserve.kernels.cpu.elements import load, load_first, store, store_first, vector_bytes
from radixserve.kernels.cpu.functions import LOG2_E, ceil_divide, exp2, round_up, tanh
from radixserve.kernels.cpu.memory import STREAMS, Bytes, Floats, address_of, cast
from radixserve.kernels.cpu.pages import BLOCK, Block
from radixserve.kernels.cpu.tiles import PLANE_STEPS, ROUND, STRIP, TILE_ROWS, Prefetch, Product, Rows, Strip
from radixserve.kernels.cpu.vector import (
    LANES,
    broadcast,
    lanes_between,
    largest_lane,
    maximum,
    sum_lanes,
    true_lanes,
    where,
)

_UNSEEN = -1e30  # the highest score before any is seen; finite, so that differences are defined
_HIDDEN = -3e38


class Softmax(NamedTuple):
    """The state of some rows, each one head of one query."""

    queries: Floats  # [rows, padded]; scaled so that scores are powers of 2
    outputs: Floats  # [rows, padded]
    scores: Floats  # [rows, BLOCK]
    highest: Floats  # [rows, LANES], the same in every lane
    totals: Floats  # [rows, LANES], to be summed over lanes
    head_dim: int
    padded: int
    strip_kernel: int  # `multiply_strip` for float32


class Chunks(NamedTuple):
    """The KV to fetch while a block is multiplied."""

    starts: tuple[Bytes, ...]  # one for each 16 positions of a block
    size: int


def row_floats(head_dim: int) -> int:
    """The room that a row takes."""
    return 2 * round_up(head_dim, STRIP) + BLOCK + 2 * LANES


@inlined
def lay_out(room: Floats, rows: int, head_dim: int, strip_kernel: int) -> Softmax:
    padded = round_up(head_dim, STRIP)
    scores = room + 2 * rows * padded
    highest = scores + rows * BLOCK
    totals = highest + rows * LANES
    return Softmax(room, room + rows * padded, scores, highest, totals, head_dim, padded, strip_kernel)


@inlined
def begin_row(softmax: Softmax, row: int, query: Floats, scale: float) -> None:
    for start in range(0, softmax.padded, LANES):
        vector = load_first(query + start, softmax.head_dim - start, 0.0)
        store(softmax.queries + row * softmax.padded + start, vector * (scale * LOG2_E))
        store(softmax.outputs + row * softmax.padded + start, 0.0)
    store(softmax.highest + row * LANES, _UNSEEN)
    store(softmax.totals + row * LANES, 0.0)


@inlined
def end_row(softmax: Softmax, row: int, result: Floats) -> None:
    scale = 1.0 / broadcast(sum_lanes(load(softmax.totals + row * LANES)))
    for start in range(0, softmax.head_dim, LANES):
        vector = load(softmax.outputs + row * softmax.padded + start)
        store_first(result + start, softmax.head_dim - start, vector * scale)


@compiled
def score(
    softmax: Softmax, first: int, rows: int, block: Block, size: int, cap: float, ahead: Chunks
) -> None:
    """Score the first `size` keys of a block for `rows` rows from `first` on. Their scores start at row 0."""
    scores, head_dim = softmax.scores, softmax.head_dim
    for offset in range(0, rows * BLOCK, LANES):
        store(scores + offset, 0.0)
    queries = Rows(softmax.queries + first * softmax.padded, softmax.padded)
    for column in range(0, size, STRIP):
        keys = _strip(block.keys + column * head_dim, head_dim)
        fetch = _fetch(ahead, column // STRIP, rows, head_dim)
        product = Product(queries, keys, head_dim, Rows(scores + column, BLOCK), fetch)
        call_kernel(softmax.strip_kernel, address_of(product), rows, 0)
    if cap:
        cap *= LOG2_E
        for offset in range(0, rows * BLOCK, LANES):
            store(scores + offset, tanh(load(scores + offset) * (1 / cap)) * cap)


@inlined
def mask(scores: Floats, rows: int, start: int, stop: int) -> None:
    """Hide every score outside columns start to stop - 1, whatever it holds."""
    for column in range(0, BLOCK, LANES):
        visible = lanes_between(max(start, 0) - column, stop - column)
        for row in range(rows):
            place = scores + row * BLOCK + column
            store(place, where(visible, load(place), _HIDDEN))


@compiled
def merge(softmax: Softmax, first: int, rows: int, block: Block, size: int, ahead: Chunks) -> None:
    """Weigh the first `size` values of a block by the scores, and add them to the rows."""
    for row in range(rows):
        _raise_highest(softmax, first + row, softmax.scores + row * BLOCK)
    for row in range(rows):
        highest = load(softmax.highest + (first + row) * LANES)
        totals = softmax.totals + (first + row) * LANES
        total = load(totals)
        for column in range(0, BLOCK, LANES):
            place = softmax.scores + row * BLOCK + column
            weights = exp2(load(place) - highest)
            store(place, weights)
            total += weights
        store(totals, total)
    for column in range(0, softmax.padded, STRIP):
        values = _strip(block.values + column * BLOCK, BLOCK)
        outputs = Rows(softmax.outputs + first * softmax.padded + column, softmax.padded)
        fetch = _fetch(ahead, 2 + column // STRIP % 2, rows, BLOCK)
        product = Product(Rows(softmax.scores, BLOCK), values, size, outputs, fetch)
        call_kernel(softmax.strip_kernel, address_of(product), rows, 0)


@inlined
def _raise_highest(softmax: Softmax, row: int, scores: Floats) -> None:
    """If a row has a new highest score, shrink what came before to its scale."""
    highest = previous = load(softmax.highest + row * LANES)
    for column in range(0, BLOCK, LANES):
        highest = maximum(load(scores + column), highest)
    if true_lanes(highest > previous):
        highest = broadcast(largest_lane(highest))
        shrink = exp2(previous - highest)
        store(softmax.highest + row * LANES, highest)
        store(softmax.totals + row * LANES, load(softmax.totals + row * LANES) * shrink)
        for column in range(0, softmax.padded, LANES):
            output = softmax.outputs + row * softmax.padded + column
            store(output, load(output) * shrink)


@inlined
def _strip(panels: Floats, depth: int) -> Strip:
    """Two contiguous panels of `depth` vectors."""
    size, unused_scales = vector_bytes(panels), cast(panels, "float16")
    return Strip(cast(panels, "uint8"), depth * size, PLANE_STEPS * size, ROUND * size, unused_scales)


@inlined
def _fetch(ahead: Chunks, chunk: int, rows: int, depth: int) -> Prefetch:
    """Spread the fetch of one chunk over one product."""
    stream_bytes = ahead.size // STREAMS
    step = ceil_divide(stream_bytes * ROUND, depth * ceil_divide(rows, TILE_ROWS))
    return Prefetch(ahead.starts[chunk], stream_bytes, step)
