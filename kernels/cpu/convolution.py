"""All of a recurrent mixer that its tokens can do side by side: the convolution, and preparing the scan."""

import math
from typing import NamedTuple

from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.elements import load_first, store_first
from radixserve.kernels.cpu.functions import sigmoid
from radixserve.kernels.cpu.memory import Floats, Pointer
from radixserve.kernels.cpu.plan import Sequences
from radixserve.kernels.cpu.states import Shape, States, ancestor, copy_floats, row_of, span_of, zero_floats
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.cpu.vector import LANES, broadcast, multiply_add, sum_lanes
from radixserve.kernels.interface import FIRST_DRAFT, STATE_PAGE
from radixserve.kernels.states import L2_NORM_EPS


class Filter(NamedTuple):
    """Of a `Recurrence`."""

    taps: Floats
    conv_bias: Floats
    decay_rate: Floats
    step_bias: Floats
    min_step: float
    max_step: float


class Convolution(NamedTuple):
    shape: Shape
    weights: Filter
    states: States
    sequences: Sequences
    inputs: Rows
    prepared: Rows


@kernel(Convolution)
def convolve(jobs: Pointer, token: int, _: int) -> None:
    shape, weights, states, sequences, inputs, prepared = jobs[0]
    span, channels = span_of(states, sequences, _sequence_of(sequences, token)), shape.channels
    history, row = row_of(states.pages, span.table[STATE_PAGE]) + states.history, row_of(prepared, token)
    if weights.conv_bias:
        copy_floats(weights.conv_bias, row, channels)
    else:
        zero_floats(row, channels)
    for tap in range(shape.conv_width):
        position = sequences.positions[token] + 1 + tap - shape.conv_width
        if position >= 0:
            index = ancestor(sequences, span, token, position)
            kept = history + (index + shape.conv_width - 1) * channels
            source = row_of(inputs, span.first + index) if index >= 0 else kept
            _add_products(source, weights.taps + tap * channels, row, channels)
    if shape.num_heads:
        _activate(shape, row)
        _rates(shape, weights, row_of(inputs, token) + channels, row + channels)
    node = token - span.first - span.num_text
    if node >= 0:
        draft = row_of(states.drafts, span.table[FIRST_DRAFT] + node)
        copy_floats(row, draft, states.prepared_width)
        copy_floats(row_of(inputs, token), draft + states.prepared_width, channels)


@inlined
def _sequence_of(sequences: Sequences, token: int) -> int:
    low, high = 0, sequences.num_sequences - 1
    while low < high:
        middle = (low + high) // 2
        if sequences.query_starts[middle + 1] > token:
            high = middle
        else:
            low = middle + 1
    return low


@compiled
def _add_products(x: Floats, taps: Floats, sums: Floats, count: int) -> None:
    for start in range(0, count, LANES):
        left = count - start
        factors = load_first(x + start, left, 0.0), load_first(taps + start, left, 0.0)
        store_first(
            sums + start, left, multiply_add(factors[0], factors[1], load_first(sums + start, left, 0.0))
        )


@compiled
def _activate(shape: Shape, row: Floats) -> None:
    for start in range(0, shape.channels, LANES):
        x = load_first(row + start, shape.channels - start, 0.0)
        store_first(row + start, shape.channels - start, x * sigmoid(x))
    for head in range(2 * shape.num_key_heads if shape.delta_rule else 0):
        length = 1 / math.sqrt(shape.key_dim) if head < shape.num_key_heads else 1.0
        _scale_to(length, row + head * shape.key_dim, shape.key_dim)


@inlined
def _scale_to(length: float, head: Floats, size: int) -> None:
    squares = broadcast(0.0)
    for start in range(0, size, LANES):
        x = load_first(head + start, size - start, 0.0)
        squares = multiply_add(x, x, squares)
    factor = length / math.sqrt(sum_lanes(squares) + L2_NORM_EPS)
    for start in range(0, size, LANES):
        store_first(head + start, size - start, load_first(head + start, size - start, 0.0) * factor)


@compiled
def _rates(shape: Shape, weights: Filter, inputs: Floats, rates: Floats) -> None:
    """Each head's decay, and then the strength with which each takes in the token."""
    for head in range(shape.num_heads):
        step = inputs[head] + weights.step_bias[head]
        step = max(step, 0.0) + math.log1p(math.exp(-abs(step)))
        step = min(max(step, weights.min_step), weights.max_step)
        rates[head] = math.exp(-step * weights.decay_rate[head])
        other = shape.num_heads + head
        rates[other] = 1 / (1 + math.exp(-inputs[other])) if shape.delta_rule else step
