"""Multiply activations by packed weights, and look up their rows."""

import math
from typing import NamedTuple

from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.elements import (
    is_quantized,
    load,
    load_first,
    skip,
    store,
    store_first,
    vector_bytes,
)
from radixserve.kernels.cpu.functions import ceil_divide, sigmoid
from radixserve.kernels.cpu.memory import Floats, Ints, Pointer, Stored, cast, on_stack
from radixserve.kernels.cpu.tiles import SCALE_BYTES, STRIP, TILE_ROWS, Product, multiply_strip, tile_height
from radixserve.kernels.cpu.vector import LANES, broadcast, lane, multiply_add
from radixserve.kernels.quantize import GROUP_SIZE

# What becomes of a product. The gated ones take each strip as a panel of gates and a panel of values.
ASSIGN, ADD, SILU_GATED, GELU_GATED = range(4)

_BLOCK_ROWS = 96  # this many rows of activations stay in the cache while the strips pass by
_TILE_FLOATS = TILE_ROWS * STRIP
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


class Weights(NamedTuple):
    panels: Stored
    panel_stride: int  # in vectors
    num_strips: int
    inputs: int
    outputs: int  # half of the columns, if gated
    bias: Floats
    kernel: int  # `multiply`, compiled for the element of the panels


class Rows(NamedTuple):
    """Activations, with `stride` floats from one row to the next."""

    data: Floats
    stride: int


class Multiplication(NamedTuple):
    x: Rows
    num_rows: int
    weights: Weights
    result: Rows
    finish: int


class Lookup(NamedTuple):
    token_ids: Ints
    weights: Weights
    result: Floats


@inlined
def count_tasks(job: Multiplication) -> int:
    return ceil_divide(job.num_rows, _BLOCK_ROWS) * job.weights.num_strips


@kernel(Multiplication)
def multiply(jobs: Pointer, task: int, _: int) -> None:
    """One block of rows times one strip."""
    job = jobs[0]
    weights = job.weights
    block, index = divmod(task, weights.num_strips)
    num_blocks = ceil_divide(job.num_rows, _BLOCK_ROWS)
    block_rows = ceil_divide(job.num_rows, num_blocks * TILE_ROWS) * TILE_ROWS
    row = block * block_rows
    stop = min(row + block_rows, job.num_rows)

    strip = skip(weights.panels, 2 * index * weights.panel_stride)
    # The tiles take turns to prefetch the next strip, which keeps memory busy all the while.
    ahead = cast(skip(strip, 2 * weights.panel_stride), "uint8")
    panel_bytes = weights.panel_stride * vector_bytes(strip)
    ahead_step = ceil_divide(panel_bytes, weights.inputs * ceil_divide(stop - row, TILE_ROWS))
    if stop - row <= TILE_ROWS:
        ahead_step = 0
    sums = on_stack(_TILE_FLOATS)
    while row < stop:
        height = tile_height(stop - row)
        for column in range(0, STRIP, LANES):
            bias = load(weights.bias + index * STRIP + column) if weights.bias else broadcast(0.0)
            for offset in range(0, _TILE_FLOATS, STRIP):
                store(sums + offset + column, bias)
        x = job.x.data + row * job.x.stride
        product = Product(x, job.x.stride, strip, weights.panel_stride, weights.inputs, sums, STRIP)
        multiply_strip(product, height, ahead, ahead_step)
        ahead += 2 * weights.inputs * ahead_step
        result = Rows(job.result.data + row * job.result.stride, job.result.stride)
        _finish(sums, height, result, index, weights.outputs, job.finish)
        row += height


@compiled
def _finish(sums: Floats, height: int, result: Rows, strip: int, outputs: int, finish: int) -> None:
    for row in range(height):
        source, target = sums + row * STRIP, result.data + row * result.stride
        if finish >= SILU_GATED:
            gate = steepened = load(source)
            if finish == GELU_GATED:
                steepened = gate * multiply_add(gate * gate, 0.044715 * _GELU_SLOPE, _GELU_SLOPE)
            column = strip * LANES
            store_first(target + column, outputs - column, gate * sigmoid(steepened) * load(source + LANES))
        else:
            for offset in range(0, STRIP, LANES):
                column = strip * STRIP + offset
                vector = load(source + offset)
                if finish == ADD:
                    vector += load_first(target + column, outputs - column, 0.0)
                store_first(target + column, outputs - column, vector)


@kernel(Lookup)
def look_up(jobs: Pointer, token: int, _: int) -> None:
    """One row of the matrix, which is one lane of a panel."""
    token_ids, weights, result = jobs[0]
    panel, column = divmod(token_ids[token], LANES)
    source = skip(weights.panels, panel * weights.panel_stride)
    scale = 1.0
    for step in range(weights.inputs):
        if is_quantized(source) and step % GROUP_SIZE == 0:
            scale = lane(load(cast(source, "float16")), column)
            source = skip(source, SCALE_BYTES // vector_bytes(source))
        result[token * weights.inputs + step] = lane(load(source), column) * scale
        source = skip(source, 1)
