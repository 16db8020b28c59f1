"""The reduction that every attention kernel shares: one block of keys at a time, left to right.

A state is (weighted sum of values, highest score, sum of weights), one row per query, in base 2.
A history is (elements, scales, page stride, block table, KV head): where a sequence's KV lies.
Queries are a triple: the elements that values have too, in latent attention those after them, and with a
position bias where each finds it for position 0.
"""

import math

import triton
import triton.language as tl

from radixserve.kernels.triton.byte_pairs import add_values, dot_with_keys

LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a block of which a row sees nothing leaves its state as it was.
LOWEST_SCORE = tl.constexpr(-1e30)


@triton.jit
def first_state(sinks: tl.tensor, heads: tl.tensor, shape: tl.constexpr) -> tl.tuple:
    """Before any key. A sink counts as one whose value is zero."""
    weighted = tl.full([heads.shape[0], shape.padded_dim], 0.0, tl.float32)
    if sinks is None:
        highest, total = tl.full(heads.shape, LOWEST_SCORE, tl.float32), tl.full(heads.shape, 0.0, tl.float32)
    else:
        highest, total = tl.load(sinks + heads) * LOG2_E, tl.full(heads.shape, 1.0, tl.float32)
    return weighted, highest, total


@triton.jit
def merge(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    """A state that has seen no key leaves the other as it is, to the bit."""
    highest = tl.maximum(earlier[1], later[1])
    first, second = tl.exp2(earlier[1] - highest), tl.exp2(later[1] - highest)
    weighted = earlier[0] * first[:, None] + later[0] * second[:, None]
    return weighted, highest, earlier[2] * first + later[2] * second


@triton.jit
def merge_all(states: tl.tuple) -> tl.tuple:
    """Along their first axis, in any order. One state stays as it is, to the bit."""
    highest = tl.max(states[1], 0)
    fading = tl.exp2(states[1] - highest[None, :])
    return tl.sum(states[0] * fading[:, :, None], 0), highest, tl.sum(states[2] * fading, 0)


@triton.jit
def window_start(position: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """The first position that a token sees."""
    return tl.maximum(position - shape.window + 1, 0) if shape.window else position * 0


@triton.jit
def load_elements(
    starts: tl.tensor, inside: tl.tensor, count: tl.constexpr, padded: tl.constexpr
) -> tl.tensor:
    """`count` elements from each of a column of pointers, and zeros after them."""
    dims = tl.arange(0, padded)[None, :]
    if count < padded:
        inside &= dims < count
    return tl.load(starts + dims, inside, 0.0)


@triton.jit
def _load_vectors(starts: tl.tensor, inside: tl.tensor, queries: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """Keys or values in the queries' type, or for decode's tile the words that `byte_pairs` takes."""
    dtype: tl.constexpr = queries.dtype
    widens: tl.constexpr = starts.dtype.element_ty.primitive_bitwidth == 8 and dtype.primitive_bitwidth == 16
    has_pairs: tl.constexpr = shape.padded_dim >= 32 and shape.head_dim % 2 == 0 and not shape.padded_tail
    if widens and has_pairs and queries.shape[0] == 16:
        words = starts.to(tl.pointer_type(tl.int16))
        vectors = load_elements(words, inside, shape.value_dim // 2, shape.padded_dim // 2)
    else:
        vectors = load_elements(starts, inside, shape.value_dim, shape.padded_dim).to(dtype)
    return vectors


@triton.jit
def absorb(
    state: tl.tuple,
    queries: tl.tuple,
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
    dtype: tl.constexpr = queries[0].dtype
    to_values: tl.constexpr = 0 if shape.padded_tail else shape.num_kv_heads * shape.page_size
    if stored is None:
        stored = tl.full(indices.shape, True, tl.int1)
    page_starts = tl.load(table + indices // shape.page_size, stored, 0).to(tl.int64) * page_stride
    vectors = kv_head * shape.page_size + indices % shape.page_size
    starts, inside = elements + (page_starts + vectors * shape.head_dim)[:, None], stored[:, None]
    keys = _load_vectors(starts, inside, queries[0], shape)

    if keys.dtype == tl.int16:
        scores = dot_with_keys(queries[0], keys, elements.dtype.element_ty)
    else:  # without "ieee", float32 operands would be cut to tf32
        scores = tl.dot(queries[0], tl.trans(keys), input_precision="ieee")
    if shape.padded_tail:
        tail_dim: tl.constexpr = shape.head_dim - shape.value_dim
        tail = load_elements(starts + shape.value_dim, inside, tail_dim, shape.padded_tail).to(dtype)
        scores, values = tl.dot(queries[1], tl.trans(tail), scores, input_precision="ieee"), keys
    else:
        values = _load_vectors(starts + to_values * shape.head_dim, inside, queries[0], shape)
    if scales is not None:  # on a token's score and weight, which are far fewer than its elements
        key_scales = scales + (page_starts >> 2) + vectors
        scores *= tl.load(key_scales, stored, 0.0)[None, :]
    if shape.num_distances:
        scores += tl.load(queries[2] + indices[None, :], stored[None, :], 0.0) / shape.scale
    if shape.soft_cap > 0:
        decay = tl.exp(tl.abs(scores) * (-2 * shape.scale / shape.soft_cap))
        scores = tl.where(scores < 0, decay - 1, 1 - decay) / (1 + decay)  # tanh
    factor: tl.constexpr = LOG2_E * (shape.soft_cap if shape.soft_cap > 0 else shape.scale)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))

    new_highest = tl.maximum(highest, tl.max(scores, 1) * factor)
    weights = tl.exp2(scores * factor - new_highest[:, None])
    fading = tl.exp2(highest - new_highest)
    total = total * fading + tl.sum(weights, 1)
    if scales is not None:
        weights *= tl.load(key_scales + to_values, stored, 0.0)[None, :]
    weighted *= fading[:, None]
    if values.dtype == tl.int16:
        weighted = add_values(weighted, weights.to(dtype), values, elements.dtype.element_ty)
    else:
        weighted = tl.dot(weights.to(dtype), values, weighted, input_precision="ieee")
    return weighted, new_highest, total
