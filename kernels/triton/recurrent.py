"""Recurrent mixers: the convolution for all tokens at once, and then a scan that keeps a state in registers.

In each layer a page holds the convolution's last inputs [conv_width - 1, channels], and then the heads'
states [head, value, key].
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels import interface, states
from radixserve.kernels.interface import (
    Batch,
    LayerCache,
    Recurrence,
    RecurrentSpec,
    StatePool,
    StatePoolSpec,
)
from radixserve.kernels.triton.rowwise import sigmoid
from radixserve.kernels.triton.tiles import UNFUSED

_STATE_PAGE, _NUM_DRAFTS = tl.constexpr(interface.STATE_PAGE), tl.constexpr(interface.NUM_DRAFTS)
_FIRST_DRAFT, _CHECKPOINTS = tl.constexpr(interface.FIRST_DRAFT), tl.constexpr(interface.CHECKPOINTS)
_L2_NORM_EPS = tl.constexpr(states.L2_NORM_EPS)
_CHANNEL_BLOCK = 512
_STATE_BLOCK = 1024  # elements of a state that one warp holds, so that no sum waits at a barrier
_VARYING = ["tables", "query_starts", "kv_lens", "slots", "tree_starts", "paths", "path_stride", "positions"]


@dataclass(frozen=True)
class _Layout:
    """In floats."""

    history: int  # of a layer's part of a page, like the next
    layer: int
    page_stride: int
    table_width: int
    prepared: int
    draft_stride: int


def _layout_of(pool: StatePool) -> _Layout:
    spec = pool.spec.layer
    sizes = pool.pages.stride(0) // 4, pool.block_tables.shape[1], states.prepared_width(spec)
    return _Layout(_history_floats(spec), _layer_floats(spec), *sizes, pool.drafts.shape[1] // 4)


def _history_floats(spec: RecurrentSpec) -> int:
    return states.aligned((spec.conv_width - 1) * spec.channels)


def _layer_floats(spec: RecurrentSpec) -> int:
    return _history_floats(spec) + states.aligned(spec.num_heads * spec.value_dim * spec.key_dim)


def page_bytes(spec: StatePoolSpec) -> int:
    return 4 * spec.num_layers * _layer_floats(spec.layer)


@triton.jit
def _describe(sequence: tl.tensor, batch: tl.tuple, layout: tl.constexpr) -> tl.tuple:
    """A sequence's table, its first token, that token's position, and the numbers of its text and nodes."""
    tables, query_starts, kv_lens, slots = batch
    table, first = tables + tl.load(slots + sequence) * layout.table_width, tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first
    num_drafts = tl.minimum(tl.load(table + _NUM_DRAFTS), count)
    return table, first, tl.load(kv_lens + sequence) - count, count - num_drafts, num_drafts


@triton.jit
def _page(pages: tl.tensor, entry: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    return pages + tl.load(entry).to(tl.int64) * layout.page_stride


@triton.jit
def _inputs_at(
    x: tl.tensor,
    stride: tl.constexpr,
    page: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    channels: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """Those of the tokens at `offsets` from a sequence's first new one, whose inputs `x` points to."""
    offsets += channels * 0
    inside, kept = channels < spec.channels, offsets + spec.conv_width - 1
    new = tl.load(x + offsets.to(tl.int64) * stride + channels, inside & (offsets >= 0), 0.0).to(tl.float32)
    old = tl.load(
        page + kept * spec.channels + channels, inside & (offsets < 0) & (start + offsets >= 0), 0.0
    )
    return tl.where(offsets < 0, old, new)


@triton.jit(do_not_specialize=[*_VARYING, "num_sequences"])
def _convolve(
    x: tl.tensor,
    stride: tl.constexpr,
    result: tl.tensor,
    taps: tl.tensor,
    conv_bias: tl.tensor,
    decay_rate: tl.tensor,
    step_bias: tl.tensor,
    step_limits: tl.constexpr,
    pages: tl.tensor,
    drafts: tl.tensor,
    sequences: tl.tensor,
    num_sequences: tl.tensor,
    tables: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    tree_starts: tl.tensor,
    paths: tl.tensor,
    path_stride: tl.tensor,
    spec: tl.constexpr,
    layout: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One program per token and block of its result: the mixer's own, or with heads the prepared row."""
    token, channels = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    sequence = tl.load(sequences + token)
    if sequence >= num_sequences:
        return

    table, first, start, num_text, _ = _describe(sequence, (tables, query_starts, kv_lens, slots), layout)
    page, inside = _page(pages, table + _STATE_PAGE, layout), channels < spec.channels
    own, total = x + first.to(tl.int64) * stride, tl.full([block], 0.0, tl.float32)
    for tap in tl.static_range(tl.constexpr(spec.conv_width)):
        offset = tl.load(positions + token) - start + tap + 1 - spec.conv_width
        if paths is not None:
            depth = start + offset - tl.load(tree_starts + sequence)
            offset += tl.load(paths + token * path_stride + depth, depth >= 0, depth) - depth
        inputs = _inputs_at(own, stride, page, start, offset, channels, spec)
        total += inputs * tl.load(taps + tap * spec.channels + channels, inside, 0.0)
    if conv_bias is not None:
        total += tl.load(conv_bias + channels, inside, 0.0)

    node = token - first - num_text + channels * 0
    draft = drafts + (tl.load(table + _FIRST_DRAFT) + node).to(tl.int64) * layout.draft_stride + channels
    tl.store(draft + layout.prepared, inputs, inside & (node >= 0))
    if spec.num_heads:
        place = tl.maximum(channels - spec.channels, 0)
        head, row = place % spec.num_heads, x + token.to(tl.int64) * stride + spec.channels
        step = tl.load(row + head).to(tl.float32) + tl.load(step_bias + head)
        small = tl.exp(-tl.abs(step))  # whose logarithm's series keeps the bits that 1 + small would lose
        step = tl.maximum(step, 0.0) + tl.where(
            small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
        )
        step = tl.minimum(tl.maximum(step, step_limits[0]), step_limits[1])
        strength = step
        if spec.delta_rule:
            strength = sigmoid(tl.load(row + spec.num_heads + head).to(tl.float32))
        of_heads = tl.where(place < spec.num_heads, tl.exp(-step * tl.load(decay_rate + head)), strength)
        total, inside = tl.where(inside, total * sigmoid(total), of_heads), channels < layout.prepared
        tl.store(draft, total, inside & (node >= 0))
    width: tl.constexpr = layout.prepared if spec.num_heads else spec.channels
    tl.store(result + token.to(tl.int64) * width + channels, total, inside)


@triton.jit(do_not_specialize=_VARYING[:4])
def _keep_inputs(
    x: tl.tensor,
    stride: tl.constexpr,
    layer_stride: tl.constexpr,
    pages: tl.tensor,
    tables: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    slots: tl.tensor,
    spec: tl.constexpr,
    layout: tl.constexpr,
    block_taps: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One program per sequence, block of channels and layer. Its own page is read, and so comes last."""
    table, first, start, num_text, _ = _describe(
        tl.program_id(0), (tables, query_starts, kv_lens, slots), layout
    )
    taps, channels = (
        tl.arange(0, block_taps)[:, None],
        (tl.program_id(1) * block + tl.arange(0, block))[None, :],
    )
    own = x + first.to(tl.int64) * stride + tl.program_id(2) * layer_stride
    pages += tl.program_id(2) * layout.layer
    page, inside = (
        _page(pages, table + _STATE_PAGE, layout),
        (taps < spec.conv_width - 1) & (channels < spec.channels),
    )
    for column in range(_CHECKPOINTS, layout.table_width + 1, 2):
        is_checkpoint = column < layout.table_width
        stop = tl.load(table + column, is_checkpoint, start + num_text) - start
        if (stop > 0) & (stop <= num_text):
            offsets = tl.minimum(stop + taps + 1 - spec.conv_width, stop - 1)
            inputs = _inputs_at(own, stride, page, start, offsets, channels, spec)
            tl.debug_barrier()
            target = _page(pages, table + tl.where(is_checkpoint, column + 1, _STATE_PAGE), layout)
            tl.store(target + taps * spec.channels + channels, inputs, inside)


@triton.jit
def _advance(
    state: tl.tensor, row: tl.tensor, head: tl.tensor, values: tl.tensor, skip: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """A block of a head's state after one prepared row, and its result."""
    keys, key_width = tl.arange(0, state.shape[1]), spec.num_key_heads * spec.key_dim
    shared = row + head // (spec.num_heads // spec.num_key_heads) * spec.key_dim + keys
    query, key = (
        tl.load(shared, keys < spec.key_dim, 0.0),
        tl.load(shared + key_width, keys < spec.key_dim, 0.0),
    )
    value = tl.load(row + 2 * key_width + head * spec.value_dim + values, values < spec.value_dim, 0.0)
    change = value
    state *= tl.load(row + spec.channels + head)
    if spec.delta_rule:
        query *= tl.rsqrt(tl.sum(query * query) + _L2_NORM_EPS) * spec.key_dim**-0.5
        key *= tl.rsqrt(tl.sum(key * key) + _L2_NORM_EPS)
        change -= tl.sum(state * key[None, :], 1)
    state += (change * tl.load(row + spec.channels + spec.num_heads + head))[:, None] * key[None, :]
    result = tl.sum(state * query[None, :], 1)
    if skip is not None:
        result += tl.load(skip + head) * value
    return state, result


@triton.jit(do_not_specialize=_VARYING)
def _scan(
    prepared: tl.tensor,
    stride: tl.constexpr,
    layer_stride: tl.constexpr,
    result: tl.tensor,
    skip: tl.tensor,
    pages: tl.tensor,
    tables: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    tree_starts: tl.tensor,
    paths: tl.tensor,
    path_stride: tl.tensor,
    spec: tl.constexpr,
    layout: tl.constexpr,
    block_values: tl.constexpr,
    block_keys: tl.constexpr,
) -> None:
    """One program per sequence, block of a head's values, and layer."""
    sequence = tl.program_id(0)
    table, first, start, num_text, num_drafts = _describe(
        sequence, (tables, query_starts, kv_lens, slots), layout
    )
    if num_text + num_drafts == 0:
        return

    head, keys = tl.program_id(1) % spec.num_heads, tl.arange(0, block_keys)[None, :]
    values = tl.program_id(1) // spec.num_heads * block_values + tl.arange(0, block_values)
    inside = (values < spec.value_dim)[:, None] & (keys < spec.key_dim)
    cells = (head * spec.value_dim + values)[:, None] * spec.key_dim + keys
    pages += tl.program_id(2) * layout.layer + layout.history
    rows = prepared + first.to(tl.int64) * stride + tl.program_id(2) * layer_stride
    outputs = (first.to(tl.int64) * spec.num_heads + head) * spec.value_dim + values
    output_stride: tl.constexpr = spec.num_heads * spec.value_dim
    state, done = (
        tl.load(_page(pages, table + _STATE_PAGE, layout) + cells, inside & (cells * 0 < start), 0.0),
        start * 0,
    )
    for column in range(_CHECKPOINTS, layout.table_width + 1, 2):
        is_checkpoint = column < layout.table_width
        stop = tl.load(table + column, is_checkpoint, start + num_text) - start
        if (stop > 0) & (stop <= num_text):
            # Triton 3.6 stops carrying `done` from column to column if only a loop's bounds use it.
            for index in tl.range(stop - done, num_stages=3):
                token = done + index
                state, output = _advance(state, rows + token * stride, head, values, skip, spec)
                if result is not None:
                    tl.store(result + outputs + token * output_stride, output, values < spec.value_dim)
            done = stop
            tl.store(
                _page(pages, table + tl.where(is_checkpoint, column + 1, _STATE_PAGE), layout) + cells,
                state,
                inside,
            )

    if result is not None:
        branch = state
        for node in range(num_drafts):
            if paths is not None:  # a node's ancestors are replayed, which a chain is spared
                depth = tl.load(positions + first + num_text + node) - tl.load(tree_starts + sequence)
                if depth >= 0:
                    branch = state
                    for level in range(depth):
                        ancestor = num_text + tl.load(paths + (first + num_text + node) * path_stride + level)
                        branch, _ = _advance(branch, rows + ancestor * stride, head, values, skip, spec)
            branch, drafted = _advance(branch, rows + (num_text + node) * stride, head, values, skip, spec)
            tl.store(result + outputs + (num_text + node) * output_stride, drafted, values < spec.value_dim)


def recur(x: Tensor, weights: Recurrence, cache: LayerCache, batch: Batch, sequences: Tensor) -> Tensor:
    pool, spec, layout = cache.pool, weights.spec, _layout_of(cache.pool)
    pages = pool.pages.view(torch.float32)[:, cache.layer * layout.layer :]
    drafts = pool.drafts.view(torch.float32)[:, cache.layer * states.draft_width(spec) :]
    prepared = result = x.new_empty(len(x), spec.output_width)
    if spec.num_heads:
        prepared = x.new_empty(len(x), layout.prepared, dtype=torch.float32)
    _convolve[len(x), triton.cdiv(prepared.shape[1], _CHANNEL_BLOCK)](
        *(x, x.stride(0), prepared, weights.taps, weights.conv_bias, weights.decay_rate, weights.step_bias),
        *(weights.step_limits, pages, drafts, sequences, len(batch.slots), *_sequences(pool, batch)),
        *(*_trees(batch), spec, layout, _CHANNEL_BLOCK),
        **UNFUSED,
    )
    _update_pages(pool, pages, batch, x, prepared, 1, result, weights.skip)
    return result


def accept_drafts(pool: StatePool, pages: Tensor, rows: Tensor) -> None:
    drafts, pool, batch = states.accepted_as_text(pool, pages, rows)
    inputs = drafts[:, states.prepared_width(pool.spec.layer) :]
    _update_pages(
        pool, pool.pages.view(torch.float32), batch, inputs, drafts, pool.spec.num_layers, None, None
    )


def _update_pages(
    pool: StatePool,
    pages: Tensor,
    batch: Batch,
    inputs: Tensor,
    prepared: Tensor,
    num_layers: int,
    result: Tensor | None,
    skip: Tensor | None,
) -> None:
    spec, layout, layer_stride = pool.spec.layer, _layout_of(pool), states.draft_width(pool.spec.layer)
    _keep_inputs[len(batch.slots), triton.cdiv(spec.channels, _CHANNEL_BLOCK), num_layers](
        *(inputs, inputs.stride(0), layer_stride, pages, *_sequences(pool, batch), spec, layout),
        *(triton.next_power_of_2(spec.conv_width), _CHANNEL_BLOCK),
        **UNFUSED,
    )
    if spec.num_heads:
        block_keys = triton.next_power_of_2(spec.key_dim)
        block_values = min(triton.next_power_of_2(spec.value_dim), max(1, _STATE_BLOCK // block_keys))
        _scan[len(batch.slots), spec.num_heads * triton.cdiv(spec.value_dim, block_values), num_layers](
            *(prepared, prepared.stride(0), layer_stride, result, skip, pages, *_sequences(pool, batch)),
            *(*_trees(batch), spec, layout, block_values, block_keys),
            num_warps=1,
            **UNFUSED,
        )


def _sequences(pool: StatePool, batch: Batch) -> tuple[Tensor, ...]:
    return pool.block_tables, batch.query_starts, batch.kv_lens, batch.slots


def _trees(batch: Batch) -> tuple[Tensor, Tensor | None, Tensor | None, int]:
    if tree := batch.tree:
        return batch.positions, tree.starts, tree.paths, tree.paths.stride(0)
    return batch.positions, None, None, 0
