"""Attention for sequences with one new token, with each history split so that every multiprocessor reads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.interface import Batch
from radixserve.kernels.triton.online_softmax import LOWEST_SCORE, absorb, empty_state, window_start
from radixserve.kernels.triton.pages import BATCH_ARGUMENTS, LayerPages
from radixserve.kernels.triton.tiles import UNFUSED, decode_tile

_MAX_SPLITS = 32
# Enough waves of programs that the last, partly filled one costs little.
_PROGRAMS_PER_MULTIPROCESSOR = 8


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _decode(
    queries: tl.tensor,
    output: tl.tensor,
    partial_outputs: tl.tensor,
    partial_scores: tl.tensor,
    elements: tl.tensor,
    scales: tl.tensor,
    page_stride: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    slots: tl.tensor,
    shape: tl.constexpr,
    block_rows: tl.constexpr,
    block_keys: tl.constexpr,
) -> None:
    """One program per sequence, KV head, split of the history, and tile of the head's group."""
    sequence, kv_head = tl.program_id(0) // shape.num_kv_heads, tl.program_id(0) % shape.num_kv_heads
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    token = tl.load(query_starts + sequence)
    if token == tl.load(query_starts + sequence + 1):
        return

    # Splits follow the real length, so a graph captured for long sequences suits short ones too.
    end = tl.load(kv_lens + sequence)
    start = window_start(end - 1, shape)
    first_block = start // block_keys * block_keys
    split_size = tl.cdiv(end - first_block, num_splits * block_keys) * block_keys
    split_start = first_block + split * split_size

    num_heads: tl.constexpr = shape.num_kv_heads * shape.group
    members = tl.program_id(2) * block_rows + tl.arange(0, block_rows)
    heads = kv_head * shape.group + members
    dims = tl.arange(0, shape.padded_dim)[None, :]
    inside = (members[:, None] < shape.group) & (dims < shape.head_dim)
    offsets = (token.to(tl.int64) * num_heads + heads[:, None]) * shape.head_dim + dims
    query = tl.load(queries + offsets, inside, 0.0)
    table = block_tables + tl.load(slots + sequence) * table_stride
    history = elements, scales, page_stride, table, kv_head

    state = empty_state(block_rows, shape)
    for block in range(split_start, tl.minimum(split_start + split_size, end), block_keys):
        keys = tl.multiple_of(block, block_keys) + tl.arange(0, block_keys)
        stored = (keys >= start) & (keys < end)
        state = absorb(state, query, history, keys, stored, stored[None, :], shape)

    weighted, highest, total = state
    total = tl.where(total == 0, 1.0, total)  # a split past the end, whose score stays the lowest
    if num_splits == 1:
        tl.store(output + offsets, weighted / total[:, None], inside)
    else:
        parts = (sequence * num_heads + heads) * num_splits + split
        tl.store(partial_outputs + parts[:, None] * shape.head_dim + dims, weighted / total[:, None], inside)
        tl.store(partial_scores + parts, highest + tl.log2(total), members < shape.group)


@triton.jit(do_not_specialize=["query_starts", "num_splits"])
def _merge_splits(
    partial_outputs: tl.tensor,
    partial_scores: tl.tensor,
    output: tl.tensor,
    query_starts: tl.tensor,
    num_splits: tl.tensor,
    shape: tl.constexpr,
    max_splits: tl.constexpr,
) -> None:
    sequence, head, num_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    token = tl.load(query_starts + sequence)
    if token == tl.load(query_starts + sequence + 1):
        return

    splits, dims = tl.arange(0, max_splits), tl.arange(0, shape.padded_dim)
    parts = (sequence * num_heads + head) * num_splits + splits
    scores = tl.load(partial_scores + parts, splits < num_splits, LOWEST_SCORE)
    inside = (splits[:, None] < num_splits) & (dims[None, :] < shape.head_dim)
    outputs = tl.load(partial_outputs + parts[:, None] * shape.head_dim + dims[None, :], inside, 0.0)
    weights = tl.exp2(scores - tl.max(scores))
    merged = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights)
    offsets = (token.to(tl.int64) * num_heads + head) * shape.head_dim + dims
    tl.store(output + offsets, merged, dims < shape.head_dim)


def decode(queries: Tensor, output: Tensor, pages: LayerPages, batch: Batch, multiprocessors: int) -> None:
    """Fill in `output` for the batch's generation sequences."""
    shape, num_sequences = pages.shape, batch.num_generation
    tile = decode_tile(shape.padded_dim, queries.dtype, pages.elements.dtype)
    num_histories, num_heads = num_sequences * shape.num_kv_heads, shape.num_kv_heads * shape.group
    longest = min(batch.max_kv_len, shape.window or batch.max_kv_len)
    wanted = triton.cdiv(multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR, num_histories)
    num_splits = max(min(wanted, triton.cdiv(longest, tile.columns), _MAX_SPLITS), 1)

    partial_scores = queries.new_empty(num_sequences, num_heads, num_splits, dtype=torch.float32)
    partial_outputs = partial_scores.new_empty(*partial_scores.shape, shape.head_dim)
    _decode[num_histories, num_splits, triton.cdiv(shape.group, tile.rows)](
        queries,
        output,
        partial_outputs,
        partial_scores,
        **pages.arguments(batch),
        block_rows=tile.rows,
        block_keys=tile.columns,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        enable_fp_fusion=True,
    )
    if num_splits > 1:
        _merge_splits[num_sequences, num_heads](
            partial_outputs,
            partial_scores,
            output,
            batch.query_starts,
            num_splits,
            shape,
            _MAX_SPLITS,
            **UNFUSED,
        )
