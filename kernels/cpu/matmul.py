"""Multiply activations by packed weights, and look up their rows."""

import math
from typing import NamedTuple

from radixserve.kernels.cpu.atomics import call_kernel
from radixserve.kernels.cpu.compiler import HAS_AVX512, READS_ONE_STREAM, compiled, inlined, kernel
from radixserve.kernels.cpu.elements import load, load_first, store, store_first
from radixserve.kernels.cpu.functions import ceil_divide, gelu, sigmoid, tanh
from radixserve.kernels.cpu.integers import GROUP_STEPS, load_member
from radixserve.kernels.cpu.low_rank import expand
from radixserve.kernels.cpu.memory import (
    Floats,
    Halves,
    Ints,
    Pointer,
    Stored,
    add_bytes,
    address_of,
    on_stack,
)
from radixserve.kernels.cpu.tiles import (
    ONE_STREAM_AHEAD,
    ROUND,
    STRIP,
    TILE_ROWS,
    Product,
    Rows,
    Strip,
    plane_strides,
    prefetch_from,
    rows_from,
    step_offset,
)
from radixserve.kernels.cpu.vector import LANES, Vector, broadcast, lane, maximum, minimum, multiply_add
from radixserve.kernels.formats.quantize import GROUP_SIZE
from radixserve.kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT

# What becomes of a product. The gated ones take each strip as a panel of gates and a panel of values.
ASSIGN, ADD, RELU2, RELU, GELU, TANH, SILU_GATED, GELU_GATED, GEGLU, CLAMPED_GATED = range(10)

BLOCK_ROWS = 96  # this many rows of activations stay in the cache while the strips pass by
_BLOCK_FLOATS = BLOCK_ROWS * STRIP
_NEAR_BYTES = ONE_STREAM_AHEAD if READS_ONE_STREAM else 512 if HAS_AVX512 else 256
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


class Weights(NamedTuple):
    """A matrix as [panel of a strip, plane, strip, round, step, lane], or as `code_tiles` has it.

    With `READS_ONE_STREAM`, it is [strip, round, plane, panel, step, lane].
    """

    data: Stored
    plane_bytes: int
    round_bytes: int  # in a plane, or for codes those of a piece's factors
    scales: Halves  # [strips, groups, STRIP], if quantized, or the factors of codes
    column_scales: Floats  # for products in 16 bits
    num_strips: int
    inputs: int
    depth: int  # steps: one for each input, or if they are rounded for each two or four, in whole groups
    outputs: int  # half of the columns, if gated
    bias: Floats
    block_rows: int  # at most, in a task
    task_kernel: int  # runs a task of a `Multiplication`
    strip_kernel: int  # for `multiply`: `multiply_strip`, compiled for the element of the data
    round_kernel: int  # or 0, if it takes float32
    rounded_stride: int
    order: Ints = 0  # the input that each step's codes are for, if they are out of order
    input_scales: Floats = 0  # of the activations, if it is equalized. Only then has it Winograd's headroom


class Multiplication(NamedTuple):
    x: Rows  # already rounded, if the weights take them so
    num_rows: int
    weights: Weights
    result: Rows
    finish: int
    scale: float = 1.0  # of what ADD adds
    reduced: Rows = Rows(0, 0)  # what `low_rank.reduce` made of each row of x, if any has an adapter


class Lookup(NamedTuple):
    token_ids: Ints
    weights: Weights
    result: Floats


@inlined
def count_tasks(job: Multiplication) -> int:
    return ceil_divide(job.num_rows, job.weights.block_rows) * job.weights.num_strips


@inlined
def block_of(job: Multiplication, task: int, multiple: int) -> tuple[int, int, int]:
    """A task's strip, its first row and its number of rows. Blocks are about equal."""
    block, index = divmod(task, job.weights.num_strips)
    num_blocks = ceil_divide(job.num_rows, job.weights.block_rows)
    block_rows = ceil_divide(job.num_rows, num_blocks * multiple) * multiple
    first = block * block_rows
    return index, first, min(block_rows, job.num_rows - first)


@inlined
def strip_of(weights: Weights, index: int) -> Strip:
    panel_stride, plane_stride, round_stride = plane_strides(weights.plane_bytes, weights.round_bytes)
    data = add_bytes(weights.data, index * ceil_divide(weights.depth, ROUND) * round_stride)
    scales = weights.scales + index * (weights.depth // GROUP_STEPS) * STRIP
    return Strip(data, panel_stride, plane_stride, round_stride, scales)


@kernel(Multiplication)
def multiply(jobs: Pointer, task: int, worker: int) -> None:
    """One block of rows times one strip."""
    job, weights = jobs[0], jobs[0].weights
    index, first, height = block_of(job, task, TILE_ROWS)
    x, result, sums = rows_from(job.x, first), rows_from(job.result, first), on_stack(_BLOCK_FLOATS)
    start_sums(job, sums, first, height, index)
    # A lone tile fetches just ahead of itself. Several take turns to fetch the next strip.
    strip, num_tiles = strip_of(weights, index), ceil_divide(height, TILE_ROWS)
    start = strip.data + _NEAR_BYTES if num_tiles == 1 else strip_of(weights, index + 1).data
    ahead = prefetch_from(start, strip, ceil_divide(strip.round_stride, num_tiles))
    destination = destination_of(result, index, job.finish)
    product = Product(x, strip, weights.depth, Rows(sums, STRIP), ahead, destination)
    call_kernel(weights.strip_kernel, address_of(product), height, worker)
    finish_sums(job, sums, first, height, index)


@inlined
def destination_of(result: Rows, strip: int, finish: int) -> Rows:
    return Rows(result.data + strip * (LANES if finish >= SILU_GATED else STRIP), result.stride)


@inlined
def _column_units(weights: Weights, strip: int) -> tuple[Vector, Vector]:
    """What each panel's sums count in. These are powers of two, so scaling by them is exact."""
    if not weights.column_scales:
        return broadcast(1.0), broadcast(1.0)
    return load(weights.column_scales + strip * STRIP), load(weights.column_scales + strip * STRIP + LANES)


@inlined
def start_sums(job: Multiplication, sums: Floats, first_row: int, height: int, strip: int) -> None:
    """With the bias, and the update of each row's adapter, in the columns' units."""
    low = high = broadcast(0.0)
    if job.weights.bias:
        low, high = load(job.weights.bias + strip * STRIP), load(job.weights.bias + strip * STRIP + LANES)
    for row in range(height):
        store(sums + row * STRIP, low)
        store(sums + row * STRIP + LANES, high)
    if job.reduced.data:
        expand(rows_from(job.reduced, first_row), height, strip, sums)
    if job.weights.column_scales and (job.weights.bias or job.reduced.data):
        low, high = _column_units(job.weights, strip)
        for start in range(0, height * STRIP, STRIP):
            store(sums + start, load(sums + start) * (1.0 / low))
            store(sums + start + LANES, load(sums + start + LANES) * (1.0 / high))


@inlined
def finish_sums(job: Multiplication, sums: Floats, first_row: int, height: int, strip: int) -> None:
    """Write them to the result."""
    units, result = _column_units(job.weights, strip), rows_from(job.result, first_row)
    _finish_rows(sums, height, units, result, strip, job.weights.outputs, job.finish, job.scale)


@compiled
def _finish_rows(
    sums: Floats,
    height: int,
    units: tuple[Vector, Vector],
    result: Rows,
    strip: int,
    outputs: int,
    finish: int,
    scale: float,
) -> None:
    for row in range(height):
        source, target = sums + row * STRIP, result.data + row * result.stride
        panels = load(source) * units[0], load(source + LANES) * units[1]
        if finish >= SILU_GATED:
            gate, up = panels
            steepened = gate
            if finish == GELU_GATED:
                steepened = gate * multiply_add(gate * gate, 0.044715 * GELU_SLOPE, GELU_SLOPE)
            elif finish == CLAMPED_GATED:
                gate, up = (
                    minimum(SWIGLU_LIMIT, gate),
                    maximum(-SWIGLU_LIMIT, minimum(SWIGLU_LIMIT, up)) + 1.0,
                )
                steepened = gate * SWIGLU_ALPHA
            column, gate = strip * LANES, gelu(gate) if finish == GEGLU else gate * sigmoid(steepened)
            store_first(target + column, outputs - column, gate * up)
        else:
            for panel in range(2):
                column, vector = strip * STRIP + panel * LANES, panels[panel]
                if finish == ADD:
                    vector = vector * scale + load_first(target + column, outputs - column, 0.0)
                elif finish == RELU2:
                    vector = vector * maximum(0.0, vector)
                elif finish == RELU:
                    vector = maximum(0.0, vector)
                elif finish == GELU:
                    vector = gelu(vector)
                elif finish == TANH:
                    vector = tanh(vector)
                store_first(target + column, outputs - column, vector)


@inlined
def find_vector(strip: Strip, column: int, step: int) -> Pointer:
    """The one that holds a column's weights for a step."""
    start = column // LANES * strip.panel_stride + step // ROUND * strip.round_stride
    return add_bytes(strip.data, start + step_offset(strip, step % ROUND))


@kernel(Lookup)
def look_up(jobs: Pointer, token: int, _: int) -> None:
    """One row of the matrix, which is one lane of a panel."""
    token_ids, weights, result = jobs[0]
    strip, column = strip_of(weights, token_ids[token] // STRIP), token_ids[token] % STRIP
    for index in range(weights.inputs):
        step = index // 2 if weights.round_kernel else index
        values = load_member(find_vector(strip, column, step), index % 2 == 1)
        if weights.scales:
            values *= load(strip.scales + index // GROUP_SIZE * STRIP + column // LANES * LANES)
        elif weights.column_scales:
            values *= weights.column_scales[token_ids[token]]
        if weights.input_scales:
            values *= weights.input_scales[index]
        result[token * weights.inputs + index] = lane(values, column % LANES)
