"""Round to int8 after a Hadamard rotation, which spreads an outlier over its span of 64 inputs.

Weights and activations are rotated alike, so their products are unchanged. The matrix is the third Kronecker
power of ones(4, 4) - 2 * eye(4). It is its own inverse but for a factor of 64, and unlike Sylvester's it
makes no outlier of a span's mean.

Rounded activations lie as grouped pieces do in `rounding`, with a span in the room of a group. Weights are
held unsigned, and `GROUP_SUMS` has the int32 that takes their offset out of a span's sums.
"""

from typing import Any, NamedTuple

import torch
from numba import int32
from torch import Tensor

from radixserve.kernels.cpu.compiler import inlined, kernel
from radixserve.kernels.cpu.elements import load, load_first, store, store_first
from radixserve.kernels.cpu.functions import ROUNDER
from radixserve.kernels.cpu.instructions import instruction
from radixserve.kernels.cpu.integers import GROUP_STEPS
from radixserve.kernels.cpu.matmul import Lookup, find_vector, strip_of
from radixserve.kernels.cpu.memory import (
    Floats,
    Pointer,
    cast,
    on_stack,
    prefetch,
    prefetch_to_write,
    to_bytes,
)
from radixserve.kernels.cpu.rounding import (
    GROUP_SCALES,
    GROUP_SUMS,
    GROUPED_PIECE_FLOATS,
    PIECE_GROUPS,
    PIECE_STEPS,
    SPAN_SIZE,
    Rounding,
    rows_of_task,
)
from radixserve.kernels.cpu.tiles import STRIP
from radixserve.kernels.cpu.vector import (
    FLOATS,
    LANES,
    Vector,
    broadcast,
    lane,
    largest_lane,
    maximum,
    multiply_add,
    shuffle,
    sum_lanes,
)

WEIGHT_OFFSET = 128
_LARGEST_CODE = 127

Span = tuple[Vector, Vector, Vector, Vector]


def _sums_of_four(stride: int) -> Any:
    """An instruction that gives each lane the sum of its four, which lie `stride` apart."""

    def emit(builder: Any, vector: Any) -> Any:
        for bit in (stride, 2 * stride):
            partners = shuffle(builder, vector, vector, (index ^ bit for index in range(LANES)))
            vector = builder.fadd(vector, partners)
        return vector

    return instruction(FLOATS, FLOATS)(emit)


_near_sums, _far_sums = _sums_of_four(1), _sums_of_four(4)


@inlined
def _rotate_lanes(vector: Vector) -> Vector:
    vector = multiply_add(vector, -2.0, _near_sums(vector))
    return multiply_add(vector, -2.0, _far_sums(vector))


@inlined
def _load_rotated(source: Floats, count: int) -> Span:
    """With zeros in place of the numbers from `count` on."""
    a, b = load_first(source, count, 0.0), load_first(source + LANES, count - LANES, 0.0)
    c = load_first(source + 2 * LANES, count - 2 * LANES, 0.0)
    d = load_first(source + 3 * LANES, count - 3 * LANES, 0.0)
    total = (a + b) + (c + d)
    return (
        _rotate_lanes(multiply_add(a, -2.0, total)),
        _rotate_lanes(multiply_add(b, -2.0, total)),
        _rotate_lanes(multiply_add(c, -2.0, total)),
        _rotate_lanes(multiply_add(d, -2.0, total)),
    )


@kernel(Rounding)
def round_rotated(jobs: Pointer, task: int, _: int) -> None:
    x, num_rows, size, result, _, _ = jobs[0]
    for row in rows_of_task(num_rows, task):
        for start in range(0, size, SPAN_SIZE):
            index, group = divmod(start // SPAN_SIZE, PIECE_GROUPS)
            piece = cast(result, "float32") + (index * num_rows + row) * GROUPED_PIECE_FLOATS
            source, codes = x.data + row * x.stride + start, piece + group * GROUP_STEPS
            for offset in range(0, SPAN_SIZE, LANES):
                prefetch(source + x.stride + offset)  # the next row, which another thread may have written
            prefetch_to_write(codes + GROUPED_PIECE_FLOATS)
            scale, total = _round_span(_load_rotated(source, size - start), cast(codes, result))
            piece[GROUP_SCALES + group] = scale
            cast(piece, "int32")[GROUP_SUMS + group] = int32(total) * -WEIGHT_OFFSET
            cast(piece + PIECE_STEPS, "int64")[1] = num_rows * GROUPED_PIECE_FLOATS


@inlined
def _round_span(span: Span, codes: Pointer) -> tuple[float, float]:
    """Gives the scale, which is NaN if any number is, and the sum of the codes."""
    extremes = total = broadcast(0.0)
    for index in range(len(span)):
        extremes = maximum(extremes, maximum(span[index], 0.0 - span[index]))
    extreme = maximum(1e-30, largest_lane(extremes))
    inverse = _LARGEST_CODE / extreme
    for index in range(len(span)):
        rounded = multiply_add(span[index], inverse, ROUNDER) - ROUNDER
        store(codes + index * LANES, rounded)
        total += rounded
    return lane(extreme * (1 / _LARGEST_CODE / SPAN_SIZE), 0), sum_lanes(total)


@inlined
def round_and_restore(source: Floats, size: int, target: Floats) -> None:
    """What a row of whole spans stands for once it is rounded."""
    for start in range(0, size, SPAN_SIZE):
        scale, _ = _round_span(_load_rotated(source + start, SPAN_SIZE), target + start)
        span = _load_rotated(target + start, SPAN_SIZE)
        for index in range(len(span)):
            store(target + start + index * LANES, span[index] * scale)


class Rotation(NamedTuple):
    data: Floats


@kernel(Rotation)
def _rotate_spans(jobs: Pointer, size: int, _: int) -> None:
    for start in range(0, size, SPAN_SIZE):
        span = _load_rotated(jobs[0].data + start, SPAN_SIZE)
        for index in range(len(span)):
            store(jobs[0].data + start + index * LANES, span[index])


def rotated(rows: Tensor) -> Tensor:
    """Rows of whole spans, in float32. Several threads may call it at once."""
    result = rows.new_empty(rows.shape, dtype=torch.float32).copy_(rows)
    _rotate_spans.for_python()(to_bytes(Rotation(result.data_ptr())), result.numel(), 0)
    return result


@kernel(Lookup)
def look_up_rotated(jobs: Pointer, token: int, _: int) -> None:
    """One row of the matrix, rotated back."""
    token_ids, weights, result = jobs[0]
    strip, column = strip_of(weights, token_ids[token] // STRIP), token_ids[token] % STRIP
    codes = on_stack(SPAN_SIZE)
    for start in range(0, weights.inputs, SPAN_SIZE):
        for index in range(SPAN_SIZE):
            step, member = divmod(start + index, 4)
            vector = find_vector(strip, column, step)
            codes[index] = int32(vector[column % LANES * 4 + member]) - WEIGHT_OFFSET
        scales = load(strip.scales + start // SPAN_SIZE * STRIP + column // LANES * LANES)
        span, scale = _load_rotated(codes, SPAN_SIZE), lane(scales * (1 / SPAN_SIZE), column % LANES)
        for index in range(len(span)):
            first = start + index * LANES
            store_first(result + token * weights.inputs + first, weights.inputs - first, span[index] * scale)
