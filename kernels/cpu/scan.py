"""Advance recurrent states token by token, with the same arithmetic for prompts, decoding and drafts."""

from typing import NamedTuple

from numba import int64

from radixserve.kernels.cpu.compiler import compiled, inlined, kernel
from radixserve.kernels.cpu.elements import load, load_first, store, store_first
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.memory import Floats, Pointer, prefetch
from radixserve.kernels.cpu.plan import Sequences
from radixserve.kernels.cpu.states import (
    BLOCK,
    Shape,
    Span,
    States,
    ancestor,
    checkpoint_columns,
    copy_floats,
    row_of,
    span_of,
    zero_floats,
)
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.cpu.vector import LANES, broadcast, multiply_add
from radixserve.kernels.interface import STATE_PAGE

_TOKENS_AHEAD = 2  # a head's inputs lie too far apart for the processor to fetch them by itself


class Scan(NamedTuple):
    shape: Shape
    states: States
    sequences: Sequences
    num_layers: int  # several only to replay drafts, whose rows hold every layer's inputs
    inputs: Rows  # of the convolution
    prepared: Rows
    skip: Floats
    result: Rows  # or none, in a replay
    scratch: Rows  # room for a block, for each thread


class _Block(NamedTuple):
    """Where some values of one head are, in the first token's rows."""

    query: Floats
    key: Floats
    value: Floats
    decay: Floats
    strength: Floats
    stride: int
    key_dim: int
    width: int
    skip: float
    result: Rows
    delta_rule: int


@inlined
def _count_parts(shape: Shape) -> int:
    """Each block of each head, and the convolution's inputs."""
    return shape.num_heads * ceil_divide(shape.value_dim, BLOCK) + 1


@inlined
def count_tasks(job: Scan) -> int:
    return job.num_layers * job.sequences.num_sequences * _count_parts(job.shape)


@kernel(Scan)
def scan(jobs: Pointer, task: int, worker: int) -> None:
    job, num_parts = jobs[0], _count_parts(jobs[0].shape)
    (layer, sequence), part = divmod(task // num_parts, job.sequences.num_sequences), task % num_parts
    span = span_of(job.states, job.sequences, sequence)
    if span.num_text <= 0:
        return
    size = job.shape.key_dim * BLOCK
    pages = Rows(
        job.states.pages.data + layer * job.states.layer_stride + part * size, job.states.pages.stride
    )
    if part == num_parts - 1:
        inputs = Rows(job.inputs.data + layer * job.states.draft_width, job.inputs.stride)
        for column in checkpoint_columns(job.states):
            if 0 < span.table[column] - span.start <= span.num_text:
                _keep_inputs(job.shape, span, inputs, span.table[column] - span.start, pages, column + 1)
        _keep_inputs(job.shape, span, inputs, span.num_text, pages, int64(STATE_PAGE))
        return

    block, state, done = _block(job, layer, part), row_of(pages, span.table[STATE_PAGE]), 0
    if not span.start:
        zero_floats(state, size)
    for column in checkpoint_columns(job.states):
        stop = span.table[column] - span.start
        if 0 < stop <= span.num_text:
            _advance(block, state, state, span.first + done, span.first + stop)
            copy_floats(state, row_of(pages, span.table[column + 1]), size)
            done = stop
    _advance(block, state, state, span.first + done, span.first + span.num_text)
    _try_drafts(job.sequences, span, block, state, row_of(job.scratch, worker))


@compiled
def _keep_inputs(shape: Shape, span: Span, inputs: Rows, count: int, pages: Rows, column: int) -> None:
    """Write the convolution's inputs after `count` tokens to the page in a column of the table."""
    source, target = row_of(pages, span.table[STATE_PAGE]), row_of(pages, span.table[column])
    channels = shape.channels
    for kept in range(shape.conv_width - 1):
        index = count + 1 + kept - shape.conv_width
        if index >= 0:
            copy_floats(row_of(inputs, span.first + index), target + kept * channels, channels)
        elif span.start:
            copy_floats(source + (count + kept) * channels, target + kept * channels, channels)
        else:
            zero_floats(target + kept * channels, channels)


@inlined
def _block(job: Scan, layer: int, part: int) -> _Block:
    shape, row = job.shape, job.prepared.data + layer * job.states.draft_width
    head, index = divmod(part, ceil_divide(shape.value_dim, BLOCK))
    query = row + head // (shape.num_heads // shape.num_key_heads) * shape.key_dim
    keys, column = shape.num_key_heads * shape.key_dim, head * shape.value_dim + index * BLOCK
    return _Block(
        query,
        query + keys,
        row + 2 * keys + column,
        row + shape.channels + head,
        row + shape.channels + shape.num_heads + head,
        job.prepared.stride,
        shape.key_dim,
        min(BLOCK, shape.value_dim - index * BLOCK),
        job.skip[head] if job.skip else 0.0,
        Rows(job.result.data + column, job.result.stride),
        shape.delta_rule,
    )


@inlined
def _try_drafts(sequences: Sequences, span: Span, block: _Block, root: Floats, state: Floats) -> None:
    """A node goes on from the one before it, if that is its parent. Otherwise its path is run again."""
    first_node = span.first + span.num_text
    for token in range(first_node, first_node + span.num_drafts):
        last = int64(sequences.positions[token])
        follows = span.first + ancestor(sequences, span, token, last - 1) == token - 1
        for position in range(last if follows else span.start + span.num_text, last + 1):
            row = span.first + ancestor(sequences, span, token, position)
            _advance(block, root if position == span.start + span.num_text else state, state, row, row + 1)


@compiled
def _advance(block: _Block, source: Floats, target: Floats, first: int, stop: int) -> None:
    """Each rule gets a loop of its own."""
    if block.delta_rule:
        _take_in(block, source, target, first, stop, True)
    else:
        _take_in(block, source, target, first, stop, False)


@inlined
def _take_in(block: _Block, source: Floats, target: Floats, first: int, stop: int, delta_rule: bool) -> None:
    """One pass over the state for each token, which also finds what the next token's key recalls."""
    recalled_low = recalled_high = broadcast(0.0)
    if delta_rule and first < stop:
        key = block.key + first * block.stride
        for index in range(block.key_dim):
            recalled_low = multiply_add(key[index], load(source + index * BLOCK), recalled_low)
            recalled_high = multiply_add(key[index], load(source + index * BLOCK + LANES), recalled_high)
    for token in range(first, stop):
        row, ahead = token * block.stride, (token + _TOKENS_AHEAD) * block.stride
        for offset in range(ahead, ahead + block.key_dim, LANES):
            prefetch(block.query + offset)
            prefetch(block.key + offset)
        for each in (block.value, block.value + LANES, block.decay, block.strength):
            prefetch(each + ahead)
        decay, strength = broadcast(block.decay[row]), broadcast(block.strength[row])
        value_low = load_first(block.value + row, block.width, 0.0)
        value_high = load_first(block.value + row + LANES, block.width - LANES, 0.0)
        change_low = (value_low - recalled_low * decay) * strength
        change_high = (value_high - recalled_high * decay) * strength
        query, key = block.query + row, block.key + row
        next_key = key + block.stride if token + 1 < stop else key
        result_low, result_high = value_low * block.skip, value_high * block.skip
        recalled_low = recalled_high = broadcast(0.0)
        for index in range(block.key_dim):
            low = multiply_add(key[index], change_low, load(source + index * BLOCK) * decay)
            high = multiply_add(key[index], change_high, load(source + index * BLOCK + LANES) * decay)
            store(target + index * BLOCK, low)
            store(target + index * BLOCK + LANES, high)
            result_low = multiply_add(query[index], low, result_low)
            result_high = multiply_add(query[index], high, result_high)
            if delta_rule:
                recalled_low = multiply_add(next_key[index], low, recalled_low)
                recalled_high = multiply_add(next_key[index], high, recalled_high)
        if block.result.stride:
            store_first(row_of(block.result, token), block.width, result_low)
            store_first(row_of(block.result, token) + LANES, block.width - LANES, result_high)
        source = target
