"""What a tile of queries sees of one history: causal masks, windows, images and draft trees.

A tile's rows are (token, head of one KV head's group), so that a group of any size reads each key once.
Its view is (tokens, their positions, the last position that each sees, where the draft tree starts).
"""

import triton
import triton.language as tl

from radixserve.kernels.interface import Batch
from radixserve.kernels.triton.online_softmax import absorb, load_elements, window_start

NO_TREE = tl.constexpr(2**30)
# The first segments have one size: in deterministic mode always `SEGMENT`. From `_EVEN` of those on, the size
# doubles with the position, so that a long history has few segments, of which none is over an eighth of it.
SEGMENT, _EVEN = tl.constexpr(256), tl.constexpr(16)
VISIBILITY_ARGUMENTS = ["positions", "last_visible", "visible_stride", "tree_starts", "paths", "path_stride"]


def visibility_arguments(batch: Batch, bidirectional: bool) -> dict[str, object]:
    tree, last_visible = batch.tree, batch.last_visible if bidirectional else None
    return {
        "positions": batch.positions,
        "last_visible": last_visible,
        "visible_stride": 0 if last_visible is None else last_visible.stride(0),
        "tree_starts": tree.starts if tree else None,
        "paths": tree.paths if tree else None,
        "path_stride": tree.paths.stride(0) if tree else 0,
    }


def count_segments(length: int, first_size: int) -> int:
    count, even = -(-length // first_size), int(_EVEN.value)
    return count if count <= even else even // 2 + count_segments(length, 2 * first_size)


@triton.jit
def segment_start(index: tl.tensor, first_size: tl.tensor = SEGMENT) -> tl.tensor:
    half: tl.constexpr = _EVEN // 2
    doublings = tl.maximum(index // half - 1, 0)
    return (index - doublings * half) * first_size << doublings


@triton.jit
def tile_rows(
    head_tile: tl.tensor, num_members: tl.tensor, shape: tl.constexpr, block_rows: tl.constexpr
) -> tl.tuple:
    """Each row's place among the tile's tokens, its head, its KV head, and whether it is real.

    Rows past the end repeat earlier ones. A group that is larger than a tile takes several.
    """
    width: tl.constexpr = min(shape.group, block_rows)
    tiles_per_group: tl.constexpr = (shape.group + width - 1) // width
    rows, kv_head = tl.arange(0, block_rows), head_tile // tiles_per_group
    members, in_group = rows // width, head_tile % tiles_per_group * width + rows % width
    real = (members < num_members) & (in_group < shape.group)
    heads = kv_head * shape.group + tl.minimum(in_group, shape.group - 1)
    return tl.minimum(members, num_members - 1), heads, kv_head, real


@triton.jit
def load_queries(
    queries: tl.tensor, rows: tl.tensor, position_bias: tl.tensor, positions: tl.tensor, shape: tl.constexpr
) -> tl.tuple:
    """`rows` count (token, head) through the whole batch, and `positions` are their own."""
    starts, inside = queries + rows[:, None] * shape.head_dim, tl.full([rows.shape[0], 1], True, tl.int1)
    main = load_elements(starts, inside, shape.value_dim, shape.padded_dim)
    tail = main
    if shape.padded_tail:
        tail_dim: tl.constexpr = shape.head_dim - shape.value_dim
        tail = load_elements(starts + shape.value_dim, inside, tail_dim, shape.padded_tail)
    biases = starts
    if position_bias is not None:
        biases = (position_bias + rows % shape.num_heads * shape.num_distances - positions)[:, None]
        biases += shape.num_distances // 2
    return main, tail, biases


@triton.jit
def store_results(
    output: tl.tensor, rows: tl.tensor, real: tl.tensor, state: tl.tuple, shape: tl.constexpr
) -> None:
    dims = tl.arange(0, shape.padded_dim)[None, :]
    inside = real[:, None] & (dims < shape.value_dim)
    tl.store(output + rows[:, None] * shape.value_dim + dims, state[0] / state[2][:, None], inside)


@triton.jit
def find_view(
    tokens: tl.tensor,
    sequence: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    visible_stride: tl.tensor,
    tree_starts: tl.tensor,
    shape: tl.constexpr,
) -> tl.tuple:
    own = tl.load(positions + tokens)
    lasts = own if last_visible is None else tl.load(last_visible + tokens * visible_stride)
    if shape.lookahead:
        lasts = tl.minimum(lasts, own + shape.lookahead)
    tree_start = sequence * 0 + NO_TREE
    if tree_starts is not None:
        start = tl.load(tree_starts + sequence)
        tree_start = tl.where(start <= tl.max(own), start, tree_start)
    return tokens, own, lasts, tree_start


@triton.jit
def _sees(positions: tl.tensor, lasts: tl.tensor, keys: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    visible = keys[None, :] <= lasts[:, None]
    if shape.window:
        visible &= keys[None, :] > positions[:, None] - shape.window
    return visible


@triton.jit
def absorb_range(
    state: tl.tuple,
    queries: tl.tuple,
    history: tl.tuple,
    view: tl.tuple,
    paths: tl.tensor,
    path_stride: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    shape: tl.constexpr,
    block_keys: tl.constexpr,
    always_mask: tl.constexpr,
) -> tl.tuple:
    """Add what the rows see of positions `low` to `high`, which are multiples of a block.

    Blocks are aligned to positions, so a row meets the same blocks in whichever tile it lies.
    """
    tokens, positions, lasts, tree_start = view
    start, end = window_start(tl.min(positions), shape), tl.minimum(tl.max(lasts) + 1, high)
    first_block = tl.maximum(start // block_keys * block_keys, low)
    shared_end = tl.where(tree_start < end, tree_start // block_keys * block_keys, end)
    lanes = tl.arange(0, block_keys)
    if not always_mask:
        first_block = tl.minimum(tl.min(lasts) + 1, shared_end) // block_keys * block_keys
        for block in range(low, first_block, block_keys):
            keys = tl.multiple_of(block, block_keys) + lanes
            state = absorb(state, queries, history, keys, None, None, shape)
    # After unmasked blocks only the diagonal is left, which is too short to fill a pipeline.
    for block in tl.range(first_block, shared_end, block_keys, num_stages=None if always_mask else 1):
        keys = tl.multiple_of(block, block_keys) + lanes
        stored = (keys >= start) & (keys < end)
        state = absorb(state, queries, history, keys, stored, _sees(positions, lasts, keys, shape), shape)

    if paths is not None:
        # Blocks that reach into the tree differ by node. Each node gathers its own, with its ancestors
        # where plain text would have them, so that the sums are the same too.
        for block in range(
            tl.maximum(first_block, shared_end), tl.where(shared_end < end, end, 0), block_keys
        ):
            keys = block + lanes
            for token in tl.range(tl.min(tokens), tl.max(tokens) + 1, num_stages=1):
                own_lasts = tl.where(tokens == token, lasts, -1)
                stored = (keys >= start) & (keys <= tl.max(own_lasts))
                in_tree = stored & (keys >= tree_start)
                nodes = tl.load(paths + token * path_stride + keys - tree_start, in_tree, 0)
                indices = tl.where(in_tree, tree_start + nodes, keys)
                visible = _sees(positions, own_lasts, keys, shape)
                state = absorb(state, queries, history, indices, stored, visible, shape)
    return state
