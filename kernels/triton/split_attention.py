"""Attention for a few tokens of each sequence: decode and drafts.

Histories are cut into segments at fixed positions, so that every multiprocessor reads however uneven the
lengths are, and the parts are merged in order. Tokens that see the same segment, be they of one draft or of
sequences that share a prefix, form bundles. A bundle fills a tile, and reads the segment once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.interface import Batch
from radixserve.kernels.triton.dependent_launch import early_start, finish_tables, start_next, wait_for_inputs
from radixserve.kernels.triton.online_softmax import LOWEST_SCORE, first_state, merge, merge_all, window_start
from radixserve.kernels.triton.pages import BATCH_ARGUMENTS, HeadShape, LayerPages
from radixserve.kernels.triton.query_tile import (
    SEGMENT,
    VISIBILITY_ARGUMENTS,
    absorb_range,
    count_segments,
    find_view,
    load_queries,
    segment_start,
    store_results,
    tile_rows,
    visibility_arguments,
)
from radixserve.kernels.triton.tiles import UNFUSED, Tile

_MAX_CONTEXT_TOKENS = 256  # more than these fill the device without a split
_MAX_PART_BYTES = 2**29
# Enough waves of programs that the last, partly filled one costs little.
_PROGRAMS_PER_MULTIPROCESSOR = 64
_SHORT_SEGMENT, _MERGED_SHORT_SEGMENTS = 64, 32
_PLAN_BLOCK = 64
_MERGED_ELEMENTS = 512
_UNSEEN = tl.constexpr(2**31 - 1)


class Split(NamedTuple):
    """The first `num_sequences` of a batch, whose tokens are among its first `num_tokens`."""

    num_sequences: int
    num_tokens: int
    num_segments: int
    segment_size: int  # of the first ones


class Bundles(NamedTuple):
    """Made once in a step for all the layers of a pool."""

    members: Tensor  # [num_segments, num_tokens]: the tokens, with those of a bundle together
    entries: Tensor  # the number of bundles, and then for each where its members start and how many they are


def choose_split(batch: Batch, shape: HeadShape, multiprocessors: int, deterministic: bool) -> Split:
    num_sequences, num_tokens = len(batch.kv_lens), len(batch.positions)
    if num_tokens - batch.num_generation > _MAX_CONTEXT_TOKENS:
        num_sequences, num_tokens = batch.num_generation, min(batch.num_generation, num_tokens)
    # A program reads its blocks of keys one after another, so idle multiprocessors are better given some.
    has_room = num_tokens * shape.num_kv_heads * (SEGMENT.value // _SHORT_SEGMENT) <= multiprocessors
    segment_size = _SHORT_SEGMENT if has_room and not deterministic else SEGMENT.value
    most_segments = _MAX_PART_BYTES // max(4 * num_tokens * shape.num_heads * shape.value_dim, 1)
    while (num_segments := count_segments(batch.max_kv_len, segment_size)) > most_segments:
        if deterministic or num_segments == 1:
            return Split(0, 0, 0, 0)
        segment_size *= 2
    return Split(num_sequences, num_tokens, num_segments, segment_size)


@triton.jit
def _sees_segment(
    position: tl.tensor, last: tl.tensor, segment: tl.tensor, segment_size: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    start, stop = segment_start(segment, segment_size), segment_start(segment + 1, segment_size)
    return (start <= last) & (window_start(position, shape) < stop)


@triton.jit
def _bundle_keys(tokens: tl.tensor, segment: tl.tensor, batch: tl.tuple, shape: tl.constexpr) -> tl.tensor:
    """Equal for tokens that may read the segment together: its last page, or else their sequence."""
    sequences, num_sequences, num_tokens, positions, last_visible, visible_stride, tree_starts = batch[:7]
    block_tables, table_stride, slots, segment_size = batch[7:]
    sequence = tl.load(sequences + tokens, tokens < num_tokens, _UNSEEN)
    real, stop = sequence < num_sequences, segment_start(segment + 1, segment_size)
    position = tl.load(positions + tokens, real, 0)
    last = position
    if last_visible is not None:
        last = tl.load(last_visible + tokens * visible_stride, real, 0)
    sees_all = real & (stop <= (position * 0 if shape.window else position))
    if tree_starts is not None:
        sees_all &= stop <= tl.load(tree_starts + sequence, real, 0)
    tables = block_tables + tl.load(slots + sequence, real, 0) * table_stride
    keys = tl.where(sees_all, tl.load(tables + (stop - 1) // shape.page_size, sees_all, 0), -1 - sequence)
    return tl.where(real & _sees_segment(position, last, segment, segment_size, shape), keys, _UNSEEN)


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, *VISIBILITY_ARGUMENTS[:4], "num_sequences", "num_tokens"])
def _bundle(
    members: tl.tensor,
    entries: tl.tensor,
    sequences: tl.tensor,
    num_sequences: tl.tensor,
    num_tokens: tl.tensor,
    segment_size: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    visible_stride: tl.tensor,
    tree_starts: tl.tensor,
    shape: tl.constexpr,
    capacity: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Sorts by counting. The order of the bundles may vary, and changes no result."""
    segment = tl.num_programs(1) - 1 - tl.program_id(1)  # the largest first
    batch = (
        sequences, num_sequences, num_tokens, positions, last_visible, visible_stride, tree_starts,
        block_tables, table_stride, slots, segment_size,
    )  # fmt: skip
    tokens = tl.program_id(0) * block + tl.arange(0, block)
    keys = _bundle_keys(tokens, segment, batch, shape)
    num_lower, rank, num_equal = tokens * 0, tokens * 0, tokens * 0
    for first in range(0, num_tokens, block):
        others = first + tl.arange(0, block)
        other_keys = _bundle_keys(others, segment, batch, shape)[None, :]
        num_lower += tl.sum((other_keys < keys[:, None]).to(tl.int32), 1)
        num_equal += tl.sum((other_keys == keys[:, None]).to(tl.int32), 1)
        rank += tl.sum(((other_keys == keys[:, None]) & (others[None, :] < tokens[:, None])).to(tl.int32), 1)
    places = segment * num_tokens + num_lower + rank
    tl.store(members + places, tokens, keys != _UNSEEN)
    leads = ((keys != _UNSEEN) & (rank % capacity == 0)).to(tl.int32)
    own = entries + 2 * (tl.atomic_add(entries, tl.sum(leads)) + tl.cumsum(leads, 0))
    tl.store(own - 1, places, leads > 0)
    tl.store(own, tl.minimum(num_equal - rank, capacity), leads > 0)


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, *VISIBILITY_ARGUMENTS, "num_tokens"])
def _attend_segments(
    queries: tl.tensor,
    position_bias: tl.tensor,
    parts: tl.tensor,
    part_scores: tl.tensor,
    members: tl.tensor,
    entries: tl.tensor,
    sequences: tl.tensor,
    num_tokens: tl.tensor,
    segment_size: tl.tensor,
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
    head_tiles: tl.constexpr,
) -> None:
    """Only the device knows how many bundles there are, so a fixed number of programs share them out."""
    start_next()
    for item in range(tl.program_id(0), tl.load(entries) * head_tiles, tl.num_programs(0)):
        entry = entries + 2 * (item // head_tiles)
        first, num_members = tl.load(entry + 1), tl.load(entry + 2)
        own, heads, kv_head, real = tile_rows(item % head_tiles, num_members, shape, block_rows)
        tokens, segment = tl.load(members + first + own), first // num_tokens
        sequence = tl.load(sequences + tl.load(members + first))
        rows = tokens.to(tl.int64) * shape.num_heads + heads
        table = block_tables + tl.load(slots + sequence) * table_stride
        history = elements, scales, page_stride, table, kv_head
        view = find_view(tokens, sequence, positions, last_visible, visible_stride, tree_starts, shape)
        wait_for_inputs()
        query = load_queries(queries, rows, position_bias, view[1], shape)
        low, high = segment_start(segment, segment_size), segment_start(segment + 1, segment_size)
        part = first_state(None, heads, shape)
        part = absorb_range(
            part, query, history, view, paths, path_stride, low, high, shape, block_keys, True
        )

        rows += segment * num_tokens * shape.num_heads
        dims = tl.arange(0, shape.padded_dim)[None, :]
        tl.store(
            parts + rows[:, None] * shape.value_dim + dims, part[0], real[:, None] & (dims < shape.value_dim)
        )
        tl.store(part_scores + 2 * rows, part[1], real)
        tl.store(part_scores + 2 * rows + 1, part[2], real)
    wait_for_inputs()


@triton.jit(do_not_specialize=[*VISIBILITY_ARGUMENTS[:3], "num_sequences", "num_segments"])
def _merge_segments(
    parts: tl.tensor,
    part_scores: tl.tensor,
    output: tl.tensor,
    sinks: tl.tensor,
    sequences: tl.tensor,
    num_sequences: tl.tensor,
    num_segments: tl.tensor,
    segment_size: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    visible_stride: tl.tensor,
    shape: tl.constexpr,
    block_segments: tl.constexpr,
    block_heads: tl.constexpr,
) -> None:
    token, heads = tl.program_id(0), tl.program_id(1) * block_heads + tl.arange(0, block_heads)
    if tl.load(sequences + token) >= num_sequences:
        wait_for_inputs()
        return

    real, dims = heads < shape.num_heads, tl.arange(0, shape.padded_dim)[None, :]
    position = tl.load(positions + token)
    last = position
    if last_visible is not None:
        last = tl.load(last_visible + token * visible_stride)
    wait_for_inputs()
    start_next()  # the next product is slower if it starts beside attention
    state = first_state(sinks, tl.minimum(heads, shape.num_heads - 1), shape)
    for first in tl.range(
        0, num_segments, block_segments, loop_unroll_factor=4 if block_segments == 1 else 1
    ):
        segments = (first + tl.arange(0, block_segments))[:, None]
        rows = (segments * tl.num_programs(0) + token).to(tl.int64) * shape.num_heads + heads[None, :]
        seen = (
            real[None, :]
            & (segments < num_segments)
            & _sees_segment(position, last, segments, segment_size, shape)
        )
        weighted = tl.load(
            parts + rows[:, :, None] * shape.value_dim + dims,
            seen[:, :, None] & (dims < shape.value_dim),
            0.0,
        )
        highest = tl.load(part_scores + 2 * rows, seen, LOWEST_SCORE)
        totals = tl.load(part_scores + 2 * rows + 1, seen, 1 - real[None, :].to(tl.float32))
        state = merge(state, merge_all((weighted, highest, totals)))
    store_results(output, token.to(tl.int64) * shape.num_heads + heads, real, state, shape)


def bundle(pages: LayerPages, batch: Batch, sequences: Tensor, split: Split, tile: Tile) -> Bundles:
    """`sequences` has the index of each token's sequence."""
    members = sequences.new_empty(split.num_segments, split.num_tokens)
    entries, tables = sequences.new_zeros(1 + 2 * members.numel()), pages.block_tables
    _bundle[triton.cdiv(split.num_tokens, _PLAN_BLOCK), split.num_segments](
        *(members, entries, sequences, split.num_sequences, split.num_tokens, split.segment_size),
        *(tables, tables.stride(0), batch.slots),
        *list(visibility_arguments(batch, pages.bidirectional).values())[:4],
        *(pages.shape, pages.shape.tiling(tile.rows)[0], _PLAN_BLOCK),
        **UNFUSED,
    )
    finish_tables()
    return Bundles(members, entries)


def attend(
    queries: Tensor,
    output: Tensor,
    sinks: Tensor | None,
    pages: LayerPages,
    batch: Batch,
    sequences: Tensor,
    split: Split,
    bundles: Bundles,
    tile: Tile,
    multiprocessors: int,
    deterministic: bool,
) -> None:
    shape, visibility = pages.shape, visibility_arguments(batch, pages.bidirectional)
    num_rows, head_tiles = bundles.members.numel() * shape.num_heads, shape.tiling(tile.rows)[1]
    parts, scores = (
        queries.new_empty(num_rows, width, dtype=torch.float32) for width in (shape.value_dim, 2)
    )
    num_programs = min(bundles.members.numel() * head_tiles, multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR)
    _attend_segments[(num_programs,)](
        *(queries, pages.position_bias, parts, scores, *bundles, sequences),
        *(split.num_tokens, split.segment_size),
        **visibility,
        **pages.arguments(batch),
        block_rows=tile.rows,
        block_keys=tile.columns,
        head_tiles=head_tiles,
        **tile.options(fused=not deterministic),
        **early_start(queries.device),
    )
    block_segments, block_heads = 1, max(1, _MERGED_ELEMENTS // shape.padded_dim)
    # Short segments are many, and one after another each would wait for memory.
    if split.segment_size == _SHORT_SEGMENT:
        block_segments, block_heads = _MERGED_SHORT_SEGMENTS, 1
    _merge_segments[split.num_tokens, triton.cdiv(shape.num_heads, block_heads)](
        *(parts, scores, output, sinks, sequences),
        *(split.num_sequences, split.num_segments, split.segment_size),
        *(*list(visibility.values())[:3], shape, block_segments, block_heads),
        **UNFUSED,
        **early_start(queries.device),
    )
