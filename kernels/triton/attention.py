"""Paged attention for prefill: a program takes a tile of one sequence's tokens through its whole history."""

import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.interface import Batch
from radixserve.kernels.triton.online_softmax import first_state, merge
from radixserve.kernels.triton.pages import BATCH_ARGUMENTS, LayerPages
from radixserve.kernels.triton.query_tile import (
    NO_TREE,
    VISIBILITY_ARGUMENTS,
    absorb_range,
    find_view,
    load_queries,
    segment_start,
    store_results,
    tile_rows,
    visibility_arguments,
)
from radixserve.kernels.triton.tiles import Tile

_SEARCH_BLOCK = tl.constexpr(256)


@triton.jit
def _find_tile(
    tile: tl.tensor,
    query_starts: tl.tensor,
    first_sequence: tl.tensor,
    num_sequences: tl.tensor,
    capacity: tl.constexpr,
) -> tl.tuple:
    """A tile's sequence, and its first token, which may lie past the sequence's end.

    Every sequence is allowed one tile more than its share, so that no running sum is needed.
    """
    first_token = tl.load(query_starts + first_sequence)
    sequence = first_sequence - 1
    for first in range(first_sequence, num_sequences, _SEARCH_BLOCK):
        others = first + tl.arange(0, _SEARCH_BLOCK)
        inside = others < num_sequences
        first_tiles = (tl.load(query_starts + others, inside, 0) - first_token) // capacity + others
        sequence += tl.sum((inside & (first_tiles - first_sequence <= tile)).to(tl.int32))
    start = tl.load(query_starts + sequence)
    return sequence, start + (tile - (start - first_token) // capacity - sequence + first_sequence) * capacity


@triton.jit(
    do_not_specialize=[
        *BATCH_ARGUMENTS,
        *VISIBILITY_ARGUMENTS,
        "query_starts",
        "first_sequence",
        "num_sequences",
    ]
)
def _attend(
    queries: tl.tensor,
    output: tl.tensor,
    sinks: tl.tensor,
    position_bias: tl.tensor,
    query_starts: tl.tensor,
    first_sequence: tl.tensor,
    num_sequences: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    visible_stride: tl.tensor,
    tree_starts: tl.tensor,
    paths: tl.tensor,
    path_stride: tl.tensor,
    elements: tl.tensor,
    scales: tl.tensor,
    page_stride: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    shape: tl.constexpr,
    block_rows: tl.constexpr,
    block_keys: tl.constexpr,
    capacity: tl.constexpr,
    head_tiles: tl.constexpr,
    by_segments: tl.constexpr,
) -> None:
    # Later tiles have more keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    sequence, first_token = _find_tile(
        program // head_tiles, query_starts, first_sequence, num_sequences, capacity
    )
    num_members = tl.minimum(tl.load(query_starts + sequence + 1) - first_token, capacity)
    if num_members <= 0:
        return

    members, heads, kv_head, real = tile_rows(program % head_tiles, num_members, shape, block_rows)
    rows = (first_token + members).to(tl.int64) * shape.num_heads + heads
    history = elements, scales, page_stride, block_tables + tl.load(slots + sequence) * table_stride, kv_head
    view = find_view(
        first_token + members, sequence, positions, last_visible, visible_stride, tree_starts, shape
    )
    query = load_queries(queries, rows, position_bias, view[1], shape)
    state, segment = first_state(sinks, heads, shape), program * 0
    if by_segments:  # the very sums of `split_attention`
        end = tl.max(view[2]) + 1
        while segment_start(segment) < end:
            low, high, part = (
                segment_start(segment),
                segment_start(segment + 1),
                first_state(None, heads, shape),
            )
            part = absorb_range(
                part, query, history, view, paths, path_stride, low, high, shape, block_keys, True
            )
            state = merge(state, part)
            segment += 1
    else:
        state = absorb_range(
            state,
            query,
            history,
            view,
            paths,
            path_stride,
            segment,
            NO_TREE,
            shape,
            block_keys,
            shape.window > 0,
        )
    store_results(output, rows, real, state, shape)


def attend(
    queries: Tensor,
    output: Tensor,
    sinks: Tensor | None,
    pages: LayerPages,
    batch: Batch,
    first_sequence: int,
    tile: Tile,
    deterministic: bool,
) -> None:
    """Fill in `output` for the sequences from `first_sequence` on."""
    (capacity, head_tiles), num_sequences = pages.shape.tiling(tile.rows), len(batch.kv_lens)
    num_tiles = len(queries) // capacity + num_sequences - first_sequence
    _attend[(num_tiles * head_tiles,)](
        *(queries, output, sinks, pages.position_bias, batch.query_starts, first_sequence, num_sequences),
        **visibility_arguments(batch, pages.bidirectional),
        **pages.arguments(batch),
        block_rows=tile.rows,
        block_keys=tile.columns,
        capacity=capacity,
        head_tiles=head_tiles,
        by_segments=deterministic,
        **tile.options(fused=not deterministic),
    )
