"""Round activations to 16 bits. How a row is rounded never depends on the other rows.

For products in float32 with quantized weights, each group of a row is int16 with a scale of its own.

For products in 16 bits, rows are cut into pieces, and laid out as [piece, row]. A piece holds its pairs,
the distance to the row's next piece, and a scale for each span of 64 inputs. In int16, that keeps a span's
Euclidean norm under 2 ** 16, as the weights' is under 2 ** 15, so their dot product can't overflow an int32.

For a checkpoint's own codes, rows are cut into pieces too, but each group has a scale. A piece also holds the
sums of its groups and of their halves, which the weights' offsets multiply.
"""

from typing import NamedTuple

from radixserve.kernels.cpu.compiler import inlined, kernel
from radixserve.kernels.cpu.elements import is_quantized, load, load_first, store, store_first
from radixserve.kernels.cpu.functions import ceil_divide, round_up
from radixserve.kernels.cpu.integers import GROUP_STEPS
from radixserve.kernels.cpu.memory import (
    Floats,
    Ints,
    Pointer,
    Stored,
    cast,
    on_stack,
    prefetch,
    prefetch_to_write,
)
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.cpu.vector import (
    LANES,
    Vector,
    broadcast,
    lane,
    lanes_between,
    largest_lane,
    maximum,
    multiply_add,
    square_root,
    sum_lanes,
    where,
)
from radixserve.kernels.formats.quantize import GROUP_SIZE

PIECE_SIZE = 256
PIECE_STEPS = PIECE_SIZE // 2
PIECE_FLOATS = PIECE_STEPS + LANES  # an odd number of cache lines
PIECE_GROUPS = PIECE_SIZE // GROUP_SIZE
SPAN_SIZE = 64  # a longer span leaves its numbers fewer bits, and a shorter one is slower
SPAN_STEPS = SPAN_SIZE // 2
SPAN_SCALES = PIECE_STEPS + 4  # where a piece has them
# Where a piece of groups has what, after its pairs and the distance.
GROUP_SCALES, GROUP_SUMS, HALF_SUMS = range(PIECE_FLOATS, PIECE_FLOATS + 3 * PIECE_GROUPS, PIECE_GROUPS)
GROUPED_PIECE_FLOATS = HALF_SUMS + 2 * PIECE_GROUPS
# Rounding each number of a span adds at most 4 to its norm.
LARGEST_WEIGHT_NORM = 2**15 - 32
_LARGEST_NORM = 2**16 - 32
_LARGEST_CODE = 32767
_SMALLEST_SCALE = 1e-18  # the square of a smaller one could vanish
_TASK_ROWS = 8


class Rounding(NamedTuple):
    x: Rows
    num_rows: int
    size: int
    result: Stored  # with room for `rounded_floats` a row
    order: Ints  # as in `Weights`


def rounded_floats(size: int) -> int:
    """The room that a rounded row takes, in any form."""
    return ceil_divide(size, PIECE_SIZE) * GROUPED_PIECE_FLOATS


def grouped_floats(size: int) -> int:
    return ceil_divide(size, GROUP_SIZE) * (GROUP_STEPS + 1)


@inlined
def count_tasks(job: Rounding) -> int:
    return ceil_divide(job.num_rows, _TASK_ROWS)


@inlined
def rows_of_task(num_rows: int, task: int) -> range:
    return range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, num_rows))


@kernel(Rounding)
def round_groups(jobs: Pointer, task: int, _: int) -> None:
    x, num_rows, size, result, _ = jobs[0]
    num_groups = ceil_divide(size, GROUP_SIZE)
    for row in rows_of_task(num_rows, task):
        source, target = (
            x.data + row * x.stride,
            cast(result, "float32") + row * num_groups * (GROUP_STEPS + 1),
        )
        for group in range(num_groups):
            start = group * GROUP_SIZE
            low = load_first(source + start, size - start, 0.0)
            high = load_first(source + start + LANES, size - start - LANES, 0.0)
            target[num_groups * GROUP_STEPS + group] = _round_group(low, high, cast(target, "int16") + start)


@inlined
def _round_group(low: Vector, high: Vector, codes: Pointer) -> float:
    """Gives the scale."""
    extremes = maximum(maximum(high, 0.0 - high), maximum(low, 0.0 - low))
    extreme = maximum(1e-30, largest_lane(extremes))
    inverse = _LARGEST_CODE / extreme
    store(codes, low * inverse)
    store(codes + LANES, high * inverse)
    return float(lane(extreme * (1 / _LARGEST_CODE), 0))


@kernel(Rounding)
def round_grouped_pieces(jobs: Pointer, task: int, _: int) -> None:
    """The size is a whole number of groups."""
    x, num_rows, size, result, order = jobs[0]
    gathered = on_stack(GROUP_SIZE)
    for row in rows_of_task(num_rows, task):
        for start in range(0, size, GROUP_SIZE):
            index, group = divmod(start // GROUP_SIZE, PIECE_GROUPS)
            piece = cast(result, "float32") + (index * num_rows + row) * GROUPED_PIECE_FLOATS
            source = x.data + row * x.stride + start
            if order:
                for offset in range(GROUP_SIZE):
                    gathered[offset] = x.data[row * x.stride + order[start + offset]]
                source = gathered
            low, high, codes = load(source), load(source + LANES), cast(piece, "int16") + group * GROUP_SIZE
            piece[GROUP_SCALES + group] = _round_group(low, high, codes)
            # Of the rounded numbers, or a large offset wouldn't cancel its codes' share of the error.
            first, second = sum_lanes(load(codes)), sum_lanes(load(codes + LANES))
            piece[GROUP_SUMS + group] = (first + second) * piece[GROUP_SCALES + group]
            piece[HALF_SUMS + 2 * group] = first * piece[GROUP_SCALES + group]
            piece[HALF_SUMS + 2 * group + 1] = second * piece[GROUP_SCALES + group]
            cast(piece + PIECE_STEPS, "int64")[1] = num_rows * GROUPED_PIECE_FLOATS


@kernel(Rounding)
def round_pieces(jobs: Pointer, task: int, _: int) -> None:
    """To the element that it was compiled for: int16 or bfloat16."""
    (x, num_rows, size, result, _), inverses = jobs[0], on_stack(LANES)
    for row in rows_of_task(num_rows, task):
        piece = cast(result, "float32") + row * PIECE_FLOATS
        for start in range(0, size, PIECE_SIZE):
            source, count = x.data + row * x.stride + start, min(PIECE_SIZE, size - start)
            scales = _span_scales(source, count) if is_quantized(result) else broadcast(1.0)
            store(inverses, 1.0 / scales)
            for offset in range(0, round_up(count, SPAN_SIZE), LANES):
                prefetch(source + x.stride + offset)  # the next row, which another thread may have written
                prefetch_to_write(cast(piece + PIECE_FLOATS, result) + offset)
                vector = load_first(source + offset, count - offset, 0.0)
                store(cast(piece, result) + offset, vector * inverses[offset // SPAN_SIZE])
            store_first(piece + SPAN_SCALES, PIECE_SIZE // SPAN_SIZE, scales)
            cast(piece + PIECE_STEPS, "int64")[1] = num_rows * PIECE_FLOATS
            piece += num_rows * PIECE_FLOATS


@inlined
def _span_scales(source: Floats, count: int) -> Vector:
    """In the first lanes. A span's is NaN if any of its numbers is."""
    squared_scales = broadcast(0.0)
    for span in range(ceil_divide(count, SPAN_SIZE)):
        squares = largest = broadcast(0.0)
        for offset in range(span * SPAN_SIZE, (span + 1) * SPAN_SIZE, LANES):
            vector = load_first(source + offset, count - offset, 0.0)
            squares, largest = multiply_add(vector, vector, squares), maximum(vector * vector, largest)
        own = maximum(largest_lane(largest) * _LARGEST_CODE**-2.0, sum_lanes(squares) * _LARGEST_NORM**-2.0)
        squared_scales = where(lanes_between(span, span + 1), own, squared_scales)
    return maximum(_SMALLEST_SCALE, square_root(squared_scales))


@inlined
def next_piece(rows: Rows) -> Rows:
    return Rows(rows.data + cast(rows.data + PIECE_STEPS, "int64")[1], rows.stride)
