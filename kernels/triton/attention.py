"""Paged attention for sequences with any number of new tokens: prefill, draft trees, deterministic decode.

A sequence's queries for one KV head form rows (token, head in the group), cut into tiles. So a group of
any size fills its tiles, and reads each key once.
"""

import triton
import triton.language as tl
from torch import Tensor

from radixserve.kernels.interface import Batch
from radixserve.kernels.triton.online_softmax import absorb, empty_state, window_start
from radixserve.kernels.triton.pages import BATCH_ARGUMENTS, SEARCH_BLOCK, LayerPages
from radixserve.kernels.triton.tiles import attention_tile


@triton.jit
def _find_tile(
    tile: tl.tensor,
    query_starts: tl.tensor,
    first_sequence: tl.tensor,
    num_sequences: tl.tensor,
    group: tl.constexpr,
    block_rows: tl.constexpr,
) -> tl.tuple:
    """A tile's sequence, and its first row there, which may lie past the sequence's end.

    Every sequence is allowed one tile more than its share, so that no running sum is needed.
    """
    first_token = tl.load(query_starts + first_sequence)
    sequence = first_sequence - 1
    for first in range(first_sequence, num_sequences, SEARCH_BLOCK):
        others = first + tl.arange(0, SEARCH_BLOCK)
        inside = others < num_sequences
        rows_before = (tl.load(query_starts + others, inside, 0) - first_token) * group
        first_tiles = rows_before // block_rows + others - first_sequence
        sequence += tl.sum((inside & (first_tiles <= tile)).to(tl.int32))
    tiles_before = (tl.load(query_starts + sequence) - first_token) * group // block_rows
    return sequence, (tile - tiles_before - sequence + first_sequence) * block_rows


@triton.jit
def _sees(query_positions: tl.tensor, key_positions: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    visible = key_positions[None, :] <= query_positions[:, None]
    if shape.window:
        visible &= key_positions[None, :] > query_positions[:, None] - shape.window
    return visible


@triton.jit(
    do_not_specialize=[
        *BATCH_ARGUMENTS,
        *("first_sequence", "num_sequences", "tree_positions", "tree_starts", "tree_paths", "path_stride"),
    ]
)
def _attend(
    queries: tl.tensor,
    output: tl.tensor,
    first_sequence: tl.tensor,
    num_sequences: tl.tensor,
    tree_positions: tl.tensor,
    tree_starts: tl.tensor,
    tree_paths: tl.tensor,
    path_stride: tl.tensor,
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
    always_mask: tl.constexpr,
) -> None:
    # Later tiles have more keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // shape.num_kv_heads, program % shape.num_kv_heads
    sequence, first_row = _find_tile(
        tile, query_starts, first_sequence, num_sequences, shape.group, block_rows
    )
    start_token, end_token = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    num_rows = (end_token - start_token) * shape.group
    if first_row >= num_rows:
        return

    # Rows past the end repeat the last one, and aren't stored.
    rows = tl.minimum(first_row + tl.arange(0, block_rows), num_rows - 1)
    tokens = start_token + rows // shape.group
    heads = (tokens.to(tl.int64) * shape.num_kv_heads + kv_head) * shape.group + rows % shape.group
    dims = tl.arange(0, shape.padded_dim)[None, :]
    query = tl.load(queries + heads[:, None] * shape.head_dim + dims, dims < shape.head_dim, 0.0)
    table = block_tables + tl.load(slots + sequence) * table_stride
    history = elements, scales, page_stride, table, kv_head

    token_to_index = tl.load(kv_lens + sequence) - end_token
    positions = tokens + token_to_index
    first_token = start_token + first_row // shape.group
    last_token = start_token + (tl.minimum(first_row + block_rows, num_rows) - 1) // shape.group
    lowest, end = first_token + token_to_index, last_token + token_to_index + 1
    shared_end = end
    if tree_starts is not None:
        tree_start = tl.load(tree_starts + sequence)
        if tree_start < end:
            shared_end = tree_start // block_keys * block_keys
        else:
            tree_start = end
        positions = tl.where(positions < tree_start, positions, tl.load(tree_positions + tokens))
        lowest, end = tl.min(positions), tl.max(positions) + 1

    # Blocks are aligned to positions, so a row meets the same blocks in whichever tile it lies.
    start = window_start(lowest, shape)
    first_block = start // block_keys * block_keys
    lanes = tl.arange(0, block_keys)
    state = empty_state(block_rows, shape)
    if not always_mask:
        first_block = tl.minimum(lowest + 1, shared_end) // block_keys * block_keys
        for block in range(0, first_block, block_keys):
            state = absorb(
                state, query, history, tl.multiple_of(block, block_keys) + lanes, None, None, shape
            )
    for block in range(first_block, shared_end, block_keys):
        keys = tl.multiple_of(block, block_keys) + lanes
        stored = (keys >= start) & (keys < end)
        state = absorb(state, query, history, keys, stored, _sees(positions, keys, shape), shape)

    if tree_starts is not None:
        # Blocks that reach into the tree differ by node. Each node gathers its own, with its ancestors
        # where plain text would have them, so that the sums are the same too.
        for block in range(
            tl.maximum(first_block, shared_end), tl.where(shared_end < end, end, 0), block_keys
        ):
            keys = block + lanes
            for token in tl.range(first_token, last_token + 1, num_stages=1):
                own = tokens == token
                stored = (keys >= start) & (keys <= tl.max(tl.where(own, positions, 0)))
                in_tree = stored & (keys >= tree_start)
                nodes = tl.load(tree_paths + token * path_stride + keys - tree_start, in_tree, 0)
                indices = tl.where(in_tree, tree_start + nodes, keys)
                visible = _sees(tl.where(own, positions, -1), keys, shape)
                state = absorb(state, query, history, indices, stored, visible, shape)

    weighted, _, total = state
    real = (first_row + tl.arange(0, block_rows) < num_rows)[:, None] & (dims < shape.head_dim)
    tl.store(output + heads[:, None] * shape.head_dim + dims, weighted / total[:, None], real)


def attend(
    queries: Tensor, output: Tensor, pages: LayerPages, batch: Batch, first_sequence: int, deterministic: bool
) -> None:
    """Fill in `output` for the sequences from `first_sequence` on."""
    shape, tree, num_sequences = pages.shape, batch.tree, len(batch.kv_lens)
    tile = attention_tile(shape.padded_dim, queries.dtype, pages.elements.dtype, deterministic)
    num_tiles = len(queries) * shape.group // tile.rows + num_sequences - first_sequence
    _attend[(num_tiles * shape.num_kv_heads,)](
        queries,
        output,
        first_sequence,
        num_sequences,
        tree_positions=batch.positions if tree else None,
        tree_starts=tree.starts if tree else None,
        tree_paths=tree.paths if tree else None,
        path_stride=tree.paths.stride(0) if tree else 0,
        **pages.arguments(batch),
        block_rows=tile.rows,
        block_keys=tile.columns,
        always_mask=deterministic or shape.window > 0,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        # The compiler could fuse a product and a sum in the tree's loop and not in the plain one.
        enable_fp_fusion=not deterministic,
    )
