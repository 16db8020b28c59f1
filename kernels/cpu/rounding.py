"""Round activations to 16 bits. How a row is rounded never depends on the other rows.

For products in float32 with quantized weights, each group of a row is int16 with a scale of its own.

For products in 16 bits, rows are cut into pieces, and laid out as [piece, row]. A piece holds its pairs,
the distance to the row's next piece, and a scale for each span of 64 inputs. In int16, that keeps a span's
Euclidean norm under 2 ** 16, as the weights' is under 2 ** 15, so their dot product can't overflow an int32.
For an equalized matrix, rows take its input scales, and get the headroom and terms that `winograd` needs.

For a checkpoint's own codes, rows are cut into pieces too, but each group has a scale. A piece also holds the
sums of its groups and of their halves, which the weights' offsets multiply.
"""

from typing import NamedTuple

from radixserve.kernels.cpu import winograd
from radixserve.kernels.cpu.compiler import inlined, kernel
from radixserve.kernels.cpu.elements import is_quantized, load, load_first, store
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.integers import GROUP_STEPS
from radixserve.kernels.cpu.lanes import SQUARE, row_maxima, row_sums, row_word_sums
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
from radixserve.kernels.cpu.tiles import Rows, rows_from
from radixserve.kernels.cpu.vector import (
    LANES,
    Vector,
    broadcast,
    lane,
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
PIECE_SPANS = PIECE_SIZE // SPAN_SIZE
SPAN_SCALES = PIECE_STEPS + 4  # where a piece has them
ROW_TERMS = SPAN_SCALES + PIECE_SPANS  # negated, for Winograd's inner product
# Where a piece of groups has what, after its pairs and the distance.
GROUP_SCALES, GROUP_SUMS, HALF_SUMS = range(PIECE_FLOATS, PIECE_FLOATS + 3 * PIECE_GROUPS, PIECE_GROUPS)
GROUPED_PIECE_FLOATS = HALF_SUMS + 2 * PIECE_GROUPS
# Rounding each number of a span adds at most 4 to its norm.
LARGEST_WEIGHT_NORM = 2**15 - 32
_LARGEST_NORM = 2**16 - 32
_LARGEST_CODE = 32767
_SMALLEST_SCALE = 1e-18  # the square of a smaller one could vanish
_TASK_ROWS = 8
_BATCH_SIZE = LANES * SPAN_SIZE
_SQUARES_FLOATS = 3 * SQUARE  # for sums of squares, largest squares and row terms


class Rounding(NamedTuple):
    x: Rows
    num_rows: int
    size: int
    result: Stored  # with room for `rounded_floats` a row
    order: Ints  # as in `Weights`
    input_scales: Floats


class _Spans(NamedTuple):
    """Up to 16 of one row."""

    num_spans: int
    numbers: Floats
    pieces: Rows  # that they go to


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
    x, num_rows, size, result, _, _ = jobs[0]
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
    x, num_rows, size, result, order, _ = jobs[0]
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
    """To the element that it was compiled for: int16 or bfloat16. Takes 16 spans at a time, a lane each."""
    job, numbers, squares = jobs[0], on_stack(_BATCH_SIZE), on_stack(_SQUARES_FLOATS)
    for offset in range(0, _SQUARES_FLOATS, LANES):
        store(squares + offset, 0.0)
    for row in rows_of_task(job.num_rows, task):
        for start in range(0, job.size, _BATCH_SIZE):
            piece = cast(job.result, "float32") + (start // PIECE_SIZE * job.num_rows + row) * PIECE_FLOATS
            count = min(LANES, ceil_divide(job.size - start, SPAN_SIZE))
            spans = _Spans(count, numbers, Rows(piece, job.num_rows * PIECE_FLOATS))
            _read_spans(job, spans, job.x.data + row * job.x.stride, start, squares)
            _write_spans(job, spans, _span_scales(squares) if is_quantized(job.result) else broadcast(1.0))
            if winograd.applies(job.input_scales, job.num_rows):
                _write_row_terms(spans, squares + 2 * SQUARE)


@inlined
def _read_spans(job: Rounding, spans: _Spans, row: Floats, first: int, squares: Floats) -> None:
    """Also keep each one's sum of squares, and its largest square over that of its limit, by lanes."""
    headroom = where(winograd.added_lanes(), winograd.HEADROOM if job.input_scales else 0, 0.0)
    inverse_squares = 1.0 / ((_LARGEST_CODE - headroom) * (_LARGEST_CODE - headroom))
    for span in range(spans.num_spans):
        total = largest = broadcast(0.0)
        for offset in range(0, SPAN_SIZE, LANES):
            start = first + span * SPAN_SIZE + offset
            prefetch(row + job.x.stride + start)  # the next row, which another thread may have written
            vector = load_first(row + start, job.size - start, 0.0)
            if job.input_scales:
                vector *= load(job.input_scales + start)
            store(spans.numbers + span * SPAN_SIZE + offset, vector)
            total, largest = multiply_add(vector, vector, total), maximum(vector * vector, largest)
        store(squares + span * LANES, total)
        store(squares + SQUARE + span * LANES, largest * inverse_squares)


@inlined
def _span_scales(squares: Floats) -> Vector:
    """A span's is NaN if any of its numbers is."""
    squared_scales = maximum(row_maxima(squares + SQUARE), row_sums(squares) * _LARGEST_NORM**-2.0)
    return maximum(_SMALLEST_SCALE, square_root(squared_scales))


@inlined
def _place_of(spans: _Spans, span: int) -> tuple[Floats, int]:
    """Its piece, and which of that piece's spans it is."""
    return rows_from(spans.pieces, span // PIECE_SPANS).data, span % PIECE_SPANS


@inlined
def _write_spans(job: Rounding, spans: _Spans, vector_of_scales: Vector) -> None:
    scales, inverses = on_stack(LANES), on_stack(LANES)
    store(scales, vector_of_scales)
    store(inverses, 1.0 / vector_of_scales)
    for span in range(spans.num_spans):
        piece, within = _place_of(spans, span)
        codes, inverse = piece + within * SPAN_STEPS, inverses[span]
        for offset in range(0, SPAN_STEPS, LANES):
            prefetch_to_write(codes + PIECE_FLOATS + offset)
        for offset in range(0, SPAN_SIZE, LANES):
            store(cast(codes, job.result) + offset, load(spans.numbers + span * SPAN_SIZE + offset) * inverse)
        piece[SPAN_SCALES + within] = scales[span]
        cast(piece + PIECE_STEPS, "int64")[1] = spans.pieces.stride


@inlined
def _write_row_terms(spans: _Spans, square: Floats) -> None:
    terms = on_stack(LANES)
    for span in range(spans.num_spans):
        piece, within = _place_of(spans, span)
        store(square + span * LANES, winograd.row_products(piece + within * SPAN_STEPS))
    store(terms, row_word_sums(square))
    for span in range(spans.num_spans):
        piece, within = _place_of(spans, span)
        cast(piece, "int32")[ROW_TERMS + within] = -cast(terms, "int32")[span]


@inlined
def next_piece(rows: Rows) -> Rows:
    return Rows(rows.data + cast(rows.data + PIECE_STEPS, "int64")[1], rows.stride)
