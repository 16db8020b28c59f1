"""The reduction that every attention kernel shares: one block of keys at a time, left to right.

A state is (weighted sum of values, highest score, sum of weights), one row per query, in base 2.
A history is (elements, scales, page stride, block table, KV head): where a sequence's KV lies.
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a block of which a row sees nothing leaves its state as it was.
LOWEST_SCORE = tl.constexpr(-1e30)


@triton.jit
def empty_state(rows: tl.constexpr, shape: tl.constexpr) -> tl.tuple:
    weighted = tl.full([rows, shape.padded_dim], 0.0, tl.float32)
    return weighted, tl.full([rows], LOWEST_SCORE, tl.float32), tl.full([rows], 0.0, tl.float32)


@triton.jit
def window_start(position: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """The first position that a token sees."""
    return tl.maximum(position - shape.window + 1, 0) if shape.window else position * 0


@triton.jit
def absorb(
    state: tl.tuple,
    queries: tl.tensor,
    history: tl.tuple,
    indices: tl.tensor,
    stored: tl.tensor,
    visible: tl.tensor,
    shape: tl.constexpr,
) -> tl.tuple:
    """Add the keys and values at `indices` to a state.

    Only those marked `stored` are read, block-table entries included: the others may be stale or NaN.
    `visible` is [queries, keys]. Either mask is None when it would be all true.
    """
    weighted, highest, total = state
    elements, scales, page_stride, table, kv_head = history
    to_values: tl.constexpr = shape.num_kv_heads * shape.page_size
    if stored is None:
        stored = tl.full(indices.shape, True, tl.int1)
    page_starts = tl.load(table + indices // shape.page_size, stored, 0).to(tl.int64) * page_stride
    vectors = kv_head * shape.page_size + indices % shape.page_size
    dims = tl.arange(0, shape.padded_dim)[None, :]
    pointers = elements + (page_starts + vectors * shape.head_dim)[:, None] + dims
    inside = stored[:, None]
    if shape.head_dim < shape.padded_dim:
        inside &= dims < shape.head_dim
    keys = tl.load(pointers, inside, 0)
    values = tl.load(pointers + to_values * shape.head_dim, inside, 0)
    if scales is not None:
        key_scales = scales + (page_starts >> 2) + vectors
        keys = keys.to(tl.float32) * tl.load(key_scales, stored, 0.0)[:, None]
        values = values.to(tl.float32) * tl.load(key_scales + to_values, stored, 0.0)[:, None]

    # Without "ieee", float32 operands would be cut to tf32.
    scores = tl.dot(queries, tl.trans(keys.to(queries.dtype)), input_precision="ieee")
    if shape.soft_cap > 0:
        decay = tl.exp(tl.abs(scores) * (-2 * shape.scale / shape.soft_cap))
        scores = tl.where(scores < 0, decay - 1, 1 - decay) / (1 + decay)  # tanh
    factor: tl.constexpr = LOG2_E * (shape.soft_cap if shape.soft_cap > 0 else shape.scale)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))

    new_highest = tl.maximum(highest, tl.max(scores, 1) * factor)
    weights = tl.exp2(scores * factor - new_highest[:, None])
    fading = tl.exp2(highest - new_highest)
    weighted = tl.dot(
        weights.to(queries.dtype),
        values.to(queries.dtype),
        weighted * fading[:, None],
        input_precision="ieee",
    )
    return weighted, new_highest, total * fading + tl.sum(weights, 1)
