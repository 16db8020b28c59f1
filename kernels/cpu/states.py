"""The layout of a state page, and a sequence's part in a step.

For each layer a page holds the heads' states as [head, block of values, key, value of the block], and then
the convolution's latest inputs, oldest first. A block is small enough to stay in the nearest cache.
"""

from typing import NamedTuple

import torch
from numba import int64

from radixserve.kernels.cpu.compiler import compiled, inlined
from radixserve.kernels.cpu.elements import load_first, store_first
from radixserve.kernels.cpu.functions import ceil_divide
from radixserve.kernels.cpu.memory import Floats, Ints
from radixserve.kernels.cpu.plan import Sequences
from radixserve.kernels.cpu.tensors import address
from radixserve.kernels.cpu.tiles import Rows
from radixserve.kernels.cpu.vector import LANES
from radixserve.kernels.interface import CHECKPOINTS, NUM_DRAFTS, LayerCache, RecurrentSpec, StatePoolSpec
from radixserve.kernels.states import aligned, draft_width, prepared_width

BLOCK = 2 * LANES


class Shape(NamedTuple):
    """A `RecurrentSpec`, as compiled code sees it."""

    conv_width: int
    channels: int
    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    delta_rule: int


class States(NamedTuple):
    """A `StatePool`, from one layer on. Sizes are in floats."""

    pages: Rows
    layer_stride: int
    history: int  # where the convolution's inputs start, within a layer
    tables: Ints
    table_width: int
    drafts: Rows
    prepared_width: int
    draft_width: int


class Span(NamedTuple):
    """The new tokens of one sequence."""

    first: int  # of the batch's rows
    start: int  # its position
    num_text: int
    num_drafts: int
    table: Ints


def _history_offset(spec: RecurrentSpec) -> int:
    return spec.num_heads * ceil_divide(spec.value_dim, BLOCK) * spec.key_dim * BLOCK


def _layer_floats(spec: RecurrentSpec) -> int:
    return _history_offset(spec) + aligned((spec.conv_width - 1) * spec.channels)


def page_bytes(spec: StatePoolSpec) -> int:
    return 4 * spec.num_layers * _layer_floats(spec.layer)


def describe_states(cache: LayerCache) -> States:
    pool, spec = cache.pool, cache.pool.spec.layer

    def rows(tensor: torch.Tensor, layer_floats: int) -> Rows:
        return Rows(address(tensor, torch.uint8) + 4 * cache.layer * layer_floats, tensor.stride(0) // 4)

    return States(
        pages=rows(pool.pages, _layer_floats(spec)),
        layer_stride=_layer_floats(spec),
        history=_history_offset(spec),
        tables=address(pool.block_tables, torch.int32),
        table_width=pool.block_tables.shape[1],
        drafts=rows(pool.drafts, draft_width(spec)),
        prepared_width=prepared_width(spec),
        draft_width=draft_width(spec),
    )


@inlined
def span_of(states: States, sequences: Sequences, sequence: int) -> Span:
    first = int64(sequences.query_starts[sequence])
    count = sequences.query_starts[sequence + 1] - first
    table = states.tables + sequences.slots[sequence] * states.table_width
    num_drafts = int64(table[NUM_DRAFTS])
    return Span(first, sequences.kv_lens[sequence] - count, count - num_drafts, num_drafts, table)


@inlined
def ancestor(sequences: Sequences, span: Span, token: int, position: int) -> int:
    """The index in its span of the token at a position of this token's history. It may be negative."""
    index = position - span.start
    if index < span.num_text or not sequences.tree_paths:
        return index
    return int(span.num_text + sequences.tree_paths[token * sequences.path_stride + index - span.num_text])


@inlined
def checkpoint_columns(states: States) -> range:
    return range(CHECKPOINTS, states.table_width, 2)


@inlined
def row_of(rows: Rows, index: int) -> Floats:
    return rows.data + index * rows.stride


@compiled
def copy_floats(source: Floats, target: Floats, count: int) -> None:
    for start in range(0, count, LANES):
        store_first(target + start, count - start, load_first(source + start, count - start, 0.0))


@compiled
def zero_floats(target: Floats, count: int) -> None:
    for index in range(count):
        target[index] = 0.0
